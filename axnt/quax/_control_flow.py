"""Rules for scan, while, cond and checkpoint, for Values and for anything carried beside them.

Each rule rebuilds its primitive through JAX's public function, with Values as pytrees. It runs a
body as `run(jaxpr, operands, extra) -> (results, extra)`, and threads the pytree `extra` through:
empty for `quaxify`, the state for axnt.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
from jax import lax
from jax.extend.core import Primitive, primitives

from axnt.quax import _jax
from axnt.quax._settling import Settler, forms
from axnt.quax._staging import call_staged
from axnt.quax._value import aval_of, is_value, plain

_jax.hide_from_tracebacks(__file__)

Outcome = tuple[list[Any], Any]
Run = Callable[[_jax.Jaxpr, Sequence[Any], Any], Outcome]


def _misshapen(items: Sequence[Any], shapes: Sequence[tuple[int, ...]]) -> list[int]:
    """The Values that do not follow their leaves when those are sliced or stacked."""
    return [i for i, x in enumerate(items) if is_value(x) and aval_of(x).shape != shapes[i]]


def _scan(
    jaxpr: _jax.Jaxpr, params: Mapping[str, Any], run: Run, operands: list[Any], extra: Any
) -> Outcome:
    n_consts, n_carry = _jax.scan_arity(params)
    consts, init = operands[:n_consts], operands[n_consts : n_consts + n_carry]
    xs, length = operands[n_consts + n_carry :], params["length"]
    x_shapes = [aval.shape for aval in jaxpr.in_avals[n_consts + n_carry :]]
    y_shapes = [(length, *aval.shape) for aval in jaxpr.out_avals[n_carry:]]
    settler = Settler("The scan's carry changed structure, or an input or output cannot be stacked")

    def attempt() -> Outcome:
        def body(carried: Outcome, x: list[Any]) -> tuple[Outcome, list[Any]]:
            carry, extra = carried
            settler.require_plain("xs", _misshapen(x, x_shapes))
            if settler.changed:
                return carried, []
            results, extra = run(jaxpr, [*consts, *carry, *x], extra)
            carry = settler.match("carry", forms(carry), results[:n_carry])
            return (carry, extra), settler.apply("ys", results[n_carry:])

        stacked = settler.apply("xs", xs)
        leading = [{jax.typeof(leaf).shape[:1] for leaf in jax.tree.leaves(x)} for x in stacked]
        settler.require_plain("xs", [i for i, sizes in enumerate(leading) if sizes - {(length,)}])
        if settler.changed:
            return [], extra
        start = settler.apply("carry", init), extra
        (carry, final), ys = lax.scan(
            body, start, stacked, length, reverse=params["reverse"], unroll=params["unroll"]
        )
        settler.require_plain("ys", _misshapen(ys, y_shapes))
        return [*carry, *ys], final

    return settler.settle(attempt)


def _while(
    jaxpr: _jax.Jaxpr, params: Mapping[str, Any], run: Run, operands: list[Any], extra: Any
) -> Outcome:
    n_cond, n_consts = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]
    settler = Settler("The while_loop's carry changed structure")

    def attempt() -> Outcome:
        def predicate(carried: Outcome) -> Any:
            (result,), _ = run(params["cond_jaxpr"], [*operands[:n_cond], *carried[0]], carried[1])
            return plain(result)

        def body(carried: Outcome) -> Outcome:
            results, extra = run(jaxpr, [*operands[n_cond:n_consts], *carried[0]], carried[1])
            return settler.match("carry", forms(carried[0]), results), extra

        return lax.while_loop(predicate, body, (settler.apply("carry", operands[n_consts:]), extra))

    return settler.settle(attempt)


def _cond(
    jaxpr: _jax.Jaxpr, params: Mapping[str, Any], run: Run, operands: list[Any], extra: Any
) -> Outcome:
    index, *args = operands
    settler = Settler("The branches of a cond must give the same pytree structure")

    def attempt() -> Outcome:
        first: list[list[Any]] = []

        def branch(jaxpr: _jax.Jaxpr) -> Outcome:
            results, final = run(jaxpr, args, extra)
            results = settler.apply("results", results)
            first.append(first[0] if first else forms(results))
            return settler.match("results", first[0], results), final

        arms = [functools.partial(branch, each) for each in (jaxpr, *params["branches"])]
        if platforms := params.get("branches_platforms"):
            named = {name: arm for names, arm in zip(platforms, arms) for name in names or ()}
            return lax.platform_dependent(default=None if platforms[-1] else arms[-1], **named)
        return lax.switch(plain(index), arms)

    return settler.settle(attempt)


def _checkpoint(
    jaxpr: _jax.Jaxpr, params: Mapping[str, Any], run: Run, operands: list[Any], extra: Any
) -> Outcome:
    prevent_cse = params["prevent_cse"]
    prevent_cse = any(prevent_cse) if isinstance(prevent_cse, tuple) else prevent_cse
    if params["differentiated"] and prevent_cse:
        # This is the recomputation, which XLA would otherwise merge with the forward pass.
        operands = lax.optimization_barrier(operands)
    body = functools.partial(run, jaxpr)
    return jax.checkpoint(body, prevent_cse=prevent_cse, policy=params["policy"])(operands, extra)


# Each primitive's rule, and the parameter that holds its body.
_RULES: dict[Primitive, tuple[Callable[..., Outcome], str]] = {
    primitives.scan_p: (_scan, "jaxpr"),
    primitives.while_p: (_while, "body_jaxpr"),
    primitives.cond_p: (_cond, "branches"),
    _jax.remat_p: (_checkpoint, "jaxpr"),
}
PRIMITIVES = tuple(_RULES)


def bodies(primitive: Primitive, params: Mapping[str, Any]) -> tuple[_jax.Jaxpr, ...]:
    """The primitive's jaxprs. A while_loop's predicate comes after its body."""
    body = params[_RULES[primitive][1]]
    if primitive is primitives.while_p:
        return body, params["cond_jaxpr"]
    return tuple(body) if primitive is primitives.cond_p else (body,)


def _apply(jaxpr: _jax.Jaxpr, rule: Any, params: Any, run: Run, *args: Any) -> Outcome:
    return rule(jaxpr, dict(params), run, *args)


def rebuild(
    primitive: Primitive, params: Mapping[str, Any], run: Run, operands: Sequence[Any], extra: Any
) -> Outcome:
    """Applies a control-flow primitive, with `run` evaluating its bodies."""
    rule, name = _RULES[primitive]
    # The cache holds the first body weakly, so it must not be in the key a second time.
    first, *others = bodies(primitive, params)
    static = tuple({**params, name: tuple(others)}.items())
    return call_staged(_apply, first, (rule, static, run), list(operands), extra)


def _value_rule(primitive: Primitive) -> Callable[..., list[Any]]:
    return lambda trace, operands, params: rebuild(primitive, params, trace.run, operands, ())[0]


VALUE_RULES = {primitive: _value_rule(primitive) for primitive in PRIMITIVES}
