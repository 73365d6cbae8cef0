"""Each operation of a lowered graph, as one or a few of Core AI's."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from axnt._export.graph.node import (
    BOOL,
    INT32,
    UINT32,
    Node,
    broadcast,
    constant,
    is_symbolic,
    known,
    reshape,
)
from axnt._export.graph.numerics import ELEMENTWISE, is_float
from axnt._export.graph.shapes import concat, cut, resized
from axnt.coreai._sizes import vector


@dataclasses.dataclass
class Call:
    """An operation of Core AI's. An operand is a node, an array, a value or a call.

    Attributes:
        attributes: As MLIR writes them.
        shape: Of its result, if that is not the node's own.
        dtype: Likewise.
    """

    op: str
    operands: Sequence[Any]
    attributes: dict[str, str] = dataclasses.field(default_factory=dict)
    shape: Sequence[int] | None = None
    dtype: Any = None


_UNARY = {"abs", "round", "sqrt", "rsqrt", "exp", "log", "erf", "sigmoid", "silu"}
_UNARY |= {"sin", "cos", "tan", "asin", "acos", "atan", "sinh", "cosh", "tanh"}
_BROADCASTING = {
    **{name: name for name in ("add", "sub", "mul", "pow")},
    **{"div": "divide", "rem": "modulo", "floor_div": "floor_divide", "select": "where"},
    **{"max": "maximum", "min": "minimum", "eq": "equal", "ne": "not_equal", "gt": "greater"},
    "matmul": "batch_matmul",
}
_REDUCTIONS = {
    **{"add": "reduce_sum", "mul": "reduce_product", "max": "reduce_max", "min": "reduce_min"},
    **{"and": "all", "or": "any", "mean": "reduce_mean"},
}


def _broadcasting(op: str, *operands: Any) -> Call:
    return Call(f"decomposable.broadcasting_{op}", operands)


def _at_least(node: Node, x: Node, y: Node) -> Call:
    if is_float(x.dtype):  # NaN is neither less than a number, nor at least that.
        return _broadcasting("or", _broadcasting("greater", x, y), _broadcasting("equal", x, y))
    return Call("not", [_broadcasting("greater", y, x)])


def _not(node: Node, x: Node) -> Call:
    if x.dtype == BOOL:
        return Call("not", [x])
    return _broadcasting("bitwise_xor", x, np.array(-1).astype(x.dtype))


def _negate(node: Node, x: Node) -> Call:
    return _broadcasting("mul", x, np.array(-1).astype(x.dtype))


def reshaped(x: Any, shape: Sequence[int]) -> Call:
    if not is_symbolic(shape):
        return Call("reshape", [x, vector(shape)])
    # Apple's compiler moves a reshape past arithmetic, taking any two unknown sizes for equal.
    taller = Call("reshape", [x, vector([1, *shape])], shape=[1, *shape])
    return Call("shrink_dims", [taller, vector([0])])


def _shielded(x: Node) -> Node:
    """As in `reshaped`, for an operand of a known shape, which any reshape before it can reach."""
    if x.op in ("constant", "stored") or is_symbolic(x.shape) or 1 not in x.shape:
        return x
    return Node("reverse", [x], x.shape, x.dtype, axes=(x.shape.index(1),))


def _slice(node: Node, x: Node, *, ranges: Any) -> Call:
    return Call("slice", [x, *map(vector, zip(*ranges))])


def _along(indices: Node, shape: Sequence[int], axis: int) -> Node:
    """An index for each element of the rows, from one for each row."""
    return broadcast(reshape(indices, resized((1,) * len(shape), axis, indices.size)), shape)


def _take(node: Node, x: Node, indices: Node, *, axis: int) -> Call:
    if axis == 0:
        return Call("gather_nd", [x, reshape(indices, (*indices.shape, 1))])
    shape = resized(x.shape, axis, indices.size)
    operands = [x, _along(indices, shape, axis), np.int32(axis)]
    rows = Call("gather_along_axis", operands, shape=shape)
    return rows if indices.ndim == 1 else reshaped(rows, node.shape)


def _is_run(indices: Node) -> bool:
    """Whether each index is one more than the last."""
    if indices.op == "add" and indices.size != 1:
        pairs = indices.inputs, indices.inputs[::-1]
        return any(start.size == 1 and _is_run(offsets) for start, offsets in pairs)
    values = known(indices)
    return (
        indices.size == 1
        or indices.op == "iota"
        or (values is not None and bool((np.diff(values) == 1).all()))
    )


def _put(node: Node, x: Node, indices: Node, rows: Node, *, axis: int, mode: str) -> Call:
    if mode == "set" and _is_run(indices):  # As Apple's own models write to a cache.
        before, after = (constant([0] * n, INT32) for n in (axis, x.ndim - axis - 1))
        start = concat([before, cut(indices, 0, 0, 1), after], 0)
        stop = start + vector(rows.shape)
        return Call("slice_update", [x, start, stop, vector([1] * x.ndim), rows])
    operands = [x, _along(indices, rows.shape, axis), rows, np.int32(axis)]
    mode = "update" if mode == "set" else mode
    return Call("scatter_along_axis", operands, {"scatter_mode": f"#coreai.scatter_mode<{mode}>"})


def _conv(
    node: Node, x: Node, kernel: Node, *, strides: Any, pads: Any, dilations: Any, groups: int
) -> Call:
    window = vector(strides, UINT32), vector(dilations, UINT32)
    return Call(f"conv{x.ndim - 2}d", [x, kernel, *window, np.uint32(groups)])


def _conv_transpose(node: Node, x: Node, kernel: Node, *, strides: Any) -> Call:
    zeros, ones = (vector([n] * len(strides), UINT32) for n in (0, 1))
    window = vector(strides, UINT32), zeros, ones, zeros
    return Call(f"conv_transpose{len(strides)}d", [x, kernel, *window, np.uint32(1)])


def _pool(node: Node, x: Node, *, kind: str, window: Any, strides: Any) -> Call:
    sizes = [vector(each, UINT32) for each in (window, strides, [1] * len(window))]
    if kind == "max":
        return Call(f"max_pool_{len(window)}d", [x, *sizes, np.False_])
    total = Call(f"sum_pool_{len(window)}d", [x, *sizes])
    return _broadcasting("divide", total, x.dtype.type(math.prod(window)))


def _pad(node: Node, x: Node, value: Node, *, pads: Any) -> Call:
    widths = vector([width for pair in pads for width in pair], UINT32)
    mode = {"padding_mode": "#coreai.padding_mode<constant>"}
    return Call("pad", [x, widths, reshape(value, ())], mode)


def _gelu(node: Node, x: Node, *, mode: str) -> Call:
    mode = "none" if mode == "exact" else mode
    return Call("gelu", [x], {"approximate": f"#coreai.approximate<{mode}>"})


_OTHERS: dict[str, Callable[..., Call]] = {
    "lt": lambda _, x, y: _broadcasting("greater", y, x),
    "le": lambda node, x, y: _at_least(node, y, x),
    "ge": _at_least,
    "not": _not,
    "neg": _negate,
    "cast": lambda _, x, dtype: Call("cast", [x]),
    "widen": lambda _, x: Call("cast", [x]),
    "round_mantissa": lambda _, x, bits: Call("cast", [Call("cast", [x], dtype=jnp.bfloat16)]),
    "reshape": lambda _, x, shape: reshaped(x, shape),
    "broadcast": lambda _, x, shape: Call("broadcast_to", [x, vector(shape, UINT32)]),
    "transpose": lambda _, x, order: Call("transpose", [x, vector(order, UINT32)]),
    "reverse": lambda _, x, axes: Call("reverse", [x, vector(axes)]),
    "concat": lambda _, *xs, axis: Call("concat", [np.int32(axis), *xs]),
    "take_along": lambda _, x, i, axis: Call("gather_along_axis", [x, i, np.int32(axis)]),
    "reduce": lambda _, x, kind, axes: Call(_REDUCTIONS[kind], [x, vector(axes)]),
    "cumsum": lambda _, x, axis: Call(
        "scan", [x, np.uint32(axis), np.False_], {"scan_op": "0 : i32"}
    ),
    # Ascending and stable.
    "argsort": lambda _, x, axis: Call("argsort", [x, np.int32(axis), np.False_, np.True_]),
    "softmax": lambda _, x, axis: Call("softmax", [x, np.int32(axis)]),
    "iota": lambda node, **_: Call(
        "range", [np.int32(0), reshape(vector(node.shape), ()), np.int32(1)]
    ),
    "shape": lambda _, x: Call("get_shape", [x]),
    "slice": _slice,
    "take": _take,
    "put": _put,
    "pad": _pad,
    "conv": _conv,
    "conv_transpose": _conv_transpose,
    "pool": _pool,
    "gelu": _gelu,
}


def call(node: Node) -> Call:
    inputs: Sequence[Node] = node.inputs
    if node.op in ELEMENTWISE and is_symbolic(node.shape):
        inputs = list(map(_shielded, inputs))
    if node.op in _UNARY:
        return Call(node.op, inputs)
    if node.op in _BROADCASTING:
        return _broadcasting(_BROADCASTING[node.op], *inputs)
    if node.op in ("and", "or", "xor"):
        return _broadcasting(node.op if node.dtype == BOOL else f"bitwise_{node.op}", *inputs)
    return _OTHERS[node.op](node, *inputs, **node.attrs)
