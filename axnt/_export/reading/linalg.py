"""Factorisations and solves in plain array operations, where JAX would call LAPACK."""

import functools
from typing import Any

import jax.numpy as jnp
from jax import lax


@functools.partial(jnp.vectorize, signature="(m,n)->(m,n),(k),(m)")
def lu(matrix: Any) -> tuple[Any, Any, Any]:
    """Gaussian elimination with partial pivoting."""
    rows, columns, steps = (jnp.arange(n) for n in (*matrix.shape, min(matrix.shape)))

    def eliminate(k: Any, carried: Any) -> Any:
        a, pivots, order = carried
        sizes = abs(a[:, k].real) + abs(a[:, k].imag)
        pivot = jnp.argmax(jnp.where(rows >= k, sizes, -1))
        swap = jnp.where(rows == k, pivot, jnp.where(rows == pivot, k, rows))
        a = a[swap]
        factors = (a[:, k] / jnp.where(a[k, k] == 0, 1, a[k, k]))[:, None]
        below = jnp.where(columns > k, a - factors * a[k], jnp.where(columns == k, factors, a))
        a = jnp.where(rows[:, None] > k, below, a)
        return a, jnp.where(steps == k, pivot, pivots), order[swap]

    return lax.fori_loop(0, len(steps), eliminate, (matrix, steps, rows))


@functools.partial(jnp.vectorize, signature="(n,n)->(n,n)")
def cholesky(matrix: Any) -> Any:
    positions = jnp.arange(len(matrix))

    def eliminate(k: Any, a: Any) -> Any:
        column = a[:, k] / jnp.sqrt(a[k, k].real)
        rest = jnp.where(positions > k, a - column[:, None] * column.conj(), a)
        return jnp.where(positions == k, column[:, None], rest)

    lower = lax.fori_loop(0, len(matrix), eliminate, matrix)
    return jnp.where((jnp.diagonal(lower).real > 0).all(), lower, jnp.nan)


def triangular_solve(
    a: Any,
    b: Any,
    *,
    left_side: bool,
    lower: bool,
    transpose_a: bool,
    conjugate_a: bool,
    unit_diagonal: bool,
) -> Any:
    a = a.conj() if conjugate_a else a
    if transpose_a == left_side:  # `x @ a = b` is `a.T @ x.T = b.T`.
        a, lower = a.mT, not lower
    size = a.shape[-1]
    rows = jnp.arange(size)[:, None]

    def substitute(turn: Any, x: Any) -> Any:
        k = turn if lower else size - 1 - turn
        column = lax.dynamic_index_in_dim(a, k, a.ndim - 1)
        solved = lax.dynamic_index_in_dim(x, k, x.ndim - 2)
        if not unit_diagonal:
            solved /= lax.dynamic_index_in_dim(column, k, a.ndim - 2)
        rest = jnp.where(rows > k if lower else rows < k, x - column * solved, x)
        return jnp.where(rows == k, solved, rest)

    x = lax.fori_loop(0, size, substitute, b if left_side else b.mT)
    return x if left_side else x.mT
