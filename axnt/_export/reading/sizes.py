"""Symbolic sizes. StableHLO computes them as tensors, and a graph keeps JAX's expressions."""

import bisect
import operator
from collections.abc import Callable, Iterable
from typing import Any

import jax

from axnt._export.graph.node import Node, reshape, scalar
from axnt._export.graph.shapes import cut

# JAX corrects a division for signs with a `select`. Python's division needs no correction.
_ARITHMETIC: dict[str, Callable[..., Any]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "div": operator.floordiv,
    "rem": operator.mod,
    "neg": operator.neg,
    "max": jax.core.max_dim,
    "min": jax.core.min_dim,
}


def size_of(x: Node) -> Any:
    if x.op == "dimension":
        return x.attrs["size"]
    if x.op in ("reshape", "cast", "select"):
        return size_of(x.inputs[-1])
    return scalar(x) if x.op == "constant" else _ARITHMETIC[x.op](*map(size_of, x.inputs))


def sizes_in(vector: Node) -> tuple[Any, ...]:
    return tuple(size_of(reshape(cut(vector, 0, i, i + 1), ())) for i in range(vector.size))


def holds(test: Callable[[], Any]) -> bool:
    try:
        return bool(test())
    except jax.errors.InconclusiveDimensionOperation:
        return False


def _limits(size: Any) -> tuple[int, int]:
    candidates = range(2**31 - 1)
    least = bisect.bisect(candidates, False, key=lambda n: not holds(lambda: size >= n)) - 1
    return least, bisect.bisect(candidates, False, key=lambda n: holds(lambda: size <= n))


def size_limits(inputs: Iterable[Any]) -> dict[str, Any]:
    """The range that its constraints leave to each variable."""
    sizes = (size for x in inputs for size in x.shape if jax.export.is_symbolic_dim(size))
    return {str(size): _limits(size) for size in sizes}
