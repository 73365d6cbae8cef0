"""`init`: the state that a step starts from, found by tracing it without running it."""

from collections.abc import Callable, Sequence
from typing import Any

from axnt._implicit import state_parameter
from axnt._state.slots import Slot, default_state
from axnt._state.state import State
from axnt._tracing import jax_internals
from axnt._tracing.probing import ARRAYS, slots_for

__all__ = ["ARRAYS", "declared_slots", "init"]

jax_internals.hide_from_tracebacks(__file__)


def declared_slots(fn: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Slot]:
    """The keys that a step restores for these arguments, which leave the state out."""
    position, _ = state_parameter(fn) or (0, "")
    return slots_for(fn, position, args, kwargs)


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
