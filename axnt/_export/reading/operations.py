"""What each StableHLO operation without control flow is in a graph."""

import json
import re
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import jax.numpy as jnp
import numpy as np
from jax.extend.mlir.dialects import stablehlo as hlo

from axnt._export.graph import shapes
from axnt._export.graph.node import (
    BOOL,
    FLOAT32,
    INT32,
    Node,
    apply,
    broadcast,
    cast,
    clamp,
    constant,
    equal,
    reshape,
    select,
    workspace,
)
from axnt._export.graph.numerics import is_float
from axnt._export.graph.program import walk
from axnt._export.reading import fourier, indexing, products, windows
from axnt._export.reading.complex import FUNCTIONS, Complex, Value, as_complex, bilinear, each_part
from axnt._export.reading.rewrites import CALL_TARGET
from axnt._export.reading.sizes import sizes_in
from axnt._export.refusals import refuse

BFLOAT16_MANTISSA = 7

# StableHLO's names for elementwise operations, and ours.
ELEMENTWISE = {
    **{name: name for name in ("abs", "sign", "floor", "ceil", "log", "sqrt", "rsqrt", "cbrt")},
    **{name: name for name in ("add", "tan", "tanh", "atan2", "and", "or", "xor", "not")},
    **{"negate": "neg", "subtract": "sub", "multiply": "mul", "divide": "div", "power": "pow"},
    **{"remainder": "rem", "maximum": "max", "minimum": "min", "round_nearest_even": "round"},
    **{"exponential": "exp", "exponential_minus_one": "expm1", "log_plus_one": "log1p"},
    **{"sine": "sin", "cosine": "cos", "logistic": "sigmoid", "select": "select"},
    "shift_left": "shift_left",
    "shift_right_logical": "shift_right",
    "shift_right_arithmetic": "shift_right_signed",
}
ON_BOOLS = {"add": "or", "max": "or", "mul": "and", "min": "and"}

_DTYPES = {
    **{"i1": "bool", "f16": "float16", "f32": "float32", "f64": "float64", "bf16": "float32"},
    **{f"i{bits}": f"int{max(bits, 8)}" for bits in (4, 8, 16, 32, 64)},
    **{f"ui{bits}": f"uint{max(bits, 8)}" for bits in (4, 8, 16, 32, 64)},
    **{"complex<f32>": "float32", "complex<f64>": "float64"},
}


def _element_type(op: Any) -> str:
    return str(op.results[0].type.element_type)


def _dtype(op: Any) -> np.dtype:
    """The dtype that holds the result, or each part of a complex one."""
    if (name := _element_type(op)) not in _DTYPES:
        raise refuse(name, workspace().line, "Use float32, float16 or bfloat16.")
    return np.dtype(_DTYPES[name])


def _shape(op: Any, sizes: Node | None = None) -> tuple[int, ...]:
    """For a symbolic shape, StableHLO has a `dynamic_` operation that takes it as an operand."""
    return sizes_in(sizes) if sizes else tuple(op.results[0].type.shape)


def _lists(op: Any, operands: Sequence[Node], *names: str) -> list[Any]:
    return [sizes_in(x) for x in operands] or [ints(op, name) for name in names]


def ints(op: Any, name: str, default: Any = ()) -> Any:
    return tuple(op.attributes[name]) if name in op.attributes else default


def padding(op: Any, rank: int) -> list[tuple[int, int]]:
    flat = ints(op, "padding", [0] * 2 * rank)
    return list(zip(flat[::2], flat[1::2]))


def _keyword(op: Any, name: str) -> str:
    return str(op.attributes[name]).split()[-1].rstrip(">")


def elementwise(name: str, *operands: Any) -> Value:
    if not any(isinstance(x, Complex) for x in operands):
        return apply(ON_BOOLS.get(name, name) if operands[-1].dtype == BOOL else name, *operands)
    if name in ("add", "sub", "neg", "select", "precise"):
        return each_part(lambda *parts: apply(name, *parts), *operands)
    if name not in FUNCTIONS:
        advice = "Write it in terms of the real and imaginary parts."
        raise refuse(f"complex {name}", workspace().line, advice)
    return FUNCTIONS[name](*operands)


