"""vmap and differentiation, outside `quaxify` and inside it."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import pytest
from dispatch.support import Sticky, Wrapper, bare, every_way, normal
from jax import lax
from support import assert_close

import quax
from quax.examples.lora import LoraArray
from quax.examples.sparse import BCOO
from quax.examples.unitful import Unitful, meters
from quax.examples.zero import Zero

pytestmark = pytest.mark.usefixtures("no_leak_check")

X, W = normal(0, 3), normal(1, 3, 3)
LORA = eqx.tree_at(
    lambda lora: lora.b, LoraArray(W, rank=2, scale=1, key=jax.random.key(0)), normal(2, 2, 3)
)


# Both derivatives are ten times the true ones, which shows whether they were used.
@jax.custom_jvp
def product_jvp(w, x):
    return w @ x


product_jvp.defjvp(lambda p, t: (product_jvp(*p), 10 * (t[0] @ p[1]) + 10 * (p[0] @ t[1])))


@jax.custom_vjp
def product_vjp(w, x):
    return w @ x


product_vjp.defvjp(
    lambda w, x: (w @ x, (w, x)),
    lambda saved, g: (10 * jnp.outer(g, saved[1]), 10 * (g @ saved[0])),
)
products = pytest.mark.parametrize("product", [product_jvp, product_vjp], ids=["jvp", "vjp"])
wrappers = pytest.mark.parametrize(
    "wrap", [lambda f: f, jax.jit, jax.checkpoint], ids=["bare", "jit", "checkpoint"]
)


def total(x):
    return jnp.sum(jax.tree.leaves(x)[0] ** 2)


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit])
def test_vmap_in_both_orders(wrap):
    for function in (jax.vmap(quax.quaxify(jnp.dot)), quax.quaxify(jax.vmap(jnp.dot))):
        result = wrap(function)(Unitful(W, meters), W)
        assert result.units == {meters: 1}
        assert_close(bare(result), jnp.sum(W * W, axis=1))


@every_way
def test_grad_inside_gives_the_units_of_the_derivative(run):
    gradient = run(jax.grad(lambda x: jnp.sum(x[1:] ** 3) + jnp.abs(x[0] * x[0] * x[0])))
    result = gradient(Unitful(X, meters))
    assert result.units == {meters: 2}
    assert_close(bare(result), 3 * X**2 * jnp.array([jnp.sign(X[0]), 1, 1]))


def test_grad_outside_keeps_the_structure_of_the_argument():
    gradient = jax.grad(lambda x: quax.quaxify(lambda x: jnp.sum(x**3))(x).array)(
        Unitful(X, meters)
    )
    assert gradient.units == {meters: 1}
    assert_close(bare(gradient), 3 * X**2)


@products
@every_way
def test_custom_derivative_keeps_the_type(product, run):
    result = run(product)(W, Unitful(X, meters))
    assert result.units == {meters: 1}
    assert_close(bare(result), W @ X)


@products
@wrappers
@pytest.mark.parametrize("cls", [Wrapper, Sticky, lambda x: Unitful(x, meters)])
def test_custom_gradient_outside(product, wrap, cls):
    gradient = jax.grad(lambda *args: total(quax.quaxify(wrap(product))(*args)), (0, 1))
    expected = jax.grad(lambda *args: total(product(*args)), (0, 1))(W, X)
    for _ in range(2):
        result = gradient(W, cls(X))
        assert type(result[1]) is type(cls(X))
        assert_close(bare(result), expected, 1e-4)


@products
@every_way
def test_custom_gradient_inside(product, run):
    gradient = jax.grad(lambda x: total(product(W, x)))
    result = run(gradient)(Unitful(X, meters))
    assert result.units == {meters: 1}
    assert_close(bare(result), gradient(X), 1e-4)


@products
@wrappers
def test_custom_gradient_reaches_lora_factors(product, wrap):
    gradient = jax.grad(lambda w: total(quax.quaxify(wrap(product))(w, X)))(LORA)
    expected = jax.grad(lambda a, b: total(product(W + a @ b, X)), (0, 1))(LORA.a, LORA.b)
    assert_close(tuple(jax.tree.leaves(gradient)), (jnp.zeros_like(W), *expected), 1e-4)


@products
def test_custom_gradient_under_vmap_and_scan(product):
    def program(w, xs):
        return total(lax.map(lambda x: product(w, x), xs) + jax.vmap(product, (None, 0))(w, xs))

    with jax.check_tracer_leaks(True):
        gradient = jax.jit(jax.grad(quax.quaxify(program)))(LORA, W)
    expected = jax.grad(lambda a: program(W + a @ LORA.b, W))(LORA.a)
    assert_close(gradient.a, expected, 1e-4)


@products
def test_custom_gradient_beside_a_value_with_no_leaves(product):
    def program(x, zero):
        return total(product(zero, x) + product(W, x))

    gradient = jax.grad(quax.quaxify(program))(X, Zero((3, 3), jnp.float32))
    assert_close(gradient, jax.grad(program)(X, jnp.zeros((3, 3))), 1e-4)


def test_constant_with_no_leaves_is_not_its_own_tangent():
    class Identity(quax.ArrayValue):
        def aval(self):
            return jax.core.ShapedArray((3, 3), jnp.float32)

        def materialise(self):
            raise ValueError("Refusing to materialise.")

    @quax.register(lax.dot_general_p)
    def dot_general_identity(w: Identity, x: jax.Array, **params):
        return x

    _, tangent = jax.jvp(lambda x: quax.quaxify(product_jvp)(Identity(), x), (X,), (W[0],))
    assert_close(tangent, 10 * W[0])


def test_custom_jvp_forwards_and_twice():
    def loss(x):
        return total(quax.quaxify(product_jvp)(W, Sticky(x)))

    assert_close(jax.hessian(loss)(X), jax.hessian(lambda x: total(product_jvp(W, x)))(X), 1e-4)


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit])
def test_custom_jvp_that_closes_over_a_value(wrap):
    def program(scale, x):
        scaled = jax.custom_jvp(lambda x: scale * x)
        scaled.defjvps(lambda t, _, x: scale * t)
        return scaled(x)

    result = wrap(quax.quaxify(program))(Unitful(X, meters), X)
    assert result.units == {meters: 1}
    assert_close(bare(result), X * X)


def test_symbolic_zero_tangent_arrives_whole():
    seen = []

    def derivative(primals, tangents):
        seen.append(type(tangents[0]))
        return primals[0] @ primals[1], primals[0] @ tangents[1]

    product = jax.custom_jvp(lambda w, x: w @ x)
    product.defjvp(derivative, symbolic_zeros=True)
    gradient = jax.grad(lambda x: quax.quaxify(product)(LORA, x).sum())(X)
    assert seen == [jax.custom_derivatives.SymbolicZero]
    assert_close(gradient, (W + LORA.a @ LORA.b).sum(axis=0))


def test_custom_jvp_of_a_sparse_array():
    shift = jax.custom_jvp(lambda s, x: s + x)
    shift.defjvp(lambda p, t: (p[0] + p[1], 10 * t[0] + t[1]))

    def loss(data):
        return quax.quaxify(shift)(BCOO(data, jnp.array([[0], [2]]), (3,)), X) @ X

    assert_close(jax.grad(loss)(jnp.ones(2)), 10 * X[::2])


def test_custom_vjp_cannot_give_a_lora_array():
    identity = jax.custom_vjp(lambda w: w)
    identity.defvjp(lambda w: (w, None), lambda _, g: (g,))
    with pytest.raises(RuntimeError, match="Refusing to materialise"):
        jax.grad(quax.quaxify(lambda w: total(identity(w) @ X)))(LORA)


def test_custom_derivatives_that_mix_scales_are_refused():
    class Length(Sticky):
        scales: tuple[float, ...] = eqx.field(static=True)

        @staticmethod
        def default(primitive, values, params):
            lengths = [x for x in values if isinstance(x, Length)]
            result = Sticky.default(primitive, values, params).array
            return Length(result, sum((x.scales for x in lengths), ()))

    @quax.register(lax.add_p)
    def add_length_length(x: Length, y: Length):
        return Length(x.array + y.array * y.scales[0] / x.scales[0], x.scales)

    by_jvp, by_vjp = jax.custom_jvp(lambda x, y: x + y), jax.custom_vjp(lambda x, y: x + y)
    by_jvp.defjvp(lambda p, t: (p[0] + p[1], t[1] + t[0]))
    by_vjp.defvjp(lambda x, y: (x + y, None), lambda _, g: (g, g))

    def gradient(add, scale):
        x, y = Length(jnp.array(1.0), (1000,)), Length(jnp.array(2.0), (scale,))
        return jax.grad(lambda y: quax.quaxify(add)(x, y).array)(y)

    assert_close(bare([gradient(by_jvp, 1000), gradient(by_vjp, 1000)]), [1.0, 1.0])
    with pytest.raises(ValueError, match="different structures"):
        gradient(by_jvp, 1)
    with pytest.raises(TypeError, match="different scales"):
        gradient(by_vjp, 1)


def test_custom_jvp_passes_a_lora_array_on():
    identity = jax.custom_jvp(lambda w: w)
    identity.defjvp(lambda p, t: (p[0], t[0]))
    value, gradient = jax.value_and_grad(quax.quaxify(lambda w: total(identity(w) @ X)))(LORA)
    expected = jax.value_and_grad(lambda b: total((W + LORA.a @ b) @ X))(LORA.b)
    assert_close((value, gradient.b), expected, 1e-4)


@products
def test_factored_type_must_say_how_it_is_differentiated(product):
    class RankOne(quax.ArrayValue):
        u: jax.Array
        v: jax.Array

        def aval(self):
            return jax.core.ShapedArray((3, 3), jnp.float32)

        def materialise(self):
            raise ValueError("Refusing to materialise.")

    @quax.register(lax.dot_general_p)
    def dot_general_rank_one(w: RankOne, x: jax.Array, **params):
        return w.u * (w.v @ x)

    @quax.register(lax.dot_general_p)
    def dot_general_vector_rank_one(x: jax.Array, w: RankOne, **params):
        return (x @ w.u) * w.v

    assert_close(quax.quaxify(product)(RankOne(X, X), X), X * (X @ X))
    with pytest.raises(TypeError, match="differentiable_form"):
        jax.grad(lambda w: total(quax.quaxify(product)(w, X)))(RankOne(X, X))


def stored_logarithm(primitive, rule, has_form):
    class Log(quax.ArrayValue):
        log: jax.Array

        def aval(self):
            return jax.typeof(self.log)

        def materialise(self):
            raise ValueError("Refusing to materialise.")

        @staticmethod
        def default(primitive, values, params):
            arrays = [jnp.exp(x.log) if isinstance(x, Log) else x for x in values]
            return primitive.bind(*arrays, **params)

        if has_form:

            def differentiable_form(self):
                return jnp.exp(self.log)

    @quax.register(primitive)
    def double_log(x: Any, y: Log, **params):
        if primitive is lax.mul_p and jnp.ndim(x):
            return Log.default(primitive, [x, y], params)
        return Log(rule(x, y))

    return Log(X)


@products
@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit])
@pytest.mark.parametrize(
    "rule",
    [
        (lax.add_p, lambda x, y: jnp.logaddexp(x.log, y.log)),
        (lax.mul_p, lambda x, y: jnp.log(x) + y.log),
    ],
)
def test_a_type_that_its_rules_show_to_be_non_linear_needs_a_form(product, wrap, rule):
    gradient = wrap(jax.grad(lambda x: total(quax.quaxify(product)(W, x))))
    with pytest.raises(TypeError, match="differentiable_form"):
        gradient(stored_logarithm(*rule, has_form=False))
    expected = jax.grad(lambda log: total(product(W, jnp.exp(log))))(X)
    assert_close(bare(gradient(stored_logarithm(*rule, has_form=True))), expected)


def cube_root(x):
    def bisect(f, guess):  # Its own derivative is zero.
        def halve(i, low):
            middle = low + 2.0**-i
            return jnp.where(f(middle) < 0, middle, low)

        return lax.fori_loop(-2, 20, halve, guess)

    return lax.custom_root(lambda y: y**3 - x, 0.0, bisect, lambda g, y: y / g(1.0))


@every_way
@pytest.mark.parametrize("fn", [lambda x: jnp.frexp(x)[0], lambda x: jnp.ldexp(x, 3), cube_root])
def test_hijax_primitives_of_jax_keep_their_derivatives(run, fn):
    x = jnp.float32(5)
    assert isinstance(run(fn)(Sticky(x)), Sticky)
    outside = jax.grad(lambda x: bare(quax.quaxify(fn)(x)))(Sticky(x))
    assert_close(bare([outside, run(jax.grad(fn))(Sticky(x))]), [jax.grad(fn)(x)] * 2, 1e-4)
