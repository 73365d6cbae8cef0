"""A slot is one declared key: its path, its type and the way to make its default."""

import dataclasses
import zlib
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from axnt._state.state import EMPTY, Path, State, describe, show_path, with_entries
from axnt._tracing import jax_internals
from axnt.quax._value import ARRAY_LIKE, is_value

jax_internals.hide_from_tracebacks(__file__)

# Computes the arrays of one or more defaults. One source may serve many slots.
Source = Callable[[], Sequence[Any]]
Leaves = list[Any]

_KINDS: tuple[Any, ...] = (jnp.bool_, jnp.integer, jnp.floating, jnp.complexfloating)


def is_key(dtype: Any) -> bool:
    return jnp.issubdtype(dtype, jax.dtypes.prng_key)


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


def _type_of(leaf: Any) -> tuple[tuple[int, ...], Any]:
    if is_value(leaf):
        avals = []
        jax.eval_shape(lambda value: avals.append(value.aval()), leaf)
        (leaf,) = avals
    return leaf.shape, leaf.dtype


def _fold(key: jax.Array, branch: str) -> jax.Array:
    # Python's own `hash` differs from process to process.
    number = np.uint32(zlib.crc32(branch.encode(errors="backslashreplace")))
    return jax.vmap(jax.random.fold_in, (0, None))(key.ravel(), number).reshape(key.shape)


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

    @classmethod
    def declare(cls, path: Path, template: Any, source: Source, start: int = 0) -> "Slot":
        leaves, structure = jax.tree.flatten(template, is_leaf=is_value)
        types, is_array = [_type_of(x) for x in leaves], structure.node_data() is None
        has_values = any(map(is_value, leaves))
        array_type = types[0] if is_array and not has_values else None
        declared = template, structure, types, is_array, has_values, array_type
        return cls(path, *declared, source, start)

    def __repr__(self) -> str:
        return show_path(self.path)

    def under(self, branches: Path) -> "Slot":
        return self._at(branches + self.path) if branches else self

    def below(self, depth: int) -> "Slot":
        """Undoes `under`."""
        return self._at(self.path[depth:])

    def _at(self, path: Path) -> "Slot":
        return Slot(
            path,
            self.template,
            self.structure,
            self.types,
            self.is_array,
            self.has_values,
            self.array_type,
            self.source,
            self.start,
            self.unfolded + len(path) - len(self.path),
        )

    def default(self, made: dict[Source, Sequence[Any]]) -> Any:
        """The default, in new buffers. `made` lets slots that share a source run it once."""
        if self.source not in made:
            made[self.source] = self.source()
        structs, structure = jax.tree.flatten(self.template)
        arrays = made[self.source][self.start : self.start + len(structs)]
        return structure.unflatten([self._fresh(x, s.dtype) for x, s in zip(arrays, structs)])

    def _fresh(self, array: Any, dtype: Any) -> Any:
        if not is_key(dtype):
            return jnp.array(array, dtype)
        for branch in reversed(self.path[: self.unfolded]):
            array = _fold(array, branch)
        return jnp.copy(array)

    def fits(self, value: Any) -> bool:
        """Whether `value` is an array of just the declared type, as nearly all are."""
        if not isinstance(value, jax_internals.ARRAY_CLASSES):
            return False
        aval: Any = value.aval
        return (aval.shape, aval.dtype) == self.array_type and not aval.weak_type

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
        have, want = _rank(aval.dtype), _rank(dtype)
        # A stored array of another kind belongs to another model, even if it could be widened.
        widens = written_at is not None or type(leaf) in (bool, int, float)
        if (
            is_value(leaf)
            or have is None
            or want is None
            or have > want
            or (have < want and not widens)
        ):
            advice = f"Declare a default of dtype {aval.dtype}, or cast with `.astype`."
            raise self.mismatch(value, written_at, advice)
        return leaf.astype(dtype) if _is_strong_array(leaf) else jnp.array(leaf, dtype)

    def mismatch(self, value: Any, written_at: object, advice: str) -> TypeError:
        found = "the given state has" if written_at is None else "was written as"
        return TypeError(
            f"State {self} is declared as {describe(self.template)}, but {found} "
            f"{describe(value)}{f' at {written_at}' if written_at else ''}. {advice}"
        )


def _is_strong_array(x: Any) -> bool:
    return isinstance(x, jax.Array) and not jax.typeof(x).weak_type


def _same_arrays(first: Any, second: Any) -> bool:
    def data(x: Any) -> np.ndarray:
        return np.asarray(jax.random.key_data(x) if is_key(x.dtype) else x)

    pairs = zip(jax.tree.leaves(first), jax.tree.leaves(second))
    return all(data(a).tobytes() == data(b).tobytes() for a, b in pairs)


def shared(first: Slot, second: Slot) -> Slot:
    """One slot for a key that two blocks declare, as two arms may. Their defaults must agree."""
    if (first.source, first.start) == (second.source, second.start):
        return first
    if (first.structure, first.types) != (second.structure, second.types):
        raise TypeError(
            f"State {first} is declared as {describe(first.template)} by one block and as "
            f"{describe(second.template)} by another. Declare it alike in both."
        )

    def source() -> Sequence[Any]:
        with jax.core.eval_context():
            agree = _same_arrays(first.default({}), second.default({}))
        if not agree:
            raise ValueError(
                f"State {first} has a different default in each of two blocks, so it is not "
                "clear what it starts from. Declare the same default in both."
            )
        return first.source()

    return dataclasses.replace(first, source=source)


def default_state(slots: Iterable[Slot]) -> State:
    made: dict[Source, Sequence[Any]] = {}
    return with_entries(EMPTY, [(slot.path, slot.default(made)) for slot in slots])
