"""The hijax value and its type."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from axnt.quax.examples.unitful._units import Dimension, Units, power
from axnt.quax.experimental.hijax import HiType, MappingSpec, ShapedArray, register_hitype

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
        return _operations().Attach.of(jnp.zeros(self.shape, self.dtype), units=self.units)

    def vspace_add(self, x: Any, y: Any) -> Any:
        return _operations().Add.of(x, y)

    def dec_rank(self, size: int | None, spec: Any) -> "QuantityType":
        return dataclasses.replace(self, shape=self.shape[1:])

    def inc_rank(self, size: Any, spec: Any) -> "QuantityType":
        return dataclasses.replace(self, shape=(size, *self.shape))

    def leading_axis_spec(self) -> LeadingAxis:
        return LeadingAxis()


def _operations() -> Any:
    from axnt.quax.examples.hijax import _operations  # It imports this module.

    return _operations


register_hitype(Quantity, lambda x: QuantityType(x.array.shape, x.array.dtype, x.units))
