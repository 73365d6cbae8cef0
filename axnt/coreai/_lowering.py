"""Brings each graph down to what Core AI has, over the model's own inputs, outputs and buffers."""

import functools
from collections.abc import Collection, Sequence
from typing import NamedTuple

from axnt._export.graph.node import (
    BOOL,
    FLOAT32,
    INT32,
    Node,
    apply,
    cast,
    constant,
    full,
    is_nan,
    make,
    parameter,
    reshape,
    select,
)
from axnt._export.graph.numerics import is_float
from axnt._export.graph.program import CONTROL, Graph, all_nodes, inline, rewrite, walk
from axnt._export.graph.shapes import (
    cut,
    matmul,
    move_axis,
    pad,
    put,
    resized,
    reverse,
    take_along,
)
from axnt._export.passes.compression import keep_codes
from axnt._export.passes.constants import store_constants
from axnt._export.passes.expansions import EXPANSIONS, expand
from axnt._export.program import Program
from axnt._export.reading.operations import BFLOAT16_MANTISSA
from axnt.coreai._composites import with_composites
from axnt.coreai._integers import with_xla_integers
from axnt.coreai._layout import Layout
from axnt.coreai._products import as_published, flipped, product, rows_of

_LACKING = ("precise", "bitcast", "log1p", "expm1", "cbrt", "atan2", "erfc")


class Lowered(NamedTuple):
    """`graph` maps `(*buffers, *inputs)` to `(*buffers, *outputs)`."""

    graph: Graph
    buffers: Sequence[str]


def _in_two_dimensions(node: Node, inputs: list[Node]) -> Node:
    """A convolution or a pool with one axis of space, as one whose first has the length 1."""
    attrs = {
        name: (1, *value) if name in ("strides", "dilations", "window") else value
        for name, value in node.attrs.items()
    }
    inputs = [reshape(x, resized(x.shape, 2, 1, x.shape[2])) for x in inputs]
    shape = resized(node.shape, 2, 1, node.shape[2])
    return reshape(make(node.op, inputs, shape, node.dtype, **attrs), node.shape)


def _windowed(node: Node, inputs: list[Node]) -> Node:
    attrs = dict(node.attrs)
    if pads := attrs.get("pads"):
        inputs[0] = pad(inputs[0], constant(0, node.dtype), [(0, 0), (0, 0), *pads])
        attrs["pads"] = ((0, 0),) * max(len(pads), 2)
    node = make(node.op, inputs, node.shape, node.dtype, **attrs)
    return _in_two_dimensions(node, inputs) if node.ndim == 3 else node


def _top_k(x: Node, *, k: int, indices: bool) -> Node:
    """From an ascending sort, as a descending one puts NaN last, where JAX has it first."""
    last = x.ndim - 1
    order = make("argsort", [reverse(x, [last])], x.shape, INT32, axis=last)
    order = constant(x.shape[last] - 1, INT32) - cut(reverse(order, [last]), last, 0, k)
    return order if indices else take_along(x, order, last)


def _floor(x: Node) -> Node:
    """Core AI's `floor_divide` turns an infinity into NaN."""
    nearest = apply("round", x)
    return nearest - cast(nearest > x, x.dtype)


def _put_extreme(x: Node, indices: Node, rows: Node, *, axis: int, mode: str) -> Node:
    """Core AI's scatter passes over a NaN among the rows."""
    nans = put(full(x.shape, 0, x.dtype), indices, select(is_nan(rows), rows, 0), axis, "add")
    return put(x, indices, rows, axis, mode) + nans


def _operation(tables: Collection[Node], node: Node, inputs: list[Node]) -> Node | None:
    """`tables` are the weights of linear layers, which the model holds transposed."""
    op, attrs = node.op, node.attrs
    if op == "linear":
        x, weight, bias = inputs
        rows = reshape(x, (x.size // x.shape[-1], x.shape[-1]))
        return reshape(matmul(rows, flipped(weight)) + bias, node.shape)
    if op == "take" and node.inputs[0] in tables:  # A tied embedding is still stored once.
        taken = rows_of(flipped(inputs[0]), inputs[1], 1 - attrs["axis"])
        ends = 0, taken.ndim - 1
        return move_axis(taken, *(ends if attrs["axis"] == 0 else ends[::-1]))
    if op == "take":
        return rows_of(inputs[0], inputs[1], attrs["axis"])
    if op == "stored":
        return as_published(node)
    if op == "matmul":
        return product(*inputs, **attrs)
    if op in ("conv", "conv_transpose", "pool"):
        return _windowed(node, inputs)
    if op == "top_k":
        return _top_k(*inputs, **attrs)
    if op == "put" and attrs["mode"] in ("max", "min") and is_float(node.dtype):
        return _put_extreme(*inputs, **attrs)
    if op == "round_mantissa" and (attrs["bits"], node.dtype) != (BFLOAT16_MANTISSA, FLOAT32):
        return EXPANSIONS[op](*inputs, **attrs)
    if op in ("floor", "ceil"):
        return _floor(*inputs) if op == "floor" else -_floor(-inputs[0])
    if op == "sign":
        (x,) = inputs
        return select(x > 0, 1, select(x < 0, -1, x))
    return None


def _with_state(name: str, program: Program, layout: Layout) -> Lowered:
    """Starts from the defaults while a flag is zero. A function has only the buffers it uses."""
    graph, count = program.graphs[name], len(program.state)
    buffers = {key: parameter(*kind) for key, kind in layout.buffers().items()}
    state = []
    for leaf, each in zip(layout.leaves, program.state):
        x = buffers[leaf.buffer]
        if leaf.flag:
            default = constant(each.defaults.get(name, leaf.default_array()), x.dtype)
            x = select(buffers[leaf.flag] > 0, x, default)
        state.append(x)
    inputs = graph.parameters[count:]
    results = inline(graph, [*state, *inputs])
    written = {}
    for leaf, each, result in zip(layout.leaves, program.state, results):
        if name in each.writers:
            written[leaf.buffer] = result
            written |= {leaf.flag: constant(1, INT32)} if leaf.flag else {}
    needed = set(walk([*written.values(), *results[count:]]))
    used = {key: x for key, x in buffers.items() if key in written or x in needed}
    results[:count] = [written.get(key, x) for key, x in used.items()]
    return Lowered(Graph([*used.values(), *inputs], results), list(used))


def _unshared(graph: Graph, count: int) -> Graph:
    """Apple's compiler makes each use of a value that is written to a buffer read that buffer.

    It then aborts on a use inside a loop or a branch. So such a function writes copies.
    """

    def copy(x: Node) -> Node:
        return Node("or" if x.dtype == BOOL else "max", [x, x], x.shape, x.dtype)

    has_control = any(node.op in CONTROL for node in walk(graph.results))
    pairs = zip(graph.parameters[:count], graph.results)
    news = [copy(new) if has_control and new is not old else new for old, new in pairs]
    return Graph(graph.parameters, [*news, *graph.results[count:]])


def lower(program: Program, layout: Layout) -> dict[str, Lowered]:
    nodes = (node for graph in program.graphs.values() for node in all_nodes(graph))
    tables = {node.inputs[1] for node in nodes if node.op == "linear"}
    lowered = {}
    for name in program.graphs:
        graph, buffers = _with_state(name, program, layout)
        graph = with_composites(expand(graph, _LACKING))
        graph = rewrite(graph, functools.partial(_operation, tables))
        graph = store_constants(with_xla_integers(keep_codes(graph, {})))
        lowered[name] = Lowered(_unshared(graph, len(buffers)), buffers)
    return lowered
