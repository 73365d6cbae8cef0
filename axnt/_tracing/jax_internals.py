"""Every use of JAX's private modules outside quax. What quax needs too is passed on from there."""

import contextlib
import functools
import json
import operator
import os
import sys
import weakref
from collections.abc import Callable, Iterator, Sequence
from types import CodeType, FrameType
from typing import Any, NamedTuple

import jax
import jax.extend.core as jex
from jax._src import core, effects, pjit, source_info_util, util
from jax._src.array import ArrayImpl
from jax._src.core import to_concrete_value
from jax._src.export import _export
from jax._src.interpreters import batching, partial_eval

from axnt.quax._interpreter import Interpreter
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
    "ArrayImpl",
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

_WITHOUT_TANGENTS = (
    core.EvalTrace,
    partial_eval.DynamicJaxprTrace,
    partial_eval.JaxprTrace,
    batching.BatchTrace,
    Interpreter,
)

_JAX_FOLDER = os.path.join(*jax.__path__, "")

# A block asks this several times, so it is made of C calls.
is_eager: Callable[[Any], bool] = functools.partial(operator.is_, core.eval_trace)


settings: Any = jax.config  # Its options are added at run time.

set_trace: Callable[[Any], None] = core.trace_ctx.set_trace


class Staging(NamedTuple):
    """Why a trace is building a jaxpr."""

    transform: str
    function: str
    filename: str


def staged_for(trace: Any) -> Staging | None:
    if not isinstance(trace, partial_eval.DynamicJaxprTrace):
        return None
    info: Any = trace.frame.debug_info
    return Staging(info.traced_for, info.func_name, info.func_filename or "")


def staged_so_far(arrays: Sequence[Any]) -> tuple[list[Any], list[Any]]:
    """The equations of the jaxpr that these arrays are being traced to, and their variables."""
    tracers = [x for x in arrays if isinstance(x, partial_eval.DynamicJaxprTracer)]
    variables = [x.val for x in tracers if isinstance(x.val, core.Var)]
    return tracers[0]._trace.frame.get_eqns() if tracers else [], variables


def enclosing(trace: Any) -> Iterator[Any]:
    """`trace`, and each trace around it."""
    while trace is not None:
        yield trace
        trace = getattr(trace, "parent_trace", None)


def is_live(tracer: Any) -> bool:
    """Whether the transform that made `tracer` encloses the code now running."""
    now = current_trace()
    if tracer._trace is now or tracer._trace is getattr(now, "parent_trace", None):
        return True
    tag = getattr(tracer._trace, "tag", tracer._trace)
    return any(getattr(trace, "tag", trace) is tag for trace in enclosing(now))


def opened(jaxpr: Jaxpr) -> Jaxpr:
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
                pure = without_effects(opened(body))
                pure = pure if body is opened(body) else _close(pure, body.consts)
                eqn = eqn.replace(params={**eqn.params, "jaxpr": pure})
            eqns.append(eqn.replace(effects=jex.no_effects) if eqn.effects else eqn)
        return jaxpr.replace(eqns=eqns, effects=jex.no_effects)

    jaxpr = without_effects(opened(closed)) if closed.effects else opened(closed)
    jaxpr, used_consts, used_inputs = partial_eval.dce_jaxpr_consts(jaxpr, wanted)
    consts = [const for const, used in zip(closed.consts, used_consts) if used]
    return _close(jaxpr, consts), used_inputs


class _Rehearsal(partial_eval.DynamicJaxprTrace):
    __slots__ = ()


def is_rehearsal(trace: Any) -> bool:
    return isinstance(trace, _Rehearsal)


def call_abstractly(fun: Any, avals: Sequence[Any]) -> None:
    """Runs a flat function on tracers, and builds no jaxpr that JAX could cache."""
    trace = _Rehearsal(fun.debug_info, parent_trace=current_trace())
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
    """True also of a kind of trace that is unknown here, so that no guard passes over a new one."""
    return not isinstance(trace, _WITHOUT_TANGENTS)


def allow_in_control_flow(effect: type) -> None:
    effects.control_flow_allowed_effects.add_type(effect)
    effects.remat_allowed_effects.add_type(effect)


def share_level(trace: Any) -> None:
    """Makes `trace` count as its parent for those who compare trace levels, as Flax NNX does."""
    trace._weakref = trace.parent_trace._weakref


def belongs_to(x: Any, trace: Any) -> bool:
    return isinstance(x, core.Tracer) and x._trace is trace


def intercept(owner: Any, name: str, hook: Callable[..., Any]) -> None:
    """Replaces a function or method with `hook(original, *args, **kwargs)`."""
    original = getattr(owner, name)
    setattr(owner, name, functools.wraps(original)(functools.partial(hook, original)))


