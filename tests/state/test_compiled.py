"""What XLA is given: nothing beyond the hand-threaded program."""

import collections
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from axnt import implicit, init, managed, restores


def update(cache, last, n, x):
    return lax.dynamic_update_slice(cache, x[None], (n, 0)), 2 * x, n + 1


@managed("layer")
@implicit
@restores(cache=np.zeros((512, 8), np.float32), last=np.zeros(8, np.float32), n=0)
def layer(x):
    global cache, last, n
    cache, last, n = update(cache, last, n, x)
    return cache.sum(0)


def layer_by_hand(state, x):
    state = update(*state, x)
    return state, state[0].sum(0)


def operations(step, state, x):
    """With `keep_unused`, so that the hand-threaded step takes its write-only state too."""
    compiled = jax.jit(step, donate_argnums=0, keep_unused=True).lower(state, x).compile()
    return collections.Counter(re.findall(r"= (\S+) ([\w-]+)\(", compiled.as_text()))


@pytest.mark.parametrize("looped", [False, True])
def test_the_optimised_program_has_no_extra_operation(looped):
    x = jnp.ones((3, 8) if looped else 8)
    step = implicit(lambda x: lax.map(lambda x: layer(..., x), x) if looped else layer(..., x))
    by_hand = (lambda state, x: lax.scan(layer_by_hand, state, x)) if looped else layer_by_hand
    state = init(step, x)
    ours = operations(step, state, x)
    assert ours and not ours - operations(by_hand, tuple(state.layer), x)
    assert not [shape for shape, op in ours if op == "copy" and "512" in shape]
