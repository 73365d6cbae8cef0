"""Traces a rule once for each jaxpr and operand type, so that JAX compiles it only once."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax

from axnt.quax import _jax, _registry

_jax.hide_from_tracebacks(__file__)


def trace_flat(
    fn: Callable[..., Any], treedef: Any, avals: Sequence[Any]
) -> tuple[_jax.Jaxpr, Any]:
    """The jaxpr of `fn(*arguments)` over their leaves, and the structure of its result."""
    structures = []

    def flat(*leaves: Any) -> list[Any]:
        results, structure = jax.tree.flatten(fn(*treedef.unflatten(leaves)))
        structures.append(structure)
        return results

    return jax.make_jaxpr(flat)(*avals), structures[0]


@_jax.weakref_lru_cache
def _cached(
    jaxpr: _jax.Jaxpr, fn: Any, static: Any, treedef: Any, avals: Any, rules_version: int
) -> tuple[_jax.Jaxpr, Any]:
    return trace_flat(lambda *args: fn(jaxpr, *static, *args), treedef, avals)


def stage(
    fn: Callable[..., Any], jaxpr: _jax.Jaxpr, static: tuple[Hashable, ...], *args: Any
) -> tuple[_jax.Jaxpr, list[Any], Any]:
    """Traces `fn(jaxpr, *static, *args)`. Gives its jaxpr, inputs and output structure."""
    leaves, treedef = jax.tree.flatten(args)
    avals = tuple(map(jax.typeof, leaves))
    staged, structure = _cached(jaxpr, fn, static, treedef, avals, _registry.version())
    return staged, leaves, structure


def call_staged(
    fn: Callable[..., Any], jaxpr: _jax.Jaxpr, static: tuple[Hashable, ...], *args: Any
) -> Any:
    staged, leaves, structure = stage(fn, jaxpr, static, *args)
    return structure.unflatten(_jax.evaluate(staged, leaves))
