"""How PRNG keys in a state are told apart, by branch, by element and by lane."""

import zlib
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from axnt._state.state import Path, show_path

# The key under which each namespace keeps the stream that `next_key` draws from.
STREAM = "next_key"


def is_key(dtype: Any) -> bool:
    return jnp.issubdtype(dtype, jax.dtypes.prng_key)


def is_raw(x: Any) -> bool:
    """Whether `x` looks like a `jax.random.PRNGKey`, which no type sets apart from integers."""
    return x.dtype == np.uint32 and x.shape[-1:] == (2,)


def raw_key_error(path: Path, consequence: str) -> TypeError:
    return TypeError(
        f"State {show_path(path)} holds uint32 pairs, as `jax.random.PRNGKey` gives. axnt cannot "
        f"tell such keys from integers, {consequence}. Use `jax.random.key`, or for integers "
        "another dtype."
    )


def fold(keys: jax.Array, numbers: Any) -> jax.Array:
    """Folds one number into each key."""
    if not keys.ndim:
        return jax.random.fold_in(keys, numbers)
    numbers = jnp.broadcast_to(numbers, keys.shape)
    return jax.vmap(jax.random.fold_in)(keys.ravel(), numbers.ravel()).reshape(keys.shape)


def fold_names(keys: jax.Array, names: Path) -> jax.Array:
    for name in reversed(names):
        # Python's own `hash` differs from process to process.
        keys = fold(keys, np.uint32(zlib.crc32(name.encode(errors="backslashreplace"))))
    return keys


def tell_apart(x: Any, path: Path) -> Any:
    """A batch of PRNG keys with each one's position folded in. Other arrays are left alone."""
    if is_raw(x) and x.ndim > 1:
        raise raw_key_error(path, "so each element would draw alike")
    if not is_key(x.dtype) or not x.ndim:
        return x
    return fold(x, jnp.arange(x.size).reshape(x.shape))


def for_lanes(keys: jax.Array, count: int) -> jax.Array:
    """New keys for each of `count` lanes, on a leading axis."""
    return jax.vmap(lambda lane: fold(keys, lane))(jnp.arange(count))
