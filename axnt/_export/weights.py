"""The values of a package's constants."""

import hashlib

import numpy as np


def fingerprint(array: np.ndarray) -> str:
    """Equal for equal arrays, so that a package holds them once."""
    data = np.ascontiguousarray(array).reshape(-1).view(np.uint8).data
    digest = hashlib.sha1(data, usedforsecurity=False).hexdigest()
    return f"{array.dtype}{array.dtype.metadata}{array.shape}{digest}"
