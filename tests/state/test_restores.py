import functools
import threading
from concurrent.futures import ThreadPoolExecutor

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from support import assert_close, eager_and_jitted, raises_each_time

from axnt import State, implicit, init, restores


@restores(momentum=jnp.ones(()))
def block(x):
    global momentum
    momentum += x
    return x + momentum


def writer(default):
    @implicit
    @restores(slot=default)
    def write(value):
        global slot
        slot = value

    return write


@eager_and_jitted
def test_state_is_saved_and_restored(wrap):
    step, state, results = wrap(implicit(block)), None, []
    for x in (2.0, 3.0, 4.0):
        state, y = step(state, x)
        results.append((state.momentum, y))
    assert results == [(3, 5), (6, 9), (10, 14)]


def doubled():
    return 2 * seen


@eager_and_jitted
def test_helpers_in_the_module_see_the_key(wrap):
    @restores(seen=1.0)
    def outer(x):
        global seen
        seen += x
        return doubled()

    assert wrap(implicit(outer))(None, 2.0)[1] == 6
    assert "seen" not in globals()


existing = "mine"


def test_an_existing_global_comes_back_and_a_failed_block_saves_nothing():
    @restores(existing=0.0)
    def update(fail):
        global existing
        existing += 1
        if fail:
            raise KeyError

    @implicit
    def step():
        with pytest.raises(KeyError):
            update(True)
        assert existing == "mine"
        update(False)

    assert step(None)[0].existing == 1
    assert existing == "mine"
    assert all(type(key) is str for key in globals())


@eager_and_jitted
def test_initialiser_gets_shapes(wrap):
    received = []

    def make(x, scale):
        received.append(x)
        return jnp.zeros((x.shape[0], 3))

    @implicit
    @restores(cache=make)
    def step(x, scale):
        global cache
        cache += x[:, None] * scale

    for rows in (2, 5):
        assert_close(wrap(step)(None, jnp.ones(rows), scale=2.0)[0].cache, np.full((rows, 3), 2.0))
    assert all(isinstance(x, jax.ShapeDtypeStruct) for x in received)


@eager_and_jitted
def test_pytree_model_and_key_defaults(wrap):
    linear, optimiser = eqx.nn.Linear(2, 2, key=jax.random.key(0)), optax.adam(0.1)

    def update(model, moments, rng):
        rng, sub = jax.random.split(rng)
        grads = jax.grad(lambda m: m(jax.random.normal(sub, (2,))).sum())(model)
        changes, moments = optimiser.update(grads, moments)
        return optax.apply_updates(model, changes), moments, rng

    expected = linear, optimiser.init(linear), jax.random.key(1)

    @implicit
    @restores(model=expected[0], moments=expected[1], rng=expected[2])
    def step():
        global model, moments, rng
        model, moments, rng = update(model, moments, rng)

    state = None
    for _ in range(3):
        state, expected = wrap(step)(state)[0], update(*expected)
    assert_close((state.model, state.moments, state.rng), expected)


@eager_and_jitted
@pytest.mark.parametrize(
    "default, value",
    [(np.float16(0), np.float32(1.5)), (0.0, 3), (0, True), (np.int8(0), np.int32(7)), (0j, 1.5)],
)
def test_casts_that_keep_or_widen_the_kind(wrap, default, value):
    saved = wrap(writer(default))(None, value)[0].slot
    assert (saved, saved.dtype, saved.weak_type) == (value, jnp.array(default).dtype, False)


@eager_and_jitted
@pytest.mark.parametrize(
    "default, value, shown",
    [
        (0, jnp.float32(0.5), r"int32\[\].*float32\[\]"),
        (0.0, jnp.complex64(1j), "float32.*complex64"),
        (False, jnp.int32(2), "bool.*int32"),
        (np.zeros(2), jnp.zeros(3), r"float32\[2\].*float32\[3\]"),
        (np.zeros(2), jnp.zeros(()), r"float32\[2\].*float32\[\]"),
        ({"a": 0.0}, {"b": jnp.zeros(())}, "'a'.*'b'"),
        (0.0, None, "None"),
        (jax.random.key(0), jnp.uint32(0), "key.*uint32"),
    ],
)
def test_writes_that_would_lose_something(wrap, default, value, shown):
    raises_each_time(TypeError, f"'slot'.*{shown}", wrap(writer(default)), None, value)


def test_an_average_with_an_integer_default_is_refused():
    @implicit
    @restores(average=0)
    def step(x):
        global average
        average = 0.9 * average + 0.1 * x

    raises_each_time(TypeError, "'average'.*test_restores.py", jax.jit(step), None, 1.0)


@eager_and_jitted
def test_a_numpy_default_is_never_changed(wrap):
    default = np.zeros(2, np.float32)

    @implicit
    @restores(total=default)
    def step():
        global total
        total += 1

    assert_close(
        [wrap(step)(None)[0].total, wrap(step)(None)[0].total, default],
        [np.ones(2)] * 2 + [np.zeros(2)],
    )
    default += 5
    assert_close(step.initial_state.total, np.zeros(2))


