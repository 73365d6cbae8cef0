"""Finds the name under which the user holds each weight."""

import functools
import inspect
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np

from axnt._names import path_parts
from axnt._python.wrappers import layers


def identity(x: Any) -> Any:
    """Equal for views of one buffer, which is how tracing hands an array back."""
    view = np.asarray(x)
    return view.ctypes.data, view.shape, view.strides, view.dtype


def _has_buffer(x: Any) -> bool:
    if isinstance(x, jax.Array):  # A variable may still hold a state that was donated.
        return isinstance(x.dtype, np.dtype) and not (
            isinstance(x, jax.core.Tracer) or x.is_deleted()
        )
    return isinstance(x, np.ndarray)


def _holders(fn: Any) -> Iterator[tuple[list[str], Any]]:
    for layer in layers(fn):
        yield [], getattr(layer, "__self__", layer)
        if isinstance(layer, functools.partial):
            yield [], (layer.args, layer.keywords)
            yield from _holders(layer.func)
        elif inspect.isfunction(layer):
            variables = inspect.getclosurevars(layer)
            yield from (
                ([name], x) for name, x in {**variables.globals, **variables.nonlocals}.items()
            )


def weight_paths(owners: Sequence[Any]) -> dict[Any, list[str]]:
    """The pytree path of each array in `self`, or in a variable that the step names."""
    paths: dict[Any, list[str]] = {}
    for prefix, tree in (holder for owner in owners for holder in _holders(owner)):
        for path, leaf in jax.tree.leaves_with_path(tree):
            if _has_buffer(leaf):
                paths.setdefault(identity(leaf), [*prefix, *path_parts(path)])
    return paths
