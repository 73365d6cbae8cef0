import jax
import jax.numpy as jnp
import pytest
from jax import lax
from state.blocks import XS, any_child, assert_leaves_close, cell, chain, update
from support import eager_and_jitted, raises_each_time

from axnt import implicit, in_order, init, managed, pack, restores, unpack

child = managed("c")(implicit(cell))
jitted_child = managed("c")(jax.jit(implicit(cell)))
flat_child = managed(jax.jit(implicit(cell)))


def twice(x, y):
    return cell(x) + cell(y)


# Each applies `cell` to three inputs in turn.
PROGRAMS = {
    "calls": lambda xs: sum(cell(x) for x in xs),
    "call and scan": lambda xs: cell(xs[0]) + lax.map(cell, xs[1:]).sum(),
    "scan and call": lambda xs: lax.map(cell, xs[:2]).sum() + cell(xs[2]),
    "twice in a body": lambda xs: lax.map(lambda x: twice(*x), xs[None, :2])[0] + cell(xs[2]),
    "twice in an arm": lambda xs: lax.cond(True, twice, jnp.add, *xs[:2]) + cell(xs[2]),
    "checkpoint": lambda xs: cell(xs[0]) + jax.checkpoint(twice)(*xs[1:]),
    "nested": lambda xs: in_order(twice)(*xs[:2]) + in_order(cell)(xs[2]),
    "branch": lambda xs: child(..., xs[0]) + jitted_child(..., xs[1]) + child(..., xs[2]),
    "flat child": lambda xs: cell(xs[0]) + flat_child(..., xs[1]) + cell(xs[2]),
    "in a child": lambda xs: managed("c")(implicit(twice))(..., *xs[:2]) + child(..., xs[2]),
}


@eager_and_jitted
@pytest.mark.parametrize("program", PROGRAMS.values(), ids=PROGRAMS)
def test_values_and_gradients_are_the_hand_threaded_ones(wrap, program):
    step, state, h = wrap(implicit(jax.value_and_grad(in_order(program)))), None, 0.25
    for _ in range(2):
        state, result = step(state, XS)
        assert_leaves_close(result, jax.value_and_grad(lambda xs, h=h: chain(h, xs)[1])(XS))
        h = chain(h, XS)[0]
        assert_leaves_close(state, h)


@pytest.mark.parametrize("derivative", [jax.grad, jax.jacfwd, jax.hessian])
@pytest.mark.parametrize("name", ["calls", "call and scan", "branch"])
def test_a_derivative_inside_is_right_too(derivative, name):
    step = jax.jit(implicit(in_order(derivative(PROGRAMS[name]))))
    with jax.check_tracer_leaks(False):
        state, result = step(None, XS)
    assert_leaves_close(result, derivative(lambda xs: chain(0.25, xs)[1])(XS))
    assert_leaves_close(state, chain(0.25, XS)[0])


def test_under_the_leak_checker_a_derivative_inside_is_refused():
    step = implicit(in_order(jax.grad(PROGRAMS["calls"])))
    with jax.check_tracer_leaks(True):
        raises_each_time(RuntimeError, "`@in_order` on the function that is diff", step, None, XS)


def test_the_gradient_from_outside_and_a_packed_state():
    step = implicit(in_order(PROGRAMS["scan and call"]))
    slopes = jax.grad(lambda state, xs: step(state, xs)[1], (0, 1))(init(step, XS), XS)
    assert_leaves_close(slopes, jax.grad(lambda *a: chain(*a)[1], (0, 1))(0.25, XS))
    assert_leaves_close(unpack(jax.jit(step)(pack(init(step, XS)), XS)[0]), chain(0.25, XS)[0])


@eager_and_jitted
@pytest.mark.parametrize("order", [1, -1])
def test_to_its_caller_it_is_one_restore(wrap, order):
    calls = [lambda: in_order(twice)(1.0, 2.0), lambda: cell(3.0)][::order]
    step = wrap(implicit(lambda: [call() for call in calls]))
    raises_each_time(RuntimeError, "(?s)'h' was already restored.*@in_order", step, None)


@pytest.mark.parametrize("inner", [twice, managed("c")(implicit(twice))])
def test_a_body_that_was_traced_inside_is_refused_outside(inner):
    arguments = [...] * (inner is not twice)

    def body(_, x):
        return None, lax.map(lambda x: inner(*arguments, x, x), x[None])

    implicit(in_order(lambda: lax.scan(body, None, XS)))(None)
    step = implicit(lambda: lax.scan(body, None, XS))
    raises_each_time(RuntimeError, "'h' was already restored", step, None)


@any_child
def test_it_works_inside_a_child(inner):
    both = managed("c")(inner(implicit(in_order(twice))))
    assert_leaves_close(implicit(lambda: both(..., *XS[:2]))(None), chain(0.25, XS[:2]))


@eager_and_jitted
@pytest.mark.parametrize("before", [lambda: 0, lambda: cell(1.0)])
def test_a_write_inside_a_running_block_is_never_lost(wrap, before):
    @restores(h=0.25)
    def outer():
        global h
        h += cell(1.0)

    step = wrap(implicit(in_order(lambda: (before(), outer()))))
    raises_each_time(RuntimeError, "'h' was already restored.*still running", step, None)


def test_a_call_that_raises_saves_nothing():
    @in_order
    def fail():
        raise KeyError(twice(5.0, 6.0))

    @implicit
    @in_order
    def step():
        cell(1.0)
        with pytest.raises(KeyError):
            fail()
        cell(2.0)

    assert_leaves_close(step(None)[0], update(update(0.25, 1.0), 2.0))


def test_misuse():
    with pytest.raises(TypeError, match="Put `@in_order` under `@implicit`"):
        in_order(jax.jit(implicit(cell)))
    other = restores(h=jnp.zeros(2))(lambda: None)
    step = implicit(in_order(lambda: (cell(1.0), other())))
    raises_each_time(TypeError, "Declare it alike", step, None)
    raises_each_time(NameError, "no boundary", in_order(twice), 1.0, 2.0)
