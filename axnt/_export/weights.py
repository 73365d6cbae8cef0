"""The values of a package's constants."""

import hashlib

import numpy as np

from axnt._export.graph.node import Node
from axnt._export.graph.program import value_of


def fingerprint(array: np.ndarray) -> str:
    """Equal for equal arrays, so that a package holds them once."""
    data = np.ascontiguousarray(array).reshape(-1).view(np.uint8).data
    digest = hashlib.sha1(data, usedforsecurity=False).hexdigest()
    return f"{array.dtype}{array.dtype.metadata}{array.shape}{digest}"


class Weights:
    """Computes each constant once, and gives equal ones one place in the package."""

    def __init__(self) -> None:
        self._by_node: dict[Node, np.ndarray] = {}
        self._by_content: dict[str, np.ndarray] = {}

    def value(self, node: Node) -> np.ndarray:
        if node not in self._by_node:
            self._by_node[node] = value_of(node)
        return self._by_node[node]

    def shared(self, array: np.ndarray) -> tuple[np.ndarray, str]:
        identity = fingerprint(array)
        return self._by_content.setdefault(identity, array), identity
