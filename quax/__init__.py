"""Multiple dispatch over JAX primitives: run existing JAX code on your own array types."""

from importlib import metadata as _metadata

from quax import examples
from quax._quaxified import quaxify
from quax._registry import register
from quax._value import ArrayValue, Value

__all__ = ["ArrayValue", "Value", "examples", "quaxify", "register"]


def __getattr__(name: str) -> str:
    if name == "__version__":
        return _metadata.version("axnt")
    raise AttributeError(f"module 'quax' has no attribute {name!r}")
