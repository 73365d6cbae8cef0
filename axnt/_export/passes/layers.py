"""Recognises the layers that targets have kernels for. Attention is left unfused, on purpose.

| Operation | Inputs | Attributes |
|---|---|---|
| `linear` | x, a weight of shape (out, in), a bias | `precise` |
| `layer_norm` | x, a gain, a bias | `axes`, `epsilon` |
| `rms_norm` | x, a gain | `axes`, `epsilon` |
| `softmax` | x | `axis` |
| `silu`, `gelu` | x | for `gelu`, `mode` |
"""

import collections
import math

from axnt._export.graph.node import Node, broadcast, full, is_symbolic, make, reshape, scalar
from axnt._export.graph.numerics import is_float
from axnt._export.graph.program import CONTROL, Graph, all_nodes, rebuild, rewrite, users
from axnt._export.graph.shapes import transpose
from axnt._export.passes.activations import Activations

NORMS = ("layer_norm", "rms_norm")
_ROOTS = {"sqrt": 0.5, "rsqrt": -0.5}
_DEEPEST_PRODUCT = 5


def _factors(node: Node, whole: Node | None = None) -> tuple[float, dict[Node, float]]:
    """A product, however it is grouped, as a number and powers. `whole` is not split."""
    coefficient = 1.0
    powers: dict[Node, float] = collections.defaultdict(float)
    pending = [(node, 1.0, _DEEPEST_PRODUCT)]
    while pending:
        x, power, depth = pending.pop()
        op = x.op if depth and x is not whole and not x.fixed else None
        if (number := scalar(x)) is not None and 0 < number < math.inf:
            coefficient *= number**power
        elif op in ("mul", "div"):
            signs = power, power if op == "mul" else -power
            pending += [(each, sign, depth - 1) for each, sign in zip(x.inputs, signs)]
        elif op in _ROOTS:
            pending.append((x.inputs[0], power * _ROOTS[op], depth - 1))
        elif op == "pow" and scalar(x.inputs[1]) in (0.5, -0.5, -1, 2):
            pending.append((x.inputs[0], power * scalar(x.inputs[1]), depth - 1))
        else:
            powers[x] += power
    return coefficient, powers


def _scaled_sum(node: Node) -> tuple[Node, tuple[int, ...], float] | None:
    """`x`, `axes` and `scale`, if `node` is `scale * mean(x, axes)`."""
    coefficient, powers = _factors(node)
    total, *others = powers or [node]
    if others or powers[total] != 1 or total.op != "reduce" or total.attrs["kind"] != "add":
        return None
    (x,), axes = total.inputs, total.attrs["axes"]
    count = math.prod(x.shape[axis] for axis in axes)
    return None if is_symbolic([count]) else (x, axes, coefficient * count)


def _is_one(scale: float) -> bool:
    return math.isclose(scale, 1, rel_tol=1e-6)


def _is_mean(node: Node, x: Node, axes: tuple[int, ...]) -> bool:
    found = _scaled_sum(node)
    return found is not None and found[:2] == (x, axes) and _is_one(found[2])


def _squared(node: Node) -> Node | None:
    is_product = node.op == "mul" and node.inputs[0] is node.inputs[1]
    return (
        node.inputs[0] if is_product or (node.op == "pow" and scalar(node.inputs[1]) == 2) else None
    )


def _without(node: Node, op: str) -> tuple[Node, float]:
    """Splits `op(x, number)` in two. Any other node counts as having the number 0."""
    for x, other in (node.inputs, node.inputs[::-1]) if node.op == op else ():
        if (number := scalar(other)) is not None:
            return x, number
    return node, 0.0


def _norm(op: str, x: Node, axes: tuple[int, ...], epsilon: float) -> Node:
    shape = [size if axis in axes else 1 for axis, size in enumerate(x.shape)]
    affine = [full(shape, 1, x.dtype), full(shape, 0, x.dtype)][: 2 if op == "layer_norm" else 1]
    return make(op, [x, *affine], x.shape, x.dtype, axes=axes, epsilon=epsilon)


def _normalised(spread: Node) -> tuple[Node, Node, float] | None:
    """For a variance plus epsilon: what is divided by its root, the norm, and a scale."""
    variance, epsilon = _without(spread, "add")
    variance, floor = _without(variance, "max")
    moment, mean = variance, None
    if variance.op == "sub":  # The mean of squares, less the square of the mean.
        moment, mean = variance.inputs[0], _squared(variance.inputs[1])
    found = _scaled_sum(moment)
    if floor or epsilon < 0 or found is None or (x := _squared(found[0])) is None:
        return None
    _, axes, scale = found
    if variance.op == "sub":
        if mean is None or not (_is_one(scale) and _is_mean(mean, x, axes)):
            return None
        return x - mean, _norm("layer_norm", x, axes, epsilon), 1.0
    scale = 1.0 if _is_one(scale) else scale
    if x.op == "sub" and _is_mean(x.inputs[1], x.inputs[0], axes):
        return x, _norm("layer_norm", x.inputs[0], axes, epsilon / scale), scale**-0.5
    return x, _norm("rms_norm", x, axes, epsilon / scale), scale**-0.5


