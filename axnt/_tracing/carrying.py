"""Carries state through plain `lax.scan`, `while_loop`, `cond` and `jax.checkpoint`.

As soon as one of these is bound with state in its body, it becomes a read, the same primitive
with the state in its carry, and a commit. That happens before any enclosing `grad` or `vmap`
sees it, so they transform exactly the program that threading by hand would have given.
"""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import lax
from jax.extend.core import Primitive, primitives

from axnt._python.sites import Site
from axnt._state import random_keys
from axnt._state.slots import Leaves, Slot, shared
from axnt._state.state import Path
from axnt._tracing import jax_internals, meshes
from axnt._tracing.primitives import STATE_EFFECT, Restore, commit_p, read_p
from axnt._tracing.routes import needs_loop, route_from
from axnt._tracing.scopes import Ledger, Repeat, Scope, call_in
from axnt.quax import _control_flow

jax_internals.hide_from_tracebacks(__file__)

Jaxpr = jax_internals.Jaxpr

# Splitting a key in two takes the numbers 0 and 1.
_FOR_PREDICATE, _AFTER_PREDICATE = 2, 3


class _Carried(NamedTuple):
    values: dict[Path, Leaves]
    index: Any  # The iteration, if any key is stacked.


@dataclasses.dataclass(frozen=True)
class _Body:
    """Runs a jaxpr on the carried state. It is part of a cache's key, so it holds no arrays."""

    stacked: frozenset[Path]  # The keys of which each iteration has one row.
    stride: int
    predicate: Jaxpr | None
    drawn_by_predicate: frozenset[Path]
    has_mesh: bool

    def __call__(
        self, jaxpr: Jaxpr, operands: Sequence[Any], carried: _Carried
    ) -> tuple[list[Any], _Carried]:
        values, index = dict(carried.values), carried.index
        # A predicate cannot advance a stream, so it branches off and the body steps past that.
        number = _FOR_PREDICATE if jaxpr is self.predicate else _AFTER_PREDICATE
        values |= _folded(values, self.drawn_by_predicate, number)
        rows = {
            path: [
                lax.dynamic_index_in_dim(x, index, 0, False, allow_negative_indices=False)
                for x in values[path]
            ]
            for path in self.stacked
        }
        readable = values | rows

        def evaluate(*operands: Any) -> list[Any]:
            ledger = Ledger(lambda slots, _: [readable[slot.path] for slot in slots])
            scope = Scope(ledger, in_order=True)  # `_repeat_in` finds second restores.
            results = call_in(scope, jax_internals.evaluate, (jaxpr, operands), {})
            written.update((p, new) for p, (_, _, new) in ledger.saved.items() if new is not None)
            return results

        written: dict[Path, Leaves] = {}
        if self.has_mesh and not _was_traced_for(jaxpr, readable):
            results = meshes.retyping(evaluate, operands)
        else:
            results = evaluate(*operands)
        for path, leaves in written.items():
            if path in self.stacked:
                leaves = [_with_row(x, row, index) for x, row in zip(values[path], leaves)]
            values[path] = leaves
        if self.has_mesh:
            values = meshes.widen(values, carried.values)
        return results, _Carried(values, None if index is None else index + self.stride)


def _was_traced_for(body: Jaxpr, values: Mapping[Path, Leaves]) -> bool:
    return all(
        read["avals"] == tuple(jax.typeof(x) for slot in read["slots"] for x in values[slot.path])
        for read in _params_of(read_p, body)
    )


def _with_row(stack: Any, row: Any, index: Any) -> Any:
    stack, row = meshes.match_row(stack, row)
    return lax.dynamic_update_index_in_dim(stack, row, index, 0, allow_negative_indices=False)


def _folded(values: Mapping[Path, Leaves], paths: frozenset[Path], number: int) -> dict[Path, Any]:
    return {path: [random_keys.fold(x, number) for x in values[path]] for path in paths}


