"""`precision="float16"` narrows what it can, and nothing that would overflow or drift."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from export.packages import export_pure, normal
from jax import lax
from support import assert_close

from axnt import coreml, implicit, restores

W, FREQUENCIES = normal(8, 8), (1e4 ** -(np.arange(1, 9) / 8)).astype(np.float32)
x, silence = normal(8), np.zeros(8, np.float32)

# The function, its example, and the input on which float16 throughout would go wrong.
CASES = {
    "floor": (lambda x: jnp.log(jnp.maximum((x @ W) ** 2, 1e-10)), x, silence),
    "floor before a product": (lambda x: jnp.log(x**2 @ abs(W) + 1e-12) @ W, x, silence),
    "clip": (lambda x: jnp.log(jnp.clip(jax.nn.softmax(40 * x), 1e-9, 1)), x / 40, x),
    "divisor": (lambda x: x @ W / jnp.maximum(abs(x).max(), 1e-8), x, silence),
    "large quotient": (lambda x: (1 / (abs(x @ W) + 1e-7)) @ W, x, silence),
    "tiny epsilon": (lambda x: jax.nn.standardize(x, epsilon=1e-12), x, 1e-4 * x),
    "unit length": (lambda x: x / jnp.sqrt((x * x).sum() + 1e-12), x, 3000 * x),
    "rms": (lambda x: x * lax.rsqrt((x * x).mean() + 1e-5), x, 3000 * x),
    "added mask": (lambda k: jax.nn.softmax(W[0] * k[0] + (1 - k) * -1e9), x > 0, silence > 0),
    "returned mask": (lambda x: jnp.where(x > 0, x, -1e30), x, -x),
    "exponential": (lambda x: jnp.exp(x @ np.eye(8)) / 1000, x, np.full(8, 14, np.float32)),
    "large factors": (lambda x: x @ W * 1000 * 1000, x, -x),
    "large weights": (lambda x: x @ (1e6 * W), x, -x),
    "tiny weights": (lambda x: x @ (1e-7 * W) * 1e7, x, -x),
    "long sum": (lambda x: jnp.tile(jnp.tanh(x), 20_000).sum(), x, abs(x) + 1),
    "angle": (lambda p: jnp.cos(p * FREQUENCIES) @ W, np.int32(0), np.int32(40_001)),
    "table of angles": (lambda p: jnp.sin(jnp.outer(jnp.arange(4000), FREQUENCIES)[p]), 0, 3999),
    "samples": (lambda x: (x * 32768).astype(jnp.int16).astype(float), x / 4, x / 3),
    "sum in a loop": (lambda x: lax.fori_loop(0, 5000, lambda _, s: s + jnp.tanh(x), x), x, -x),
}


@pytest.mark.parametrize("name", CASES)
def test_what_float16_cannot_hold(name, path):
    fn, example, hard = CASES[name]
    _, run = export_pure(fn, example, path=path, precision="float16")
    expected = np.asarray(fn(hard))
    np.testing.assert_allclose(run(hard), expected, 1e-2, 4e-3 * np.median(abs(expected)) + 1e-4)


def test_an_average_does_not_drift_and_a_delay_line_is_narrow(path):
    @implicit
    @restores(average=np.zeros(8), line=np.zeros((300, 8)), total=0.0)
    def step(x):
        global average, line, total
        average = 0.9999 * average + 0.0001 * jnp.tanh(x)
        line, total = jnp.concatenate([line[1:], x[None]]), total + 50
        return line[0] + average

    report = coreml.export(step, x, path=path, precision="float16")
    assert report.states == {"average": 48, "line": 4800, "total": 6}
    model = coreml.load(path)
    for _ in range(2000):
        model.predict({"x": x})
    assert_close(model.state.average, np.tanh(x) * (1 - 0.9999**2000), 3e-4)
    assert model.state.total == 100_000


def test_states_that_feed_each_other_accumulate(path):
    def step(state, x):
        return {"a": state["b"], "b": state["a"] * 0.999 + x, "c": x}, state["c"]

    start = dict.fromkeys("abc", silence)
    report = coreml.export(step, x, path=path, state=start, precision="float16")
    assert report.states == {"a": 48, "b": 48, "c": 16}


def test_a_stored_value_that_float16_cannot_hold_stays_wide(path):
    @implicit
    @restores(power=np.zeros(8), lowest=-1e30)
    def step(x):
        global power, lowest
        old, power, lowest = power, x * x, jnp.maximum(lowest, x.min())
        return old

    coreml.export(step, x, path=path, precision="float16")
    model = coreml.load(path)
    assert model.state.lowest == np.float32(-1e30)
    model.predict({"x": 1000 * x})
    np.testing.assert_allclose(model.predict({"x": x})["output"], 1e6 * x * x, 1e-3)


def test_a_cache_of_all_layers_under_a_cond_is_only_stored(path):
    @implicit
    @restores(cache=np.zeros((2, 128, 8)))
    def step(x, at):
        global cache
        for layer in range(2):
            row = jax.nn.standardize(x) @ W
            cache = lax.cond(at >= 0, lambda c: c.at[layer, at].set(row), lambda c: c, cache)  # noqa: B023
            x = x + jax.nn.softmax(cache[layer] @ row) @ cache[layer] @ W
        return x

    assert coreml.export(step, x, 1, path=path, precision="float16").states == {"cache": 4096}


def test_adam(path):
    adam = optax.adam(1e-2)

    def step(state, x):
        weights, moments = state
        loss, gradient = jax.value_and_grad(lambda w: jnp.mean((1e-3 * x @ w) ** 2))(weights)
        updates, moments = adam.update(gradient, moments)
        return (weights + updates, moments), loss

    state = jnp.asarray(W), adam.init(jnp.asarray(W))
    coreml.export(step, x, path=path, state=state, precision="float16")
    model = coreml.load(path)
    for i in range(20):
        row = normal(8, seed=i) * (i != 3)
        state, _ = step(state, row)
        model.predict({"x": row})
    assert_close(model.state[0], state[0], 5e-3)


def test_a_wide_product_still_stores_half_the_bytes(path):
    weight = normal(256, 256)
    fn = lambda x: jnp.log(jnp.exp(x) @ abs(weight))  # noqa: E731
    report, run = export_pure(fn, weight[0], path=path, precision="float16")
    assert report.size < 0.6 * weight.nbytes
    assert_close(run(6 * weight[1]), fn(6 * weight[1]), 2e-3)


def test_the_highest_precision_keeps_a_product_in_float32(path):
    fn = lambda x: jnp.dot(x, W, precision="highest")  # noqa: E731
    _, run = export_pure(fn, x, path=path, precision="float16")
    assert_close(run(1e5 * x), fn(1e5 * x), 1e-5)


def test_a_slow_turn_is_kept_wide_and_a_plain_recurrent_layer_is_not(path):
    def step(state, x):
        direction = state["direction"] + 1e-3 * x
        direction /= jnp.sqrt((direction**2).sum())
        return {"direction": direction, "hidden": jnp.tanh(state["hidden"] @ W + x)}, ()

    start = {"direction": W[0], "hidden": silence}
    report = coreml.export(step, x, path=path, state=start, precision="float16")
    assert report.states == {"direction": 48, "hidden": 16}


def test_a_stored_time_keeps_its_precision(path):
    coreml.export(
        lambda last, now: (now, now - last), 1.0, path=path, state=0.0, precision="float16"
    )
    model = coreml.load(path)
    assert [model.predict({"now": t})["output"] for t in (1e5, 1e5 + 0.5)] == [1e5, 0.5]
