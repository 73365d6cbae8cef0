"""`precision="float16"`, as a quax Value: float32 to the program, float16 in fact.

A plain float32 array stays float32 until it meets a `Half`. Squares and sums give plain arrays, so
a variance is float32 all the way from the square to the normalised result.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Primitive, jaxprs_in_params

from axnt.quax._value import ArrayValue, plain

_LIMITS = np.finfo(np.float16)
_GROWING = (lax.reduce_sum_p, lax.reduce_prod_p, lax.cumsum_p, lax.square_p)
# The converter mixes float32 constants into these.
_FLOAT32_ONLY = (
    *(lax.acosh_p, lax.asinh_p, lax.atanh_p, lax.cbrt_p, lax.round_p),
    *(lax.cummin_p, lax.reduce_window_min_p),
)
_ARITHMETIC = (lax.add_p, lax.sub_p, lax.mul_p, lax.div_p)
_CHOOSING = (lax.select_n_p, lax.max_p, lax.min_p, lax.clamp_p, lax.pad_p)


def _is_wide(x: Any) -> bool:
    return not isinstance(x, Half) and jax.typeof(x).dtype == jnp.float32


def fits(x: Any) -> bool:
    """Whether a constant keeps its size in float16."""
    if isinstance(x, jax.core.Tracer):
        return False
    x = np.asarray(x)
    largest = max(x.max(initial=0), -x.min(initial=0))
    if not np.isfinite(largest):
        largest = np.abs(x).max(initial=0, where=np.isfinite(x))
    return bool(largest == 0 or _LIMITS.smallest_normal <= largest <= _LIMITS.max)


def _narrow(x: Any, saturate: bool) -> Any:
    if isinstance(x, Half):
        return x.array
    if not _is_wide(x):
        return x
    if fits(x):
        return np.asarray(x, np.float16)
    if saturate:  # A mask of -1e30 has to stay finite, or a fully masked row becomes NaN.
        x = jnp.where(jnp.isinf(x), x, jnp.clip(x, _LIMITS.min, _LIMITS.max).astype(jnp.float32))
    return lax.convert_element_type(x, jnp.float16)


def _grows(primitive: Primitive, values: Sequence[Any], params: Mapping[str, Any]) -> bool:
    if primitive in (lax.mul_p, lax.dot_general_p):
        return values[0] is values[1]
    return primitive in _GROWING or (primitive is lax.integer_pow_p and params["y"] == 2)


class Half(ArrayValue):
    array: Any

    def aval(self) -> jax.core.ShapedArray:
        return jax.core.ShapedArray(self.array.shape, jnp.float32)

    def materialise(self) -> Any:
        return lax.convert_element_type(self.array, jnp.float32)

    @staticmethod
    def default(primitive: Primitive, values: Sequence[Any], params: Mapping[str, Any]) -> Any:
        if primitive is lax.convert_element_type_p:
            if params["new_dtype"] == jnp.float32:
                return values[0]
            return lax.convert_element_type(values[0].array, params["new_dtype"])
        unfit = [x for x in values if _is_wide(x) and not fits(x)]
        arithmetic = primitive in _ARITHMETIC and bool(unfit)
        extreme = arithmetic and not any(isinstance(x, jax.core.Tracer) for x in unfit)
        if extreme or _grows(primitive, values, params) or any(jaxprs_in_params(params)):
            return primitive.bind(*map(plain, values), **params)
        if arithmetic or primitive in _FLOAT32_ONLY:
            return Half(_narrow(primitive.bind(*map(plain, values), **params), False))
        operands = [_narrow(x, primitive in _CHOOSING) for x in values]
        narrowed = {key: np.dtype("float16") if _is_float32(x) else x for key, x in params.items()}
        results = primitive.bind(*operands, **narrowed)
        return jax.tree.map(lambda x: Half(x) if x.dtype == jnp.float16 else x, results)


def _is_float32(param: Any) -> bool:
    return isinstance(param, np.dtype) and param == np.float32


def halve(x: Any) -> Any:
    """A float32 input or weight as a `Half`. A weight that would overflow stays as it is."""
    if _is_wide(x) and (isinstance(x, jax.core.Tracer) or fits(x)):
        return Half(lax.convert_element_type(x, jnp.float16))
    return x
