"""The rule for `jit`: its body runs in place if JAX would inline it, or else in a new `jit`."""

import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
from jax.extend.core import primitives

from axnt.quax import _jax
from axnt.quax._boxing import BoxingTrace
from axnt.quax._staging import Traced, stage, trace_flat
from axnt.quax._value import is_value

_jax.hide_from_tracebacks(__file__)

# Only if these parts of `jax.numpy` are inlined can a rule see the 0 in `jnp.where(mask, x, 0)`.
_TAKE_CONSTANTS = ("_where", "_pad", "clip")


def jit(trace: BoxingTrace, operands: list[Any], params: Mapping[str, Any]) -> list[Any]:
    jaxpr = params["jaxpr"]
    shardings = (*params["in_shardings"], *params["out_shardings"])
    is_unsharded = all(sharding is _jax.UNSPECIFIED for sharding in shardings)
    if is_unsharded and (_jax.is_inlined(params) or params["name"] in _TAKE_CONSTANTS):
        return _inline(trace, jaxpr, operands)
    staged, leaves, structure = stage(_trace_body, jaxpr, (trace.run,), operands)
    if any(isinstance(const, jax.core.Tracer) for const in staged.consts):
        results = _jax.evaluate(staged, leaves)  # A rule closed over a tracer.
    elif is_unsharded and _jax.is_eager(trace.parent_trace) and _has_no_options(params):
        results = _jitted(staged, params["name"])(*leaves)
    else:
        outputs = structure.unflatten(staged.out_avals)
        changed = {"jaxpr": staged, **_options_per_leaf(params, operands, outputs)}
        results = primitives.jit_p.bind(*leaves, **{**params, **changed})
    return structure.unflatten(results)


def _inline(trace: BoxingTrace, jaxpr: _jax.Jaxpr, operands: list[Any]) -> list[Any]:
    # Most of `jax.numpy` is a jit of one primitive, which needs no interpreter of its own.
    body = jaxpr.jaxpr
    if len(body.eqns) == 1 and any(map(is_value, operands)):
        (eqn,) = body.eqns
        passes_all_on = (eqn.invars, eqn.outvars) == (body.invars, body.outvars)
        if passes_all_on and not eqn.primitive.multiple_results:
            return [trace.dispatch(eqn.primitive, operands, dict(eqn.params))]
    return trace.run(jaxpr, operands)[0]


def _trace_body(jaxpr: _jax.Jaxpr, run: Any, treedef: Any, avals: Sequence[Any]) -> Traced:
    return trace_flat(lambda operands: run(jaxpr, operands)[0], treedef, avals)


def _has_no_options(params: Mapping[str, Any]) -> bool:
    layouts = (*params["in_layouts"], *params["out_layouts"])
    return not (any(layouts) or any(params["donated_invars"]) or params["compiler_options_kvs"])


@_jax.weakref_lru_cache
def _jitted(staged: _jax.Jaxpr, name: str) -> Callable[..., list[Any]]:
    """Calling this takes 50 µs less than binding `jit_p`, which builds a dispatcher each time."""
    weak = weakref.ref(staged)  # Or the cache would keep its own key alive.

    def body(*leaves: Any) -> list[Any]:
        return _jax.evaluate(weak(), leaves)

    body.__name__ = name
    return jax.jit(body)


def _options_per_leaf(
    params: Mapping[str, Any], operands: Sequence[Any], outputs: Sequence[Any]
) -> dict[str, tuple[Any, ...]]:
    """Hands each array's donation to its leaves, and its sharding and layout to those that fit."""
    inputs = _leaves_of(operands, params["jaxpr"].in_avals)
    results = _leaves_of(outputs, params["jaxpr"].out_avals)

    def share(name: str, leaves: list[tuple[int, bool]], otherwise: Any) -> tuple[Any, ...]:
        return tuple(params[name][owner] if fits else otherwise for owner, fits in leaves)

    return {
        "in_shardings": share("in_shardings", inputs, _jax.UNSPECIFIED),
        "out_shardings": share("out_shardings", results, _jax.UNSPECIFIED),
        "in_layouts": share("in_layouts", inputs, None),
        "out_layouts": share("out_layouts", results, None),
        "donated_invars": tuple(params["donated_invars"][owner] for owner, _ in inputs),
    }


def _leaves_of(items: Sequence[Any], avals: Sequence[Any]) -> list[tuple[int, bool]]:
    """For each leaf: the index of its item, and whether it has the shape of that item's array."""
    return [
        (owner, getattr(leaf, "shape", None) == getattr(aval, "shape", None))
        for owner, (item, aval) in enumerate(zip(items, avals))
        for leaf in jax.tree.leaves(item)
    ]
