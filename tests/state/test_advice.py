"""Each mistake, the advice in its message, and the program that following it gives.

docs/errors.md has more of these fixes, which are run with the other pages.
"""

import functools

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from state.blocks import XS, assert_leaves_close, cell, chain, update

from axnt import implicit, in_order, init, managed, restores

ONCE = update(0.25, XS[0])
step = implicit(cell)
child = managed("c")(step)
named = managed("layer{i}")(implicit(lambda i, x: cell(x)))
stacked = managed("layers", per_iteration=True)(step)


def run(fn, *args):
    return lambda: jax.jit(implicit(fn))(None, *args)


def halved(state, x):
    return step(state._replace(h=state.h / 2), x)


@functools.wraps(step)
def leaky(state, x):
    state, y = step(state, x)
    return jax.tree.map(lambda h: h / 2, state), y


def with_init(fn):
    return managed("c", init=lambda *_: init(step, XS[0]))(fn)


def looping(state, xs):
    return lax.scan(step, state, xs)


def first_value(initialiser):
    @restores(level=initialiser, started=False)
    def follow(x):
        global level, started
        level, started = jnp.where(started, level, x), True

    return follow


def writer(default, cast=lambda x: x):
    @restores(last=default)
    def write(x):
        global last
        last = cast(x)

    return write


MLP = eqx.nn.MLP(1, 1, 1, 0, key=jax.random.key(0))

# The mistake, words of its advice, the program that follows it, and the state that this gives.
CASES = {
    "forgotten ...": (
        run(lambda x: child(x), XS[0]),
        "write `child(..., x)`",
        run(lambda x: child(..., x), XS[0]),
        ONCE,
    ),
    "no arguments": (run(lambda: child()), "pass `...`", run(lambda: child(..., XS[0])), ONCE),
    "repeated layer": (
        run(lambda: (child(..., XS[0]), child(..., XS[1]))),
        '`@managed("layer{i}")`',
        run(lambda: (named(..., 0, XS[0]), named(..., 1, XS[1]))),
        list(update(0.25, XS[:2])),
    ),
    "shared layer": (
        run(lambda: [cell(x) for x in XS]),
        "put `@in_order` on the function",
        run(in_order(lambda: [cell(x) for x in XS])),
        chain(0.25, XS)[0],
    ),
    "scan over layers": (
        run(lambda: lax.map(lambda row: named(..., *row), (jnp.arange(3), XS))),
        '`managed("layers", per_iteration=True)`',
        run(lambda: lax.map(lambda x: stacked(..., x), XS)),
        update(0.25, XS),
    ),
    "no loop": (
        run(lambda n: lax.fori_loop(0, n, lambda i, _: stacked(..., XS[0]), 0.0), 2),
        "`lax.fori_loop` with Python ints",
        run(lambda: lax.fori_loop(0, 2, lambda i, _: stacked(..., XS[0]), 0.0)),
        np.full(2, ONCE),
    ),
    "plain jit": (
        run(lambda x: jax.jit(cell)(x), XS[0]),
        "add `@managed` on top",
        run(lambda x: managed(jax.jit(step))(..., x), XS[0]),
        ONCE,
    ),
    "filter_jit": (
        run(lambda x: eqx.filter_jit(cell)(x), XS[0]),
        "put `@implicit` under the `filter_jit`",
        run(lambda x: managed(eqx.filter_jit(step))(..., x), XS[0]),
        ONCE,
    ),
    "vmap": (
        run(jax.vmap(cell), XS),
        '`managed("streams")(jax.vmap(child))`',
        run(lambda xs: managed("streams")(jax.vmap(step))(..., xs), XS),
        update(0.25, XS),
    ),
    "wrapper that reads": (
        run(lambda x: managed("c")(halved)(..., x), XS[0]),
        "`managed(name, init=...)`",
        run(lambda x: with_init(halved)(..., x), XS[0]),
        update(0.125, XS[0]),
    ),
    "wrapper that changes": (
        run(lambda x: managed("c")(leaky)(..., x), XS[0]),
        "`managed(name, init=...)`",
        run(lambda x: with_init(leaky)(..., x), XS[0]),
        ONCE / 2,
    ),
    "wrapper that loops": (
        run(lambda xs: managed("c")(looping)(..., xs), XS),
        "`managed(name, init=...)`",
        run(lambda xs: with_init(looping)(..., xs), XS),
        chain(0.25, XS)[0],
    ),
    "init of a wrapper": (
        lambda: init(leaky, XS[0]),
        "pass the boundary under it",
        lambda: (init(step, XS[0]), None),
        0.25,
    ),
    **{
        f"initialiser {i}": (
            run(first_value(initialiser), XS),
            "`level = jnp.where(started, level, x)`",
            run(first_value(jnp.zeros_like), XS),
            (XS, np.True_),
        )
        for i, initialiser in enumerate([lambda x: x, lambda x: 2 * x, lambda x: x.mean()])
    },
    "model as a default": (
        lambda: restores(model=MLP),
        "`equinox.filter(default, equinox.is_array)`",
        run(restores(model=eqx.filter(MLP, eqx.is_array))(lambda: None)),
        eqx.filter(MLP, eqx.is_array),
    ),
    "shape": (run(writer(0.0), XS), "an initialiser", run(writer(jnp.zeros_like), XS), XS),
    "dtype": (run(writer(0), 2.0), "`.astype`", run(writer(0, lambda x: x.astype(int)), 2.0), 2),
}


@pytest.mark.parametrize("mistake, advice, followed, expected", CASES.values(), ids=CASES)
def test_following_the_advice_gives_the_right_state(mistake, advice, followed, expected):
    with pytest.raises((TypeError, ValueError, NameError, RuntimeError)) as caught:
        mistake()
    assert advice in str(caught.value)
    assert "probe" not in str(caught.value) and "not yet initialised" not in str(caught.value)
    assert_leaves_close(followed()[0], expected)
