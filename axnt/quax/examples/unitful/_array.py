"""The `Unitful` type."""

from typing import Any

import equinox as eqx
import jax

from axnt import quax
from axnt.quax.examples.unitful._units import Units, as_units


class Unitful(quax.ArrayValue):
    """An array with units.

    Args:
        array: The magnitudes.
        units: A `Dimension`, or a dict of their integer powers.

    Example:
        ```python
        speed = Unitful(jnp.array(3.0), {meters: 1, seconds: -1})
        quax.quaxify(jnp.square)(speed).units  # {m: 2, s: -2}
        ```
    """

    array: Any
    units: Units = eqx.field(static=True, converter=as_units)

    def aval(self) -> jax.core.ShapedArray:
        return jax.typeof(self.array)

    def materialise(self) -> Any:
        """The array, if all units have cancelled, so that `jnp.sin(x / wavelength)` works."""
        if self.units:
            raise ValueError(
                f"Refusing to materialise Unitful array: that would drop its units {self.units}. "
                "Give the other operands units too, divide the units out, or take `.array`."
            )
        return self.array
