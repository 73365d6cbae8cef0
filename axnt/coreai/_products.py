"""Matrix products and their weights, as Core AI holds and multiplies them."""

from axnt._export.graph.node import FLOAT32, SMALL, Node, is_symbolic
from axnt._export.graph.numerics import MOVEMENTS
from axnt._export.graph.program import Graph, inline
from axnt._export.graph.shapes import matmul, matrix_transpose, take, widened
from axnt._export.passes.constants import stored


def as_published(weight: Node) -> Node | None:
    """Keeps a stored weight in bfloat16, if that is what it was made from."""
    source = formula = weight.attrs["formula"]
    while source.op in MOVEMENTS and len(source.inputs) == 1:
        (source,) = source.inputs
    was_bfloat16 = source.op == "cast" and source.inputs[0].dtype.name == "bfloat16"
    if not was_bfloat16 or weight.dtype != FLOAT32 or weight.size <= SMALL:
        return None
    (narrow,) = inline(Graph([source], [formula]), source.inputs)
    return widened(stored(narrow))


def rows_of(table: Node, indices: Node, axis: int) -> Node:
    """As `take`, without widening the rest of the table."""
    if table.op == "widen":
        return widened(take(table.inputs[0], indices, axis))
    return take(table, indices, axis)


def flipped(x: Node) -> Node:
    if x.op == "widen":
        return widened(flipped(x.inputs[0]))
    return matrix_transpose(x)


def product(x: Node, y: Node, *, flip_x: bool, flip_y: bool, precise: bool) -> Node:
    """Core AI's has no flips, and its runtime transposes on every call, even a constant."""
    sizes = x.size, y.size, x.size // x.shape[-1] * y.shape[-2]
    if flip_y and not (flip_x or y.fixed or is_symbolic(sizes)):
        x_size, y_size, result_size = sizes
        if x.ndim == y.ndim and x_size + result_size < y_size:  # As a few queries, and a cache.
            return flipped(matmul(y, flipped(x)))
    return matmul(flipped(x) if flip_x else x, flipped(y) if flip_y else y)
