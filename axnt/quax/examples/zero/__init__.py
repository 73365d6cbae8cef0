"""Symbolic zeros, which take no memory and remove the arithmetic that they touch."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Primitive, primitives

from axnt import quax
from axnt.quax._value import aval_of

__all__ = ["Zero"]


class Zero(quax.ArrayValue):
    """An array of zeros with no leaves.

    Args:
        shape: Its shape.
        dtype: Its dtype.
    """

    _shape: tuple[int, ...] = eqx.field(static=True)
    _dtype: np.dtype = eqx.field(static=True)

    def __init__(self, shape: tuple[int, ...], dtype: jax.typing.DTypeLike) -> None:
        self._shape = tuple(shape)
        self._dtype = jax.dtypes.canonicalize_dtype(dtype)

    def aval(self) -> jax.core.ShapedArray:
        return jax.core.ShapedArray(self._shape, self._dtype)

    def materialise(self) -> jax.Array:
        return jnp.zeros(self._shape, self._dtype)


def _zero_result(primitive: Primitive, *operands: Any, **params: Any) -> Zero:
    """Leaves it to JAX to check the operands, and to work out the result's type."""
    avals = [jax.core.ShapedArray(x.shape, x.dtype) for x in map(aval_of, operands)]
    aval, _ = primitive.abstract_eval(*avals, **params)
    return Zero(aval.shape, aval.dtype)


def _other_operand(primitive: Primitive, zero: Zero, other: Any, **params: Any) -> Any:
    result = _zero_result(primitive, zero, other, **params)
    if not isinstance(other, quax.Value):
        return jnp.broadcast_to(lax.convert_element_type(other, result.dtype), result.shape)
    if aval_of(other).shape == result.shape:
        return other
    return quax.quaxify(jnp.broadcast_to)(other, result.shape)


def _register_either_side(primitive: Primitive, rule: Any, swap: bool) -> None:
    # A Zero does less work than any other type's rule would, so it wins ties.
    @quax.register(primitive, precedence=2)
    def binary_zero_any(x: Zero, y: Any, **params: Any) -> Any:
        return rule(primitive, x, y, **params)

    @quax.register(primitive, precedence=1)
    def binary_any_zero(x: Any, y: Zero, **params: Any) -> Any:
        return rule(primitive, *((y, x) if swap else (x, y)), **params)


def _register_preserving(primitive: Primitive) -> None:
    @quax.register(primitive)
    def preserve_zero(x: Zero, *indices: Any, **params: Any) -> Zero:
        return _zero_result(primitive, x, *indices, **params)


for _primitive in (lax.add_p, primitives.add_jaxvals_p):
    _register_either_side(_primitive, _other_operand, swap=True)
for _primitive in (lax.mul_p, lax.dot_general_p):
    _register_either_side(_primitive, _zero_result, swap=False)
for _primitive in (
    lax.broadcast_in_dim_p,
    lax.convert_element_type_p,
    lax.dynamic_slice_p,
    lax.slice_p,
):
    _register_preserving(_primitive)


@quax.register(lax.dynamic_update_slice_p)
def dynamic_update_slice_zero_zero(x: Zero, update: Zero, *indices: Any, **params: Any) -> Zero:
    return _zero_result(lax.dynamic_update_slice_p, x, update, *indices, **params)


@quax.register(lax.integer_pow_p)
def integer_pow_zero(x: Zero, *, y: int) -> Zero | jax.Array:
    return x if y > 0 else lax.integer_pow(x.materialise(), y)
