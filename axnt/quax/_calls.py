"""Rules for the primitives that call a function: jit, shard_map and custom_linear_solve."""

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import jax
from jax import lax
from jax.extend.core import Primitive, primitives, set_current_trace

from axnt.quax import _jax
from axnt.quax._derivatives import check_alike
from axnt.quax._linearity import is_linear
from axnt.quax._staging import stage, trace_flat
from axnt.quax._value import aval_of, is_value, plain

if TYPE_CHECKING:
    from axnt.quax._interpreter import Interpreter

_jax.hide_from_tracebacks(__file__)

# Only if these parts of `jax.numpy` are inlined can a rule see the 0 in `jnp.where(mask, x, 0)`.
_TAKE_CONSTANTS = ("_where", "_pad", "clip")


def _inline(trace: "Interpreter", jaxpr: _jax.Jaxpr, operands: Sequence[Any]) -> list[Any]:
    return trace.run(jaxpr, operands)[0]


def _run_body(jaxpr: _jax.Jaxpr, run: Any, operands: list[Any]) -> list[Any]:
    return run(jaxpr, operands)[0]


def _per_leaf(
    settings: Sequence[Any], shaped: Sequence[Any], trees: Sequence[Any], otherwise: Any
) -> tuple[Any, ...]:
    """Hands each array's sharding or layout to the leaves that have that array's shape."""
    return tuple(
        setting if getattr(leaf, "shape", None) == getattr(aval, "shape", None) else otherwise
        for setting, aval, tree in zip(settings, shaped, trees)
        for leaf in jax.tree.leaves(tree)
    )


def _sole_equation(jaxpr: _jax.Jaxpr) -> Any:
    """Most of `jax.numpy` is a jit of one primitive, which needs no interpreter of its own."""
    if len(jaxpr.eqns) == 1 and not (eqn := jaxpr.eqns[0]).primitive.multiple_results:
        return eqn if (eqn.invars, eqn.outvars) == (jaxpr.invars, jaxpr.outvars) else None
    return None


def _jit(trace: "Interpreter", operands: list[Any], params: Mapping[str, Any]) -> list[Any]:
    jaxpr = params["jaxpr"]
    shardings = (*params["in_shardings"], *params["out_shardings"])
    inlined = _jax.is_inlined(params) or params["name"] in _TAKE_CONSTANTS
    if inlined and all(s is _jax.UNSPECIFIED for s in shardings):
        if (eqn := _sole_equation(jaxpr.jaxpr)) and any(map(is_value, operands)):
            return [trace.dispatch(eqn.primitive, operands, dict(eqn.params))]
        return _inline(trace, jaxpr, operands)
    staged, leaves, structure = stage(_run_body, jaxpr, (trace.run,), operands)
    if any(isinstance(const, jax.core.Tracer) for const in staged.consts):
        return structure.unflatten(_jax.evaluate(staged, leaves))  # A rule closed over a tracer.
    inputs = jaxpr.in_avals, operands
    outputs = jaxpr.out_avals, structure.unflatten(staged.out_avals)
    donated = zip(params["donated_invars"], operands)
    changed = {
        "jaxpr": staged,
        "in_shardings": _per_leaf(params["in_shardings"], *inputs, _jax.UNSPECIFIED),
        "out_shardings": _per_leaf(params["out_shardings"], *outputs, _jax.UNSPECIFIED),
        "in_layouts": _per_leaf(params["in_layouts"], *inputs, None),
        "out_layouts": _per_leaf(params["out_layouts"], *outputs, None),
        "donated_invars": tuple(flag for flag, x in donated for _ in jax.tree.leaves(x)),
    }
    return structure.unflatten(primitives.jit_p.bind(*leaves, **{**params, **changed}))


def _closed_call(trace: "Interpreter", operands: list[Any], params: Mapping[str, Any]) -> list[Any]:
    return _inline(trace, params["call_jaxpr"], operands)


def _elementwise_or_plain(x: Any) -> Any:
    """`x`, if whatever is done to the array can be done to each leaf, or else `x` materialised."""
    shapes = {jax.typeof(leaf).shape for leaf in jax.tree.leaves(x)}
    return x if is_value(x) and shapes == {aval_of(x).shape} else plain(x)


def shard_map(
    trace: "Interpreter", primitive: Primitive, args: Sequence[Any], params: dict[str, Any]
) -> Any:
    """Stages the map first, which turns the Values that it closes over into operands."""
    flat_trees = []

    def bind(*args: Any) -> list[Any]:
        results = primitive.bind(*args, **params)
        flat_trees.append(results.map(lambda _: None))
        return list(results)

    closed = jax.make_jaxpr(bind)(*args)
    closed, consts = _jax.consts_as_inputs(closed)
    known = dict(zip(closed.jaxpr.invars, [*consts, *args]))
    (eqn,) = closed.eqns
    operands = [trace.unbox(var.val if hasattr(var, "val") else known[var]) for var in eqn.invars]
    in_specs, out_specs = eqn.params["in_specs"], eqn.params["out_specs"]

    def splittable(items: Sequence[Any], specs: Sequence[Any]) -> tuple[Any, ...]:
        return tuple(_elementwise_or_plain(x) if any(s) else x for x, s in zip(items, specs))

    with set_current_trace(trace.parent_trace):
        results = jax.shard_map(
            lambda *shards: splittable(_inline(trace, eqn.params["jaxpr"], shards), out_specs),
            mesh=params["mesh"],
            in_specs=tuple(in_specs),
            out_specs=tuple(out_specs),
            axis_names=params["newly_manual_axes"],
            check_vma=params["check_vma"],
        )(*splittable(operands, in_specs))
        return flat_trees[0].update([trace.box(x) for x in results])


def _pvary(trace: "Interpreter", operands: list[Any], params: Mapping[str, Any]) -> Any:
    """Inside shard_map, marks an operand as differing between devices. It changes no numbers."""
    return jax.tree.map(lambda leaf: _jax.pvary_p.bind(leaf, **params), operands[0])


def _vector(x: Any) -> Any:
    """`x` in a form whose leaves JAX may treat as a vector."""
    return _elementwise_or_plain(x) if is_linear(x) else plain(x)


def _linear_solve(
    trace: "Interpreter", operands: list[Any], params: Mapping[str, Any]
) -> list[Any]:
    """Solves over leaves, since the solution need not be the same Value as the right-hand side."""
    jaxprs, consts, b = params["jaxprs"], {}, operands
    for name, length in zip(jaxprs._fields, params["const_lengths"]):
        consts[name], b = b[:length], b[length:]
    b_leaves, b_structure = jax.tree.flatten([_vector(x) for x in b])

    def apply(name: str, structure: Any, leaves: Sequence[Any]) -> tuple[list[Any], list[Any]]:
        arguments = [*consts[name], *structure.unflatten(leaves)]
        results = _inline(trace, getattr(jaxprs, name), arguments)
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


RULES: dict[Primitive, Callable[..., Any]] = {
    _jax.pvary_p: _pvary,
    primitives.jit_p: _jit,
    primitives.closed_call_p: _closed_call,
    primitives.linear_solve_p: _linear_solve,
}
