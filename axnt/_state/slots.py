"""A slot is one declared key: its path, its type and the way to make its default."""

import dataclasses
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from axnt._state import random_keys
from axnt._state.random_keys import is_key
from axnt._state.state import EMPTY, Path, State, describe, entries_of, show_path, with_entries
from axnt._tracing import jax_internals
from axnt.quax._value import ARRAY_LIKE, is_value

jax_internals.hide_from_tracebacks(__file__)

# Computes the arrays of one or more defaults. One source may serve many slots.
Source = Callable[[], Sequence[Any]]
Leaves = list[Any]

_MOST_PLACES = 1024  # How many branches a slot remembers itself under.
_KINDS: tuple[Any, ...] = (jnp.bool_, jnp.integer, jnp.floating, jnp.complexfloating)


def _rank(dtype: Any) -> int | None:
    return next((i for i, kind in enumerate(_KINDS) if jnp.issubdtype(dtype, kind)), None)


def overflows(x: Any, dtype: Any) -> bool:
    """Whether host integers would wrap around as `dtype`, which JAX lets happen in silence."""
    if not isinstance(x, np.ndarray | np.integer | int) or _rank(dtype) != _rank(int):
        return False
    x, limits = np.asarray(x), jnp.iinfo(dtype)
    return x.dtype.kind in "iu" and bool(((x < limits.min) | (x > limits.max)).any())


def struct_of(x: Any) -> jax.ShapeDtypeStruct:
    aval = x if isinstance(x, jax.core.ShapedArray | jax.ShapeDtypeStruct) else jax.typeof(x)
    return jax.ShapeDtypeStruct(aval.shape, aval.dtype)


def placed_like(x: Any, like: Any) -> Any:
    """`x` on the devices that `like` was put on, if it was put on any."""
    is_concrete = isinstance(like, jax.Array) and not isinstance(like, jax.core.Tracer)
    return jax.device_put(x, like.sharding) if is_concrete and like.committed else x


def _type_of(leaf: Any) -> tuple[tuple[int, ...], Any]:
    if is_value(leaf):
        avals = []
        jax.eval_shape(lambda value: avals.append(value.aval()), leaf)
        (leaf,) = avals
    return leaf.shape, leaf.dtype


class Defaults:
    """Makes the defaults of one state, so that slots which share a source run it once."""

    def __init__(self) -> None:
        self._arrays: dict[Source, Sequence[Any]] = {}
        self._raw_keys: dict[bytes, Path] = {}

    def of(self, slot: "Slot") -> Any:
        """The default of `slot`, in new buffers."""
        if slot.source not in self._arrays:
            self._arrays[slot.source] = slot.source()
        structs, structure = jax.tree.flatten(slot.template)
        arrays, leaves = self._arrays[slot.source], []
        for i, struct in enumerate(structs, slot.start):
            if is_key(struct.dtype):
                leaves.append(
                    jnp.copy(random_keys.fold_names(arrays[i], slot.path[: slot.unfolded]))
                )
                continue
            if slot.unfolded and random_keys.is_raw(struct):
                self._refuse_repeated_raw_key(slot, i)
            leaves.append(jnp.array(arrays[i], struct.dtype))
        return structure.unflatten(leaves)

    def _refuse_repeated_raw_key(self, slot: "Slot", index: int) -> None:
        with jax.core.eval_context():
            data = np.asarray(slot.source()[index]).tobytes()
        branches = slot.path[: slot.unfolded]
        if self._raw_keys.setdefault(data, branches) != branches:
            raise random_keys.raw_key_error(slot.path, "so two branches would draw alike")


