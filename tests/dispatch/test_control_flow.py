"""Values through scan, while, cond and checkpoint."""

import jax
import jax.numpy as jnp
import pytest
from dispatch.support import Sticky, Wrapper, bare, both_ways, every_way, normal
from jax import lax
from support import assert_close

import quax
from quax.examples.lora import LoraArray
from quax.examples.structured_matrices import TridiagonalMatrix
from quax.examples.unitful import Unitful, meters, seconds
from quax.examples.zero import Zero

X = normal(0, 2, 2)


def by_scan(n, body, start):
    return lax.scan(lambda carry, _: (body(carry), None), start, length=n)[0]


def by_while(n, body, start):
    return lax.while_loop(lambda c: c[0] < n, lambda c: (c[0] + 1, body(c[1])), (0, start))[1]


def by_fori(n, body, start):
    return lax.fori_loop(0, n, lambda _, carry: body(carry), start)


loops = pytest.mark.parametrize("loop", [by_scan, by_while])
values = pytest.mark.parametrize(
    "value",
    [
        Zero((2, 2), jnp.float32),
        Wrapper(X),
        TridiagonalMatrix(X[0, :1], X[1], X[0, 1:], allow_materialise=True),
    ],
    ids=["no leaves", "one leaf", "many leaves"],
)


@every_way
def test_counting_from_zero(run):
    assert_close(run(lambda z: by_fori(5, lambda c: c + 1, z))(Zero((), jnp.float32)), 5.0)


@loops
@values
@pytest.mark.parametrize("n", [0, 3])
def test_carry_changes_between_value_and_plain(loop, value, n):
    def program(v):
        decays = loop(n, lambda carry: carry + 1, v)
        replaced = loop(n, lambda _: v, jnp.ones((2, 2)))
        swapped = loop(n, lambda carry: (carry[1] + 1, carry[0]), (v, v))
        return decays, replaced, swapped

    assert_close(jax.jit(quax.quaxify(program))(value), jax.jit(program)(value.materialise()))


@loops
@values
def test_steady_carry_keeps_its_type(loop, value):
    result = quax.quaxify(lambda v: loop(2, lambda c: (c[1], c[0]), (v, v)))(value)
    assert type(result[0]) is type(value)
    assert_close(result[0], value)


@loops
@every_way
def test_units_in_a_carry(loop, run):
    def fall(x, v, dt):
        return loop(3, lambda x: x + v * dt, x)

    speed = Unitful(2.0, {meters: 1, seconds: -1})
    result = run(fall)(Unitful(1.0, meters), speed, Unitful(0.5, seconds))
    assert result.units == {meters: 1}
    assert_close(bare(result), 4.0)


@loops
@both_ways
@pytest.mark.parametrize("start", [1.0, Unitful(1.0, meters)])
def test_units_may_not_grow_in_a_loop(loop, run, start):
    with pytest.raises(TypeError, match="carry changed structure"):
        run(lambda start, x: loop(3, lambda c: c * x, start))(start, Unitful(2.0, meters))


@loops
@both_ways
@pytest.mark.parametrize("n", [0, 3])
def test_plain_carry_takes_a_type_that_accepts_it(loop, run, n):
    def program(x):
        return loop(n, lambda c: c + x, jnp.ones((2, 2))), loop(n, jnp.ones_like, x)

    results = run(program)(Sticky(X))
    assert [type(x) for x in results] == [Sticky, Sticky]
    assert_close(bare(results), program(X))


@every_way
@pytest.mark.parametrize("order", [1, -1])
def test_arm_of_zeros_takes_the_units_of_the_other(run, order):
    def program(flag, x):
        return lax.cond(flag, *[jnp.square, jnp.zeros_like][::order], x)

    for flag in (True, False):
        result = run(program)(flag, Unitful(X, meters))
        assert result.units == {meters: 2}
        assert_close(bare(result), program(flag, X))


def test_gradient_inside_of_a_scan_and_a_cond():
    def loss(x):
        product = lax.scan(lambda c, row: (c * row.sum(), None), 1.0, x)[0]
        return lax.cond(True, lambda: product * x.sum(), lambda: 1.0)

    assert_close(quax.quaxify(jax.grad(loss))(Sticky(X)).array, jax.grad(loss)(X))


def test_while_predicate_sees_values():
    double = quax.quaxify(lambda x, limit: lax.while_loop(lambda x: x < limit, lambda x: 2 * x, x))
    assert_close(bare(double(Unitful(1.0, meters), Unitful(5.0, meters))), 8.0)
    with pytest.raises(ValueError, match="units"):
        double(Unitful(1.0, meters), Unitful(5.0, seconds))


@both_ways
@pytest.mark.parametrize("length", [0, 4])
def test_scan_slices_and_stacks_values(run, length):
    def program(xs):
        return lax.scan(lambda c, x: (c + 1, x * x * c), 1.0, xs, reverse=True, unroll=2)

    xs = normal(1, length, 2)
    result = run(program)(Unitful(xs, meters))
    assert result[1].units == {meters: 2}
    assert_close(bare(result), program(xs))


def test_scan_over_a_value_with_a_static_shape():
    def program(z):
        return lax.scan(lambda c, x: (c + x + 1, x * c), jnp.ones(2), z)

    carry, ys = quax.quaxify(program)(Zero((3, 2), jnp.float32))
    assert_close((carry, ys), program(jnp.zeros((3, 2))))
    stacked = quax.quaxify(lambda z: lax.map(lambda _: z, jnp.arange(3)))(Zero((2,), jnp.float32))
    assert_close(stacked, jnp.zeros((3, 2)))


