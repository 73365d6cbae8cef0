import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from state.blocks import cell, chain, update
from support import assert_close, eager_and_jitted, raises_each_time

import quax
from axnt import State, implicit, init, managed, restores
from quax.examples.zero import Zero

xs = jnp.array([0.5, -1.0, 2.0])


@restores(count=0)
def tick():
    global count
    count += 1
    return count


@restores(rng=jax.random.key(0))
def mask():
    global rng
    rng, key = jax.random.split(rng)
    return jax.random.bernoulli(key, 0.5, (64,))


def body(total, x):
    return total + cell(x), None


def scanned(xs):
    return lax.scan(body, 0.0, xs)[0]


def three_calls(step, *args):
    """The first call traces, and the others hit JAX's caches with a state that has moved on."""
    state, outcomes = None, []
    for _ in range(3):
        state, result = step(state, *args)
        outcomes.append((state, result))
    return outcomes


LOOPS = {
    "scan": scanned,
    "reversed": lambda xs: lax.scan(body, 0.0, xs[::-1], reverse=True, unroll=2)[0],
    "fori": lambda xs: lax.fori_loop(0, len(xs), lambda i, t: t + cell(xs[i]), 0.0),
    "map": lambda xs: lax.map(cell, xs).sum(),
    "checkpointed": lambda xs: lax.scan(jax.checkpoint(body), 0.0, xs)[0],
    "nested": lambda xs: lax.map(scanned, xs[None]).sum(),
}


@eager_and_jitted
@pytest.mark.parametrize("loop", LOOPS.values(), ids=LOOPS)
def test_gradients_inside_the_boundary_flow_through_carried_state(wrap, loop):
    h = 0.25
    for state, result in three_calls(wrap(implicit(jax.value_and_grad(loop))), xs):
        assert_close(result, jax.value_and_grad(lambda xs, h=h: chain(h, xs)[1])(xs))
        h = chain(h, xs)[0]
        assert_close(state, State(h=h))


@eager_and_jitted
@pytest.mark.parametrize(
    "transform",
    [
        lambda f: lambda x: jax.jvp(f, (x,), (x,)),
        lambda f: lambda x: jax.vjp(f, x)[1](2.0),
        lambda f: lambda x: jax.linearize(f, x)[1](x),
        jax.jacfwd,
        jax.jacrev,
        jax.hessian,
    ],
)
def test_every_derivative_updates_once(wrap, transform):
    state, result = wrap(implicit(transform(scanned)))(None, xs)
    assert_close(result, transform(lambda xs: chain(0.25, xs)[1])(xs))
    assert_close(state, State(h=chain(0.25, xs)[0]))


@eager_and_jitted
@pytest.mark.parametrize("n", [0, 4])
def test_while_loops_including_zero_iterations(wrap, n):
    step = wrap(implicit(lambda n: lax.fori_loop(0, n, lambda i, _: tick(), 0)))
    assert [state.count for state, _ in three_calls(step, jnp.array(n))] == [n, 2 * n, 3 * n]


@eager_and_jitted
def test_a_scan_of_length_zero(wrap):
    assert wrap(implicit(scanned))(None, xs[:0])[0].h == 0.25


@eager_and_jitted
def test_a_predicate_may_read_but_not_write(wrap):
    below = restores(count=0)(lambda limit: count < limit)
    step = implicit(lambda: lax.while_loop(lambda _: below(5), lambda _: tick(), 0))
    assert wrap(step)(None)[0].count == 5
    step = implicit(lambda: lax.while_loop(lambda _: tick() < 5, lambda c: c, 0))
    raises_each_time(RuntimeError, "'count'.*test_transforms.py.*predicate", wrap(step), None)


@eager_and_jitted
def test_only_the_arm_taken_updates(wrap):
    arms = [lambda: cell(1.0), lambda: cell(2.0) + tick(), lambda: 0.0]
    step = wrap(implicit(lambda i: lax.switch(i, arms)))
    expected = [(0, update(0.25, 1.0)), (1, update(0.25, 2.0)), (0, 0.25)]
    assert_close([step(None, i)[0] for i in range(3)], [State(count=n, h=h) for n, h in expected])


@eager_and_jitted
def test_arms_must_declare_a_shared_key_alike(wrap):
    def step(default):
        other = restores(count=default)(lambda: 0)
        return wrap(implicit(lambda: lax.cond(True, tick, other)))

    assert step(0)(None)[0].count == 1
    raises_each_time(ValueError, "'count' has a different default", step(7), None)
    raises_each_time(TypeError, "'count' is declared as", step(0.0), None)


@eager_and_jitted
@pytest.mark.parametrize(
    "fn",
    [
        lambda: (cell(1.0), scanned(xs)),
        lambda: (scanned(xs), scanned(xs)),
        lambda: lax.map(lambda x: cell(x) + cell(x), xs),
        lambda: (lax.cond(True, cell, lambda x: x, 1.0), cell(1.0)),
    ],
)
def test_one_restore_holds_across_control_flow(wrap, fn):
    raises_each_time(RuntimeError, "'h' was already restored", wrap(implicit(fn)), None)


def test_a_cached_body_still_needs_its_boundary():
    implicit(scanned)(None, xs)
    raises_each_time(NameError, "'h'", scanned, xs)
    raises_each_time(NameError, "`scanned`", implicit(lambda: jax.jit(scanned)(xs)), None)


@eager_and_jitted
def test_each_step_of_a_scan_draws_a_fresh_mask(wrap):
    outcomes = three_calls(wrap(implicit(lambda: lax.map(lambda _: mask(), xs))))
    assert len({row.tobytes() for _, masks in outcomes for row in np.asarray(masks)}) == 9