def _constant(op: Any) -> Value:
    dtype, shape = _dtype(op), _shape(op)
    if _element_type(op).startswith("complex"):
        # MLIR's bindings can only print such a value.
        pairs = re.findall(r"\(([^(),]+),([^(),]+)\)", op.get_asm(use_local_scope=True))
        parts = np.array([[_parse_float(text) for text in pair] for pair in pairs], dtype).T
        parts = parts.reshape(2, *(shape if len(pairs) > 1 else ()))
        return Complex(*(broadcast(constant(part), shape) for part in parts))
    if 0 in shape:
        return constant(np.zeros(shape, dtype))
    if (value := op.attributes["value"]).is_splat:
        return broadcast(constant(value.get_splat_value().value, dtype), shape)
    return constant(np.reshape(list(value), shape), dtype)


def _parse_float(text: str) -> float:
    is_bits = text.strip().startswith("0x")  # How MLIR prints infinities and NaN.
    return float(np.uint32(int(text, 16)).view(np.float32) if is_bits else text)


def _convert(op: Any, x: Value) -> Value:
    dtype, name = _dtype(op), _element_type(op)
    if name.startswith("complex"):
        return as_complex(each_part(lambda part: cast(part, dtype), x))
    y = cast(x.real if isinstance(x, Complex) else x, dtype)
    if name in ("i4", "ui4"):
        low = -8 if name == "i4" else 0
        was_float = isinstance(x, Complex) or is_float(x.dtype)
        return clamp(y, low, low + 15) if was_float else ((y - low) & 15) + low
    return apply("round_mantissa", y, bits=BFLOAT16_MANTISSA) if name == "bf16" else y


def _bitcast(op: Any, x: Node) -> Node:
    dtype, was = _dtype(op), str(op.operands[0].type.element_type)
    if _element_type(op) == "bf16":
        return apply("bitcast", apply("shift_left", cast(x, INT32), 16), dtype=FLOAT32)
    if was == "bf16":
        rounded = apply("round_mantissa", x, bits=BFLOAT16_MANTISSA)
        return cast(apply("shift_right", apply("bitcast", rounded, dtype=INT32), 16), dtype)

    def view(y: Node, to: Any) -> Node:
        floats = is_float(y.dtype) + is_float(np.dtype(to))
        return apply("bitcast", y, dtype=np.dtype(to)) if floats == 1 else cast(y, to)

    if dtype.itemsize == x.dtype.itemsize:
        return view(x, dtype)
    narrow, wide = sorted([dtype.itemsize, x.dtype.itemsize])
    bits, shifts = view(x, f"u{x.dtype.itemsize}"), 8 * np.arange(0, wide, narrow)
    if dtype.itemsize == narrow:
        parts = apply("shift_right", reshape(bits, (*x.shape, 1)), shifts)
        return view(cast(parts, f"u{narrow}"), dtype)
    parts = apply("shift_left", cast(bits, f"u{wide}"), shifts)
    return view(reshape(shapes.reduce(parts, "add", [x.ndim - 1]), x.shape[:-1]), dtype)


def _count_bits(op: Any, x: Node) -> Node:
    """Both `popcnt` and `count_leading_zeros`."""
    shifted = apply("shift_right", reshape(x, (*x.shape, 1)), np.arange(8 * x.dtype.itemsize))
    bits = shifted & 1 if op.name.endswith("popcnt") else cast(equal(shifted, 0), x.dtype)
    return reshape(shapes.reduce(bits, "add", [x.ndim]), x.shape)


def _round_away(op: Any, x: Node) -> Node:
    whole = apply("floor", abs(x))
    return apply("sign", x) * (whole + cast(abs(x) - whole >= 0.5, x.dtype))


