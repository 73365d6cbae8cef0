"""Rules for scan, while, cond and checkpoint, for Values and for anything carried beside them.

Each rule rebuilds its primitive through JAX's public function, with Values as pytrees. It runs a
body as `run(jaxpr, operands, extra) -> (results, extra)`, and threads the pytree `extra` through:
empty for `quaxify`, the state for axnt. A rule is one attempt; its `Settler` may ask for another.
"""

import contextlib
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
from jax import lax
from jax.extend.core import Primitive, primitives

from axnt.quax import _jax
from axnt.quax._settling import Settler, forms, select
from axnt.quax._staging import Traced, stage
from axnt.quax._value import aval_of, is_elementwise, is_value, plain

_jax.hide_from_tracebacks(__file__)

Outcome = tuple[list[Any], Any]
Run = Callable[[_jax.Jaxpr, Sequence[Any], Any], Outcome]


def _misshapen(items: Sequence[Any], shapes: Sequence[tuple[int, ...]]) -> list[int]:
    """The Values that do not follow their leaves when those are sliced or stacked."""
    return [i for i, x in enumerate(items) if is_value(x) and aval_of(x).shape != shapes[i]]


def _has_rows(x: Any, length: int) -> bool:
    return all(jax.typeof(leaf).shape[:1] == (length,) for leaf in jax.tree.leaves(x))


def _scan(
    settler: Settler, run: Run, params: Mapping[str, Any], operands: list[Any], extra: Any
) -> Outcome:
    jaxpr, length = params["jaxpr"], params["length"]
    n_consts, n_carry = _jax.scan_arity(params)
    consts, init = operands[:n_consts], operands[n_consts : n_consts + n_carry]
    x_shapes = [aval.shape for aval in jaxpr.in_avals[n_consts + n_carry :]]
    y_shapes = [(length, *aval.shape) for aval in jaxpr.out_avals[n_carry:]]

    def body(carried: Outcome, x: list[Any]) -> tuple[Outcome, list[Any]]:
        carry, extra = carried
        settler.require_plain("xs", _misshapen(x, x_shapes))
        if settler.changed:
            return carried, []
        results, extra = run(jaxpr, [*consts, *carry, *x], extra)
        carry = settler.match("carry", forms(carry), results[:n_carry])
        return (carry, extra), settler.apply("ys", results[n_carry:])

    xs = settler.apply("xs", operands[n_consts + n_carry :])
    settler.require_plain("xs", [i for i, x in enumerate(xs) if not _has_rows(x, length)])
    if settler.changed:
        return [], extra
    start = settler.apply("carry", init), extra
    count = None if jax.export.is_symbolic_dim(length) else length  # JAX takes that from `xs`.
    (carry, final), ys = lax.scan(
        body, start, xs, count, reverse=params["reverse"], unroll=params["unroll"]
    )
    settler.require_plain("ys", _misshapen(ys, y_shapes))
    return [*carry, *ys], final


def _predicate(x: Any) -> Any:
    """Which way to go. A Value that wraps one array need not materialise for this."""
    try:
        return plain(x)
    except Exception:
        leaves = jax.tree.leaves(x)
        if is_elementwise(x) and [jax.typeof(leaf).dtype for leaf in leaves] == [aval_of(x).dtype]:
            return leaves[0]
        raise


def _index(run: Run, x: Any, count: int) -> Any:
    """Which of several arms to take. A leaf may be scaled, so the Value's own rules compare it."""
    with contextlib.suppress(Exception):
        return plain(x)
    comparisons = _jax.make_flat_jaxpr(lambda i: [i >= n for n in range(1, count)], [aval_of(x)])
    reached, _ = run(comparisons, [x], ())
    return sum(_predicate(each).astype(int) for each in reached)


def _update_lanes(running: Any, old: Any, new: Any) -> Any:
    """`new` in the lanes of a `vmap` whose loop still runs, and `old` in the others."""
    mask = lax.broadcast_in_dim(running, aval_of(old).shape, range(running.ndim))
    if is_elementwise(old) and jax.tree.structure(old) == jax.tree.structure(new):
        return jax.tree.map(functools.partial(lax.select_n, mask), old, new)
    return select(mask, old, new)


def _while(
    settler: Settler, run: Run, params: Mapping[str, Any], operands: list[Any], extra: Any
) -> Outcome:
    n_cond, n_consts = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]
    # Under `vmap` there is one predicate for each lane, which `lax.while_loop` does not take.
    has_lanes = params["cond_jaxpr"].out_avals[0].shape != ()
    if has_lanes and jax.tree.leaves(extra):
        raise TypeError(
            "A while_loop cannot carry one state for lanes that stop at different times."
        )

    def running(carried: Outcome) -> Any:
        carry, extra = carried
        (result,), _ = run(params["cond_jaxpr"], [*operands[:n_cond], *carry], extra)
        return _predicate(result)

    def body(carried: Outcome) -> Outcome:
        old, extra = carried
        new, extra = run(params["body_jaxpr"], [*operands[n_cond:n_consts], *old], extra)
        new = settler.match("carry", forms(old), new)
        if has_lanes and not settler.changed:
            new = list(map(functools.partial(_update_lanes, running(carried)), old, new))
            new = settler.match("carry", forms(old), new)
        return new, extra

    start = settler.apply("carry", operands[n_consts:]), extra
    return lax.while_loop((lambda c: running(c).any()) if has_lanes else running, body, start)


