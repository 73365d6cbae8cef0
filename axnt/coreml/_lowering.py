"""Brings a graph down to what MIL has, over the package's own inputs, outputs and state tensors."""

from collections.abc import Sequence
from typing import NamedTuple

from axnt._export.graph.node import (
    FLOAT16,
    Node,
    cast,
    equal,
    make,
    parameter,
    reshape,
    scalar,
    select,
)
from axnt._export.graph.numerics import ELEMENTWISE
from axnt._export.graph.program import Graph, rewrite
from axnt._export.graph.shapes import inverse, positions, transpose
from axnt._export.passes.constants import store_constants
from axnt._export.passes.expansions import EXPANSIONS, expand
from axnt._export.program import Program
from axnt._export.signature import Tensor
from axnt.coreml._integers import in_int32
from axnt.coreml._layout import Layout, image_axes, stored_dtype, stored_shape
from axnt.coreml._ranks import within_rank
from axnt.coreml._states import from_number, with_state


class Lowered(NamedTuple):
    """`graph` maps `(*state tensors, *inputs)` to `(*written tensors, *outputs)`."""

    graph: Graph
    written: Sequence[str]


def _avoid_device_faults(node: Node, inputs: list[Node]) -> Node | None:
    if node.op == "pow" and scalar(inputs[0]) == 2:  # Reported to be computed as `x ** 2`.
        return make("exp2", inputs[1:], node.shape, node.dtype)
    if node.op == "pow" and scalar(inputs[1]) == 2:
        return inputs[0] * inputs[0]
    if node.op == "put" and node.attrs["mode"] == "set" and inputs[1].size == 1:
        # `slice_update` is reported to lose the state and to stall the GPU, and `select` not.
        (x, index, row), axis = inputs, node.attrs["axis"]
        return select(equal(positions(x.shape[axis], axis, x.ndim), reshape(index, ())), row, x)
    return None


def _spare_reshapes(node: Node, inputs: list[Node]) -> Node | None:
    """MIL broadcasts from a lower rank, and drops axes as it slices."""
    if node.op in ELEMENTWISE and len(inputs) > 1:
        lean = [x.inputs[0] if _only_prepends(x) else x for x in inputs]
        if max(x.ndim for x in lean) < node.ndim:
            widest = max(range(len(inputs)), key=lambda i: (inputs[i].ndim, inputs[i].size))
            lean[widest] = inputs[widest]
        return make(node.op, lean, node.shape, node.dtype, **node.attrs)
    if node.op == "reshape" and inputs[0].op == "slice" and 0 < node.ndim < inputs[0].ndim:
        (x,), kept = inputs, list(node.shape)
        dropped = [not (kept and size == kept[0] and kept.pop(0)) for size in x.shape]
        if not kept:
            return make(
                "squeezed_slice", x.inputs, node.shape, x.dtype, **x.attrs, dropped=tuple(dropped)
            )
    return None


def _only_prepends(x: Node) -> bool:
    before = x.inputs[0].shape if x.op == "reshape" else None
    return before is not None and x.shape == (1,) * (x.ndim - len(before)) + before


def _input(x: Node, tensor: Tensor, like: Node, layout: Layout) -> Node:
    if tensor.name in layout.images:
        x = transpose(x, inverse(image_axes(tensor)[1]))
    return from_number(reshape(x, like.shape), like.dtype)


def lower(program: Program, name: str, layout: Layout) -> Lowered:
    graph = expand(program.graphs[name], EXPANSIONS)
    graph = in_int32(rewrite(graph, _avoid_device_faults))
    function = program.functions[name]
    tensors = {key: parameter(shape, FLOAT16) for key, shape in layout.state_shapes().items()}
    given = [parameter(*layout.input_type(tensor)) for tensor in function.inputs]
    triples = zip(given, function.inputs, graph.parameters[len(program.state) :])
    inputs = [_input(*triple, layout) for triple in triples]
    written, outputs = with_state(name, graph, program.state, layout, tensors, inputs)
    outputs = [reshape(cast(x, stored_dtype(x.dtype)), stored_shape(x.shape)) for x in outputs]
    graph = Graph([*tensors.values(), *given], [*written.values(), *outputs])
    graph = store_constants(within_rank(graph))
    return Lowered(rewrite(graph, _spare_reshapes), list(written))