def _reduce_precision(op: Any, x: Node) -> Node:
    exponent, bits = (op.attributes[name].value for name in ("exponent_bits", "mantissa_bits"))
    y = apply("round_mantissa", x, bits=bits) if bits < jnp.finfo(x.dtype).nmant else x
    if exponent >= jnp.finfo(x.dtype).nexp:
        return y
    largest = 2 ** (exponent - 1)
    return select(abs(y) >= 2.0**largest, y * np.inf, select(abs(y) < 2.0 ** (2 - largest), 0, y))


def _broadcast_in_dim(op: Any, x: Node, sizes: Node | None = None) -> Node:
    axes, shape = ints(op, "broadcast_dimensions"), _shape(op, sizes)
    lengths = dict(zip(axes, x.shape))
    x = shapes.transpose(x, shapes.inverse(axes))
    return broadcast(reshape(x, [lengths.get(axis, 1) for axis in range(len(shape))]), shape)


def _pad(op: Any, x: Node, value: Node, *widths: Node) -> Node:
    low, high, gaps = _lists(
        op, widths, "edge_padding_low", "edge_padding_high", "interior_padding"
    )
    for axis, gap in enumerate(gaps):
        x = shapes.spread(x, value, axis, gap)
    return shapes.pad(x, value, list(zip(low, high)))


def _slice(op: Any, x: Node) -> Node:
    names = "start_indices", "limit_indices", "strides"
    return shapes.sliced(x, list(zip(*(ints(op, name) for name in names))))


def _sized_slice(op: Any, x: Node, starts: Node, stops: Node, steps: Node) -> Node:
    """Both a slice with symbolic bounds, and a dynamic slice of a symbolic size."""
    if not any(node.op == "parameter" for node in walk([starts])):
        return shapes.sliced(x, list(zip(*map(sizes_in, (starts, stops, steps)))))
    corner = [reshape(shapes.cut(starts, 0, i, i + 1), ()) for i in range(x.ndim)]
    return indexing.dynamic_slice(
        x, corner, sizes_in(next(y for y in stops.inputs if y is not starts))
    )


def _iota(op: Any, sizes: Node | None = None) -> Value:
    axis, shape = op.attributes["iota_dimension"].value, _shape(op, sizes)
    x = broadcast(cast(shapes.positions(shape[axis], axis, len(shape)), _dtype(op)), shape)
    return as_complex(x) if _element_type(op).startswith("complex") else x


def _gather(op: Any, x: Node, indices: Node, *sizes: Node) -> Node:
    dims = hlo.GatherDimensionNumbers(op.attributes["dimension_numbers"])
    return indexing.gather(x, indices, dims, *_lists(op, sizes, "slice_sizes"))


def _dot(op: Any, x: Node, y: Node) -> Node:
    dims = hlo.DotDimensionNumbers(op.attributes["dot_dimension_numbers"])
    precise = any("HIGHEST" in str(each) for each in ints(op, "precision_config"))
    return products.dot(cast(x, _dtype(op)), cast(y, _dtype(op)), dims, precise)


def _convolution(op: Any, x: Node, kernel: Node) -> Node:
    dims, ones = hlo.ConvDimensionNumbers(op.attributes["dimension_numbers"]), [1] * (x.ndim - 2)
    strides, gaps, dilations = (
        ints(op, name, ones) for name in ("window_strides", "lhs_dilation", "rhs_dilation")
    )
    window = strides, padding(op, len(ones)), gaps, dilations
    groups = (op.attributes[f"{kind}_group_count"].value for kind in ("feature", "batch"))
    return products.convolution(
        cast(x, _dtype(op)), cast(kernel, _dtype(op)), dims, window, *groups
    )


def _compare(op: Any, x: Value, y: Value) -> Value:
    return elementwise(_keyword(op, "comparison_direction").lower(), x, y)


