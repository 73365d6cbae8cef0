"""Core ML computes only in int32, and has no bit operations. This builds the rest from that.

A narrower integer is held as its value, and a uint32 as its bits.
"""

import numpy as np

from axnt._export.graph.node import (
    BOOL,
    FLOAT32,
    INT32,
    SMALL,
    UINT32,
    Node,
    apply,
    bounds,
    cast,
    clamp,
    constant,
    equal,
    is_nan,
    parameter,
    reshape,
    scalar,
    select,
    unbroadcast,
)
from axnt._export.graph.numerics import REDUCERS, is_float, is_integer
from axnt._export.graph.program import CONTROL, Graph, inline, rebuild, retrace
from axnt._export.graph.shapes import put, reduce, take

_LOWEST = -(2**31)
_POWERS = np.array([2**k for k in range(32)] + [0]).astype(INT32)
# Dividing by 2**k takes two steps, as 2**31 is no int32.
_DIVISORS = np.array([[2 ** min(k, 30), 2 ** (k > 30)] for k in range(33)]).T
_ORDERED = ("lt", "le", "gt", "ge", "max", "min")
_ARITHMETIC = ("add", "sub", "mul", "neg", "abs", "matmul", "cumsum", "reduce", "put")


def _low_bits(x: Node, count: int) -> Node:
    if count >= 31:
        return x if count > 31 else select(x < 0, x - _LOWEST, x)
    return x - (x // 2**count) * 2**count


def _wrapped(x: Node, dtype: np.dtype) -> Node:
    limits, (low, high) = np.iinfo(dtype), bounds(x)
    if limits.bits == 32 or (limits.min <= low and high <= limits.max):
        return x
    return _low_bits(x - limits.min, limits.bits) + limits.min


def _lookup(table: np.ndarray, amount: Node) -> Node:
    return take(constant(table, INT32), amount, 0)


def _shift_signed(x: Node, amount: Node) -> Node:
    return x // _lookup(_DIVISORS[0], amount) // _lookup(_DIVISORS[1], amount)


def _shift_unsigned(x: Node, amount: Node) -> Node:
    return _shift_signed(x, amount) + select(x < 0, _lookup(_POWERS, 32 - amount), 0)


def _shift(op: str, x: Node, amount: Node, dtype: np.dtype) -> Node:
    amount, size = select(amount < 0, 32, apply("min", amount, 32)), dtype.itemsize
    if op == "shift_left":
        return x * _lookup(_POWERS, amount)
    if op == "shift_right":
        return _shift_unsigned(_wrapped(x, np.dtype(f"u{size}")), amount)
    return _shift_signed(_wrapped(x, np.dtype(f"i{size}")), amount)


def _planes(x: Node, bits: int) -> Node:
    """`x` shifted by each count along a new last axis, so that each parity is one of its bits."""
    return _shift_signed(reshape(x, (*x.shape, 1)), constant(np.arange(bits), INT32))


def _parity(x: Node) -> Node:
    return abs(x % 2)


def _joined(digits: Node, places: np.ndarray) -> Node:
    return reshape(reduce(digits * places, "add", [digits.ndim - 1]), digits.shape[:-1])


def _from_planes(planes: Node) -> Node:
    return _joined(planes, _POWERS[: planes.shape[-1]])


def _possible_bits(x: Node) -> int:
    x, everything = unbroadcast(x), 2 ** (8 * x.dtype.itemsize) - 1
    if (value := scalar(x)) is not None:
        return value & everything
    amount = scalar(x.inputs[1]) if x.op in ("shift_left", "shift_right") else None
    if amount is None or not 0 <= amount < 32:
        return everything
    return everything & (everything << amount if x.op == "shift_left" else everything >> amount)


def _masked(x: Node, mask: int) -> Node | None:
    """`x & mask`, if the mask is one run of ones."""
    mask &= 2**32 - 1
    below = mask & -mask
    if not mask or (mask + below) & mask:
        return None
    kept = _low_bits(x, mask.bit_length())
    return kept if below == 1 else kept - _low_bits(x, below.bit_length() - 1)


def _by_bytes(op: str, x: Node, y: Node) -> Node:
    """Looks each pair of bytes up in a table of 64 kB, and writes a fifth of what planes would."""
    places = _POWERS[:32:8]
    a, b = (_low_bits(reshape(each, (*each.shape, 1)) // places, 8) for each in (x, y))
    table = REDUCERS[op].outer(*[np.arange(256, dtype=np.uint8)] * 2).ravel()
    return _joined(cast(take(constant(table), a * 256 + b, 0), INT32), places)


def _bitwise(node: Node, x: Node, y: Node) -> Node:
    first, second = map(_possible_bits, node.inputs)
    if node.op != "and" and not first & second:  # As in a rotation.
        return x + y
    x, y = (y, x) if scalar(x) is not None else (x, y)
    both = None if scalar(y) is None else _masked(x, scalar(y))
    if both is None and node.size > SMALL:
        return _by_bytes(node.op, x, y)
    if both is None:
        a, b = (_planes(each, 8 * node.dtype.itemsize) for each in (x, y))
        if node.op == "xor":
            return _from_planes(_parity(a + b))
        both = _from_planes(_parity(a * b))
    return both if node.op == "and" else x + y - both * (1 if node.op == "or" else 2)


def _quotient(x: Node, y: Node, dtype: np.dtype) -> Node:
    """Rounds towards zero. As in XLA, dividing by zero gives all ones."""
    if bounds(x)[0] >= 0 and bounds(y)[0] > 0:
        return x // y
    if dtype == UINT32:
        rough = _shift_unsigned(x, constant(1, INT32)) // apply("max", y, 1) * 2
        rough = select(y < 0, 0, rough)
        quotient = rough + cast(x - rough * y + _LOWEST >= y + _LOWEST, INT32)
    else:
        safe = select(equal(y, 0) | equal(y, -1), 1, y)  # The lowest int32 over -1 would trap.
        floor = x // safe
        quotient = floor + cast((floor < 0) & apply("ne", floor * safe, x), INT32)
        quotient = select(equal(y, -1), -quotient, quotient)
    return select(equal(y, 0), -1, quotient)


def _from_float(x: Node, dtype: np.dtype) -> Node:
    """Saturates as JAX does, with NaN as zero."""
    limits, x = np.iinfo(dtype), cast(x, FLOAT32)
    x = select(is_nan(x), 0, x)
    if limits.bits < 32:
        return cast(clamp(x, limits.min, limits.max), INT32)
    inside = clamp(x, limits.min, np.nextafter(np.float32(limits.max), np.float32(0)))
    if dtype == UINT32:
        inside = select(inside >= 2.0**31, inside - 2.0**32, inside)
    return select(x >= float(limits.max), constant(limits.max, INT32), cast(inside, INT32))


def _cast(node: Node, x: Node) -> Node:
    source = node.inputs[0].dtype
    if node.dtype == BOOL:
        return apply("ne", x, 0)
    if is_integer(node.dtype):
        if is_float(source):
            return _from_float(x, node.dtype)
        return cast(x, INT32) if np.can_cast(source, node.dtype) else _wrapped(x, node.dtype)
    if source == UINT32 and bounds(x)[0] < 0:
        high = _shift_unsigned(x, constant(16, INT32))
        x = cast(high, FLOAT32) * 65536 + cast(_low_bits(x, 16), FLOAT32)
    return cast(x, node.dtype)


def _on_bools(node: Node, inputs: list[Node]) -> Node | None:
    """Core ML can move bools, but not compare, index or reduce them."""
    if node.op not in ("eq", "ne", *_ORDERED, "take", "take_along", "put", "reduce"):
        return None
    inputs = [cast(x, INT32) for x in inputs]
    kinds = {"and": "min", "or": "max"}
    if node.op == "reduce":
        kind = node.attrs["kind"]
        total = reduce(inputs[0], kinds.get(kind, "add"), node.attrs["axes"])
        return (_parity(total) if kind == "xor" else total) > 0
    if node.op == "put":
        mode = kinds.get(node.attrs["mode"], node.attrs["mode"])
        x, indices, rows = inputs
        return put(x, indices, rows, node.attrs["axis"], mode) > 0
    result = rebuild(node, inputs)
    return result if result.dtype == BOOL else result > 0


def _reduce_bits(node: Node, x: Node) -> Node:
    kind = {"and": "min", "or": "max"}[node.attrs["kind"]]
    return _from_planes(reduce(_parity(_planes(x, 32)), kind, node.attrs["axes"]))


def _rule(node: Node, inputs: list[Node]) -> Node | list[Node]:
    if node.op in CONTROL:
        results = node.attrs["graphs"][1].results
        return retrace(
            node, inputs, _rule, [INT32 if is_integer(x.dtype) else x.dtype for x in results]
        )
    if node.op == "dequantise" or not node.inputs:
        return node
    source = node.inputs[-1 if node.op == "select" else 0].dtype
    is_table = node.op == "take" and inputs[0].fixed and inputs[0].size > SMALL
    if is_table and is_integer(source) and source.itemsize < 4:  # A table of bytes stays one.
        return cast(take(inputs[0], _held(inputs[1]), node.attrs["axis"]), INT32)
    inputs = list(map(_held, inputs))
    x, y = inputs[0], inputs[-1]
    if node.op == "cast":
        return _cast(node, x)
    if not is_integer(source):
        return (_on_bools(node, inputs) if source == BOOL else None) or rebuild(node, inputs)
    kind = node.attrs.get("kind") or node.attrs.get("mode") or node.op
    if source == UINT32 and kind in _ORDERED:  # Flipping the top bit gives int32's order.
        flipped = [
            new + _LOWEST if old.dtype == UINT32 else new for old, new in zip(node.inputs, inputs)
        ]
        result = rebuild(node, flipped)
        return result if result.dtype == BOOL else result + _LOWEST
    if node.op in ("and", "or", "xor"):
        result = _bitwise(node, x, y)
    elif node.op == "reduce" and kind in ("and", "or"):
        result = _reduce_bits(node, x)
    elif node.op.startswith("shift"):
        result = _shift(node.op, x, y, source)
    elif node.op in ("div", "rem"):
        quotient = _quotient(x, y, source)
        result = quotient if node.op == "div" else x - quotient * y
    elif node.op == "not":
        result = -1 - x
    elif node.op == "sign" and source == UINT32:
        result = cast(apply("ne", x, 0), INT32)
    elif node.op in _ARITHMETIC and kind not in ("set", "max", "min"):
        result = rebuild(node, inputs)
    else:
        return rebuild(node, inputs)
    return _wrapped(result, source)


def _held(x: Node) -> Node:
    return cast(x, INT32) if is_integer(x.dtype) else x


def in_int32(graph: Graph) -> Graph:
    parameters = [parameter(x.shape, INT32) if is_integer(x.dtype) else x for x in graph.parameters]
    return Graph(parameters, list(map(_held, inline(graph, parameters, _rule))))
