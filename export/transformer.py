"""The layers that the transformers share, and their state: a position, and a cache a layer."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from axnt import implicit, managed, restores

keys: jax.Array
values: jax.Array
position: jax.Array


def layer_norm(weights: dict[str, jax.Array], name: str, x: jax.Array, epsilon: float) -> jax.Array:
    centred = x - x.mean(-1, keepdims=True)
    scaled = centred * lax.rsqrt(jnp.square(centred).mean(-1, keepdims=True) + epsilon)
    return scaled * weights[f"{name}.weight"] + weights[f"{name}.bias"]


def split_heads(x: jax.Array, heads: int) -> jax.Array:
    """From `(tokens, heads * width)` to `(heads, tokens, width)`."""
    return x.reshape(len(x), heads, -1).swapaxes(0, 1)


def attention(
    query: jax.Array, key: jax.Array, value: jax.Array, visible: jax.Array | None = None
) -> jax.Array:
    """Takes split heads, and joins them. Several heads of `query` may share one of `key`."""
    heads, tokens, width = query.shape
    # The heads that share a key go through it together, as rows of one matrix.
    scores = (query.reshape(len(key), -1, width) * width**-0.5) @ key.mT
    if visible is not None:
        scores = jnp.where(jnp.tile(visible, (heads // len(key), 1)), scores, -jnp.inf)
    mixed = jax.nn.softmax(scores) @ value
    return mixed.reshape(heads, tokens, width).swapaxes(0, 1).reshape(tokens, -1)


@managed("layer{layer}")
@implicit
def attend(layer: int, *args: Any) -> jax.Array:
    """One function for all layers. The branch name gives each its own cache."""
    return cached_attention(*args)


def _empty_cache(query: Any, key: Any, value: Any, start: Any, context: int) -> jax.Array:
    heads, _, width = key.shape
    return jnp.zeros((heads, context, width), key.dtype)


@restores(keys=_empty_cache, values=_empty_cache)
def cached_attention(
    query: jax.Array, key: jax.Array, value: jax.Array, start: jax.Array, context: int
) -> jax.Array:
    global keys, values
    keys = lax.dynamic_update_slice_in_dim(keys, key, start, axis=1)
    values = lax.dynamic_update_slice_in_dim(values, value, start, axis=1)
    visible = jnp.arange(context) <= start + jnp.arange(query.shape[1])[:, None]
    return attention(query, keys, values, visible)


@restores(position=0)
def advance(count: jax.Array | int) -> jax.Array:
    """Where the next `count` tokens go."""
    global position
    start, position = position, position + count
    return start


@restores(position=0)
def advance_in_chunk(count: jax.Array, chunk: int, context: int) -> tuple[jax.Array, jax.Array]:
    """Where the first `count` tokens of a padded chunk start and end.

    A compiled step cannot raise. So a chunk that does not fit uses the whole context up, and
    `decode` reports an overrun from then on.
    """
    global position
    if chunk > context:
        raise ValueError(f"A chunk of {chunk} tokens would overrun the cache of {context}.")
    start = position
    fits = (count >= 0) & (count <= chunk) & (start + chunk <= context)
    position = jnp.where(fits, start + count, context)
    return start, position


@restores(position=0)
def restart() -> jax.Array:
    global position
    position = jnp.zeros_like(position)
    return position
