"""LoRA against dense weights, alone and as a diffrax vector field."""

import diffrax
import equinox as eqx
import jax
import jax.numpy as jnp
import pytest
from dispatch.support import bare, both_ways, every_way, normal
from jax import lax
from support import assert_close

import quax
from quax.examples.lora import LoraArray, loraify
from quax.examples.unitful import Unitful, meters

pytestmark = pytest.mark.usefixtures("no_leak_check")

KEY = jax.random.key(0)


def is_lora(x):
    return isinstance(x, LoraArray)


def trained(tree):
    """With `b` away from zero, so that the low-rank term matters."""

    def train(x):
        return eqx.tree_at(lambda x: x.b, x, normal(7, *x.b.shape)) if is_lora(x) else x

    return jax.tree.map(train, tree, is_leaf=is_lora)


def dense(tree):
    def merge(x):
        return lax.stop_gradient(x._w) + x.a @ x.b if is_lora(x) else x

    return jax.tree.map(merge, tree, is_leaf=is_lora)


def lora(*shape, **options):
    return trained(LoraArray(normal(0, *shape), rank=2, scale=0.5, key=KEY, **options))


def test_starts_equal_to_the_weight():
    weight = normal(0, 2, 30, 40).astype(jnp.bfloat16)
    array = LoraArray(weight, rank=5, allow_materialise=True, key=KEY)
    assert (array.a.shape, array.b.shape, array.shape) == ((2, 30, 5), (2, 5, 40), (2, 30, 40))
    assert array.a.dtype == array.b.dtype == jnp.bfloat16
    assert float(array.a.std()) == pytest.approx(0.01, rel=0.2)
    assert (array.materialise() == weight).all()
    with pytest.raises(ValueError, match="two or more axes"):
        LoraArray(jnp.ones(3), rank=1, key=KEY)


@both_ways
@pytest.mark.parametrize(
    "shape, other, contracting, batch",
    [
        ((3, 4), (4,), ((1,), (0,)), ((), ())),
        ((3, 4), (5, 3, 2), ((0,), (1,)), ((), ())),
        ((2, 3, 4), (4, 5), ((2,), (0,)), ((), ())),
        ((2, 3, 4), (3, 5, 2), ((1,), (0,)), ((0,), (2,))),
        ((5, 2, 3, 4), (4, 2, 6, 5), ((3, 0), (0, 3)), ((1,), (1,))),
    ],
)
def test_products_stay_factored_on_either_side(run, shape, other, contracting, batch):
    def products(w, x):
        left = lax.dot_general(w, x, (contracting, batch))
        return left, lax.dot_general(x, w, (contracting[::-1], batch[::-1]))

    w, x = lora(*shape), normal(1, *other)
    assert_close(run(products)(w, x), products(dense(w), x), 1e-4)


@pytest.mark.parametrize(
    "fn", [jnp.sin, lambda w: jnp.tensordot(w, w), lambda w: jax.vmap(jnp.dot)(w, jnp.ones((3, 4)))]
)
def test_other_operations_materialise_only_if_allowed(fn):
    with pytest.raises(RuntimeError, match="Refusing to materialise"):
        quax.quaxify(fn)(lora(3, 4))
    w = lora(3, 4, allow_materialise=True)
    assert_close(quax.quaxify(fn)(w), fn(dense(w)))


@every_way
def test_products_with_other_values(run):
    w, v = lora(3, 4), lora(4, 5)
    assert_close(run(jnp.matmul)(w, v), dense(w) @ dense(v))
    length = run(jnp.matmul)(w, Unitful(jnp.ones(4), meters))
    assert length.units == {meters: 1}
    assert_close(bare(length), dense(w).sum(axis=1))


def test_preferred_element_type():
    w = jax.tree.map(lambda x: x.astype(jnp.bfloat16), lora(3, 4))
    x = jnp.ones(4, jnp.bfloat16)
    result = quax.quaxify(jnp.matmul)(w, x, preferred_element_type=jnp.float32)
    assert_close(result, dense(lora(3, 4)).sum(axis=1), 0.05)


@pytest.mark.parametrize("frozen", [True, False])
def test_weight_has_a_gradient_only_when_not_frozen(frozen):
    loss = quax.quaxify(lambda w: jnp.sum(w @ jnp.ones(4)))
    gradient = jax.grad(loss)(lora(3, 4, stop_gradient=frozen))
    assert_close(gradient.w, jnp.full((3, 4), 0.0 if frozen else 1.0))


def test_stop_gradient_freezes_the_factors_too():
    gradient = jax.grad(quax.quaxify(lambda w: jnp.sum(lax.stop_gradient(w) @ jnp.ones(4))))
    assert_close(gradient(lora(3, 4)), jax.tree.map(jnp.zeros_like, lora(3, 4)))


def test_loraify_adapts_each_linear_with_its_own_key():
    mlp = eqx.nn.MLP(4, 4, 4, 2, key=KEY)
    adapted = loraify(mlp, rank=2, key=KEY)
    assert len({float(layer.weight.a[0, 0]) for layer in adapted.layers}) == 3
    assert_close(quax.quaxify(adapted)(jnp.ones(4)), mlp(jnp.ones(4)))
    adapted, xs = trained(adapted), normal(1, 5, 4)
    batched = eqx.filter_jit(quax.quaxify(lambda model, xs: jax.vmap(model)(xs)))
    assert_close(batched(adapted, xs), jax.vmap(dense(adapted))(xs))


def solve(model, y0):
    term = diffrax.ODETerm(lambda t, y, model: model(y))
    controller = diffrax.PIDController(rtol=1e-4, atol=1e-4)
    solution = diffrax.diffeqsolve(
        term, diffrax.Heun(), 0, 1, 0.1, y0, model, stepsize_controller=controller, max_steps=128
    )
    return jnp.sum(solution.ys**2)


def test_diffrax_solves_and_differentiates_a_lora_field():
    mlp = eqx.nn.MLP(2, 2, 8, 1, jnp.tanh, key=KEY)
    model, y0 = trained(loraify(mlp, rank=2, scale=0.3, key=KEY)), jnp.array([1.0, -0.5])
    expected = eqx.filter_value_and_grad(lambda model: solve(dense(model), y0))(model)
    assert_close(quax.quaxify(solve)(model, y0), expected[0], 1e-4)
    assert_close(eqx.filter_value_and_grad(quax.quaxify(solve))(model, y0), expected, 1e-3)
    assert jnp.abs(expected[1].layers[0].weight.a).max() > 0.01
