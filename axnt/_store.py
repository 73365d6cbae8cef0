"""The state of one call to a boundary: what the caller gave, and what the call makes of it."""

import types
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import set_current_trace

from axnt._keep import keep
from axnt._scope import Restore, Scope
from axnt._sites import Site
from axnt._slots import Leaves, Slot, Source
from axnt._state import EMPTY, Path, State, as_state, with_entries
from quax import _jax
from quax._interpreter import Interpreter
from quax._value import is_value

_jax.hide_from_tracebacks(__file__)

# A boundary that finds this key in its state returns the defaults, and not the updated values.
# The key has no leaves, so it passes through `jit` and `vmap` and is part of their cache keys.
PROBE_KEY = "<probe>"
PROBE = State({PROBE_KEY: None})


_NEVER_VALUES = (*_jax.ARRAY_CLASSES, int, float, types.FunctionType, types.EllipsisType)


def holds_value(arguments: Sequence[Any]) -> bool:
    trees = [x for x in arguments if not isinstance(x, _NEVER_VALUES)]
    return bool(trees) and any(map(is_value, jax.tree.leaves(trees, is_leaf=is_value)))


class Store:
    __slots__ = ("branches", "given", "made", "started_from", "trace")

    def __init__(self, given: State, trace: Interpreter | None) -> None:
        self.given, self.trace = given, trace
        self.branches: dict[Path, State] = {(): given}
        self.made: dict[Source, Sequence[Any]] = {}
        self.started_from: dict[Path, Leaves] = {}

    def fetch(self, slots: Sequence[Slot], site: Site) -> list[Leaves]:
        trace = self.trace
        if trace is None:
            return [self._load(slot) for slot in slots]
        # A probed child sees its parent's Values as plain arrays, so its defaults must match them.
        box = _stand_in if PROBE_KEY in self.given and not trace.tag.has_values else trace.box
        with set_current_trace(trace.parent_trace):
            return [[box(x) for x in self._load(slot)] for slot in slots]

    def _branch(self, path: Path) -> State:
        if path not in self.branches:
            parent = self._branch(path[:-1])
            self.branches[path] = as_state(parent[path[-1]], path) if path[-1] in parent else EMPTY
        return self.branches[path]

    def lookup(self, slot: Slot) -> Leaves:
        """The given state's value for `slot`, or else its default."""
        branch = self._branch(slot.path[:-1])
        position = branch._positions.get(slot.path[-1])
        value = slot.default(self.made) if position is None else tuple.__getitem__(branch, position)
        return slot.flatten(value)

    def _load(self, slot: Slot) -> Leaves:
        leaves = self.started_from[slot.path] = self.lookup(slot)
        if slot.has_values or any(map(is_value, leaves)):
            self._check_values(slot, leaves)
        return leaves

    def _check_values(self, slot: Slot, leaves: Leaves) -> None:
        for x, declared in zip(leaves, _declared(slot)):
            if is_value(x) and self.trace is None:
                raise TypeError(
                    f"State {slot} is a quax Value, which earlier eager calls of this step never "
                    "reached. Call the step under `jax.jit`, or restore that key in every call."
                )
            # An outer interpreter shows its Values as plain arrays, and checks them itself.
            outer = _jax.enclosing(_jax.current_trace())
            is_disguised = not is_value(x) and any(isinstance(t, Interpreter) for t in outer)
            if is_value(declared) and not is_disguised and not _alike(x, declared):
                advice = "Give a Value of the declared structure."
                raise slot.mismatch(slot.unflatten(leaves), None, advice)

    def result(self, scope: Scope) -> State:
        """The state to return. Call it outside the interpreter."""
        written = {} if PROBE_KEY in self.given else scope.written
        if self.trace is not None:
            if self.trace.tag.has_values:
                changed = (restore for restore in scope.restores if restore.slot.path in written)
                written = {each.slot.path: self._unbox(each, written) for each in changed}
            if not _jax.is_eager(self.trace.parent_trace):
                written = self._keep_inputs(written)
        entries = {}
        for slot, _, _ in scope.restores:
            leaves = written.get(slot.path) or self.started_from[slot.path]
            entries[slot.path] = slot.unflatten(leaves)
        return with_entries(self.given, entries)

    def _unbox(self, restore: Restore, written: dict[Path, Leaves]) -> Leaves:
        """A Value must be written as the Value that it was: with the same units, for example."""
        slot = restore.slot
        leaves = self.trace.unbox_tree(written[slot.path])  # type: ignore[union-attr]
        for i, (old, declared) in enumerate(zip(self.started_from[slot.path], _declared(slot))):
            if _alike(leaves[i], old) or _alike(leaves[i], declared):
                continue
            value = slot.unflatten(leaves)
            if is_value(declared):
                raise slot.mismatch(value, restore.site, "Write a Value of the same structure.")
            try:
                leaves[i] = leaves[i].materialise()
            except Exception as error:
                raise slot.mismatch(value, restore.site, "Declare such a Value.") from error
        return slot.flatten(slot.unflatten(leaves), restore.site)

    def _keep_inputs(self, written: dict[Path, Leaves]) -> dict[Path, Leaves]:
        old = jax.tree.leaves({path: self.started_from[path] for path in written})
        new, structure = jax.tree.flatten(written)
        return structure.unflatten(keep(old, new))


def _stand_in(x: Any) -> Any:
    return jnp.zeros(x.aval().shape, x.aval().dtype) if is_value(x) else x


def _declared(slot: Slot) -> Leaves:
    return jax.tree.leaves(slot.template, is_leaf=is_value)


def _alike(a: Any, b: Any) -> bool:
    return jax.tree.structure(a) == jax.tree.structure(b)
