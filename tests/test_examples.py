"""Runs each example, and checks it against an answer that is worked out without axnt."""

import runpy
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from support import ROOT, assert_close

PRINTS = {
    "trial": ["function: 5.0, 9.0; momentum is 6.0", "method: 50.0, 90.0; momentum is 6.0"],
    "nesting": ["3 calls; totals 3.0 and 6.0"],
    "error": ["boundary: NameError", "way: NameError", "twice: RuntimeError", "Fixed: 1.0"],
    "export": ["Core ML states: ['smoothed']"],
    "shape_or_value": [
        "[2.0, 4.0, 6.0] after 1 doubling\n[2.0, 3.0, 4.0] after 1 doubling",
        "[1.0, 1.0, 1.0] after 1 doubling\n[2.0, 2.0, 2.0] after 1 doubling",
    ],
    "demo": ["JAX hears onsets in frames [20, 55, 90]", ") hears onsets in frames [20, 55, 90]"],
}


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(name):
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", module="coremltools")
            return runpy.run_path(str(ROOT / "examples" / f"{name}.py"), run_name="__main__")

    return run


def test_every_example_is_tested():
    names = {path.stem for path in (ROOT / "examples").glob("*.py")}
    assert {name for name in names if f"test_{name}" not in globals()} == set(PRINTS)


@pytest.mark.parametrize("name", PRINTS)
def test_what_it_prints(run, capsys, name):
    run(name)
    printed = capsys.readouterr().out
    for line in PRINTS[name]:
        assert line in printed


def test_lora_finetune(run, capsys):
    run("lora_finetune")  # It compares itself with dense weights, and raises if they differ.
    assert "as with dense weights" in capsys.readouterr().out


def test_train_batchnorm(run):
    example = run("train_batchnorm")
    x, y, optimiser = example["x"], example["y"], example["optimiser"]

    def loss(weights, key):
        inner = x @ weights["in"]
        hidden = jax.nn.relu((inner - inner.mean(0)) / jnp.sqrt(inner.var(0) + 1e-5))
        hidden *= jax.random.bernoulli(key, 0.9, hidden.shape) / 0.9
        return jnp.mean((hidden @ weights["out"] - y) ** 2), inner

    @jax.jit
    def by_hand(mean, moments, rng, variance, weights):
        rng, key = jax.random.split(rng)
        grads, inner = jax.grad(loss, has_aux=True)(weights, key)
        updates, moments = optimiser.update(grads, moments)
        mean, variance = 0.9 * mean + 0.1 * inner.mean(0), 0.9 * variance + 0.1 * inner.var(0)
        return mean, moments, rng, variance, optax.apply_updates(weights, updates)

    start = example["start"]
    expected = jnp.zeros(16), optimiser.init(start), jax.random.key(1), jnp.ones(16), start
    for _ in range(100):
        expected = by_hand(*expected)
    assert_close(tuple(example["state"]), expected, 1e-3)
    assert example["loss"] < 0.5 * y.var()


def test_batchnorm_causes_no_second_compile(run):
    example = run("train_batchnorm")
    train, x, y = example["train"], example["x"], example["y"]
    state = train.__wrapped__.initial_state
    with jax.check_tracer_leaks(False):
        state, _ = train(state, x, y)
        with jax.no_tracing(True):
            train(state, x, y)


def test_streaming_filter(run):
    example = run("streaming_filter")
    signal, filtered = example["signal"], example["whole"]
    # The difference equation, as one triangular system.
    b, a = (sum(c * np.eye(len(signal), k=-i) for i, c in enumerate(example[n])) for n in "BA")
    assert_close(example["streamed"], np.linalg.solve(a, b @ np.asarray(signal)))

    @jax.jit
    @jax.grad
    def by_hand(w):
        _, hs = jax.lax.scan(lambda h, x: (jnp.tanh(w[0] * h + w[1] * x),) * 2, 0.0, signal)
        return jnp.mean((w[2] * hs - filtered) ** 2)

    weights = jnp.full(3, 0.3)
    for _ in range(50):
        weights -= 0.2 * by_hand(weights)
    assert_close(example["weights"], weights, 1e-4)


def test_kalman(run):
    example = run("kalman")
    motion, sensor = example["MOTION"], np.array([[1.0, 0.0]])
    for i, stream in enumerate(example["measurements"].T):
        x, p, positions = np.zeros((2, 1)), np.eye(2), []
        for z in stream:
            x, p = motion @ x, motion @ p @ motion.T + 0.01 * np.eye(2)
            if not np.isnan(z):
                gain = p @ sensor.T / (sensor @ p @ sensor.T + 0.25)
                x, p = x + gain * (z - sensor @ x), (np.eye(2) - gain @ sensor) @ p
            positions.append(x[0, 0])
        assert_close(example["positions"][:, i], np.array(positions), 1e-4)
        assert example["state"].objects.corrections[i] == np.isfinite(stream).sum()


def test_stacked_layers(run):
    example = run("stacked_layers")
    caches, keys = [jnp.zeros(8)] * 4, list(jax.random.split(jax.random.key(0), 4))
    for output in example["outputs"]:
        x = jnp.ones(8)
        for i, weight in enumerate(example["weights"]):
            keys[i], key = jax.random.split(keys[i])
            noise = 0.1 * jax.random.normal(key, (8,))
            caches[i], x = x, jnp.tanh(weight @ (x + caches[i])) + noise
        assert_close(output, x)
