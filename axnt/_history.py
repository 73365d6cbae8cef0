"""What a boundary's calls have restored. The accessors use it only while all of them agree."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax

from axnt._python.discovery import NeedsArguments
from axnt._state.slots import Slot, shared
from axnt._state.state import State
from axnt._tracing.probing import is_probe


class ExportedAs(NamedTuple):
    """How `jax.export` numbers and names the leaves of the state that a step was given."""

    structure: Any
    by_position: bool  # With symbolic shapes, JAX drops the names of the arguments.

    @classmethod
    def of(cls, given: Any, position: int, arguments: Any) -> "ExportedAs":
        shapes = (getattr(x, "shape", ()) for x in jax.tree.leaves(arguments))
        is_symbolic = any(jax.export.is_symbolic_dim(size) for shape in shapes for size in shape)
        return cls(jax.tree.structure(given), position == 0 and is_symbolic)


class _Restored(NamedTuple):
    slots: list[Slot]
    depth: int  # How many branches, at the start of each path, belong to the caller.

    def by_path(self) -> dict[Any, Slot]:
        return {slot.path[self.depth :]: slot for slot in self.slots}


class History:
    def __init__(self) -> None:
        self.first: _Restored | None = None
        self.latest: _Restored | None = None  # Once a call has disagreed, this stays that one.
        self.disagree = False
        self.exports: set[ExportedAs] = set()

    def __reduce__(self) -> tuple[Any, ...]:
        return History, ()

    def note(self, slots: list[Slot], depth: int) -> None:
        if self.disagree or (self.latest is not None and self.latest.slots == slots):
            return
        self.latest = _Restored(slots, depth)
        self.first = self.first or self.latest
        first, latest = self.first.by_path(), self.latest.by_path()
        self.disagree = first.keys() != latest.keys() or not all(
            slot.is_like(first[path]) for path, slot in latest.items()
        )

    def note_export(self, given: Any, returned: State, position: int, arguments: Any) -> None:
        if not is_probe(returned) and len(self.exports) < 2:
            exported = ExportedAs.of(given, position, arguments)
            # A first call from None is no export. If it were, binding by name would fail loudly.
            is_complete = exported.structure.num_leaves == len(jax.tree.leaves(returned))
            if is_complete or exported.by_position:
                self.exports.add(exported)

    def has_calls(self) -> bool:
        return self.first is not None

    def is_within(self, slots: Sequence[Slot]) -> bool:
        """Whether no call has shown a key that is not among these."""
        paths = {slot.path for slot in slots}
        return all(call.by_path().keys() <= paths for call in (self.first, self.latest) if call)

    def agreed_slots(self) -> list[Slot]:
        if self.disagree or self.first is None or self.latest is None:
            raise NeedsArguments("calls with different arguments have had different states")
        first = self.first.by_path()
        return [
            shared(first[path].below(self.first.depth), slot.below(self.latest.depth))
            for path, slot in self.latest.by_path().items()
        ]

    def agreed_export(self) -> ExportedAs:
        if len(self.exports) > 1:
            raise NeedsArguments("its traces have had differently built states")
        return next(iter(self.exports), ExportedAs(jax.tree.structure(None), False))
