"""A node, and the elementwise algebra on nodes. Equal expressions are one node."""

import contextlib
import contextvars
import dataclasses
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np

from axnt._export.graph.numerics import COMPARISONS, ELEMENTWISE, OPERATIONS, compute

Shape = tuple[int, ...]
BOOL, INT32, UINT32 = np.dtype(bool), np.dtype(np.int32), np.dtype(np.uint32)
FLOAT16, FLOAT32 = np.dtype(np.float16), np.dtype(np.float32)

# Constants of up to this many elements are computed at once, and larger ones only when saved.
SMALL = 4096
_NEVER_FIXED = ("parameter", "dimension", "loop", "branch")


def is_symbolic(shape: Sequence[Any]) -> bool:
    return not all(isinstance(size, int | np.integer) for size in shape)


def _operator(op: str, swapped: bool = False) -> Callable[["Node", Any], "Node"]:
    return (lambda x, y: apply(op, y, x)) if swapped else (lambda x, y: apply(op, x, y))


class Node:
    """One operation, and the array that it gives.

    Attributes:
        fixed: Whether its value is known at export.
        line: Prints as the user's line that it comes from.
        label: Names the node with the same value in the graph as it was read, if one has it.
    """

    __slots__ = ("attrs", "dtype", "fixed", "inputs", "label", "line", "op", "shape")
    __array_ufunc__ = None  # So that `array * node` is ours to compute.

    def __init__(
        self, op: str, inputs: Sequence["Node"], shape: Sequence[int], dtype: Any, /, **attrs: Any
    ) -> None:
        self.op, self.inputs, self.attrs = op, tuple(inputs), attrs
        self.shape: Shape = tuple(shape)
        self.dtype: np.dtype = dtype
        self.fixed: bool = op not in _NEVER_FIXED and all(x.fixed for x in inputs)
        self.fixed = self.fixed and not is_symbolic(shape)
        self.line: Any = workspace().line
        self.label: str | None = None

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def __repr__(self) -> str:
        return f"{self.op}: {self.dtype}{list(self.shape)}"

    def __neg__(self) -> "Node":
        return apply("neg", self)

    def __abs__(self) -> "Node":
        return apply("abs", self)

    def __invert__(self) -> "Node":
        return apply("not", self)

    __add__, __radd__ = _operator("add"), _operator("add", True)
    __sub__, __rsub__ = _operator("sub"), _operator("sub", True)
    __mul__, __rmul__ = _operator("mul"), _operator("mul", True)
    __truediv__, __rtruediv__ = _operator("div"), _operator("div", True)
    __floordiv__, __mod__ = _operator("floor_div"), _operator("mod")
    __and__, __or__, __xor__ = _operator("and"), _operator("or"), _operator("xor")
    __lt__, __le__ = _operator("lt"), _operator("le")
    __gt__, __ge__ = _operator("gt"), _operator("ge")


@dataclasses.dataclass
class Workspace:
    """The nodes of one export. Its functions share it, and so share their weights."""

    # One table for the top level, and one for each arm or loop body that is being built.
    scopes: list[dict[Any, Node]] = dataclasses.field(default_factory=lambda: [{}])
    line: Any = None


_workspace: contextvars.ContextVar[Workspace] = contextvars.ContextVar("workspace")
workspace = _workspace.get


@contextlib.contextmanager
def new_workspace() -> Iterator[None]:
    token = _workspace.set(Workspace())
    try:
        yield
    finally:
        _workspace.reset(token)


def once(key: Any, build: Callable[[], Node]) -> Node:
    scopes = workspace().scopes
    for scope in scopes:
        if key in scope:
            return scope[key]
    node = build()
    scopes[0 if node.fixed else -1][key] = node
    return node


def parameter(shape: Sequence[int], dtype: Any) -> Node:
    return Node("parameter", (), shape, np.dtype(dtype))


def constant(value: Any, dtype: Any = None) -> Node:
    if jax.export.is_symbolic_dim(value):
        return cast(make("dimension", (), (), INT32, size=value), dtype)
    array = np.asarray(value)
    if dtype is not None:
        with np.errstate(over="ignore"):
            array = array.astype(dtype)
    if array.size > 1 and (data := array.tobytes()) == data[: array.itemsize] * array.size:
        return broadcast(constant(array.flat[0]), array.shape)
    key = array.shape, array.dtype, array.tobytes()
    return once(key, lambda: Node("constant", (), array.shape, array.dtype, value=array))


