"""A first quax type, written as for the published quax, and the four usual mistakes."""

import equinox as eqx
import jax
import jax.numpy as jnp
import pytest
from dispatch.support import every_way
from jax import lax
from jaxtyping import ArrayLike

import quax


class Measured(quax.ArrayValue):
    array: ArrayLike
    units: dict[str, int] = eqx.field(
        static=True, converter=lambda units: {units: 1} if isinstance(units, str) else units
    )

    def aval(self):
        return jax.core.ShapedArray(jnp.shape(self.array), jnp.result_type(self.array))

    def materialise(self):
        raise ValueError("Refusing to materialise Measured.")


# These rules share a name, and none accepts the parameters that JAX has added to `mul`.
@quax.register(lax.add_p)
def _(x: Measured, y: Measured):
    if x.units != y.units:
        raise ValueError(f"Cannot add {x.units} and {y.units}.")
    return Measured(x.array + y.array, x.units)


@quax.register(lax.mul_p)
def _(x: Measured, y: Measured):
    units = {k: x.units.get(k, 0) + y.units.get(k, 0) for k in x.units | y.units}
    return Measured(x.array * y.array, units)


@quax.register(lax.mul_p)
def _(x: ArrayLike, y: Measured):
    return Measured(x * y.array, y.units)


@quax.register(lax.mul_p)
def _(x: Measured, y: ArrayLike):
    return Measured(x.array * y, x.units)


@quax.register(lax.integer_pow_p)
def _(x: Measured, *, y: int):
    return Measured(x.array**y, {k: power * y for k, power in x.units.items()})


MASS = Measured(jnp.array(3.0), "kg")
SPEED = Measured(jnp.array(2.2), {"m": 1, "s": -1})


@every_way
def test_energy_of_a_ball(run):
    height, gravity = Measured(jnp.array(1.0), "m"), Measured(jnp.array(9.81), {"m": 1, "s": -2})
    energy = run(lambda m, v, h, g: 0.5 * m * v**2 + g * m * h)(MASS, SPEED, height, gravity)
    assert energy.array == pytest.approx(36.69)
    assert energy.units == {"kg": 1, "m": 2, "s": -2}


@every_way
def test_adding_different_units(run):
    with pytest.raises(ValueError, match="Cannot add"):
        run(lambda x, y: x + y)(MASS, SPEED)


@every_way
def test_adding_a_plain_array(run):
    with pytest.raises(ValueError, match="Refusing to materialise"):
        run(lambda x, y: x + y)(MASS, jnp.array(0))


def test_operator_on_a_value_made_inside():
    with pytest.raises(
        TypeError, match=r"unsupported operand type\(s\) for \*: 'Measured' and 'int'"
    ):
        quax.quaxify(lambda x: Measured(1, "m") * x)(10)


@every_way
def test_binding_a_value_made_inside(run):
    with pytest.raises(TypeError, match=r"(?s)Encountered Quax value.*Measured.*quax\.quaxify"):
        run(lambda x: lax.mul(Measured(1, "m"), x))(Measured(10, "m"))
