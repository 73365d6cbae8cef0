"""Pooling and sorting."""

import math
from collections.abc import Sequence

import numpy as np

from axnt._export.graph.node import (
    BOOL,
    INT32,
    UINT32,
    Node,
    apply,
    cast,
    constant,
    is_nan,
    is_symbolic,
    make,
    reshape,
    select,
)
from axnt._export.graph.numerics import is_float
from axnt._export.graph.shapes import (
    concat,
    cumsum,
    cut,
    inverse,
    reduce,
    resized,
    take,
    take_along,
    transpose,
)


def windows(x: Node, axis: int, size: int, stride: int, gap: int) -> Node:
    """Splits one axis in two: which window, and the position in it."""
    starts = np.arange(0, x.shape[axis] - (size - 1) * gap, stride)
    return take(x, constant(starts[:, None] + gap * np.arange(size), INT32), axis)


def pool(
    x: Node, kind: str, window: Sequence[int], strides: Sequence[int], gaps: Sequence[int]
) -> Node:
    axes = [axis for axis in range(x.ndim) if (window[axis], strides[axis]) != (1, 1)]
    fits = all(is_symbolic([n]) or size <= n for size, n in zip(window, x.shape))
    is_native = is_float(x.dtype) and kind in ("max", "min", "add") and set(gaps) == {1}
    if not (is_native and fits and 0 < len(axes) <= 3):
        for axis in axes:
            x = reduce(windows(x, axis, window[axis], strides[axis], gaps[axis]), kind, [axis + 1])
            x = reshape(x, resized(x.shape, axis + 1))
        return x
    if kind == "min":
        return -pool(-x, "max", window, strides, gaps)
    order = [*(axis for axis in range(x.ndim) if axis not in axes), *axes]
    x = transpose(x, order)
    others, space = x.shape[: -len(axes)], x.shape[-len(axes) :]
    leading = others if len(others) == 2 else (1, math.prod(others))
    window, strides = (tuple(each[axis] for axis in axes) for each in (window, strides))
    pooled = [(n - size) // stride + 1 for n, size, stride in zip(space, window, strides)]
    options = {"kind": "max" if kind == "max" else "mean", "window": window, "strides": strides}
    x = make("pool", [reshape(x, (*leading, *space))], (*leading, *pooled), x.dtype, **options)
    x = x if kind == "max" else x * math.prod(window)
    return transpose(reshape(x, (*others, *pooled)), inverse(order))


def _comparable(x: Node) -> Node:
    """Values in the same order, as floats without NaN or as int32."""
    if x.dtype == UINT32:
        return cast(x + 2**31, INT32)
    return select(is_nan(x), math.inf, x) if is_float(x.dtype) else cast(x, INT32)


def sort_order(x: Node, *, axis: int, keeps_ties: bool) -> Node:
    def argsort(keys: Node) -> Node:
        return make("argsort", [keys], x.shape, INT32, axis=axis)

    size, keys = x.shape[axis], _comparable(x)
    order = argsort(keys)
    if not keeps_ties or not (is_symbolic([size]) or 1 < size <= math.isqrt(2**31 - 1)):
        return order
    # No target promises a stable sort. So number the runs of equal values, and sort within each.
    ordered = take_along(keys, order, axis)
    previous = concat([cut(ordered, axis, 0, 1), cut(ordered, axis, 0, size - 1)], axis)
    runs = cumsum(cast(apply("ne", ordered, previous), INT32), axis)
    return take_along(order, argsort(runs * size + order), axis)


def top_k(x: Node, *, k: int) -> list[Node]:
    shape = (*x.shape[:-1], k)
    if x.dtype in (BOOL, UINT32):
        indices = top_k(_comparable(x), k=k)[1]
        return [take_along(x, indices, x.ndim - 1), indices]
    return [
        make("top_k", [x], shape, x.dtype, k=k, indices=False),
        make("top_k", [x], shape, INT32, k=k, indices=True),
    ]