def full(shape: Sequence[int], value: Any, dtype: Any) -> Node:
    return broadcast(constant(value, dtype), shape)


def known(x: Node) -> np.ndarray | None:
    """The value of a small constant."""
    if (
        x.op == "broadcast"
        and x.fixed
        and x.size <= SMALL
        and (inner := known(x.inputs[0])) is not None
    ):
        return np.broadcast_to(inner, x.shape)
    return x.attrs["value"] if x.op == "constant" else None


def scalar(x: Node) -> Any:
    """The one number that fills `x`, or None."""
    x = unbroadcast(x)
    return x.attrs["value"].item() if x.op == "constant" and x.size == 1 else None


def make(
    op: str, inputs: Sequence[Node], shape: Sequence[int], dtype: Any, /, **attrs: Any
) -> Node:
    """The node for an operation as it stands, or its value if that is small and known."""

    def build() -> Node:
        node = Node(op, inputs, shape, dtype, **attrs)
        if node.size == 0 and dtype is not None and not is_symbolic(shape):
            return constant(np.zeros(shape, dtype))
        if node.fixed and node.size <= SMALL and op in OPERATIONS and op != "broadcast":
            values: list[Any] = [known(x) for x in inputs]
            if all(value is not None for value in values):
                return constant(compute(op, values, attrs, dtype))
        return node

    return once((op, *inputs, tuple(shape), dtype, *attrs.items()), build)


def reshape(x: Node, shape: Sequence[int]) -> Node:
    shape = tuple(shape)
    x = x.inputs[0] if x.op == "reshape" else x
    if x.shape == shape:
        return x
    if x.op == "broadcast":
        (inner,) = x.inputs
        if inner.size == 1:
            return broadcast(inner, shape)
        if [n for n in shape if n != 1] == [n for n in x.shape if n != 1]:
            sizes = (m for m, n in zip(inner.shape, x.shape) if n != 1)
            return broadcast(reshape(inner, [n if n == 1 else next(sizes) for n in shape]), shape)
    return make("reshape", [x], shape, x.dtype, shape=shape)


def unbroadcast(x: Node) -> Node:
    return x.inputs[0] if x.op == "broadcast" else x


def _with_rank(x: Node, rank: int) -> Node:
    if x.size == 1 and x.fixed:
        return reshape(x, ())
    return reshape(x, (1,) * (rank - x.ndim) + x.shape)


def broadcast(x: Node, shape: Sequence[int]) -> Node:
    shape = tuple(shape)
    if x.size == math.prod(shape):
        return reshape(x, shape)
    x = unbroadcast(x)
    x = reshape(x, ()) if x.size == 1 else _with_rank(x, len(shape))
    return make("broadcast", [x], shape, x.dtype, shape=shape)


def joint_shape(operands: Sequence[Node]) -> Shape:
    rank = max(x.ndim for x in operands)
    shapes = [(1,) * (rank - x.ndim) + x.shape for x in operands]
    return tuple(next((n for n in sizes if n != 1), 1) for sizes in zip(*shapes))


def bounds(x: Node, depth: int = 6) -> tuple[int, int]:
    """Limits on the values of an integer node, which spare most clamps of an index."""
    limits = np.iinfo(x.dtype)
    if x.op == "constant" and x.size:
        return int(x.attrs["value"].min()), int(x.attrs["value"].max())
    if x.op == "argsort" or (x.op == "top_k" and x.attrs["indices"]):
        return 0, x.inputs[0].shape[x.attrs.get("axis", -1)] - 1
    op = "reshape" if x.op == "reduce" and x.attrs["kind"] in ("max", "min") else x.op
    if depth and op in ("reshape", "broadcast", "transpose", "slice", "take", "take_along"):
        return bounds(x.inputs[0], depth - 1)
    if depth and op in ("max", "min", "add", "select"):
        (a, b), (c, d) = (bounds(each, depth - 1) for each in x.inputs[-2:])
        low, high = {
            "max": (max(a, c), max(b, d)),
            "min": (min(a, c), min(b, d)),
            "add": (a + c, b + d),
            "select": (min(a, c), max(b, d)),
        }[op]
        if limits.min <= low and high <= limits.max:
            return low, high
    return limits.min, limits.max


