"""Finds attention, for a target that has a kernel for it.

Between its two products a library may scale, mask and rearrange the scores in any order. Each step
is undone here, to the layout that the first product gives: `(..., queries, keys)`.
"""

import functools
import itertools
import math
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

from axnt._export.graph.node import (
    FLOAT16,
    Node,
    broadcast,
    cast,
    full,
    is_symbolic,
    reshape,
    scalar,
    select,
    unbroadcast,
)
from axnt._export.graph.numerics import is_float
from axnt._export.graph.shapes import inverse, matrix_transpose, reduce, transpose

_MOVES = ("reshape", "transpose")
_LONGEST_PATH = 12

# Part of an axis: its length, and its stride in the first product.
Run = tuple[int, int]


class Attention(NamedTuple):
    """`arranged(softmax(scale * query @ key.mT + bias) @ value)`."""

    query: Node
    key: Node
    value: Node
    scale: float
    bias: Node | None
    arranged: Callable[[Node], Node]


def _flipped(x: Node, is_flipped: bool) -> Node:
    return matrix_transpose(x) if is_flipped else x


def _path(node: Node, shared: Collection[Node], depth: int = _LONGEST_PATH) -> list[Node] | None:
    """The operations from a product to `node`, each with the one before among its inputs."""
    if node.fixed or node in shared or not depth:
        return None
    if node.op == "matmul":
        return [node]
    if node.op not in (*_MOVES, "softmax", "cast", "select", "add", "mul", "div"):
        return None
    for x in node.inputs[:1] if node.op == "div" else node.inputs:
        if (node.op in _MOVES or x.shape == node.shape) and (path := _path(x, shared, depth - 1)):
            return [*path, node]
    return None