def test_effects_run_once_however_often_a_loop_is_traced():
    seen = []

    def program(z):
        def body(carry, x):
            jax.debug.callback(lambda x: seen.append(int(x)), x, ordered=True)
            return carry + 1, z

        return lax.scan(body, z, jnp.arange(2))

    assert_close(quax.quaxify(program)(Zero((), jnp.float32)), (2.0, jnp.zeros(2)))
    jax.effects_barrier()
    assert seen == [0, 1]


def test_scan_over_stacked_lora_layers():
    def program(weights):
        return lax.scan(lambda x, w: (w @ x, None), X[0], weights)[0]

    weights = normal(2, 3, 2, 2)
    lora = LoraArray(weights, rank=1, key=jax.random.key(0))
    assert_close(quax.quaxify(program)(lora), program(weights))


@values
@both_ways
@pytest.mark.parametrize("order", [1, -1])
def test_cond_reconciles_a_value_with_a_plain_array(value, run, order):
    def program(flag, v):
        return lax.cond(flag, *[lambda: v, lambda: jnp.ones((2, 2))][::order])

    for flag in (True, False):
        assert_close(run(program)(flag, value), program(flag, value.materialise()))


@every_way
def test_switch_keeps_a_common_type(run):
    choose = run(lambda i, x: lax.switch(i, [jnp.negative, jnp.abs, lambda x: 3 * x], x))
    for i, expected in enumerate([-X, jnp.abs(X), 3 * X]):
        result = choose(i, Unitful(X, meters))
        assert result.units == {meters: 1}
        assert_close(bare(result), expected)


@pytest.mark.parametrize("other", [jnp.square, jnp.ones_like])
def test_cond_arms_that_cannot_agree(other):
    with pytest.raises(TypeError, match="same pytree structure"):
        quax.quaxify(lambda x: lax.cond(True, jnp.abs, other, x))(Unitful(X, meters))


def test_platform_dependent():
    result = quax.quaxify(lambda x: lax.platform_dependent(x, tpu=jnp.sin, default=jnp.cos))
    assert_close(result(Sticky(X)).array, jnp.cos(X))


@every_way
def test_checkpoint_keeps_the_type(run):
    cube = jax.checkpoint(lambda x: jnp.sum(x * x * x))
    value, gradient = run(jax.value_and_grad(cube))(Unitful(X, meters))
    assert (value.units, gradient.units) == ({meters: 3}, {meters: 2})
    assert_close(bare((value, gradient)), (jnp.sum(X**3), 3 * X**2))


def test_checkpoint_still_recomputes():
    def loss(x):
        return quax.quaxify(jax.checkpoint(lambda x: jnp.sum(jnp.sin(jnp.sin(x)))))(x).array

    assert_close(bare(jax.grad(loss)(Sticky(X))), jnp.cos(jnp.sin(X)) * jnp.cos(X))
    assert str(jax.make_jaxpr(jax.grad(loss))(Sticky(X))).count("= sin") == 3


def double_until(x, limit):
    return lax.while_loop(lambda c: c[0] < limit, lambda c: (c[0] + c[0], c[1] + 1), (x, 0))


@every_way
@pytest.mark.parametrize("wrap", [Sticky, Wrapper, lambda x: Unitful(x, meters)])
@pytest.mark.parametrize("lanes", [(), (3,), (2, 3)])
def test_while_loop_whose_lanes_stop_at_different_times(run, wrap, lanes):
    program = double_until
    for _ in lanes:
        program = jax.vmap(program)
    start, limits = jnp.ones(lanes), jnp.exp(2 * jnp.abs(normal(4, *lanes)))
    result = run(program)(wrap(start), wrap(limits))
    assert_close(bare(result), program(start, limits))
    assert isinstance(result[0], jax.Array if wrap is Wrapper else type(wrap(start)))


@both_ways
def test_lanes_of_a_value_whose_leaves_do_not_follow_them(run):
    class Scaled(Wrapper):
        scale: jax.Array

        def materialise(self):
            return self.array * self.scale

    @quax.register(lax.add_p)
    def add_scaled(x: Scaled, y: Scaled):
        assert x is y
        return Scaled(x.array, 2 * x.scale)

    program, x, limits = jax.vmap(double_until), jnp.ones(3), jnp.array([2.0, 30.0, 9.0])
    assert_close(run(program)(Scaled(x, jnp.float32(1)), limits), program(x, limits))


@every_way
@pytest.mark.parametrize("x", [1.0, -1.0])
def test_cond_on_a_value_that_refuses_to_materialise(run, x):
    def program(x):
        return lax.cond(x > 0, jnp.sin, jnp.cos, x)

    assert_close(run(program)(Sticky(jnp.float32(x))).array, program(jnp.float32(x)))


@both_ways
def test_switch_on_a_value_whose_leaf_is_not_the_index(run):
    class Shifted(Wrapper):
        def materialise(self):
            raise ValueError("Refusing to materialise.")

        @staticmethod
        def default(primitive, values, params):
            numbers = [x.array + 1 if isinstance(x, Shifted) else x for x in values]
            result = primitive.bind(*numbers, **params)
            return result if result.dtype == bool else Shifted(result - 1)

    def program(i):
        return lax.switch(i, [jnp.sin, jnp.cos, jnp.exp], X)

    for i in range(-1, 4):
        assert_close(run(program)(Shifted(jnp.int32(i - 1))), program(i))
