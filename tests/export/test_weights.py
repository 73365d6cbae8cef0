"""Quantised weights in a package: how small they are, and that they are the ones JAX runs."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from coreml.device_patterns import counts, functions
from export.packages import both_precisions, export_pure, normal
from jax import lax
from support import assert_close

from axnt import coreml, implicit, quantise
from axnt.coreml import _weights

COMPRESSED = "constexpr_blockwise_shift_scale"
WEIGHTS = {"embed": normal(512, 256, scale=0.1), "mix": normal(256, 256, scale=0.06)}
ELEMENTS = sum(x.size for x in WEIGHTS.values())
tokens = np.int32([3, 500])


def logits(weights, tokens):
    return jnp.tanh(weights["embed"][tokens] @ weights["mix"]) @ weights["embed"].T


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Model:
    weights: dict

    @implicit
    def logits(self, tokens):
        return logits(self.weights, tokens)


@both_precisions
@pytest.mark.parametrize("bits", [4, 8])
def test_a_quantised_model_keeps_its_codes_once_for_all_functions(bits, precision, path):
    small = Model(quantise(WEIGHTS, bits=bits, block=32))
    both = {"many": (small.logits, tokens), "one": (small.logits, tokens[0])}
    report = coreml.export_functions(both, path=path, precision=precision)
    assert report.size < ELEMENTS * (bits / 8 + (2 if precision else 4) / 32) + 20_000
    assert counts(path, "one")[COMPRESSED] == counts(path, "one")["linear"] == 2
    assert "transpose" not in counts(path, "one")
    actual = coreml.load(path).predict({"tokens": [511, 0]})["output"]
    assert_close(actual, small.logits(None, np.int32([511, 0]))[1], 2e-3 if precision else 1e-5)


@pytest.mark.parametrize("weights, bytes_each, loss", [("int4", 0.58, 0.2), ("int8", 1.03, 0.02)])
@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_quantising_at_export(weights, bytes_each, loss, dtype, path):
    stored = jax.tree.map(lambda x: jnp.asarray(x, dtype), WEIGHTS)
    step = implicit(lambda tokens: logits(jax.tree.map(jnp.float32, stored), tokens))
    report = coreml.export(step, tokens, path=path, weights=weights, precision="float16")
    assert report.size < ELEMENTS * bytes_each + 12_000
    assert coreml.verify(step, path, [tokens + 1], tolerance=1e-2)
    actual, exact = coreml.load(path).predict({"tokens": tokens})["output"], step(None, tokens)[1]
    assert loss / 20 < np.linalg.norm(actual - exact) / np.linalg.norm(exact) < loss


@pytest.mark.parametrize("layers", [2, 40])
def test_a_quantised_stack_of_bfloat16_layers_meets_the_float32_bar(layers, path):
    stack = jnp.asarray(normal(layers, 32, 32, scale=0.2), jnp.bfloat16)
    fn = lambda x: lax.scan(lambda h, w: (jnp.tanh(h @ w + x), None), x, stack)[0]  # noqa: E731
    report, _ = export_pure(fn, normal(32), path=path, weights="int4")
    assert COMPRESSED in counts(path) and not report.verification.unstable_steps
    assert report.verification.largest_error < 1e-4


def test_tables_are_left_exact(path):
    angles = np.outer(np.arange(256), np.linspace(0.01, 1, 32))
    cosine, kernel = np.cos(angles).astype(np.float32), normal(32, 32, 3)

    def fn(x, at):
        y = lax.conv(x[None, :, None] * np.ones(3), kernel, (1,), "VALID")[0, :, 0]
        return y, x * jnp.asarray(cosine)[at] + 1

    x = normal(32)
    _, run = export_pure(fn, x, 3, path=path, weights="int4")
    assert counts(path)[COMPRESSED] == 1
    assert_close(run(x, 200)[1], fn(x, 200)[1], 1e-6)


CODES = np.random.default_rng(0).integers(-127, 128, (256, 256)).astype(np.int8)
SCALES = abs(normal(256, scale=1e-3)) + 1e-3


@both_precisions
@pytest.mark.parametrize(
    "fn",
    [
        lambda x, c: x @ (c * SCALES),
        lambda x, c: x @ c.astype(jnp.float32) * SCALES,
        lambda x, c: (SCALES[:, None] * (c.astype(jnp.float32) - 3)) @ x,
        lambda x, c: x @ (c.reshape(256, 8, 32) * SCALES[:8, None]).reshape(256, 256).T,
        lambda x, c: c[x.argmax()] * SCALES,
        lambda x, c: x @ (jnp.concatenate([(c >> 4), (c << 4) >> 4]) * SCALES)[::2],
    ],
)
def test_codes_times_scales_in_plain_jax_stay_a_byte(fn, precision, path):
    codes, x = jnp.asarray(CODES), normal(256)
    report, run = export_pure(lambda x: fn(x, codes), x, path=path, precision=precision)
    assert report.size < 1.25 * CODES.nbytes
    assert_close(run(-x), fn(-x, codes), 1e-2 if precision else 1e-5)


def test_weights_are_named_after_their_paths(path):
    def names():
        ((_, _, block),) = functions(path)
        return {x.name for op in block.operations for x in op.outputs}

    coreml.export(Model(jax.device_put(WEIGHTS)).logits, tokens, path=path)
    assert {"weights_embed", "weights_mix"} <= names()
    coreml.export(implicit(lambda x: x @ WEIGHTS["mix"]), normal(256), path=path, weights="int8")
    assert "WEIGHTS_mix" in names()


def test_weights_are_spread_over_files_of_a_limited_size(path, monkeypatch):
    monkeypatch.setattr(_weights, "_LARGEST_FILE", 600_000)
    assert coreml.export(Model(jax.device_put(WEIGHTS)).logits, tokens, path=path).verification
    sizes = [file.stat().st_size for file in path.rglob("*.bin")]
    assert len(sizes) == 2 and max(sizes) < 600_000
