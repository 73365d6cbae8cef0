"""The sizes of axes as nodes, so that a model can compute the symbolic ones when it is called."""

import ast
import functools
import math
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from axnt._export.graph.node import (
    INT32,
    UINT32,
    Node,
    apply,
    cast,
    constant,
    is_symbolic,
    make,
    reshape,
)
from axnt._export.graph.shapes import concat, cut
from axnt._export.reading.sizes import holds
from axnt._export.refusals import refuse

_FUNCTIONS: dict[Any, Callable[..., Node]] = {
    ast.Add: Node.__add__,
    ast.Sub: Node.__sub__,
    ast.Mult: Node.__mul__,
    "floordiv": Node.__floordiv__,
    "mod": lambda x, y: x - x // y * y,
    "max": lambda x, y: apply("max", x, y),
    "min": lambda x, y: apply("min", x, y),
}


def vector(sizes: Sequence[Any], dtype: np.dtype = INT32) -> Node:
    if not is_symbolic(sizes):
        return constant(np.array(sizes, dtype))
    return cast(concat([reshape(constant(size, INT32), [1]) for size in sizes], 0), dtype)


def check_never_empty(node: Node) -> None:
    """Core AI's runtime fails on an empty array, or aborts."""
    for size in node.shape:
        if is_symbolic([size]) and not holds(functools.partial(operator.ge, size, 1)):
            advice = (
                f"Its result has an axis of size {size}, and Core AI has no empty arrays. Rule "
                'that out, as in `jax.export.symbolic_shape("n", constraints=["n >= 2"])`.'
            )
            raise refuse(node.line.operation if node.line else node.op, node.line, advice)


def sizes_of(parameters: Sequence[Node]) -> dict[str, Node]:
    """The symbolic sizes that a function can read off its inputs, by their text."""
    return {
        str(size): reshape(cast(cut(make("shape", [x], [x.ndim], UINT32), 0, i, i + 1), INT32), ())
        for x in parameters
        for i, size in enumerate(x.shape)
        if is_symbolic([size])
    }


def computed(size: Any, variables: Mapping[str, Node]) -> Node:
    """A symbolic size, from its variables. JAX's text is the only public form of its formula."""

    def read(term: Any) -> Node:
        match term:
            case ast.Name(id=name):
                return variables[name]
            case ast.Constant(value=number):
                return constant(number, INT32)
            case ast.UnaryOp(operand=x):
                return -read(x)
            case ast.BinOp(left=x, op=ast.Pow(), right=ast.Constant(value=int(power))):
                return math.prod([read(x)] * (power - 1), start=read(x))
            case ast.BinOp(left=x, op=op, right=y):
                return _FUNCTIONS[type(op)](read(x), read(y))
        return _FUNCTIONS[term.func.id](*map(read, term.args))

    return variables.get(str(size)) or read(
        ast.parse(str(size).replace("^", "**"), mode="eval").body
    )
