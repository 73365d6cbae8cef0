"""What each MIL op computes, as of iOS 18.

An op is a function whose parameters have MIL's names. Keyword-only parameters arrive as Python
scalars or tuples, and the others as arrays. It never writes to an argument, returns a tuple if it
has several results, and leaves the conversion to the declared dtype to its caller.
"""

import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any

from numpy import ndarray

from axnt.coreml._simulator.ops import (
    compressed,
    control,
    elementwise,
    indexing,
    layers,
    layout,
    reductions,
    windows,
)

OPS: dict[str, Callable[..., Any]] = {
    **compressed.OPS,
    **control.OPS,
    **elementwise.OPS,
    **indexing.OPS,
    **layers.OPS,
    **layout.OPS,
    **reductions.OPS,
    **windows.OPS,
}

# These only move or pick elements, so float16 operands give float16 results without rounding.
EXACT = frozenset(
    {*control.OPS, *layout.OPS, *indexing.COPIES}
    | {"abs", "maximum", "minimum", "relu", "select", "reduce_max", "reduce_min", "max_pool"}
)


@functools.cache
def parameters(op_type: str) -> Mapping[str, inspect.Parameter]:
    return inspect.signature(OPS[op_type]).parameters


def is_plain(op_type: str, name: str) -> bool:
    """Whether the op's parameter `name` takes Python values, and not an array."""
    return parameters(op_type)[name].kind is inspect.Parameter.KEYWORD_ONLY


def as_argument(op_type: str, name: str, array: ndarray) -> Any:
    if not is_plain(op_type, name):
        return array
    value = array.tolist()
    return tuple(value) if isinstance(value, list) else value
