"""Every use that quax makes of JAX's private modules, and each difference between JAX's versions.

A name that all of quax needs is imported, so a JAX without it fails at once. A name that serves one
rule is looked up with `optional`, and without it that rule's operands materialise or refuse.
"""

import functools
import importlib
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.extend.core as jex
import numpy as np
from jax._src import core, dtypes
from jax._src.interpreters import partial_eval
from jax._src.sharding_impls import UNSPECIFIED
from jax._src.traceback_util import register_exclusion as hide_from_tracebacks
from jax._src.util import weakref_lru_cache
from jax.extend import linear_util
from jax.extend.core.primitives import remat_p

__all__ = ["UNSPECIFIED", "hide_from_tracebacks", "remat_p", "weakref_lru_cache"]

Jaxpr = Any  # `Jaxpr` or `ClosedJaxpr`, which JAX 0.12 merges.


def optional(module: str, name: str) -> Any:
    """`jax._src.<module>.<name>`, or None if this JAX has no such thing."""
    try:
        return getattr(importlib.import_module(f"jax._src.{module}"), name, None)
    except ImportError:
        return None


pvary_p = optional("core", "pvary_p")
psum_invariant_p = optional("lax.parallel", "psum_invariant_p")
call_hi_primitive_p = optional("hijax", "call_hi_primitive_p")

# What `bind` makes of Python's numbers and NumPy's arrays, and so what a rule is given for them.
LITERAL_TYPES = [
    cls
    for name in ("TypedInt", "TypedFloat", "TypedComplex", "TypedNdArray")
    if (cls := optional("literals", name))
]

_ACTIVATIONS = {id(f.fun) for f in vars(jax.nn).values() if isinstance(f, jax.custom_jvp)}

# Asked several times for each operation, so made of C calls.
current_trace: Callable[[], Any] = functools.partial(getattr, core.trace_state_strong_ref, "value")


def hijax_classes() -> tuple[Any, Any]:
    """`HiPrim` and `MappingSpec`, which JAX 0.10 has under another name, or keeps private."""
    from jax._src import hijax

    return vars(hijax).get("HiPrim") or vars(hijax)["VJPHiPrimitive"], hijax.MappingSpec


def is_eager(trace: Any) -> bool:
    return trace is core.eval_trace


def evaluate(jaxpr: Jaxpr, args: Sequence[Any]) -> list[Any]:
    open_jaxpr = jaxpr if isinstance(jaxpr, core.Jaxpr) else jaxpr.jaxpr
    return core.eval_jaxpr(open_jaxpr, getattr(jaxpr, "consts", ()), *args)


def make_flat_jaxpr(fn: Callable[..., list[Any]], avals: Sequence[Any]) -> Jaxpr:
    """`jax.make_jaxpr(fn)(*avals)`, without the 300 µs that it spends on building a `jit`."""
    debug_info = jex.DebugInfo("jit", "staged", None, None)
    flat = linear_util.wrap_init(fn, debug_info=debug_info)
    jaxpr, _, consts = partial_eval.trace_to_jaxpr_dynamic(flat, avals)
    closed_class = getattr(core, "ClosedJaxpr", None)
    return closed_class(jaxpr, consts) if closed_class else jaxpr.with_consts(consts)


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
    return inline if isinstance(inline, bool) else inline is type(inline)["JAX_EARLY"]


def check_known(primitive: jex.Primitive, params: Mapping[str, Any], known: str) -> None:
    """Refuses to rebuild a primitive without a parameter that a newer JAX has given it."""
    if unknown := params.keys() - known.split():
        raise NotImplementedError(
            f"jax {jax.__version__} gives `{primitive}` the parameters {sorted(unknown)}, which "
            "this version of axnt would drop. Upgrade axnt, or install a jax that it supports."
        )


def forget_calls(fun: Any) -> None:
    """Resets the flat function of a custom derivative, which JAX expects to be called once."""
    for store in fun.stores:
        if store:
            store.reset()


def call_again(fun: Any, *args: Any) -> Any:
    forget_calls(fun)
    return fun.call_wrapped(*args)


def is_activation(fun: Any) -> bool:
    """Whether this flat function is one such as `jax.nn.relu`, which closes over nothing."""
    return id(fun.f) in _ACTIVATIONS


def call_bwd(bwd: Any, *args: Any) -> Sequence[Any]:
    """The flat cotangents of a custom_vjp. JAX 0.12 pairs their list with logs."""
    result = bwd.call_wrapped(*args)
    has_logs = len(result) == 2 and isinstance(result[0], list | tuple)
    return result[0] if has_logs else result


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
