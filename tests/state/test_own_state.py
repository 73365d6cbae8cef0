"""Children with a state for each iteration, and children that are given their first state."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from state.blocks import XS, all_differ, any_child, assert_leaves_close, cell, update
from support import assert_close, eager_and_jitted, raises_each_time

from axnt import State, implicit, in_order, init, managed, pack, restores, unpack
from axnt.quax.examples.unitful import Unitful, meters


def layers_by_hand(hs, xs, reverse=False):
    def body(y, row):
        h = update(row[0], y * row[1])
        return h, h

    y, hs = lax.scan(body, 1.0, (hs, xs), reverse=reverse)
    return hs, y


def scan_over(layer, xs, reverse=False):
    return lax.scan(lambda y, x: (layer(y * x), None), 1.0, xs, reverse=reverse)[0]


@eager_and_jitted
@any_child
@pytest.mark.parametrize(
    "between, reverse",
    [(jax.checkpoint, False), (lambda f: lambda x: lax.cond(x < 9, f, jnp.sin, x), True)],
    ids=["checkpoint", "reversed cond"],
)
def test_a_scan_over_layers_and_its_gradient(wrap, inner, reverse, between):
    child = managed("layers", per_iteration=True)(inner(implicit(cell)))
    layer = between(lambda x: child(..., x))
    step = wrap(implicit(jax.value_and_grad(lambda xs: scan_over(layer, xs, reverse))))
    state, hs = None, jnp.full(3, 0.25)
    for _ in range(2):
        state, result = step(state, XS)
        expected = jax.value_and_grad(lambda xs, hs=hs: layers_by_hand(hs, xs, reverse)[1])(XS)
        hs = layers_by_hand(hs, XS, reverse)[0]
        assert_close((state, result), (State(layers=State(h=hs)), expected))


row = managed("row", per_iteration=True)(implicit(cell))
stack = implicit(lambda xs: scan_over(lambda x: row(..., x), xs))


def test_a_gradient_through_the_stacked_state_and_a_packed_one():
    def loss(step):
        return lambda *args: sum(x.sum() ** 2 for x in jax.tree.leaves(step(*args)))

    state = init(stack, XS)
    expected = jax.grad(loss(layers_by_hand), (0, 1))(state.row.h, XS)
    assert_leaves_close(jax.grad(loss(stack), (0, 1))(state, XS), expected)
    assert_close(unpack(jax.jit(stack)(pack(state), XS)[0]), stack(state, XS)[0])


@eager_and_jitted
def test_it_nests_and_an_outer_loop_carries_it(wrap):
    grid = np.outer([1.0, 2.0], XS).astype(np.float32)
    plane = managed("plane", per_iteration=True)(
        implicit(lambda xs: lax.map(lambda x: row(..., x), xs))
    )
    nested = wrap(implicit(lambda: lax.map(lambda xs: plane(..., xs), grid)))
    assert_close(nested(nested(None)[0])[0].plane.row.h, update(update(0.25, grid), grid))
    in_time = wrap(implicit(lambda: lax.map(lambda xs: lax.map(lambda x: row(..., x), xs), grid)))
    assert_close(in_time(None)[0].row.h, update(update(0.25, grid[0]), grid[1]))


def test_a_second_pass_a_mapped_stack_and_no_iterations():
    step = implicit(in_order(lambda: (stack.fn(XS), stack.fn(2 * XS))))
    assert_close(step(None)[0], stack(stack(None, XS)[0], 2 * XS)[0])
    batch = managed("batch")(jax.vmap(stack))
    state, _ = implicit(lambda: batch(..., jnp.stack([XS, 2 * XS])))(None)
    assert_close(state.batch.row.h[1], stack(None, 2 * XS)[0].row.h)
    assert stack(None, XS[:0])[0].row.h.shape == (0,)


@eager_and_jitted
@pytest.mark.parametrize(
    "fn",
    [
        lambda: row(..., 1.0),
        lambda: lax.cond(True, lambda: row(..., 1.0), lambda: 0.0),
        lambda: lax.map(lambda x: lax.while_loop(lambda y: y < 0, lambda y: row(..., y), x), XS),
    ],
)
def test_it_needs_a_loop_of_known_length(wrap, fn):
    raises_each_time(TypeError, "'row/h'.*no known length", wrap(implicit(fn)), None)


def test_another_length_does_not_fit_the_state():
    raises_each_time(TypeError, r"float32\[2\].*float32\[3\]", stack, init(stack, XS), XS[:2])


def average(state, x):
    state = {"sum": state["sum"] + x, "n": state["n"] + 1}
    return state, state["sum"] / state["n"]


@eager_and_jitted
@any_child
@pytest.mark.parametrize(
    "first", [{"sum": 0.0, "n": 0}, lambda x: {"sum": jnp.zeros(x.shape), "n": 0}]
)
def test_any_pure_step_is_a_child(wrap, inner, first):
    child = managed("mean", init=first)(inner(average))
    step = wrap(implicit(jax.value_and_grad(lambda xs: lax.map(lambda x: child(..., x), xs)[-1])))
    state, result = step(step(None, XS)[0], 3 * XS)
    assert_close(state, State(mean={"sum": 4 * XS.sum(), "n": 6}))
    assert_close(result, (4 * XS.sum() / 6, np.full(3, 1 / 6)))
    stacked = managed("mean", init=first, per_iteration=True)(inner(average))
    assert_close(implicit(lambda: lax.map(lambda x: stacked(..., x), XS))(None)[0].mean["sum"], XS)


@eager_and_jitted
def test_a_parent_resets_and_reorders_the_state_of_a_boundary(wrap):
    cells = jax.vmap(implicit(cell))

    @managed("cells", init=lambda xs, reset: init(cells, xs))
    def shuffled(state, xs, reset):
        state = jax.tree.map(lambda a, b: jnp.where(reset, b, a[::-1]), state, init(cells, xs))
        return cells(state, xs)

    step = wrap(implicit(lambda reset: shuffled(..., XS, reset=reset)))
    reset, hs = np.array([False, False, True]), np.full(3, 0.25)
    state = {"cells": {"h": hs}}
    for _ in range(3):
        state, _ = step(state, reset)
        hs = update(jnp.where(reset, 0.25, hs[::-1]), XS)
        assert_close(state, State(cells=State(h=hs)))


def test_an_equinox_model_with_its_own_state():
    norm, first = eqx.nn.make_with_state(eqx.nn.BatchNorm)(1, "batch", mode="ema")

    def apply(state, xs):
        return jax.vmap(norm, (0, None), (0, None), "batch")(xs[:, None], state)[::-1]

    child = managed("norm", init=first)(apply)
    step = jax.jit(implicit(lambda xs: child(..., xs)))
    assert_leaves_close(step(step(None, XS)[0], 2 * XS), apply(apply(first, XS)[0], 2 * XS))


def test_keys_in_a_first_state_differ_by_branch_and_by_element():
    keys = jnp.broadcast_to(jax.random.key(0), (2,))
    child = managed("{i}", init=keys)(lambda keys, i: (keys, jax.vmap(jax.random.bits)(keys)))
    assert all_differ(implicit(lambda: (child(..., 0), child(..., 1)))(None)[1])


@eager_and_jitted
def test_a_value_as_a_first_state(wrap):
    child = managed("x", init=Unitful(jnp.ones(()), meters))(lambda x: (x + x, None))
    step = wrap(implicit(lambda: child(...)))
    state, _ = step(step(None)[0])
    assert (state.x.array, state.x.units) == (4, {meters: 1})


@pytest.mark.parametrize(
    "first, fn, message",
    [
        (0.0, lambda state: state, r"Return `\(state, result\)`"),
        (0.0, lambda state: (jnp.zeros(2), None), "'c' is declared as"),
        (State(a=0.0), lambda state: (State(b=0.0), None), "Give `init` every key"),
    ],
)
def test_a_child_must_keep_the_form_of_its_state(first, fn, message):
    child = managed("c", init=first)(fn)
    raises_each_time(TypeError, message, implicit(lambda: child(...)), None)


@pytest.mark.parametrize("options", [{"init": 0.0}, {"per_iteration": True}])
def test_both_need_a_branch(options):
    with pytest.raises(TypeError, match="need a branch"):
        managed(**options)


def test_an_initialiser_may_write_to_a_ref():
    def filled(x):
        ref = jax.new_ref(jnp.zeros(x.shape))
        ref[1] = 7.0
        return ref[...]

    step = implicit(restores(table=filled)(lambda x: None))
    for state in (init(step, XS), init(jax.jit(step), XS), step(None, XS)[0]):
        assert state.table.tolist() == [0, 7, 0]