def _axes(runs: Sequence[Run], shape: Sequence[int]) -> list[list[Run]] | None:
    """The runs that make up each axis, unless an axis ends in the middle of a row."""
    waiting, axes = [run for run in runs[::-1] if run[0] != 1], []
    for size in shape:
        axes.append(axis := list[Run]())
        while size > 1:
            length, stride = waiting.pop()
            if max(length, size) % (used := min(length, size)):
                return None
            axis.append((used, stride * length // used))
            waiting += [(length // used, stride)] if length > used else []
            size //= used
    return axes


def _axes_after(path: Sequence[Node]) -> list[list[Run]] | None:
    runs = [(path[0].size, 1)]
    for before, node in itertools.pairwise(path):
        if node.op == "transpose":
            if (axes := _axes(runs, before.shape)) is None:
                return None
            runs = [run for axis in node.attrs["order"] for run in axes[axis]]
    return _axes(runs, path[-1].shape)


def _is_whole(runs: Sequence[Run], length: int, stride: int) -> bool:
    """Whether these runs are one axis of the first product, in its order."""
    strides = [stride * math.prod(n for n, _ in runs[i + 1 :]) for i in range(len(runs))]
    return math.prod(n for n, _ in runs) == length and strides == [each for _, each in runs]


def _row_order(path: Sequence[Node], softmax: Node, is_flipped: bool) -> list[Run] | None:
    """The queries in the order of the second product, if it sums over just what was normalised."""
    *batch, queries, keys = path[0].shape
    if not any(x.op in _MOVES for x in path):  # The sizes may then be symbolic.
        return [] if softmax.attrs["axis"] == softmax.ndim - 1 and not is_flipped else None
    if any(is_symbolic(x.shape) for x in path) or list(path[-1].shape[:-2]) != batch:
        return None
    normalised, axes = _axes_after(path[: path.index(softmax) + 1]), _axes_after(path)
    if normalised is None or axes is None:
        return None
    rows, summed = axes[-2:][:: -1 if is_flipped else 1]
    leading = [run for axis in axes[:-2] for run in axis]
    is_kept = _is_whole(leading, math.prod(batch), queries * keys) and _is_whole(summed, keys, 1)
    return rows if is_kept and _is_whole(normalised[softmax.attrs["axis"]], keys, 1) else None


def _arranged(rows: Sequence[Run], is_flipped: bool, dtype: object, result: Node) -> Node:
    if len(rows) > 1:
        *batch, _, width = result.shape
        original = sorted(rows, key=lambda run: -run[1])
        split = reshape(result, (math.prod(batch), *(length for length, _ in original), width))
        order = [0, *(1 + original.index(run) for run in rows), len(rows) + 1]
        result = reshape(transpose(split, order), result.shape)
    return cast(_flipped(result, is_flipped), dtype)


def _undone(x: Node, path: Sequence[Node]) -> Node:
    """An operand of the last operation of `path`, in the layout of the first."""
    x = broadcast(x, path[-1].shape)
    for node in path[:0:-1]:
        if node.op == "transpose":
            x = transpose(x, inverse(node.attrs["order"]))
        elif node.op == "reshape":
            x = reshape(x, node.inputs[0].shape)
    return x


def _masked(query: Node, bias: Node | None, visible: Node, fill: float) -> tuple[Node, Node]:
    """A bias that hides keys. With a finite `fill`, a query that sees none weighs all alike."""
    bias = bias or full((), 0, query.dtype)
    smallest = unbroadcast(visible)
    mask = broadcast(smallest, (*smallest.shape[:-1], visible.shape[-1]))
    if fill == -math.inf:
        return query, select(mask, bias, fill)
    sees_any = reduce(mask, "or", [mask.ndim - 1])
    hidden = select(sees_any, full((), -math.inf, query.dtype), 0)
    return select(sees_any, query, 0), select(mask, bias, hidden)


def _with_scores(path: Sequence[Node]) -> tuple[Node, float, Node | None] | None:
    """The query, the scale and the bias, for a path that ends just before the softmax."""
    first = path[0]
    query, scale, bias = _flipped(first.inputs[0], first.attrs["flip_x"]), 1.0, None
    steps = [i for i, node in enumerate(path) if i and node.op not in _MOVES]
    for i in steps:
        node, scores = path[i], path[i - 1]
        other = node.inputs[-2] if node.inputs[-1] is scores else node.inputs[-1]
        number = scalar(other)
        if node.op == "add":
            term = _undone(other, path[:i])
            bias = term if bias is None else bias + term
        elif node.op in ("mul", "div") and number and bias is None:
            scale *= number if node.op == "mul" else 1 / number
        elif node.op == "select" and i == steps[-1] and _hides(number, node.dtype):
            condition = node.inputs[0] if node.inputs[1] is scores else ~node.inputs[0]
            query, bias = _masked(query, bias, _undone(condition, path[:i]), number)
        else:
            return None
    return (query, scale, bias) if 0 < scale < math.inf else None


def _hides(fill: float | None, dtype: object) -> bool:
    return fill is not None and fill <= (-6e4 if dtype == FLOAT16 else -1e9)


def match(node: Node, shared: Collection[Node] = ()) -> Attention | None:
    """The attention that ends in `node`, and whose scores pass through no `shared` node."""
    for side in (0, 1) if node.op == "matmul" else ():
        path = _path(node.inputs[side], shared) or []
        softmax = next((x for x in path if x.op == "softmax"), None)
        if softmax is None:
            continue
        first, split = path[0], path.index(softmax)
        flips = node.attrs["flip_x"], node.attrs["flip_y"]
        # With the weights on the right, the product is the transpose of the usual one.
        rows = _row_order(path, softmax, flips[side] != side)
        value = _flipped(node.inputs[1 - side], flips[1 - side] != side)
        key = _flipped(first.inputs[1], not first.attrs["flip_y"])
        # `jax.nn` rounds the weights to the dtype of the values, which no kernel does.
        is_plain = all(x.op in (*_MOVES, "cast") and is_float(x.dtype) for x in path[split + 1 :])
        if rows is None or not is_plain or key.ndim != first.ndim or key.shape != value.shape:
            continue
        if found := _with_scores(path[:split]):
            query, scale, bias = found
            arranged = functools.partial(_arranged, rows, bool(side), node.dtype)
            return Attention(query, key, cast(value, key.dtype), scale, bias, arranged)
    return None
