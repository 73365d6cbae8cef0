"""Small blocks that the tests of several verbs share, each with its hand-threaded twin."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import assert_close

from axnt import restores

XS = np.array([0.5, -1.0, 2.0], np.float32)

any_child = pytest.mark.parametrize("inner", [lambda f: f, jax.jit], ids=["bare", "jitted"])


def update(h, x):
    return jnp.tanh(h * x + 1)


@restores(h=0.25)
def cell(x):
    global h
    h = update(h, x)
    return h


def chain(h, xs):
    """`cell` on each of `xs` in turn: the last state, and the sum of the results."""
    total = 0.0
    for x in xs:
        h = update(h, x)
        total += h
    return h, total


def assert_leaves_close(actual, expected, tolerance=1e-5):
    assert_close(jax.tree.leaves(actual), jax.tree.leaves(expected), tolerance)


def all_differ(*trees):
    numbers = np.concatenate([np.ravel(x) for x in jax.tree.leaves(trees)])
    return len(set(numbers.tolist())) == len(numbers) > 1
