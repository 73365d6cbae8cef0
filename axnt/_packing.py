"""`pack`: many small leaves in one buffer per dtype, because JAX charges each call by the leaf."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from axnt._slots import is_key
from axnt._state import State, as_state, describe

# Copying a leaf of this size costs about as much as passing it to a jitted function.
SMALL_BYTES = 4096

# A leaf's shape and dtype, and whether it goes in a shared buffer.
_Spec = tuple[tuple[int, ...], Any, bool]


class _Layout:
    """Where each leaf is. Equal layouts are one object, so that JAX compares them at once."""

    def __init__(self, structure: Any, specs: tuple[_Spec, ...]) -> None:
        self.structure, self.specs = structure, specs
        self.groups: dict[Any, list[int]] = {}
        for i, (_, dtype, small) in enumerate(specs):
            if small:
                self.groups.setdefault(dtype, []).append(i)
        self.apart = [i for i, (*_, small) in enumerate(specs) if not small]
        self.join, self.split = jax.jit(self._join, inline=True), jax.jit(self._split, inline=True)

    def _join(self, groups: list[list[jax.Array]]) -> list[jax.Array]:
        return [_concatenate([jnp.ravel(x) for x in group]) for group in groups]

    def _split(self, buffers: Sequence[jax.Array]) -> list[list[jax.Array]]:
        groups = []
        for buffer, indices in zip(buffers, self.groups.values()):
            shapes = [self.specs[i][0] for i in indices]
            sizes = [math.prod(shape) for shape in shapes]
            if buffer.shape[-1:] != (sum(sizes),):
                raise ValueError(
                    "A packed state was sliced or mapped over, which cuts through its leaves. "
                    "Pack outside `vmap`, and `unpack` before you index."
                )
            pieces = lax.split(buffer, sizes, axis=buffer.ndim - 1)
            groups.append([x.reshape(buffer.shape[:-1] + s) for x, s in zip(pieces, shapes)])
        return groups


def _concatenate(pieces: list[jax.Array]) -> jax.Array:
    return lax.concatenate(pieces, 0)


_layout = functools.cache(_Layout)


@functools.partial(
    jax.tree_util.register_dataclass, data_fields=["_buffers"], meta_fields=["_layout"]
)
@dataclasses.dataclass(eq=False, repr=False, slots=True)
class PackedState:
    """A state from `pack`. Read it as you would a `State`; `unpack` it to change or save it."""

    _buffers: tuple[jax.Array, ...]
    _layout: _Layout

    def __getattr__(self, name: str) -> Any:
        if name not in self._layout.structure.node_data()[0]._positions and name not in (
            "_fields",
            "_asdict",
        ):
            raise AttributeError(f"This packed state has no {name!r}.")
        return getattr(unpack(self), name)

    def __getitem__(self, key: str) -> Any:
        return unpack(self)[key]

    def __reduce__(self) -> tuple[Any, ...]:
        return pack, (unpack(self),)

    def __repr__(self) -> str:
        structs = [jax.ShapeDtypeStruct(shape, dtype) for shape, dtype, _ in self._layout.specs]
        return f"pack({describe(self._layout.structure.unflatten(structs))})"


def _is_small(leaf: jax.Array) -> bool:
    if is_key(leaf.dtype) or leaf.size * leaf.dtype.itemsize > SMALL_BYTES:
        return False
    return isinstance(leaf, jax.core.Tracer) or leaf.sharding.is_fully_replicated


def _pack(leaves: Sequence[jax.Array], layout: _Layout) -> PackedState:
    shared = layout.join([[leaves[i] for i in indices] for indices in layout.groups.values()])
    return PackedState((*shared, *(leaves[i] for i in layout.apart)), layout)


def pack(state: Any) -> PackedState:
    """Puts the small leaves of a state in one buffer per dtype, which makes each call cheaper.

    Leaves over 4 KiB, sharded leaves and PRNG keys stay apart, to be updated in place.

    Args:
        state: A `State`, usually from `init`.

    Returns:
        A packed state. The same step takes it, and returns one.

    Example:
        ```python
        state = pack(init(step, x))
        state, y = step(state, x)
        ```
    """
    if isinstance(state, PackedState):
        return state
    leaves, structure = jax.tree.flatten(as_state(state))
    leaves = [x if isinstance(x, jax.Array) else jnp.array(x) for x in leaves]
    return _pack(
        leaves, _layout(structure, tuple((x.shape, x.dtype, _is_small(x)) for x in leaves))
    )


def repack(state: State, like: PackedState) -> PackedState:
    """Packs a step's result as its input was, so that the next call does not retrace."""
    layout = like._layout
    leaves, structure = jax.tree.flatten(state)
    same = structure == layout.structure and all(
        (x.shape, x.dtype) == spec[:2] for x, spec in zip(leaves, layout.specs)
    )
    return _pack(leaves, layout) if same else pack(state)


def unpack(state: PackedState | State) -> State:
    """The ordinary `State` that a packed state holds. An ordinary one is returned as it is."""
    if not isinstance(state, PackedState):
        return as_state(state)
    layout, count = state._layout, len(state._layout.groups)
    leaves = dict(zip(layout.apart, state._buffers[count:]))
    for indices, group in zip(layout.groups.values(), layout.split(state._buffers[:count])):
        leaves.update(zip(indices, group))
    return layout.structure.unflatten(leaves[i] for i in range(len(leaves)))


pack.__module__ = "axnt"  # Pickles name it.
