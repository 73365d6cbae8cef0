"""Layers are recognised however they are spelled, and nothing needless is left between them."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from coreml.device_patterns import counts
from export.packages import both_precisions, export_pure, normal
from jax import lax
from support import assert_close

x, W, gain, bias = normal(3, 32), normal(32, 32, scale=0.2), normal(32), normal(32, seed=1)
KEY = jax.random.key(0)


def by_hand(x):
    centred = x - x.mean(-1, keepdims=True)
    return gain * (centred / jnp.sqrt((centred**2).mean(-1, keepdims=True) + 1e-5)) + bias


def flax_layer(name, **options):
    def apply(x):
        layer = getattr(pytest.importorskip("flax.linen"), name)(**options)
        with jax.ensure_compile_time_eval():
            weights = jax.tree.map(lambda w: normal(*w.shape), layer.init(KEY, np.ones(x.shape)))
        return layer.apply(weights, x)

    return apply


def softmax_by_hand(x):
    weights = jnp.exp(x - x.max(-1)[:, None])
    return weights * (1 / weights.sum(-1))[:, None]


SPELLINGS = {
    "linear": [
        lambda x: x @ W + bias,
        lambda x: bias + jnp.einsum("bi,oi->bo", x, W),
        jax.vmap(eqx.nn.Linear(32, 32, key=KEY)),
        flax_layer("Dense", features=32),
    ],
    "layer_norm": [
        by_hand,
        lambda x: (x - x.mean(1, keepdims=True)) / (x.var(1, keepdims=True) + 1e-5) ** 0.5,
        jax.nn.standardize,
        jax.vmap(eqx.nn.LayerNorm(32)),
        flax_layer("LayerNorm"),
    ],
    "softmax": [jax.nn.softmax, softmax_by_hand, lambda x: jnp.exp(x) / jnp.exp(x).sum(0)],
    "sigmoid": [
        jax.nn.sigmoid,
        lambda x: 1 / (1 + jnp.exp(-x)),
        lambda x: jnp.tanh(x / 2) / 2 + 0.5,
    ],
    "silu": [jax.nn.silu, lambda x: x / (1 + jnp.exp(-x)), lambda x: jax.nn.sigmoid(x) * x],
    "gelu": [
        jax.nn.gelu,
        lambda x: jax.nn.gelu(x, approximate=False),
        lambda x: x * 0.5 * (1 + lax.erf(x / 2**0.5)),
        lambda x: 0.5 * x * (1 + jnp.tanh(0.7978845608 * x * (1 + 0.044715 * x * x))),
    ],
}


@both_precisions
@pytest.mark.parametrize(
    "op, i", [(op, i) for op, fns in SPELLINGS.items() for i in range(len(fns))]
)
def test_one_operation(op, i, precision, path):
    fn = SPELLINGS[op][i]
    _, run = export_pure(fn, x, path=path, precision=precision, verify=False)
    assert counts(path) == {op: 1, **({"cast": 2} if precision else {})}
    assert_close(run(1 - 2 * x), fn(1 - 2 * x), 2e-2 if precision else 2e-5)


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: x * lax.rsqrt(jnp.mean(x * x, -1, keepdims=True) + 1e-5) * gain,
        jax.vmap(eqx.nn.RMSNorm(32, use_bias=False)),
        flax_layer("RMSNorm"),
    ],
)
def test_an_rms_norm_is_float16_and_cannot_overflow(fn, path):
    report, run = export_pure(fn, x, path=path, precision="float16")
    assert report.costs["main"][:2] == (6, 1)  # The float32 one is the cast of the output.
    assert_close(run(2e4 * x), fn(2e4 * x), 1e-2)


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: jnp.minimum(jax.nn.sigmoid(x) * x, 100.0) - x / (1 + jnp.exp(-1.001 * x)),
        lambda x: (x - x.mean(0)) * lax.rsqrt(x.var(1, keepdims=True) + 1e-5),
        lambda x: (x - x.mean(1, keepdims=True)) * lax.rsqrt(x.var(1, ddof=1, keepdims=True) + 1),
        lambda x: x * lax.rsqrt((x * x).mean(1, keepdims=True) + 1) * -2 * x,
        lambda x: jnp.exp(x - x.max(0)) / jnp.exp(x - x.max(0)).sum(1, keepdims=True),
        lambda x: (y := x @ W) + (y + bias),
        lambda x: x @ W + x[:, :1] + bias[:3, None],
        lambda x: bias - x @ W,
    ],
)
def test_what_only_resembles_a_layer(fn, path):
    _, run = export_pure(fn, x, path=path, verify=False)
    assert_close(run(1 - 2 * x), fn(1 - 2 * x), 2e-5)


@pytest.mark.parametrize("is_causal", [False, True])
def test_attention_stays_unfused(is_causal, path):
    q = normal(1, 4, 2, 8)
    export_pure(lambda q: jax.nn.dot_product_attention(q, q, q, is_causal=is_causal), q, path=path)
    assert (counts(path)["matmul"], counts(path)["softmax"]) == (2, 1)
    assert "reduce_max" not in counts(path)


def test_grouped_attention_is_float16_from_end_to_end(path):
    def attend(q):
        return jax.nn.dot_product_attention(q, q[:, :, :2], q[:, :, 2:4], is_causal=True)

    export_pure(attend, normal(2, 5, 6, 8), path=path, precision="float16")
    assert counts(path)["cast"] == 2


def test_a_channels_last_network_is_transposed_twice(path):
    kernel, layout = normal(3, 3, 4, 4), ("NHWC", "HWIO", "NHWC")

    def network(x):
        for _ in range(3):
            y = lax.conv_general_dilated(x, kernel, (1, 1), "SAME", dimension_numbers=layout)
            x = jax.nn.silu(y * gain[:4] + bias[:4]) + x
            x = lax.reduce_window(x, -jnp.inf, lax.max, (1, 2, 2, 1), (1, 1, 1, 1), "SAME")
        return x

    export_pure(network, normal(2, 5, 6, 4), path=path)
    assert counts(path)["transpose"] == 2 and "identity" not in counts(path)


def test_a_repeated_expression_is_computed_once(path):
    export_pure(lambda x: jnp.sin(x.T.T) * jnp.sin(x * 1), x, path=path)
    assert counts(path) == {"sin": 1, "mul": 1}


def test_a_scan_over_layers_becomes_its_layers(path):
    stack = normal(4, 32, 32, scale=0.2)
    fn = lambda x: lax.scan(lambda h, w: (jnp.tanh(h @ w), None), x, stack)[0]  # noqa: E731
    export_pure(fn, x, path=path)
    assert counts(path) == {"linear": 4, "tanh": 4}


@both_precisions
def test_more_than_five_axes(precision, path):
    def shuffle(x):
        y = x.reshape(2, 2, 2, 2, 2, 3).transpose(5, 3, 1, 4, 2, 0)
        y = jax.nn.softmax(y * x[0, :2].reshape(1, 2, 1, 1, 1, 1), 2) + y.sum((1, 4), keepdims=True)
        return jnp.concatenate([y, jnp.flip(y, 3)[1:]]).cumsum(1).reshape(10, -1)

    _, run = export_pure(shuffle, x, path=path, precision=precision)
    assert_close(run(-x), shuffle(-x), 2e-2 if precision else 1e-5)


def test_grouped_attention_for_one_token_needs_no_reshape_between_its_products(path):
    def attend(query, cache, at):
        scores = jnp.einsum("hgqd,hkd->hgqk", query / 4, cache)
        weights = jax.nn.softmax(jnp.where(jnp.arange(5) <= at, scores, -1e9))
        return jnp.einsum("hgqk,hkd->hgqd", weights, cache)

    export_pure(attend, normal(2, 3, 1, 4), normal(2, 5, 4), 2, path=path)
    assert counts(path)["reshape"] == 2
