"""Units as a hijax type: they show in the jaxpr, and the gradient of a length is per metre."""

from collections.abc import Mapping

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import primitives

from axnt.quax.examples.hijax import _operations as ops
from axnt.quax.examples.hijax._types import Add, Attach, LeadingAxis, Powers, as_powers, magnitude
from axnt.quax.examples.unitful._units import Dimension, as_units, kilograms, meters, seconds
from axnt.quax.experimental.hijax import HiValue, register_rules

__all__ = ["Dimension", "LeadingAxis", "Unitful", "kilograms", "meters", "seconds"]


class Unitful(HiValue):
    """An array whose units are part of its JAX type.

    Args:
        array: The magnitudes.
        units: A `Dimension`, a dict of their integer powers, or another array's `units`.
    """

    def __init__(
        self, array: jax.typing.ArrayLike, units: Dimension | Mapping[Dimension, int] | Powers
    ) -> None:
        powers = as_powers(as_units(dict(units) if isinstance(units, tuple) else units))
        self.leaf = Attach.of(jnp.asarray(array), units=powers)

    @property
    def array(self) -> jax.Array:
        """The magnitudes, as a plain array that can be differentiated."""
        return magnitude(self.leaf)

    @property
    def units(self) -> Powers:
        """Pairs of a dimension and its power, in order of name."""
        return jax.typeof(self.leaf).units


register_rules(
    Unitful,
    {
        lax.add_p: Add.of,
        primitives.add_jaxvals_p: Add.of,
        lax.sub_p: lambda x, y: Add.of(x, ops.Neg.of(y)),
        lax.neg_p: ops.Neg.of,
        lax.mul_p: lambda x, y: ops.Mul.of(x, y),
        lax.div_p: ops.Div.of,
        lax.integer_pow_p: ops.IntPow.of,
        lax.square_p: lambda x: ops.IntPow.of(x, y=2),
        lax.reduce_sum_p: lambda x, *, axes: ops.Sum.of(x, axes=axes),
        lax.broadcast_in_dim_p: lambda x, *, shape, broadcast_dimensions: ops.Broadcast.of(
            x, shape=shape, broadcast_dimensions=broadcast_dimensions
        ),
        lax.convert_element_type_p: lambda x, *, new_dtype, weak_type: ops.Cast.of(
            x, new_dtype=new_dtype
        ),
    },
)