@dataclasses.dataclass(slots=True, eq=False)
class Slot:
    """Between a block and its boundary, a value travels as `Leaves`, with a Value as one leaf."""

    path: Path
    template: Any  # The default, with a ShapeDtypeStruct for each array.
    structure: Any
    types: list[tuple[tuple[int, ...], Any]]
    is_array: bool
    has_values: bool
    array_type: tuple[tuple[int, ...], Any] | None  # If the default is one plain array.
    source: Source
    start: int  # Where this default begins among the source's arrays.
    unfolded: int = 0  # How many branches, at the start of the path, PRNG keys have yet to take in.
    repeatable: bool = False  # Whether the single restore leaves it out.
    per_iteration: bool = False  # Whether the nearest loop has yet to stack it.
    # The type of the latest array that fitted. JAX gives the next one the same object.
    last_fit: Any = dataclasses.field(default=None, init=False)
    _placed: dict[Any, "Slot"] = dataclasses.field(default_factory=dict, init=False)

    @classmethod
    def declare(cls, path: Path, template: Any, source: Source, start: int = 0) -> "Slot":
        leaves, structure = jax.tree.flatten(template, is_leaf=is_value)
        types, is_array = [_type_of(x) for x in leaves], structure.node_data() is None
        has_values = any(map(is_value, leaves))
        array_type = types[0] if is_array and not has_values else None
        declared = template, structure, types, is_array, has_values, array_type
        return cls(path, *declared, source, start, repeatable=path[-1:] == (random_keys.STREAM,))

    def __repr__(self) -> str:
        return show_path(self.path)

    @property
    def is_stream(self) -> bool:
        return self.path[-1] == random_keys.STREAM

    def under(self, branches: Path, per_iteration: bool = False) -> "Slot":
        """This slot as the parent of those branches sees it."""
        if not branches:
            return self
        placed = self._placed.get(place := (branches, per_iteration))
        if placed is None:
            if len(self._placed) >= _MOST_PLACES:
                self._placed.clear()
            # `dataclasses.replace` takes five times as long.
            placed = self._placed[place] = Slot(
                branches + self.path,
                self.template,
                self.structure,
                self.types,
                self.is_array,
                self.has_values,
                self.array_type,
                self.source,
                self.start,
                self.unfolded + len(branches),
                self.repeatable,
                self.per_iteration or per_iteration,
            )
        return placed

    def stacked(self, length: int) -> "Slot":
        """This slot with a leading axis, along which its PRNG keys differ."""

        def source() -> list[Any]:
            leaves = jax.tree.leaves(Defaults().of(self))
            stacks = [jnp.broadcast_to(x, (length, *x.shape)) for x in leaves]
            return [random_keys.tell_apart(x, self.path) for x in stacks]

        def add_axis(struct: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
            return jax.ShapeDtypeStruct((length, *struct.shape), struct.dtype)

        return Slot.declare(self.path, jax.tree.map(add_axis, self.template), source)

    def is_like(self, other: "Slot") -> bool:
        return (self.structure, self.types) == (other.structure, other.types)

    def fits(self, value: Any) -> bool:
        """Whether `value` is an array of just the declared type, as nearly all are."""
        if not isinstance(value, jax_internals.ARRAY_CLASSES):
            return False
        aval: Any = value.aval
        if aval is not self.last_fit:
            if (aval.shape, aval.dtype) != self.array_type or aval.weak_type:
                return False
            self.last_fit = aval
        return True

    def flatten(self, value: Any, written_at: object = None) -> Leaves:
        """The leaves of `value`, cast to the declared types, or a TypeError."""
        if self.fits(value):
            return [value]
        leaves, structure = jax.tree.flatten(value, is_leaf=is_value)
        if structure != self.structure:
            raise self.mismatch(value, written_at, "Keep the declared structure.")
        return [self._cast(x, *types, value, written_at) for x, types in zip(leaves, self.types)]

    def unflatten(self, leaves: Leaves) -> Any:
        return leaves[0] if self.is_array else self.structure.unflatten(leaves)

    def _cast(self, leaf: Any, shape: Any, dtype: Any, value: Any, written_at: object) -> Any:
        if not (is_value(leaf) or isinstance(leaf, ARRAY_LIKE)):
            raise self.mismatch(value, written_at, "State holds only arrays and scalars.")
        if overflows(leaf, dtype):
            raise self.mismatch(value, written_at, f"Its values do not fit in {dtype}.")
        aval = leaf.aval() if is_value(leaf) else jax.typeof(leaf)
        if aval.shape != shape:
            advice = "Keep the declared shape, or let an initialiser take it from the arguments."
            raise self.mismatch(value, written_at, advice)
        if aval.dtype == dtype and (is_value(leaf) or _is_strong_array(leaf)):
            return leaf
        if is_key(dtype) and str(aval.dtype) == str(dtype) and not is_value(leaf):
            # A key that another version of JAX pickled has a dtype of its own, by the same name.
            return jax.random.wrap_key_data(jax.random.key_data(leaf), dtype=dtype)
        if is_value(leaf) or not _may_cast(leaf, dtype, is_written=written_at is not None):
            advice = f"Declare a default of dtype {aval.dtype}, or cast with `.astype`."
            raise self.mismatch(value, written_at, advice)
        return leaf.astype(dtype) if _is_strong_array(leaf) else jnp.array(leaf, dtype)

    def mismatch(self, value: Any, written_at: object, advice: str) -> TypeError:
        found = "the given state has" if written_at is None else "was written as"
        return TypeError(
            f"State {self} is declared as {describe(self.template)}, but {found} "
            f"{describe(value)}{f' at {written_at}' if written_at else ''}. {advice}"
        )


def unflatten_all(slots: Sequence[Slot], leaves: Sequence[Leaves]) -> list[Any]:
    """Each call of a block does this, so a plain array is spared the call of `unflatten`."""
    values = []
    for i, slot in enumerate(slots):
        values.append(leaves[i][0] if slot.is_array else slot.unflatten(leaves[i]))
    return values


def _is_strong_array(x: Any) -> bool:
    return isinstance(x, jax.Array) and not jax.typeof(x).weak_type


def _may_cast(leaf: Any, dtype: Any, is_written: bool) -> bool:
    aval = jax.typeof(leaf)
    have, want = _rank(aval.dtype), _rank(dtype)
    if have is None or want is None:
        return False
    if is_written or type(leaf) in (bool, int, float):
        return have <= want
    # A stored array of another kind belongs to another model, and one of 64 bits would be cut.
    is_double = aval.dtype in (np.float64, np.int64, np.uint64, np.complex128)
    return have == want and (aval.dtype == dtype or aval.weak_type or not is_double)


def _same_arrays(first: Any, second: Any) -> bool:
    def data(x: Any) -> np.ndarray:
        return np.asarray(jax.random.key_data(x) if is_key(x.dtype) else x)

    pairs = zip(jax.tree.leaves(first), jax.tree.leaves(second))
    return all(data(a).tobytes() == data(b).tobytes() for a, b in pairs)


def check_alike(first: Slot, second: Slot) -> None:
    if not first.is_like(second):
        advice = (
            "Give the mapped child a branch." if first.is_stream else "Declare it alike in both."
        )
        raise TypeError(
            f"State {first} is declared as {describe(first.template)} by one block and as "
            f"{describe(second.template)} by another. {advice}"
        )


def shared(first: Slot, second: Slot) -> Slot:
    """One slot for a key that two blocks declare, as two arms may. Their defaults must agree."""
    if (first.source, first.start) == (second.source, second.start):
        return first
    check_alike(first, second)

    def source() -> Sequence[Any]:
        with jax.core.eval_context():
            agree = _same_arrays(Defaults().of(first), Defaults().of(second))
        if not agree:
            raise ValueError(
                f"State {first} has a different default in each of two blocks, so it is not "
                "clear what it starts from. Declare the same default in both."
            )
        return first.source()

    return dataclasses.replace(first, source=source)


def default_state(slots: Iterable[Slot]) -> State:
    defaults = Defaults()
    return with_entries(EMPTY, [(slot.path, defaults.of(slot)) for slot in slots])


def slots_of(template: Any, source: Source) -> tuple[list[Slot], Any]:
    """A slot for each key of a state, and the structure that has one leaf for each slot."""
    if not isinstance(template, State):
        return [Slot.declare((), template, source)], jax.tree.structure(0)
    slots, start = [], 0
    for path, value in entries_of(template):
        slots.append(Slot.declare(path, value, source, start))
        start += len(jax.tree.leaves(value))
    return slots, jax.tree.structure(with_entries(EMPTY, [(slot.path, 0) for slot in slots]))
