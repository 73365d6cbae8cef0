"""Sparse arrays in the batched coordinate format."""

from collections.abc import Sequence
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from axnt import quax
from axnt.quax.examples._shared import check_may_materialise, with_materialise

__all__ = ["BCOO"]


class BCOO(quax.ArrayValue):
    """A sparse array. Entries with the same index add up.

    Args:
        data: The entries, of shape `(*batch, nse)`.
        indices: Their positions, of shape `(*batch, nse, n_sparse)`.
        shape: The batch dimensions, then the `n_sparse` sparse ones.
        allow_materialise: Whether an operation with no rule may make it dense.
    """

    data: jax.Array
    indices: jax.Array
    # The batch dimensions come from the leaves, so that they follow vmap and scan.
    _sparse_shape: tuple[int, ...] = eqx.field(static=True)
    allow_materialise: bool = eqx.field(static=True)

    def __init__(
        self,
        data: ArrayLike,
        indices: ArrayLike,
        shape: Sequence[int],
        allow_materialise: bool = False,
    ) -> None:
        self.data, self.indices = jnp.asarray(data), jnp.asarray(indices)
        n_batch = self.data.ndim - 1
        self._sparse_shape = tuple(shape[n_batch:])
        self.allow_materialise = allow_materialise
        if (
            n_batch < 0
            or self.data.shape[:-1] != tuple(shape[:n_batch])
            or self.indices.shape != (*self.data.shape, len(self._sparse_shape))
        ):
            raise ValueError(
                "A BCOO of shape (*batch, *sparse) needs data of shape (*batch, nse) and indices "
                f"of shape (*batch, nse, len(sparse)), but got {tuple(shape)}, {self.data.shape} "
                f"and {self.indices.shape}."
            )

    def aval(self) -> jax.core.ShapedArray:
        return jax.core.ShapedArray(self.data.shape[:-1] + self._sparse_shape, self.data.dtype)

    def materialise(self) -> jax.Array:
        check_may_materialise(self)
        return _dense(self)

    def differentiable_form(self) -> jax.Array:
        return _dense(self)  # A tangent cannot be a BCOO: it has no indices.

    def enable_materialise(self, allow_materialise: bool = True) -> "BCOO":
        """A copy with `allow_materialise` changed."""
        return with_materialise(self, allow_materialise)


def _positions(x: BCOO) -> tuple[jax.Array, ...]:
    """Each entry's index along every dimension of the dense array."""
    batch = jnp.indices(x.data.shape, sparse=True)[:-1]
    return *batch, *jnp.unstack(x.indices, axis=-1)


def _dense(x: BCOO) -> jax.Array:
    return jnp.zeros(x.shape, x.dtype).at[_positions(x)].add(x.data)


@jax.jit
def _add_to_dense(x: BCOO, y: Any) -> jax.Array:
    """Adds the entries into `y`, which takes one pass over a dense array and one eager call."""
    if jnp.broadcast_shapes(x.shape, y.shape) != x.shape:
        return lax.add(_dense(x), y)
    return jnp.broadcast_to(y.astype(x.dtype), x.shape).at[_positions(x)].add(x.data)


def _broadcast(x: BCOO, shape: tuple[int, ...]) -> BCOO:
    n_batch = len(shape) - len(x._sparse_shape)
    if shape[n_batch:] != x._sparse_shape:
        raise NotImplementedError(f"Cannot broadcast a BCOO's sparse dimensions to {shape}.")
    entries = (*shape[:n_batch], x.data.shape[-1])
    indices = jnp.broadcast_to(x.indices, (*entries, len(x._sparse_shape)))
    return BCOO(jnp.broadcast_to(x.data, entries), indices, shape, x.allow_materialise)


@quax.register(lax.broadcast_in_dim_p)
def broadcast_in_dim_bcoo(
    x: BCOO, *, shape: tuple[int, ...], broadcast_dimensions: tuple[int, ...], **params: Any
) -> BCOO:
    if tuple(broadcast_dimensions) != tuple(range(len(shape) - x.ndim, len(shape))):
        raise NotImplementedError("A BCOO can only gain leading batch dimensions.")
    return _broadcast(x, shape)


@quax.register(lax.squeeze_p)
def squeeze_bcoo(x: BCOO, *, dimensions: tuple[int, ...]) -> BCOO:
    if any(axis >= x.data.ndim - 1 for axis in dimensions):
        raise NotImplementedError("Only the batch dimensions of a BCOO can be squeezed.")
    data, indices = lax.squeeze(x.data, dimensions), lax.squeeze(x.indices, dimensions)
    return BCOO(data, indices, data.shape[:-1] + x._sparse_shape, x.allow_materialise)


@quax.register(lax.add_p)
def add_bcoo_bcoo(x: BCOO, y: BCOO) -> BCOO:
    if len(x._sparse_shape) != len(y._sparse_shape):
        raise NotImplementedError("Cannot add BCOOs with different numbers of sparse dimensions.")
    shape = jnp.broadcast_shapes(x.shape, y.shape)
    x, y = _broadcast(x, shape), _broadcast(y, shape)
    data = jnp.concatenate([x.data, y.data], axis=-1)
    indices = jnp.concatenate([x.indices, y.indices], axis=-2)
    return BCOO(data, indices, shape, x.allow_materialise and y.allow_materialise)


@quax.register(lax.add_p)
def add_bcoo_dense(x: BCOO, y: ArrayLike) -> jax.Array:
    return _add_to_dense(x, y)


@quax.register(lax.add_p)
def add_dense_bcoo(x: ArrayLike, y: BCOO) -> jax.Array:
    return add_bcoo_dense(y, x)


@quax.register(lax.mul_p)
def mul_bcoo_dense(x: BCOO, y: ArrayLike, **params: Any) -> BCOO:
    x = _broadcast(x, jnp.broadcast_shapes(x.shape, jnp.shape(y)))
    factors = jnp.broadcast_to(y, x.shape)[_positions(x)] if jnp.ndim(y) else y
    return BCOO(lax.mul_p.bind(x.data, factors, **params), x.indices, x.shape, x.allow_materialise)


@quax.register(lax.mul_p)
def mul_dense_bcoo(x: ArrayLike, y: BCOO, **params: Any) -> BCOO:
    return mul_bcoo_dense(y, x, **params)


@quax.register(lax.mul_p)
def mul_bcoo_bcoo(x: BCOO, y: BCOO, **params: Any) -> BCOO:
    raise NotImplementedError("Cannot multiply two BCOOs. Materialise one of them first.")
