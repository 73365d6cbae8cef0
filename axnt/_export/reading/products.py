"""General products and convolutions, as `matmul` and `conv` in the layouts that targets have."""

import functools
import itertools
import math
import operator
from collections.abc import Sequence
from typing import Any

from jax.core import max_dim

from axnt._export.graph.node import (
    BOOL,
    INT32,
    Node,
    cast,
    constant,
    full,
    is_symbolic,
    make,
    reshape,
)
from axnt._export.graph.numerics import is_float
from axnt._export.graph.shapes import (
    inverse,
    matmul,
    move_axis,
    pad,
    resized,
    reverse,
    sliced,
    spread,
    transpose,
)


def _as_matrices(
    x: Node, batch: Sequence[int], rows: Sequence[int], columns: Sequence[int]
) -> tuple[Node, bool]:
    """`x` as a batch of matrices, and whether they are flipped to spare a transposition."""
    straight, flipped = (
        transpose(x, [*batch, *a, *b]) for a, b in ((rows, columns), (columns, rows))
    )
    is_flipped = straight.op == "transpose" and flipped.op != "transpose"
    sizes = [math.prod(x.shape[axis] for axis in axes) for axes in (rows, columns)]
    shape = [*(x.shape[axis] for axis in batch), *(reversed(sizes) if is_flipped else sizes)]
    return reshape(flipped if is_flipped else straight, shape), is_flipped


def dot(x: Node, y: Node, dims: Any, precise: bool) -> Node:
    if x.dtype == BOOL:
        return dot(cast(x, INT32), cast(y, INT32), dims, precise) > 0
    batch_x, batch_y = dims.lhs_batching_dimensions, dims.rhs_batching_dimensions
    inner_x, inner_y = dims.lhs_contracting_dimensions, dims.rhs_contracting_dimensions
    free_x = [axis for axis in range(x.ndim) if axis not in (*batch_x, *inner_x)]
    free_y = [axis for axis in range(y.ndim) if axis not in (*batch_y, *inner_y)]
    shape = [*(x.shape[axis] for axis in (*batch_x, *free_x)), *(y.shape[axis] for axis in free_y)]
    left, flip_x = _as_matrices(x, batch_x, free_x, inner_x)
    right, flip_y = _as_matrices(y, batch_y, inner_y, free_y)
    if not inner_x:
        return reshape(left * right, shape)
    return reshape(matmul(left, right, flip_x, flip_y, precise), shape)


def _by_taps(
    x: Node, kernel: Node, shape: Sequence[int], strides: Any, dilations: Any, groups: int
) -> Node:
    """One product for each position in the kernel: for integers, and for more than three axes."""
    outputs, inputs, *window = kernel.shape
    products = []
    for tap in itertools.product(*map(range, window)):
        places = zip(tap, dilations, shape[2:], strides)
        ranges = [(i * gap, i * gap + (n - 1) * stride + 1, stride) for i, gap, n, stride in places]
        part = move_axis(sliced(x, [(0, n, 1) for n in x.shape[:2]] + ranges), 1, 0)
        weights = sliced(kernel, [(0, outputs, 1), (0, inputs, 1), *((i, i + 1, 1) for i in tap)])
        weights = reshape(weights, (groups, outputs // groups, inputs))
        products.append(matmul(weights, reshape(part, (groups, inputs, part.size // x.shape[1]))))
    total = functools.reduce(operator.add, products)
    return move_axis(reshape(total, (outputs, shape[0], *shape[2:])), 0, 1)


def _transposed(x: Node, kernel: Node, pads: Any, strides: Sequence[int]) -> Node:
    """The convolution of an `x` with zeros between its elements, without making those."""
    window = kernel.shape[2:]
    kernel = move_axis(reverse(kernel, range(2, x.ndim)), 0, 1)
    space = [(n - 1) * stride + size for n, stride, size in zip(x.shape[2:], strides, window)]
    shape = (x.shape[0], kernel.shape[1], *space)
    y = make("conv_transpose", [x, kernel], shape, x.dtype, strides=tuple(strides))
    edges = [(low - size + 1, high - size + 1) for (low, high), size in zip(pads, window)]
    return pad(y, constant(0, x.dtype), [(0, 0), (0, 0), *edges])


def _channels_first(
    x: Node, kernel: Node, strides: Any, pads: Any, gaps: Any, dilations: Any, groups: int
) -> Node:
    zero, is_native = constant(0, x.dtype), is_float(x.dtype) and 3 <= x.ndim <= 5
    if is_native and set(gaps) != {1} and {*strides, *dilations, groups} == {1}:
        return _transposed(x, kernel, pads, gaps)
    for axis, gap in enumerate(gaps, 2):
        x = spread(x, zero, axis, gap - 1)
    spans = [(size - 1) * gap + 1 for size, gap in zip(kernel.shape[2:], dilations)]
    padded = [n + low + high for n, (low, high) in zip(x.shape[2:], pads)]
    space = [
        max_dim((n - span) // stride + 1, 0) for n, span, stride in zip(padded, spans, strides)
    ]
    shape = (x.shape[0], kernel.shape[0], *space)
    if 0 in shape or x.size == 0:
        return full(shape, 0, x.dtype)
    if not is_native or is_symbolic(sum(pads, ())) or min(map(min, pads)) < 0:
        x, pads = pad(x, zero, [(0, 0), (0, 0), *pads]), [(0, 0)] * len(pads)
    if not is_native:
        return _by_taps(x, kernel, shape, strides, dilations, groups)
    window = {"strides": tuple(strides), "pads": tuple(pads), "dilations": tuple(dilations)}
    return make("conv", [x, kernel], shape, x.dtype, **window, groups=groups)


def convolution(
    x: Node, kernel: Node, dims: Any, window: Sequence[Any], groups: int, batch_groups: int
) -> Node:
    """`window` is the strides, the padding, and the dilations of `x` and of the kernel."""
    x = transpose(
        x,
        [dims.input_batch_dimension, dims.input_feature_dimension, *dims.input_spatial_dimensions],
    )
    features = dims.kernel_output_feature_dimension, dims.kernel_input_feature_dimension
    kernel = transpose(kernel, [*features, *dims.kernel_spatial_dimensions])
    if batch_groups > 1:  # Each part of the batch becomes a group of channels.
        batch, channels, *space = x.shape
        x = reshape(x, resized(x.shape, 0, batch_groups, batch // batch_groups))
        x = reshape(move_axis(x, 0, 1), (batch // batch_groups, batch_groups * channels, *space))
    strides, pads, gaps, dilations = window
    y = _channels_first(x, kernel, strides, pads, gaps, dilations, groups * batch_groups)
    leading = dims.output_batch_dimension, dims.output_feature_dimension
    return transpose(y, inverse([*leading, *dims.output_spatial_dimensions]))
