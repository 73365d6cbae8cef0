"""The inputs of the sweep's cases, and how to draw values for them."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

STYLES = ("normal", "zeros", "negative", "ties", "wild")


class Input(NamedTuple):
    """An argument of a case. Whatever the style, its values stay in `domain`.

    Floats: "any", "positive", "nonzero", "unit" (between 0 and 1), "signed unit", "above one",
    "bounded" (within 20, for functions that magnify an error without limit), "sorted" (strictly),
    "definite" (symmetric positive definite) and "invertible".

    Integers: "any", "nonzero", "seed", "count" (0 to 6), "shift" (from 0), "label" (0 to 2),
    "index" (fits an axis of 3, unless wild) and "distinct" (indices into an axis of 6 that never
    meet, since JAX does not say which of two writes to one element wins).
    """

    shape: tuple[int, ...]
    dtype: Any = np.float32
    domain: str = "any"


def draw(input, generator, style):
    """Values for `input`. "wild" has indices out of range, and large and tiny magnitudes."""
    if style not in STYLES:
        raise ValueError(f"The style is one of {STYLES}, not {style!r}.")
    if input.dtype == np.bool_:
        chance = {"zeros": 0, "ties": 1}.get(style, 0.5)
        values = generator.random(input.shape) < chance
    elif jnp.issubdtype(input.dtype, jnp.integer):
        values = _integers(input, generator, style)
    else:
        values = _FLOAT_DOMAINS[input.domain](np.asarray(_floats(input.shape, generator, style)))
    return np.asarray(values).astype(input.dtype)


def _floats(shape, generator, style):
    normal = generator.normal(size=shape)
    return {
        "normal": normal,
        "zeros": np.zeros(shape),
        "negative": -np.abs(normal),
        # Halves are ties for rounding too.
        "ties": generator.choice([-1.5, -0.5, 0, 0.5, 0.5, 1, 2.5], shape),
        "wild": normal * 10 ** generator.uniform(-7, 3.5, shape),
    }[style]


def _squashed(x):
    return 0.99 * np.tanh(x)


def _definite(x):
    x = _squashed(x)
    return x @ x.mT + np.eye(x.shape[-1])


def _invertible(x):
    # The large entries are off the diagonal, so that elimination has to pivot.
    size = x.shape[-1]
    return _squashed(x) + (size + 1) * np.roll(np.eye(size), 1, axis=0)


_FLOAT_DOMAINS = {
    "any": lambda x: x,
    "positive": lambda x: np.abs(x) + 0.01,
    "nonzero": lambda x: x + np.copysign(0.05, x),
    "unit": lambda x: (1 + _squashed(x)) / 2,
    "signed unit": _squashed,
    "above one": lambda x: np.abs(x) + 1.01,
    "bounded": lambda x: np.clip(x, -20, 20),
    "sorted": lambda x: np.sort(x) + np.arange(x.shape[-1]) / 4,
    "definite": _definite,
    "invertible": _invertible,
}


def _integers(input, generator, style):
    shape, dtype, domain = input
    limits = np.iinfo(dtype)
    if domain == "distinct":
        places = generator.permutation(6)[: shape[0]]
        outside = np.where(places % 2, places + 6, places)
        return {"negative": places - 6, "wild": outside}.get(style, places)
    if style == "zeros":
        return np.full(shape, domain == "nonzero")
    if domain in ("count", "label", "shift"):
        most = {"count": 6, "label": 2, "shift": limits.bits + 3 if style == "wild" else 7}[domain]
        return generator.integers(0, 1 if style == "ties" else most, shape, endpoint=True)
    if domain == "index":
        ranges = {"normal": (0, 3), "negative": (-3, 0), "ties": (1, 2), "wild": (-12, 12)}
        return generator.integers(*ranges[style], shape)
    if style == "wild" or domain == "seed":
        anywhere = generator.integers(limits.min, limits.max, shape, endpoint=True)
        edges = generator.choice([limits.min, limits.max, -1, 1], shape)
        values = np.where(generator.random(shape) < 0.3, edges, anywhere)
    else:
        # An unsigned type takes negative values by wrapping them, to the top of its range.
        ranges = {"normal": (max(limits.min, -50), 50), "negative": (-50, 0), "ties": (1, 3)}
        values = generator.integers(*ranges[style], shape)
    return np.where(values == 0, 1, values) if domain == "nonzero" else values
