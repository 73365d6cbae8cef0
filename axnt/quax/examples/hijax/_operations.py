"""The hijax primitives. Each gives its numbers and its units; the base class derives the rest."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from axnt.quax.examples.hijax._types import LeadingAxis, Quantity, QuantityType, as_powers
from axnt.quax.examples.unitful import _units
from axnt.quax.examples.unitful._units import Units
from axnt.quax.experimental.hijax import HiPrim, instantiate_zeros


def magnitude(x: Any) -> Any:
    x = instantiate_zeros(x)
    return Strip.of(x) if isinstance(jax.typeof(x), QuantityType) else x


def _typed(array: Any, aval: Any) -> Any:
    return Attach.of(array, units=aval.units) if isinstance(aval, QuantityType) else array


class Operation(HiPrim):
    def __init__(self, *avals: Any, **params: Any) -> None:
        self.in_avals, self.params = avals, params
        self.function = functools.partial(self.compute, **params)
        arrays = [jax.ShapeDtypeStruct(aval.shape, aval.dtype) for aval in avals]
        result = jax.eval_shape(self.function, *arrays)
        units = self.result_units(*(dict(getattr(aval, "units", ())) for aval in avals))
        self.gives_plain = units is None
        if units is None:
            self.out_aval: Any = jax.core.ShapedArray(result.shape, result.dtype)
        else:
            self.out_aval = QuantityType(result.shape, result.dtype, as_powers(units))
        super().__init__()

    @classmethod
    def of(cls, *operands: Any, **params: Any) -> Any:
        return cls(*map(jax.typeof, operands), **params)(*operands)

    @staticmethod
    def compute(*arrays: Any, **params: Any) -> Any:
        """The operation on plain arrays."""
        return arrays[0]

    def result_units(self, *units: Units) -> Units | None:
        """None stands for a plain array."""
        return units[0]

    def expand(self, *operands: Any) -> Any:
        result = self.function(*(x.array if isinstance(x, Quantity) else x for x in operands))
        result = jnp.asarray(result)  # `Attach` may be handed a bare literal.
        return result if self.gives_plain else self.out_aval.raise_val(result)

    def jvp(self, primals: Sequence[Any], tangents: Sequence[Any]) -> tuple[Any, Any]:
        arrays, directions = list(map(magnitude, primals)), list(map(magnitude, tangents))
        return self(*primals), _typed(jax.jvp(self.function, arrays, directions)[1], self.out_aval)

    def vjp_fwd(self, nonzeros: Any, /, *operands: Any) -> tuple[Any, Any]:
        return self(*operands), operands

    def vjp_bwd_retval(self, operands: Sequence[Any], cotangent: Any, /) -> tuple[Any, ...]:
        arrays = jax.vjp(self.function, *map(magnitude, operands))[1](magnitude(cotangent))
        return tuple(_typed(x, aval.to_ct_aval()) for x, aval in zip(arrays, self.in_avals))

    def batch(
        self, axis_data: Any, operands: Sequence[Any], dims: Sequence[Any]
    ) -> tuple[Any, Any]:
        axes = [0 if isinstance(dim, LeadingAxis) else dim for dim in dims]
        if all(axis is None for axis in axes):
            return self(*operands), None
        result = jax.vmap(self.function, axes)(*map(magnitude, operands))
        return _typed(result, self.out_aval), 0 if self.gives_plain else LeadingAxis()


class Attach(Operation):
    def result_units(self, *units: Units) -> Units:
        powers: Any = self.params["units"]
        return dict(powers)


class Strip(Operation):
    def result_units(self, *units: Units) -> None:
        return None


class Add(Operation):
    compute = staticmethod(lax.add)

    def result_units(self, *units: Units) -> Units:
        return _units.check_equal("add", *units)


class Mul(Operation):
    compute = staticmethod(lax.mul)

    def result_units(self, *units: Units) -> Units:
        return _units.multiply(*units)


class Div(Operation):
    compute = staticmethod(lax.div)

    def result_units(self, *units: Units) -> Units:
        return _units.divide(*units)


class IntPow(Operation):
    compute = staticmethod(lax.integer_pow)

    def result_units(self, *units: Units) -> Units:
        exponent: Any = self.params["y"]
        return _units.power(units[0], exponent)


class Neg(Operation):
    compute = staticmethod(lax.neg)


class Sum(Operation):
    compute = staticmethod(lax.reduce_sum)


class Broadcast(Operation):
    compute = staticmethod(lax.broadcast_in_dim)


class Cast(Operation):
    compute = staticmethod(lax.convert_element_type)
