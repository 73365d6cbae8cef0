"""XLA's answers for integers, from operations that never leave the domain where Core AI's agree.

Core AI's runtime aborts on a division by zero, and on overflow in a matrix product, a running sum
or a scatter. Its casts saturate where XLA's wrap, and it has no shifts.
"""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from axnt._export.graph.node import (
    BOOL,
    FLOAT32,
    INT32,
    UINT32,
    Node,
    apply,
    bounds,
    cast,
    clamp,
    constant,
    equal,
    full,
    is_nan,
    is_symbolic,
    reshape,
    select,
)
from axnt._export.graph.numerics import COMPARISONS, is_float, is_integer
from axnt._export.graph.program import Graph, loop, rebuild, rewrite
from axnt._export.graph.shapes import put, reduce, take

_MOST_TERMS = 2**28  # What a sum along a symbolic axis allows for.


def _bits(dtype: np.dtype) -> int:
    return 8 * dtype.itemsize


def _range(x: Node) -> tuple[int, int]:
    """As `bounds`, and through casts and masks."""
    if x.dtype == BOOL:
        return 0, 1
    low, high = bounds(x)
    if x.op in ("cast", "reshape", "broadcast", "transpose") and not is_float(x.inputs[0].dtype):
        inner_low, inner_high = _range(x.inputs[0])
        if low <= inner_low and inner_high <= high:
            return inner_low, inner_high
    if x.op == "and" and (mask := bounds(x.inputs[1]))[0] >= 0:
        return 0, mask[1]
    return low, high


def _largest(x: Node) -> int:
    return max(map(abs, _range(x)))


def _as_unsigned(x: Node) -> Node:
    return cast(x, f"u{x.dtype.itemsize}")


