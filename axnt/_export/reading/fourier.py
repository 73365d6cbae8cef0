"""Fourier transforms, as products with constant matrices."""

import math
from collections.abc import Sequence

import numpy as np

from axnt._export.graph.node import Node, constant, reshape, workspace
from axnt._export.graph.shapes import concat, cut, matmul, matrix_transpose, move_axis, reverse
from axnt._export.reading.complex import Complex, Value, bilinear, each_part
from axnt._export.refusals import refuse

# A longer transform is split into two shorter ones, so that the matrices stay small.
_LONGEST_WHOLE = 256
LARGEST_PRIME = 2048


def _waves(rows: int, columns: int, period: int, sign: int, dtype: np.dtype) -> Complex:
    angles = (np.outer(np.arange(rows), np.arange(columns)) % period) * (2 * np.pi / period)
    # Rounding makes the zeros exact, so that a real signal's first bin has no imaginary part.
    cosine, sine = (np.round(wave(angles), 14) + 0.0 for wave in (np.cos, np.sin))
    return Complex(constant(cosine, dtype), constant(sign * sine + 0.0, dtype))


def _times(x: Node, matrix: Node) -> Node:
    rows = reshape(x, (math.prod(x.shape[:-1]), x.shape[-1]))
    return reshape(matmul(rows, matrix, precise=True), (*x.shape[:-1], matrix.shape[1]))


def _swap(x: Value) -> Complex:
    return each_part(matrix_transpose, x)


def _transform(x: Value, sign: int, bins: int) -> Complex:
    """The first `bins` of the transform of the last axis."""
    *leading, size = x.shape
    dtype = (x.real if isinstance(x, Complex) else x).dtype
    short = max(n for n in range(1, math.isqrt(size) + 1) if size % n == 0)
    if short == 1 and size > LARGEST_PRIME:
        advice = f"Its length has the prime factor {size}. Pad it to a power of two, with `n=`."
        raise refuse("fft", workspace().line, advice)
    if size <= _LONGEST_WHOLE or short == 1:
        return bilinear(_times, x, _waves(size, bins, size, sign, dtype))
    long = size // short
    grid = _swap(each_part(lambda part: reshape(part, (math.prod(leading), long, short)), x))
    grid = _transform(grid, sign, long) * _waves(short, long, size, sign, dtype)
    grid = _swap(_transform(_swap(grid), sign, short))
    return each_part(lambda part: cut(reshape(part, x.shape), len(leading), 0, bins), grid)


def _along(x: Value, axis: int, sign: int, bins: int) -> Complex:
    last = len(x.shape) - 1
    moved = _transform(each_part(lambda part: move_axis(part, axis, last), x), sign, bins)
    return each_part(lambda part: move_axis(part, last, axis), moved)


def fft(x: Value, kind: str, lengths: Sequence[int]) -> Value:
    sign, last = (1 if kind.startswith("I") else -1), len(x.shape) - 1
    if kind != "IRFFT":
        x = _along(x, last, sign, lengths[-1] // 2 + 1 if kind == "RFFT" else lengths[-1])
    for axis, size in enumerate(lengths[:-1], len(x.shape) - len(lengths)):
        x = _along(x, axis, sign, size)
    if kind == "IRFFT":
        mirror = each_part(lambda p: reverse(cut(p, last, 1, (lengths[-1] + 1) // 2), [last]), x)
        whole = each_part(lambda *p: concat(p, last), x, Complex(mirror.real, -mirror.imag))
        x = _along(whole, last, sign, lengths[-1]).real
    return each_part(lambda part: part / math.prod(lengths), x) if sign > 0 else x
