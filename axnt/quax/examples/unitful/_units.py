"""Dimensions, and the arithmetic of their powers."""

import uuid
import weakref
from collections.abc import Mapping
from fractions import Fraction
from typing import Any


class Dimension:
    """A base unit. It equals only itself, and its copies and pickles are itself."""

    def __init__(self, name: str, *, _identity: str | None = None) -> None:
        self.name = name
        self._identity = _identity or uuid.uuid4().hex
        _known[self._identity] = self

    def __repr__(self) -> str:
        return self.name

    def __lt__(self, other: "Dimension") -> bool:
        # JAX sorts the keys of any dict that it flattens.
        return (self.name, self._identity) < (other.name, other._identity)

    def __reduce__(self) -> tuple[Any, ...]:
        return _restore, (self.name, self._identity)


_known: weakref.WeakValueDictionary[str, Dimension] = weakref.WeakValueDictionary()


def _restore(name: str, identity: str) -> Dimension:
    return _known.get(identity) or Dimension(name, _identity=identity)


kilograms = Dimension("kg", _identity="kilograms")
meters = Dimension("m", _identity="meters")
seconds = Dimension("s", _identity="seconds")

Units = dict[Dimension, int]


def as_units(units: Dimension | Mapping[Dimension, int]) -> Units:
    """A fresh dict with no zero powers. A lone dimension has power 1."""
    if isinstance(units, Dimension):
        return {units: 1}
    if not isinstance(units, Mapping):
        raise TypeError(f"Units are a Dimension or a dict of their powers, not {units!r}.")
    return {dimension: power for dimension, power in units.items() if power}


def multiply(x: Units, y: Units) -> Units:
    return as_units({key: x.get(key, 0) + y.get(key, 0) for key in {**x, **y}})


def divide(x: Units, y: Units) -> Units:
    return multiply(x, power(y, -1))


def power(units: Units, exponent: int | Fraction) -> Units:
    scaled = {dimension: old * exponent for dimension, old in units.items()}
    if any(new != int(new) for new in scaled.values()):
        raise ValueError(f"Cannot raise units {units} to the power {exponent}: powers are whole.")
    return as_units({dimension: int(new) for dimension, new in scaled.items()})


def check_equal(operation: object, x: Units, y: Units) -> Units:
    if x != y:
        raise ValueError(f"Cannot apply `{operation}` to arrays with units {x} and {y}.")
    return x
