"""The hijax value, its type, and the primitives that the type itself needs."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from axnt.quax.examples.unitful._units import Dimension, Units, check_equal, power
from axnt.quax.experimental.hijax import (
    HiPrim,
    HiType,
    MappingSpec,
    ShapedArray,
    instantiate_zeros,
    register_hitype,
)

Powers = tuple[tuple[Dimension, int], ...]


def as_powers(units: Units) -> Powers:
    return tuple(sorted(units.items()))


@dataclasses.dataclass(frozen=True)
class LeadingAxis(MappingSpec):
    """Stands for axis 0 in the `in_axes` and `out_axes` of a `vmap` outside `quaxify`."""


@dataclasses.dataclass(frozen=True, eq=False)
class Quantity:
    """Not a pytree, or JAX would flatten it before seeing its type. Only `expand` looks inside."""

    array: jax.Array
    units: Powers


@dataclasses.dataclass(frozen=True)
class QuantityType(HiType):
    shape: tuple[int, ...]
    dtype: np.dtype
    units: Powers

    def str_short(self, *args: Any, **kwargs: Any) -> str:
        units = " ".join(f"{base}^{n}" if n != 1 else f"{base}" for base, n in self.units)
        return f"u[{','.join(map(str, self.shape))}]{{{units}}}"

    def lo_ty(self) -> list[Any]:
        return [ShapedArray(self.shape, self.dtype)]

    @property
    def mat(self) -> Any:
        return self.lo_ty()[0].mat  # JAX 0.10 reads this from every type that a loop carries.

    def lower_val(self, value: Quantity) -> list[jax.Array]:
        return [value.array]

    def raise_val(self, *arrays: jax.Array) -> Quantity:
        return Quantity(arrays[0], self.units)

    def to_tangent_aval(self) -> "QuantityType":
        return dataclasses.replace(self, dtype=self.lo_ty()[0].to_tangent_aval().dtype)

    def to_ct_aval(self) -> "QuantityType":
        # A cotangent times a tangent is a pure number.
        inverse = as_powers(power(dict(self.units), -1))
        return dataclasses.replace(self.to_tangent_aval(), units=inverse)

    def vspace_zero(self) -> Any:
        return Attach.of(jnp.zeros(self.shape, self.dtype), units=self.units)

    def vspace_add(self, x: Any, y: Any) -> Any:
        return Add.of(x, y)

    def dec_rank(self, size: int | None, spec: Any) -> "QuantityType":
        return dataclasses.replace(self, shape=self.shape[1:])

    def inc_rank(self, size: Any, spec: Any) -> "QuantityType":
        return dataclasses.replace(self, shape=(size, *self.shape))

    def leading_axis_spec(self) -> LeadingAxis:
        return LeadingAxis()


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
        return check_equal("add", *units)


register_hitype(Quantity, lambda x: QuantityType(x.array.shape, x.array.dtype, x.units))
