"""What a boundary's calls have restored. The accessors use it only while all of them agree."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
from jax.tree_util import tree_leaves

from axnt._python.discovery import NeedsArguments
from axnt._state.slots import Slot, shared
from axnt._state.state import Path, State
from axnt._tracing.probing import is_probe


class ExportedAs(NamedTuple):
    """How `jax.export` numbers and names the leaves of the state that a step was given."""

    structure: Any
    by_position: bool  # With symbolic shapes, JAX drops the names of the arguments.

    @classmethod
    def of(cls, given: Any, position: int, arguments: Any) -> "ExportedAs":
        shapes = (getattr(x, "shape", ()) for x in tree_leaves(arguments))
        is_symbolic = any(jax.export.is_symbolic_dim(size) for shape in shapes for size in shape)
        return cls(jax.tree.structure(given), position == 0 and is_symbolic)


def _by_path(slots: Sequence[Slot] | None) -> dict[Path, Slot]:
    return {slot.path: slot for slot in slots or ()}


class History:
    def __init__(self) -> None:
        self.first: list[Slot] | None = None
        self.latest: list[Slot] | None = None  # Once a call has disagreed, this stays that one.
        self.disagree = False
        self.exports: set[ExportedAs] = set()

    def note(self, slots: list[Slot]) -> None:
        if self.disagree or self.latest == slots:
            return
        if self.first is None:
            self.first = self.latest = slots
            return
        first, self.latest = _by_path(self.first), slots
        is_alike = (slot.path in first and slot.is_like(first[slot.path]) for slot in slots)
        self.disagree = len(slots) != len(first) or not all(is_alike)

    def note_export(self, given: Any, returned: State, position: int, arguments: Any) -> None:
        if not is_probe(returned) and len(self.exports) < 2:
            exported = ExportedAs.of(given, position, arguments)
            # A first call from None is no export. If it were, binding by name would fail loudly.
            if exported.by_position or exported.structure.num_leaves == len(tree_leaves(returned)):
                self.exports.add(exported)

    def has_calls(self) -> bool:
        return self.first is not None

    def is_within(self, slots: Sequence[Slot]) -> bool:
        """Whether no call has shown a key that is not among these."""
        return _by_path(self.first).keys() | _by_path(self.latest).keys() <= _by_path(slots).keys()

    def agreed_slots(self) -> list[Slot]:
        if self.disagree:
            raise NeedsArguments("calls with different arguments have had different states")
        first = _by_path(self.first)
        return [shared(first[path], slot) for path, slot in _by_path(self.latest).items()]

    def agreed_export(self) -> ExportedAs:
        if len(self.exports) > 1:
            raise NeedsArguments("its traces have had differently built states")
        return next(iter(self.exports), ExportedAs(jax.tree.structure(None), False))
