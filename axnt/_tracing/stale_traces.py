"""Keeps JAX from replaying a trace that closed over state, and so froze its value."""

import contextlib
import inspect
import sys
import threading
import weakref
from collections.abc import Iterable
from types import FrameType
from typing import Any

from axnt._python.sites import frames_from
from axnt._tracing import jax_internals


class _Pending(threading.local):
    def __init__(self) -> None:
        # Each function whose trace read state, with the id of the frame of JAX's that held it.
        self.functions: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()
        self.any = False


pending = _Pending()


def _locals_of(frame: FrameType) -> list[Any]:
    variables = frame.f_locals
    values = list(variables.values())
    # Before Python 3.13 this is a copy that the frame keeps, whose tracers would count as leaked.
    if isinstance(variables, dict) and frame.f_code.co_flags & inspect.CO_OPTIMIZED:
        variables.clear()
    return values


def note_read(frames: Iterable[FrameType]) -> None:
    """Notes what JAX is tracing in the frames between a read of state and that state's owner."""
    for frame in frames:
        if jax_internals.is_jax(frame.f_code):
            # Which local is a cache's key differs from transform to transform, so take them all.
            for function in filter(callable, _locals_of(frame)):
                with contextlib.suppress(TypeError):  # What cannot be a key is in no cache.
                    pending.functions[function] = id(frame)
                    pending.any = True


def is_pending(function: Any) -> bool:
    return pending.any and any(function is each for each in pending.functions)


def evict() -> None:
    """Call once JAX may have cached such a trace. One that is still running stays pending."""
    running = set(map(id, frames_from(sys._getframe())))
    entries = list(pending.functions.items())
    jax_internals.evict([function for function, _ in entries])
    pending.functions = weakref.WeakKeyDictionary(
        {function: frame for function, frame in entries if frame in running}
    )
    pending.any = bool(pending.functions)
