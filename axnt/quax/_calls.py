"""Rules for the primitives that call a function: shard_map, custom_linear_solve and the like."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import Primitive, primitives, set_current_trace

from axnt.quax import _jax, _jit, _registry
from axnt.quax._boxing import BoxingTrace
from axnt.quax._derivatives import check_alike
from axnt.quax._linearity import is_linear
from axnt.quax._staging import trace_flat
from axnt.quax._value import is_elementwise, is_value, plain

_jax.hide_from_tracebacks(__file__)


def _closed_call(trace: BoxingTrace, operands: list[Any], params: Mapping[str, Any]) -> list[Any]:
    return trace.run(params["call_jaxpr"], operands)[0]


def _elementwise_or_plain(x: Any) -> Any:
    """`x`, if whatever is done to the array can be done to each leaf, or else `x` materialised."""
    return x if is_elementwise(x) else plain(x)


def shard_map(
    trace: BoxingTrace, primitive: Primitive, args: Sequence[Any], params: dict[str, Any]
) -> Any:
    """Stages the map first, which turns the Values that it closes over into operands."""
    flat_trees = []

    def bind(*args: Any) -> list[Any]:
        results = primitive.bind(*args, **params)
        flat_trees.append(results.map(lambda _: None))
        return list(results)

    closed = jax.make_jaxpr(bind)(*args)
    closed, consts = _jax.consts_as_inputs(closed)
    given = dict(zip(closed.jaxpr.invars, [*consts, *args]))
    (eqn,) = closed.eqns
    operands = [trace.unbox(var.val if hasattr(var, "val") else given[var]) for var in eqn.invars]
    known = "jaxpr mesh in_specs out_specs newly_manual_axes check_vma"
    _jax.check_known(primitive, eqn.params, known)
    in_specs, out_specs = eqn.params["in_specs"], eqn.params["out_specs"]

    def splittable(items: Sequence[Any], specs: Sequence[Any]) -> tuple[Any, ...]:
        return tuple(_elementwise_or_plain(x) if any(s) else x for x, s in zip(items, specs))

    with set_current_trace(trace.parent_trace):
        results = jax.shard_map(
            lambda *shards: splittable(trace.run(eqn.params["jaxpr"], shards)[0], out_specs),
            mesh=params["mesh"],
            in_specs=tuple(in_specs),
            out_specs=tuple(out_specs),
            axis_names=params["newly_manual_axes"],
            check_vma=params["check_vma"],
        )(*splittable(operands, in_specs))
        return flat_trees[0].update([trace.box(x) for x in results])


def _pvary(trace: BoxingTrace, operands: list[Any], params: Mapping[str, Any]) -> Any:
    """Inside shard_map, marks an operand as differing between devices. It changes no numbers."""
    return jax.tree.map(lambda leaf: _jax.pvary_p.bind(leaf, **params), operands[0])


def _vector(x: Any) -> Any:
    """`x` in a form whose leaves JAX may treat as a vector."""
    return _elementwise_or_plain(x) if is_linear(x) else plain(x)


def _linear_solve(trace: BoxingTrace, operands: list[Any], params: Mapping[str, Any]) -> list[Any]:
    """Solves over leaves, since the solution need not be the same Value as the right-hand side."""
    _jax.check_known(primitives.linear_solve_p, params, "jaxprs const_lengths")
    jaxprs, consts, b = params["jaxprs"], {}, operands
    for name, length in zip(jaxprs._fields, params["const_lengths"]):
        consts[name], b = b[:length], b[length:]
    b_leaves, b_structure = jax.tree.flatten([_vector(x) for x in b])

    def apply(name: str, structure: Any, leaves: Sequence[Any]) -> tuple[list[Any], list[Any]]:
        arguments = [*consts[name], *structure.unflatten(leaves)]
        results, _ = trace.run(getattr(jaxprs, name), arguments)
        return [_vector(x) for x in results[: len(b)]], results[len(b) :]

    def solver(name: str) -> Callable[..., tuple[list[Any], list[Any]]]:
        def solve(_: Any, leaves: Sequence[Any]) -> tuple[list[Any], list[Any]]:
            solution, aux = apply(name, b_structure, leaves)
            return jax.tree.leaves(solution), aux

        return solve

    _, x_structure = trace_flat(
        lambda *leaves: apply("solve", b_structure, leaves)[0],
        jax.tree.structure(tuple(b_leaves)),
        b_leaves,
    )

    def matvec(leaves: Sequence[Any]) -> list[Any]:
        products, _ = apply("matvec", x_structure, leaves)
        for product, target in zip(products, b):
            check_alike(product, target, "A linear solve has a product and a right-hand side")
        return jax.tree.leaves(products)

    solution, aux = lax.custom_linear_solve(
        matvec,
        b_leaves,
        solver("solve"),
        None if jaxprs.transpose_solve is None else solver("transpose_solve"),
        has_aux=True,
    )
    return [*x_structure.unflatten(solution), *aux]


def _hijax_call(trace: BoxingTrace, operands: list[Any], params: Mapping[str, Any]) -> Any:
    """Runs what one of JAX's own hijax primitives stands for, as `jnp.nonzero` is on JAX 0.12."""
    primitive, operation = _jax.call_hi_primitive_p, params["_prim"]
    is_from_jax = type(operation).__module__.startswith("jax.")
    if not (is_from_jax and any(map(is_value, operands))):
        # Another's primitive is opaque on purpose, and may have no forward derivative to keep.
        return _registry.find_default(operands)(primitive, operands, params)

    def expand(*args: Any) -> list[Any]:
        return primitive.to_lojax(*args, **params)

    def derivative(args: Any, tangents: Any) -> Any:
        bind = functools.partial(primitive.bind, **params)
        if type(operation).__name__ not in ("Frexp", "Ldexp"):
            return jax.jvp(bind, args, tangents)
        # These would work on the bits of the tangent too, which reverse mode cannot transpose.
        first, *others = tangents
        results, (slope, *zeros) = jax.jvp(bind, args, (jnp.ones_like(first), *others))
        return results, [slope * first, *zeros]

    if not any(jnp.issubdtype(x.dtype, jnp.inexact) for x in operation.out_avals_flat):
        return trace.call(expand, operands)
    # The expansion has the wrong derivative: `frexp` works on bits, and `custom_root` iterates.
    function = jax.custom_jvp(expand)
    function.defjvp(derivative)
    return trace.call(function, operands)


RULES: dict[Primitive, Callable[..., Any]] = {
    primitives.jit_p: _jit.jit,
    primitives.closed_call_p: _closed_call,
    primitives.linear_solve_p: _linear_solve,
}
if _jax.pvary_p:
    RULES[_jax.pvary_p] = _pvary
if _jax.call_hi_primitive_p:
    RULES[_jax.call_hi_primitive_p] = _hijax_call
