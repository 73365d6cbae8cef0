"""Gathers, scatters and dynamic slices, as `take`, `put` and `select` with indices in range."""

import functools
import math
import operator
from collections.abc import Sequence
from typing import Any

from axnt._export.graph.node import (
    INT32,
    UINT32,
    Node,
    apply,
    broadcast,
    cast,
    clamp,
    constant,
    equal,
    reshape,
    scalar,
    select,
)
from axnt._export.graph.shapes import (
    cut,
    inverse,
    neutral,
    positions,
    put,
    reduce,
    resized,
    take,
    transpose,
)


def _as_index(x: Node) -> Node:
    return cast(apply("min", x, 2**31 - 1) if x.dtype == UINT32 else x, INT32)


def _clamped(starts: Sequence[Node], shape: Sequence[int], sizes: Sequence[int]) -> list[Node]:
    return [clamp(_as_index(start), 0, n - size) for start, n, size in zip(starts, shape, sizes)]


def dynamic_slice(x: Node, starts: Sequence[Node], sizes: Sequence[int]) -> Node:
    starts = _clamped(starts, x.shape, sizes)
    for axis in sorted(range(x.ndim), key=lambda axis: not starts[axis].fixed):
        if sizes[axis] != x.shape[axis]:
            x = take(x, starts[axis] + positions(sizes[axis]), axis)
    return x


def _write_window(x: Node, window: Node, starts: Sequence[Node], mode: str, valid: Node) -> Node:
    """One pass over `x`. A start that is out of range matches no position."""
    for axis, (start, size) in enumerate(zip(starts, window.shape)):
        if size == x.shape[axis]:
            valid &= equal(start, 0)
        elif size == 1:
            valid &= equal(positions(x.shape[axis], axis, x.ndim), start)
        else:
            offsets = positions(x.shape[axis], axis, x.ndim) - start
            nearest = clamp(offsets, 0, size - 1)
            valid &= equal(offsets, nearest) & (start >= 0) & (start <= x.shape[axis] - size)
            window = take(window, reshape(nearest, [nearest.size]), axis)
    return broadcast(select(valid, window if mode == "set" else apply(mode, x, window), x), x.shape)


def dynamic_update_slice(x: Node, update: Node, starts: Sequence[Node]) -> Node:
    starts = _clamped(starts, x.shape, update.shape)
    partial = [axis for axis in range(x.ndim) if update.shape[axis] != x.shape[axis]]
    if not partial or update.size == 0:
        return x if partial else update
    if len(partial) > 1 and not all(scalar(starts[axis]) is not None for axis in partial):
        return _write_window(x, update, starts, "set", constant(True))
    axis, *others = partial
    indices = starts[axis] + positions(update.shape[axis])
    if others:
        rest = [*starts[:axis], constant(0, INT32), *starts[axis + 1 :]]
        update = dynamic_update_slice(take(x, indices, axis), update, rest)
    return put(x, indices, update, axis, "set")


def _starts(
    indices: Node, vector_axis: int, axes: Sequence[int], batching: Sequence[tuple[int, int]]
) -> tuple[dict[int, Node], tuple[int, ...]]:
    """For each indexed axis of the operand, where the windows start; and the grid of windows."""
    if vector_axis == indices.ndim:
        indices = reshape(indices, (*indices.shape, 1))
    grid = resized(indices.shape, vector_axis)
    starts = {
        axis: reshape(_as_index(cut(indices, vector_axis, i, i + 1)), grid)
        for i, axis in enumerate(axes)
    }
    for axis, partner in batching:
        partner -= partner > vector_axis
        starts[axis] = positions(grid[partner], partner, len(grid))
    return dict(sorted(starts.items())), grid


def _flat_indices(
    starts: dict[int, Node], grid: Sequence[int], shape: Sequence[int], sizes: Sequence[int]
) -> Node:
    """Positions along the indexed axes, merged into one: the grid, and then one window."""
    window = math.prod(sizes[axis] for axis in starts)
    first, offsets = constant(0, INT32), constant([0], INT32)
    for axis, start in starts.items():
        first = first * shape[axis] + start
        offsets = reshape(offsets, [offsets.size, 1]) * shape[axis] + positions(sizes[axis], 1, 2)
    flat = reshape(broadcast(first, grid), (*grid, 1)) + reshape(offsets, [window])
    return reshape(flat, [flat.size])


def _merged(x: Node, axes: Sequence[int]) -> tuple[Node, list[int]]:
    """`x` with `axes` merged into the first of them, and the order that its axes are then in."""
    others = [axis for axis in range(x.ndim) if axis not in axes]
    order = [*others[: axes[0]], *axes, *others[axes[0] :]]
    shape = [x.shape[axis] for axis in others]
    shape.insert(axes[0], math.prod(x.shape[axis] for axis in axes))
    return reshape(transpose(x, order), shape), order


