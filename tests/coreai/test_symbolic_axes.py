"""One model for every size of an axis."""

import random

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from export.test_symbolic import CASES, example
from jax import lax
from support import assert_close

from axnt import coreai

MORE = {
    "sizes": lambda x: jnp.stack([n := x.shape[0], n * n - 2 * n, n // 2, n % 3, 64 - n]),
    "integers": lambda x: [
        (n := (x * 1e9).astype(int)).T @ n,
        n.cumsum(0),
        n[0].at[n[:, 1] % 8].multiply(n[:, 0]),
    ],
    "columns": lambda x: [x[:, x.argmax(1)], x.at[:, x[0].argmax()].set(1), x[::-1]],
    "branch": lambda x: lax.cond(x[0, 0] > 0, lambda: x, lambda: jnp.ones_like(x)),
    "carried": lambda x: lax.fori_loop(0, x.shape[0], lambda _, y: (y[1], y[0] / 2), (x, -x)),
    "outer": lambda x: [
        (a := x[:, 0])[:, None] * a,
        a[None] + (b := a[1:])[:, None],
        x[1:] * b[:, None],
    ],
    "reshaped": lambda x: [
        x.reshape(-1, 4) + x.reshape(4, -1).T,
        x.reshape(8, -1) * x[:, 0],
        jnp.exp(x.ravel()) + 1,
    ],
    "pooled": lambda x: lax.reduce_window(x, -jnp.inf, lax.max, (2, 1), (2, 1), "VALID"),
}


def rows(count):
    return np.random.default_rng(count).normal(size=(count, 8)).astype(np.float32)


@pytest.mark.parametrize("name", CASES | MORE)
def test_any_size_matches_jax(path, name):
    fn = (CASES | MORE)[name]

    def step(state, x):
        return state, jax.tree.leaves(fn(x))

    coreai.export(step, example(), path=path, state=(), verify=False)
    model = coreai.load(path)
    for x in map(rows, (2, 7)):
        assert_close(list(model.predict({"x": x}).values()), jax.jit(step)((), x)[1], 1e-4)


@pytest.mark.parametrize("precision", [None, "float16"])
def test_a_cache_takes_any_number_of_rows(path, precision):
    def append(state, x):
        cache, at = state
        return (lax.dynamic_update_slice(cache, x, (at, 0)), at + x.shape[0]), cache.sum(0)

    start = np.zeros((64, 8), np.float32), np.int32(0)
    assert coreai.export(
        append, example(), path=path, state=start, precision=precision
    ).verification
    model = coreai.load(path)
    for count in (3, 40, 21):
        model.predict({"x": rows(count)})
    assert_close(model.state, (np.concatenate([rows(3), rows(40), rows(21)]), 64), 2e-3)
    with pytest.raises(ValueError, match="from 2 to 64, not 65"):
        model.predict({"x": rows(65)})


def test_an_array_that_could_be_empty_is_refused(path):
    message = r"test_symbolic_axes\.py:\d+.*size n - 2, and Core AI has no empty arrays"
    with pytest.raises(coreai.UnsupportedError, match=message):
        coreai.export(lambda state, x: (state, x[2:].sum(0)), example(), path=path, state=())


@pytest.mark.parametrize("sizes", [jax.export.symbolic_shape("n, m, 3"), (3, 3, 3)], ids=str)
def test_reshaped_operands_broadcast_as_in_jax(path, sizes):
    def step(state, *vectors):
        choose, results = random.Random(0).choice, []

        def operand(axes):
            axes = [choose([axis, None]) for axis in axes]
            x = vectors[2][choose(range(3))]
            for axis in axes:
                x = x if axis is None else 2 * x[..., None] + vectors[axis]
            x = jnp.sin(choose([x, x.ravel(), x.T]))
            return x.reshape([1 if axis is None else vectors[axis].shape[0] for axis in axes])

        for _ in range(40):
            axes = [choose([0, 0, 1, 1, 2]) for _ in range(choose([2, 3]))]
            results.append(choose([jnp.subtract, jnp.maximum])(operand(axes), operand(axes)))
        return state, results

    examples = [jax.ShapeDtypeStruct([size], np.float32) for size in sizes]
    coreai.export(step, *examples, path=path, state=(), verify=False)
    vectors = [rows(k)[0, : n if n == 3 else k] for k, n in zip((2, 4, 3), sizes)]
    outputs = coreai.load(path).predict({f"vectors_{i}": x for i, x in enumerate(vectors)})
    assert_close(list(outputs.values()), jax.jit(step)((), *vectors)[1], 1e-4)
