"""The state of one call to a boundary: what the caller gave, and what the call makes of it."""

import contextlib
import types
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import set_current_trace

from axnt._python.globals import MISSING
from axnt._python.sites import Site
from axnt._state.slots import Leaves, Slot, Source
from axnt._state.state import EMPTY, Path, State, as_state, with_entries
from axnt._tracing import jax_internals
from axnt._tracing.keep import keep
from axnt._tracing.scope import Update
from axnt.quax._interpreter import Interpreter
from axnt.quax._value import is_value

jax_internals.hide_from_tracebacks(__file__)

# A boundary that finds this key in its state returns the defaults, and not the updated values.
# The key has no leaves, so it passes through `jit` and `vmap` and is part of their cache keys.
PROBE_KEY = "<probe>"
PROBE = State({PROBE_KEY: None})


_NEVER_VALUES = (*jax_internals.ARRAY_CLASSES, int, float, types.FunctionType, types.EllipsisType)


def holds_value(arguments: Sequence[Any]) -> bool:
    for x in arguments:
        if not isinstance(x, _NEVER_VALUES):
            return any(map(is_value, jax.tree.leaves(arguments, is_leaf=is_value)))
    return False


class Store:
    __slots__ = ("branches", "given", "made", "started_from", "trace")

    def __init__(self, given: State, trace: Interpreter | None) -> None:
        self.given, self.trace = given, trace
        self.branches: dict[Path, State] = {(): given}
        self.made: dict[Source, Sequence[Any]] = {}
        self.started_from: dict[Path, Leaves] = {}

    def fetch(self, slots: Sequence[Slot], site: Site) -> list[Leaves]:
        found = []
        for slot in slots:
            value = self._given_value(slot.path)
            if slot.fits(value):
                leaves = self.started_from[slot.path] = [value]
            else:
                leaves = self._load(slot)
            found.append(leaves)
        return found

    def _given_value(self, path: Path) -> Any:
        branch = self.branches.get(path[:-1])
        if branch is None:
            parent = self._given_value(path[:-1])
            branch = EMPTY if parent is MISSING else as_state(parent, path[:-1])
            self.branches[path[:-1]] = branch
        position = branch._positions.get(path[-1])
        return MISSING if position is None else tuple.__getitem__(branch, position)

    def lookup(self, slot: Slot) -> Leaves:
        """The given state's value for `slot`, or else its default."""
        value = self._given_value(slot.path)
        return slot.flatten(slot.default(self.made) if value is MISSING else value)

    def _load(self, slot: Slot) -> Leaves:
        trace = self.trace
        with contextlib.nullcontext() if trace is None else set_current_trace(trace.parent_trace):
            leaves = self.started_from[slot.path] = self.lookup(slot)
            if not (slot.has_values or any(map(is_value, leaves))):
                return leaves
            self._check_values(slot, leaves)
            # A probed child sees its parent's Values as plain arrays, so its defaults must match.
            if trace is None or (PROBE_KEY in self.given and not trace.tag.has_values):
                return list(map(_stand_in, leaves))
            return list(map(trace.box, leaves))

    def _check_values(self, slot: Slot, leaves: Leaves) -> None:
        for x, declared in zip(leaves, _declared(slot)):
            if is_value(x) and self.trace is None:
                raise TypeError(
                    f"State {slot} is a quax Value, which earlier eager calls of this step never "
                    "reached. Call the step under `jax.jit`, or restore that key in every call."
                )
            # An outer interpreter shows its Values as plain arrays, and checks them itself.
            outer = jax_internals.enclosing(jax_internals.current_trace())
            is_disguised = not is_value(x) and any(isinstance(t, Interpreter) for t in outer)
            if is_value(declared) and not is_disguised and not _alike(x, declared):
                advice = "Give a Value of the declared structure."
                raise slot.mismatch(slot.unflatten(leaves), None, advice)

    def result(self, updates: Sequence[Update]) -> State:
        """The state to return. Call it outside the interpreter."""
        if self.trace is not None:
            updates = self._leave_interpreter(self.trace, updates)
        entries = []
        for slot, _, leaves in updates:
            entries.append((slot.path, slot.unflatten(leaves or self.started_from[slot.path])))
        return with_entries(self.given, entries)

    def _leave_interpreter(self, trace: Interpreter, updates: Sequence[Update]) -> Sequence[Update]:
        if PROBE_KEY in self.given:
            return [(slot, site, None) for slot, site, _ in updates]
        if trace.tag.has_values:
            updates = [(s, at, new and self._unbox(trace, s, at, new)) for s, at, new in updates]
        return updates if jax_internals.is_eager(trace.parent_trace) else self._keep_inputs(updates)

    def _unbox(self, trace: Interpreter, slot: Slot, site: Site, written: Leaves) -> Leaves:
        """A Value must be written as the Value that it was: with the same units, for example."""
        leaves = trace.unbox_tree(written)
        for i, (old, declared) in enumerate(zip(self.started_from[slot.path], _declared(slot))):
            if _alike(leaves[i], old) or _alike(leaves[i], declared):
                continue
            value = slot.unflatten(leaves)
            if is_value(declared):
                raise slot.mismatch(value, site, "Write a Value of the same structure.")
            try:
                leaves[i] = leaves[i].materialise()
            except Exception as error:
                raise slot.mismatch(value, site, "Declare such a Value.") from error
        return slot.flatten(slot.unflatten(leaves), site)

    def _keep_inputs(self, updates: Sequence[Update]) -> Sequence[Update]:
        """Ties the old value of each written key to the first array that is written."""
        old = jax.tree.leaves([self.started_from[slot.path] for slot, _, new in updates if new])
        for i, (slot, site, leaves) in enumerate(updates):
            arrays, structure = jax.tree.flatten(leaves)
            if arrays:
                kept = structure.unflatten([keep(*old, arrays[0]), *arrays[1:]])
                return [*updates[:i], (slot, site, kept), *updates[i + 1 :]]
        return updates


def _stand_in(x: Any) -> Any:
    return jnp.zeros(x.aval().shape, x.aval().dtype) if is_value(x) else x


def _declared(slot: Slot) -> Leaves:
    return jax.tree.leaves(slot.template, is_leaf=is_value)


def _alike(a: Any, b: Any) -> bool:
    return jax.tree.structure(a) == jax.tree.structure(b)
