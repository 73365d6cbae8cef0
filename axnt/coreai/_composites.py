"""The layers that Apple's compiler knows by name, and may have kernels for."""

import functools
import math
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

from axnt._export.graph.node import (
    FLOAT32,
    Node,
    apply,
    broadcast,
    cast,
    is_symbolic,
    make,
    reshape,
    unbroadcast,
)
from axnt._export.graph.program import Graph, all_nodes, rebuild, rewrite, users
from axnt._export.graph.shapes import concat, cut, matmul
from axnt._export.passes import attention, rotary
from axnt._export.passes.layers import NORMS
from axnt.coreai._products import product


class Composite(NamedTuple):
    """The names are Apple's. `body` computes it from its inputs and attributes, on any hardware."""

    name: str
    input_names: tuple[str, ...]
    attributes: tuple[tuple[str, Any], ...]
    body: Callable[..., Node]


def _call(name: str, inputs: dict[str, Node], body: Callable[..., Node], **attributes: Any) -> Node:
    """Its result has the type of its first input."""
    composite = Composite(name, tuple(inputs), tuple(attributes.items()), body)
    first, *others = inputs.values()
    return make("composite", [first, *others], first.shape, first.dtype, composite=composite)


def _normalised(x: Node, gain: Node, bias: Node | None = None, *, axes: Any, eps: float) -> Node:
    """A layer norm, or without a bias an RMS norm. In float32 its squares do not overflow."""
    axes = (x.ndim + axes,) if isinstance(axes, int) else axes
    shape = [1 if axis in axes else size for axis, size in enumerate(x.shape)]

    def mean(y: Node) -> Node:
        return make("reduce", [y], shape, FLOAT32, kind="mean", axes=axes)

    y = cast(x, FLOAT32)
    y = y if bias is None else y - mean(y)
    y = cast(y * apply("rsqrt", mean(y * y) + eps), x.dtype) * gain
    return y if bias is None else y + bias


def _norm(node: Node, inputs: Sequence[Node]) -> Node:
    """A composite, if the norm is over the last axes as Apple's kernels are."""
    (x, *affine), axes, eps = inputs, node.attrs["axes"], float(node.attrs["epsilon"])
    count = len(axes) if node.op == "layer_norm" else 1
    is_last = axes == tuple(range(x.ndim - count, x.ndim)) and not is_symbolic(x.shape[-count:])
    if not is_last or x.fixed:
        return _normalised(*inputs, axes=axes, eps=eps)
    names = ("gamma", "beta") if node.op == "layer_norm" else ("scale",)
    named = {name: reshape(each, x.shape[-count:]) for name, each in zip(names, affine)}
    axes = tuple(map(int, axes)) if node.op == "layer_norm" else -1
    return _call(node.op, {"input": x, **named}, _normalised, axes=axes, eps=eps)


def _in_four_axes(x: Node) -> Node:
    """As `(batch, heads, tokens, width)`."""
    *batch, heads, tokens, width = (1, 1, *x.shape)
    return reshape(x, (math.prod(batch), heads, tokens, width))


def _per_token(x: Node, shape: Sequence[int]) -> Node:
    """`x` for an array of that shape, with no copy for each batch or head that shares it."""
    whole = _in_four_axes(broadcast(x, shape))
    batch, heads, *_ = (*unbroadcast(whole).shape, 1, 1)
    return broadcast(unbroadcast(whole), (batch, heads, *whole.shape[2:]))


def _attended(query: Node, key: Node, value: Node, *mask: Node, scale: float, **_: Any) -> Node:
    scores = sum(mask, product(query * scale, key, flip_x=False, flip_y=True, precise=False))
    return matmul(make("softmax", [scores], scores.shape, scores.dtype, axis=3), value)


def _attention(found: attention.Attention) -> Node:
    query, key, value = map(_in_four_axes, (found.query, found.key, found.value))
    inputs = {"query": query, "key": key, "value": value}
    if found.bias is not None:  # For a bool mask Apple adds only -10,000.
        inputs["attn_mask"] = _per_token(found.bias, (*found.query.shape[:-1], key.shape[2]))
    attributes = {"scale": found.scale, "is_causal": False, "window_size": 0}
    result = _call("scaled_dot_product_attention", inputs, _attended, **attributes)
    return found.arranged(reshape(result, found.query.shape))


def _rotated(x: Node, cos: Node, sin: Node, **_: Any) -> Node:
    half = cos.shape[3]
    first, second = cut(x, 3, 0, half), cut(x, 3, half, 2 * half)
    return concat([first * cos - second * sin, second * cos + first * sin], 3)


def _rope(x: Node, cos: Node, sin: Node) -> Node:
    shape = (*x.shape[:-1], x.shape[-1] // 2)
    inputs = {
        "input": _in_four_axes(x),
        "cos": _per_token(cos, shape),
        "sin": _per_token(sin, shape),
    }
    attributes = {"scale": 1.0, "base": 1e4, "interleaved": False}  # The tables overrule two.
    return reshape(_call("rope", inputs, _rotated, **attributes), x.shape)


def _rule(shared: Collection[Node], node: Node, inputs: list[Node]) -> Node | None:
    if node.op in NORMS:
        return _norm(node, inputs)
    if node.op not in ("matmul", "add", "concat") or (new := rebuild(node, inputs)).fixed:
        return None
    # Scores that the step uses elsewhere too would be computed twice.
    if attention.match(node, shared) and (found := attention.match(new)):
        return _attention(found)
    return _rope(*rotation) if (rotation := rotary.match(new)) else None


def with_composites(graph: Graph) -> Graph:
    nodes = list(all_nodes(graph))
    graphs = [graph, *(inner for node in nodes for inner in node.attrs.get("graphs", ()))]
    shared = {x for x, each in users(nodes).items() if len(each) > 1}
    shared.update(x for each in graphs for x in each.results)
    return rewrite(graph, functools.partial(_rule, shared))
