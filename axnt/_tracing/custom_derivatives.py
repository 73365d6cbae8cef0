"""Keeps state out of a custom derivative: its function, its rules, and what JAX would skip."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
from jax.custom_derivatives import zero_from_primal
from jax.extend import linear_util
from jax.extend.core import set_current_trace

from axnt._python.uses import LostWrite
from axnt._tracing import jax_internals
from axnt._tracing.scopes import Ledger, Scope, call_in, current

jax_internals.hide_from_tracebacks(__file__)

# A scope that no trace leads to. Unlike None, it tells that there is a boundary further out.
_CUT_OFF = Scope(Ledger(lambda slots, site: []))
_CUT_OFF.ledger.trace = object()


@contextlib.contextmanager
def _only_state_errors(fun: Any) -> Iterator[None]:
    try:
        yield
    except (NameError, LostWrite):
        raise
    except Exception:
        return  # JAX is not going to call the function, so it may fail in any other way.
    finally:
        jax_internals.forget_calls(fun)


def _rehearse(trace: Any, fun: Any, args: Sequence[Any]) -> None:
    """Traces the function as a call without `grad` would, in which a block raises."""
    branches_on_values = False
    with set_current_trace(trace), _only_state_errors(fun):
        try:
            jax_internals.call_abstractly(fun, list(map(jax.typeof, args)))
        except jax.errors.TracerBoolConversionError:
            branches_on_values = True
    values = list(map(jax_internals.to_concrete_value, args)) if branches_on_values else [None]
    if all(x is not None for x in values):
        # These tracers can decide an `if`, but NumPy and callbacks refuse them, and so do not run.
        with jax.core.eval_context(), _only_state_errors(fun):
            jax.jvp(fun.call_wrapped, values, zero_from_primal(values))


@linear_util.transformation2
def _cut_off(rule: Callable[..., Any], *args: Any) -> Any:
    return call_in(_CUT_OFF, rule, args, {})


def guard(bind: Callable[..., Any], trace: Any, args: Any, avals: Any, params: Any) -> Any:
    """Stands in for the `bind_with_trace` of `custom_jvp` and `custom_vjp`."""
    fun, *rules = params["subfuns"]
    if current.scope is None or not jax_internals.runs_user_code(fun):
        return bind(trace, args, avals, params)
    if jax_internals.differentiates(trace):
        call_in(_CUT_OFF, _rehearse, (trace, fun, args), {})
    # A backward rule runs later, when the branch that it was called in is no longer current.
    params = {**params, "subfuns": (fun, *map(_cut_off, rules))}
    return call_in(_CUT_OFF, bind, (trace, args, avals, params), {})
