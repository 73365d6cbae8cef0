"""Every use of JAX's private modules, and every difference between the supported versions."""

import functools
import json
import operator
import os
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import CodeType
from typing import Any

import jax
import jax.extend.core as jex
import numpy as np
from jax._src import core, dtypes, effects, hijax, source_info_util
from jax._src.ad_checkpoint import remat_p
from jax._src.array import ArrayImpl
from jax._src.core import pvary_p, to_concrete_value
from jax._src.export import _export
from jax._src.interpreters import ad, partial_eval
from jax._src.lax.parallel import psum_invariant_p
from jax._src.sharding_impls import UNSPECIFIED
from jax._src.traceback_util import register_exclusion as hide_from_tracebacks
from jax._src.util import weakref_lru_cache

__all__ = [
    "UNSPECIFIED",
    "hide_from_tracebacks",
    "psum_invariant_p",
    "pvary_p",
    "remat_p",
    "to_concrete_value",
    "weakref_lru_cache",
]

Jaxpr = Any  # `Jaxpr` or `ClosedJaxpr`, which JAX 0.12 merges.

# Checking for these is several times faster than checking for `jax.Array`.
ARRAY_CLASSES = (ArrayImpl, core.Tracer)

HiPrim: Any = vars(hijax).get("HiPrim") or vars(hijax)["VJPHiPrimitive"]
MappingSpec = hijax.MappingSpec

_JAX_FOLDER = os.path.join(*jax.__path__, "")
_ACTIVATIONS = {id(f.fun) for f in vars(jax.nn).values() if isinstance(f, jax.custom_jvp)}
_BWD_RETURNS_LOGS = hasattr(jax.custom_vjp, "defvjp_with_logs")

# A block asks these several times, so they are made of C calls.
current_trace: Callable[[], Any] = functools.partial(getattr, core.trace_state_strong_ref, "value")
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


def evaluate(jaxpr: Jaxpr, args: Sequence[Any]) -> list[Any]:
    return core.eval_jaxpr(_open(jaxpr), getattr(jaxpr, "consts", ()), *args)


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


def consts_as_inputs(closed: Jaxpr) -> tuple[Jaxpr, list[Any]]:
    """A jaxpr that takes the constants of `closed` as leading inputs, and those constants."""
    return partial_eval.separate_consts(closed)


def scan_arity(params: Mapping[str, Any]) -> tuple[int, int]:
    """How many of a scan's operands are constants, and how many are carried."""
    if "ft_in" in params:
        consts, carry, _ = params["ft_in"].unpack()
        return len(consts), len(carry)
    return params["num_consts"], params["num_carry"]


def is_inlined(params: Mapping[str, Any]) -> bool:
    """Whether JAX would inline this `jit` while tracing, as it does for most of `jax.numpy`."""
    inline = params["inline"]
    return inline if isinstance(inline, bool) else inline.name == "JAX_EARLY"


def forget_calls(fun: Any) -> None:
    """Resets the flat function of a custom derivative, which JAX expects to be called once."""
    for store in fun.stores:
        if store:
            store.reset()


def call_again(fun: Any, *args: Any) -> Any:
    forget_calls(fun)
    return fun.call_wrapped(*args)


def call_abstractly(fun: Any, avals: Sequence[Any]) -> None:
    """Runs a flat function on tracers, and builds no jaxpr that JAX could cache."""
    trace = partial_eval.DynamicJaxprTrace(fun.debug_info, parent_trace=current_trace())
    try:
        with jex.set_current_trace(trace):
            fun.call_wrapped(*(trace.new_arg(aval, source_info_util.current()) for aval in avals))
    finally:
        trace.invalidate()  # Or its constants would stay alive for good.


def runs_user_code(fun: Any) -> bool:
    """False for a flat function that is JAX's own, such as relu, or that replays a jaxpr."""
    replays = getattr(fun.f, "func", None) is core.jaxpr_as_fun.__wrapped__
    return not (replays or (fun.debug_info.func_filename or "").startswith(_JAX_FOLDER))


def is_activation(fun: Any) -> bool:
    """Whether this flat function is one such as `jax.nn.relu`, which closes over nothing."""
    return id(fun.f) in _ACTIVATIONS


def differentiates(trace: Any) -> bool:
    return isinstance(trace, ad.JVPTrace | ad.LinearizeTrace)


def call_bwd(bwd: Any, *args: Any) -> list[Any]:
    result = bwd.call_wrapped(*args)
    return result[0] if _BWD_RETURNS_LOGS else result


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


class _Refusal:
    """An aval that raises its error as soon as anything looks at it."""

    def __init__(self, error: Exception) -> None:
        self.error = error

    def __getattribute__(self, name: str) -> Any:
        raise object.__getattribute__(self, "error")


def refuse_as_operand(cls: type, explain: Callable[[Any], Exception]) -> None:
    """Makes JAX raise `explain(x)` when it is given an instance of `cls` as an array."""

    def typeof(x: Any) -> Any:
        # `bind` would replace the error with its own, so there it has to come a moment later.
        if sys._getframe(2).f_code is core.Primitive.bind.__code__:
            return _Refusal(explain(x))
        raise explain(x)

    core.pytype_aval_mappings[cls] = typeof
    dtypes.register_canonicalize_value_handler(cls, None)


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


def known_scalar(x: Any) -> Any:
    """The one number that fills `x`, if that is known while tracing, or else None."""
    if not isinstance(x, core.Tracer):
        values = np.unique(x)
        return values[0] if len(values) == 1 else None
    if not isinstance(x, partial_eval.DynamicJaxprTracer):
        return None
    if x.parent and x.parent.primitive.name in ("broadcast_in_dim", "convert_element_type"):
        value = known_scalar(x.parent.in_tracers[0])
        return None if value is None else value.astype(x.dtype)
    constant = x.full_lower()
    return None if constant is x else known_scalar(constant)
