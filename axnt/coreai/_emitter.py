"""Builds the functions of a model from lowered graphs, with Core AI checking each operation."""

import collections
import contextlib
import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from axnt._export.graph.node import (
    FLOAT32,
    INT32,
    Node,
    constant,
    is_symbolic,
    parameter,
)
from axnt._export.graph.program import CONTROL, Graph, walk
from axnt._export.refusals import refuse
from axnt._export.report import Cost
from axnt.coreai import _mlir
from axnt.coreai._composites import Composite
from axnt.coreai._constants import Constants
from axnt.coreai._layout import Layout
from axnt.coreai._lowering import Lowered
from axnt.coreai._mlir import Value
from axnt.coreai._operations import Call, call, reshaped
from axnt.coreai._sizes import check_never_empty, computed, sizes_of, vector

_CONSTANTS = ("constant", "stored", "dequantise")


def _type(node: Node) -> Any:
    return _mlir.tensor_type(node.shape, node.dtype)


def _hidden_shape(like: Node) -> Node:
    """`[1, like.size]`, by an operation that Apple's compiler does not fold."""
    return Node("cumsum", [vector([1, like.size - 1])], [2], INT32, axis=0)


def _loose_type(like: Node) -> Any:
    return _mlir.tensor_type([None, None], like.dtype)


def _loose(x: Value, shape: Value, like: Node) -> Value:
    """`x` as a matrix of unknown shape, which is how a value leaves a loop's body or a branch.

    Apple's compiler reuses the memory of such a value too soon, if it knows the shape.
    """
    return _mlir.operation("reshape", [x, shape], _loose_type(like))


