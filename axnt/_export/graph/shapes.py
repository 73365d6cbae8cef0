"""Builds the operations that move, pick and reduce elements."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from jax.core import max_dim

from axnt._export.graph.node import (
    FLOAT32,
    INT32,
    Node,
    Shape,
    broadcast,
    constant,
    full,
    is_symbolic,
    known,
    make,
    reshape,
    scalar,
)
from axnt._export.graph.numerics import is_float

Range = tuple[int, int, int]  # Start, stop and step.


def resized(shape: Sequence[int], axis: int, *sizes: int) -> Shape:
    """`shape`, with `sizes` in place of one axis."""
    return (*shape[:axis], *sizes, *shape[axis + 1 :])


def along(x: Node, axis: int, rank: int) -> Node:
    """A vector, laid along one axis of an array of that rank."""
    return reshape(x, resized((1,) * rank, axis, x.size))


def positions(size: int, axis: int = 0, rank: int = 1) -> Node:
    if is_symbolic([size]):
        return along(make("iota", (), [size], INT32), axis, rank)
    return along(constant(np.arange(size, dtype=INT32)), axis, rank)


def inverse(order: Sequence[int]) -> list[int]:
    return sorted(range(len(order)), key=order.__getitem__)


def transpose(x: Node, order: Sequence[int]) -> Node:
    shape = [x.shape[axis] for axis in order]
    if x.op == "transpose":
        x, order = x.inputs[0], [x.attrs["order"][axis] for axis in order]
    moved = [axis for axis in order if x.shape[axis] != 1]
    if moved == sorted(moved):
        return reshape(x, shape)
    if x.op == "broadcast":
        (inner,) = x.inputs
        return broadcast(transpose(inner, order) if inner.ndim else inner, shape)
    return make("transpose", [x], shape, x.dtype, order=tuple(order))


def move_axis(x: Node, axis: int, to: int) -> Node:
    order = [each for each in range(x.ndim) if each != axis]
    return transpose(x, [*order[:to], axis, *order[to:]])


def matrix_transpose(x: Node) -> Node:
    return move_axis(x, x.ndim - 1, x.ndim - 2)


def widened(x: Node) -> Node:
    """A cast to float32 that is never folded, so that a weight is stored as narrow as it is."""
    return make("widen", [x], x.shape, FLOAT32)


def sliced(x: Node, ranges: Sequence[Range]) -> Node:
    shape = tuple((stop - start + step - 1) // step for start, stop, step in ranges)
    if shape == x.shape:
        return x
    if 0 in shape:
        return full(shape, 0, x.dtype)
    if x.op == "slice":
        pairs = zip(x.attrs["ranges"], ranges, shape)
        starts = [(a + b * m, m * n, size) for (a, _, m), (b, _, n), size in pairs]
        return sliced(x.inputs[0], [(a, a + (size - 1) * n + 1, n) for a, n, size in starts])
    if x.op == "broadcast":
        (inner,) = x.inputs
        kept = [(0, 1, 1) if size == 1 else each for size, each in zip(inner.shape, ranges)]
        return broadcast(sliced(inner, kept), shape)
    axis = x.attrs["axis"] if x.op == "concat" else 0
    if (
        x.op == "concat"
        and ranges[axis][2] == 1
        and not is_symbolic([x.shape[axis], *ranges[axis]])
    ):
        (start, stop, _), parts, is_cut = ranges[axis], [], False
        for part in x.inputs:
            low, high = max(start, 0), min(stop, size := part.shape[axis])
            if low < high:
                parts.append(sliced(part, [*ranges[:axis], (low, high, 1), *ranges[axis + 1 :]]))
                is_cut = is_cut or not (parts[-1] is part or part.fixed)
            start, stop = start - size, stop - size
        if len(parts) == 1 or not is_cut:
            return concat(parts, axis)
    return make("slice", [x], shape, x.dtype, ranges=tuple(ranges))


def cut(x: Node, axis: int, start: int, stop: int, step: int = 1) -> Node:
    ranges = [(0, size, 1) for size in x.shape]
    ranges[axis] = start, stop, step
    return sliced(x, ranges)


def concat(parts: Sequence[Node], axis: int) -> Node:
    first = parts[0]
    shape = resized(first.shape, axis, sum(x.shape[axis] for x in parts))
    flat: list[Node] = []
    for x in parts:
        if x.shape[axis] != 0:
            flat += x.inputs if x.op == "concat" and x.attrs["axis"] == axis else [x]
    return flat[0] if len(flat) == 1 else make("concat", flat, shape, first.dtype, axis=axis)


def reverse(x: Node, axes: Sequence[int]) -> Node:
    axes = tuple(sorted(axis for axis in axes if x.shape[axis] != 1))
    if x.op == "reverse" and x.attrs["axes"] == axes:
        return x.inputs[0]
    return make("reverse", [x], x.shape, x.dtype, axes=axes) if axes else x


def spread(x: Node, value: Node, axis: int, gap: int) -> Node:
    """Puts `gap` copies of `value` between neighbours."""
    if not gap or (size := x.shape[axis]) in (0, 1):
        return x
    column = reshape(x, resized(x.shape, axis, size, 1))
    filler = broadcast(value, resized(x.shape, axis, size, gap))
    joined = reshape(concat([column, filler], axis + 1), resized(x.shape, axis, size * (gap + 1)))
    return cut(joined, axis, 0, size + (size - 1) * gap)


def pad(x: Node, value: Node, pads: Sequence[tuple[int, int]]) -> Node:
    """Adds `value` at the edges, or where a width is negative cuts them off."""
    added = tuple((max_dim(low, 0), max_dim(high, 0)) for low, high in pads)
    shape = [size + low + high for size, (low, high) in zip(x.shape, added)]
    if x.shape != tuple(shape) and x.size != 0 and is_float(x.dtype) and scalar(value) is not None:
        x = make("pad", [x, value], shape, x.dtype, pads=added)
    else:
        for axis, widths in enumerate(added):
            before, after = (broadcast(value, resized(x.shape, axis, n)) for n in widths)
            x = concat([before, x, after], axis) if widths != (0, 0) else x
    return sliced(x, [(max_dim(-a, 0), n - max_dim(-b, 0), 1) for n, (a, b) in zip(shape, pads)])


def _first_of_run(indices: Node) -> int | None:
    """The first index, if all are known and each is one more than the last."""
    values = known(indices)
    if values is None or not values.size or (np.diff(values.ravel()) != 1).any():
        return None
    return int(values.flat[0])


def take(x: Node, indices: Node, axis: int) -> Node:
    """Replaces one axis by those of `indices`, which must be in range."""
    shape = resized(x.shape, axis, *indices.shape)
    if (start := _first_of_run(indices)) is not None:
        return reshape(cut(x, axis, start, start + indices.size), shape)
    if scalar(x) is not None:
        return full(shape, scalar(x), x.dtype)
    indices = reshape(indices, indices.shape or (1,))
    taken = make("take", [x, indices], resized(x.shape, axis, *indices.shape), x.dtype, axis=axis)
    return reshape(taken, shape)


def take_along(x: Node, indices: Node, axis: int) -> Node:
    return make("take_along", [x, indices], indices.shape, x.dtype, axis=axis)


def put(x: Node, indices: Node, rows: Node, axis: int, mode: str) -> Node:
    """Sets, or combines with `mode`, the rows at a vector of indices, which must be in range."""
    rows = broadcast(rows, resized(x.shape, axis, indices.size))
    if mode == "set" and (start := _first_of_run(indices)) is not None:
        after = cut(x, axis, start + indices.size, x.shape[axis])
        return concat([cut(x, axis, 0, start), rows, after], axis)
    return make("put", [x, indices, rows], x.shape, x.dtype, axis=axis, mode=mode)


def neutral(kind: str, dtype: np.dtype) -> Any:
    """The value that a reduction of this kind starts from."""
    if kind in ("add", "or", "xor", "mul"):
        return int(kind == "mul")
    if kind == "and":
        return ~np.zeros((), dtype)
    if is_float(dtype):
        return -math.inf if kind == "max" else math.inf
    return np.iinfo(dtype).min if kind == "max" else np.iinfo(dtype).max


def reduce(x: Node, kind: str, axes: Sequence[int]) -> Node:
    """Reduces `axes` to size 1."""
    shape = [1 if axis in axes else size for axis, size in enumerate(x.shape)]
    axes = tuple(sorted(axis for axis in axes if x.shape[axis] != 1))
    if x.size == 0:
        return full(shape, neutral(kind, x.dtype), x.dtype)
    return make("reduce", [x], shape, x.dtype, kind=kind, axes=axes) if axes else x


def cumsum(x: Node, axis: int) -> Node:
    return make("cumsum", [x], x.shape, x.dtype, axis=axis)


def matmul(
    x: Node, y: Node, flip_x: bool = False, flip_y: bool = False, precise: bool = False
) -> Node:
    """Multiplies the last two axes. `y` has the leading axes of `x`, or none."""
    shape = (*x.shape[:-2], x.shape[-1 if flip_x else -2], y.shape[-2 if flip_y else -1])
    if x.size == 0:
        return full(shape, 0, x.dtype)
    return make("matmul", [x, y], shape, x.dtype, flip_x=flip_x, flip_y=flip_y, precise=precise)