def intercept_jit(is_stale: Callable[[Any, Jaxpr], bool]) -> None:
    """Asks `is_stale(function, jaxpr)` in each call that misses jit's fast path.

    If it is, the call runs, but does not join the fast path.
    """

    def run(original: Any, params: Any, arrays: Any, function: Any, *args: Any) -> Any:
        stale = is_stale(function, params.params["jaxpr"])
        *results, executable, profiler, constants = original(params, arrays, function, *args)
        return (*results, None if stale else executable, profiler, constants)

    intercept(pjit, "_run_python_pjit", run)


def watch_staging(begin: Callable[[Any], None], end: Callable[[Any], None]) -> None:
    """Calls `begin(trace)` before JAX traces a function to a jaxpr, and `end(trace)` after."""
    trace_class: Any = partial_eval.DynamicJaxprTrace
    frame_class: Any = partial_eval.JaxprStackFrame
    start, finish = trace_class.__init__, frame_class.to_jaxpr

    def __init__(trace: Any, *args: Any, **kwargs: Any) -> None:
        start(trace, *args, **kwargs)
        begin(trace)

    def to_jaxpr(frame: Any, trace: Any, *args: Any, **kwargs: Any) -> Any:
        if not hasattr(trace, "tag"):  # With one it holds only tangents, and no function ran in it.
            end(trace)
        return finish(frame, trace, *args, **kwargs)

    trace_class.__init__, frame_class.to_jaxpr = __init__, to_jaxpr


def evict(functions: Sequence[Any]) -> None:
    """Drops all that JAX has cached for these functions."""
    caches = [cache for cache in list(util._caches) if hasattr(cache, "evict_weakref")]
    if partial_eval.trace_to_jaxpr not in caches:
        raise RuntimeError(f"axnt cannot find the tracing cache of jax {jax.__version__}.")
    for cache in caches:
        for function in functions:
            with contextlib.suppress(TypeError):  # What cannot be a key is not in the cache.
                cache.evict_weakref(function)


def is_jax(code: CodeType) -> bool:
    return code.co_filename.startswith(_JAX_FOLDER)


def is_own_function(trace: Any) -> bool:
    """Whether `trace` is for the `jit` around one of JAX's own functions, such as `jnp.add`."""
    info = trace.frame.debug_info
    is_jit = info is not None and info.traced_for == "jit"
    return is_jit and (info.func_filename or "").startswith(_JAX_FOLDER)


def running(*names: str) -> Iterator[FrameType]:
    """The frames in which JAX's functions with these names are running, innermost first."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        if frame.f_code.co_name in names and is_jax(frame.f_code):
            yield frame
        frame = frame.f_back


def is_shape_only() -> bool:
    """Whether the innermost `jit` being traced is that of `jax.eval_shape`, and so never runs."""
    entries = running("eval_shape", "jit_eval_shape", "cache_miss", "make_jaxpr_f")
    return next((frame.f_code.co_name for frame in entries), "").endswith("eval_shape")


def unrolled_loop() -> FrameType | None:
    """Under `jax.disable_jit`, the innermost loop that JAX is running in Python."""
    return next(running("scan", "while_loop"), None) if settings.jax_disable_jit else None


def is_last_batch() -> bool:
    """Whether `lax.map` has scanned its whole batches, and is calling the function on the rest."""
    return any(frame.f_locals.get("scan_ys") is not None for frame in running("map"))


def iteration_of(loop: FrameType) -> tuple[int, int] | None:
    """The index and the length of an unrolled scan, or None for a loop of unknown length."""
    return (loop.f_locals["i"], loop.f_locals["length"]) if loop.f_code.co_name == "scan" else None


def maps_over_tangents(axis: Any) -> bool:
    """Whether this `vmap` axis is that of `jacfwd`, whose lanes are all one evaluation."""
    for frame in running("vmap_f"):
        if frame.f_locals.get("axis_data") is axis:
            caller = frame.f_back
            while caller is not None and caller.f_code.co_name.startswith("reraise"):
                caller = caller.f_back
            return caller is not None and caller.f_code.co_name == "jacfun"
    return False


def varying_axes(x: Any) -> frozenset[Any]:
    """Inside `shard_map`, the mesh axes over which `x` may differ."""
    return jax.typeof(x).mat.varying


def hold_serialisable_classes_weakly() -> None:
    """`jax.export` would otherwise keep the class of each key set for good."""
    registry: Any = weakref.WeakKeyDictionary(_export.serialization_registry)
    _export.serialization_registry = registry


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


def has_static_arguments(jitted: Any) -> bool:
    return bool(jitted._jit_info.static_argnums or jitted._jit_info.static_argnames)


def static_parameters(jitted: Any) -> tuple[str, ...]:
    return jitted._jit_info.static_argnames
