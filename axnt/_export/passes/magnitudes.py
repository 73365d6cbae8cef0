"""Estimates how large each value is, to tell which ones float16 cannot hold.

An activation is taken to be of ordinary size. What makes a value leave float16's range is
visible in the program: a constant, a square, an exponential, or an integer.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from axnt._export.graph.node import Node, bounds, is_symbolic, scalar, unbroadcast
from axnt._export.graph.numerics import MOVEMENTS, is_integer
from axnt._export.graph.program import value_of
from axnt._export.passes.accumulation import BOUNDED

PRODUCTS = ("matmul", "linear", "conv", "conv_transpose")

# All of these are powers of two.
_ORDINARY = 4.0
_LARGEST = math.log2(np.finfo(np.float16).max)
_SMALLEST = math.log2(np.finfo(np.float16).smallest_normal)
_FAINT = -8.0  # Most elements are well below the largest, and would lose their precision.
_BEYOND = 17.0


class Magnitude(NamedTuple):
    size: float = _ORDINARY
    floor: float | None = None  # What a constant keeps the value above, as an epsilon does.
    is_constant: bool = False

    @property
    def fits(self) -> bool:
        lowest = _SMALLEST if self.is_constant else _FAINT
        is_held = self.size == -math.inf or lowest <= self.size <= _LARGEST
        return is_held and (self.floor is None or self.floor >= _SMALLEST)


ORDINARY, UNBOUNDED = Magnitude(), Magnitude(31.0)


def _largest(x: np.ndarray) -> float:
    """The largest finite magnitude. Comparing bits is many times faster for 16-bit floats."""
    bits = x.view(f"u{x.itemsize}") & (2 ** (8 * x.itemsize - 1) - 1)
    infinity = np.array(np.inf, x.dtype).view(bits.dtype)
    largest = bits.max(initial=0)
    if largest >= infinity:
        largest = bits.max(initial=0, where=bits < infinity)
    return float(np.array(largest).view(x.dtype))


def of_array(x: np.ndarray) -> Magnitude:
    size = math.log2(largest) if (largest := _largest(x)) else -math.inf
    magnitude = Magnitude(size, is_constant=True)
    return magnitude._replace(size=0.0) if x.size > 1 and largest and magnitude.fits else magnitude


def of_constant(node: Node) -> Magnitude:
    while node.op in ("reshape", "transpose", "broadcast", "cast"):
        if not jnp.issubdtype(node.inputs[0].dtype, jnp.floating):
            break
        (node,) = node.inputs
    return of_constant(node.inputs[1]) if node.op == "dequantise" else of_array(value_of(node))


def _is_at_most_zero(x: Node) -> bool:
    x = unbroadcast(x)
    if x.op == "select":  # How ELU guards its exponential.
        test, first, second = x.inputs
        is_positive = test.op in ("gt", "ge") and scalar(test.inputs[1]) == 0
        return is_positive and scalar(first) == 0 and second is test.inputs[0]
    if x.op == "sub":
        return x.inputs[1].attrs.get("kind") == "max" and x.inputs[1].inputs[0] is x.inputs[0]
    return (x.op == "min" and 0 in map(scalar, x.inputs)) or (
        x.op == "neg" and x.inputs[0].op == "abs"
    )


def _power(x: Magnitude, exponent: float) -> Magnitude:
    if exponent < 0:
        return Magnitude(_ORDINARY + (0 if x.floor is None else max(x.floor * exponent, 0)))
    size = max(x.size * exponent, _BEYOND) if exponent > 1 else x.size * exponent
    return Magnitude(size, None if x.floor is None else x.floor * exponent)


def _product(x: Magnitude, y: Magnitude) -> Magnitude:
    if not (x.is_constant or y.is_constant):
        return Magnitude(x.size + y.size - _ORDINARY)
    x, factor = (y, x) if x.is_constant else (x, y)
    return Magnitude(x.size + factor.size, None if x.floor is None else x.floor + factor.size)


def _quotient(x: Magnitude, y: Magnitude) -> Magnitude:
    if y.is_constant:
        return _product(x, y._replace(size=-y.size if y.size > -math.inf else 0.0))
    size = x.size + _ORDINARY * x.is_constant
    if y.floor is not None:
        return Magnitude(size - y.floor)
    return Magnitude(max(size - y.size + _ORDINARY, min(size, _ORDINARY)))


def _combination(node: Node, operands: Sequence[Magnitude]) -> Magnitude:
    """For an operation whose result is about as large as its largest operand."""
    varying = [x for x in operands if not x.is_constant]
    floors = [x.floor for x in varying if x.floor is not None] if len(varying) == 1 else []
    if node.op in ("add", "max", "select") and varying:
        floors += [math.log2(n) for n in map(scalar, node.inputs) if n and 0 < n < math.inf]
    size = max(x.size for x in operands)
    if not varying and all(x.fits for x in operands):
        size = max(size, _ORDINARY)
    return Magnitude(size, max(floors, default=None))


def estimate(node: Node, operands: Sequence[Magnitude]) -> Magnitude:
    """`operands` are those of the node's float inputs."""
    op, first = node.op, node.inputs[0]
    if op in BOUNDED or op in ("log", "log1p", "bitcast"):
        return ORDINARY
    if op == "cast" and not operands:
        largest = max(map(abs, bounds(first))) if is_integer(first.dtype) else 1
        return Magnitude(math.log2(largest)) if largest > 2048 else ORDINARY
    if op in ("mul", *PRODUCTS) and first is node.inputs[1]:
        return _power(operands[0], 2)
    if op in PRODUCTS:
        fit = all(x.fits for x in operands)
        return ORDINARY if fit else Magnitude(_product(*operands[:2]).size)
    if op in ("mul", "div"):
        return (_product if op == "mul" else _quotient)(*operands)
    exponents = {"sqrt": 0.5, "rsqrt": -0.5, "cbrt": 1 / 3}
    exponent = scalar(node.inputs[1]) if op == "pow" else exponents.get(op)
    if exponent is not None:
        return _power(operands[0], exponent)
    if op in ("exp", "expm1", "pow", "sinh", "cosh") or node.attrs.get("kind") == "mul":
        return (
            ORDINARY if op in ("exp", "expm1") and _is_at_most_zero(first) else Magnitude(_BEYOND)
        )
    if op == "cumsum" or node.attrs.get("kind") == "add":
        count = math.prod(first.shape[i] for i in node.attrs.get("axes") or [node.attrs["axis"]])
        return Magnitude(operands[0].size + (_BEYOND if is_symbolic([count]) else math.log2(count)))
    if op in ("rem", "mod"):
        return Magnitude(max(operands[1].size, _ORDINARY))
    if op in MOVEMENTS and len(operands) == 1 and not operands[0].is_constant:
        return operands[0]
    return _combination(node, operands)
