"""The layers that Apple's compiler is told the names of."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from coreai_support import composites, generator, normal, stateless
from jax import lax
from support import assert_close

from axnt import coreai

ATTENTION = "scaled_dot_product_attention"


def check(path, fn, shapes, expected, precision=None):
    """Compares on new inputs, and on masks in which some rows hide every key."""

    def draw(hidden):
        masks = (generator.random(shape[1:]) > hidden for shape in shapes if shape[0] is bool)
        return [next(masks) if shape[0] is bool else 3 * normal(*shape) for shape in shapes]

    options = {"precision": precision, "verify": False}
    coreai.export(stateless(fn), *draw(0), path=path, state=(), **options)
    assert composites(path) == expected
    model = coreai.load(path)
    for inputs in map(draw, (0, 0.4, 0.8)):
        outputs = model.predict({f"x_{i}": x for i, x in enumerate(inputs)})
        tolerance = 3e-2 if precision else 1e-5
        assert_close(list(outputs.values()), jax.tree.leaves(fn(*inputs)), tolerance)


@pytest.mark.parametrize("precision", [None, "float16"])
def test_norms_are_named_composites(path, precision):
    gain = normal(16)

    def fn(x):
        scaled = x * lax.rsqrt((x * x).mean(-1, keepdims=True) + 1e-6) * gain
        return scaled, jax.nn.standardize(x) * gain + gain, jax.nn.standardize(x, 0)

    assert coreai.export(
        stateless(fn), 900 * normal(3, 16), path=path, state=(), precision=precision
    )
    assert composites(path) == ["layer_norm", "rms_norm"]


def with_flax(query, key, value, mask):
    return pytest.importorskip("flax.linen").dot_product_attention(query, key, value, mask=mask)


def by_hand(change=lambda scores, *_: scores, axis=-1, after=lambda weights: weights):
    def attend(query, key, value, *more):
        return after(jax.nn.softmax(change(query @ key.mT / 3, *more), axis)) @ value

    return attend


HEADS = (2, 3, 8), (2, 5, 8), (2, 5, 8)
SQUARE = [(4, 4, 8)] * 3
MASK = (bool, 3, 5)
ATTENTIONS = {
    "jax.nn": (jax.nn.dot_product_attention, [(1, 3, 2, 8), (1, 5, 2, 8), (1, 5, 2, 8)]),
    "grouped and causal": (
        lambda *x: jax.nn.dot_product_attention(*x, is_causal=True),
        [(2, 5, 6, 8), (2, 5, 2, 8), (2, 5, 2, 8)],
    ),
    "bias and mask": (
        jax.nn.dot_product_attention,
        [(2, 3, 4, 8), (2, 5, 2, 8), (2, 5, 2, 8), (1, 4, 3, 5), (bool, 2, 1, 3, 5)],
    ),
    "flax": (with_flax, [(2, 3, 2, 8), (2, 5, 2, 8), (2, 5, 2, 8), (bool, 2, 1, 3, 5)]),
    "equinox": (
        eqx.nn.MultiheadAttention(2, 16, key=jax.random.key(0)),
        [(3, 16), (5, 16), (5, 16), MASK],
    ),
    "one head": (by_hand(), [(3, 8), (5, 8), (5, 8)]),
    "infinite": (by_hand(lambda s, mask: jnp.where(mask, s, -jnp.inf)), [*HEADS, MASK]),
    "inverted": (by_hand(lambda s, mask: jnp.where(mask, -1e9, s)), [*HEADS, MASK]),
    "whole rows": (by_hand(lambda s, mask: jnp.where(mask, s, -1e30)), [*HEADS, (bool, 3, 1)]),
    "added": (by_hand(lambda s, bias: bias + s), [*HEADS, (5,)]),
    "transposed twice": (by_hand(lambda s: s.mT, -2, lambda w: w.mT), SQUARE),
}
LOOKALIKES = {
    "over the queries": (by_hand(axis=-2), SQUARE),
    "over the heads": (by_hand(lambda s: s.T, after=lambda w: w.T), SQUARE),
    "transposed after": (by_hand(after=lambda w: w.mT), SQUARE),
    "heads mixed": (by_hand(after=lambda w: w.swapaxes(0, 1)), SQUARE),
    "in pairs": (by_hand(lambda s: s.reshape(-1, 2), after=lambda w: w.reshape(4, 4, 4)), SQUARE),
    "soft mask": (by_hand(lambda s, mask: jnp.where(mask, s, -2.0)), [*HEADS, MASK]),
    "scaled bias": (by_hand(lambda s, bias: (s + bias) * 2), [*HEADS, (5,)]),
    "squared": (by_hand(lambda s: s * s), HEADS),
    "reciprocal": (by_hand(lambda s: 2 / (s + 50)), HEADS),
    "scaled after": (by_hand(after=lambda w: 2 * w), HEADS),
    "weights returned": (lambda q, k, v: ((w := jax.nn.softmax(q @ k.mT)) @ v, w), HEADS),
}


@pytest.mark.parametrize("name", ATTENTIONS)
def test_attention_however_it_is_spelled(path, name):
    check(path, *ATTENTIONS[name], [ATTENTION])


@pytest.mark.parametrize("name", ["grouped and causal", "flax", "infinite", "inverted"])
def test_attention_in_float16(path, name):
    check(path, *ATTENTIONS[name], [ATTENTION], "float16")


def test_attention_that_is_written_in_float16(path):
    def fn(x):
        x = x.astype(jnp.float16)
        return jax.nn.dot_product_attention(x, x + 1, 2 * x, is_causal=True)

    assert coreai.export(stateless(fn), normal(2, 5, 2, 8), path=path, state=()).verification
    assert composites(path) == [ATTENTION]


@pytest.mark.parametrize("name", LOOKALIKES)
def test_what_only_looks_like_attention(path, name):
    check(path, *LOOKALIKES[name], [])


def test_attention_over_any_number_of_tokens(path):
    def fn(x):
        causal = jnp.arange(x.shape[1]) <= jnp.arange(x.shape[1])[:, None]
        return by_hand(lambda s: jnp.where(causal, s, -jnp.inf))(x, x + 1, 2 * x)

    example = jax.ShapeDtypeStruct(jax.export.symbolic_shape("2, n, 8"), jnp.float32)
    coreai.export(stateless(fn), example, path=path, state=())
    assert composites(path) == [ATTENTION]
    model = coreai.load(path)
    for x in (normal(2, 1, 8), normal(2, 11, 8)):
        assert_close(model.predict({"x_0": x})["output"], fn(x))


def turned(x, angles):
    first, second = jnp.split(x, 2, -1)
    return x * jnp.cos(angles) + jnp.sin(angles) * jnp.concatenate([-second, first], -1)


def in_halves(x, angles, sign=1):
    (first, second), cos, sin = jnp.split(x, 2, -1), jnp.cos(angles), jnp.sin(angles)
    return jnp.concatenate([first * cos - second * sin, first * (sign * sin) + cos * second], -1)


RATES = np.float32([1, 0.5, 0.25, 0.125])
TABLE = jnp.tile(normal(9, 4), 2)
X = (2, 3, 8)


@pytest.mark.parametrize(
    ("fn", "shapes", "expected"),
    [
        (lambda x, t: turned(x, t * np.tile(RATES, 2)), [X, (3, 1)], ["rope"]),
        (lambda x, a: turned(x, jnp.concatenate([a, a], -1)), [X, (3, 4)], ["rope"]),
        (lambda x, t: turned(x, TABLE[t.argmax(1)]), [X, (3, 9)], ["rope"]),
        (jax.vmap(eqx.nn.RotaryPositionalEmbedding(8)), [X], ["rope"]),
        (in_halves, [(2, 3, 5, 8), (3, 1, 4)], ["rope"]),
        (turned, [X, (3, 8)], []),
        (lambda x, t: turned(x, t * np.repeat(RATES, 2)), [X, (3, 1)], []),
        (lambda x, a: in_halves(x, a, -1), [X, (3, 4)], []),
    ],
)
def test_rotary_embeddings(path, fn, shapes, expected):
    check(path, fn, shapes, expected)
