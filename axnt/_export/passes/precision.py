"""`precision="float16"`: narrows every operation that can safely be, and leaves the rest wide."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from axnt._export.graph.node import FLOAT16, FLOAT32, Node, cast, constant, parameter, scalar
from axnt._export.graph.program import (
    CONTROL,
    Graph,
    all_nodes,
    inline,
    rebuild,
    retrace,
    users,
    walk,
)
from axnt._export.graph.shapes import widened
from axnt._export.passes import magnitudes
from axnt._export.passes.accumulation import find_accumulation
from axnt._export.passes.compression import with_dtype
from axnt._export.passes.layers import NORMS
from axnt._export.passes.magnitudes import ORDINARY, PRODUCTS, UNBOUNDED, Magnitude

# What follows these often needs all the digits of a result near 0 or 1, as a logarithm does.
_SQUASHING = ("softmax", "sigmoid")
# These gain nothing from a float32 operand that fits, and are too costly to leave wide.
_LAYERS = frozenset([*PRODUCTS, *NORMS, "softmax", "pool"])
# A small change in the operand of these makes a large one in the result.
_SENSITIVE = frozenset(["floor", "ceil", "round", "rem", "sign", "sin", "cos", "tan", "log"])
_SMALLEST_EPSILON = 9e-7  # float16 holds a smaller one with too few bits.
_LARGEST_WIDE_TABLE = 2**18
_LOWEST = float(np.finfo(np.float16).min)


class _Plan(NamedTuple):
    magnitude: Magnitude = ORDINARY
    is_wide: bool = False
    # Whether it needs its precision for as long as it meets no narrow value, as a sum does.
    is_delicate: bool = False


def _is_float32(x: Node) -> bool:
    return x.dtype == FLOAT32 if x.dtype is not None else False


def _is_below_range(x: Node) -> bool:
    return -np.inf < (scalar(x) or 0) < _LOWEST


def _is_delicate_source(node: Node, magnitude: Magnitude) -> bool:
    if node.op in ("precise", "bitcast", "cumsum") or node.attrs.get("precise"):
        return True
    if node.op in ("div", "rsqrt"):
        return not node.inputs[-1].fixed
    if node.op == "cast":
        return node.inputs[0].dtype.kind in "iu" and magnitude != ORDINARY
    return node.op == "reduce" and node.attrs["kind"] == "add"


class _Planner:
    """Decides which nodes stay float32, and then rewrites the graphs so.

    Attributes:
        outcomes: The plans for the results of each loop and branch.
        forced: The nodes that an accumulating value passes through.
        wanted: The nodes that lead up to a wide or sensitive operation.
    """

    def __init__(self, graphs: Sequence[Graph]) -> None:
        nodes = [node for graph in graphs for node in all_nodes(graph)]
        self.uses = users(nodes)
        self.plans: dict[Node, _Plan] = {}
        self.outcomes: dict[Node, list[_Plan]] = {}
        self.forced: set[Node] = set()
        self.wanted: set[Node] = set()
        self.results = {x for graph in graphs for x in graph.results}
        self.masks = {node for node in nodes if self._is_mask(node)}

    def _is_mask(self, node: Node) -> bool:
        """Whether a huge negative constant only hides scores from a softmax, as -65504 would."""
        is_huge = node.op == "select" and any(map(_is_below_range, node.inputs))
        return is_huge and self._feeds_only_softmax(node)

    def _feeds_only_softmax(self, node: Node) -> bool:
        goes_on = (
            x.op == "softmax" or (x.op in ("reshape", "transpose") and self._feeds_only_softmax(x))
            for x in self.uses[node]
        )
        return node not in self.results and bool(self.uses[node]) and all(goes_on)

    def of(self, node: Node) -> _Plan:
        if node not in self.plans and node.fixed and _is_float32(node):
            self.plans[node] = _Plan(magnitudes.of_constant(node), is_wide=True)
        return self.plans.get(node, _Plan())

    def plan(self, graph: Graph, given: Sequence[_Plan]) -> list[_Plan]:
        self.plans.update(zip(graph.parameters, given))
        for node in walk(graph.results, lambda x: x.fixed):
            if node.op in CONTROL:
                self.outcomes[node] = self._plan_control(node)
            elif node.op == "result":
                self.plans[node] = self.outcomes[node.inputs[0]][node.attrs["index"]]
            elif not node.fixed and node.inputs and any(map(_is_float32, (node, *node.inputs))):
                self.plans[node] = self._plan_operation(node)
        return [self.of(x) for x in graph.results]

    def _plan_operation(self, node: Node) -> _Plan:
        floats = [x for x in node.inputs if x.dtype.kind == "f"]
        if node in self.masks:
            floats = [x for x in floats if not _is_below_range(x)] or floats
        sizes = [self.of(x).magnitude for x in floats]
        magnitude = magnitudes.estimate(node, sizes) if _is_float32(node) else ORDINARY
        varying = [self.of(x) for x in floats if not x.fixed]
        is_unbroken = node.op not in _LAYERS and all(x.is_wide for x in varying)
        is_delicate = _is_delicate_source(node, magnitude) or node in self.forced
        is_delicate = is_delicate or (is_unbroken and any(x.is_delicate for x in varying))
        has_table = any(x.fixed and x.size > _LARGEST_WIDE_TABLE for x in floats)
        is_wide = (
            is_delicate
            or not all(x.fits for x in (magnitude, *sizes))
            or (node.op in _SQUASHING and node in self.wanted)
            or (is_unbroken and node in self.wanted and not has_table)
            or node.attrs.get("epsilon", 1) < _SMALLEST_EPSILON
        )
        return _Plan(magnitude, is_wide, is_delicate)

    def _plan_control(self, node: Node) -> list[_Plan]:
        first, second = node.attrs["graphs"]
        inputs = [self.of(x) for x in node.inputs]
        if node.op == "branch":
            arms = [self.plan(arm, inputs[1:]) for arm in (first, second)]
            keeps_width = [
                any(x in self.forced or plan.is_delicate for x, plan in zip(nodes, plans))
                for nodes, plans in zip(zip(first.results, second.results), zip(*arms))
            ]
            return [_held(plans, keep) for plans, keep in zip(zip(*arms), keeps_width)]
        count = len(second.results)
        keeps_width = [x.is_delicate or p in self.forced for x, p in zip(inputs, second.parameters)]
        starts = [_held([x], keep) for x, keep in zip(inputs[:count], keeps_width)]
        carried = self.plan_carried([second], starts, [inputs[count:]])
        self.plan(first, [*carried, *inputs[count:]])
        return carried

    def plan_carried(
        self, graphs: Sequence[Graph], starts: Sequence[_Plan], others: Sequence[Sequence[_Plan]]
    ) -> list[_Plan]:
        """Plans graphs whose first results come back as their first parameters."""
        found = find_accumulation(graphs, len(starts))
        self.forced |= found.nodes
        carried = [
            _held(
                [start, _Plan(UNBOUNDED if i in found.unbounded else ORDINARY)],
                start.is_wide or i in found.values,
            )
            for i, start in enumerate(starts)
        ]
        while True:
            outcomes = [self.plan(graph, [*carried, *rest]) for graph, rest in zip(graphs, others)]
            # One that does not fit keeps its first estimate, which could grow for ever.
            new = [
                _held([old, *written], old.is_wide) if old.magnitude.fits else old
                for old, *written in zip(carried, *outcomes)
            ]
            if new == carried:
                return carried
            carried = new

    def want_precision(self) -> None:
        """Marks what leads up to a wide or sensitive operation. It need not be rounded first."""
        pending = [
            node
            for node, plan in self.plans.items()
            if not node.fixed and (plan.is_wide or node.op in _SENSITIVE or not _is_float32(node))
        ]
        while pending:
            node = pending.pop()
            if node not in self.wanted:
                self.wanted.add(node)
                if node.op not in _LAYERS or self.of(node).is_wide:
                    pending += [x for x in node.inputs if _is_float32(x) and not x.fixed]

    def dtype(self, node: Node, plan: _Plan) -> np.dtype:
        return FLOAT16 if _is_float32(node) and not plan.is_wide else node.dtype

    def rule(self, node: Node, inputs: list[Node]) -> Any:
        if node.op in CONTROL:
            results = node.attrs["graphs"][1].results
            return retrace(
                node, inputs, self.rule, list(map(self.dtype, results, self.outcomes[node]))
            )
        if node.fixed or node not in self.plans:
            return None
        plan = self.plans[node]
        if node.op in ("cast", "round_mantissa"):
            return cast(inputs[0], self.dtype(node, plan))
        inputs = [
            _converted(new, self.dtype(old, plan)) if _is_float32(old) else new
            for old, new in zip(node.inputs, inputs)
        ]
        if node.op in PRODUCTS and plan.is_wide and not node.attrs.get("precise"):
            inputs = [
                _stored_narrow(x) if x.fixed and self.of(x).magnitude.fits else x for x in inputs
            ]
        if node in self.masks and not plan.is_wide:
            lowest = constant(_LOWEST, FLOAT16)
            inputs = [lowest if _is_below_range(old) else x for old, x in zip(node.inputs, inputs)]
        return rebuild(node, inputs)


def _held(plans: Sequence[_Plan], keeps_width: bool) -> _Plan:
    """The plan for one place that holds any of these values."""
    unfit = [x.magnitude for x in plans if not x.magnitude.fits]
    is_wide = keeps_width or bool(unfit)
    largest = max(unfit, key=lambda x: x.size, default=ORDINARY)
    return _Plan(Magnitude(largest.size, largest.floor), is_wide, is_wide)


def _converted(x: Node, dtype: np.dtype) -> Node:
    if x.op == "dequantise" and magnitudes.of_constant(x).fits:
        return with_dtype(x, dtype)
    return cast(x, dtype)


def _stored_narrow(weight: Node) -> Node:
    """A weight of a wide product, which the package still holds in half the bytes."""
    if weight.op == "dequantise" or weight.size < 4096:
        return weight
    return widened(cast(weight, FLOAT16))


def narrow(graphs: Sequence[Graph], defaults: Sequence[Sequence[np.ndarray]]) -> list[Graph]:
    """Narrows functions that share their leading state, given the defaults of each leaf.

    A leaf that becomes float16 is so in the parameters and results. Inputs and outputs stay.
    """
    planner, count = _Planner(graphs), len(defaults)
    # Narrowing one number saves nothing, and it may well be a time or a level.
    starts = [
        _held(
            [_Plan(magnitudes.of_array(x)) for x in each if x.dtype == FLOAT32], each[0].size == 1
        )
        for each in defaults
    ]
    inputs = [[_Plan(is_wide=_is_float32(x)) for x in graph.parameters[count:]] for graph in graphs]
    planner.plan_carried(graphs, starts, inputs)
    planner.want_precision()
    state = planner.plan_carried(graphs, starts, inputs)
    narrowed = []
    for graph in graphs:
        dtypes = list(map(planner.dtype, graph.parameters, state))
        parameters = [parameter(x.shape, dtype) for x, dtype in zip(graph.parameters, dtypes)]
        parameters += graph.parameters[count:]
        dtypes += [x.dtype for x in graph.results[count:]]
        results = inline(graph, parameters, planner.rule)
        narrowed.append(Graph(parameters, list(map(cast, results, dtypes))))
    return narrowed
