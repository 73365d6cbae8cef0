"""Functions in terms of simpler ones, for a target that lacks them."""

import math
from collections.abc import Callable, Collection

import numpy as np

from axnt._export.graph.node import (
    FLOAT16,
    FLOAT32,
    INT32,
    Node,
    apply,
    cast,
    clamp,
    constant,
    equal,
    full,
    is_nan,
    make,
    select,
)
from axnt._export.graph.numerics import is_float
from axnt._export.graph.program import Graph, rewrite
from axnt._export.graph.shapes import concat, cut, reduce, take


def power_of_two(exponent: Node, lowest: int, highest: int) -> Node:
    """`2.0 ** (lowest + exponent)`, from a table, as no `exp` or `pow` is sure to be exact."""
    return take(constant(np.ldexp(1.0, np.arange(lowest, highest + 1)), FLOAT32), exponent, 0)


def rough_exponent(x: Node, lowest: int, highest: int) -> Node:
    """`floor(log2(abs(x))) - lowest`, or one more where `x` is just below a power of two."""
    size = clamp(select(is_nan(x), 1, abs(x)), 2.0**lowest, 2.0**highest)
    return cast(apply("log", size) * (1 / math.log(2)) + (0.001 - lowest), INT32)


def _exponent(x: Node, lowest: int, highest: int) -> Node:
    rough = rough_exponent(x, lowest, highest)
    return apply("max", rough - cast(abs(x) < power_of_two(rough, lowest, highest), INT32), 0)


def _is_negative(x: Node) -> Node:
    """True for -0.0 too."""
    return apply("min", x, 1 / x) < 0


def _to_bits(x: Node) -> Node:
    info, x = np.finfo(x.dtype), cast(x, FLOAT32)
    limits, unit = (info.minexp, info.maxexp - 1), 2**info.nmant
    exponent = _exponent(x, *limits)
    finite = abs(x) < math.inf
    mantissa = cast(select(finite, abs(x) / power_of_two(exponent, *limits), 0) * unit, INT32)
    special = (2 * info.maxexp - 1) * unit + cast(is_nan(x), INT32) * (unit // 2)
    bits = select(finite, exponent * unit + mantissa, special)
    return bits + cast(_is_negative(x), INT32) * -(2 ** (info.bits - 1))


def _from_bits(bits: Node, dtype: np.dtype) -> Node:
    info, bits = np.finfo(dtype), cast(cast(bits, f"i{dtype.itemsize}"), INT32)
    unit, top = 2**info.nmant, 2 * info.maxexp - 1
    field, fraction = apply("shift_right_signed", bits, info.nmant) & top, bits & (unit - 1)
    mantissa = cast(fraction + apply("min", field, 1) * unit, FLOAT32) * (1 / unit)
    size = mantissa * power_of_two(clamp(field, 1, top - 1) - 1, info.minexp, info.maxexp - 1)
    special = select(equal(fraction, 0), constant(math.inf, FLOAT32), math.nan)
    size = select(equal(field, top), special, size)
    return cast(select(bits < 0, -size, size), dtype)


def _bitcast(x: Node, *, dtype: np.dtype) -> Node:
    return _from_bits(x, dtype) if is_float(dtype) else cast(_to_bits(x), dtype)


def _round_mantissa(x: Node, *, bits: int) -> Node:
    wide = cast(x, FLOAT32)
    unit = power_of_two(_exponent(wide, -126, 127), -126, 127)
    return cast(apply("round", wide / unit * 2.0**bits) * 2.0**-bits * unit, x.dtype)


def _near_zero(x: Node, series: Node, otherwise: Node) -> Node:
    return select(abs(x) < (0.125 if x.dtype == FLOAT16 else 0.01), series, otherwise)


def _atan2(y: Node, x: Node) -> Node:
    ratio = select(equal(abs(y), abs(x)), apply("sign", y) * apply("sign", x), y / x)
    half_turn = select(_is_negative(y), constant(-math.pi, x.dtype), math.pi)
    return apply("atan", ratio) + select(_is_negative(x), half_turn, 0)


def _erfc(x: Node) -> Node:
    """`1 - erf(x)` has no digits left in the tail, where a continued fraction converges fast."""
    tail = fraction = clamp(x, 2, 12)
    for term in range(12, 0, -1):
        fraction = tail + (term / 2) / fraction
    far = apply("exp", -(tail * tail)) / (fraction * math.sqrt(math.pi))
    return select(x > 2, far, 1 - apply("erf", x))


def _remainder(x: Node, y: Node) -> Node | None:
    return apply("sign", x) * (abs(x) % abs(y)) if is_float(x.dtype) else None


def _rms_norm(x: Node, gain: Node, *, axes: tuple[int, ...], epsilon: float) -> Node:
    if x.dtype != FLOAT16:
        mean = reduce(x * x, "add", axes) * (1 / math.prod(x.shape[axis] for axis in axes))
        return x * apply("rsqrt", mean + epsilon) * gain
    # Squares would overflow. With its negative beside it `x` has a mean of zero, so a layer norm,
    # which targets compute safely, is the same.
    axis = axes[-1]
    both, gains = concat([x, -x], axis), concat([gain, gain], axis)
    inputs = [both, gains, full(gains.shape, 0, x.dtype)]
    norm = make("layer_norm", inputs, both.shape, x.dtype, axes=axes, epsilon=epsilon)
    return cut(norm, axis, 0, x.shape[axis])


EXPANSIONS: dict[str, Callable[..., Node | None]] = {
    "precise": lambda x: x,
    "bitcast": _bitcast,
    "round_mantissa": _round_mantissa,
    "log1p": lambda x: _near_zero(x, x * (1 + x * (x * (1 / 3) - 0.5)), apply("log", 1 + x)),
    "expm1": lambda x: _near_zero(x, x * (1 + x * (x * (1 / 6) + 0.5)), apply("exp", x) - 1),
    "cbrt": lambda x: apply("sign", x) * apply("pow", abs(x), 1 / 3),
    "atan2": _atan2,
    "erfc": _erfc,
    "rem": _remainder,
    "rms_norm": _rms_norm,
}


def expand(graph: Graph, lacking: Collection[str]) -> Graph:
    def rule(node: Node, inputs: list[Node]) -> Node | None:
        return EXPANSIONS[node.op](*inputs, **node.attrs) if node.op in lacking else None

    return rewrite(graph, rule)