def _window_labels(rank: int, window_dims: Sequence[int], dropped: Sequence[int]) -> list[Any]:
    """Names the axes of gathered windows: by the operand's axis, or as ("grid", i)."""
    kept = iter(axis for axis in range(len(window_dims) + len(dropped)) if axis not in dropped)
    grid = iter(range(rank))
    return [next(kept) if axis in window_dims else ("grid", next(grid)) for axis in range(rank)]


def _merged_labels(order: Sequence[int], first: int, grid_rank: int, dropped: Any) -> list[Any]:
    labels = [*order[:first], *(("grid", i) for i in range(grid_rank)), *order[first:]]
    return [label for label in labels if label not in dropped]


def gather(x: Node, indices: Node, dims: Any, sizes: Sequence[int]) -> Node:
    batching = list(zip(dims.operand_batching_dims, dims.start_indices_batching_dims))
    starts, grid = _starts(indices, dims.index_vector_dim, dims.start_index_map, batching)
    starts = {axis: clamp(s, 0, x.shape[axis] - sizes[axis]) for axis, s in starts.items()}
    for axis, size in enumerate(sizes):
        x = x if axis in starts else cut(x, axis, 0, size)
    dropped = [*dims.collapsed_slice_dims, *dims.operand_batching_dims]
    wanted = _window_labels(len(grid) + len(dims.offset_dims), dims.offset_dims, dropped)
    lengths: dict[Any, int] = dict(enumerate(sizes))
    lengths |= {("grid", i): n for i, n in enumerate(grid)}
    if not starts:
        x = reshape(x, [1 if type(label) is tuple else lengths[label] for label in wanted])
        return broadcast(x, [lengths[label] for label in wanted])
    merged, order = _merged(x, list(starts))
    taken = take(merged, _flat_indices(starts, grid, x.shape, sizes), min(starts))
    labels = _merged_labels(order, min(starts), len(grid), dropped)
    taken = reshape(taken, [lengths[label] for label in labels])
    return transpose(taken, [labels.index(label) for label in wanted])


def scatter(x: Node, indices: Node, updates: Node, dims: Any, mode: str) -> Node:
    """A window that is not wholly inside `x` is dropped."""
    batching = list(zip(dims.input_batching_dims, dims.scatter_indices_batching_dims))
    axes = dims.scattered_dims_to_operand_dims
    starts, grid = _starts(indices, dims.index_vector_dim, axes, batching)
    dropped = [*dims.inserted_window_dims, *dims.input_batching_dims]
    given = _window_labels(updates.ndim, dims.update_window_dims, dropped)
    sizes = [updates.shape[given.index(a)] if a in given else 1 for a in range(x.ndim)]
    if updates.size == 0 or x.size == 0:
        return x
    zero = constant(0, INT32)
    if math.prod(grid) == 1:
        corner = [reshape(starts.get(axis, zero), ()) for axis in range(x.ndim)]
        return _write_window(x, reshape(updates, sizes), corner, mode, constant(True))
    partial = [axis for axis in range(x.ndim) if sizes[axis] != x.shape[axis]]
    starts = {axis: starts.get(axis, zero) for axis in sorted({*starts, *partial} or {0})}
    inside = {axis: clamp(s, 0, x.shape[axis] - sizes[axis]) for axis, s in starts.items()}
    valid = functools.reduce(operator.and_, map(equal, starts.values(), inside.values()))
    flat, axis = _flat_indices(inside, grid, x.shape, sizes), min(starts)
    valid = broadcast(
        reshape(broadcast(valid, grid), (*grid, 1)), (*grid, flat.size // math.prod(grid))
    )
    merged, order = _merged(x, list(starts))
    labels = _merged_labels(order, axis, len(grid), dropped)
    rows = transpose(updates, [given.index(label) for label in labels])
    rows = reshape(rows, resized(merged.shape, axis, flat.size))
    merged = _put_where(merged, flat, rows, axis, mode, reshape(valid, [flat.size]))
    return transpose(reshape(merged, [x.shape[each] for each in order]), inverse(order))


def _put_where(x: Node, indices: Node, rows: Node, axis: int, mode: str, valid: Node) -> Node:
    """Makes the rows that are not `valid` harmless, so that `x` is still passed over once."""
    shape = resized((1,) * x.ndim, axis, indices.size)
    if scalar(valid) is True:
        return put(x, indices, rows, axis, mode)
    if mode != "set":
        rows = select(reshape(valid, shape), rows, neutral(mode, x.dtype))
        return put(x, indices, rows, axis, mode)
    # They repeat the last valid row. If there is none, they write back what is there.
    last = reduce(select(valid, positions(indices.size), 0), "max", [0])
    chosen = select(valid, positions(indices.size), last)
    indices = take(indices, chosen, 0)
    is_any = reshape(take(valid, last, 0), ())
    rows = select(is_any, take(rows, chosen, axis), take(x, cut(indices, 0, 0, 1), axis))
    return put(x, indices, rows, axis, mode)
