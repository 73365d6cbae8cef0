"""Refuses state in a custom derivative's function, also where JAX would run only its rule."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import jax
from jax.extend.core import primitives, set_current_trace

from axnt._python.globals import LostWrite
from axnt._tracing import jax_internals
from axnt._tracing.scope import call_in, in_boundary

jax_internals.hide_from_tracebacks(__file__)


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


def _rehearse(trace: Any, args: Sequence[Any], params: dict[str, Any]) -> None:
    """Traces the function as a call without `grad` would, in which a block raises."""
    fun = params["subfuns"][0]
    if not (
        jax_internals.differentiates(trace) and in_boundary() and jax_internals.runs_user_code(fun)
    ):
        return
    with set_current_trace(trace), _only_state_errors(fun):
        jax_internals.call_abstractly(fun, list(map(jax.typeof, args)))
        return
    values = list(map(jax_internals.to_concrete_value, args))  # It may branch on them in Python.
    if all(x is not None for x in values):
        with jax.core.eval_context(), _only_state_errors(fun):
            call_in(None, fun.call_wrapped, values, {})


def install() -> None:
    for primitive in (primitives.custom_jvp_call_p, primitives.custom_vjp_call_p):
        jax_internals.intercept_bind(primitive, _rehearse)
