"""Room on Python's stack for a trace.

CPython keeps frames in chunks of 16 KiB, and maps and unmaps one each time that calls cross into
it. A step that happens to sit at such an edge takes up to twice as long to trace, and a deeply
nested one always does somewhere.
"""

from collections.abc import Callable
from typing import Any

from axnt._tracing import jax_internals

jax_internals.hide_from_tracebacks(__file__)


def call_with_room(fn: Callable[..., Any], *args: Any) -> Any:
    return fn(*args)


# A frame of just over 256 KiB gets a chunk of 512. Only the pages that calls reach are touched.
call_with_room.__code__ = call_with_room.__code__.replace(co_stacksize=2**15)