def _params_of(primitive: Primitive, *bodies: Jaxpr) -> list[Any]:
    # Inner control flow has been carried already, so nothing hides below this level.
    return [eqn.params for body in bodies for eqn in body.eqns if eqn.primitive is primitive]


def _restores_in(*bodies: Jaxpr) -> list[Restore]:
    return [each for params in _params_of(commit_p, *bodies) for each in params["restores"]]


def _repeat_in(body: Jaxpr) -> Repeat | None:
    claimed: dict[str, Site] = {}
    for params in _params_of(commit_p, body):
        if params["repeat"] is not None:
            return params["repeat"]
        restores = [each for each in params["restores"] if not each.slot.repeatable]
        for slot, site, _ in restores:
            if slot.path[0] in claimed:
                return Repeat(slot.path, claimed[slot.path[0]], site)
        claimed.update((slot.path[0], site) for slot, site, _ in restores)
    return None


def _drawn_by(predicate: Jaxpr) -> frozenset[Path]:
    writes = [each for each in _restores_in(predicate) if each.written]
    for slot, site, _ in writes:
        if not slot.is_stream:
            raise RuntimeError(
                f"State {slot} is written at {site}, in the predicate of a while_loop. A "
                "predicate may only read state. Move the write into the loop's body."
            )
    return frozenset(each.slot.path for each in writes)


def _slots_in(
    primitive: Primitive, params: Mapping[str, Any], reads: list[Any]
) -> tuple[dict[Path, Slot], frozenset[Path]]:
    """Each key's slot as it is seen from outside, and the keys that this loop stacks."""
    slots: dict[Path, Slot] = {}
    stacked = set()
    for read in reads:
        for slot in read["slots"]:
            if slot.per_iteration and primitive is primitives.while_p:
                needs_loop(slot, read["site"])
            if slot.per_iteration and primitive is primitives.scan_p:
                slot = slot.stacked(params["length"])
                stacked.add(slot.path)
            slots[slot.path] = shared(slots.get(slot.path, slot), slot)
    return slots, frozenset(stacked)


def carry(primitive: Primitive, bind: Callable[..., Any], *operands: Any, **params: Any) -> Any:
    """Stands in for the `bind` of control flow. A body without state passes untouched."""
    bodies = _control_flow.bodies(primitive, params)
    if not any(STATE_EFFECT in body.effects for body in bodies):
        return bind(*operands, **params)
    reads = _params_of(read_p, *bodies)
    slots, stacked = _slots_in(primitive, params, reads)
    drawn = _drawn_by(params["cond_jaxpr"]) if primitive is primitives.while_p else frozenset()
    restores: dict[Path, Restore] = {}
    for restore in _restores_in(*bodies):
        if restore.written or restore.slot.path not in restores:
            restores[restore.slot.path] = restore
    stride = -1 if params.get("reverse") else 1
    first_index = np.int32(0 if stride == 1 else params["length"] - 1) if stacked else None
    has_mesh = not jax.sharding.get_abstract_mesh().empty
    body = _Body(stacked, stride, params["cond_jaxpr"] if drawn else None, drawn, has_mesh)

    route = route_from(jax_internals.current_trace())
    values = dict(zip(slots, route.read(list(slots.values()), reads[0]["site"])))
    carried = _Carried(values, first_index)
    if stacked and params["length"] == 0:  # There is no row to trace the body on.
        results = _control_flow.rebuild(primitive, params, _without_rows, operands, ())[0]
    else:
        if has_mesh:
            carried = meshes.settle(body, bodies, carried)
        results, carried = _control_flow.rebuild(primitive, params, body, operands, carried)
    values = carried.values | _folded(carried.values, drawn, _AFTER_PREDICATE)
    updates = [(slots[p], r.site, values[p] if r.written else None) for p, r in restores.items()]
    route.commit(updates, next(filter(None, map(_repeat_in, bodies)), None))
    return results


def _without_rows(jaxpr: Jaxpr, operands: Sequence[Any], extra: Any) -> tuple[list[Any], Any]:
    return [jax.numpy.zeros(aval.shape, aval.dtype) for aval in jaxpr.out_avals], extra
