"""Looks through the decorators that users stack on a function."""

import inspect
import sys
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax

_TRANSFORM_PACKAGES = ("jax", "jaxlib", "equinox", "quax", "axnt")
_JITTED = type(jax.jit(lambda: None))


def signature_of(fn: Callable[..., Any]) -> inspect.Signature:
    if sys.version_info >= (3, 14):
        import annotationlib

        # A method's annotations may name its class, which does not exist yet.
        return inspect.signature(fn, annotation_format=annotationlib.Format.FORWARDREF)
    return inspect.signature(fn)


def _peel(fn: Any) -> tuple[Any, int]:
    """What `fn` calls, if that can be seen, and how many leading arguments it supplies."""
    # A bound method forwards `__wrapped__` from its function, which would skip that function.
    if inspect.ismethod(fn):
        return fn.__func__, 1
    if isinstance(fn, eqx.Partial) and not fn.keywords:
        return fn.func, len(fn.args)
    if hasattr(fn, "__wrapped__"):
        return fn.__wrapped__, 0
    call = inspect.getattr_static(type(fn), "__call__", None)
    return (call, 1) if hasattr(call, "__wrapped__") else (None, 0)


def layers(fn: Any) -> list[Any]:
    """`fn`, and each function that it wraps in turn."""
    inner, _ = _peel(fn)
    return [fn] if inner is None else [fn, *layers(inner)]


def bound_count(fn: Any, layer: Any) -> int:
    """How many leading arguments, such as `self`, a call to `fn` adds on its way to `layer`."""
    inner, count = _peel(fn)
    return 0 if fn is layer else count + bound_count(inner, layer)


def is_transform(layer: Any) -> bool:
    """Whether a wrapper is more than plain Python around a call: `jit`, `vmap`, `@implicit`..."""
    module = (
        layer.__globals__.get("__name__", "")
        if inspect.isfunction(layer)
        else type(layer).__module__
    )
    return (
        module not in ("axnt._restores", "axnt._in_order")
        and module.partition(".")[0] in _TRANSFORM_PACKAGES
    )


def supports_descriptors(decorate: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """Lets a decorator sit above `@staticmethod` or `@classmethod`."""

    def decorator(fn: Any) -> Any:
        if isinstance(fn, staticmethod | classmethod):
            return type(fn)(decorate(fn.__func__))
        if not callable(fn):
            raise TypeError(f"Expected a function to decorate, not {fn!r}.")
        return decorate(fn)

    return decorator


def is_jitted(fn: Any) -> bool:
    return type(fn) is _JITTED