@eager_and_jitted
def test_a_key_advances_once_under_grad_and_a_checkpointed_counter_ticks_once(wrap):
    loss = jax.checkpoint(lambda x: jnp.sin(x * tick() * mask()).sum())
    key = jax.random.key(0)
    for n, (state, gradient) in enumerate(three_calls(wrap(implicit(jax.grad(loss))), 0.3), 1):
        key, used = jax.random.split(key)
        kept = jax.random.bernoulli(used, 0.5, (64,)).sum()
        assert_close((state, gradient), (State(count=n, rng=key), kept * n * np.cos(0.3 * n)), 1e-4)


@eager_and_jitted
def test_vmap_allows_a_write_that_is_the_same_across_the_batch(wrap):
    mapped = jax.vmap(lambda x: x + cell(lax.pmean(x, "batch")), axis_name="batch")
    state, ys = wrap(implicit(mapped))(None, xs)
    assert_close((state, ys), (State(h=update(0.25, 0.5)), xs + update(0.25, 0.5)))


@eager_and_jitted
@pytest.mark.parametrize(
    "fn",
    [
        cell,
        lambda x: lax.cond(x > 0, tick, lambda: 0),
        lambda x: lax.while_loop(lambda c: c < x, lambda c: c + tick(), 0.0),
        lambda x: scanned(x * xs),
    ],
)
def test_vmap_refuses_a_write_that_differs(wrap, fn):
    message = r"'(h|count)' is written at .*(blocks|test_transforms).py.*managed\(.*jax.vmap"
    raises_each_time(ValueError, message, wrap(implicit(jax.vmap(fn))), None, xs)


@eager_and_jitted
def test_state_passes_through_quaxify(wrap):
    step = wrap(implicit(lambda: quax.quaxify(lambda z: scanned(xs + z))(Zero((3,), jnp.float32))))
    h, y = chain(0.25, xs)
    assert_close(step(None), (State(h=h), y))


@jax.jit
def jitted_reader(x):
    return x + level


def reader(total, x):
    return total + level, None


def assigner(*_):
    global level
    level = 5.0


def leaker(x):
    global level
    level += x
    return x


@eager_and_jitted
@pytest.mark.parametrize(
    "use, message",
    [
        (lambda: jitted_reader(1.0), "reads state 'level'.*stale"),
        (lambda: lax.scan(reader, 0.0, xs), "reads state 'level'.*stale"),
        (lambda: jax.checkpoint(reader)(0.0, 0.0), "reads state 'level'.*stale"),
        (lambda: lax.cond(False, assigner, lambda: None), "assigns state 'level'"),
        (lambda: jax.jit(assigner)(), "assigns state 'level'"),
        (lambda: lax.map(lambda x: assigner(), xs), "assigns state 'level'"),
        (lambda: jax.grad(leaker)(1.0), "'level' was assigned inside"),
        (lambda: jax.vmap(leaker)(xs), "'level'"),
    ],
)
def test_a_global_used_outside_its_blocks_frame(wrap, use, message):
    step = wrap(implicit(restores(level=1.0)(use)))
    with jax.check_tracer_leaks(False):  # JAX's own check would speak first.
        raises_each_time((RuntimeError, TypeError), message, step, None)


@eager_and_jitted
def test_a_dict_may_change_in_place_in_the_block_but_not_in_an_arm(wrap):
    @implicit
    @restores(table={"a": 1.0})
    def allowed():
        table.update(a=lax.cond(True, lambda: table["a"] + 1, lambda: 0.0))
        lax.cond(True, lambda: table["a"], lambda: 0.0)

    assert [state.table["a"] for state, _ in three_calls(wrap(allowed))] == [2, 3, 4]
    block = restores(table={"a": 1.0})
    step = implicit(block(lambda: lax.cond(False, lambda: table.update(a=5.0), lambda: None)))
    raises_each_time(RuntimeError, "'table' was changed in place", wrap(step), None)


def test_a_transform_that_would_swallow_the_write_is_refused():
    step = implicit(lambda x: jax.linear_transpose(lambda x: (cell(x), x)[1], x)(1.0))
    with jax.check_tracer_leaks(False):
        raises_each_time(NameError, "'h'", step, None, 1.0)


@eager_and_jitted
def test_a_body_defined_in_the_block_reads_the_current_value(wrap):
    @implicit
    @restores(level=0.0)
    def step():
        global level
        level += 1
        return lax.scan(lambda total, x: reader(total, x), 0.0, xs)[0]

    assert [y for _, y in three_calls(wrap(step))] == [3, 6, 9]


def test_an_eager_loop_compiles_once():
    step, compiles = implicit(scanned), []
    state = three_calls(step, xs)[-1][0]

    def listen(event, *_, **__):
        compiles.extend([event] * ("backend_compile" in event))

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        with jax.check_tracer_leaks(False):
            step(state, xs)
            compiles.clear()
            step(state, xs)
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)
    assert compiles == []


def test_batches_with_a_remainder_are_one_restore():
    step = implicit(lambda fn: lax.map(fn, xs, batch_size=2))
    assert step(None, lambda _: tick())[1].tolist() == [1, 1, 2]
    raises_each_time(RuntimeError, "already restored", step, None, lambda _: tick() + tick())


def test_a_child_first_used_inside_a_loop():
    child = managed("inner")(jax.jit(implicit(cell)))
    step = implicit(lambda xs: lax.map(lambda x: child(..., x), xs).sum())
    assert init(step, xs).inner.h == 0.25
    h, y = chain(0.25, xs)
    assert_close(step(None, xs), (State(inner=State(h=h)), y))
