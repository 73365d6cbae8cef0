"""Matrices whose structure makes products cheap."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from axnt import quax
from axnt.quax._value import aval_of
from axnt.quax.examples._contraction import arrange, contract, label_axes
from axnt.quax.examples._shared import check_may_materialise, redispatch

__all__ = ["TridiagonalMatrix"]


class TridiagonalMatrix(quax.ArrayValue):
    """A matrix of shape `(*batch, n, n)` that multiplies a vector in linear time.

    Args:
        lower_diag: The diagonal below the main one, of shape `(*batch, n - 1)`.
        main_diag: The main diagonal, of shape `(*batch, n)`.
        upper_diag: The diagonal above the main one, of shape `(*batch, n - 1)`.
        allow_materialise: Whether an operation with no rule may make it dense.
    """

    lower_diag: jax.Array = eqx.field(converter=jnp.asarray)
    main_diag: jax.Array = eqx.field(converter=jnp.asarray)
    upper_diag: jax.Array = eqx.field(converter=jnp.asarray)
    allow_materialise: bool = eqx.field(default=False, static=True)

    def __check_init__(self) -> None:
        main, sides = self.main_diag, (self.lower_diag, self.upper_diag)
        expected = (*main.shape[:-1], main.shape[-1] - 1) if main.ndim else None
        if any(side.shape != expected or side.dtype != main.dtype for side in sides):
            given = ", ".join(str(jax.typeof(x)) for x in (sides[0], main, sides[1]))
            raise ValueError(
                "The diagonals need one dtype and the shapes (*batch, n - 1), (*batch, n) and "
                f"(*batch, n - 1), but got {given}."
            )

    def aval(self) -> jax.core.ShapedArray:
        shape = self.main_diag.shape
        return jax.core.ShapedArray((*shape, shape[-1]), self.main_diag.dtype)

    def materialise(self) -> jax.Array:
        check_may_materialise(self)
        return self.differentiable_form()

    def differentiable_form(self) -> jax.Array:
        n = self.shape[-1]
        lower, main, upper = (
            jnp.where(np.eye(n, k=k, dtype=bool), diagonal[..., None], 0)
            for k, diagonal in zip((-1, 0, 1), _by_row(self))
        )
        return lower + main + upper


def _pad(x: jax.Array, axis: int, before: int, after: int) -> jax.Array:
    widths = [(before, after, 0) if i == axis % x.ndim else (0, 0, 0) for i in range(x.ndim)]
    return lax.pad(x, jnp.zeros((), x.dtype), widths)


def _by_row(x: TridiagonalMatrix) -> tuple[jax.Array, ...]:
    """The three diagonals, padded so that entry i of each lies in row i."""
    return _pad(x.lower_diag, -1, 1, 0), x.main_diag, _pad(x.upper_diag, -1, 0, 1)


@quax.register(lax.dot_general_p)
def dot_general_tridiagonal_any(lhs: TridiagonalMatrix, rhs: Any, **params: Any) -> Any:
    labels, rhs_labels, wanted = label_axes(
        lhs.ndim, aval_of(rhs).ndim, params["dimension_numbers"]
    )
    *batch, row, column = labels
    if column in wanted or row in rhs_labels:
        return redispatch(lax.dot_general_p, lhs.materialise(), rhs, **params)
    axis = rhs_labels.index(column)
    rhs_labels[axis] = row

    def times(diagonal: jax.Array, x: jax.Array) -> jax.Array:
        product = contract((diagonal, [*batch, row]), (x, rhs_labels), wanted, params)
        return arrange(product, wanted)

    def multiply(x: jax.Array) -> jax.Array:
        # Row i meets entries i - 1, i and i + 1. XLA fuses the three terms into one pass.
        below = times(lhs.lower_diag, lax.slice_in_dim(x, 0, -1, axis=axis))
        above = times(lhs.upper_diag, lax.slice_in_dim(x, 1, None, axis=axis))
        rows = wanted.index(row)
        return times(lhs.main_diag, x) + _pad(below, rows, 1, 0) + _pad(above, rows, 0, 1)

    return quax.quaxify(multiply)(rhs)
