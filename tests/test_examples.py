"""Runs each example, and checks it against an answer that is worked out without axnt."""

import runpy
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from support import ROOT, assert_close

from axnt import implicit, init, reseed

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


def test_classifier(run):
    example = run("classifier")
    x, labels, optimiser = example["x"], example["labels"], example["optimiser"]

    def forward(model, layers, training):
        hidden, updated = x @ model.first, []
        for layer, (stream, mean, variance) in zip(model.layers, layers):
            inner, (stream, key) = hidden @ layer.weight, jax.random.split(stream)
            centre, spread = (inner.mean(0), inner.var(0)) if training else (mean, variance)
            active = jax.nn.relu(layer.norm.gain * (inner - centre) / jnp.sqrt(spread + 1e-5))
            hidden += active * (
                jax.random.bernoulli(key, 0.9, inner.shape) / 0.9 if training else 1
            )
            updated.append((stream, 0.9 * mean + 0.1 * centre, 0.9 * variance + 0.1 * spread))
        return hidden @ model.last, updated

    def loss(model, layers):
        logits, layers = forward(model, layers, True)
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean(), layers

    def train(layers, model, moments):
        def step(_, carry):
            layers, model, moments = carry
            grads, layers = jax.grad(loss, has_aux=True)(model, layers)
            updates, moments = optimiser.update(grads, moments)
            return layers, optax.apply_updates(model, updates), moments

        return jax.lax.fori_loop(0, example["STEPS"], step, (layers, model, moments))

    def deepen(old, new):
        return type(old)(old.first, [*old.layers, new.layers[1]], old.last)

    # Only the first PRNG keys are taken from axnt.
    small, large = example["build"](1), example["build"](2)
    first = reseed(init(example["trainer"](small), x, labels), 7).layer0.next_key
    second = init(example["train"], x, labels).layer1.next_key
    statistics = jnp.zeros(16), jnp.ones(16)
    layers, model, (adam, rest) = train([(first, *statistics)], small, optimiser.init(small))
    zeros = jax.tree.map(jnp.zeros_like, large)
    adam = adam._replace(mu=deepen(adam.mu, zeros), nu=deepen(adam.nu, zeros))
    expected = train([*layers, (second, *statistics)], deepen(model, large), (adam, rest))
    assert_close(jax.tree.leaves(example["state"]), jax.tree.leaves(expected), 5e-3)
    assert_close(example["logits"], forward(expected[1], expected[0], False)[0], 2e-2)
    assert (example["logits"].argmax(1) == labels).mean() > 0.9


def test_beam_search(run):
    example = run("beam_search")
    embedding, positions = np.asarray(example["embedding"]), np.asarray(example["positions"])

    def next_log_probabilities(text):
        """With no cache: the whole text goes through each layer."""
        x = embedding[text] + positions[: len(text)]
        for weight in np.asarray(example["weights"]):
            query, key, value = x @ weight[:3].transpose(0, 2, 1)
            scores = np.tril(np.exp(query @ key.T / 8**0.5))
            x = x + scores / scores.sum(1, keepdims=True) @ value
            x = x + np.tanh(x @ weight[3].T)
            x = (x - x.mean(1, keepdims=True)) / np.sqrt(x.var(1, keepdims=True) + 1e-5)
        logits = embedding @ x[-1] / 8
        return logits - np.log(np.exp(logits).sum())

    for first, (texts, scores) in example["found"].items():
        beams = [(0.0, [first])]
        for _ in range(example["CONTEXT"] - 1):
            grown = [
                (score + each, [*text, token])
                for score, text in beams
                for token, each in enumerate(next_log_probabilities(text))
            ]
            beams = sorted(grown, reverse=True)[: example["BEAMS"]]
        assert texts.tolist() == [text for _, text in beams]
        assert_close(scores, np.array([score for score, _ in beams]), 1e-4)

    # One sequence starts anew, while the others go on.
    step = jax.jit(implicit(lambda *args: example["extend"](..., *args)))
    state, _ = step(None, jnp.arange(4), jnp.full(4, -1))
    _, result = step(state, jnp.full(4, 9), jnp.array([0, -1, 2, 2]))
    expected = map(next_log_probabilities, [[0, 9], [9], [2, 9], [2, 9]])
    assert_close(result, np.stack(list(expected)), 1e-4)


def test_replay_buffer(run):
    example = run("replay_buffer")

    def act(stream, cell, preferences):
        stream, first = jax.random.split(stream)
        stream, second = jax.random.split(stream)
        random_action = jax.random.randint(second, (), 0, 2)
        action = jnp.where(jax.random.bernoulli(first, 0.7), random_action, preferences[cell])
        after = jnp.maximum(cell + 2 * action - 1, 0)
        return stream, after % 4, jnp.stack([cell, action, after])

    def learn(_, carry):
        buffer, cells, streams, stream, q, stored = carry
        for _ in range(4):
            streams, cells, rows = jax.vmap(act, (0, 0, None))(streams, cells, q.argmax(1))
            buffer, stored = buffer.at[(stored + jnp.arange(8)) % 256].set(rows), stored + 8
        stream, key = jax.random.split(stream)
        before, action, after = buffer[jax.random.randint(key, (64,), 0, stored.clip(max=256))].T
        q = q.at[before, action].set(jnp.where(after == 4, 1, 0.9 * q[after].max(1)))
        return buffer, cells, streams, stream, q, stored

    expected = jax.lax.fori_loop(0, 30, learn, tuple(jax.tree.leaves(init(example["learn"]))))
    assert_close(tuple(jax.tree.leaves(example["state"])), expected)
    assert_close(example["state"].q.max(1)[:-1], 0.9 ** np.arange(3.0, -1, -1))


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
