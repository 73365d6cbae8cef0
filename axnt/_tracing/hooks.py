"""Everything that importing axnt changes in JAX. Code without state passes through each untouched.

If JAX no longer has what a hook replaces, the import fails: no guard is ever skipped in silence.
"""

import functools
from collections.abc import Callable
from typing import Any

from jax.extend.core import Primitive, primitives

from axnt._python.globals import check_containers, lend_containers
from axnt._tracing import carrying, custom_derivatives, jax_internals, stale_traces
from axnt._tracing.primitives import STATE_EFFECT, StateEffect, refuse_staged_state
from axnt.quax import _control_flow

jax_internals.hide_from_tracebacks(__file__)


def _bind_control_flow(
    primitive: Primitive, bind: Callable[..., Any], /, *operands: Any, **params: Any
) -> Any:
    if stale_traces.pending.any:
        stale_traces.evict()
    return carrying.carry(primitive, bind, *operands, **params)


def _before_jit(function: Any, jaxpr: jax_internals.Jaxpr) -> bool:
    if STATE_EFFECT in jaxpr.effects:
        refuse_staged_state(
            jaxpr, jax_internals.Staging("jit", getattr(function, "__name__", "it"), "")
        )
    if is_stale := stale_traces.is_pending(function):
        stale_traces.evict()
    return is_stale


def install() -> None:
    jax_internals.allow_in_control_flow(StateEffect)
    for primitive in _control_flow.PRIMITIVES:
        jax_internals.intercept(primitive, "bind", functools.partial(_bind_control_flow, primitive))
    for primitive in (primitives.custom_jvp_call_p, primitives.custom_vjp_call_p):
        jax_internals.intercept(primitive, "bind_with_trace", custom_derivatives.guard)
    jax_internals.intercept_jit(_before_jit)
    jax_internals.watch_staging(lend_containers, check_containers)
    jax_internals.hold_serialisable_classes_weakly()
