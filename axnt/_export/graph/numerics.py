"""What each operation of a graph computes, in NumPy, with XLA's answers at the edges."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax
from numpy import ndarray


def is_float(dtype: Any) -> bool:
    return dtype.kind == "f" or dtype == jnp.bfloat16


def is_integer(dtype: Any) -> bool:
    return dtype.kind in "iu"


def _divide(x: ndarray, y: ndarray) -> ndarray:
    if is_float(x.dtype):
        return x / y
    return np.where(y == 0, ~np.zeros_like(x), (x - np.fmod(x, y)) // y)


def _remainder(x: ndarray, y: ndarray) -> ndarray:
    return np.fmod(x, y) if is_float(x.dtype) else np.where(y == 0, x, np.fmod(x, y))


def _shift(shift: np.ufunc, kind: str) -> Callable[..., ndarray]:
    def apply(x: ndarray, amount: ndarray) -> ndarray:
        dtype = f"{kind}{x.itemsize}"
        return shift(x.view(dtype), amount.astype(dtype))

    return apply


def _cast(x: ndarray, *, dtype: np.dtype) -> ndarray:
    if is_float(x.dtype) and is_integer(dtype):
        limits = np.iinfo(dtype)
        x = np.clip(np.nan_to_num(x.astype(np.float64)), limits.min, limits.max)
    return x.astype(dtype, order="C")


def _per_element(function: Callable[[float], float]) -> Callable[[ndarray], ndarray]:
    return np.vectorize(function, otypes=[np.float64])


def _round_mantissa(x: ndarray, *, bits: int) -> ndarray:
    mantissa, exponent = np.frexp(x)
    return np.ldexp(np.rint(np.ldexp(mantissa, bits + 1)), exponent - bits - 1)


COMPARISONS: dict[str, Callable[..., Any]] = {
    "eq": np.equal,
    "ne": np.not_equal,
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
}

# Operands have one rank, or are scalars, and broadcast as in NumPy.
ELEMENTWISE: dict[str, Callable[..., Any]] = {
    **COMPARISONS,
    **{
        name: getattr(np, name)
        for name in "abs sign floor ceil exp expm1 log log1p sqrt cbrt add".split()  # noqa: SIM905
    },
    **{name: getattr(np, name) for name in ("sin", "cos", "tan", "sinh", "cosh", "tanh")},
    "asin": np.arcsin,
    "acos": np.arccos,
    "atan": np.arctan,
    "atan2": np.arctan2,
    "neg": np.negative,
    "round": np.rint,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "erf": _per_element(math.erf),
    "erfc": _per_element(math.erfc),
    "sub": np.subtract,
    "mul": np.multiply,
    "div": _divide,  # Integers round towards zero.
    "rem": _remainder,  # With the sign of the dividend.
    "floor_div": np.floor_divide,
    "mod": np.mod,
    "pow": np.power,
    "max": np.maximum,
    "min": np.minimum,
    "not": np.invert,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "shift_left": _shift(np.left_shift, "u"),
    "shift_right": _shift(np.right_shift, "u"),
    "shift_right_signed": _shift(np.right_shift, "i"),
    "select": np.where,
    "cast": _cast,
    "bitcast": lambda x, *, dtype: x.view(dtype),
    "round_mantissa": _round_mantissa,
    "precise": lambda x: x,  # Asks that what is computed from here stay float32.
}

REDUCERS: dict[str, np.ufunc] = {
    "add": np.add,
    "mul": np.multiply,
    "max": np.maximum,
    "min": np.minimum,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
}


def _put(x: ndarray, indices: ndarray, rows: ndarray, *, axis: int, mode: str) -> ndarray:
    result = x.copy()
    where: Any = (*[slice(None)] * axis, indices)
    if mode == "set":
        result[where] = rows
    else:
        REDUCERS[mode].at(result, where, rows)
    return result


def _matmul(x: ndarray, y: ndarray, *, flip_x: bool, flip_y: bool, precise: bool) -> ndarray:
    return (x.swapaxes(-1, -2) if flip_x else x) @ (y.swapaxes(-1, -2) if flip_y else y)


def _conv(x: Any, kernel: Any, *, strides: Any, pads: Any, dilations: Any, groups: int) -> Any:
    return lax.conv_general_dilated(x, kernel, strides, pads, None, dilations, None, groups)


def _conv_transpose(x: Any, kernel: Any, *, strides: Any) -> Any:
    flipped: Any = np.flip(kernel, tuple(range(2, kernel.ndim))).swapaxes(0, 1)
    pads = [(size - 1, size - 1) for size in kernel.shape[2:]]
    return lax.conv_general_dilated(x, flipped, [1] * len(strides), pads, strides)


def _pool(x: ndarray, *, kind: str, window: Sequence[int], strides: Sequence[int]) -> ndarray:
    views = np.lib.stride_tricks.sliding_window_view(x, window, tuple(range(2, x.ndim)))  # type: ignore[call-overload]
    views = views[:, :, *(slice(None, None, stride) for stride in strides)]
    return getattr(np, kind)(views, tuple(range(x.ndim, views.ndim)))


def _top_k(x: ndarray, *, k: int, indices: bool) -> ndarray:
    order = x.shape[-1] - 1 - np.argsort(x[..., ::-1], kind="stable")[..., : -k - 1 : -1]
    return order if indices else np.take_along_axis(x, order, -1)


def repeated(x: ndarray, shape: Sequence[int]) -> ndarray:
    """Repeats each element of `x` to fill a block of `shape`."""
    for axis, (blocks, size) in enumerate(zip(x.shape, shape)):
        x = x if blocks == size else x.repeat(size // blocks, axis)
    return x


def _dequantise(codes: ndarray, scales: ndarray, offsets: ndarray) -> ndarray:
    return (codes - repeated(offsets, codes.shape)) * repeated(scales, codes.shape)


# These only move the elements of their first operand, or for `concat` of all.
MOVEMENTS: dict[str, Callable[..., Any]] = {
    "reshape": lambda x, *, shape: x.reshape(shape),
    "broadcast": lambda x, *, shape: np.broadcast_to(x, shape),
    "transpose": lambda x, *, order: x.transpose(order),
    "slice": lambda x, *, ranges: x[tuple(slice(*each) for each in ranges)],
    "concat": lambda *xs, axis: np.concatenate(xs, axis),
    "reverse": lambda x, *, axes: np.flip(x, axes),
    "pad": lambda x, value, *, pads: np.pad(x, pads, constant_values=value),
    # Indices are int32, and in range.
    "take": lambda x, indices, *, axis: np.take(x, indices, axis),
    "take_along": lambda x, indices, *, axis: np.take_along_axis(x, indices, axis),
}

OPERATIONS: dict[str, Callable[..., Any]] = {
    **ELEMENTWISE,
    **MOVEMENTS,
    "put": _put,
    "reduce": lambda x, *, kind, axes: REDUCERS[kind].reduce(x, axes, keepdims=True),
    "cumsum": lambda x, *, axis: np.cumsum(x, axis),
    # Equal values may come in any order.
    "argsort": functools.partial(np.argsort, kind="stable"),
    "top_k": _top_k,
    "matmul": _matmul,
    # Axes are (batch, channel, *space), and a kernel's are (out, in, *space).
    "conv": _conv,
    "conv_transpose": _conv_transpose,  # Its kernel's are (in, out, *space).
    "pool": _pool,
    # Along each axis, a scale or an offset serves one block of consecutive codes.
    "dequantise": _dequantise,
}


def compute(op: str, operands: Sequence[ndarray], attrs: dict[str, Any], dtype: Any) -> ndarray:
    with np.errstate(all="ignore"):
        return np.asarray(OPERATIONS[op](*operands, **attrs)).astype(dtype, copy=False)
