"""The units of each primitive's result. The numbers always come from the primitive itself."""

import functools
import math
from collections.abc import Callable, Sequence
from fractions import Fraction
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.extend.core import Primitive, primitives

from axnt.quax import _jax
from axnt.quax._registry import register_mixed
from axnt.quax._value import plain, unchecked
from axnt.quax.examples.unitful import _units
from axnt.quax.examples.unitful._array import Unitful
from axnt.quax.examples.unitful._units import Units

# A law takes the primitive, its operands and its parameters. It gives the units of every result,
# or a list with those of each one. None stands for a plain array.
Law = Callable[..., Units | Sequence[Units | None] | None]


def _of(x: Any) -> Units:
    return x.units if isinstance(x, Unitful) else {}


def _fits_any_units(x: Any) -> bool:
    """Zero, infinity and NaN are the same in every unit."""
    value = _jax.known_scalar(x)
    return value is not None and (value == 0 or not np.isfinite(value))


def _common(primitive: Primitive, *operands: Any, **params: Any) -> Units:
    quantities = [x for x in operands if isinstance(x, Unitful)]
    units = _of(quantities[0]) if quantities else {}
    for x in operands:
        if isinstance(x, Unitful):
            _units.check_equal(primitive, units, x.units)
        elif units and not _fits_any_units(x):
            quantities[0].materialise()
    return units


def _sum(primitive: Primitive, x: Any, y: Any, **params: Any) -> Units:
    """Stricter than `_common`: not even a plain zero may be added to a length."""
    if isinstance(x, Unitful) and isinstance(y, Unitful):
        return _units.check_equal(primitive, x.units, y.units)
    plain(x), plain(y)
    return {}


def _among(data: slice) -> Law:
    """The operands in `data` have common units, and the rest are indices, which have none."""

    def law(primitive: Primitive, *operands: Any, **params: Any) -> Units:
        indices = list(operands)
        del indices[data]
        for index in indices:
            plain(index)
        return _common(primitive, *operands[data])

    return law


def _unitless(primitive: Primitive, *operands: Any, **params: Any) -> None:
    _common(primitive, *operands)


def _power(exponent: int | Fraction) -> Law:
    return lambda _, x, **params: _units.power(x.units, exponent)


def _pow(primitive: Primitive, x: Any, y: Any, **params: Any) -> Units:
    exponent = _jax.known_scalar(plain(y))
    if exponent is None or not _of(x):
        plain(x)
        return {}
    # Read 0.33333334 as a third, but 0.3333 as what it is.
    ratio = Fraction(float(exponent)).limit_denominator(100)
    close = math.isclose(ratio, exponent, rel_tol=1e-6)
    return _units.power(x.units, ratio if close else Fraction(float(exponent)))


def _reduce_prod(_: Primitive, x: Unitful, *, axes: Sequence[int], **params: Any) -> Units:
    return _units.power(x.units, math.prod(x.shape[axis] for axis in axes))


def _cast(_: Primitive, x: Unitful, *, new_dtype: np.dtype, **params: Any) -> Units | None:
    return None if new_dtype == np.bool_ else x.units


def _each(_: Primitive, *operands: Any, **params: Any) -> list[Units | None]:
    return [x.units if isinstance(x, Unitful) else None for x in operands]


# By name, since some primitives exist only in some versions of JAX.
_LAWS: dict[str, Law] = {
    "add sub": _sum,
    "add_jaxvals max min rem clamp complex nextafter concatenate stack pad": _common,
    "neg abs real imag conj copy stop_gradient name reduce_precision sharding_constraint": _common,
    "reshape squeeze transpose rev broadcast_in_dim slice split unstack tile fft": _common,
    "reduce_sum reduce_max reduce_min cumsum cummax cummin reduce_window_sum": _common,
    "psum psum_invariant pmax pmin all_gather ppermute": _common,
    "eq ne lt le gt ge eq_to lt_to le_to atan2 sign is_finite argmax argmin": _unitless,
    "select_n": _among(slice(1, None)),
    "gather dynamic_slice": _among(slice(1)),
    "dynamic_update_slice": _among(slice(2)),
    "scatter scatter_add scatter_sub scatter_max scatter_min": _among(slice(0, 3, 2)),
    "mul dot_general conv_general_dilated": lambda _, x, y, **p: _units.multiply(_of(x), _of(y)),
    "div": lambda _, x, y, **params: _units.divide(_of(x), _of(y)),
    "integer_pow": lambda _, x, *, y: _units.power(x.units, y),
    "square": _power(2),
    "sqrt": _power(Fraction(1, 2)),
    "rsqrt": _power(Fraction(-1, 2)),
    "cbrt": _power(Fraction(1, 3)),
    "pow": _pow,
    "reduce_prod": _reduce_prod,
    "convert_element_type": _cast,
    "sort device_put optimization_barrier": _each,
    "top_k": lambda _, x, **params: [x.units, None],
}


def _attach(array: jax.Array, units: Any) -> Any:
    return array if units is None else unchecked(Unitful, array=array, units=units)


def _apply(primitive: Primitive, law: Law, /, *operands: Any, **params: Any) -> Any:
    units = law(primitive, *operands, **params)
    result = primitive.bind(*[x.array if isinstance(x, Unitful) else x for x in operands], **params)
    if not primitive.multiple_results:
        return _attach(result, units)
    return list(map(_attach, result, units if isinstance(units, list) else [units] * len(result)))


def _primitive_named(name: str) -> Primitive | None:
    """None if JAX lacks it. Under a new name it has no rule, so a `Unitful` refuses it."""
    for home in (lax, primitives, _jax):
        if primitive := getattr(home, f"{name}_p", None):
            return primitive
    return None


for _names, _law in _LAWS.items():
    for _primitive in filter(None, map(_primitive_named, _names.split())):
        register_mixed(_primitive, Unitful, functools.partial(_apply, _primitive, _law))