def _cond(
    settler: Settler, run: Run, params: Mapping[str, Any], operands: list[Any], extra: Any
) -> Outcome:
    index, *args = operands
    expected = None  # The forms that the first arm gives.

    def arm(jaxpr: _jax.Jaxpr) -> Outcome:
        nonlocal expected
        results, final = run(jaxpr, args, extra)
        results = settler.apply("results", results)
        if expected is None:
            expected = forms(results)
        return settler.match("results", expected, results), final

    arms = [functools.partial(arm, jaxpr) for jaxpr in params["branches"]]
    if platforms := params.get("branches_platforms"):
        named = {name: each for names, each in zip(platforms, arms) for name in names or ()}
        return lax.platform_dependent(default=None if platforms[-1] else arms[-1], **named)
    return lax.switch(_predicate(index) if len(arms) == 2 else _index(run, index, len(arms)), arms)


def _checkpoint(
    settler: Settler, run: Run, params: Mapping[str, Any], operands: list[Any], extra: Any
) -> Outcome:
    prevent_cse = params["prevent_cse"]
    prevent_cse = any(prevent_cse) if isinstance(prevent_cse, tuple) else prevent_cse
    if params["differentiated"] and prevent_cse:
        # This is the recomputation, which XLA would otherwise merge with the forward pass.
        operands = lax.optimization_barrier(operands)
    body = functools.partial(run, params["jaxpr"])
    return jax.checkpoint(body, prevent_cse=prevent_cse, policy=params["policy"])(operands, extra)


class _Rule(NamedTuple):
    attempt: Callable[..., Outcome]
    body: str  # The parameter that holds the jaxpr, or for cond, the jaxprs.
    others: str  # The other parameters that `attempt` honours.
    problem: str = ""  # How an error starts, if a Value and an array cannot be reconciled.


_RULES = {
    primitives.scan_p: _Rule(
        _scan,
        body="jaxpr",
        others="length reverse unroll num_consts num_carry ft_in ft_out",
        problem="The scan's carry changed structure, or an input or output cannot be stacked",
    ),
    primitives.while_p: _Rule(
        _while,
        body="body_jaxpr",
        others="cond_jaxpr cond_nconsts body_nconsts",
        problem="The while_loop's carry changed structure",
    ),
    primitives.cond_p: _Rule(
        _cond,
        body="branches",
        others="branches_platforms",
        problem="The branches of a cond must give the same pytree structure",
    ),
    _jax.remat_p: _Rule(_checkpoint, body="jaxpr", others="prevent_cse differentiated policy"),
}
PRIMITIVES = tuple(_RULES)


def bodies(primitive: Primitive, params: Mapping[str, Any]) -> tuple[_jax.Jaxpr, ...]:
    """The primitive's jaxprs. A while_loop's predicate comes after its body."""
    body = params[_RULES[primitive].body]
    if primitive is primitives.while_p:
        return body, params["cond_jaxpr"]
    return tuple(body) if primitive is primitives.cond_p else (body,)


def _trace(
    first: _jax.Jaxpr, primitive: Primitive, items: Any, run: Run, treedef: Any, avals: Any
) -> Traced:
    rule, params = _RULES[primitive], dict(items)
    _jax.check_known(primitive, params, f"{rule.body} {rule.others}")
    params[rule.body] = (first, *params[rule.body]) if primitive is primitives.cond_p else first
    settler = Settler(rule.problem)
    return settler.settle(functools.partial(rule.attempt, settler, run, params), treedef, avals)


def rebuild(
    primitive: Primitive, params: Mapping[str, Any], run: Run, operands: Sequence[Any], extra: Any
) -> Outcome:
    """Applies a control-flow primitive, with `run` evaluating its bodies."""
    # The cache holds the first body weakly, so it must not be in the key a second time.
    first, *others = bodies(primitive, params)
    items = tuple({**params, _RULES[primitive].body: tuple(others)}.items())
    staged, leaves, structure = stage(_trace, first, (primitive, items, run), list(operands), extra)
    return structure.unflatten(_jax.evaluate(staged, leaves))


def _value_rule(primitive: Primitive) -> Callable[..., list[Any]]:
    return lambda trace, operands, params: rebuild(primitive, params, trace.run, operands, ())[0]


VALUE_RULES = {primitive: _value_rule(primitive) for primitive in PRIMITIVES}
