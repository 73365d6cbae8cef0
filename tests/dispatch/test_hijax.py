"""Units as a hijax type, and the plumbing under them."""

import jax
import jax.numpy as jnp
import pytest
from dispatch.support import normal
from jax import lax
from support import assert_close

import quax
from quax.examples.hijax import LeadingAxis, Unitful
from quax.examples.unitful import kilograms, meters, seconds
from quax.experimental import hijax

# On JAX 0.10, lowering any hijax value trips the check.
pytestmark = pytest.mark.usefixtures("no_leak_check")

X = normal(0, 3)
ways = pytest.mark.parametrize(
    "run",
    [quax.quaxify, lambda f: jax.jit(quax.quaxify(f)), lambda f: quax.quaxify(jax.jit(f))],
    ids=["eager", "jit outside", "jit inside"],
)


def physics(x, t):
    return jnp.mean(jnp.square(x / t) - 0.5 * (x[None] * x) * t**-2 + x * x / (t * t))


@ways
def test_numbers_and_units(run):
    function = run(physics)
    for t in (2.0, 3.0):
        result = function(Unitful(X, meters), Unitful(t, seconds))
        assert result.units == ((meters, 2), (seconds, -2))
        assert_close(result.array, physics(X, t))


@ways
def test_gradient_of_a_length_is_per_metre(run):
    gradient = jax.grad(lambda *args: run(physics)(*args).array, (0, 1))
    for function in (gradient, jax.jit(gradient)):
        by_x, by_t = function(Unitful(X, meters), Unitful(2.0, seconds))
        assert (by_x.units, by_t.units) == (((meters, -1),), ((seconds, -1),))
        assert_close((by_x.array, by_t.array), jax.grad(physics, (0, 1))(X, 2.0))


def test_unused_argument_has_a_zero_gradient():
    gradient = jax.grad(lambda x, y: x.array, 1)(Unitful(1.0, meters), Unitful(X, seconds))
    assert gradient.units == ((seconds, -1),)
    assert_close(gradient.array, jnp.zeros(3))


def test_tangent_has_the_units_of_its_primal():
    length = Unitful(X, meters)
    _, tangent = jax.jvp(quax.quaxify(lambda x: 2 * x**3), (length,), (length,))
    assert tangent.units == ((meters, 3),)
    assert_close(tangent.array, 6 * X**3)


def test_transforms_inside():
    gradients = quax.quaxify(jax.vmap(jax.grad(lambda x: x * x * x)))(Unitful(X, meters))
    assert gradients.units == ((meters, 2),)
    assert_close(gradients.array, 3 * X**2)


def test_vmap_outside():
    axis = LeadingAxis()
    scale = jax.vmap(quax.quaxify(lambda x, t, k: k * x / -t), (axis, None, 0), axis, axis_size=3)
    result = scale(Unitful(X, meters), Unitful(2.0, seconds), X)
    assert result.units == ((meters, 1), (seconds, -1))
    assert_close(result.array, X * X / -2)


def test_control_flow():
    def program(x):
        doubled = lax.fori_loop(0, 3, lambda _, c: c + c, x)
        return lax.cond(True, jnp.negative, lambda x: x, doubled)

    result = quax.quaxify(program)(Unitful(X, meters))
    assert result.units == ((meters, 1),)
    assert_close(result.array, -8 * X)


def test_scan_slices_and_stacks():
    result = quax.quaxify(lambda x: lax.map(jnp.square, x))(Unitful(X, meters))
    assert result.units == ((meters, 2),)
    assert_close(result.array, X * X)


def test_units_show_in_the_jaxpr():
    energy = jax.jit(quax.quaxify(lambda m, v: 0.5 * m * v**2))
    text = str(energy.trace(Unitful(2.0, kilograms), Unitful(3.0, {meters: 1, seconds: -1})).jaxpr)
    for expected in ("u[]{kg}", "u[]{m s^-1}", "u[]{kg m^2 s^-2}", "IntPow", "Mul"):
        assert expected in text


@ways
@pytest.mark.parametrize("fn", [lambda x, t: x + t, lambda x, t: x - 1, lambda x, t: jnp.sin(x)])
def test_bad_physics(run, fn):
    with pytest.raises(ValueError, match=r"units|Refusing to materialise"):
        run(fn)(Unitful(X, meters), Unitful(X, seconds))


def test_register_rules_wraps_only_hijax_results():
    class Length(hijax.HiValue):
        pass

    hijax.register_rules(Length, {lax.max_p: lambda x, y: y, lax.neg_p: lambda x: x})
    length = Length(Unitful(X, meters).leaf)
    assert type(quax.quaxify(lax.max)(X, length)) is type(quax.quaxify(lax.neg)(length)) is Length
    assert_close(quax.quaxify(lax.max)(length, -X), -X)
    with pytest.raises(TypeError, match="subclass of HiValue"):
        hijax.register_rules(quax.ArrayValue, {})


def test_resolved_names():
    assert jax.__version_info__ >= hijax.HIJAX_FLOOR
    assert all(hasattr(hijax, name) for name in hijax.__all__)
    assert hijax.VJPHiPrimitive is hijax.HiPrim
