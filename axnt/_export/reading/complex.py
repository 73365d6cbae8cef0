"""Complex numbers, as pairs of real arrays. No graph holds a complex dtype."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

from axnt._export.graph.node import Node, apply, equal, full, select


@dataclasses.dataclass(frozen=True)
class Complex:
    real: Node
    imag: Node

    @property
    def shape(self) -> tuple[int, ...]:
        return self.real.shape

    def __add__(self, other: "Complex") -> "Complex":
        return Complex(self.real + other.real, self.imag + other.imag)

    def __mul__(self, other: "Complex") -> "Complex":
        return bilinear(lambda x, y: x * y, self, other)

    def scaled(self, factor: Any) -> "Complex":
        return Complex(self.real * factor, self.imag * factor)


Value = Node | Complex


def as_complex(x: Value) -> Complex:
    return x if isinstance(x, Complex) else Complex(x, full(x.shape, 0, x.dtype))


def each_part(fn: Callable[..., Node], *operands: Value) -> Any:
    """Applies what is linear in its complex operands. Real ones, such as indices, are shared."""
    if not any(isinstance(x, Complex) for x in operands):
        return fn(*operands)
    parts = [[getattr(x, part, x) for x in operands] for part in ("real", "imag")]
    return Complex(fn(*parts[0]), fn(*parts[1]))


def bilinear(fn: Callable[[Node, Node], Node], x: Value, y: Value) -> Complex:
    if not (isinstance(x, Complex) and isinstance(y, Complex)):
        return each_part(fn, x, y)
    return Complex(fn(x.real, y.real) - fn(x.imag, y.imag), fn(x.real, y.imag) + fn(x.imag, y.real))


def _rescaled(z: Complex) -> tuple[Complex, Node]:
    """`z` over its largest part, whose square cannot overflow, and that part."""
    largest = apply("max", abs(z.real), abs(z.imag))
    divisor = select(equal(largest, 0) | equal(largest, math.inf), 1, largest)
    return Complex(z.real / divisor, z.imag / divisor), divisor


def _magnitude(z: Complex) -> Node:
    unit, size = _rescaled(z)
    return apply("sqrt", unit.real * unit.real + unit.imag * unit.imag) * size


def _divide(x: Complex, y: Complex) -> Complex:
    unit, size = _rescaled(y)
    square = (unit.real * unit.real + unit.imag * unit.imag) * size
    return each_part(lambda part: part / square, x * Complex(unit.real, -unit.imag))


def _polar(radius: Node, angle: Node) -> Complex:
    return Complex(apply("cos", angle), apply("sin", angle)).scaled(radius)


def _exp(z: Complex) -> Complex:
    return _polar(apply("exp", z.real), z.imag)


def _log(z: Complex) -> Complex:
    return Complex(apply("log", _magnitude(z)), apply("atan2", z.imag, z.real))


def _plus(z: Complex, number: float) -> Complex:
    return Complex(z.real + number, z.imag)


def _power(x: Complex, y: Complex) -> Complex:
    is_zero, at_zero = equal(_magnitude(x), 0), full((), 0, x.real.dtype)
    result = _exp(y * _log(x))
    real = select(is_zero, select(equal(_magnitude(y), 0), 1, at_zero), result.real)
    return Complex(real, select(is_zero, 0, result.imag))


def _sqrt(z: Complex) -> Complex:
    larger = apply("sqrt", (_magnitude(z) + abs(z.real)) * 0.5)
    smaller = abs(z.imag) / select(equal(larger, 0), 1, 2 * larger)
    imag = select(z.real < 0, larger, smaller)
    return Complex(select(z.real < 0, smaller, larger), select(z.imag < 0, -imag, imag))


def _sin(z: Complex, turn: bool = False) -> Complex:
    sine, cosine = apply("sin", z.real), apply("cos", z.real)
    first, second = (cosine, -sine) if turn else (sine, cosine)
    return Complex(first * apply("cosh", z.imag), second * apply("sinh", z.imag))


def _tanh(z: Complex) -> Complex:
    real, imag, one = apply("tanh", z.real), apply("tan", z.imag), full(z.shape, 1, z.real.dtype)
    return _divide(Complex(real, imag), Complex(one, real * imag))


def _sign(z: Complex) -> Complex:
    size = _magnitude(z)
    return each_part(lambda part: part / select(equal(size, 0), 1, size), z)


# By the names of `numerics`. Each takes complex operands.
FUNCTIONS: dict[str, Callable[..., Any]] = {
    "abs": _magnitude,
    "mul": Complex.__mul__,
    "div": _divide,
    "pow": _power,
    "exp": _exp,
    "expm1": lambda z: _plus(_exp(z), -1),
    "log": _log,
    "log1p": lambda z: _log(_plus(z, 1)),
    "sqrt": _sqrt,
    "rsqrt": lambda z: _divide(as_complex(full(z.shape, 1, z.real.dtype)), _sqrt(z)),
    "sin": _sin,
    "cos": lambda z: _sin(z, turn=True),
    "tan": lambda z: _divide(_sin(z), _sin(z, turn=True)),
    "tanh": _tanh,
    "sign": _sign,
    "eq": lambda x, y: equal(x.real, y.real) & equal(x.imag, y.imag),
    "ne": lambda x, y: ~(equal(x.real, y.real) & equal(x.imag, y.imag)),
}
