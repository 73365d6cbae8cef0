"""The state that a boundary was given, and the defaults for what that lacks."""

from collections.abc import Collection, Iterator
from typing import Any

from axnt._python.globals import MISSING
from axnt._state.slots import Defaults, Leaves, Slot
from axnt._state.state import EMPTY, Path, State, as_branch, as_state, items, show_path
from axnt._tracing import jax_internals

jax_internals.hide_from_tracebacks(__file__)


class Store:
    __slots__ = ("branches", "defaults", "given", "started")

    def __init__(self, given: State) -> None:
        self.given = given
        self.branches: dict[Path, State] = {}
        self.defaults: Defaults | None = None
        self.started: set[Path] = set()  # The keys that have started from their defaults.

    def given_value(self, path: Path) -> Any:
        branch = self.given if len(path) == 1 else self.branches.get(path[:-1])
        if branch is None:
            parent = self.given_value(path[:-1])
            branch = EMPTY if parent is MISSING else as_state(parent, path[:-1])
            self.branches[path[:-1]] = branch
        position = branch._positions.get(path[-1])
        return MISSING if position is None else tuple.__getitem__(branch, position)

    def lookup(self, slot: Slot) -> Leaves:
        """The given state's value for `slot`, or else its default."""
        value = self.given_value(slot.path)
        if value is MISSING:
            self.defaults = self.defaults or Defaults()
            value = self.defaults.of(slot)
            self.started.add(slot.path)
        return slot.flatten(value)

    def check_not_misplaced(self, used: Collection[Path]) -> None:
        """Refuses a default where the given state seems to hold that key at another depth."""
        started = {path for path in self.started if path in used}
        endings = {path[i:]: path for path in started for i in range(1, len(path))}
        for unused in _unused_paths(self.given, used, ()):
            deeper = (unused[i:] for i in range(1, len(unused)) if unused[i:] in started)
            if path := endings.get(unused) or next(deeper, None):
                raise ValueError(
                    f"State {show_path(path)} would start from its default, while the given state "
                    f"has {show_path(unused)}, which this call does not use. If that is the same "
                    "key, pass the state at the right depth. If it is another, complete the state "
                    "first: `resume(state, init(step, *args), partial=True)`. Where steps share "
                    "the state, give `init` a function that calls each in turn."
                )


def _unused_paths(state: State, used: Collection[Path], prefix: Path) -> Iterator[Path]:
    for key, value in items(state):
        if (path := (*prefix, key)) not in used:
            if not isinstance(value, State):
                yield path
            if branch := as_branch(value):
                yield from _unused_paths(branch, used, path)
