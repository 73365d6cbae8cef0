"""`next_key` and `reseed`: randomness that is part of the state."""

import functools
import sys
import zlib
from typing import Any

import jax

from axnt._names import path_parts
from axnt._python.sites import call_site
from axnt._state import random_keys
from axnt._state.packing import PackedState, pack, unpack
from axnt._state.random_keys import STREAM
from axnt._state.slots import Slot, placed_like, struct_of
from axnt._tracing import jax_internals
from axnt._tracing.routes import route_from

jax_internals.hide_from_tracebacks(__file__)

# Not 0, from which users split the keys for their weights.
_SEED = zlib.crc32(STREAM.encode()) // 2


@functools.cache
def _stream_slot(implementation: str) -> Slot:
    make = functools.partial(jax.random.key, _SEED, impl=implementation)
    return Slot.declare((STREAM,), struct_of(jax.eval_shape(make)), lambda: [make()])


def _stream() -> Slot:
    return _stream_slot(jax_internals.settings.jax_default_prng_impl)


def next_key() -> jax.Array:
    """A fresh PRNG key, any number of times, anywhere under a boundary.

    Each loop iteration, branch and `vmap` lane gets its own, and a recomputation under
    `jax.checkpoint` gets the same again. The stream is the key `next_key` of the state, so it is
    saved and exported with the rest. [`reseed`][axnt.reseed] starts it elsewhere.

    Example:
        ```python
        def dropout(x, rate):
            return x * jax.random.bernoulli(next_key(), 1 - rate, x.shape) / (1 - rate)
        ```
    """
    slot = _stream()
    site = call_site(sys._getframe(1), "`next_key`")
    route = route_from(jax_internals.current_trace())
    ((stream,),) = route.read([slot], site)
    stream, key = jax.random.split(stream)
    route.commit([(slot, site, [stream])])
    return key


# So that the accessors can find the stream by name, as they find a block's keys.
vars(next_key)["_axnt_stream"] = _stream


def reseed(state: Any, seed: Any) -> Any:
    """The state with each PRNG key in it drawn from `seed` and its path.

    Args:
        state: A state that has its keys already, as from `init`. It may be packed.
        seed: An integer, which may be traced, or a PRNG key.

    Returns:
        A state of the same structure. The elements of a batch of keys all differ.

    Example:
        ```python
        state = reseed(init(step, x), 42)
        ```
    """
    if isinstance(state, PackedState):
        return pack(reseed(unpack(state), seed))
    if not jax.tree.leaves(state):
        raise ValueError("This state has no keys to reseed yet. Start from `init(step, *args)`.")
    if random_keys.is_key(getattr(seed, "dtype", int)):
        seed = jax.random.bits(seed, (2,), "uint32")
    words = [seed] if jax.numpy.ndim(seed) == 0 else list(seed)

    def draw(path: Any, leaf: Any) -> Any:
        names = tuple(path_parts(path))
        if hasattr(leaf, "dtype") and random_keys.is_raw(leaf):
            raise random_keys.raw_key_error(names, "so it would keep its old seed")
        if not random_keys.is_key(getattr(leaf, "dtype", int)):
            return leaf
        key = functools.reduce(
            jax.random.fold_in, words[1:], jax.random.key(words[0], dtype=leaf.dtype)
        )
        keys = jax.numpy.broadcast_to(random_keys.fold_names(key, names), leaf.shape)
        return placed_like(random_keys.tell_apart(keys, names), leaf)

    return jax.tree.map_with_path(draw, state)
