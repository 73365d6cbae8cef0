"""The constants of a model: each stored once for all functions, and named after its source."""

import collections
import functools
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np

from axnt._export.graph.node import Node
from axnt._export.graph.numerics import repeated
from axnt._export.graph.program import value_of
from axnt._export.passes.constants import name_of
from axnt._export.weights import contiguous, fingerprint
from axnt._names import tensor_names
from axnt.coreai import _mlir
from axnt.coreai._deferred import Deferred

_LARGEST_INLINE = 16
_LARGEST_HELD = 2**16  # In bytes. A larger constant that has to be computed is deferred.
_SAMPLES = 4096

# Adds a constant to the block that is being built.
Maker = Callable[[], _mlir.Value]


def _maker(data: Any) -> Maker:
    return functools.partial(_mlir.constant, data)


def _name(source: Node) -> str:
    return tensor_names([name_of(source) or ["constant"]])[0]


def _fits(values: np.ndarray, dtype: Any) -> bool:
    limits = jnp.iinfo(dtype)
    return limits.min <= values.min() and values.max() <= limits.max


class Constants:
    def __init__(self) -> None:
        self.deferred = Deferred()
        self._by_node: dict[Node, list[Maker]] = {}
        self._by_content: dict[str, Maker] = {}
        self._by_glance: dict[Any, list[Node]] = collections.defaultdict(list)
        self._fingerprint = functools.cache(lambda node: fingerprint(value_of(node)))

    def emit(self, node: Node) -> _mlir.Value:
        """Adds a "constant", "stored" or "dequantise" node to the block that is being built."""
        is_compressed = node.op == "dequantise"
        if node not in self._by_node:
            self._by_node[node] = self._compressed(node) if is_compressed else [self._plain(node)]
        values = [make() for make in self._by_node[node]]
        if not is_compressed:
            return values[0]
        kind = _mlir.tensor_type(node.shape, node.dtype)
        return _mlir.operation("blockwise_shift_scale", values, kind)

    def _plain(self, node: Node) -> Maker:
        array = value_of(node)
        if array.nbytes <= _LARGEST_HELD:
            return self._data(array, node)
        # Hashing every weight whole would take an eighth of the export, and few look alike.
        glance = array.shape, fingerprint(array.flat[:: array.size // _SAMPLES])
        for other in self._by_glance[glance]:
            if self._fingerprint(other) == self._fingerprint(node):
                return self._by_node[other][0]
        self._by_glance[glance].append(node)
        is_jax_buffer = array.flags.c_contiguous and not array.flags.writeable
        if is_jax_buffer:
            return _maker(_mlir.named_data(array, _name(node)))
        return self.deferred.add(node, _name(node))

    def _data(self, array: np.ndarray, source: Node) -> Maker:
        if array.size <= _LARGEST_INLINE and array.dtype not in _mlir.NIBBLES:
            return _maker(_mlir.inline_data(array))
        array = contiguous(array)
        if (identity := fingerprint(array)) not in self._by_content:
            self._by_content[identity] = _maker(_mlir.named_data(array, _name(source)))
        return self._by_content[identity]

    def _compressed(self, node: Node) -> list[Maker]:
        """The operands of Core AI's `(codes - zero_points) * scales + shifts`, in its order."""
        codes, scales, offsets = map(value_of, node.inputs)
        blocks = np.lcm(scales.shape, offsets.shape).tolist()
        nibble = jnp.int4 if codes.dtype.kind == "i" else jnp.uint4
        dtype = nibble if _fits(codes, nibble) else codes.dtype
        scales = repeated(scales, blocks)
        zero_points, shifts = (
            _maker(_mlir.filled_data(blocks, np.zeros((), x))) for x in (dtype, node.dtype)
        )
        if offsets.any():
            offsets = repeated(offsets, blocks)
            if _fits(offsets, dtype) and (offsets == np.rint(offsets)).all():
                zero_points = self._data(offsets.astype(dtype), node.inputs[2])
            else:
                shifts = self._data(-offsets * scales, node.inputs[2])
        data = self._data(codes.astype(dtype, copy=False), node.inputs[0])
        return [data, self._data(scales, node.inputs[1]), zero_points, shifts]
