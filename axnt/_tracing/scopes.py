"""Where a block's reads and commits arrive, and the rule that a key is restored once.

A `Ledger` holds the values, for all the code that runs directly under one JAX trace. Each
namespace in that code has a `Scope`, which puts its branches in front of the paths.
"""

import operator
import threading
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from axnt._python.sites import Site
from axnt._state.slots import Leaves, Slot, check_alike
from axnt._state.state import Path
from axnt._tracing import jax_internals

jax_internals.hide_from_tracebacks(__file__)

# One finished use of a key. The leaves are None if it was only read.
Update = tuple[Slot, Site, Leaves | None]
Fetch = Callable[[Sequence[Slot], Site], list[Leaves]]

_path_of = operator.attrgetter("path")


class Repeat(NamedTuple):
    """A second restore, which only `in_order` allows."""

    path: Path
    first: Site
    again: Site

    def error(self) -> RuntimeError:
        return RuntimeError(
            f"{'Branch' if len(self.path) > 1 else 'State'} {self.path[0]!r} was already restored "
            f"in this trace.\n  first: {self.first}\n  again: {self.again}\n"
            'To give each call its own state, name a branch for each: `@managed("layer{i}")`. To '
            "let each call see what the one before wrote, put `@in_order` on the function that "
            "makes both."
        )


class Ledger:
    __slots__ = ("fetch", "fetched", "probed", "reopened", "repeat", "replaced", "saved", "trace")

    def __init__(self, fetch: Fetch) -> None:
        self.fetch, self.trace = fetch, jax_internals.current_trace()
        self.fetched: dict[Path, Leaves] = {}
        self.saved: dict[Path, Update] = {}
        self.replaced: list[Update] = []  # What second restores took the place of, in order.
        # What each running block read of a key that had been saved before, innermost last.
        self.reopened: dict[Path, list[Leaves | None]] = {}
        self.repeat: Repeat | None = None
        self.probed: dict[Any, Any] = {}  # The keys of the jitted children that were called here.

    def read(self, slots: Sequence[Slot], site: Site) -> list[Leaves]:
        if not self.saved or self.saved.keys().isdisjoint(map(_path_of, slots)):
            values = self.fetch(slots, site)
            for i, slot in enumerate(slots):
                self.fetched[slot.path] = values[i]
            return values
        return [
            self._read_again(slot) if slot.path in self.saved else self.read([slot], site)[0]
            for slot in slots
        ]

    def _read_again(self, slot: Slot) -> Leaves:
        first, _, written = self.saved[slot.path]
        check_alike(first, slot)
        self.reopened.setdefault(slot.path, []).append(written)
        return self.fetched[slot.path] if written is None else written

    def peek(self, slot: Slot, site: Site) -> Leaves:
        """The value of a key, without restoring it."""
        if slot.path not in self.saved:
            return self.fetch([slot], site)[0]
        return self.saved[slot.path][2] or self.fetched[slot.path]

    def commit(self, updates: Iterable[Update]) -> None:
        for update in updates:
            earlier = self.saved.setdefault(update[0].path, update)
            if earlier is not update:
                self.saved[update[0].path] = self._merge(earlier, update)
                self.replaced.append(earlier)

    def _merge(self, earlier: Update, update: Update) -> Update:
        (first, first_site, latest), (slot, site, written) = earlier, update
        seen = self.reopened[slot.path].pop() if self.reopened.get(slot.path) else None
        if written is None:
            return (slot, site, latest) if first.repeatable else earlier
        if seen is not latest:
            raise RuntimeError(
                f"State {slot} was already restored at {site}, and that call was still running "
                f"when it was written at {first_site}. One of the writes would be lost. Call the "
                "two one after the other."
            )
        return slot if first.repeatable else first, site, written

    def roll_back(self, saved: int, replaced: int) -> None:
        """Forgets the commits since those two had these lengths."""
        while len(self.replaced) > replaced:
            earlier = self.replaced.pop()
            self.saved[earlier[0].path] = earlier
        while len(self.saved) > saved:
            self.saved.popitem()


