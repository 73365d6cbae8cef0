"""Holds each dtype in float16 tensors, the only state Core ML has. Zeros always decode to zero.

A device may compute with more precision than is declared, so no encoding counts on a cast to round.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from axnt._export.graph.node import FLOAT16, FLOAT32, INT32, Node, apply, cast, select
from axnt._export.passes.expansions import power_of_two, rough_exponent

_LIMB = 2048  # float16 holds every integer up to here.
# A float32 is a mantissa near 2**10 times a power of two in this range.
_LOWEST, _HIGHEST, _MANTISSA_BITS = -126, 117, 10


class Encoding(NamedTuple):
    """`encode` takes a float32 or int32, unless there is one part. `read` is `decode` in NumPy."""

    parts: tuple[str, ...]
    encode: Callable[[Node], list[Node]]
    decode: Callable[[Sequence[Node]], Node]
    read: Callable[[Sequence[np.ndarray]], np.ndarray]


def _encode_integer(x: Node) -> list[Node]:
    upper = x // _LIMB
    high = upper // _LIMB
    return [x - upper * _LIMB, upper - high * _LIMB, high]


def _join_limbs(low: Any, middle: Any, high: Any) -> Any:
    return low + (middle + high * _LIMB) * _LIMB


def _encode_float(x: Node) -> list[Node]:
    """`x = (whole + fraction) * 2**(exponent - 126)`: 23 bits at any size."""
    exponent = rough_exponent(x, _LOWEST + _MANTISSA_BITS, _HIGHEST + _MANTISSA_BITS)
    mantissa = x / power_of_two(exponent, _LOWEST, _HIGHEST)
    whole = apply("round", mantissa)
    return [whole, select(abs(whole) < np.inf, mantissa - whole, 0), exponent]


def _decode_float(parts: Sequence[Node]) -> Node:
    whole, fraction, exponent = parts
    scale = power_of_two(cast(exponent, INT32), _LOWEST, _HIGHEST)
    return (cast(whole, FLOAT32) + cast(fraction, FLOAT32)) * scale


def _read_float(parts: Sequence[np.ndarray]) -> np.ndarray:
    whole, fraction, exponent = parts
    return np.ldexp(whole.astype(FLOAT32) + fraction, exponent.astype(INT32) + _LOWEST)


def _encode_first_float(x: Node) -> list[Node]:
    """Layout 1 has `x = (high + low / 2048) * scale**8`. Only NumPy runs this, to assign state."""
    eighths = apply("max", rough_exponent(x, -112, 127) // 8, 0)
    scale = power_of_two(eighths, -14, 15)
    mantissa = x / apply("pow", scale, 8)
    high = apply("round_mantissa", mantissa, bits=10)
    return [high, select(abs(high) < np.inf, (mantissa - high) * _LIMB, 0), scale]


def _read_first_float(parts: Sequence[np.ndarray]) -> np.ndarray:
    high, low, scale = (part.astype(FLOAT32) for part in parts)
    return (high + low / _LIMB) * scale**8


def _first(parts: Sequence[Any]) -> Any:
    return parts[0]


_AS_IT_IS = Encoding(("",), lambda x: [x], _first, _first)

ENCODINGS = {
    "float16": _AS_IT_IS,  # Also 8-bit integers.
    "bool": _AS_IT_IS,
    "int32": Encoding(
        ("low", "middle", "high"),
        _encode_integer,
        lambda parts: _join_limbs(*(cast(part, INT32) for part in parts)),
        lambda parts: _join_limbs(*(part.astype(INT32) for part in parts)),
    ),
    "scaled": Encoding(
        ("whole", "fraction", "exponent"), _encode_float, _decode_float, _read_float
    ),
    "float32": Encoding(("high", "low", "scale"), _encode_first_float, _first, _read_first_float),
}


def encoding_for(dtype: np.dtype) -> str:
    if dtype == FLOAT16 or dtype.itemsize == 1:
        return "bool" if dtype.kind == "b" else "float16"
    return "scaled" if dtype == FLOAT32 else "int32"


def encode(encoding: str, x: Node) -> list[Node]:
    return [cast(part, FLOAT16) for part in ENCODINGS[encoding].encode(x)]
