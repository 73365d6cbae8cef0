"""Everyday use of unxt, quaxed and quax-blocks. A script, since they register global rules."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import quax_blocks
import quaxed
import quaxed.numpy as qnp
import unxt as u

import quax

KM, YEARS = jnp.arange(1.0, 5), jnp.arange(4.0, 8)


def check(quantity, value, unit):
    assert quantity.unit == u.unit(unit)
    np.testing.assert_allclose(quantity.value, value, rtol=1e-5)


def unxt_basics():
    x, t = u.Quantity(KM, "km"), u.Quantity(YEARS, "yr")
    check(x + u.Quantity(500.0, "m"), KM + 0.5, "km")
    check(2 * x, 2 * KM, "km")
    check(YEARS * x, YEARS * KM, "km")
    check(x / t, KM / YEARS, "km / yr")
    check(x**2, KM**2, "km2")
    check(x[1:], KM[1:], "km")
    check(u.uconvert("m", x), 1000 * KM, "m")
    check(u.quantity.BareQuantity(KM, "m") * 2, 2 * KM, "m")
    check(u.Angle(370.0, "deg").wrap_to(u.Quantity(0, "deg"), u.Quantity(360, "deg")), 10, "deg")
    check(jax.jit(lambda x, t: x * t)(x, t), KM * YEARS, "km yr")
    with pytest.raises(Exception, match="not convertible"):
        x + t


def quaxed_basics():
    x = u.Quantity(KM, "km")
    check(qnp.square(x), KM**2, "km2")
    check(qnp.mean(x), 2.5, "km")
    check(qnp.linalg.norm(x), 30**0.5, "km")
    check(qnp.where(x > x[1], x, -x), [-1, -2, 3, 4], "km")
    check(qnp.concatenate([x, x]), jnp.tile(KM, 2), "km")
    check(qnp.sin(u.Quantity(90.0, "deg")), 1, "")
    check(quaxed.grad(lambda x: x**3)(x[1]), 12, "km2")
    check(quax.quaxify(jax.vmap(lambda x: x * x))(x), KM**2, "km2")
    check(quax.quaxify(lambda x: jax.lax.fori_loop(0, 2, lambda _, c: c + x, x))(x), 3 * KM, "km")
    np.testing.assert_allclose(qnp.add(KM, 1), KM + 1)


def plain_arrays_beside_a_quantity():
    def program(x):
        total, _ = jax.lax.scan(lambda c, y: (c + y, None), 0.0, jnp.concatenate([KM, YEARS]))
        return x * jnp.where(KM > 2, total, jnp.stack([KM, KM])[0])

    check(quax.quaxify(program)(u.Quantity(KM, "km")), program(KM), "km")


def blocks_basics():
    class Boxed(quax_blocks.NumpyMathMixin, quax_blocks.NumpyNegMixin, quax.ArrayValue):
        array: jax.Array

        def aval(self):
            return jax.typeof(self.array)

        def materialise(self):
            return self.array

    x = Boxed(KM)
    np.testing.assert_allclose([x + x, 2 * x, -x, x**2], [2 * KM, 2 * KM, -KM, KM**2])


for basics in (unxt_basics, quaxed_basics, plain_arrays_beside_a_quantity, blocks_basics):
    basics()
print(quax.__file__)
