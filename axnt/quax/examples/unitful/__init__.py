"""Arrays with physical units, which are checked while tracing and cost nothing at run time."""

from axnt.quax.examples.unitful import _rules  # noqa: F401
from axnt.quax.examples.unitful._array import Unitful
from axnt.quax.examples.unitful._units import Dimension, kilograms, meters, seconds

__all__ = ["Dimension", "Unitful", "kilograms", "meters", "seconds"]
