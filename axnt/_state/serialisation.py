"""Filters for Equinox's serialisation, which by itself knows neither PRNG keys nor leaf names."""

import functools
from collections.abc import Callable
from typing import Any, BinaryIO

import equinox as eqx
import jax
import numpy as np

from axnt._state.random_keys import is_key


def _is_key_array(leaf: Any) -> bool:
    return hasattr(leaf, "dtype") and is_key(leaf.dtype)


def _save(names: list[str] | None, file: BinaryIO, leaf: Any) -> None:
    if names:
        np.save(file, np.array(names))
    eqx.default_serialise_filter_spec(
        file, jax.random.key_data(leaf) if _is_key_array(leaf) else leaf
    )


def _load(names: list[str] | None, file: BinaryIO, like: Any) -> Any:
    if names:
        saved = np.load(file)
        if saved.dtype.kind != "U":
            raise ValueError("This file has no leaf names. Load it without `deserialise_filter`.")
        if saved.tolist() != names:
            unmatched = sorted({*saved.tolist()} ^ {*names})
            raise ValueError(
                f"The file and the state have different keys: {unmatched}. "
                "Load it against the state of the model that saved it."
            )
    if _is_key_array(like):
        return jax.random.wrap_key_data(np.load(file), impl=jax.random.key_impl(like))
    return eqx.default_deserialise_filter_spec(file, like)


def _filter(handle: Callable[..., Any], state: Any) -> Any:
    """A handler for each leaf. The first one also deals with the names of all."""
    leaves, structure = jax.tree.flatten_with_path(state)
    names = [jax.tree_util.keystr(path) for path, _ in leaves]
    return structure.unflatten(
        functools.partial(handle, None if i else names) for i in range(len(names))
    )


def serialise_filter(state: Any) -> Any:
    """The `filter_spec` with which `equinox.tree_serialise_leaves` saves PRNG keys and leaf names.

    Example:
        ```python
        eqx.tree_serialise_leaves("state.eqx", state, serialise_filter(state))
        ```
    """
    return _filter(_save, state)


def deserialise_filter(like: Any) -> Any:
    """The matching `filter_spec` for loading. A state with other keys is then an error.

    Example:
        ```python
        like = init(step, x)
        state = eqx.tree_deserialise_leaves("state.eqx", like, deserialise_filter(like))
        ```
    """
    return _filter(_load, like)