# The operand that leaves the other as it is.
_NEUTRAL = {"add": 0, "mul": 1, "or": 0, "xor": 0, "max": -math.inf, "min": math.inf}
_NEUTRAL_ON_THE_RIGHT = {"sub": 0, "div": 1, "floor_div": 1, "pow": 1}


def _by_bounds(op: str, x: Node, y: Node) -> Node | None:
    (a, b), (c, d) = bounds(x), bounds(y)
    if op in ("max", "min") and (b <= c or d <= a):
        return y if (b <= c) == (op == "max") else x
    if op in ("lt", "le", "gt", "ge") and (answer := COMPARISONS[op](a, d)) == COMPARISONS[op](
        b, c
    ):
        return constant(answer)
    return None


def _simpler(op: str, operands: Sequence[Node]) -> Node | None:
    x, y = operands[0], operands[-1]
    if op == "select":
        if (condition := scalar(x)) is not None or operands[1] is y:
            return operands[1] if condition else y
        return select(x.inputs[0], y, operands[1]) if x.op == "not" else None
    if op in ("not", "neg") and x.op == op:
        return x.inputs[0]
    if len(operands) != 2:
        return None
    for one, other in ((x, y), (y, x)):
        if (value := scalar(one)) is None:
            continue
        if value == _NEUTRAL.get(op) or (op == "and" and value is True):
            return other
        if other.dtype == BOOL and op in ("and", "or"):
            return one
    if op in _NEUTRAL_ON_THE_RIGHT and scalar(y) == _NEUTRAL_ON_THE_RIGHT[op]:
        return x
    if x.dtype.kind in "iu" and op in ("max", "min", "lt", "le", "gt", "ge"):
        return _by_bounds(op, x, y)
    return None


def _is_statistic(x: Node, depth: int = 4) -> bool:
    if x.op not in ELEMENTWISE or not depth:
        return x.op == "reduce"
    return all(each.fixed or _is_statistic(each, depth - 1) for each in x.inputs)


def _are_squeezed_statistics(operands: Sequence[Node]) -> bool:
    """Whether all operands but scalars were reshaped alike from the results of reductions."""
    varying = [x for x in operands if scalar(x) is None]
    if not all(x.op == "reshape" and _is_statistic(x.inputs[0]) for x in varying):
        return False
    return len({(x.shape, x.inputs[0].shape) for x in varying}) == 1


def apply(op: str, *given: Any, **attrs: Any) -> Node:
    """An elementwise operation. Numbers and NumPy arrays take the dtype of the other operand."""
    dtype = next(x.dtype for x in given[op == "select" :] if isinstance(x, Node))
    operands = [x if isinstance(x, Node) else constant(x, dtype) for x in given]
    shape = joint_shape(operands)
    # Broadcasts and squeezes come after the arithmetic, where they often cancel.
    operands = [_with_rank(unbroadcast(x), len(shape)) for x in operands]
    if (result := _simpler(op, operands)) is not None:
        return broadcast(result, shape)
    inner = joint_shape(operands)
    if _are_squeezed_statistics(operands):
        operands = [x.inputs[0] if scalar(x) is None else x for x in operands]
        return broadcast(reshape(apply(op, *operands, **attrs), inner), shape)
    dtype = BOOL if op in COMPARISONS else attrs.get("dtype", dtype)
    return broadcast(make(op, operands, inner, dtype, **attrs), shape)


def select(condition: Node, if_true: Any, if_false: Any) -> Node:
    return apply("select", condition, if_true, if_false)


def equal(x: Any, y: Any) -> Node:
    return apply("eq", x, y)


def is_nan(x: Node) -> Node:
    return apply("ne", x, x)


def clamp(x: Node, low: Any, high: Any) -> Node:
    return apply("min", apply("max", x, low), high)


def cast(x: Node, dtype: Any) -> Node:
    dtype = np.dtype(dtype)
    was_widened = x.op == "cast" and np.can_cast(x.inputs[0].dtype, x.dtype)
    # An integer wraps on its way to another, where the float that it became would saturate.
    if was_widened and (x.dtype.kind != "f" or dtype.kind == "f"):
        x = x.inputs[0]
    return x if x.dtype == dtype else apply("cast", x, dtype=dtype)
