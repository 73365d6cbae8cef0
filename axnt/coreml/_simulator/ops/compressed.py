"""The `constexpr_*` ops, which expand compressed weights when a package is loaded.

Integers of under eight bits arrive one to a byte. Two ops have an older form too, from iOS 16,
which takes packed bytes and a `shape`.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy import ndarray

Ints = tuple[int, ...]


def unpack(packed: ndarray, bits: int, count: int, signed: bool = False) -> ndarray:
    """The first `count` integers in `packed`, whose bytes fill from their lowest bit up."""
    if packed.size != math.ceil(count * bits / 8):
        raise ValueError(f"{packed.size} bytes do not hold {count} integers of {bits} bits")
    if bits == 4:
        # The usual size of large weights. This is ten times as fast as going bit by bit.
        pairs = packed.astype("<u2")
        pairs |= pairs << 4
        pairs &= 0x0F0F
        values = pairs.view(np.uint8)[:count]
    else:
        digits = np.unpackbits(packed, count=count * bits, bitorder="little").reshape(count, bits)
        values = digits @ (1 << np.arange(bits)).astype(np.uint8)
    if signed:
        sign = 1 << (bits - 1)
        values ^= sign
        values -= sign
    return values.view(np.int8) if signed else values


def _in_blocks(shape: Ints, counts: Ints) -> tuple[list[int], list[int]]:
    """Shapes under which a tensor broadcasts against one value for each of its blocks."""
    tensor, per_block = [], []
    for size, count in zip(shape, counts, strict=True):
        tensor += [count, size // count]
        per_block += [count, 1]
    return tensor, per_block


def blockwise_shift_scale(data: ndarray, scale: ndarray, offset: ndarray | None = None) -> ndarray:
    blocks, per_block = _in_blocks(data.shape, scale.shape)
    result = data.astype(np.float32, order="C").reshape(blocks)
    if offset is not None:
        result -= offset.reshape(per_block)
    result *= scale.reshape(per_block)
    return result.reshape(data.shape)


def affine_dequantize(
    quantized_data: ndarray, zero_point: ndarray, scale: ndarray, *, axis: int
) -> ndarray:
    along = [1] * quantized_data.ndim
    along[axis] = -1
    return (quantized_data.astype(np.float32) - zero_point.reshape(along)) * scale.reshape(along)


def lut_to_dense(
    indices: ndarray, lut: ndarray, *, vector_axis: int = 0, shape: Ints | None = None
) -> ndarray:
    if shape is not None:
        return lut[unpack(indices, lut.size.bit_length() - 1, math.prod(shape))].reshape(shape)
    *counts, entries, width = lut.shape
    blocks, per_block = _in_blocks(indices.shape, tuple(counts))
    tables = np.arange(math.prod(counts)).reshape(per_block)
    vectors = lut.reshape(-1, entries, width)[tables, indices.reshape(blocks)]
    # Each index stands for `width` neighbours along `vector_axis`.
    axis, sizes = vector_axis % indices.ndim, list(indices.shape)
    sizes[axis] *= width
    return np.moveaxis(vectors.reshape(*indices.shape, width), -1, axis + 1).reshape(sizes)


def sparse_to_dense(nonzero_data: ndarray, mask: ndarray, *, shape: Ints | None = None) -> ndarray:
    if shape is not None:
        mask = unpack(mask, 1, math.prod(shape)).reshape(shape)
    dense = np.zeros(mask.shape, nonzero_data.dtype)
    dense[mask != 0] = nonzero_data
    return dense


def lut_to_sparse(
    indices_mask: ndarray, indices_nonzero_data: ndarray, lut: ndarray, *, vector_axis: int = 0
) -> tuple[ndarray, ndarray]:
    indices = sparse_to_dense(indices_nonzero_data, indices_mask)
    mask = indices_mask.repeat(lut.shape[-1], vector_axis)
    return mask, lut_to_dense(indices, lut, vector_axis=vector_axis)[mask != 0]


def sparse_blockwise_shift_scale(
    data_mask: ndarray, nonzero_data: ndarray, scale: ndarray, offset: ndarray | None = None
) -> tuple[ndarray, ndarray]:
    dense = blockwise_shift_scale(sparse_to_dense(nonzero_data, data_mask), scale, offset)
    return data_mask, dense[data_mask != 0]


OPS: dict[str, Callable[..., Any]] = {
    "constexpr_affine_dequantize": affine_dequantize,
    "constexpr_blockwise_shift_scale": blockwise_shift_scale,
    "constexpr_cast": lambda source_val, *, output_dtype: source_val,
    "constexpr_lut_to_dense": lut_to_dense,
    "constexpr_lut_to_sparse": lut_to_sparse,
    "constexpr_sparse_blockwise_shift_scale": sparse_blockwise_shift_scale,
    "constexpr_sparse_to_dense": sparse_to_dense,
}
