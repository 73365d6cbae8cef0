"""Finds the carried values that accumulate: those that are computed from their own past.

A cache is only stored: its old elements are moved, and never go through arithmetic on their way
back into it. An average does, and rounding it at each step makes it drift.
"""

import functools
import operator
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from axnt._export.graph.node import FLOAT32, Node
from axnt._export.graph.numerics import MOVEMENTS
from axnt._export.graph.program import CONTROL, Graph, walk

# What these give is of ordinary size, whatever they are given.
BOUNDED = frozenset(
    [
        *("tanh", "sigmoid", "erf", "erfc", "sign", "softmax", "layer_norm", "rms_norm"),
        *("sin", "cos", "asin", "acos", "atan", "atan2"),
    ]
)
_CHOOSING = frozenset([*MOVEMENTS, "select", "max", "min", "cast", "round_mantissa", "top_k"])


class _Flow(NamedTuple):
    """Which carried values reach a node, as bit masks."""

    moved: int = 0  # Unchanged.
    summed: int = 0  # With something added to them, and nothing else.
    computed: int = 0  # Through other arithmetic.
    mixed: int = 0  # Through a layer's weights. The next activation or norm forgets their rounding.

    @property
    def any(self) -> int:
        return self.moved | self.summed | self.computed | self.mixed


def _joined(flows: Iterable[_Flow]) -> _Flow:
    return _Flow(*(functools.reduce(operator.or_, masks) for masks in zip(*flows)))


def _trace(graph: Graph, given: Sequence[_Flow], flows: dict[Node, _Flow]) -> list[_Flow]:
    flows.update(zip(graph.parameters, given))
    outcomes: dict[Node, list[_Flow]] = {}
    for node in walk(graph.results, lambda x: x.fixed):
        if node.op == "parameter":
            continue
        inputs = [] if node.fixed else [flows[x] for x in node.inputs]
        flow = _joined(inputs)
        if node.op in CONTROL:
            outcomes[node] = _trace_control(node, inputs, flows)
        elif node.dtype.kind != "f" or node.op == "softmax":
            flow = _Flow()
        elif node.op in ("linear", "conv", "conv_transpose"):
            flow = _Flow(mixed=flow.any)
        elif node.op == "result":
            flow = outcomes[node.inputs[0]][node.attrs["index"]]
        elif node.op in ("add", "sub") or node.attrs.get("mode") == "add":
            flow = flow._replace(moved=0, summed=flow.moved | flow.summed)
        elif node.op not in _CHOOSING and node.attrs.get("mode") not in ("set", "max", "min"):
            mixed = 0 if node.op in BOUNDED else flow.mixed
            flow = _Flow(computed=flow.moved | flow.summed | flow.computed, mixed=mixed)
        flows[node] = flow
    return [flows[x] for x in graph.results]


def _trace_control(node: Node, inputs: list[_Flow], flows: dict[Node, _Flow]) -> list[_Flow]:
    first, second = node.attrs["graphs"]
    if node.op == "branch":
        arms = [_trace(arm, inputs[1:], flows) for arm in (first, second)]
        return [_joined(pair) for pair in zip(*arms)]
    while True:
        carry = [_joined(pair) for pair in zip(inputs, _trace(second, inputs, flows))]
        if carry == inputs[: len(carry)]:
            return carry
        inputs[: len(carry)] = carry


class Accumulation(NamedTuple):
    values: set[int]  # The positions of the carried values that accumulate.
    unbounded: set[int]  # Those of them that are running totals.
    nodes: set[Node]  # All that lies on their way from one call to the next.


def find_accumulation(graphs: Sequence[Graph], count: int) -> Accumulation:
    """Each graph's first `count` results become the first parameters of the next call to any."""
    flows: dict[Node, _Flow] = {}
    outcomes = []
    for graph in graphs:
        given = [_Flow(moved=1 << i if i < count else 0) for i in range(len(graph.parameters))]
        outcomes.append(_trace(graph, given, flows))
    into = [_joined(each[i] for each in outcomes) for i in range(count)]
    before = [flow.any | 1 << i for i, flow in enumerate(into)]
    for k in range(
        count
    ):  # After this, `before[i]` has all that reaches `i` in any number of calls.
        before = [mask | before[k] if mask >> k & 1 else mask for mask in before]
    values: set[int] = set()
    for i in range(count):
        if i not in values and graphs[0].parameters[i].dtype == FLOAT32:
            cycle = [k for k in range(count) if before[i] >> k & 1 and before[k] >> i & 1]
            members = sum(1 << k for k in cycle)
            if any(into[k]._replace(moved=0).any & members for k in cycle):
                values.update(cycle)
    mask = sum(1 << i for i in values)
    nodes: set[Node] = set()
    pending = [graph.results[i] for graph in graphs for i in values]
    while pending:
        node = pending.pop()
        if node not in nodes and flows.get(node, _Flow()).any & mask:
            nodes.add(node)
            pending += node.inputs
            if node.op == "result":
                bodies = node.inputs[0].attrs["graphs"][node.inputs[0].op == "loop" :]
                pending += [body.results[node.attrs["index"]] for body in bodies]
    unbounded = {
        i for i in values if (into[i].summed & ~(into[i].computed | into[i].mixed)) >> i & 1
    }
    return Accumulation(values, unbounded, nodes)
