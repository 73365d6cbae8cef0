"""Reductions, running sums and sorting."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy import ndarray


def _over_axes(reduce: Callable[..., ndarray]) -> Callable[..., ndarray]:
    return lambda x, *, axes=None, keep_dims=False: reduce(x, axis=axes, keepdims=keep_dims)


def _position(find: Callable[..., ndarray]) -> Callable[..., ndarray]:
    return lambda x, *, axis=-1, keep_dims=False, output_dtype=None: find(
        x, axis=axis, keepdims=keep_dims
    )


def _log_sum_exp(x: ndarray, axis: tuple[int, ...] | None, keepdims: bool) -> ndarray:
    peak = x.max(axis, keepdims=True)
    peak = np.where(np.isfinite(peak), peak, 0)
    total = np.log(np.exp(x - peak).sum(axis, keepdims=True)) + peak
    return total if keepdims else total.squeeze(axis)


def cumsum(x: ndarray, *, axis: int = 0, exclusive: bool = False, reverse: bool = False) -> ndarray:
    x = x.swapaxes(0, axis)
    order = slice(None, None, -1 if reverse else 1)
    sums = x[order].cumsum(0)
    if exclusive:
        sums = np.concatenate([np.zeros_like(sums[:1]), sums[:-1]])
    return sums[order].swapaxes(0, axis)


def argsort(x: ndarray, *, axis: int = -1, ascending: bool = False) -> ndarray:
    if ascending:
        return x.argsort(axis, kind="stable")
    # Ties keep their order, as in JAX. Sorting `-x` would misplace the lowest integer.
    return x.shape[axis] - 1 - np.flip(np.flip(x, axis).argsort(axis, kind="stable"), axis)


def topk(
    x: ndarray,
    *,
    k: int = 1,
    axis: int = -1,
    ascending: bool = False,
    sort: bool = True,
    return_indices: bool = True,
    output_indices_dtype: str = "int32",
) -> tuple[ndarray, ...]:
    order = argsort(x, axis=axis, ascending=ascending)
    indices = order if k == -1 else order.take(np.arange(k), axis)
    values = np.take_along_axis(x, indices, axis)
    return (values, indices) if return_indices else (values,)


OPS: dict[str, Callable[..., Any]] = {
    "argsort": argsort,
    "cumsum": cumsum,
    "reduce_argmax": _position(np.argmax),
    "reduce_argmin": _position(np.argmin),
    "reduce_l1_norm": _over_axes(lambda x, **over: np.abs(x).sum(**over)),
    "reduce_l2_norm": _over_axes(lambda x, **over: np.sqrt(np.square(x).sum(**over))),
    "reduce_log_sum_exp": _over_axes(_log_sum_exp),
    "reduce_max": _over_axes(np.maximum.reduce),
    "reduce_mean": _over_axes(np.mean),
    "reduce_min": _over_axes(np.minimum.reduce),
    "reduce_prod": _over_axes(np.multiply.reduce),
    "reduce_sum": _over_axes(np.add.reduce),
    "reduce_sum_square": _over_axes(lambda x, **over: np.square(x).sum(**over)),
    "topk": topk,
}
