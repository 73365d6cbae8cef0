"""Every use of JAX's private modules outside quax. What quax needs too is passed on from there."""

import functools
import json
import operator
import os
from collections.abc import Callable, Iterator, Sequence
from types import CodeType
from typing import Any

import jax
import jax.extend.core as jex
from jax._src import core, effects, source_info_util
from jax._src.array import ArrayImpl
from jax._src.core import to_concrete_value
from jax._src.export import _export
from jax._src.interpreters import ad, partial_eval

from axnt.quax._jax import (
    Jaxpr,
    consts_as_inputs,
    current_trace,
    evaluate,
    forget_calls,
    hide_from_tracebacks,
    remat_p,
)

__all__ = [
    "Jaxpr",
    "consts_as_inputs",
    "current_trace",
    "evaluate",
    "forget_calls",
    "hide_from_tracebacks",
    "remat_p",
    "to_concrete_value",
]

# Checking for these is several times faster than checking for `jax.Array`.
ARRAY_CLASSES = (ArrayImpl, core.Tracer)

_JAX_FOLDER = os.path.join(*jax.__path__, "")

# A block asks this several times, so it is made of C calls.
is_eager: Callable[[Any], bool] = functools.partial(operator.is_, core.eval_trace)


def staged_for(trace: Any) -> tuple[str, str] | None:
    """If `trace` builds a jaxpr: the transform that asked for it, and the function's name."""
    if not isinstance(trace, partial_eval.DynamicJaxprTrace):
        return None
    info: Any = trace.frame.debug_info
    return info.traced_for, info.func_name


def enclosing(trace: Any) -> Iterator[Any]:
    """`trace`, and each trace around it."""
    while trace is not None:
        yield trace
        trace = getattr(trace, "parent_trace", None)


def is_live(tracer: Any) -> bool:
    """Whether the transform that made `tracer` encloses the code now running."""
    tag = getattr(tracer._trace, "tag", tracer._trace)
    return any(getattr(trace, "tag", trace) is tag for trace in enclosing(current_trace()))


def _open(jaxpr: Jaxpr) -> Jaxpr:
    return jaxpr if isinstance(jaxpr, core.Jaxpr) else jaxpr.jaxpr


def _close(jaxpr: Jaxpr, consts: Sequence[Any]) -> Jaxpr:
    closed_class = getattr(core, "ClosedJaxpr", None)
    return closed_class(jaxpr, consts) if closed_class else jaxpr.with_consts(consts)


def keep_outputs(closed: Jaxpr, wanted: Sequence[bool]) -> tuple[Jaxpr, list[bool]]:
    """The part of `closed` that computes the wanted outputs, and which inputs it needs.

    Unlike JAX's own dead code elimination, this drops effects such as prints too.
    """

    def without_effects(jaxpr: Jaxpr) -> Jaxpr:
        eqns = []
        for eqn in jaxpr.eqns:
            if eqn.effects and eqn.primitive.name in ("jit", "shard_map"):
                body = eqn.params["jaxpr"]
                pure = without_effects(_open(body))
                pure = pure if body is _open(body) else _close(pure, body.consts)
                eqn = eqn.replace(params={**eqn.params, "jaxpr": pure})
            eqns.append(eqn.replace(effects=jex.no_effects) if eqn.effects else eqn)
        return jaxpr.replace(eqns=eqns, effects=jex.no_effects)

    jaxpr = without_effects(_open(closed)) if closed.effects else _open(closed)
    jaxpr, used_consts, used_inputs = partial_eval.dce_jaxpr_consts(jaxpr, wanted)
    consts = [const for const, used in zip(closed.consts, used_consts) if used]
    return _close(jaxpr, consts), used_inputs


def call_abstractly(fun: Any, avals: Sequence[Any]) -> None:
    """Runs a flat function on tracers, and builds no jaxpr that JAX could cache."""
    trace = partial_eval.DynamicJaxprTrace(fun.debug_info, parent_trace=current_trace())
    try:
        with jex.set_current_trace(trace):
            fun.call_wrapped(*(trace.new_arg(aval, source_info_util.current()) for aval in avals))
    finally:
        trace.invalidate()


def runs_user_code(fun: Any) -> bool:
    """False for a flat function that is JAX's own, such as relu, or that replays a jaxpr."""
    replays = getattr(fun.f, "func", None) is core.jaxpr_as_fun.__wrapped__
    return not (replays or (fun.debug_info.func_filename or "").startswith(_JAX_FOLDER))


def differentiates(trace: Any) -> bool:
    return isinstance(trace, ad.JVPTrace | ad.LinearizeTrace)


def allow_in_control_flow(effect: type) -> None:
    effects.control_flow_allowed_effects.add_type(effect)
    effects.remat_allowed_effects.add_type(effect)


def intercept_bind(primitive: jex.Primitive, handler: Callable[..., Any]) -> None:
    """Calls `handler(trace, args, params)` first; unless it gives None, that is the result."""
    proceed = primitive.bind_with_trace

    def bind_with_trace(trace: Any, args: Any, avals: Any, params: Any, /) -> Any:
        result = handler(trace, args, params)
        return proceed(trace, args, avals, params) if result is None else result

    primitive.def_bind_with_trace(bind_with_trace)


def serialise_family(
    name: str, cls: type, fields: Sequence[str], build: Callable[[Any, Any], Any]
) -> None:
    """Lets `jax.export` store the named tuple `cls`, and rebuild it with `build(fields, values)`.

    The public call needs each class to exist before loading, which a fresh process cannot arrange.
    """
    _export.serialization_registry[cls] = name, lambda _: json.dumps(fields).encode()
    loader: Any = cls, json.loads, build
    _export.deserialization_registry.setdefault(name, loader)


def builds_jaxpr(code: CodeType) -> bool:
    """Whether `code`, on the call stack, is JAX tracing the functions above it to a jaxpr."""
    return code.co_filename == partial_eval.__file__ and code.co_name.startswith("trace_to_jaxpr")


def donates(jitted: Any) -> bool:
    return bool(jitted._jit_info.donate_argnums or jitted._jit_info.donate_argnames)


def static_parameters(jitted: Any) -> tuple[str, ...]:
    return jitted._jit_info.static_argnames
