"""Convolution and pooling, over inputs of shape `(batch, channels, *space)`."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy import ndarray

from axnt.coreml._simulator.ops.layout import pad_with

Ints = tuple[int, ...]
Widths = list[tuple[int, int]]


def _spans(kernel: Ints, dilations: Ints) -> list[int]:
    return [(size - 1) * dilation + 1 for size, dilation in zip(kernel, dilations)]


def _widths(space: Ints, spans: Sequence[int], strides: Ints, pad_type: str, pad: Ints) -> Widths:
    """The padding before and after each spatial axis."""
    if pad_type == "custom" and pad:
        if min(pad) < 0:
            raise ValueError(f"the padding {pad} is negative")
        return list(zip(pad[::2], pad[1::2]))
    if pad_type in ("valid", "custom"):
        return [(0, 0)] * len(space)
    widths = []
    for size, span, stride in zip(space, spans, strides):
        total = max((size - 1) // stride * stride + span - size, 0)
        before = (total + (pad_type == "same_lower")) // 2
        widths.append((before, total - before))
    return widths


def _windows(x: ndarray, kernel: Ints, strides: Ints, dilations: Ints) -> ndarray:
    """A view of shape `(batch, channels, *kernel, *positions)`."""
    spans, steps = _spans(kernel, dilations), x.strides[2:]
    positions = [(n - span) // s + 1 for n, span, s in zip(x.shape[2:], spans, strides)]
    if min(positions) < 1:
        raise ValueError(f"a window of size {spans} does not fit in {x.shape[2:]}")
    return np.lib.stride_tricks.as_strided(
        x,
        (*x.shape[:2], *kernel, *positions),
        (*x.strides[:2], *(a * b for a, b in zip(steps * 2, dilations + strides, strict=True))),
        writeable=False,
    )


def _add_bias(x: ndarray, bias: ndarray | None) -> ndarray:
    return x if bias is None else x + bias.reshape(-1, *[1] * (x.ndim - 2))


def conv(
    x: ndarray,
    weight: ndarray,
    bias: ndarray | None = None,
    *,
    strides: Ints = (),
    pad_type: str = "valid",
    pad: Ints = (),
    dilations: Ints = (),
    groups: int = 1,
) -> ndarray:
    kernel = weight.shape[2:]
    ones = (1,) * len(kernel)
    strides, dilations = strides or ones, dilations or ones
    x = pad_with(x, _widths(x.shape[2:], _spans(kernel, dilations), strides, pad_type, pad), 0)
    windows = _windows(x, kernel, strides, dilations)
    positions = windows.shape[x.ndim :]
    columns = windows.reshape(len(x), groups, -1, math.prod(positions))
    result = weight.reshape(groups, len(weight) // groups, -1) @ columns
    return _add_bias(result.reshape(len(x), len(weight), *positions), bias)


def conv_transpose(
    x: ndarray,
    weight: ndarray,
    bias: ndarray | None = None,
    *,
    pad: Ints = (),
    output_shape: Ints = (),
    pad_type: str = "valid",
    strides: Ints = (),
    dilations: Ints = (),
    groups: int = 1,
) -> ndarray:
    space, kernel = x.shape[2:], weight.shape[2:]
    ones = (1,) * len(kernel)
    strides, dilations = strides or ones, dilations or ones
    spans = _spans(kernel, dilations)
    full = [(n - 1) * stride + span for n, stride, span in zip(space, strides, spans)]

    # This is the gradient of a convolution, so what that would pad is cropped here.
    sizes = output_shape[2:]
    if pad_type == "same":
        sizes = sizes or tuple(n * stride for n, stride in zip(space, strides))
    widths = _widths(sizes or space, spans, strides, pad_type, pad)
    sizes = sizes or tuple(n - before - after for n, (before, after) in zip(full, widths))
    crop = [slice(before, before + size) for (before, _), size in zip(widths, sizes)]

    batch, depth = len(x), x.shape[1] // groups
    taps = weight.reshape(groups, depth, -1).mT @ x.reshape(batch, groups, depth, -1)
    taps = taps.reshape(batch, -1, *kernel, *space)
    result = np.zeros((*taps.shape[:2], *(max(n, c.stop) for n, c in zip(full, crop))), x.dtype)
    for tap in np.ndindex(kernel):
        reach = [
            slice(k * d, k * d + (n - 1) * s + 1, s)
            for k, d, n, s in zip(tap, dilations, space, strides)
        ]
        result[:, :, *reach] += taps[:, :, *tap]
    return _add_bias(result[:, :, *crop], bias)


def _overhang(size: int, kernel: int, stride: int, before: int, after: int) -> int:
    """How far the last window reaches past the padding, when the number of windows rounds up."""
    last = math.ceil((size + before + after - kernel) / stride) * stride
    if last >= size + before and before + after:
        last -= stride
    return max(last + kernel - (size + before + after), 0)


def _pool(
    kind: str,
    x: ndarray,
    *,
    kernel_sizes: Ints,
    pad_type: str,
    strides: Ints = (),
    pad: Ints = (),
    ceil_mode: bool = False,
    exclude_padding_from_average: bool = False,
) -> ndarray:
    space, ones = x.shape[2:], (1,) * len(kernel_sizes)
    strides = strides or ones
    widths = _widths(space, kernel_sizes, strides, pad_type, pad)
    overhangs = [
        (0, _overhang(size, kernel, stride, *width) if ceil_mode else 0)
        for size, kernel, stride, width in zip(space, kernel_sizes, strides, widths)
    ]

    def reduce(ufunc: np.ufunc, array: ndarray, padding: float, neutral: float) -> ndarray:
        padded = pad_with(pad_with(array, widths, padding), overhangs, neutral)
        windows = _windows(padded, kernel_sizes, strides, ones)
        return ufunc.reduce(windows, axis=tuple(range(2, x.ndim)))

    if kind == "max":
        return reduce(np.maximum, x, -np.inf, -np.inf)
    if kind == "l2":
        return np.sqrt(reduce(np.add, np.square(x), 0, 0))
    counts = reduce(np.add, np.ones_like(x[:1, :1]), not exclude_padding_from_average, 0)
    return reduce(np.add, x, 0, 0) / counts


OPS: dict[str, Callable[..., Any]] = {
    "avg_pool": functools.partial(_pool, "average"),
    "conv": conv,
    "conv_transpose": conv_transpose,
    "l2_pool": functools.partial(_pool, "l2"),
    "max_pool": functools.partial(_pool, "max"),
}
