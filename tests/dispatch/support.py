"""Small Values, and ways to call a function, that the quax tests share."""

import jax
import numpy as np
import pytest
from support import assert_close

import quax


class Wrapper(quax.ArrayValue):
    """Has no rules, so it materialises on first use."""

    array: jax.Array

    def aval(self):
        return jax.typeof(self.array)

    def materialise(self):
        return self.array


class Sticky(Wrapper):
    """Spreads to the result of every primitive, and refuses to materialise."""

    def materialise(self):
        raise ValueError("Refusing to materialise Sticky.")

    @staticmethod
    def default(primitive, values, params):
        assert "_prim" not in params, "A hijax primitive hides its body from the rules."
        result = primitive.bind(
            *[x.array if isinstance(x, Sticky) else x for x in values], **params
        )
        return [Sticky(x) for x in result] if primitive.multiple_results else Sticky(result)


def normal(seed, *shape):
    return jax.numpy.asarray(np.random.default_rng(seed).normal(size=shape), "float32")


def bare(tree):
    """`tree` with each Value replaced by the one array that it wraps."""

    def unwrap(x):
        (array,) = jax.tree.leaves(x)
        return array

    return jax.tree.map(unwrap, tree, is_leaf=lambda x: isinstance(x, quax.Value))


def _twice(fn):
    def call(*args):
        first, cached = fn(*args), fn(*args)
        assert_close(first, cached, 0)
        return cached

    return call


def eager(fn):
    return jax.check_tracer_leaks(False)(_twice(quax.quaxify(fn)))


def jit_outside(fn):
    return jax.check_tracer_leaks(True)(_twice(jax.jit(quax.quaxify(fn))))


def jit_inside(fn):
    return jax.check_tracer_leaks(False)(_twice(quax.quaxify(jax.jit(fn))))


# Each `run` quaxifies a function, and checks that a cached call agrees with the first. The
# leak check bypasses caches, so one way has it on and two have it off.
every_way = pytest.mark.parametrize("run", [eager, jit_outside, jit_inside])
both_ways = pytest.mark.parametrize("run", [eager, jit_outside])
