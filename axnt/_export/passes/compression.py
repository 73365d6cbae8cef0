"""Keeps codes times scales as a `dequantise`, and finds the weights that `weights=` applies to."""

import math
from collections.abc import Iterator, Sequence

from axnt._export.graph.node import Node, cast, full, known, make, reshape, scalar
from axnt._export.graph.numerics import MOVEMENTS, is_float, is_integer
from axnt._export.graph.program import Graph, all_nodes, rewrite, users
from axnt._export.graph.shapes import sliced, transpose

_MOST_AXES = 5


def dequantise(codes: Node, scales: Node, offsets: Node | None = None) -> Node:
    offsets = offsets or full([1] * codes.ndim, 0, scales.dtype)
    return make("dequantise", [codes, scales, offsets], codes.shape, scales.dtype)


def with_dtype(node: Node, dtype: object) -> Node:
    codes, scales, offsets = node.inputs
    return dequantise(codes, cast(scales, dtype), cast(offsets, dtype))


def _blocks_after_reshape(
    shape: Sequence[int], blocks: Sequence[int], new: Sequence[int]
) -> list[int] | None:
    """How many blocks each new axis has, if each is still a run of equal blocks."""
    # The old axes in pieces, from the last: its length, and whether the scale changes along it.
    pieces = [
        (length, varies)
        for size, count in zip(shape[::-1], blocks[::-1])
        for length, varies in ((size // count, False), (count, True))
        if length > 1
    ]
    counts = []
    for size in new:
        count, is_in_block = 1, False
        while size > 1:
            length, varies = pieces.pop()
            while pieces and pieces[-1][1] == varies:
                length *= pieces.pop()[0]
            used = min(size, length)
            if size % used or length % used or (varies and is_in_block):
                return None
            count, is_in_block, size = count * (used if varies else 1), not varies, size // used
            pieces += [(length // used, varies)] if length > used else []
        counts.append(count)
    return counts


def _rearranged(node: Node, codes: Node, part: Node) -> Node | None:
    """The scales or offsets that go with the codes after `node` has moved those."""
    if node.op == "transpose":
        return transpose(part, node.attrs["order"])
    if node.op == "reshape":
        blocks = _blocks_after_reshape(codes.shape, part.shape, node.shape)
        return None if blocks is None else reshape(part, blocks)
    ranges = []
    for (start, stop, step), size, count in zip(node.attrs["ranges"], codes.shape, part.shape):
        block = size // count
        if count > 1 and block > 1 and (step != 1 or start % block or stop % block):
            return None
        ranges.append((0, 1, 1) if count == 1 else (start // block, stop // block, step))
    return sliced(part, ranges)


def _absorb(node: Node, compressed: Node, other: Node) -> Node | None:
    codes, scales, offsets = compressed.inputs
    if not other.fixed or other.size >= codes.size or node.shape != codes.shape:
        return None
    if any(m != n and 1 not in (m, n) for m, n in zip(scales.shape, other.shape)):
        return None
    if node.op in ("sub", "add") and scalar(scales) == 1:
        return dequantise(codes, scales, offsets + other if node.op == "sub" else offsets - other)
    if node.op in ("mul", "div"):
        return dequantise(codes, scales * other if node.op == "mul" else scales / other, offsets)
    return None


def _keep_codes(node: Node, inputs: list[Node]) -> Node | None:
    if not node.inputs or not node.fixed:
        return None
    x = inputs[0]
    if node.op == "cast" and is_float(node.dtype):
        is_codes = is_integer(x.dtype) and x.dtype.itemsize == 1 and x.op != "broadcast"
        if is_codes and 1 < x.ndim <= _MOST_AXES and known(x) is None:
            return dequantise(x, full([1] * x.ndim, 1, node.dtype))
        return with_dtype(x, node.dtype) if x.op == "dequantise" else None
    if node.op in ("mul", "add") and x.op != "dequantise":
        x, inputs = inputs[1], inputs[::-1]
    if x.op != "dequantise":
        return None
    if node.op == "round_mantissa":
        return x
    if node.op in ("reshape", "transpose", "slice"):
        scales, offsets = (_rearranged(node, x.inputs[0], part) for part in x.inputs[1:])
        if scales is None or offsets is None:
            return None
        codes = make(node.op, x.inputs[:1], node.shape, x.inputs[0].dtype, **node.attrs)
        return dequantise(codes, scales, offsets)
    return _absorb(node, x, inputs[1]) if len(inputs) == 2 else None


def keep_codes(graph: Graph, replaced: dict[Node, Node]) -> Graph:
    """`replaced` gives what takes the place of each weight that the export quantises itself."""
    return rewrite(graph, lambda node, inputs: replaced.get(node) or _keep_codes(node, inputs))


def _summed_axis(user: Node, x: Node) -> int | None:
    """The axis of `x` that a product sums over."""
    if user.op == "matmul":
        is_last = user.attrs["flip_y"] if x is user.inputs[1] else not user.attrs["flip_x"]
        return x.ndim - (1 if is_last else 2)
    if user.op in ("conv", "conv_transpose") and x is user.inputs[1]:
        return 1 if user.op == "conv" else 0
    return None


def _axis_before(node: Node, axis: int) -> int:
    """Where an axis of a moved array was before."""
    before = node.inputs[0]
    if node.op == "transpose":
        return node.attrs["order"][axis]
    if node.op not in ("reshape", "take"):
        return axis
    later = math.prod(node.shape[axis + 1 :])
    ends = [i for i in range(before.ndim) if math.prod(before.shape[i + 1 :]) == later]
    return ends[0] if ends else before.ndim - 1


def product_weights(graph: Graph) -> dict[Node, int]:
    """The weights that only products and embeddings use, and the axis to lay blocks along."""
    nodes = list(all_nodes(graph))
    uses = users(nodes)

    def is_passed_on(user: Node, x: Node) -> bool:
        if user.op in MOVEMENTS or user.op in ("cast", "round_mantissa"):
            return user.op == "concat" or x is user.inputs[0]
        # A lookup fills what is out of range with NaN, and many models scale their embeddings.
        is_scaled = user.op in ("mul", "div") and any(map(scalar, user.inputs))
        return not x.fixed and (user.op == "select" or is_scaled)

    def axes(x: Node) -> Iterator[int | None]:
        """For each use of `x`, the axis that it asks for, or None if it is no layer's."""
        if x in graph.results:
            yield None if x.fixed else x.ndim - 1
        for user in uses[x]:
            if (axis := _summed_axis(user, x)) is not None:
                yield axis
            elif is_passed_on(user, x):
                yield from (a if a is None else _axis_before(user, a) for a in axes(user))
            elif x.fixed:
                yield None
            elif user.op in ("add", "sub", "reduce", "conv", "loop") or user.inputs == (x, x):
                yield x.ndim - 1  # Rows that are only multiplied in, as RoPE's, are no embedding.

    weights = [x for x in nodes if x.op == "weight" and x.ndim > 1 and is_float(x.dtype)]
    wanted = {x: list(axes(x)) for x in weights}
    return {x: max(asked) for x, asked in wanted.items() if asked and None not in asked}  # type: ignore[type-var,misc]
