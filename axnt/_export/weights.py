"""The values of a package's constants."""

import hashlib
from collections.abc import Iterator

import numpy as np

_BAND = 128


def contiguous(array: np.ndarray) -> np.ndarray:
    """In C order. A transposed matrix is copied in bands, which keep to the cache."""
    if array.ndim != 2 or array.flags.c_contiguous:
        return np.require(array, requirements="C")
    copy = np.empty(array.shape, array.dtype)
    for start in range(0, array.shape[1], _BAND):
        copy[:, start : start + _BAND] = array[:, start : start + _BAND]
    return copy


def bands(array: np.ndarray) -> Iterator[memoryview]:
    """The bytes in C order, a few megabytes at a time."""
    rows = max(_BAND // 4, 2**22 * len(array) // array.nbytes)
    for start in range(0, len(array), rows):
        yield contiguous(array[start : start + rows]).reshape(-1).view(np.uint8).data


def fingerprint(array: np.ndarray) -> str:
    """Equal for equal arrays, so that a package holds them once."""
    data = np.ascontiguousarray(array).reshape(-1).view(np.uint8).data
    digest = hashlib.sha1(data, usedforsecurity=False).hexdigest()
    return f"{array.dtype}{array.dtype.metadata}{array.shape}{digest}"
