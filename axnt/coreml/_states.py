"""Wraps a graph in the decoding and encoding of its state."""

from collections.abc import Mapping, Sequence
from typing import Any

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

Parts = list[Node]


def _decode(encoding: str, parts: Parts, dtype: np.dtype) -> Node:
    return parts[0] > 0 if dtype == BOOL else cast(ENCODINGS[encoding].decode(parts), dtype)


def _moved_operands(node: Node) -> Sequence[int]:
    """The positions of the inputs whose elements `node` passes on as they are."""
    if node.op == "concat":
        return range(len(node.inputs))
    if node.op == "put":
        return (0, 2) if node.attrs["mode"] == "set" else ()
    if node.op in MOVEMENTS and node.op != "pad":
        return (0,)
    return (1, 2) if node.op == "select" else ()


class _Function:
    def __init__(self, name: str, graph: Graph, tensors: Mapping[str, Node]) -> None:
        self.name, self.graph, self.tensors = name, graph, tensors
        # The nodes of `graph` that are at hand in encoded form, and the encoding of each.
        self.encoded: dict[Node, tuple[str, Parts]] = {}
        self.updates: set[Node] = set()

    def started(self, leaf: Leaf) -> Node:
        flags = self.tensors[str(leaf.flag)]
        return reshape(cut(flags, 0, leaf.flag_offset, leaf.flag_offset + 1), ()) > 0

    def default(self, each: Stored, dtype: np.dtype) -> Node:
        return constant(each.defaults.get(self.name, each.leaf.default_array()), dtype)

    def load_large(self, i: int, leaf: Leaf, each: Stored) -> Node:
        x, result = self.graph.parameters[i], self.graph.results[i]
        parts = [reshape(self.tensors[name], x.shape) for name in leaf.tensors]
        if leaf.flag:
            defaults = encode(leaf.encoding, self.default(each, x.dtype))
            parts = [select(self.started(leaf), *pair) for pair in zip(parts, defaults)]
        self.encoded[x] = leaf.encoding, parts
        self.updates.update(walk([result], lambda node: not _moved_operands(node)))
        return _decode(leaf.encoding, parts, x.dtype)

    def load_shared(self, group: Sequence[tuple[int, Leaf, Stored]]) -> list[Node]:
        _, first, _ = group[0]
        xs = [self.graph.parameters[i] for i, _, _ in group]
        width, shared = sum(x.size for x in xs), self.tensors[first.tensors[0]]
        parts = [cut(shared, 0, start, start + width) for start in first.offsets or ()]
        flat = ENCODINGS[first.encoding].decode(parts)
        if flagged := [leaf for _, leaf, _ in group if leaf.flag]:
            defaults = [
                each.defaults.get(self.name, each.leaf.default_array()) for *_, each in group
            ]
            joined = np.concatenate([x.ravel().astype(stored_dtype(x.dtype)) for x in defaults])
            flat = select(self.started(flagged[0]), flat, constant(joined, flat.dtype))
        ends = np.cumsum([x.size for x in xs]).tolist()
        pieces = [reshape(cut(flat, 0, end - x.size, end), x.shape) for x, end in zip(xs, ends)]
        return [
            piece > 0 if x.dtype == BOOL else cast(piece, x.dtype) for x, piece in zip(xs, pieces)
        ]

    def keep_encoded(self, node: Node, inputs: list[Node]) -> Node | None:
        """Writes rows into a cache, and takes rows from it, without coding the rest of it."""
        moved = _moved_operands(node)
        found = [self.encoded[node.inputs[i]] for i in moved if node.inputs[i] in self.encoded]
        is_worthwhile = node in self.updates or (len(moved) == 1 and node.size <= inputs[0].size)
        if not found or not is_worthwhile or len({encoding for encoding, _ in found}) > 1:
            return None
        encoding, parts = found[0]
        if node.dtype == FLOAT16:
            return None
        operands = [[x] * len(parts) for x in inputs]
        for i in moved:
            known = self.encoded.get(node.inputs[i])
            operands[i] = known[1] if known else encode(encoding, inputs[i])
        parts = [broadcast(rebuild(node, each), node.shape) for each in zip(*operands)]
        self.encoded[node] = encoding, parts
        return _decode(encoding, parts, node.dtype)


def with_state(
    name: str,
    graph: Graph,
    state: Sequence[Stored],
    layout: Layout,
    tensors: Mapping[str, Node],
    inputs: Sequence[Node],
) -> tuple[dict[str, Node], list[Node]]:
    """The new value of each state tensor that the function writes, and its outputs."""
    function = _Function(name, graph, tensors)
    groups: dict[Any, list[tuple[int, Leaf, Stored]]] = {}
    arguments: dict[int, Node] = {}
    for i, (leaf, each) in enumerate(zip(layout.leaves, state)):
        if leaf.offsets is None:
            arguments[i] = function.load_large(i, leaf, each)
        else:
            groups.setdefault((leaf.encoding, each.writers), []).append((i, leaf, each))
    for group in groups.values():
        arguments.update(zip([i for i, _, _ in group], function.load_shared(group)))
    results = inline(
        graph, [*(x for _, x in sorted(arguments.items())), *inputs], function.keep_encoded
    )

    written: dict[str, Node] = {}
    pieces: dict[int, Node] = {}  # What is written to the shared tensor, by where it begins.
    for i, (leaf, each) in enumerate(zip(layout.leaves, state)):
        if name in each.writers and leaf.flag:
            pieces[leaf.flag_offset] = full([1], 1, FLOAT16)
        if name in each.writers and leaf.offsets is None:
            encoding, parts = function.encoded.get(graph.results[i], ("", []))
            parts = parts if encoding == leaf.encoding else encode(leaf.encoding, results[i])
            written |= {n: reshape(x, tensors[n].shape) for n, x in zip(leaf.tensors, parts)}
    for (encoding, writers), group in groups.items():
        if name in writers:
            flat = [reshape(results[i], [leaf.size]) for i, leaf, _ in group]
            if len(ENCODINGS[encoding].parts) == 1:
                flat = [cast(x, FLOAT16) for x in flat]
            pieces.update(zip(group[0][1].offsets or (), encode(encoding, concat(flat, 0))))
    for shared in layout.shared if pieces else ():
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
