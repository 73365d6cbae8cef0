"""Moves transpositions later, until they cancel: a channels-last network needs only two."""

import functools

from axnt._export.graph.node import Node, make
from axnt._export.graph.numerics import ELEMENTWISE
from axnt._export.graph.program import Graph, rebuild, rewrite
from axnt._export.graph.shapes import inverse, pad, reduce, transpose


def _sink(transposed: set[Node], node: Node, inputs: list[Node]) -> Node | None:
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


def sink_transposes(graph: Graph) -> Graph:
    return rewrite(graph, functools.partial(_sink, set()))
