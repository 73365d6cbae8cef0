"""Multiple dispatch over JAX primitives: run existing JAX code on your own array types."""

from axnt.quax import _alias, examples
from axnt.quax._alias import Unpickler
from axnt.quax._quaxified import quaxify
from axnt.quax._registry import register
from axnt.quax._value import ArrayValue, Value

__all__ = ["ArrayValue", "Unpickler", "Value", "examples", "quaxify", "register"]

__version__ = "0.4.6"
"""The version of the quax on PyPI whose API this one has, for libraries that check it."""

_alias.install()
