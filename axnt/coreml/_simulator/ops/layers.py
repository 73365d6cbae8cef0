"""Matrix products, normalisation and attention."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy import ndarray


def matmul(
    x: ndarray, y: ndarray, *, transpose_x: bool = False, transpose_y: bool = False
) -> ndarray:
    x = x.mT if transpose_x and x.ndim > 1 else x
    y = y.mT if transpose_y and y.ndim > 1 else y
    if x.ndim > 2 and y.ndim == 2 and x.size:
        # One product reads the weights once, where a batch of them reads them for every item.
        return (x.reshape(-1, x.shape[-1]) @ y).reshape(*x.shape[:-1], y.shape[1])
    return x @ y


def linear(x: ndarray, weight: ndarray, bias: ndarray | None = None) -> ndarray:
    product = matmul(x, weight, transpose_y=True)
    return product if bias is None else product + bias


def softmax(x: ndarray, *, axis: int = -1) -> ndarray:
    weights = np.exp(x - x.max(axis, keepdims=True))
    return weights / weights.sum(axis, keepdims=True)


def scaled_dot_product_attention(
    query: ndarray, key: ndarray, value: ndarray, attn_mask: ndarray | None = None
) -> ndarray:
    scores = query @ key.mT / math.sqrt(query.shape[-1])
    if attn_mask is not None and attn_mask.dtype == bool:
        scores = np.where(attn_mask, scores, -np.inf)
    elif attn_mask is not None:
        scores = scores + attn_mask
    return softmax(scores) @ value


def _standardise(x: ndarray, axes: tuple[int, ...], epsilon: float) -> ndarray:
    centred = x - x.mean(axes, keepdims=True)
    return centred / np.sqrt(np.square(centred).mean(axes, keepdims=True) + epsilon)


def _spread(parameter: ndarray, x: ndarray, axes: tuple[int, ...]) -> ndarray:
    """Shapes a parameter that runs along `axes` to broadcast against `x`."""
    return parameter.reshape([size if axis in axes else 1 for axis, size in enumerate(x.shape)])


def _affine(
    x: ndarray, gamma: ndarray | None, beta: ndarray | None, axes: tuple[int, ...]
) -> ndarray:
    x = x if gamma is None else x * _spread(gamma, x, axes)
    return x if beta is None else x + _spread(beta, x, axes)


def layer_norm(
    x: ndarray,
    gamma: ndarray | None = None,
    beta: ndarray | None = None,
    *,
    axes: tuple[int, ...] | None = None,
    epsilon: float = 1e-5,
) -> ndarray:
    axes = tuple(range(x.ndim)) if axes is None else tuple(axis % x.ndim for axis in axes)
    return _affine(_standardise(x, axes, epsilon), gamma, beta, axes)


def instance_norm(
    x: ndarray, gamma: ndarray | None = None, beta: ndarray | None = None, *, epsilon: float = 1e-5
) -> ndarray:
    return _affine(_standardise(x, tuple(range(2, x.ndim)), epsilon), gamma, beta, (1,))


def batch_norm(
    x: ndarray,
    mean: ndarray,
    variance: ndarray,
    gamma: ndarray | None = None,
    beta: ndarray | None = None,
    *,
    epsilon: float = 1e-5,
) -> ndarray:
    x = (x - _spread(mean, x, (1,))) / np.sqrt(_spread(variance, x, (1,)) + epsilon)
    return _affine(x, gamma, beta, (1,))


def l2_norm(x: ndarray, *, epsilon: float = 1e-6) -> ndarray:
    return x / np.sqrt(np.square(x).sum((-3, -2, -1), keepdims=True) + epsilon)


OPS: dict[str, Callable[..., Any]] = {
    "batch_norm": batch_norm,
    "instance_norm": instance_norm,
    "l2_norm": l2_norm,
    "layer_norm": layer_norm,
    "linear": linear,
    "matmul": matmul,
    "scaled_dot_product_attention": scaled_dot_product_attention,
    "softmax": softmax,
}
