"""Core ML stops at five axes. An operation with more is done on merged ones."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

from axnt._export.graph import shapes
from axnt._export.graph.node import Node, broadcast, make, reshape
from axnt._export.graph.numerics import ELEMENTWISE
from axnt._export.graph.program import CONTROL, Graph, branch, inline, loop, rebuild, rewrite
from axnt.coreml._layout import MAX_RANK, stored_shape


def _around(x: Node, axis: int, count: int = 1) -> Node:
    """`x` with three axes: all before, `count` from `axis`, and all after."""
    parts = x.shape[:axis], x.shape[axis : axis + count], x.shape[axis + count :]
    return reshape(x, [math.prod(part) for part in parts])


def _axis_by_axis(node: Node, x: Node) -> Node:
    shape = list(x.shape) or [1] * node.ndim
    for axis, size in enumerate(node.shape):
        x = _around(reshape(x, shape), axis)
        if node.op == "slice":
            x = shapes.cut(x, 1, *node.attrs["ranges"][axis])
        elif node.op == "pad":
            x = shapes.pad(x, node.inputs[1], [(0, 0), node.attrs["pads"][axis], (0, 0)])
        elif node.op == "broadcast":
            x = broadcast(x, shapes.resized(x.shape, 1, size))
        elif axis in node.attrs["axes"]:
            x = (
                shapes.reduce(x, node.attrs["kind"], [1])
                if node.op == "reduce"
                else shapes.reverse(x, [1])
            )
        shape[axis] = size
    return x


def _transpose(x: Node, order: Sequence[int]) -> Node:
    shape, axes = x.shape, [axis for axis in range(x.ndim) if x.shape[axis] != 1]
    wanted = [axis for axis in order if shape[axis] != 1]
    runs: list[list[int]] = []
    for axis in wanted:
        if runs and axes.index(axis) == axes.index(runs[-1][-1]) + 1:
            runs[-1].append(axis)
        else:
            runs.append([axis])
    current = sorted(runs)
    sizes = {run[0]: math.prod(shape[axis] for axis in run) for run in runs}
    if len(runs) <= MAX_RANK:
        x = reshape(x, [sizes[run[0]] for run in current])
        return shapes.transpose(x, [current.index(run) for run in runs])
    for to, run in enumerate(runs):
        at = current.index(run)
        blocks = current[:to], current[to:at], [run], current[at + 1 :]
        x = reshape(x, [math.prod(sizes[each[0]] for each in block) for block in blocks])
        x = shapes.transpose(x, [0, 2, 1, 3])
        current.insert(to, current.pop(at))
    return x


def _elementwise(node: Node, inputs: Sequence[Node]) -> Node:
    def pattern(axis: int) -> Any:
        return [x.ndim > 0 and x.shape[axis] != 1 for x in inputs]

    axes = [axis for axis, size in enumerate(node.shape) if size != 1]
    groups = [list(group) for _, group in itertools.groupby(axes, pattern)]
    if len(groups) > MAX_RANK:
        whole = [x if x.size == 1 else _fit(broadcast(x, node.shape), [x]) for x in inputs]
        return rebuild(node, [reshape(x, [x.size]) for x in whole])
    return rebuild(
        node,
        [
            reshape(x, [math.prod(x.shape[a] for a in g) for g in groups]) if x.ndim else x
            for x in inputs
        ],
    )


def _along_one_axis(node: Node, inputs: list[Node]) -> Node:
    axis = node.attrs.get("axis", node.ndim - 1)
    if node.op == "take":
        return shapes.take(_around(inputs[0], axis), reshape(inputs[1], [inputs[1].size]), 1)
    if node.op == "top_k":
        rows = reshape(inputs[0], (math.prod(node.shape[:-1]), inputs[0].shape[-1]))
        return make("top_k", [rows], (rows.shape[0], node.shape[-1]), node.dtype, **node.attrs)
    inputs = [_around(x, axis) if x.ndim == node.ndim else x for x in inputs]
    shape = math.prod(node.shape[:axis]), node.shape[axis], math.prod(node.shape[axis + 1 :])
    return make(node.op, inputs, shape, node.dtype, **{**node.attrs, "axis": 1})


def _control(node: Node, inputs: list[Node]) -> list[Node]:
    """Whatever enters or leaves a block does so with merged axes."""
    first, second = node.attrs["graphs"]
    count = len(second.results)

    def merged(xs: Sequence[Node]) -> list[Node]:
        return [reshape(x, stored_shape(x.shape)) if x.ndim > MAX_RANK else x for x in xs]

    def run(graph: Graph, arguments: Sequence[Node]) -> list[Node]:
        unmerged = [reshape(x, like.shape) for x, like in zip(arguments, graph.parameters)]
        return merged(inline(graph, unmerged, _fit))

    given = merged(inputs)
    if node.op == "branch":
        results = branch(
            given[0], lambda _: run(first, given[1:]), lambda _: run(second, given[1:])
        )
    else:
        results = loop(
            lambda carry: run(first, [*carry, *given[count:]]),
            lambda carry: run(second, [*carry, *given[count:]]),
            given[:count],
        )
    return [reshape(x, like.shape) for x, like in zip(results, second.results)]


def _fit(node: Node, inputs: list[Node]) -> Any:
    if node.op in CONTROL:
        return _control(node, inputs)
    if (
        not inputs
        or node.op in ("reshape", "dequantise")
        or max(x.ndim for x in (node, *inputs)) <= MAX_RANK
    ):
        return None
    if node.op in ELEMENTWISE or node.op == "widen":
        result = _elementwise(node, inputs)
    elif node.op in ("silu", "gelu"):
        result = make(
            node.op, [reshape(inputs[0], [node.size])], [node.size], node.dtype, **node.attrs
        )
    elif node.op == "transpose":
        result = _transpose(inputs[0], node.attrs["order"])
    elif node.op == "matmul":
        x, y = (reshape(x, (math.prod(x.shape[:-2]), *x.shape[-2:])) for x in inputs)
        result = shapes.matmul(x, y, **node.attrs)
    elif node.op in ("slice", "pad", "broadcast", "reduce", "reverse"):
        result = _axis_by_axis(node, inputs[0])
    elif node.op == "layer_norm":
        x, gain, bias = inputs
        axes = node.attrs["axes"]
        order = [*(axis for axis in range(x.ndim) if axis not in axes), *axes]
        moved = [x.shape[axis] for axis in order]
        rows = reshape(_transpose(x, order), (x.size // gain.size, gain.size))
        affine = [reshape(each, (1, gain.size)) for each in (gain, bias)]
        rows = make(node.op, [rows, *affine], rows.shape, x.dtype, **{**node.attrs, "axes": (1,)})
        result = _transpose(reshape(rows, moved), shapes.inverse(order))
    else:
        result = _along_one_axis(node, inputs)
    return reshape(result, node.shape)


def within_rank(graph: Graph) -> Graph:
    return rewrite(graph, _fit)
