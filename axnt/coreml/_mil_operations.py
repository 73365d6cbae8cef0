"""Each operation of a lowered graph, in MIL. A scalar that is not constant has the shape `[1]`."""

from collections.abc import Callable
from typing import Any

import numpy as np

from axnt._export.graph.node import Node, broadcast, joint_shape, reshape, scalar
from axnt._export.passes.constants import stored

# The name of a MIL operation, and its arguments. A node among those stands for its value.
Call = tuple[str, dict[str, Any]]

_UNARY = {
    **{name: name for name in ("abs", "sign", "floor", "ceil", "round", "sqrt", "exp", "exp2")},
    **{name: name for name in ("sin", "cos", "tan", "asin", "acos", "atan", "sinh", "cosh")},
    **{name: name for name in ("tanh", "erf", "sigmoid", "silu")},
    "not": "logical_not",
}
_BINARY = {
    **{name: name for name in ("add", "sub", "mul", "pow", "floor_div", "mod")},
    **{"div": "real_div", "max": "maximum", "min": "minimum", "eq": "equal", "ne": "not_equal"},
    **{"lt": "less", "le": "less_equal", "gt": "greater", "ge": "greater_equal"},
    **{"and": "logical_and", "or": "logical_or", "xor": "logical_xor"},
}
_REDUCTIONS = {"add": "reduce_sum", "mul": "reduce_prod", "max": "reduce_max", "min": "reduce_min"}
_GELUS = {"exact": "EXACT", "tanh": "TANH_APPROXIMATION", "sigmoid": "SIGMOID_APPROXIMATION"}
_DTYPES = {"float16": "fp16", "float32": "fp32", "int32": "int32"}


def _ints(values: Any) -> np.ndarray:
    return np.array(values, np.int32).ravel()


def _slice(node: Node, x: Node, *, ranges: Any, dropped: Any = None) -> Call:
    stride: Any
    begin, end, stride = map(_ints, zip(*ranges))
    mask = dropped and np.array(dropped)
    stride = tuple(stride) if dropped else stride  # coremltools writes into this one.
    return "slice_by_index", {
        "x": x,
        "begin": begin,
        "end": end,
        "stride": stride,
        "squeeze_mask": mask,
    }


