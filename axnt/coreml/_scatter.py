"""Rewrites indexed updates, such as `cache.at[i].set(row)`, into forms that convert."""

import math
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import lax
from jax.extend.core import Primitive

_UNROLL_LIMIT = 8

COMBINERS: dict[Primitive, Callable[[Any, Any], Any]] = {
    lax.scatter_p: lambda old, new: new,
    lax.scatter_add_p: lax.add,
    lax.scatter_sub_p: lax.sub,
    lax.scatter_mul_p: lax.mul,
    lax.scatter_min_p: lax.min,
    lax.scatter_max_p: lax.max,
}


def _converts(x: Any, indices: Any, updates: Any, dims: Any, clip: bool) -> bool:
    """The converter handles many whole rows at once, indexed on the leading axes."""
    leading = tuple(range(indices.shape[-1]))
    return (
        not (clip or dims.operand_batching_dims)
        and math.prod(indices.shape[:-1]) > _UNROLL_LIMIT
        and tuple(dims.scatter_dims_to_operand_dims) == tuple(dims.inserted_window_dims) == leading
        and tuple(dims.update_window_dims) == tuple(range(indices.ndim - 1, updates.ndim))
        and updates.shape[indices.ndim - 1 :] == x.shape[len(leading) :]
    )


def scatter(primitive: Primitive, x: Any, indices: Any, updates: Any, **params: Any) -> Any:
    """Writes one window at a time with `dynamic_update_slice`."""
    dims, clip = params["dimension_numbers"], params["mode"] == lax.GatherScatterMode.CLIP
    x, updates = jnp.asarray(x), jnp.asarray(updates)
    if _converts(x, indices, updates, dims, clip):
        return primitive.bind(x, indices, updates, **params)
    grid, count = indices.shape[:-1], math.prod(indices.shape[:-1])
    sizes = iter([updates.shape[axis] for axis in dims.update_window_dims])
    collapsed = {*dims.inserted_window_dims, *dims.operand_batching_dims}
    window = [1 if axis in collapsed else next(sizes) for axis in range(x.ndim)]
    grid_axes = [axis for axis in range(updates.ndim) if axis not in dims.update_window_dims]
    rows = jnp.transpose(updates, [*grid_axes, *dims.update_window_dims])
    rows = rows.reshape(count, math.prod(window))
    indices = indices.reshape(count, indices.shape[-1]).astype(jnp.int32)

    def write(n: Any, x: Any) -> Any:
        start: list[Any] = [jnp.int32(0)] * x.ndim
        for axis, along in zip(dims.operand_batching_dims, dims.scatter_indices_batching_dims):
            start[axis] = jnp.int32(n // math.prod(grid[along + 1 :]) % grid[along])
        inside = jnp.bool_(True)
        for k, axis in enumerate(dims.scatter_dims_to_operand_dims):
            start[axis] = indices[n, k]
            inside &= (start[axis] >= 0) & (start[axis] <= x.shape[axis] - window[axis])
        old = lax.dynamic_slice(x, start, window, allow_negative_indices=False)
        new = COMBINERS[primitive](old, rows[n].reshape(window))
        # A slice clamps a start that is out of range, where JAX drops the update.
        new = new if clip else jnp.where(inside, new, old)
        return lax.dynamic_update_slice(x, new, start, allow_negative_indices=False)

    if count > _UNROLL_LIMIT:
        return lax.fori_loop(0, count, write, x)
    for n in range(count if updates.size else 0):
        x = write(n, x)
    return x
