"""Moves transpositions and reshapes later, where they cancel.

So a channels-last network is transposed twice in all, and not twice for each convolution.
"""

import functools
from collections.abc import Sequence

from axnt._export.graph.node import Node, make, reshape
from axnt._export.graph.numerics import ELEMENTWISE
from axnt._export.graph.program import Graph, all_nodes, rebuild, rewrite, users
from axnt._export.graph.shapes import inverse, pad, reduce, transpose


def _sink_transpose(transposed: set[Node], node: Node, inputs: list[Node]) -> Node | None:
    """`transposed` collects the transpositions that the graph has anyway."""
    if node.op == "transpose":
        transposed.add(rebuild(node, inputs))
    moved = next((x for x in inputs if x.op == "transpose" and not x.fixed), None)
    if moved is None:
        return None
    order, (source,) = moved.attrs["order"], moved.inputs
    if node.op == "reduce":
        result = reduce(source, node.attrs["kind"], [order[axis] for axis in node.attrs["axes"]])
    elif node.op == "pad":
        result = pad(source, inputs[1], [node.attrs["pads"][axis] for axis in inverse(order)])
    elif node.op in ("silu", "gelu"):
        result = make(node.op, [source], source.shape, source.dtype, **node.attrs)
    elif node.op in ELEMENTWISE and moved.shape == node.shape:
        operands = [transpose(x, inverse(order)) if x.ndim else x for x in inputs]
        if any(x.op == "transpose" and not (x.fixed or x in transposed) for x in operands):
            return None
        result = rebuild(node, operands)
    else:
        return None
    return transpose(result, order)


def _without_ones(shape: Sequence[int]) -> list[int]:
    return [size for size in shape if size != 1]


def _sink_reshape(node: Node, inputs: list[Node], moved: Node) -> Node | None:
    (source,) = moved.inputs
    only_adds_ones = _without_ones(source.shape) == _without_ones(node.shape)
    # For each axis of the source, the node's axis of that length.
    long_axes = iter(axis for axis, size in enumerate(node.shape) if size != 1)
    axes = (
        [None if size == 1 else next(long_axes) for size in source.shape] if only_adds_ones else []
    )
    if node.op == "softmax":
        if node.attrs["axis"] not in axes:
            return None
        return make(
            "softmax", [source], source.shape, node.dtype, axis=axes.index(node.attrs["axis"])
        )
    operands = []
    for x in inputs:
        if x.shape == node.shape and (x.fixed or x.op == "reshape"):
            operands.append(reshape(x, source.shape))
        elif x.ndim == 0 or (only_adds_ones and x.shape != node.shape):
            shape = [1 if axis is None else x.shape[axis] for axis in axes] if x.ndim else ()
            operands.append(reshape(x, shape))
        else:
            return None
    return rebuild(node, operands)


def sink_rearrangements(graph: Graph) -> Graph:
    graph = rewrite(graph, functools.partial(_sink_transpose, set()))
    uses = users(all_nodes(graph))

    def rule(node: Node, inputs: list[Node]) -> Node | None:
        for old, x in zip(node.inputs, inputs) if node.op in (*ELEMENTWISE, "softmax") else ():
            is_spared = x.op == "reshape" and not x.fixed and len(uses[old]) == 1
            # Targets drop the axes of a slice as they take it.
            if is_spared and x.shape == node.shape and x.inputs[0].op != "slice":
                result = _sink_reshape(node, inputs, x)
                return result and reshape(result, node.shape)
        return None

    return rewrite(graph, rule)
