"""Ops that make, reshape, join and split tensors."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy import ndarray

Ints = tuple[int, ...]


def reshape(x: ndarray, *, shape: Ints) -> ndarray:
    if 0 in shape:
        # A 0 copies the input's size, with axes matched from the right.
        sizes = ((1,) * len(shape) + x.shape)[-len(shape) :]
        shape = tuple(size or copied for size, copied in zip(shape, sizes))
    return x.reshape(shape)


def squeeze(x: ndarray, *, axes: Ints | None = None) -> ndarray:
    return x.squeeze(None if axes is None else tuple(a for a in axes if x.shape[a] == 1))


def concat(values: Sequence[ndarray], *, axis: int, interleave: bool = False) -> ndarray:
    values = [value if value.ndim else value[None] for value in values]
    if not interleave:
        return np.concatenate(values, axis)
    shape = list(values[0].shape)
    shape[axis] *= len(values)
    return np.stack(values, axis % len(shape) + 1).reshape(shape)


def split(
    x: ndarray, *, axis: int, num_splits: int = 1, split_sizes: Ints | None = None
) -> tuple[ndarray, ...]:
    if split_sizes is None:
        return tuple(np.split(x, num_splits, axis))
    if sum(split_sizes) != x.shape[axis]:
        raise ValueError(f"the sizes {split_sizes} do not add up to {x.shape[axis]}")
    return tuple(np.split(x, np.cumsum(split_sizes[:-1]), axis))


def pad_with(x: ndarray, widths: Sequence[tuple[int, int]], value: float) -> ndarray:
    """Pads the last axes with a constant. On small arrays `np.pad` takes several times as long."""
    if not any(before or after for before, after in widths):
        return x
    lead = x.ndim - len(widths)
    axes = list(zip(x.shape[lead:], widths))
    padded = np.full((*x.shape[:lead], *(b + n + a for n, (b, a) in axes)), value, x.dtype)
    padded[(slice(None),) * lead + tuple(slice(b, b + n) for n, (b, _) in axes)] = x
    return padded


def pad(x: ndarray, *, pad: Ints, mode: str = "constant", constant_val: float = 0) -> ndarray:
    if min(pad, default=0) < 0:
        raise ValueError(f"the padding {pad} is negative")
    widths = [(0, 0)] * (x.ndim - len(pad) // 2) + list(zip(pad[::2], pad[1::2]))
    if mode == "constant":
        return pad_with(x, widths, constant_val)
    reflect = mode == "reflect"
    if any(max(width) > size - reflect for width, size in zip(widths, x.shape)):
        raise ValueError(f"the padding {pad} is too wide to {mode} shape {x.shape}")
    return np.pad(x, widths, "reflect" if reflect else "edge")


def sliding_windows(x: ndarray, *, axis: int, size: int, stride: int = 1) -> ndarray:
    axis %= x.ndim
    windows = np.lib.stride_tricks.sliding_window_view(x, size, axis)
    return np.moveaxis(windows[(slice(None),) * axis + (slice(None, None, stride),)], -1, axis + 1)


def depth_to_space(x: ndarray, *, block_size: int) -> ndarray:
    (n, _, h, w), b = x.shape, block_size
    return x.reshape(n, b, b, -1, h, w).transpose(0, 3, 4, 1, 5, 2).reshape(n, -1, h * b, w * b)


def space_to_depth(x: ndarray, *, block_size: int) -> ndarray:
    (n, c, h, w), b = x.shape, block_size
    blocks = x.reshape(n, c, h // b, b, w // b, b)
    return blocks.transpose(0, 3, 5, 1, 2, 4).reshape(n, -1, h // b, w // b)


def pixel_shuffle(x: ndarray, *, upscale_factor: int) -> ndarray:
    (n, _, h, w), f = x.shape, upscale_factor
    return x.reshape(n, -1, f, f, h, w).transpose(0, 1, 4, 2, 5, 3).reshape(n, -1, h * f, w * f)


def pixel_unshuffle(x: ndarray, *, downscale_factor: int) -> ndarray:
    (n, c, h, w), f = x.shape, downscale_factor
    blocks = x.reshape(n, c, h // f, f, w // f, f)
    return blocks.transpose(0, 1, 3, 5, 2, 4).reshape(n, -1, h // f, w // f)


OPS: dict[str, Callable[..., Any]] = {
    "concat": concat,
    "depth_to_space": depth_to_space,
    "expand_dims": lambda x, *, axes: np.expand_dims(x, axes),
    "fill": lambda value=0.0, *, shape: np.full(shape, value),
    "fill_like": lambda ref_tensor, value=0.0: np.full(ref_tensor.shape, value),
    "identity": lambda x: x,
    "pad": pad,
    "pixel_shuffle": pixel_shuffle,
    "pixel_unshuffle": pixel_unshuffle,
    "range_1d": lambda *, start, end, step: np.arange(start, end, step),
    "reshape": reshape,
    "reverse": lambda x, *, axes=None: np.flip(x, axes),
    "shape": lambda x: np.array(x.shape),
    "sliding_windows": sliding_windows,
    "space_to_depth": space_to_depth,
    "split": split,
    "squeeze": squeeze,
    "stack": lambda values, *, axis: np.stack(values, axis),
    "tile": lambda x, *, reps: np.tile(x, reps),
    "transpose": lambda x, *, perm: x.transpose(perm),
}
