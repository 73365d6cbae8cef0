"""Whole networks, converted from JAX by the stock route and simulated."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

pytest.importorskip("axnt.coreml._tools", exc_type=ModuleNotFoundError)

from coreml.mil_packages import by_position, op_types, save_jax

from axnt.coreml._simulator import Simulator
from axnt.coreml._tools import ct

rng = np.random.default_rng(0)


def normal(*shape, scale=0.3):
    return (scale * rng.normal(size=shape)).astype(np.float32)


def transformer():
    table, qkv, up, down = normal(50, 16), normal(16, 48), normal(16, 32), normal(32, 16)
    gain, bias = 1 + normal(16), normal(32)

    def forward(tokens, cache, position):
        x = jnp.asarray(table)[tokens]
        q, k, v = jnp.split((jax.nn.standardize(x) * gain) @ qkv, 3, -1)
        cache = lax.dynamic_update_slice(cache, jnp.stack([k, v]), (0, position, 0))
        k, v = cache.reshape(2, 8, 2, 8)
        scores = jnp.einsum("qhd,khd->hqk", q.reshape(3, 2, 8), k) / 8**0.5
        visible = jnp.arange(8) <= position + jnp.arange(3)[:, None]
        weights = jax.nn.softmax(jnp.where(visible, scores, -jnp.inf))
        x += jnp.einsum("hqk,khd->qhd", weights, v).reshape(3, 16)
        x *= lax.rsqrt(jnp.mean(x * x, -1, keepdims=True) + 1e-5)
        logits = (x + jax.nn.gelu(x @ up + bias) @ down) @ table.T
        return logits, cache, logits.argmax(-1), lax.top_k(logits, 2)[0]

    return forward, (np.array([4, 49, 0], np.int32), normal(2, 8, 16), np.int32(2))


def convolutional():
    first, depthwise, up = normal(3, 3, 2, 4), normal(3, 3, 1, 4), normal(3, 3, 4, 3)
    bias, layout = normal(4), {"dimension_numbers": ("NHWC", "HWIO", "NHWC")}

    def forward(image):
        x = jax.nn.leaky_relu(
            lax.conv_general_dilated(image, first, (1, 1), "SAME", **layout) + bias
        )
        x = lax.reduce_window(x, -jnp.inf, lax.max, (1, 2, 2, 1), (1, 2, 2, 1), "VALID")
        x = lax.conv_general_dilated(
            x, depthwise, (1, 1), "SAME", rhs_dilation=(2, 1), feature_group_count=4, **layout
        )
        x = lax.conv_transpose(jax.nn.silu(x), up, (2, 2), "SAME", **layout)
        x = lax.reduce_window(x, 0.0, lax.add, (1, 3, 3, 1), (1, 2, 2, 1), "SAME") / 9
        return x, jax.nn.relu(x).mean((1, 2))

    return forward, (normal(2, 8, 10, 2, scale=1),)


def recurrent():
    gates, candidate, lstm_gates = normal(12, 16), normal(12, 8), normal(16, 32)

    def gru(h, x):
        reset, update = jnp.split(jax.nn.sigmoid(jnp.concatenate([x, h]) @ gates), 2)
        h += update * (jnp.tanh(jnp.concatenate([x, reset * h]) @ candidate) - h)
        return h, h

    def lstm(carry, x):
        h, c = carry
        i, f, g, o = jnp.split(jnp.concatenate([x, h]) @ lstm_gates, 4)
        c = jax.nn.sigmoid(f) * c + jax.nn.sigmoid(i) * jnp.tanh(g)
        h = jax.nn.sigmoid(o) * jnp.tanh(c)
        return (h, c), h

    def forward(frames, h):
        h, hidden = lax.scan(gru, h, frames)
        (_, c), outputs = lax.scan(lstm, (h, h), hidden, reverse=True)
        return outputs, lax.cond(frames[0, 0] > 0, jnp.sin, jnp.cos, c)

    return forward, (normal(6, 4, scale=1), normal(8))


@pytest.mark.parametrize(
    ("precision", "tolerance"), [(ct.precision.FLOAT32, 2e-5), (ct.precision.FLOAT16, 2e-2)]
)
@pytest.mark.parametrize(
    ("network", "ops"),
    [
        (transformer(), {"gather", "slice_update", "linear", "gelu", "topk"}),
        (convolutional(), {"conv", "conv_transpose", "max_pool"}),
        (recurrent(), {"while_loop", "cond"}),
    ],
    ids=["transformer", "convolutional", "recurrent"],
)
def test_network_matches_jax(tmp_path, network, ops, precision, tolerance):
    forward, arguments = network
    path = save_jax(tmp_path / "m.mlpackage", forward, *arguments, precision=precision)
    assert ops <= op_types(path)
    simulator = Simulator(path)
    outputs = simulator.predict(by_position(path, arguments), {})
    for actual, expected in zip(outputs.values(), jax.jit(forward)(*arguments), strict=True):
        np.testing.assert_allclose(actual, expected, rtol=tolerance, atol=tolerance, strict=True)
    assert simulator.overflows == []
