"""Finds a rotary embedding that pairs the two halves of the last axis."""

import itertools

from axnt._export.graph.node import Node, apply, is_symbolic, reshape
from axnt._export.graph.numerics import ELEMENTWISE, is_float
from axnt._export.graph.program import value_of
from axnt._export.graph.shapes import cut, take

_DEEPEST_TABLE = 8

# An array, and the cosines and sines that turn each of its pairs.
Rotation = tuple[Node, Node, Node]


def _halves(x: Node) -> tuple[Node, Node]:
    axis, half = x.ndim - 1, x.shape[-1] // 2
    return cut(x, axis, 0, half), cut(x, axis, half, 2 * half)


def _repeated_half(x: Node, depth: int = _DEEPEST_TABLE) -> Node | None:
    """The first half of the last axis, if the second is sure to equal it."""
    if x.shape[-1:] in ((), (1,)):
        return x
    first, second = _halves(x)
    if first is second or (x.fixed and (value_of(first) == value_of(second)).all()):
        return first
    if x.fixed or not depth:
        return None
    keeps_axis = x.op in ("reshape", "take") and x.inputs[0].shape[-1:] == x.shape[-1:]
    if keeps_axis and x.attrs.get("axis") != x.inputs[0].ndim - 1:
        half = _repeated_half(x.inputs[0], depth - 1)
        if half is None or x.op == "reshape":
            return half and reshape(half, first.shape)
        return take(half, x.inputs[1], x.attrs["axis"])
    halves = [_repeated_half(each, depth - 1) for each in x.inputs if x.op in ELEMENTWISE]
    return apply(x.op, *halves, **x.attrs) if halves and all(halves) else None


def _factor(product: Node, x: Node) -> Node | None:
    """What `x` is multiplied by."""
    pairs = (product.inputs, product.inputs[::-1]) if product.op == "mul" else ()
    return next((other for one, other in pairs if one is x), None)


def _as_whole(node: Node) -> Rotation | None:
    """`x * cos + concat([-second, first]) * sin`."""
    for straight, turned in itertools.permutations(node.inputs):
        for x in straight.inputs if straight.op == turned.op == "mul" else ():
            swapped = next((each for each in turned.inputs if each.op == "concat"), None)
            if swapped is None or x.shape != node.shape or swapped.attrs["axis"] != x.ndim - 1:
                continue
            first, second = _halves(x)
            if swapped.inputs == (-second, first):
                tables = _factor(straight, x), _factor(turned, swapped)
                cos, sin = (table and _repeated_half(table) for table in tables)
                return (x, cos, sin) if cos and sin else None
    return None


def _as_halves(node: Node) -> Rotation | None:
    """`concat([first * cos - second * sin, second * cos + first * sin])`."""
    if [x.op for x in node.inputs] != ["sub", "add"] or node.attrs["axis"] != node.ndim - 1:
        return None
    difference, total = node.inputs
    for x in (each.inputs[0] for each in difference.inputs[0].inputs if each.op == "slice"):
        if x.shape != node.shape:
            continue
        first, second = _halves(x)
        cos, sin = map(_factor, difference.inputs, (first, second))
        for one, other in itertools.permutations(total.inputs) if cos and sin else ():
            if _factor(one, second) is cos and _factor(other, first) is sin:
                return x, cos, sin  # type: ignore[return-value]
    return None


def match(node: Node) -> Rotation | None:
    if node.op not in ("add", "concat") or node.ndim < 2 or not is_float(node.dtype):
        return None
    if is_symbolic(node.shape[-1:]) or node.shape[-1] % 2:
        return None
    return _as_whole(node) if node.op == "add" else _as_halves(node)
