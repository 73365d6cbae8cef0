"""The values of a package's constants."""

import collections
import zlib
from typing import Any

import numpy as np

from axnt._export.graph.node import Node
from axnt._export.graph.program import value_of

_SAMPLES = 1024


class Weights:
    """Computes each constant once, and gives equal ones one place in the package."""

    def __init__(self) -> None:
        self._by_node: dict[Node, np.ndarray] = {}
        self._by_sample: dict[Any, list[np.ndarray]] = collections.defaultdict(list)

    def value(self, node: Node) -> np.ndarray:
        if node not in self._by_node:
            self._by_node[node] = value_of(node)
        return self._by_node[node]

    def shared(self, array: np.ndarray) -> tuple[np.ndarray, str]:
        sample = array.flat[:: max(array.size // _SAMPLES, 1)].tobytes()
        key = f"{array.dtype}{array.dtype.metadata}{array.shape}{zlib.crc32(sample)}"
        alike, bits = self._by_sample[key], f"u{array.itemsize}"
        for i, other in enumerate(alike):
            if other is array or np.array_equal(other.view(bits), array.view(bits)):
                return other, f"{key}-{i}"
        array = array.view()
        array.flags.writeable = False
        alike.append(array)
        return array, f"{key}-{len(alike) - 1}"
