"""`init`: the state that a step starts from, found by tracing it without running it."""

import weakref
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from axnt._implicit import state_parameter
from axnt._python.wrappers import is_jitted
from axnt._state.slots import Slot, default_state, struct_of
from axnt._state.state import EMPTY, State, describe, entries_of, with_entries
from axnt._tracing import jax_internals
from axnt._tracing.store import PROBE, PROBE_KEY
from axnt.quax._staging import trace_flat

jax_internals.hide_from_tracebacks(__file__)

ARRAYS = (jax.Array, np.ndarray, jax.ShapeDtypeStruct)

# A function's keys, and the structure of a state that has one leaf for each.
Keys = tuple[list[Slot], Any]

_keys_of_jaxpr: weakref.WeakKeyDictionary[Any, Keys] = weakref.WeakKeyDictionary()


def _keys_from(jaxpr: jax_internals.Jaxpr, structure: Any, fn: Any) -> Keys:
    """Turns the state that a probed function returned into one slot for each key."""
    name = getattr(fn, "__name__", fn)
    result = structure.unflatten(jaxpr.out_avals)
    state = result[0] if type(result) in (tuple, list) and len(result) == 2 else None
    if not isinstance(state, State) or PROBE_KEY not in state:
        raise TypeError(
            f"`{name}` must hand its state to an `@implicit` function and return that function's "
            f"`(state, result)`, but it returned {describe(result)}."
        )
    count = len(jax.tree.leaves(state))
    defaults, needed = jax_internals.keep_outputs(
        jaxpr, [i < count for i in range(len(jaxpr.out_avals))]
    )
    if any(needed):
        raise TypeError(
            f"`{name}` changes the state outside its `@implicit` boundary, so the initial state "
            "depends on its arguments. Make that change in a `@restores` block."
        )

    def source() -> Sequence[Any]:
        return jax_internals.evaluate(defaults, ())

    slots, start = [], 0
    for path, value in entries_of(state):
        if path != (PROBE_KEY,):
            slots.append(Slot.declare(path, jax.tree.map(struct_of, value), source, start))
            start += len(jax.tree.leaves(value))
    return slots, jax.tree.structure(with_entries(EMPTY, [(slot.path, 0) for slot in slots]))


def probe(fn: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Keys:
    """The keys that `fn` restores for these arguments, one of which is `PROBE`."""
    try:
        return _probe(fn, args, kwargs)
    except (TypeError, ValueError) as error:
        if PROBE_KEY in str(error):
            error.add_note(
                f"axnt passed a state with only the key {PROBE_KEY}, to find the real keys. Hand "
                "it straight to the boundary: loop inside `@implicit`, and give one axis or "
                "sharding for the whole state."
            )
        raise


def _probe(fn: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Keys:
    if is_jitted(fn):
        traced = fn.trace(*args, **kwargs)  # JAX caches this, and so decides what is static.
        if (keys := _keys_of_jaxpr.get(jaxpr := traced.jaxpr)) is None:
            keys = _keys_of_jaxpr[jaxpr] = _keys_from(jaxpr, traced.out_tree, fn)
        return keys
    leaves, structure = jax.tree.flatten((args, kwargs))

    def call(*arrays: Any) -> Any:
        traced = iter(arrays)
        args, kwargs = structure.unflatten(
            next(traced) if isinstance(x, ARRAYS) else x for x in leaves
        )
        return fn(*args, **kwargs)

    arrays = tuple(x for x in leaves if isinstance(x, ARRAYS))
    return _keys_from(*trace_flat(call, jax.tree.structure(arrays), arrays), fn)


def declared_slots(fn: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Slot]:
    """As `probe`, for arguments that leave the state out."""
    position, _ = state_parameter(fn) or (0, "")
    return probe(fn, (*args[:position], PROBE, *args[position:]), kwargs)[0]


def init(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> State:
    """The default state of a step for these arguments, without running the model.

    Args:
        fn: An `@implicit` function, which may be under `jit` or `vmap`, or be a bound method.
        *args: Its arguments, without the state. A `ShapeDtypeStruct` can stand for an array.
        **kwargs: Its keyword arguments.

    Returns:
        A `State` in new buffers. Starting from it, a jitted step compiles once.

    Example:
        ```python
        state = init(step, jax.ShapeDtypeStruct((8, 128), jnp.float32))
        ```
    """
    return default_state(declared_slots(fn, args, kwargs))