class Emitter:
    def __init__(self, layout: Layout, constants: Constants) -> None:
        self._layout, self._constants = layout, constants
        self._composites: dict[Any, Any] = {}
        self._values: collections.ChainMap[Node, Any] = collections.ChainMap()

    def function(self, name: str, lowered: Lowered) -> Cost:
        """Gives what one call costs. A symbolic size counts as 1."""
        graph, buffers = lowered
        signature = self._layout.functions[name]
        names = [*buffers, *(x.name for x in signature.inputs)]
        self._results: list[tuple[Sequence[Any], np.dtype]] = []
        self._sizes = sizes_of(graph.parameters)
        _mlir.function(
            name,
            dict(zip(names, map(_type, graph.parameters), strict=True)),
            [*buffers, *(x.name for x in signature.outputs)],
            lambda arguments: self._block(graph, arguments),
            buffers,
        )
        sizes = [
            math.prod(n for n in shape if not is_symbolic([n])) * dtype.itemsize
            for shape, dtype in self._results
        ]
        return Cost(len(sizes), sum(dtype == FLOAT32 for _, dtype in self._results), sum(sizes))

    @contextlib.contextmanager
    def _scope(self) -> Iterator[None]:
        """What is built inside a block is not at hand after it."""
        self._values = self._values.new_child()
        yield
        self._values = self._values.parents

    def _block(self, graph: Graph, arguments: Sequence[Value]) -> list[Value]:
        with self._scope():
            self._values.update(zip(graph.parameters, arguments, strict=True))
            # In order, so that the recursion of `_value` stays shallow.
            for node in walk(graph.results, lambda x: x.op in _CONSTANTS):
                if node.op not in _CONSTANTS:
                    self._value(node)
            return [self._value(x) for x in graph.results]

    def _value(self, node: Node) -> Any:
        if node not in self._values:
            check_never_empty(node)
            self._values[node] = self._emit(node)
        return self._values[node]

    def _emit(self, node: Node) -> Any:
        if node.op in _CONSTANTS:
            return self._constants.emit(node)
        if node.op == "broadcast" and not is_symbolic(node.shape):
            (x,) = node.inputs
            if x.op == "constant" and x.ndim == 0:
                return _mlir.constant(_mlir.filled_data(node.shape, x.attrs["value"]))
        if node.op == "dimension":
            return self._value(computed(node.attrs["size"], self._sizes))
        if node.op == "result":
            return self._value(node.inputs[0])[node.attrs["index"]]
        if node.op in CONTROL:
            return self._control(node)
        if node.op == "composite":
            return self._composite(node)
        return self._call(call(node), node)

    def _operand(self, x: Any, node: Node) -> Value:
        if isinstance(x, Call):
            return self._call(x, node)
        if isinstance(x, np.ndarray | np.generic):
            x = constant(x)
        return self._value(x) if isinstance(x, Node) else x

    def _call(self, operation: Call, node: Node) -> Value:
        operands = [self._operand(x, node) for x in operation.operands]
        shape, dtype = operation.shape or node.shape, np.dtype(operation.dtype or node.dtype)
        self._results.append((shape, dtype))
        try:
            result = _mlir.tensor_type(shape, dtype)
            return _mlir.operation(operation.op, operands, result, **operation.attributes)
        except _mlir.InvalidOperation as error:
            advice = (
                f"Core AI's `{operation.op}` does not take these operands. Write it another way."
            )
            raise refuse(node.op, node.line, advice) from error

    def _shaped(self, loose: Sequence[Value], nodes: Sequence[Node]) -> list[Value]:
        return [self._call(reshaped(x, node.shape), node) for x, node in zip(loose, nodes)]

    def _control(self, node: Node) -> list[Value]:
        first, second = node.attrs["graphs"]
        inputs = list(map(self._value, node.inputs))
        self._results.append(((0,), INT32))
        shapes = [self._value(_hidden_shape(x)) for x in second.results]
        build = self._branch if node.op == "branch" else self._loop
        return self._shaped(build(first, second, inputs, shapes), second.results)

    def _branch(
        self, first: Graph, second: Graph, inputs: Sequence[Value], shapes: Sequence[Value]
    ) -> Sequence[Value]:
        condition, *arguments = inputs

        def arm(graph: Graph, _: Any) -> list[Value]:
            # The compiler merges arms that differ only in what they use from outside, and then
            # always takes the first. So that one makes its own copy of each shape.
            where = "decomposable.broadcasting_where"
            own = [
                _mlir.operation(where, [condition, x, x], x.type) if graph is first else x
                for x in shapes
            ]
            return list(map(_loose, self._block(graph, arguments), own, graph.results))

        arms = [functools.partial(arm, graph) for graph in (first, second)]
        return _mlir.branch(condition, list(map(_loose_type, first.results)), arms)

    def _loop(
        self, test: Graph, body: Graph, inputs: Sequence[Value], shapes: Sequence[Value]
    ) -> Sequence[Value]:
        carried = body.parameters[: len(body.results)]

        def run(graph: Graph, carry: Sequence[Value]) -> list[Value]:
            with self._scope():
                return self._block(graph, [*self._shaped(carry, carried), *inputs[len(carried) :]])

        return _mlir.loop(
            list(map(_loose, inputs, shapes, carried)),
            functools.partial(run, test),
            lambda carry: list(map(_loose, run(body, carry), shapes, carried)),
        )

    def _composite(self, node: Node) -> Value:
        composite: Composite = node.attrs["composite"]
        key = composite, *((x.shape, x.dtype) for x in node.inputs)
        if key not in self._composites:
            parameters = [parameter(x.shape, x.dtype) for x in node.inputs]
            body = Graph(parameters, [composite.body(*parameters, **dict(composite.attributes))])
            # It sees nothing of its caller, and counts as one operation.
            caller = self._values, self._results, self._sizes
            self._values, self._results = collections.ChainMap(), []
            self._sizes = sizes_of(parameters)
            self._composites[key] = _mlir.composite(
                f"_{composite.name}_{len(self._composites)}",
                composite.name,
                dict(zip(composite.input_names, map(_type, parameters))),
                dict(composite.attributes),
                lambda arguments: self._block(body, arguments),
            )
            self._values, self._results, self._sizes = caller
        self._results.append((node.shape, node.dtype))
        return self._composites[key](*map(self._value, node.inputs))[0]
