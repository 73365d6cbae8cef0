"""How far one tensor is from another, and how far it may be."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

_MASK = 1e9  # Values this large are masks, and say nothing of their tensor's scale.
_OUTLIER = 10  # How many times the tolerance one element of a float16 tensor may be off by.


class Bar(NamedTuple):
    tolerance: float
    negligible: float  # A tensor is taken to be at least this large.
    rounding: float  # The relative change in its inputs that a sound package's errors amount to.
    is_whole: bool  # Whether a tensor is judged as a whole, and not by its worst element.

    def within(self, tolerance: float | None) -> "Bar":
        if tolerance is None:
            return self
        return self._replace(tolerance=tolerance, rounding=min(self.rounding, tolerance / 5))


BARS = {
    "float32": Bar(1e-4, 1e-2, 1e-6, is_whole=False),
    "float16": Bar(2e-2, 5e-2, 4e-3, is_whole=True),
    "bfloat16": Bar(6e-2, 5e-2, 1.6e-2, is_whole=True),
}


def _length(x: np.ndarray) -> float:
    return np.sqrt(np.square(x).sum())  # BLAS's norm would start threads, for 0.4 ms.


def differences(actual: np.ndarray, expected: np.ndarray) -> np.ndarray:
    """Where two tensors differ at all. NaN equals NaN."""
    return (actual != expected) & ((actual == actual) | (expected == expected))


def error(actual: np.ndarray, expected: np.ndarray, bar: Bar) -> float:
    """The error relative to the tensor's size. It is infinite if integers or infinities differ."""
    wrong = differences(actual, expected)
    if not wrong.any():
        return 0.0
    ours, theirs = actual[wrong].astype(np.float64), expected[wrong].astype(np.float64)
    if expected.dtype.kind != "f" or not (np.isfinite(ours) & np.isfinite(theirs)).all():
        return np.inf
    # An empty part of a cache must not dilute the error of the rest.
    sizes = np.abs(expected[(expected != 0) | wrong].astype(np.float64))
    ordinary = sizes[sizes < _MASK]
    distances = np.abs(ours - theirs)
    worst = (
        distances / (np.maximum(ordinary.max(initial=0), np.abs(theirs)) + bar.negligible)
    ).max()
    if not bar.is_whole:
        return float(worst)
    scale = _length(ordinary) + bar.negligible * np.sqrt(max(ordinary.size, 1))
    return float(max(_length(distances[np.abs(theirs) < _MASK]) / scale, worst / _OUTLIER))


def is_within_spread(
    actual: np.ndarray, expected: np.ndarray, neighbours: Sequence[np.ndarray], bar: Bar
) -> bool:
    """Whether JAX itself moves as far from `expected`, when its inputs are merely rounded."""

    def exact_part(x: np.ndarray) -> np.ndarray:
        return np.where(np.isfinite(x), 0, x) if x.dtype.kind == "f" else x

    # An integer or an infinity may differ only at an element where JAX's own does.
    moved = np.zeros(expected.shape, bool)
    for each in neighbours:
        moved |= differences(exact_part(each), exact_part(expected))
    ours, *spreads = (
        error(np.where(moved, expected, x), expected, bar) for x in (actual, *neighbours)
    )
    return ours <= max(bar.tolerance, 2 * max(spreads, default=0))


def describe_worst(actual: np.ndarray, expected: np.ndarray) -> str:
    wrong = differences(actual, expected)
    with np.errstate(invalid="ignore"):
        distances = np.abs(actual.astype(np.float64) - expected.astype(np.float64))
    index = np.unravel_index(np.argmax(np.where(wrong, distances, -1)), actual.shape)
    return (
        f"is {actual[index]} in the package and {expected[index]} in JAX, at index "
        f"{list(map(int, index))}"
    )
