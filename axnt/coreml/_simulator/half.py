"""Float16 values in float32 arrays, since NumPy has no fast float16 arithmetic.

NumPy's own casts take 3 ns an element, and 80 ns for one that underflows, as most of a softmax
does. These take under 1.5 ns, by working on pieces that stay in the processor's cache.
"""

from collections.abc import Callable

import numpy as np
from numpy import ndarray

HALF, SINGLE = np.dtype(np.float16), np.dtype(np.float32)

_PIECE = 1 << 16
_FEW = 2048  # Below this, one slow cast beats several fast calls.
_SIGN, _EXPONENT = 0x80000000, 0x7F800000
_SPARE_BITS = 13  # What float32's fraction has beyond float16's.

# Every float16, and the tables that convert between its two forms by their bits.
_EVERY = np.arange(1 << 16, dtype=np.uint16).view(HALF)
with np.errstate(invalid="ignore"):
    _WIDE = _EVERY.astype(SINGLE)
_NARROW = np.full(1 << (32 - _SPARE_BITS), np.nan, HALF)
_NARROW[_WIDE.view(np.uint32) >> _SPARE_BITS] = _EVERY


def widen(x: ndarray) -> ndarray:
    """A float16 array as float32."""
    if x.size < _FEW:
        return x.astype(SINGLE)
    return _in_pieces(_widen, x, SINGLE)


def narrow(x: ndarray) -> ndarray:
    """A float32 array that is `rounded` already, as float16."""
    if x.size < _FEW:
        return x.astype(HALF, order="C")
    return _in_pieces(_narrow, x, HALF)


def rounded(x: ndarray) -> ndarray:
    """The nearest float16 values, as float32. An overflow raises the processor's flag."""
    if x.size < _FEW or x.dtype != SINGLE:
        return widen(x.astype(HALF, copy=False))
    return _in_pieces(_round, x, SINGLE)


def _in_pieces(convert: Callable[[ndarray, ndarray], None], x: ndarray, dtype: np.dtype) -> ndarray:
    flat, result = x.ravel(), np.empty(x.size, dtype)
    for start in range(0, x.size, _PIECE):
        convert(flat[start : start + _PIECE], result[start : start + _PIECE])
    return result.reshape(x.shape)


def _widen(x: ndarray, out: ndarray) -> None:
    _WIDE.take(x.view(np.uint16), out=out, mode="wrap")  # The default mode copies `out`.


def _narrow(x: ndarray, out: ndarray) -> None:
    _NARROW.take(x.view(np.uint32) >> _SPARE_BITS, out=out, mode="wrap")


def _round(x: ndarray, out: ndarray) -> None:
    bits = x.view(np.uint32)
    # Adding a number whose last bit is worth float16's makes the processor round there.
    shift = (bits & _EXPONENT).view(SINGLE)
    shift.clip(2.0**-14, 2.0**15, out=shift)
    shift *= 1.5 * 2**_SPARE_BITS
    np.add(x, shift, out=out)
    out -= shift
    # At this scale, float32 overflows where float16 does.
    out *= 2.0**112
    out *= 2.0**-112
    out.view(np.uint32)[...] |= bits & _SIGN  # What rounds to zero keeps its sign.
