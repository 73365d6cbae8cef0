"""Work and memory grow no faster than the job."""

import functools
import gc
import weakref

import jax
import pytest
from state.blocks import cell, update
from support import assert_close, raises_each_time

from axnt import State, implicit, managed, restores


def logged(fn):
    return functools.wraps(fn)(lambda *args: fn(*args))


@pytest.mark.parametrize("is_made_in_the_call", [False, True])
def test_each_level_of_wrapped_children_adds_one_trace(is_made_in_the_call):
    calls = []

    def nest(depth):
        if depth == 0:
            return lambda x: calls.append(None) or cell(x)
        inner = (lambda x: nest(depth - 1)(x)) if is_made_in_the_call else nest(depth - 1)
        return functools.partial(managed("c")(logged(implicit(inner))), ...)

    assert_close(implicit(nest(8))(None, 1.0)[1], update(0.25, 1.0))
    assert len(calls) == 9


def test_children_that_one_line_calls_keep_their_own_keys():
    children = [managed(logged(implicit(restores(**{k: 1.0})(lambda: None)))) for k in "ab"]
    outer = managed("c")(logged(implicit(lambda: [child(...) for child in children])))
    assert implicit(lambda: outer(...))(None)[0].c._fields == ("a", "b")


def test_a_key_set_that_is_no_longer_used_is_freed():
    child = managed("{name}")(implicit(lambda name: cell(1.0)))
    step, state, classes = implicit(lambda name: child(..., name)), None, []
    for i in range(20):
        state, _ = step(state, f"passing{i}")
        classes.append(weakref.ref(type(state)))
    gc.collect()
    assert sum(each() is not None for each in classes) == 1
    assert jax.tree.structure(State(dict(state))) == jax.tree.structure(state)


def test_nesting_past_the_stack_says_so_and_harms_nothing():
    @managed("c")
    @implicit
    @restores(depth=0)
    def endless():
        endless(...)

    raises_each_time(RecursionError, "ran out of Python's stack", endless, None)
    assert "depth" not in globals()
    assert_close(implicit(cell)(None, 1.0)[1], update(0.25, 1.0))
