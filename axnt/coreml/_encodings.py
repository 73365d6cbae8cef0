"""Holds each dtype in float16 tensors, the only state Core ML has. Zeros always decode to zero."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax

_LIMB = 2048  # float16 holds every integer up to here.


class Encoding(NamedTuple):
    parts: tuple[str, ...]
    encode: Callable[[Any], list[Any]]
    # Also runs on NumPy arrays, so it may use only operators and `astype`.
    decode: Callable[[Sequence[Any]], Any]


def _encode_integer(x: Any) -> list[Any]:
    rest, limbs = x.astype(jnp.int32), []
    for _ in range(2):
        # The converter divides magnitudes, and the lowest int32 has none. Step towards zero first.
        quotient = lax.div(rest + (rest < 0).astype(jnp.int32), jnp.int32(_LIMB))
        limbs.append(rest - quotient * _LIMB)
        rest = quotient
    return [limb.astype(jnp.float16) for limb in (*limbs, rest)]


def _decode_integer(limbs: Sequence[Any]) -> Any:
    low, middle, high = (limb.astype(jnp.int32) for limb in limbs)
    return low + (middle + high * _LIMB) * _LIMB


def _eighth_power(scale: Any) -> Any:
    power = scale.astype(jnp.float32)
    for _ in range(3):
        power = power * power
    return power


def _encode_float(x: Any) -> list[Any]:
    """`x = (high + low / 2048) * scale**8`, with `scale` a power of two: 23 bits at any size."""
    magnitude = lax.clamp(1e-37, lax.select(x == x, lax.abs(x), lax.full_like(x, 1)), 1e37)
    exponent = lax.clamp(-14.0, lax.floor(lax.log(magnitude) / (8 * 0.6931472)), 15.0)
    # Rounding to float16 makes the power exact, however roughly `exp` was computed.
    scale = lax.exp(exponent * 0.6931472).astype(jnp.float16)
    mantissa = x / _eighth_power(scale)
    high = mantissa.astype(jnp.float16)
    low = (mantissa - high.astype(jnp.float32)) * _LIMB
    return [high, lax.select(low == low, low, lax.full_like(low, 0)).astype(jnp.float16), scale]


def _decode_float(parts: Sequence[Any]) -> Any:
    high, low = (part.astype(jnp.float32) for part in parts[:2])
    return (high + low * (1 / _LIMB)) * _eighth_power(parts[2])


ENCODINGS = {
    "float16": Encoding(("",), lambda x: [x.astype(jnp.float16)], lambda parts: parts[0]),
    "bool": Encoding(("",), lambda x: [x.astype(jnp.float16)], lambda parts: parts[0] > 0),
    "int32": Encoding(("low", "middle", "high"), _encode_integer, _decode_integer),
    "float32": Encoding(("high", "low", "scale"), _encode_float, _decode_float),
}


def encoding_for(dtype: Any, half: bool) -> str:
    if jnp.issubdtype(dtype, jnp.integer):
        return "int32"
    return "float16" if half and dtype == jnp.float32 else str(dtype)
