"""A boundary's interpreter: quax's dispatch, with a rule for reads and one for the commit.

It need not be JAX's current trace until a Value turns up. An eager step leaves it out until then,
because under any trace eager operations leave their fast path and take several times as long.
"""

import types
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive, set_current_trace

from axnt._python.sites import Site
from axnt._state.slots import Leaves, Slot
from axnt._state.state import State, with_entries
from axnt._tracing import jax_internals, probing
from axnt._tracing.keep import keep_inputs
from axnt._tracing.primitives import commit_p, read_p
from axnt._tracing.routes import needs_loop
from axnt._tracing.scopes import Ledger, Scope, Update, call_in, current
from axnt._tracing.store import Store
from axnt.quax._interpreter import Interpreter
from axnt.quax._value import is_value

jax_internals.hide_from_tracebacks(__file__)

_NEVER_VALUES = (*jax_internals.ARRAY_CLASSES, int, float, types.FunctionType, types.EllipsisType)


def holds_value(arguments: Sequence[Any]) -> bool:
    for x in arguments:
        if isinstance(x, _NEVER_VALUES):
            continue
        if isinstance(x, State):
            if holds_value(x):
                return True
        elif any(map(is_value, jax.tree.leaves(x, is_leaf=is_value))):
            return True
    return False


class BoundaryInterpreter(Interpreter):
    """Serves one call of a boundary. Its re-entries, for higher-order primitives, have no store."""

    store: Store
    ledger: Ledger

    def step(
        self, given: State, fn: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]
    ) -> tuple[State, Any, list[Slot]]:
        """Gives the new state, the function's result, and the slots that it restored."""
        self.store = Store(given)
        self.ledger = ledger = Ledger(self._fetch)
        try:
            if holds_value((fn, *args, *kwargs.values())):
                fn, args, kwargs = jax.tree.map(self.box, (fn, args, kwargs), is_leaf=is_value)
            # With no state yet, a Value may be the default of a key that is deep in a transform.
            is_lazy = given and jax_internals.is_eager(ledger.trace) and not holds_value(given)
            if self.tag.has_values or not is_lazy:
                self.become_current()
            try:
                result = call_in(Scope(ledger), fn, args, kwargs)
            finally:
                if ledger.trace is self:
                    jax_internals.set_trace(self.parent_trace)
            state, slots = self.dispatch(commit_p, [], {"updates": ledger.saved.values()})
            return state, self.unbox_tree(result), slots
        finally:
            del self.store, self.ledger  # They hold tracers, which hold this interpreter.

    def become_current(self) -> None:
        jax_internals.share_level(self)
        jax_internals.set_trace(self)
        self.ledger.trace = self

    def dispatch(self, primitive: Primitive, operands: list[Any], params: dict[str, Any]) -> Any:
        if rule := _RULES.get(primitive):
            return rule(self, params)
        return super().dispatch(primitive, operands, params)

    def _fetch(self, slots: Sequence[Slot], site: Site) -> list[Leaves]:
        return self.dispatch(read_p, [], {"slots": slots, "site": site})

    def _read_rule(self, params: dict[str, Any]) -> list[Leaves]:
        values = []
        for slot in params["slots"]:
            if slot.per_iteration:
                needs_loop(slot, params["site"])
            value = self.store.given_value(slot.path)
            values.append([value] if slot.fits(value) else self._load(slot))
        return values

    def _load(self, slot: Slot) -> Leaves:
        with set_current_trace(self.parent_trace):
            leaves = self.store.lookup(slot)
            if not (slot.has_values or any(map(is_value, leaves))):
                return leaves
            _check_given_values(slot, leaves)
            # A probed child sees its parent's Values as plain arrays, so its defaults must match.
            if probing.is_probe(self.store.given) and not self.tag.has_values:
                return list(map(_stand_in, leaves))
            leaves = list(map(self.box, leaves))
        if self.tag.has_values and self.ledger.trace is not self:
            self.become_current()
        return leaves

    def _commit_rule(self, params: dict[str, Any]) -> tuple[State, list[Slot]]:
        store, fetched, updates = self.store, self.ledger.fetched, params["updates"]
        if probing.is_probe(store.given):
            slots = [slot for slot, _, _ in updates]
            started = [slot for slot in slots if slot.path in store.started]
            return probing.with_defaults(store.given, started), slots
        if store.started and store.given:
            store.check_not_misplaced(self.ledger.saved)
        if self.tag.has_values:
            fetched = {path: self.unbox_tree(leaves) for path, leaves in fetched.items()}
            updates = [self._unbox(update, fetched[update[0].path]) for update in updates]
        if not jax_internals.is_eager(self.parent_trace):
            updates = keep_inputs(list(updates), fetched)
        entries, slots = [], []
        for slot, _, written in updates:
            entries.append((slot.path, slot.unflatten(written or fetched[slot.path])))
            slots.append(slot)
        return with_entries(store.given, entries), slots

    def _unbox(self, update: Update, before: Leaves) -> Update:
        """A Value must be written as the Value that it was: with the same units, for example."""
        slot, site, written = update
        if written is None:
            return update
        leaves = self.unbox_tree(written)
        for i, (old, declared) in enumerate(zip(before, _declared(slot))):
            if _alike(leaves[i], old) or _alike(leaves[i], declared):
                continue
            value = slot.unflatten(leaves)
            if is_value(declared):
                raise slot.mismatch(value, site, "Write a Value of the same structure.")
            try:
                leaves[i] = leaves[i].materialise()
            except Exception as error:
                raise slot.mismatch(value, site, "Declare such a Value.") from error
        return slot, site, slot.flatten(slot.unflatten(leaves), site)


_RULES: dict[Primitive, Callable[..., Any]] = {
    read_p: BoundaryInterpreter._read_rule,
    commit_p: BoundaryInterpreter._commit_rule,
}


def awaken(trace: Any) -> Any:
    """The current trace, once a boundary directly above has made its interpreter that."""
    ledger = current.scope and current.scope.ledger
    owner = getattr(ledger and ledger.fetch, "__self__", None)
    if isinstance(owner, BoundaryInterpreter) and owner.ledger.trace is trace:
        owner.become_current()
    return jax_internals.current_trace()


def _check_given_values(slot: Slot, leaves: Leaves) -> None:
    # An outer interpreter shows its Values as plain arrays, and checks them itself.
    outer = jax_internals.enclosing(jax_internals.current_trace())
    may_be_disguised = any(isinstance(trace, Interpreter) for trace in outer)
    for x, declared in zip(leaves, _declared(slot)):
        is_disguised = may_be_disguised and not is_value(x)
        if is_value(declared) and not is_disguised and not _alike(x, declared):
            advice = "Give a Value of the declared structure."
            raise slot.mismatch(slot.unflatten(leaves), None, advice)


def _stand_in(x: Any) -> Any:
    return jnp.zeros(x.aval().shape, x.aval().dtype) if is_value(x) else x


def _declared(slot: Slot) -> Leaves:
    return jax.tree.leaves(slot.template, is_leaf=is_value)


def _alike(a: Any, b: Any) -> bool:
    return jax.tree.structure(a) == jax.tree.structure(b)
