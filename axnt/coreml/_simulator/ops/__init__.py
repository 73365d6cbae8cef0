"""What each MIL op computes, as of iOS 18.

An op is a function whose parameters have MIL's names. Keyword-only parameters arrive as Python
scalars or tuples, and the others as arrays. It never writes to an argument, returns a tuple if it
has several results, and leaves the conversion to the declared dtype to its caller.
"""

from collections.abc import Callable
from typing import Any

from axnt.coreml._simulator.ops import (
    control,
    elementwise,
    indexing,
    layers,
    layout,
    reductions,
    windows,
)

OPS: dict[str, Callable[..., Any]] = {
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
