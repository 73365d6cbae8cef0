"""Arithmetic, comparisons and activations."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy import ndarray


def _unary(ufunc: np.ufunc) -> Callable[..., ndarray]:
    return lambda x: ufunc(x)


def _binary(ufunc: np.ufunc) -> Callable[..., ndarray]:
    return lambda x, y: ufunc(x, y)


def _map(function: Callable[[float], float], x: ndarray) -> ndarray:
    return np.fromiter(map(function, x.ravel().tolist()), x.dtype, x.size).reshape(x.shape)


def power(x: ndarray, y: ndarray) -> ndarray:
    if x.dtype.kind == "f":
        return np.power(x, y)
    # NumPy refuses negative integer powers. They truncate to 0, unless the base is 1 or -1.
    return np.where((y < 0) & (np.abs(x) != 1), 0, np.power(x, np.abs(y)))


def sigmoid(x: ndarray) -> ndarray:
    return 1 / (1 + np.exp(-x))


@functools.cache
def _erfc_series() -> list[float]:
    """`log(erfc(x) / t) + x * x` as a polynomial in `2 * t - 1`, where `t` is `2 / (2 + x)`."""
    x = np.linspace(0, 10, 200)
    t = 2 / (2 + x)
    return np.polyfit(2 * t - 1, np.log(_map(math.erfc, x) / t) + x * x, 10).tolist()


def _erfc(x: ndarray) -> ndarray:
    # NumPy has none, and `math.erfc` for each element took most of a speech encoder's time.
    t = 2 / (2 + np.abs(x))
    tail = t * np.exp(np.polyval(np.array(_erfc_series(), x.dtype), 2 * t - 1) - x * x)
    return np.where(x < 0, 2 - tail, tail)


def gelu(x: ndarray, *, mode: str = "EXACT") -> ndarray:
    if mode == "EXACT":
        return 0.5 * x * _erfc(x * -math.sqrt(0.5))
    if mode == "TANH_APPROXIMATION":
        return 0.5 * x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)))
    if mode == "SIGMOID_APPROXIMATION":
        return x * sigmoid(1.702 * x)
    raise ValueError(f"unknown mode {mode!r}")


def prelu(x: ndarray, alpha: ndarray) -> ndarray:
    return np.where(x > 0, x, x * alpha.reshape(-1, *[1] * (x.ndim - 2)))


OPS: dict[str, Callable[..., Any]] = {
    "abs": _unary(np.abs),
    "acos": _unary(np.arccos),
    "asin": _unary(np.arcsin),
    "atan": _unary(np.arctan),
    "atanh": _unary(np.arctanh),
    "ceil": _unary(np.ceil),
    "cos": _unary(np.cos),
    "cosh": _unary(np.cosh),
    "exp": _unary(np.exp),
    "exp2": _unary(np.exp2),
    "floor": _unary(np.floor),
    "logical_not": _unary(np.logical_not),
    "round": _unary(np.rint),
    "sign": _unary(np.sign),
    "sin": _unary(np.sin),
    "sinh": _unary(np.sinh),
    "sqrt": _unary(np.sqrt),
    "square": _unary(np.square),
    "tan": _unary(np.tan),
    "tanh": _unary(np.tanh),
    "add": _binary(np.add),
    "equal": _binary(np.equal),
    "floor_div": _binary(np.floor_divide),
    "greater": _binary(np.greater),
    "greater_equal": _binary(np.greater_equal),
    "less": _binary(np.less),
    "less_equal": _binary(np.less_equal),
    "logical_and": _binary(np.logical_and),
    "logical_or": _binary(np.logical_or),
    "logical_xor": _binary(np.logical_xor),
    "maximum": _binary(np.maximum),
    "minimum": _binary(np.minimum),
    "mod": _binary(np.mod),
    "mul": _binary(np.multiply),
    "not_equal": _binary(np.not_equal),
    "real_div": _binary(np.true_divide),
    "sub": _binary(np.subtract),
    "pow": power,
    # The conversion that every result gets is all that a cast needs.
    "cast": lambda x, *, dtype: x,
    "clip": lambda x, alpha, beta: np.minimum(np.maximum(x, alpha), beta),
    "erf": lambda x: _map(math.erf, x),
    "inverse": lambda x, *, epsilon=1e-4: 1 / (x + epsilon),
    "log": lambda x, *, epsilon=1e-45: np.log(x + epsilon),
    "rsqrt": lambda x, *, epsilon=1e-12: 1 / np.sqrt(x + epsilon),
    "select": lambda cond, a, b: np.where(cond, a, b),
    "threshold": lambda x, alpha: np.maximum(x, alpha),
    "elu": lambda x, alpha: np.where(x > 0, x, alpha * np.expm1(x)),
    "gelu": gelu,
    "leaky_relu": lambda x, alpha: np.where(x >= 0, x, alpha * x),
    "prelu": prelu,
    "relu": lambda x: np.maximum(x, 0),
    "relu6": lambda x: np.minimum(np.maximum(x, 0), 6),
    "scaled_tanh": lambda x, alpha, beta: alpha * np.tanh(beta * x),
    "sigmoid": sigmoid,
    "silu": lambda x: x * sigmoid(x),
    "softplus": lambda x: np.logaddexp(x, 0),
    "softsign": lambda x: x / (1 + np.abs(x)),
}