def _broadcast(node: Node, x: Node, *, shape: Any) -> Call:
    if x.op == "constant" and x.ndim == 0:
        return "fill", {"shape": _ints(shape), "value": x}
    sizes = x.shape or (1,) * len(shape)
    tiled = Node("reshape", [x], sizes, x.dtype, shape=sizes) if x.ndim == 0 else x
    return "tile", {"x": tiled, "reps": _ints(shape) // _ints(sizes)}


def _select(node: Node, test: Node, a: Node, b: Node) -> Call:
    """coremltools takes the shape of the result from the two choices alone."""
    if joint_shape([a, b]) != node.shape or (a.fixed and b.fixed and not node.shape):
        shape = node.shape or (1,)
        a, b = (broadcast(a, shape), b) if a.fixed else (a, broadcast(b, shape))
    return "select", {"cond": test, "a": a, "b": b}


def _linear(node: Node, x: Node, weight: Node, bias: Node, *, precise: bool) -> Call:
    # coremltools saves a bias even if there is none, which a tall, thin weight would feel.
    is_thin = scalar(bias) == 0 and weight.shape[0] > 128 * weight.shape[1]
    if weight.op in ("constant", "stored", "dequantise", "widen") and not is_thin:
        return "linear", {"x": x, "weight": weight, "bias": stored(bias)}
    # `linear` takes only a weight that is saved as it is used.
    product = Node(
        "matmul", [x, weight], node.shape, x.dtype, flip_x=False, flip_y=True, precise=precise
    )
    if scalar(bias) == 0:
        return mil_call(product)
    return "add", {"x": product, "y": stored(bias)}


def _layer_norm(node: Node, x: Node, gain: Node, bias: Node, *, axes: Any, epsilon: float) -> Call:
    def affine(term: Node, absent: float) -> Node | None:
        return None if scalar(term) == absent else stored(reshape(term, [x.shape[a] for a in axes]))

    terms = {"gamma": affine(gain, 1), "beta": affine(bias, 0), "epsilon": x.dtype.type(epsilon)}
    return "layer_norm", {"x": x, "axes": _ints(axes), **terms}


def _conv(
    node: Node, x: Node, kernel: Node, *, strides: Any, pads: Any, dilations: Any, groups: int
) -> Call:
    window = {"strides": _ints(strides), "pad": _ints(pads), "dilations": _ints(dilations)}
    return "conv", {"x": x, "weight": kernel, "pad_type": "custom", "groups": groups, **window}


def _pool(node: Node, x: Node, *, kind: str, window: Any, strides: Any) -> Call:
    sizes = {"kernel_sizes": _ints(window), "strides": _ints(strides)}
    return "max_pool" if kind == "max" else "avg_pool", {"x": x, "pad_type": "valid", **sizes}


def _put(node: Node, x: Node, indices: Node, rows: Node, *, axis: int, mode: str) -> Call:
    mode = "update" if mode == "set" else mode
    return "scatter", {"data": x, "indices": indices, "updates": rows, "axis": axis, "mode": mode}


_OTHERS: dict[str, Callable[..., Call]] = {
    "neg": lambda _, x: ("mul", {"x": x, "y": x.dtype.type(-1)}),
    # MIL adds an epsilon by default, and JAX does not.
    "log": lambda _, x: ("log", {"x": x, "epsilon": x.dtype.type(0)}),
    "rsqrt": lambda _, x: ("rsqrt", {"x": x, "epsilon": x.dtype.type(0)}),
    "select": _select,
    "cast": lambda _, x, dtype: ("cast", {"x": x, "dtype": _DTYPES[dtype.name]}),
    "widen": lambda _, x: ("constexpr_cast", {"source_val": x, "output_dtype": "fp32"}),
    "reshape": lambda _, x, shape: ("reshape", {"x": x, "shape": _ints(shape or [1])}),
    "transpose": lambda _, x, order: ("transpose", {"x": x, "perm": _ints(order)}),
    "reverse": lambda _, x, axes: ("reverse", {"x": x, "axes": _ints(axes)}),
    "concat": lambda _, *xs, axis: ("concat", {"values": list(xs), "axis": axis}),
    "pad": lambda _, x, value, pads: ("pad", {"x": x, "pad": _ints(pads), "constant_val": value}),
    "take": lambda _, x, indices, axis: ("gather", {"x": x, "indices": indices, "axis": axis}),
    "take_along": lambda _, x, i, axis: ("gather_along_axis", {"x": x, "indices": i, "axis": axis}),
    "reduce": lambda _, x, kind, axes: (
        _REDUCTIONS[kind],
        {"x": x, "axes": _ints(axes), "keep_dims": True},
    ),
    "cumsum": lambda _, x, axis: ("cumsum", {"x": x, "axis": axis}),
    "argsort": lambda _, x, axis: ("argsort", {"x": x, "axis": axis, "ascending": True}),
    "top_k": lambda _, x, k, indices: ("topk", {"x": x, "k": k}),
    "matmul": lambda _, x, y, flip_x, flip_y, precise: (
        "matmul",
        {"x": x, "y": y, "transpose_x": flip_x, "transpose_y": flip_y},
    ),
    "conv_transpose": lambda _, x, kernel, strides: (
        "conv_transpose",
        {"x": x, "weight": kernel, "strides": _ints(strides)},
    ),
    "softmax": lambda _, x, axis: ("softmax", {"x": x, "axis": axis}),
    "gelu": lambda _, x, mode: ("gelu", {"x": x, "mode": _GELUS[mode]}),
    "slice": _slice,
    "squeezed_slice": _slice,
    "broadcast": _broadcast,
    "linear": _linear,
    "layer_norm": _layer_norm,
    "conv": _conv,
    "pool": _pool,
    "put": _put,
}


def mil_call(node: Node) -> Call:
    x, y = node.inputs[0], node.inputs[-1]
    if node.op == "max" and node.dtype.kind == "f" and 0 in (scalar(x), scalar(y)):
        return "relu", {"x": x if scalar(y) == 0 else y}
    if node.op in _UNARY:
        return _UNARY[node.op], {"x": x}
    if node.op in _BINARY:
        return _BINARY[node.op], {"x": x, "y": y}
    return _OTHERS[node.op](node, *node.inputs, **node.attrs)
