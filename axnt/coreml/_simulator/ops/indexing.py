"""Slices, gathers and scatters.

MIL leaves an index outside `0 <= i < size` undefined, a negative one too, so here it is an error.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy import ndarray

Ints = tuple[int, ...]
Mask = tuple[bool, ...] | None

_COMBINE: dict[str, np.ufunc] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.true_divide,
    "max": np.maximum,
    "min": np.minimum,
}


def _checked(indices: ndarray, size: int) -> ndarray:
    outside = (indices < 0) | (indices >= size)
    if outside.any():
        raise IndexError(f"index {indices[outside][0]} is out of range for an axis of size {size}")
    return indices


def _slices(
    begin: Ints, end: Ints, stride: Ints | None, no_begin: Mask, no_end: Mask, squeeze: Mask
) -> tuple[int | slice, ...]:
    index: list[int | slice] = []
    for axis in range(len(begin)):
        start = None if no_begin and no_begin[axis] else begin[axis]
        stop = None if no_end and no_end[axis] else end[axis]
        if squeeze and squeeze[axis]:
            index.append(start or 0)
        else:
            index.append(slice(start, stop, stride[axis] if stride else None))
    return tuple(index)


def slice_by_index(
    x: ndarray,
    *,
    begin: Ints,
    end: Ints,
    stride: Ints | None = None,
    begin_mask: Mask = None,
    end_mask: Mask = None,
    squeeze_mask: Mask = None,
) -> ndarray:
    return x[_slices(begin, end, stride, begin_mask, end_mask, squeeze_mask)]


def slice_update(
    x: ndarray,
    update: ndarray,
    *,
    begin: Ints,
    end: Ints,
    stride: Ints | None = None,
    begin_mask: Mask = None,
    end_mask: Mask = None,
    squeeze_mask: Mask = None,
) -> ndarray:
    index = _slices(begin, end, stride, begin_mask, end_mask, squeeze_mask)
    if x[index].shape != update.shape:
        raise ValueError(
            f"an update of shape {update.shape} does not fit the slice from {begin} to {end} "
            f"of shape {x.shape}"
        )
    result = x.copy()
    result[index] = update
    return result


def slice_by_size(x: ndarray, *, begin: Ints, size: Ints) -> ndarray:
    index = []
    for start, length, limit in zip(begin, size, x.shape, strict=True):
        start += limit if start < 0 else 0
        stop = limit if length == -1 else start + length
        if not 0 <= start <= stop <= limit:
            raise IndexError(f"a slice of size {size} at {begin} is out of range for {x.shape}")
        index.append(slice(start, stop))
    return x[tuple(index)]


def gather(
    x: ndarray,
    indices: ndarray,
    *,
    axis: int = 0,
    batch_dims: int = 0,
    validate_indices: bool = False,
) -> ndarray:
    axis %= x.ndim
    _checked(indices, x.shape[axis])
    if not batch_dims:
        return x[(slice(None),) * axis + (indices,)]
    batch = x.shape[:batch_dims]
    result = np.empty(x.shape[:axis] + indices.shape[batch_dims:] + x.shape[axis + 1 :], x.dtype)
    for at in np.ndindex(batch):
        result[at] = x[at].take(indices[at], axis - batch_dims)
    return result


def _along_axis(x: ndarray, indices: ndarray, axis: int) -> tuple[ndarray, ...]:
    index: list[ndarray] = list(np.indices(indices.shape, sparse=True))
    index[axis] = _checked(indices, x.shape[axis])
    return tuple(index)


def _coordinates(x: ndarray, indices: ndarray, batch_dims: int = 0) -> tuple[ndarray, ...]:
    batch = np.indices(indices.shape[:-1], sparse=True)[:batch_dims]
    axes = range(indices.shape[-1])
    return (*batch, *(_checked(indices[..., k], x.shape[batch_dims + k]) for k in axes))


def gather_along_axis(
    x: ndarray, indices: ndarray, *, axis: int = 0, validate_indices: bool = False
) -> ndarray:
    return x[_along_axis(x, indices, axis)]


def gather_nd(
    x: ndarray, indices: ndarray, *, batch_dims: int = 0, validate_indices: bool = False
) -> ndarray:
    return x[_coordinates(x, indices, batch_dims)]


def _scatter(data: ndarray, index: tuple[Any, ...], updates: ndarray, mode: str) -> ndarray:
    if (shape := data[index].shape) != updates.shape:
        raise ValueError(f"the updates need shape {shape}, not {updates.shape}")
    result = data.copy()
    if mode == "update":
        result[index] = updates
    else:
        _COMBINE[mode].at(result, index, updates)
    return result


def scatter(
    data: ndarray,
    indices: ndarray,
    updates: ndarray,
    *,
    axis: int = 0,
    mode: str = "add",
    validate_indices: bool = False,
) -> ndarray:
    index = (slice(None),) * (axis % data.ndim) + (_checked(indices, data.shape[axis]),)
    return _scatter(data, index, updates, mode)


def scatter_along_axis(
    data: ndarray,
    indices: ndarray,
    updates: ndarray,
    *,
    axis: int = 0,
    mode: str = "add",
    validate_indices: bool = False,
) -> ndarray:
    return _scatter(data, _along_axis(data, indices, axis), updates, mode)


def scatter_nd(
    data: ndarray,
    indices: ndarray,
    updates: ndarray,
    *,
    mode: str = "add",
    validate_indices: bool = False,
) -> ndarray:
    return _scatter(data, _coordinates(data, indices), updates, mode)


COPIES: dict[str, Callable[..., Any]] = {
    "gather": gather,
    "gather_along_axis": gather_along_axis,
    "gather_nd": gather_nd,
    "slice_by_index": slice_by_index,
    "slice_by_size": slice_by_size,
    "slice_update": slice_update,
}

OPS: dict[str, Callable[..., Any]] = {
    **COPIES,
    "non_zero": lambda x: np.argwhere(x),
    "scatter": scatter,
    "scatter_along_axis": scatter_along_axis,
    "scatter_nd": scatter_nd,
}
