"""Under a mesh a type includes its sharding, and a loop's carry has to keep its type.

A default is replicated, and what a body adds to it may not be. So the carry starts with the type
that it would end with, as it would have to if it were threaded by hand.
"""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
from jax import lax
from jax.extend.core import Primitive, primitives
from jax.interpreters import ad

from axnt._tracing import jax_internals
from axnt._tracing.jax_internals import varying_axes
from axnt.quax import _control_flow
from axnt.quax._interpreter import BUILT_IN_RULES, Interpreter

jax_internals.hide_from_tracebacks(__file__)

T = TypeVar("T")


def _vary(x: Any, axes: Any) -> Any:
    missing = tuple(frozenset(axes) - varying_axes(x))
    return lax.pcast(x, missing, to="varying") if missing else x


def _widen(x: Any, like: Any) -> Any:
    """`x`, varying over each axis that `like` does, and sharded like it if it is replicated."""
    sharding = jax.typeof(like).sharding
    if any(sharding.spec) and not any(jax.typeof(x).sharding.spec):
        x = jax.sharding.reshard(x, sharding)
    return _vary(x, varying_axes(like))


def widen(tree: T, like: T) -> T:
    return jax.tree.map(_widen, tree, like)


def match_row(stack: Any, row: Any) -> tuple[Any, Any]:
    """A stack and one row for it, with their types widened to agree."""
    if jax.sharding.get_abstract_mesh().empty:
        return stack, row
    stack = _widen(stack, lax.broadcast(row, stack.shape[:1]))
    return stack, _widen(row, stack[0])


class _Retyper(Interpreter):
    """Replays a jaxpr on operands that vary over more axes than it was traced for."""

    def intercepts(self, primitive: Primitive) -> bool:
        return True

    def dispatch(self, primitive: Primitive, operands: list[Any], params: dict[str, Any]) -> Any:
        if primitive.name == "pvary":
            return _vary(operands[0], params["axes"])
        if primitive is primitives.jit_p or primitive in _control_flow.PRIMITIVES:
            return BUILT_IN_RULES[primitive](self, operands, params)
        axes = frozenset().union(*map(varying_axes, operands))
        return primitive.bind(*(_vary(x, axes) for x in operands), **params)


def retyping(fn: Callable[..., Sequence[Any]], operands: Sequence[Any]) -> list[Any]:
    return _Retyper().call(fn, operands)


def settle(run: Callable[..., Any], bodies: Sequence[jax_internals.Jaxpr], carried: T) -> T:
    """`carried`, widened until no body changes its type."""

    def after_each_body(carried: T) -> T:
        for body in bodies:
            _, carried = run(body, list(map(ad.zeros_like_aval, body.in_avals)), carried)
        return carried

    while True:
        leaves, structure = jax.tree.flatten(carried)
        types = jax.make_jaxpr(after_each_body)(carried).out_avals
        widened = [_widen(x, ad.zeros_like_aval(aval)) for x, aval in zip(leaves, types)]
        if all(new is old for new, old in zip(widened, leaves)):
            return carried
        carried = structure.unflatten(widened)
