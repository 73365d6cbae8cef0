"""State does not pass through custom derivatives or shard_map, and is never skipped in silence."""

import gc
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from support import eager_and_jitted, raises_each_time

from axnt import implicit, restores

level: jax.Array


@restores(h=0.25)
def cell(x):
    global h
    h *= x
    return h


def reader(x):
    return x + level


def writer(x):
    global level
    level += x
    return x


def custom_jvp(fn):
    fn = jax.custom_jvp(fn)
    fn.defjvp(lambda primals, tangents: (fn(*primals), tangents[0]))
    return fn


def custom_vjp(fn):
    fn = jax.custom_vjp(fn)
    fn.defvjp(lambda x: (fn(x), None), lambda _, g: (g,))
    return fn


def shard_map(fn):
    mesh = jax.make_mesh((2,), ("i",), (jax.sharding.AxisType.Auto,))
    return jax.shard_map(fn, mesh=mesh, in_specs=jax.P(), out_specs=jax.P())


@eager_and_jitted
@pytest.mark.parametrize("transform", [custom_jvp, custom_vjp, shard_map])
def test_opaque_transforms_are_refused(wrap, transform):
    hidden = transform(lambda x: cell(x))
    raises_each_time(NameError, "'h'", wrap(implicit(lambda x: hidden(x))), None, jnp.ones(()))


def replaced_by_jvp(fn):
    fn = jax.custom_jvp(fn)
    fn.defjvp(lambda primals, tangents: (primals[0], 3 * tangents[0]))
    return fn


def replaced_by_vjp(fn):
    fn = jax.custom_vjp(fn)
    fn.defvjp(lambda x: (x, None), lambda _, g: (3 * g,))
    return fn


def grad_inside(fn):
    return implicit(lambda x: jax.grad(fn)(x))


def grad_outside(fn):
    return lambda state, x: (None, jax.grad(lambda x: implicit(lambda x: fn(x))(state, x)[1])(x))


def grad_of_vmap(fn):
    return implicit(lambda x: jax.grad(lambda x: jax.vmap(fn)(x[None])[0])(x))


any_rule = pytest.mark.parametrize("replace", [replaced_by_jvp, replaced_by_vjp])
any_grad = pytest.mark.parametrize("differentiate", [grad_inside, grad_outside, grad_of_vmap])


@eager_and_jitted
@any_rule
@any_grad
@pytest.mark.parametrize("fn", [lambda x: cell(x), lambda x: lax.map(cell, x[None])[0]])
def test_a_block_that_a_custom_derivative_would_skip_is_refused(wrap, replace, differentiate, fn):
    raises_each_time(NameError, "'h'", wrap(differentiate(replace(fn))), None, jnp.ones(()))


@any_rule
def test_a_skipped_block_behind_a_python_branch_is_refused(replace):
    step = grad_inside(replace(lambda x: cell(x) if x > 0 else x))
    assert step(None, jnp.array(-1.0))[1] == 3
    raises_each_time(NameError, "'h'", step, None, jnp.array(1.0))


@eager_and_jitted
@any_rule
def test_an_assignment_that_a_custom_derivative_would_skip_is_refused(wrap, replace):
    step = wrap(implicit(restores(level=0.0)(lambda x: jax.grad(replace(writer))(x))))
    raises_each_time(RuntimeError, "assigns state 'level'", step, None, jnp.ones(()))


@any_rule
def test_what_a_skipped_function_closes_over_is_freed(replace):
    def run():
        weights = jnp.arange(100.0)
        grad_inside(replace(lambda x: x * weights.sum()))(None, jnp.ones(()))
        return weakref.ref(weights)

    reference = run()
    jax.clear_caches()
    gc.collect()
    assert reference() is None


@eager_and_jitted
@any_rule
def test_a_skipped_function_may_read_the_block_around_it(wrap, replace):
    block = restores(level=0.0)(lambda x: jax.grad(replace(reader))(x))
    assert wrap(implicit(block))(None, jnp.ones(()))[1] == 3


@eager_and_jitted
@any_rule
@any_grad
@pytest.mark.parametrize(
    "fn", [jnp.sin, np.asarray, lambda x: implicit(cell)(None, x)[1]], ids=["jax", "numpy", "own"]
)
def test_custom_derivatives_without_outer_state_are_kept(wrap, replace, differentiate, fn):
    step = wrap(differentiate(replace(lambda x: fn(x))))
    assert [step(None, jnp.ones(()))[1] for _ in range(2)] == [3, 3]


@any_rule
@pytest.mark.parametrize("branches", [False, True])
def test_a_skipped_numpy_function_is_never_run(replace, branches):
    ran = []

    def slow(x):
        if not branches or x > 0:
            ran.append(np.asarray(x))
        return x

    assert grad_inside(replace(slow))(None, jnp.ones(()))[1] == 3
    assert ran == []


@any_rule
def test_an_eager_step_with_a_whole_state_is_refused_too(replace):
    step = implicit(lambda x: replace(lambda x: cell(x))(x))
    raises_each_time(NameError, "'h'", step, {"h": jnp.ones(())}, jnp.ones(()))
