"""The constants of a model: each stored once for all functions, and named after its source."""

from typing import Any

import jax.numpy as jnp
import numpy as np

from axnt._export.graph.node import Node
from axnt._export.graph.numerics import repeated
from axnt._export.passes.constants import name_of
from axnt._export.weights import Weights
from axnt._names import tensor_names
from axnt.coreai import _mlir

_LARGEST_INLINE = 16


class Constants:
    """Each method adds operations to the block that is being built."""

    def __init__(self) -> None:
        self._weights = Weights()
        self._data: dict[Any, Any] = {}

    def array(
        self, array: np.ndarray, source: Node | None = None, dtype: Any = None
    ) -> _mlir.Value:
        """`dtype` is one of four bits that the values fit in."""
        if array.size <= _LARGEST_INLINE and dtype is None:
            return _mlir.constant(_mlir.inline_data(array))
        array, identity = self._weights.shared(array)
        if (key := (identity, dtype)) not in self._data:
            (name,) = tensor_names([(source and name_of(source)) or ["constant"]])
            self._data[key] = _mlir.named_data(array.astype(dtype or array.dtype, copy=False), name)
        return _mlir.constant(self._data[key])

    def node(self, node: Node) -> _mlir.Value:
        return self.array(self._weights.value(node), node)

    def filled(self, shape: Any, value: Any, dtype: Any) -> _mlir.Value:
        return _mlir.constant(_mlir.filled_data(shape, np.array(value, dtype)))

    def dequantised(self, node: Node) -> _mlir.Value:
        """Core AI computes `scales * (codes - zero_points) + shifts`."""
        codes, scales, offsets = map(self._weights.value, node.inputs)
        blocks = tuple(map(int, np.lcm(scales.shape, offsets.shape)))

        small = jnp.int4 if codes.dtype.kind == "i" else jnp.uint4
        limits, is_whole = jnp.iinfo(small), (offsets == np.rint(offsets)).all()
        fits = limits.min <= codes.min() and codes.max() <= limits.max
        dtype = small if fits else codes.dtype
        limits = jnp.iinfo(dtype)
        zero_points, shifts = self.filled(blocks, 0, dtype), self.filled(blocks, 0, node.dtype)
        if (
            offsets.any()
            and is_whole
            and limits.min <= offsets.min() <= offsets.max() <= limits.max
        ):
            zero_points = self.array(repeated(offsets, blocks).astype(codes.dtype), dtype=dtype)
        elif offsets.any():
            shifts = self.array(-repeated(offsets, blocks) * repeated(scales, blocks))
        operands = (
            self.array(codes, node.inputs[0], dtype),
            self.array(repeated(scales, blocks), node.inputs[1]),
        )
        kind = _mlir.tensor_type(node.shape, node.dtype)
        return _mlir.operation("blockwise_shift_scale", [*operands, zero_points, shifts], kind)