_WHOLE: dict[str, Callable[..., Any]] = {
    "cumsum": lambda x, axis: each_part(lambda part: shapes.cumsum(part, axis), x),
    "take_along": lambda x, i, axis: each_part(lambda part: shapes.take_along(part, i, axis), x),
    "sort_order": windows.sort_order,
    "top_k": windows.top_k,
}


def _custom_call(op: Any, *operands: Value) -> Any:
    line = workspace().line
    if "indices_of_shape_operands" in op.attributes:
        operands = operands[: -len(op.attributes["indices_of_shape_operands"])]
    if (target := op.attributes["call_target_name"].value) == "Sharding":
        return operands[0]
    if target == "shape_assertion":  # `predict` checks the sizes.
        return []
    if target != CALL_TARGET:
        raise refuse(line.operation, line)
    name, attrs = json.loads(op.attributes["mhlo.backend_config"]["call"].value)
    if name == "refused":
        raise refuse(attrs["what"], line, attrs["advice"])
    return _WHOLE[name](*operands, **attrs) if name in _WHOLE else elementwise(name, *operands)


def _other_generator(op: Any, key: Node) -> NoReturn:
    advice = "Use JAX's default generator: `jax.random.key(seed)`."
    raise refuse("rng_bit_generator", workspace().line, advice)


def _linear(read: Callable[..., Node]) -> Callable[..., Value]:
    return lambda op, *operands: each_part(lambda *parts: read(op, *parts), *operands)


def _bilinear(read: Callable[..., Node]) -> Callable[..., Value]:
    return lambda op, x, y: bilinear(lambda a, b: read(op, a, b), x, y)


# Each takes the MLIR operation and its operands.
OPERATIONS: dict[str, Callable[..., Any]] = {
    "constant": _constant,
    "iota": _iota,
    "convert": _convert,
    "bitcast_convert": _bitcast,
    "compare": _compare,
    "clamp": lambda _, low, x, high: clamp(x, low, high),
    "is_finite": lambda _, x: abs(x) < np.inf,
    "popcnt": _count_bits,
    "count_leading_zeros": _count_bits,
    "round_nearest_afz": _round_away,
    "reduce_precision": _reduce_precision,
    "complex": lambda _, real, imag: Complex(real, imag),
    "real": lambda _, z: as_complex(z).real,
    "imag": lambda _, z: as_complex(z).imag,
    "fft": lambda op, x: fourier.fft(x, _keyword(op, "fft_type"), ints(op, "fft_length")),
    "custom_call": _custom_call,
    "get_dimension_size": lambda op, x: constant(x.shape[op.attributes["dimension"].value], INT32),
    "real_dynamic_slice": _linear(_sized_slice),
    "rng_bit_generator": _other_generator,
    "sharding_constraint": lambda _, x: x,
    "optimization_barrier": lambda _, *operands: list(operands),
    "dot_general": _bilinear(_dot),
    "convolution": _bilinear(_convolution),
    "broadcast_in_dim": _linear(_broadcast_in_dim),
    "reshape": _linear(lambda op, x, *sizes: reshape(x, _shape(op, *sizes))),
    "transpose": _linear(lambda op, x: shapes.transpose(x, ints(op, "permutation"))),
    "reverse": _linear(lambda op, x: shapes.reverse(x, ints(op, "dimensions"))),
    "concatenate": _linear(lambda op, *xs: shapes.concat(xs, op.attributes["dimension"].value)),
    "slice": _linear(_slice),
    "pad": _linear(_pad),
    "gather": _linear(_gather),
    "dynamic_slice": _linear(
        lambda op, x, *starts: indexing.dynamic_slice(x, starts, ints(op, "slice_sizes"))
    ),
    "dynamic_update_slice": _linear(
        lambda _, x, update, *starts: indexing.dynamic_update_slice(x, update, starts)
    ),
}
for _name in ("iota", "reshape", "broadcast_in_dim", "pad", "gather"):
    OPERATIONS[f"dynamic_{_name}"] = OPERATIONS[_name]
