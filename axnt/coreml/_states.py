"""Wraps a graph in the decoding and encoding of its state."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from axnt._export.graph.node import (
    BOOL,
    FLOAT16,
    Node,
    broadcast,
    cast,
    constant,
    full,
    reshape,
    select,
)
from axnt._export.graph.numerics import MOVEMENTS
from axnt._export.graph.program import Graph, inline, rebuild, walk
from axnt._export.graph.shapes import concat, cut
from axnt._export.program import Stored
from axnt.coreml._encodings import ENCODINGS, encode
from axnt.coreml._layout import Layout, Leaf, stored_dtype


class _Held(NamedTuple):
    """A leaf, and what one function does with it."""

    leaf: Leaf
    parameter: Node
    result: Node
    default: np.ndarray
    writers: tuple[str, ...]


class _Encoded(NamedTuple):
    encoding: str
    parts: list[Node]

    def decoded(self, dtype: np.dtype) -> Node:
        return from_number(ENCODINGS[self.encoding].decode(self.parts), dtype)


def from_number(x: Node, dtype: np.dtype) -> Node:
    return x > 0 if dtype == BOOL else cast(x, dtype)


def _moved_operands(node: Node) -> Sequence[int]:
    """The positions of the inputs whose elements `node` passes on as they are."""
    if node.op == "concat":
        return range(len(node.inputs))
    if node.op == "put":
        return (0, 2) if node.attrs["mode"] == "set" else ()
    if node.op in MOVEMENTS and node.op != "pad":
        return (0,)
    return (1, 2) if node.op == "select" else ()


class _Coder:
    def __init__(self, tensors: Mapping[str, Node]) -> None:
        self.tensors = tensors
        self.encoded: dict[Node, _Encoded] = {}  # The nodes that are at hand in encoded form.
        self.destinations: dict[Node, str] = {}  # The encoding of the leaf that a node ends up in.

    def started(self, leaf: Leaf) -> Node:
        flags = self.tensors[str(leaf.flag)]
        return reshape(cut(flags, 0, leaf.flag_offset, leaf.flag_offset + 1), ()) > 0

    def load_large(self, held: _Held) -> Node:
        leaf, x = held.leaf, held.parameter
        parts = [reshape(self.tensors[name], x.shape) for name in leaf.tensors]
        if leaf.flag:
            defaults = encode(leaf.encoding, constant(held.default, x.dtype))
            parts = [select(self.started(leaf), *pair) for pair in zip(parts, defaults)]
        self.encoded[x] = _Encoded(leaf.encoding, parts)
        on_the_way = walk([held.result], lambda node: not _moved_operands(node))
        self.destinations.update(dict.fromkeys(on_the_way, leaf.encoding))
        return self.encoded[x].decoded(x.dtype)

    def load_shared(self, group: Sequence[_Held]) -> list[Node]:
        first, xs = group[0].leaf, [held.parameter for held in group]
        width, shared = sum(x.size for x in xs), self.tensors[first.tensors[0]]
        parts = [cut(shared, 0, start, start + width) for start in first.offsets or ()]
        flat = ENCODINGS[first.encoding].decode(parts)
        if flagged := [held.leaf for held in group if held.leaf.flag]:
            defaults = [x.default.ravel().astype(stored_dtype(x.default.dtype)) for x in group]
            start = constant(np.concatenate(defaults), flat.dtype)
            flat = select(self.started(flagged[0]), flat, start)
        ends = itertools.accumulate(x.size for x in xs)
        pieces = [reshape(cut(flat, 0, end - x.size, end), x.shape) for x, end in zip(xs, ends)]
        return [from_number(piece, x.dtype) for x, piece in zip(xs, pieces)]

    def keep_encoded(self, node: Node, inputs: list[Node]) -> Node | None:
        """Writes rows into a cache, and takes rows from it, without coding the rest of it."""
        moved = {i: self.encoded.get(node.inputs[i]) for i in _moved_operands(node)}
        encodings = {x.encoding for x in moved.values() if x}
        if len(encodings) != 1 or node.dtype == FLOAT16:
            return None
        (encoding,) = encodings
        only_takes = len(moved) == 1 and node.size <= inputs[0].size
        if not (only_takes or self.destinations.get(node) == encoding):
            return None
        operands = [[x] * len(ENCODINGS[encoding].parts) for x in inputs]
        for i, x in moved.items():
            operands[i] = x.parts if x else encode(encoding, inputs[i])
        parts = [broadcast(rebuild(node, each), node.shape) for each in zip(*operands)]
        self.encoded[node] = _Encoded(encoding, parts)
        return self.encoded[node].decoded(node.dtype)

    def store_large(self, held: _Held, new: Node) -> dict[str, Node]:
        leaf, known = held.leaf, self.encoded.get(held.result)
        parts = (
            known.parts if known and known.encoding == leaf.encoding else encode(leaf.encoding, new)
        )
        return {name: reshape(x, self.tensors[name].shape) for name, x in zip(leaf.tensors, parts)}


def _store_shared(first: Leaf, new: Sequence[Node]) -> dict[int, Node]:
    """The parts of a group of leaves, by where each begins in the shared tensor."""
    flat = [reshape(x, [x.size]) for x in new]
    if len(first.tensors) == 1:  # float16 and 8-bit integers lie together.
        flat = [cast(x, FLOAT16) for x in flat]
    return dict(zip(first.offsets or (), encode(first.encoding, concat(flat, 0))))


def with_state(
    name: str,
    graph: Graph,
    state: Sequence[Stored],
    layout: Layout,
    tensors: Mapping[str, Node],
    inputs: Sequence[Node],
) -> tuple[dict[str, Node], list[Node]]:
    """The new value of each state tensor that the function writes, and its outputs."""
    leaves = [
        _Held(leaf, x, result, each.defaults.get(name, leaf.default_array()), each.writers)
        for leaf, each, x, result in zip(layout.leaves, state, graph.parameters, graph.results)
    ]
    large = [held for held in leaves if held.leaf.offsets is None]
    groups: dict[Any, list[_Held]] = {}
    for held in leaves:
        if held.leaf.offsets is not None:
            groups.setdefault((held.leaf.encoding, held.writers), []).append(held)

    coder = _Coder(tensors)
    loaded = {held.parameter: coder.load_large(held) for held in large}
    for group in groups.values():
        loaded.update(zip((held.parameter for held in group), coder.load_shared(group)))
    results = inline(graph, [*(loaded[x.parameter] for x in leaves), *inputs], coder.keep_encoded)
    new = dict(zip(graph.results, results))

    written: dict[str, Node] = {}
    for held in large:
        if name in held.writers:
            written |= coder.store_large(held, new[held.result])
    flags = {x.leaf.flag_offset for x in leaves if x.leaf.flag and name in x.writers}
    pieces = dict.fromkeys(flags, full([1], 1, FLOAT16))
    for (_, writers), group in groups.items():
        if name in writers:
            pieces |= _store_shared(group[0].leaf, [new[held.result] for held in group])
    if pieces:
        (shared,) = layout.shared
        written[shared] = _overwritten(tensors[shared], pieces, _used_length(layout))
    return written, results[len(state) :]


def _used_length(layout: Layout) -> int:
    ends = [leaf.offsets[-1] + leaf.size for leaf in layout.leaves if leaf.offsets]
    return max(ends + [leaf.flag_offset + 1 for leaf in layout.leaves if leaf.flag])


def _overwritten(old: Node, pieces: Mapping[int, Node], used: int) -> Node:
    parts, end = [], 0
    for start, piece in sorted(pieces.items()):
        parts += [cut(old, 0, end, start), piece]
        end = start + piece.size
    return concat([*parts, cut(old, 0, end, used), full([old.size - used], 0, FLOAT16)], 0)
