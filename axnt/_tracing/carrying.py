"""Carries state through plain `lax.scan`, `while_loop`, `cond` and `jax.checkpoint`.

As soon as one of these is bound with state in its body, it becomes a read, the same primitive
with the state in its carry, and a commit. That happens before any enclosing `grad` or `vmap`
sees it, so they transform exactly the program that threading by hand would have given.
"""

import functools
from collections.abc import Iterator, Sequence
from typing import Any

from jax.extend.core import Primitive, primitives, set_current_trace

from axnt._python.globals import check_not_mutated
from axnt._state.slots import Leaves, Slot, shared
from axnt._state.state import Path
from axnt._tracing import jax_internals
from axnt._tracing.scope import STATE_EFFECT, Restore, Scope, call_in, commit_p, read_p, scope_for
from axnt.quax import _control_flow

jax_internals.hide_from_tracebacks(__file__)

Carried = dict[Path, Leaves]


def _run(
    jaxpr: jax_internals.Jaxpr, operands: Sequence[Any], carried: Carried
) -> tuple[list[Any], Carried]:
    scope = Scope(lambda slots, _: [carried[slot.path] for slot in slots])
    results = call_in(scope, jax_internals.evaluate, (jaxpr, operands), {})
    return results, carried | {slot.path: new for slot, _, new in scope.updates if new is not None}


def _restores_in(jaxpr: jax_internals.Jaxpr) -> Iterator[Restore]:
    # Inner control flow has been through `_carry` already, so nothing hides below this level.
    for eqn in jaxpr.eqns:
        if eqn.primitive is commit_p:
            yield from eqn.params["restores"]


def _carry(
    primitive: Primitive, trace: Any, operands: Sequence[Any], params: dict[str, Any]
) -> list[Any] | None:
    check_not_mutated()
    bodies = _control_flow.bodies(primitive, params)
    if not any(STATE_EFFECT in body.effects for body in bodies):
        return None
    if primitive is primitives.while_p:
        for slot, site, written in _restores_in(params["cond_jaxpr"]):
            if written:
                raise RuntimeError(
                    f"State {slot} is written at {site}, in the predicate of a while_loop. A "
                    "predicate may only read state. Move the write into the loop's body."
                )
    slots: dict[Path, Slot] = {}
    reads = [eqn.params for body in bodies for eqn in body.eqns if eqn.primitive is read_p]
    for slot in (slot for each in reads for slot in each["slots"]):
        slots[slot.path] = shared(slots.get(slot.path, slot), slot)
    restores: dict[Path, Restore] = {}
    for restore in (restore for body in bodies for restore in _restores_in(body)):
        path = restore.slot.path
        if restore.written or path not in restores:
            restores[path] = restore
    scope = scope_for(trace)
    with set_current_trace(trace):
        carried = dict(zip(slots, scope.read(list(slots.values()), reads[0]["site"])))
        results, carried = _control_flow.rebuild(primitive, params, _run, operands, carried)
        scope.commit(
            [(slots[p], r.site, carried[p] if r.written else None) for p, r in restores.items()]
        )
    return results


def install() -> None:
    """Control flow without state passes through untouched."""
    for primitive in _control_flow.PRIMITIVES:
        jax_internals.intercept_bind(primitive, functools.partial(_carry, primitive))