def _shift(op: str, x: Node, amount: Node) -> Node:
    """A product or a quotient. An amount that is negative counts as too large."""
    bits = _bits(x.dtype)
    amount = cast(apply("min", _as_unsigned(amount), bits), INT32)

    def power_of_two(largest: int, dtype: np.dtype) -> Node:
        powers = constant([2 ** min(i, largest) for i in range(bits + 1)], dtype)
        return take(powers, amount, 0)

    if op == "shift_left":
        return select(amount < bits, x * power_of_two(bits - 1, x.dtype), 0)
    if op == "shift_right":
        y = _as_unsigned(x)
        return cast(select(amount < bits, y / power_of_two(bits - 1, y.dtype), 0), x.dtype)
    y = cast(x, f"i{x.dtype.itemsize}")
    y = y // power_of_two(bits - 2, y.dtype)
    return cast(select(amount < bits - 1, y, y // 2), x.dtype)


def _limbs(x: Node, width: int) -> dict[int, Node]:
    """Splits `x` into uint32s of that many bits, by how far each is shifted."""
    wide = cast(x, UINT32)
    return {at: (wide / 2**at) & (2**width - 1) for at in range(0, _bits(x.dtype), width)}


def _wrapping_sum(total: Callable[..., Node], operands: Sequence[Node], terms: Any) -> Node:
    """`total` adds up `terms` elements, or products of two. Here no sum of its overflows."""
    dtype = operands[0].dtype
    terms = _MOST_TERMS if is_symbolic([terms]) else terms
    if functools.reduce(operator.mul, map(_largest, operands), terms) < 2**31:
        return cast(total(*(cast(x, INT32) for x in operands)), dtype)
    width = max((32 - terms.bit_length()) // len(operands), 1)
    first, *second = (_limbs(x, width) for x in operands)
    parts = [(at, [x]) for at, x in first.items()]
    for limbs in second:
        parts = [(at + more, [*xs, y]) for at, xs in parts for more, y in limbs.items()]
    scaled = [total(*xs) * 2**at for at, xs in parts if at < _bits(dtype)]
    return cast(functools.reduce(operator.add, scaled), dtype)


def _put_in_turn(x: Node, indices: Node, rows: Node, axis: int, mode: str) -> Node:
    """For the ways of combining that Core AI's scatter lacks."""

    def body(carry: list[Node]) -> list[Node]:
        i, y = carry
        index = take(indices, i, 0)
        return [
            i + 1,
            put(y, index, apply(mode, take(y, index, axis), take(rows, i, axis)), axis, "set"),
        ]

    count = constant(indices.size, INT32)
    return loop(lambda carry: [reshape(carry[0], ()) < count], body, [constant([0], INT32), x])[1]


def _put(x: Node, indices: Node, rows: Node, *, axis: int, mode: str) -> Node | None:
    if x.dtype == BOOL and mode in ("and", "or"):
        mode = "min" if mode == "and" else "max"
        return put(cast(x, INT32), indices, cast(rows, INT32), axis, mode) > 0
    if mode == "add":

        def total(part: Node) -> Node:
            return put(full(x.shape, 0, part.dtype), indices, part, axis, "add")

        return x + _wrapping_sum(total, [rows], indices.size)
    return None if mode in ("set", "max", "min") else _put_in_turn(x, indices, rows, axis, mode)


def _reduce_bits(x: Node, kind: str, axes: Sequence[int]) -> Node:
    """Reduces each bit by itself."""
    if x.dtype == BOOL:
        return (
            (reduce(cast(x, INT32), "add", axes) & 1) > 0
            if kind == "xor"
            else reduce(x, kind, axes)
        )
    masks = constant(2 ** np.arange(_bits(x.dtype)), x.dtype)
    bits = _reduce_bits(apply("ne", reshape(x, (*x.shape, 1)) & masks, 0), kind, axes)
    return reshape(reduce(select(bits, masks, 0), "add", [x.ndim]), bits.shape[:-1])


def _lacking(node: Node, inputs: list[Node]) -> Node | None:
    if node.op in ("loop", "branch", "result") or not inputs or is_float(inputs[0].dtype):
        return None
    x = inputs[0]
    if node.op.startswith("shift_"):
        return _shift(node.op, *inputs)
    if node.op in COMPARISONS and x.dtype == BOOL and node.op not in ("eq", "ne"):
        return apply(node.op, *(cast(each, INT32) for each in inputs))
    if node.op in ("cumsum", "matmul"):
        is_first = node.attrs.get("flip_x", False)
        terms = x.shape[node.attrs.get("axis", -2 if is_first else -1)]
        return _wrapping_sum(lambda *parts: rebuild(node, parts), inputs, terms)
    if node.op == "reduce" and node.attrs["kind"] in ("and", "or", "xor"):
        return _reduce_bits(x, **node.attrs)
    return _put(*inputs, **node.attrs) if node.op == "put" else None


def _wrapping_cast(x: Node, dtype: np.dtype) -> Node:
    (low, high), limits, bits = _range(x), np.iinfo(dtype), _bits(dtype)
    if limits.min <= low and high <= limits.max:
        return cast(x, dtype)
    if bits > _bits(x.dtype):
        x = cast(x, f"i{dtype.itemsize}")
    elif bits < _bits(x.dtype) and dtype.kind == "u":
        return cast(x & limits.max, dtype)
    top = 2 ** (bits - 1)
    rest = cast(x & (top - 1), dtype)
    return select(equal(x & top, 0), rest, rest | top)


def _saturating_cast(x: Node, dtype: np.dtype) -> Node:
    limits, x = np.iinfo(dtype), cast(x, FLOAT32)
    beyond = np.float32(limits.max + 1)
    inside = clamp(select(is_nan(x), 0, x), limits.min, np.nextafter(beyond, np.float32(0)))
    # The `select` also keeps Apple's compiler from dropping this cast and one back to a float.
    return select(x >= beyond, limits.max, cast(inside, dtype))


def _truncated(op: str, x: Node, y: Node) -> Node:
    """Apple's compiler regroups its `divide` as if for floats, so that `x * 3 / 2` is `x * 1`."""
    if op == "rem":
        return apply(op, x, y)
    return x // y if x.dtype.kind == "u" else (x - apply("rem", x, y)) // y


def _division(op: str, x: Node, y: Node) -> Node:
    low, high = _range(y)
    if low > 0 or high < -1:
        return _truncated(op, x, y)
    is_zero = equal(y, 0)
    # The least integer over -1 overflows.
    is_negation = equal(y, -1) if low < 0 else constant(False)
    result = _truncated(op, x, select(is_zero | is_negation, 1, y))
    if op == "rem":
        return select(is_zero, x, result)
    return select(is_zero, -1, select(is_negation, -x, result))


def _edges(node: Node, inputs: list[Node]) -> Node | None:
    if node.op == "cast" and node.dtype == BOOL:
        return apply("ne", inputs[0], 0)
    if node.op not in ("cast", "div", "rem") or not is_integer(node.dtype):
        return None
    if node.op != "cast":
        return _division(node.op, *inputs)
    (x,) = inputs
    return (_saturating_cast if is_float(x.dtype) else _wrapping_cast)(x, node.dtype)


def with_xla_integers(graph: Graph) -> Graph:
    return rewrite(rewrite(graph, _lacking), _edges)