def test_donation_never_reaches_a_default():
    default = jnp.ones(4)

    @implicit
    @restores(a=default, b=default)
    def step(x):
        global a
        a += x

    donating = jax.jit(step, donate_argnames="state")
    for start in (lambda: step.initial_state, lambda: init(step, 1.0), lambda: step(None, 0.0)[0]):
        for _ in range(2):
            given = start()
            assert_close(donating(given, 1.0)[0], State(a=np.full(4, 2.0), b=np.ones(4)))
            assert given.a.is_deleted()
    assert not default.is_deleted()


@eager_and_jitted
def test_a_second_restore_shows_both_sites(wrap):
    @implicit
    def step(x):
        block(x)
        block(x)

    line = step.fn.__code__.co_firstlineno
    sites = rf"(?s)'momentum' was already restored in this trace.*py:{line + 2}, .*py:{line + 3}, "
    raises_each_time(RuntimeError, sites, wrap(step), None, 1.0)


def test_a_block_inside_a_block_cannot_take_the_same_key():
    outer = restores(momentum=1.0)(lambda x: block(x))
    raises_each_time(RuntimeError, "already restored", implicit(outer), None, 1.0)


def forgets_global(x):
    count = x  # noqa: F841


def takes_parameter(count): ...


def generator():
    yield count


async def coroutine():
    return count


def reads():
    return count


@pytest.mark.parametrize(
    "fn, fix",
    [
        (forgets_global, "global count"),
        (takes_parameter, "Rename"),
        (generator, "generator"),
        (coroutine, "coroutine"),
        *[(t(reads), "transform above") for t in (jax.jit, jax.vmap, jax.grad, jax.checkpoint)],
        (jax.custom_jvp(reads), "transform above"),
        (implicit(reads), "transform above"),
        (functools.partial(reads), "Python function"),
    ],
)
def test_mistakes_are_refused_when_decorating(fn, fix):
    with pytest.raises(TypeError, match=fix):
        restores(count=0)(fn)


@pytest.mark.parametrize("default", ["text", None, {"a": "text"}])
def test_a_default_must_hold_arrays(default):
    with pytest.raises(TypeError, match="count"):
        restores(count=default)


def test_integers_never_wrap_on_the_way_in():
    big = np.int64(2**40)
    for action in [
        lambda: restores(slot=big),
        lambda: writer(0)({"slot": big}, 0),
        lambda: writer(np.int8(0))(None, 300),
    ]:
        with pytest.raises(TypeError, match=r"'slot'.*do not fit"):
            action()


def test_stacked_restores_and_ordinary_wrappers():
    def negated(fn):
        return functools.wraps(fn)(lambda x: -fn(x))

    @implicit
    @restores(first=1.0)
    @negated
    @restores(second=2.0)
    def step(x):
        global first, second
        first, second = second + x, first
        return first

    state, y = step(None, 1.0)
    assert (state.first, state.second, y) == (3, 1, -3)


def test_deleting_a_key_is_an_error():
    @implicit
    @restores(doomed=0.0)
    def step():
        global doomed
        del doomed

    raises_each_time(NameError, "'doomed' was deleted", step, None)


@eager_and_jitted
def test_no_boundary(wrap):
    raises_each_time(NameError, "'momentum'.*missing 'state'.*@implicit", wrap(block), 1.0)


@eager_and_jitted
def test_a_plain_jit_raises_on_cached_calls_too(wrap):
    @jax.jit
    def helper(x):
        return block(x)

    step = wrap(implicit(lambda x: helper(x)))
    raises_each_time(NameError, "'momentum'.*`helper`.*missing 'state'", step, None, 1.0)


@eager_and_jitted
def test_threads_inside_one_block_keep_their_own_state(wrap):
    barrier = threading.Barrier(4, timeout=60)

    @restores(existing=0.0)
    def meet(x):
        global existing
        barrier.wait()
        existing += x
        barrier.wait()
        return existing

    def work(n):
        step = wrap(implicit(lambda x: meet(x)))
        return step({"existing": 100.0 * n}, float(n))

    with ThreadPoolExecutor(4) as pool:
        outcomes = list(pool.map(work, range(4)))
    assert [(state.existing, y) for state, y in outcomes] == [(101 * n,) * 2 for n in range(4)]
    assert existing == "mine"


def read_existing():
    return existing


def test_another_thread_sees_the_modules_own_global_but_for_the_blocks_closures():
    @implicit
    @restores(existing=2.0)
    def step():
        with ThreadPoolExecutor(1) as pool:
            return pool.submit(read_existing).result(), pool.submit(lambda: existing).result()

    assert step(None)[1] == ("mine", 2)
