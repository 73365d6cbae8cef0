"""Recognises an activation by the values that it takes, and so however it is spelled."""

import math
from typing import Any

import numpy as np

from axnt._export.graph.node import FLOAT16, Node, make, scalar
from axnt._export.graph.numerics import ELEMENTWISE, compute, is_float
from axnt._export.graph.program import walk

_CURVED = frozenset(["exp", "tanh", "sigmoid", "erf", "erfc"])
# Two functions made of these that agree at many points agree everywhere. A clip could hide.
_SMOOTH = _CURVED | {"add", "sub", "mul", "div", "neg", "pow"}
_MOST_NODES = 16

_X = np.concatenate([np.linspace(-8, 8, 61), [-60.0, -20.0, 20.0, 60.0]])
_SIGMOID = ELEMENTWISE["sigmoid"]
_KNOWN = {
    ("sigmoid", None): _SIGMOID(_X),
    ("silu", None): _X * _SIGMOID(_X),
    ("gelu", "exact"): _X * ELEMENTWISE["erfc"](-_X / math.sqrt(2)) / 2,
    ("gelu", "tanh"): _X * (1 + np.tanh(math.sqrt(2 / math.pi) * (_X + 0.044715 * _X**3))) / 2,
    ("gelu", "sigmoid"): _X * _SIGMOID(1.702 * _X),
}


class Activations:
    def __init__(self, is_coarse: bool) -> None:
        """`is_coarse` is for a program whose constants were rounded to bfloat16."""
        self._is_coarse = is_coarse
        # For each node: the nodes that it is a smooth function of, and of nothing else.
        self._roots: dict[Node, list[Node]] = {}

    def recognise(self, node: Node) -> Node | None:
        if node.op not in _SMOOTH or node.fixed or not is_float(node.dtype):
            return None
        chains = [[x, *self._roots.get(x, [])] for x in node.inputs if scalar(x) is None]
        roots = [x for x in chains[0] if x in chains[-1] and x.shape == node.shape]
        self._roots[node] = roots[:_MOST_NODES]
        for root in reversed(self._roots[node]) if node.op not in _CURVED else ():
            if found := self._identify(node, root):
                op, mode = found
                return make(op, [root], node.shape, node.dtype, **({"mode": mode} if mode else {}))
        return None

    def _identify(self, node: Node, root: Node) -> tuple[str, str | None] | None:
        steps = [x for x in walk([node], lambda x: x is root) if x is not root]
        if len(steps) > 2 * _MOST_NODES or not any(x.op in _CURVED for x in steps):
            return None
        values: dict[Node, Any] = {root: _X}
        for x in steps:
            operands = [values[each] for each in x.inputs]
            values[x] = (
                compute(x.op, operands, {}, np.float64) if operands else np.float64(scalar(x))
            )
        errors = {name: np.abs(values[node] - expected).max() for name, expected in _KNOWN.items()}
        best = min(errors, key=errors.__getitem__)
        return (
            best
            if errors[best] < (2e-3 if self._is_coarse or node.dtype == FLOAT16 else 2e-6)
            else None
        )
