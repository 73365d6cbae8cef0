"""Multiple dispatch over JAX primitives: run existing JAX code on your own array types."""

from importlib import metadata as _metadata

from axnt.quax import examples
from axnt.quax._quaxified import quaxify
from axnt.quax._registry import register
from axnt.quax._value import ArrayValue, Value

__all__ = ["ArrayValue", "Value", "examples", "quaxify", "register"]


def __getattr__(name: str) -> str:
    if name == "__version__":
        return _metadata.version("axnt")
    raise AttributeError(f"module 'quax' has no attribute {name!r}")
