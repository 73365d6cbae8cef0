import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from state.blocks import XS, all_differ, any_child, assert_leaves_close
from support import assert_close, eager_and_jitted, raises_each_time

from axnt import State, implicit, init, managed, next_key, pack, reseed, restores, unpack


def draw(*_):
    return jax.random.bits(next_key())


@restores(rng=jax.random.key(0))
def draw_own(*_):
    global rng
    rng, key = jax.random.split(rng)
    return jax.random.bits(key)


def by_hand(stream, count):
    numbers = []
    for _ in range(count):
        stream, key = jax.random.split(stream)
        numbers.append(jax.random.bits(key))
    return stream, jnp.stack(numbers)


@eager_and_jitted
def test_each_call_splits_the_stream(wrap):
    def four():
        first, looped = draw(), lax.map(draw, XS[:2])
        return jnp.stack([first, *looped, lax.cond(True, draw, lambda: jnp.uint32(0))])

    step = wrap(implicit(four))
    state = init(step)
    assert_close(step(None), step(state))
    for _ in range(2):
        expected = by_hand(state.next_key, 4)
        state, numbers = step(pickle.loads(pickle.dumps(state)))
        assert_close((state.next_key, numbers), expected)


def counted_loop(limit):
    def body(carry):
        return carry[0] + 1, draw()

    return lax.while_loop(lambda carry: carry[0] < limit, body, (0.0, draw()))[1]


def drawing_predicate(_):
    seen = []

    def predicate(carry):
        jax.debug.callback(lambda number: seen.append(number), draw())
        return carry < 2

    lax.while_loop(predicate, lambda carry: carry + 1, 0)
    return seen


child, jitted_child = (
    managed("{i}")(w(implicit(lambda i: draw()))) for w in (lambda f: f, jax.jit)
)
flat_child = managed(jax.jit(implicit(draw)))
streams = managed("streams")(jax.vmap(implicit(lambda _: (draw(), draw_own()))))
layers = managed("layers", per_iteration=True)(implicit(lambda _: (draw(), draw_own())))

PLACES = {
    "vmap": lambda: jax.vmap(draw)(XS),
    "vmap twice": lambda: jax.vmap(lambda _: (draw(), jax.vmap(draw)(XS)))(XS),
    "scan in vmap": lambda: jax.vmap(lambda _: lax.map(draw, XS))(XS),
    "vmap in scan": lambda: lax.map(lambda _: jax.vmap(draw)(XS), XS),
    "batched cond": lambda: jax.vmap(lambda x: lax.cond(x > 0, draw, lambda: draw() ^ draw()))(XS),
    "batched while": lambda: jax.vmap(counted_loop)(XS),
    "batches": lambda: lax.map(draw, XS, batch_size=2),
    "branches": lambda: [child(..., 0), child(..., 1), jitted_child(..., 2), jitted_child(..., 3)],
    "flat": lambda: [flat_child(...), flat_child(...)],
    "children in vmap": lambda: jax.vmap(lambda _: (child(..., 0), jitted_child(..., 1)))(XS),
    "streams": lambda: streams(..., XS),
    "layers": lambda: lax.map(lambda x: layers(..., x), XS),
}


@pytest.mark.parametrize("place", PLACES.values(), ids=PLACES)
def test_no_key_comes_twice(place):
    step = jax.jit(implicit(lambda: (draw(), place(), draw())))
    state, first = step(init(step))
    assert all_differ(first, step(state)[1])


@pytest.mark.parametrize("name", ["vmap", "branches", "streams", "layers"])
def test_an_eager_step_from_none_draws_the_same(name):
    step = implicit(PLACES[name])
    assert_close(step(None), jax.jit(step)(init(step)))


def test_a_predicate_draws_fresh_keys():
    step = implicit(lambda: (drawing_predicate(None), drawing_predicate(None), draw()))
    _, numbers = step(None)
    jax.effects_barrier()
    assert len(jax.tree.leaves(numbers)) == 7 and all_differ(numbers)


@eager_and_jitted
@pytest.mark.parametrize(
    "derivative", [jax.grad, jax.jacfwd, lambda f: jax.grad(jax.checkpoint(f))]
)
def test_a_derivative_sees_the_key_of_the_forward_pass(wrap, derivative):
    def loss(xs, key):
        return jnp.sin(xs * jax.random.normal(key, (3,))).sum()

    step = wrap(implicit(derivative(lambda xs: loss(xs, next_key()))))
    stream, key = jax.random.split(init(step, XS).next_key)
    assert_leaves_close(step(None, XS), (stream, jax.grad(loss)(XS, key)))


def test_a_vmap_around_the_boundary_is_a_plain_vmap():
    step = implicit(draw)
    assert_close(jax.vmap(step, (None, 0))(None, XS)[1], jnp.full(3, step(None)[1]))


@any_child
def test_reseed_reaches_every_key_and_nothing_else(inner):
    step = inner(implicit(lambda: (draw(), streams(..., XS), child(..., 0))))
    start = State(init(step), count=jnp.ones(2))
    states = [reseed(start, seed) for seed in (0, 1, jax.random.key(0))]
    assert all_differ([step(state)[1] for state in (start, *states)])
    assert_close(reseed(step(start)[0], 1), states[1])
    assert_close(unpack(reseed(pack(start), 1)), states[1])
    assert_close(jax.jit(reseed)(start, 1), states[1])
    assert_close(states[0].count, start.count)


def test_reseeding_nothing_is_an_error():
    raises_each_time(ValueError, r"init\(step", reseed, None, 0)


@restores(noise=jax.random.PRNGKey(0))
def draw_raw(*_):
    global noise
    noise, key = jax.random.split(noise)
    return jax.random.bits(key)


@any_child
def test_old_style_keys_are_refused_only_where_they_would_draw_alike(inner):
    named = managed("{i}")(inner(implicit(draw_raw_named := lambda i: draw_raw())))
    one, two = implicit(lambda: named(..., 0)), implicit(lambda: (named(..., 0), named(..., 1)))
    assert one(None)[1] == implicit(draw_raw_named)(None, 0)[1]
    assert all_differ(two({str(i): {"noise": jax.random.PRNGKey(i)} for i in range(2)})[1])
    mapped = managed("m")(jax.vmap(implicit(draw_raw)))
    stacked = managed("s", per_iteration=True)(inner(implicit(draw_raw)))
    for mistake in [
        lambda: two(None),
        lambda: init(two),
        lambda: implicit(lambda: mapped(..., XS))(None),
        lambda: implicit(lambda: lax.map(lambda x: stacked(..., x), XS))(None),
        lambda: reseed(init(one), 1),
    ]:
        raises_each_time(TypeError, r"noise.*Use `jax\.random\.key`", mistake)


def test_misuse():
    raises_each_time(NameError, "'next_key'.*no boundary", next_key)
    raises_each_time(ValueError, "Rename", lambda: restores(next_key=np.zeros(2)))
