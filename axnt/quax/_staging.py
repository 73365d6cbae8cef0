"""Traces a rule once for each jaxpr and operand type, so that JAX compiles it only once."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
from jax.api_util import shaped_abstractify

from axnt.quax import _jax, _registry

_jax.hide_from_tracebacks(__file__)

Traced = tuple[_jax.Jaxpr, Any]  # A jaxpr over leaves, and the structure of its result.


def trace_flat(fn: Callable[..., Any], treedef: Any, avals: Sequence[Any]) -> Traced:
    """Traces `fn(*arguments)`, given the structure of the arguments and the types of its leaves."""
    structures = []

    def flat(*leaves: Any) -> list[Any]:
        results, structure = jax.tree.flatten(fn(*treedef.unflatten(leaves)))
        structures.append(structure)
        return results

    return _jax.make_flat_jaxpr(flat, list(map(shaped_abstractify, avals))), structures[0]


@_jax.weakref_lru_cache
def _cached(
    jaxpr: _jax.Jaxpr, trace: Any, static: Any, treedef: Any, avals: Any, rules_version: int
) -> Traced:
    return trace(jaxpr, *static, treedef, avals)


def stage(
    trace: Callable[..., Traced], jaxpr: _jax.Jaxpr, static: tuple[Hashable, ...], *args: Any
) -> tuple[_jax.Jaxpr, list[Any], Any]:
    """Caches `trace(jaxpr, *static, treedef, avals)`, where the last two describe `args`.

    Gives the traced jaxpr, the leaves to call it on, and the structure of its result.
    """
    leaves, treedef = jax.tree_util.tree_flatten(args)
    avals = tuple(map(jax.typeof, leaves))
    staged, structure = _cached(jaxpr, trace, static, treedef, avals, _registry.version())
    return staged, leaves, structure