def _is_row_statistic(x: Node, axis: int) -> bool:
    source = x.inputs[0] if x.op == "reshape" else x
    return source.op == "reduce" and x.ndim > axis and x.shape[axis] == 1


def _softmax(total: Node) -> tuple[Node, Node, float] | None:
    """As `_normalised`, if `total` is a sum of exponentials."""
    if total.op != "reduce" or total.attrs["kind"] != "add" or total.inputs[0].op != "exp":
        return None
    (x,), (axis, *others) = total.inputs[0].inputs, total.attrs["axes"]
    if others:
        return None
    if x.op == "sub" and x.inputs[0].shape == x.shape and _is_row_statistic(x.inputs[1], axis):
        x = x.inputs[0]  # A shift changes nothing.
    return total.inputs[0], make("softmax", [x], x.shape, x.dtype, axis=axis), 1.0


def _quotient(node: Node) -> Node | None:
    """A product in which something is divided by its own spread or sum."""
    for divisor, power in _factors(node)[1].items():
        found = (
            _normalised(divisor) if power == -0.5 else _softmax(divisor) if power == -1 else None
        )
        if found is None:
            continue
        dividend, layer, scale = found
        coefficient, powers = _factors(node, dividend)
        if powers.pop(dividend, 0) == 1 and powers.pop(divisor, 0) == power:
            if set(powers.values()) - {1}:
                return None
            for factor in (*powers, full((), coefficient * scale, node.dtype)):
                layer = _with_affine("mul", layer, factor) or layer * factor
            return broadcast(layer, node.shape)
    return None


def _with_affine(op: str, layer: Node, term: Node) -> Node | None:
    """Takes a constant gain or bias into the layer before it."""
    if not term.fixed or layer.op not in (*NORMS, "linear"):
        return None
    x, weight, *bias = layer.inputs
    like = weight if layer.op in NORMS else reshape(bias[0], (*[1] * (x.ndim - 1), bias[0].size))
    if term.ndim > like.ndim or any(n not in (1, m) for n, m in zip(term.shape, like.shape)):
        return None
    if op == "mul" and layer.op in NORMS:
        inputs = [x, weight * term, *(each if scalar(each) == 0 else each * term for each in bias)]
    elif op == "add" and bias:
        inputs = [x, weight, reshape(reshape(bias[0], like.shape) + term, bias[0].shape)]
    else:
        return None
    return make(layer.op, inputs, layer.shape, layer.dtype, **layer.attrs)


def _linear(node: Node) -> Node | None:
    x, y = node.inputs
    if node.ndim != 2 or x.fixed == y.fixed or not is_float(node.dtype):
        return None
    rows = transpose(x, [1, 0]) if node.attrs["flip_x"] else x
    columns = y if node.attrs["flip_y"] else transpose(y, [1, 0])
    rows, weight = (rows, columns) if y.fixed else (columns, rows)
    outputs, inputs = weight.shape
    flat = rows.shape[0], outputs
    if rows.op == "reshape" and rows.inputs[0].ndim <= 3 and rows.inputs[0].shape[-1:] == (inputs,):
        (rows,) = rows.inputs
    operands = [rows, weight, full([outputs], 0, node.dtype)]
    shape = (*rows.shape[:-1], outputs)
    product = reshape(
        make("linear", operands, shape, node.dtype, precise=node.attrs["precise"]), flat
    )
    return product if y.fixed else transpose(product, [1, 0])


def _affine(node: Node, layer: Node, term: Node) -> Node | None:
    """As `_with_affine`, also through a reshape that keeps a linear layer's last axis."""
    if layer.shape != node.shape:
        return None
    if layer.op == "reshape" and layer.inputs[0].shape[-1:] == layer.shape[-1:] == (term.size,):
        (layer,) = layer.inputs
        if layer.op != "linear" or term.shape[-1:] != (term.size,):
            return None
        term = reshape(term, (*[1] * (layer.ndim - 1), term.size))
    fused = _with_affine(node.op, layer, term)
    return None if fused is None else reshape(fused, node.shape)


def recognise_layers(graph: Graph, is_coarse: bool) -> Graph:
    activations, uses = Activations(is_coarse), users(all_nodes(graph))

    def is_private(x: Node) -> bool:
        """Whether fusing `x` into its user computes nothing twice."""
        has_one_use = len(uses[x]) == 1 and x not in graph.results
        return has_one_use and (x.op not in ("reshape", "transpose") or is_private(x.inputs[0]))

    def rule(old: Node, inputs: list[Node]) -> Node | None:
        if old.op in (*CONTROL, "result") or old.fixed:
            return None
        node = rebuild(old, inputs)
        if node.op == "matmul":
            return _linear(node) or node
        if node.op != old.op or node.fixed or not is_float(node.dtype):
            return node
        for i in (0, 1) if node.op in ("add", "mul") else ():
            if is_private(old.inputs[i]) and (fused := _affine(node, inputs[i], inputs[1 - i])):
                return fused
        fused = _quotient(node) if node.op in ("mul", "div") else None
        return fused or activations.recognise(node) or node

    return rewrite(graph, rule)