class Scope:
    """One namespace: a boundary, a loop body, a child that runs in place, or `in_order`."""

    parent: "Scope | None" = None
    site: Any = None  # Where the parent called this scope's function.
    branch: Path = ()
    prefix: Path = ()  # This scope's branch, after those of its parents.
    per_iteration = False
    is_clear = False  # Whether the parent has been asked for the branch.
    with_tangents: Any = None  # See `primitives.py`.

    def __init__(self, ledger: Ledger, in_order: bool = False, is_relayed: bool = False) -> None:
        self.ledger, self.in_order = ledger, in_order
        # A transform lies between this scope and its boundary, so there may be an `in_order`
        # above it in one use of the trace and none in another. The scope above must decide.
        self.is_relayed = is_relayed
        self.claimed: dict[str, Site] = {}

    def child(self, branch: Path, site: Site, in_order: bool, per_iteration: bool) -> "Scope":
        """A namespace inside this one. It shares the ledger, so a read is one step at any depth."""
        child = Scope(self.ledger, self.in_order or in_order, self.is_relayed)
        child.parent, child.site, child.branch = self, site, branch
        child.prefix, child.per_iteration = (
            self.prefix + branch,
            self.per_iteration or per_iteration,
        )
        return child

    def read(self, slots: Sequence[Slot], site: Site) -> list[Leaves]:
        if self.claimed or self.parent is not None:
            self._check_unclaimed([slot.path for slot in slots if not slot.repeatable], site)
        return self.ledger.read(self.placed(slots) if self.prefix else slots, site)

    def placed(self, slots: Sequence[Slot]) -> Sequence[Slot]:
        return [slot.under(self.prefix, self.per_iteration) for slot in slots]

    def commit(self, updates: Sequence[Update], repeat: Repeat | None = None) -> None:
        """Ends the use of each key. `repeat` is a second restore that a trace inside had."""
        if repeat is not None:
            self._allow(repeat)
        if self.claimed:
            for slot, site, _ in updates:
                if not slot.repeatable and slot.path[0] in self.claimed:
                    self._allow(Repeat(slot.path, self.claimed[slot.path[0]], site))
        for slot, site, _ in updates:
            if not slot.repeatable:
                self.claimed[slot.path[0]] = site
        if prefix := self.prefix:
            updates = [(s.under(prefix, self.per_iteration), at, new) for s, at, new in updates]
        self.ledger.commit(updates)

    def close(self) -> None:
        """To the parent, the whole call is one restore of each name."""
        if self.parent is not None and self.claimed:
            self.parent.claimed.update(dict.fromkeys(self.branch or self.claimed, self.site))

    def _check_unclaimed(self, paths: Sequence[Path], site: Site) -> None:
        for path in paths:
            if path[0] in self.claimed:
                self._allow(Repeat(path, self.claimed[path[0]], site))
        # No scope above can claim a name while this one runs, so a branch need ask only once.
        if self.parent is not None and paths and not self.is_clear:
            self.is_clear = bool(self.branch)
            above = [self.branch + paths[0]] if self.branch else paths
            self.parent._check_unclaimed(above, self.site)

    def _allow(self, repeat: Repeat) -> None:
        # Two of JAX's loops call their body again in Python, which is no mistake of the user's.
        if self.in_order or jax_internals.unrolled_loop() or jax_internals.is_last_batch():
            return
        if not self.is_relayed:
            raise repeat.error()
        self.ledger.repeat = self.ledger.repeat or repeat


class _Current(threading.local):
    scope: Scope | None = None


current = _Current()


def call_in(
    scope: Scope | None, fn: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]
) -> Any:
    current.scope, outer = scope, current.scope
    try:
        return fn(*args, **kwargs)
    finally:
        current.scope = outer
