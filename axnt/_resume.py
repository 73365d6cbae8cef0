"""`resume`: a checkpoint's values, matched by path to the state that a model has now."""

from typing import Any

import jax
import jax.numpy as jnp

from axnt._names import path_parts
from axnt._state.packing import unpack
from axnt._state.random_keys import is_key
from axnt._state.slots import Slot, placed_like, struct_of
from axnt._state.state import Path, State, describe, show_path
from axnt._tracing import jax_internals
from axnt.quax._value import is_value

jax_internals.hide_from_tracebacks(__file__)

_PATHS_SHOWN = 12


def _by_path(state: State, is_leaf: Any = None) -> dict[Path, Any]:
    # As strings, a path is the same through a dict, a State, a dataclass or a list.
    return {tuple(path_parts(path)): x for path, x in jax.tree.leaves_with_path(state, is_leaf)}


def _show(paths: list[Path]) -> str:
    more = f" and {len(paths) - _PATHS_SHOWN} more" if len(paths) > _PATHS_SHOWN else ""
    return ", ".join(map(show_path, paths[:_PATHS_SHOWN])) + more or "none"


def _check_values(saved: State, like: State) -> None:
    """The arrays of a quax Value mean something else in another kind, as with other units."""
    old = _by_path(saved, is_value)
    for path, new in _by_path(like, is_value).items():
        if is_value(old.get(path)) and jax.tree.structure(old[path]) != jax.tree.structure(new):
            raise TypeError(
                f"State {show_path(path)} was saved as {describe(old[path])}, but is now "
                f"{describe(new)}. Convert the saved Value first."
            )


def _fitted(path: Path, saved: Any, like: Any) -> Any:
    struct = struct_of(like)
    if is_key(struct.dtype) and getattr(saved, "dtype", None) == jnp.uint32:
        saved = jax.random.wrap_key_data(saved, dtype=struct.dtype)  # As most formats store keys.
    if jnp.shape(saved) != struct.shape:
        raise ValueError(
            f"State {show_path(path)} was saved with shape {jnp.shape(saved)}, but now has shape "
            f"{struct.shape}. Resume the model that saved it, or remove that entry and pass "
            "`partial=True`."
        )
    (value,) = Slot.declare(path, struct, list).flatten(saved)
    return placed_like(value, like)


def resume(saved: Any, like: Any, partial: bool = False) -> State:
    """A state with the structure of `like` and the values of `saved`.

    Args:
        saved: A `State`, packed or not, or nested mappings, as a checkpoint gives them.
        like: The state that the model needs now, usually from `init`.
        partial: Whether the two may have different paths. Those that only `like` has then keep
            their values, and the others are dropped.

    Raises:
        ValueError: If the paths differ and `partial` is false, or if a shape differs.

    Example:
        ```python
        state = resume(checkpoint["state"], init(step, x), partial=True)
        ```
    """
    saved, like = unpack(saved), unpack(like)
    _check_values(saved, like)
    old, new = _by_path(saved), _by_path(like)
    only_saved, only_like = [p for p in old if p not in new], [p for p in new if p not in old]
    if (only_saved or only_like) and not partial:
        raise ValueError(
            "The saved state and `like` have different paths.\n"
            f"  only saved: {_show(only_saved)}\n  only in `like`: {_show(only_like)}\n"
            "If the model has changed, pass `partial=True`. If the checkpoint holds more than the "
            "state, pass only that part."
        )
    leaves = [_fitted(path, old[path], x) if path in old else x for path, x in new.items()]
    return jax.tree.structure(like).unflatten(leaves)
