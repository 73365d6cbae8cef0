"""`pack`: many small leaves in one buffer per dtype, because JAX charges each call by the leaf."""

import dataclasses
import functools
import math
import weakref
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import Literal, primitives

from axnt._state.random_keys import is_key
from axnt._state.state import State, as_state, describe
from axnt._tracing import jax_internals

# Copying a leaf of this size costs about as much as passing it to a jitted function.
SMALL_BYTES = 4096
_FUSED = 8

# A leaf's shape and dtype, and whether it goes in a shared buffer.
_Spec = tuple[tuple[int, ...], Any, bool]


class _Layout:
    """Where each leaf is. Equal layouts are one object, so that JAX compares them at once."""

    def __init__(self, structure: Any, specs: tuple[_Spec, ...]) -> None:
        self.structure, self.specs = structure, specs
        self.groups: dict[Any, list[int]] = {}
        self.offsets: dict[int, int] = {}
        self.sizes: dict[Any, int] = {}
        for i, (shape, dtype, small) in enumerate(specs):
            if small:
                self.groups.setdefault(dtype, []).append(i)
                self.offsets[i] = self.sizes.get(dtype, 0)
                self.sizes[dtype] = self.offsets[i] + math.prod(shape)
        self.apart = [i for i, (*_, small) in enumerate(specs) if not small]
        self._cut = jax.jit(self._slices, static_argnums=1, inline=True)

    def _slices(self, buffers: Sequence[jax.Array], wanted: range) -> dict[int, jax.Array]:
        if [x.shape[-1:] for x in buffers] != [(size,) for size in self.sizes.values()]:
            raise ValueError(
                "A packed state was sliced or mapped over, which cuts through its leaves. "
                "Pack outside `vmap`, and `unpack` before you index."
            )
        by_dtype, leaves = dict(zip(self.groups, buffers)), {}
        for i in filter(self.offsets.__contains__, wanted):
            (shape, dtype, _), start = self.specs[i], self.offsets[i]
            piece = lax.slice_in_dim(by_dtype[dtype], start, start + math.prod(shape), axis=-1)
            leaves[i] = lax.reshape(piece, piece.shape[:-1] + shape)
        return leaves

    def subtree(self, buffers: Sequence[jax.Array], structure: Any, start: int) -> Any:
        """The part of the state whose leaves begin at `start`."""
        wanted, count = range(start, start + structure.num_leaves), len(self.groups)
        leaves = dict(zip(self.apart, buffers[count:])) | self._cut(buffers[:count], wanted)
        return structure.unflatten([leaves[i] for i in wanted])


def _depths(eqns: Sequence[Any], depths: dict[Any, int]) -> dict[Any, int]:
    """Adds, for each variable, the length of the longest chain of operations that leads to it."""

    def depth_of(var: Any, known: dict[Any, int]) -> int:
        return 0 if isinstance(var, Literal) else known.get(var, 0)

    for eqn in eqns:
        inputs = [depth_of(var, depths) for var in eqn.invars]
        if eqn.primitive is primitives.jit_p:
            body = jax_internals.opened(eqn.params["jaxpr"])
            inner = _depths(body.eqns, dict(zip(body.invars, inputs)))
            depths.update(zip(eqn.outvars, (depth_of(var, inner) for var in body.outvars)))
        else:
            depths.update(dict.fromkeys(eqn.outvars, 1 + max(inputs, default=0)))
    return depths


def _feed_one_another(leaves: Sequence[jax.Array]) -> bool:
    """Whether the leaves lie along a chain, as those of layers do, and not side by side."""
    eqns, variables = jax_internals.staged_so_far(leaves)
    depths = _depths(eqns, {})
    return len({depths.get(var) for var in variables}) > _FUSED


def _concatenate(pieces: Sequence[jax.Array], is_chain: bool, kernels: int) -> jax.Array:
    """Joins flat arrays in the way that XLA's CPU backend compiles and runs fastest.

    It fuses a concatenation of up to eight arrays into one kernel, and gives a longer one a
    kernel for each. Past eight kernels it starts using threads, unless they form a chain.
    `kernels` counts those of all dtypes.
    """
    if is_chain:  # Each fused group would compute the chain again: 30 times slower at 200 leaves.
        return lax.concatenate(pieces, 0)
    groups = [lax.concatenate(pieces[i : i + _FUSED], 0) for i in range(0, len(pieces), _FUSED)]
    if len(groups) == 1:
        return groups[0]
    if kernels <= _FUSED:
        return lax.concatenate(lax.optimization_barrier(groups), 0)
    buffer, start = jnp.zeros(sum(x.size for x in groups), groups[0].dtype), 0
    for group in groups:
        buffer, start = lax.dynamic_update_slice(buffer, group, [start]), start + group.size
    return buffer


@jax.jit(inline=True, static_argnums=1)
def _join(groups: list[list[jax.Array]], chains: tuple[bool, ...]) -> list[jax.Array]:
    flat = [[lax.reshape(x, (x.size,)) for x in group] for group in groups]
    kernels = sum(math.ceil(len(group) / _FUSED) for group in groups)
    return [_concatenate(pieces, is_chain, kernels) for pieces, is_chain in zip(flat, chains)]


_layouts: weakref.WeakValueDictionary[Any, _Layout] = weakref.WeakValueDictionary()


def _layout(structure: Any, specs: tuple[_Spec, ...]) -> _Layout:
    key = structure, specs
    return _layouts.get(key) or _layouts.setdefault(key, _Layout(structure, specs))


@functools.partial(
    jax.tree_util.register_dataclass, data_fields=["_buffers"], meta_fields=["_layout"]
)
@dataclasses.dataclass(eq=False, repr=False, slots=True)
class PackedState:
    """A state from `pack`. Read it as you would a `State`; `unpack` it to change or save it."""

    _buffers: tuple[jax.Array, ...]
    _layout: _Layout

    @property
    def _fields(self) -> tuple[str, ...]:
        return self._layout.structure.node_data()[0]._fields

    def _asdict(self) -> dict[str, Any]:
        return unpack(self)._asdict()

    def __contains__(self, key: object) -> bool:
        return key in self._fields

    def __getitem__(self, key: str) -> Any:
        if key not in self:
            raise KeyError(key)
        *before, entry = self._layout.structure.children()[: self._fields.index(key) + 1]
        return self._layout.subtree(self._buffers, entry, sum(x.num_leaves for x in before))

    def __getattr__(self, name: str) -> Any:
        if name in ("get", "items", "keys", "values") and name not in self:
            return getattr(unpack(self), name)
        if name not in self:
            raise AttributeError(f"This packed state has no {name!r}.")
        return self[name]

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
    groups = [[leaves[i] for i in indices] for indices in layout.groups.values()]
    shared = _join(groups, tuple(len(g) > _FUSED and _feed_one_another(g) for g in groups))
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
    return state._layout.subtree(state._buffers, state._layout.structure, 0)


pack.__module__ = "axnt"  # Pickles name it.
