"""XLA's answers where Core AI's own operations abort, saturate or are undefined."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from axnt import coreai

INTEGERS = ["int8", "uint8", "int16", "uint16", "int32", "uint32"]
FLOATS = np.float32([0, -0.0, 0.5, -0.5, 1.5, -2.5, 127.5, -129, 255.9, 7e4, 2**31, -3e9, 5e9])
FLOATS = np.append(FLOATS, np.float32([np.inf, -np.inf, np.nan]))


def edges(dtype):
    limits = np.iinfo(dtype)
    values = [0, 1, 2, 7, -1, -7, limits.bits - 1, limits.bits, limits.max // 2 + 3]
    return np.array([*values, limits.max - 1, limits.max, limits.min]).astype(dtype)


def assert_exact(path, fn, *inputs):
    """Exported from zeros, so that nothing about `inputs` is known then."""

    def step(state, *xs):
        return state, jax.tree.leaves(fn(*xs))

    coreai.export(step, *map(np.zeros_like, inputs), path=path, state=(), verify=False)
    outputs = coreai.load(path).predict({f"xs_{i}": x for i, x in enumerate(inputs)})
    expected = jax.tree.leaves(jax.jit(fn)(*inputs))
    for i, pair in enumerate(zip(outputs.values(), expected, strict=True)):
        np.testing.assert_array_equal(*pair, f"Result {i}", strict=True)


@pytest.mark.parametrize("dtype", INTEGERS)
def test_integer_arithmetic(path, dtype):
    shifts = lax.shift_left, lax.shift_right_logical, lax.shift_right_arithmetic
    binary = lax.div, lax.rem, jnp.floor_divide, jnp.mod, lax.le, lax.bitwise_xor, *shifts
    unary = lax.neg, jnp.abs, lax.sign, lax.bitwise_not, lax.population_count

    def fn(x, y):
        by_constants = [f(x, np.array(n).astype(dtype)) for f in binary for n in (0, -1, 3)]
        return [f(x, y) for f in binary], [f(x) for f in unary], by_constants

    assert_exact(path, fn, *np.meshgrid(edges(dtype), edges(dtype)))


@pytest.mark.parametrize("dtype", INTEGERS)
def test_integer_sums_wrap(path, dtype):
    def fn(x, indices):
        at, bitwise = x.at[indices], (jnp.bitwise_and, jnp.bitwise_or, jnp.bitwise_xor)
        return (
            [x @ x, x.T @ x, x.sum(0, dtype), x.prod(1, dtype), lax.cumsum(x, 1), lax.cumprod(x)],
            [at.add(x), at.multiply(x), at.max(x), at.min(x)],
            [f.reduce(x[:3], 0) for f in bitwise],
            lax.dot(x, x, preferred_element_type="uint32" if dtype[0] == "u" else "int32"),
        )

    generator = np.random.default_rng(0)
    x = generator.choice(edges(dtype)[1:], (8, 8))
    assert_exact(path, fn, x, np.int32([0, 0, 0, 3, -1, 7, 8, -99]))


def test_casts(path):
    inputs = [*map(edges, INTEGERS), FLOATS, FLOATS.clip(-6e4, 6e4).astype(np.float16)]
    targets = [*INTEGERS, "bool", "float32"]
    assert_exact(path, lambda *xs: [x.astype(to) for x in xs for to in targets], *inputs)


def test_a_cast_there_and_back_is_not_dropped(path):
    def fn(x, n):
        ways = ["int32", "int8", "uint32", "bool"]
        return (
            [x.astype(way).astype(to) for way in ways for to in ("float32", "float16", "int32")],
            [n.astype(way).astype(to) for way in ("int8", "uint16") for to in ("int32", "float32")],
            lax.reduce_precision(x, 8, 7),
        )

    assert_exact(path, fn, FLOATS, edges("int32"))


def test_floats(path):
    def fn(x, y):
        unary = jnp.floor, jnp.ceil, jnp.round, jnp.sign, jnp.negative, jnp.isnan, jnp.signbit
        binary = jnp.less_equal, jnp.greater_equal, jnp.less, jnp.maximum, jnp.minimum, lax.rem
        return [f(x) for f in unary], [f(x, y) for f in binary]

    assert_exact(path, fn, *np.meshgrid(FLOATS, FLOATS))


def test_nan_is_kept_and_sorted_as_in_jax(path):
    def fn(x, indices):
        pooled = lax.reduce_window(x, -jnp.inf, lax.max, [2], [1], "VALID")
        at = jnp.zeros(4).at[indices]
        return lax.top_k(x, 4), x.max(), x.argmax(), pooled, at.max(x), at.min(x), jax.nn.relu(x)

    x = np.float32([1, np.nan, -np.inf, -np.inf, 1, np.inf, 2, 1])
    assert_exact(path, fn, x, np.int32([0, 0, 1, 1, 2, 2, 3, 9]))


def test_bools(path):
    def fn(x, y, indices):
        at = x.at[indices]
        return x < y, x >= y, x ^ y, jnp.logical_xor.reduce(x), at.max(y), at.min(y), at.set(True)

    x, y = np.array([*itertools.product([False, True], repeat=2), (True, True)]).T
    assert_exact(path, fn, x, y, np.int32([0, 0, 2, 3, 9]))


@pytest.mark.parametrize("index", [-(2**31), -7, -1, 4, 5, 2**31 - 1])
def test_indices_out_of_range(path, index):
    def fn(x, i):
        pair = jnp.stack([i, 1])
        return (
            [x[i], x[:, i], x[pair], jnp.take(x, pair, 1), lax.dynamic_slice(x, (i, i), (2, 3))],
            [jnp.take_along_axis(x, jnp.full((5, 1), i), 1)],
            [x.at[i].set(9), x.at[:, i].add(9), x.at[pair].set(9), x.at[i, i].set(9)],
            [lax.dynamic_update_slice_in_dim(x, -x[:, :2], i, 1)],
            [lax.switch(i, [jnp.floor, jnp.negative, jnp.square], x)],
        )

    assert_exact(path, fn, np.arange(25, dtype=np.float32).reshape(5, 5), np.int32(index))


def test_a_loop_may_pass_on_what_it_carries(path):
    def fn(x, n):
        def repeated(body, *start):
            return lax.fori_loop(0, n, lambda i, carry: body(i, *carry), start)

        return [
            repeated(lambda _, a, b: (b, a), x, -x),
            repeated(lambda _, a, b, c: (a + b, a, b), x, x, x),
            repeated(lambda i, _: (i,), -1),
            repeated(lambda _, a, b: (~a, a), x > 1, x > 2),
            repeated(lambda _, a, b: (a * 2, a[::-1][::-1] + 0), x, x),
        ]

    assert_exact(path, fn, np.float32([1, 2, 3]), np.int32(3))


@pytest.mark.parametrize("choice", [False, True])
def test_the_arms_of_a_branch_may_be_empty_or_alike(path, choice):
    def fn(p, x, y):
        arms = [(x, y), (x, 2.0), (1.0, 2.0), (x > 0, y > 0)]
        chosen = [
            lax.cond(p, lambda a=a: jnp.full(2, a), lambda b=b: jnp.full(2, b)) for a, b in arms
        ]
        alike = lax.cond(p, lambda: x * 2, lambda: y * 3)
        return lax.cond(p, lambda: x * y, lambda: y) + x * y, alike, chosen

    assert_exact(path, fn, np.bool_(choice), np.float32([1, -2]), np.float32([-3, 4]))


@pytest.mark.parametrize("dtype", ["int32", "uint32", "int8"])
def test_integer_constants_are_not_regrouped(path, dtype):
    binary = lax.add, lax.sub, lax.mul, lax.div, lax.rem, lax.max, lax.shift_right_arithmetic
    binary += (lambda x, y: lax.sub(y, x), lambda x, y: lax.div(y, x))
    pairs = [np.array(pair).astype(dtype) for pair in [(3, 2), (64, -4)]]

    def fn(x):
        return [g(f(x, a), b) for f in binary for g in binary for a, b in pairs]

    assert_exact(path, fn, edges(dtype))
