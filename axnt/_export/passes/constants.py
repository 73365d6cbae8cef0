"""Decides which constants a package holds, and which it computes from smaller ones."""

import math

from axnt._export.graph.node import SMALL, Node, make
from axnt._export.graph.numerics import is_integer
from axnt._export.graph.program import Graph, rebuild, rewrite, walk


def stored(formula: Node) -> Node:
    """A constant of the package. Its value is computed when it is written."""
    if formula.op in ("stored", "constant"):
        return formula
    return make("stored", [], formula.shape, formula.dtype, formula=formula)


def name_of(node: Node) -> tuple[str, ...] | None:
    """The path of the user's array that a constant is made from."""
    for x in walk([node]):
        if name := name_of(x.attrs["formula"]) if x.op == "stored" else x.attrs.get("name"):
            return name
    return None


def store_constants(graph: Graph) -> Graph:
    # For each fixed node, how many numbers it is computed from. Compressed ones must stay so.
    origins: dict[Node, float] = {}

    def rule(node: Node, inputs: list[Node]) -> Node | None:
        if not node.fixed:
            return None
        if node.op == "dequantise":
            origins[node] = -math.inf
            return rebuild(node, list(map(stored, node.inputs)))
        origins[node] = sum(origins[x] for x in set(node.inputs)) if node.inputs else node.size
        if node.op == "widen":
            origins[node] = -math.inf
        if node.op == "cast" and is_integer(node.dtype) and node.size > SMALL:
            is_widened = node.inputs[0].dtype.itemsize < node.dtype.itemsize <= 4
            origins[node] = -math.inf if is_widened else origins[node]
        # JAX counts random numbers in 64 bits, which no package could.
        is_64_bits = any(x.dtype.itemsize > 4 for x in (node, *node.inputs))
        is_compact = node.op != "broadcast" and node.size <= origins[node] + 4 * SMALL
        return stored(node) if is_compact or is_64_bits else None

    return rewrite(graph, rule)
