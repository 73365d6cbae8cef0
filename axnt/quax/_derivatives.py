"""Rules for custom_jvp and custom_vjp.

A user's derivative works on the array that a Value stands for, while JAX differentiates the
Value's leaves. Where the Value is linear in its leaves the two agree, and a tangent is a Value of
the same type. Elsewhere (LoRA's `w + a @ b`) tangents cross through `Value.differentiable_form`.
"""

import contextlib
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero, zero_from_primal
from jax.extend import linear_util
from jax.extend.core.primitives import custom_jvp_call_p
from jax.interpreters import ad

from axnt.quax import _jax
from axnt.quax._boxing import BoxingTrace
from axnt.quax._linearity import check_linear, inexact_leaves, is_linear
from axnt.quax._value import Value, aval_of, is_value, plain

_jax.hide_from_tracebacks(__file__)


def check_alike(x: Any, y: Any, subject: str) -> None:
    """Refuses two Values of one type whose leaves mean different things, as in km and m."""
    structures: list[Any] = [jax.tree.structure(x), jax.tree.structure(y)]
    if type(x) is type(y) and structures[0] != structures[1]:
        raise ValueError(f"{subject} of different structures: {structures[0]} and {structures[1]}.")


def _array_form(value: Value) -> Any:
    return value.differentiable_form()


def _is_zero(tangent: Any) -> bool:
    return all(type(leaf) in (SymbolicZero, ad.Zero) for leaf in jax.tree.leaves(tangent))


def _instantiate(tangent: Any) -> Any:
    def fill(leaf: Any) -> Any:
        return ad.zeros_like_aval(leaf.aval) if type(leaf) is SymbolicZero else leaf

    return jax.tree.map(fill, tangent)


def _array_tangent(cls: type[BoxingTrace], primal: Any, tangent: Any, symbolic_zeros: bool) -> Any:
    """What the user's derivative should see, given the tangents of the leaves."""
    if not is_value(primal):
        return tangent if symbolic_zeros else _instantiate(tangent)
    aval = aval_of(primal).to_tangent_aval()
    if symbolic_zeros and _is_zero(tangent):
        return SymbolicZero(aval)
    if aval.dtype == jax.dtypes.float0 or not inexact_leaves(primal):
        return ad.zeros_like_aval(aval)
    if is_linear(primal):
        if not _is_zero(tangent):
            check_linear(cls, primal)
        return _instantiate(tangent)
    return jax.jvp(_array_form, (primal,), (_instantiate(tangent),))[1]


def _leaf_tangent(primal: Any, tangent: Any) -> Any:
    """A tangent in the structure of the linear `primal`, or None if it does not fit there."""
    if _is_zero(tangent) or aval_of(tangent).dtype == jax.dtypes.float0:
        return zero_from_primal(primal, symbolic_zeros=True)
    if not is_value(primal):
        return plain(tangent)
    leaves = jax.tree.leaves(primal)
    given = jax.tree.leaves(tangent if type(tangent) is type(primal) else plain(tangent))
    fits = [jnp.shape(x) for x in leaves] == [jnp.shape(x) for x in given]
    return jax.tree.unflatten(jax.tree.structure(primal), given) if fits else None


def _outputs(results: Sequence[Any], operands: Sequence[Any] = ()) -> list[Any]:
    """An array's tangent cannot be shared out among non-linear leaves, unless it is an input's."""
    return [x if any(x is y for y in operands) or is_linear(x) else plain(x) for x in results]


def _caller(trace: BoxingTrace, fun: Any, call: Any = _jax.call_again) -> Callable[..., list[Any]]:
    level, cls = trace.tag, type(trace)  # Holding the trace would keep its parent alive.
    return lambda *args: cls(level).call(lambda *boxed: call(fun, *boxed), args)


class _GaveValue(TypeError):
    pass


def _plain_only(call: Callable[..., list[Any]], original: Any) -> Any:
    def checked(*args: Any) -> list[Any]:
        results = call(*args)
        if any(map(is_value, results)):
            raise _GaveValue(
                "A custom_jvp gives plain arrays, but its derivative gives a Value that it closes "
                "over. Pass that Value as an argument."
            )
        return results

    return linear_util.wrap_init(checked, debug_info=original.debug_info)


def custom_jvp(
    trace: BoxingTrace, fun: Any, jvp: Any, operands: list[Any], *, symbolic_zeros: bool
) -> list[Any]:
    call_fun, call_jvp, cls = _caller(trace, fun), _caller(trace, jvp), type(trace)
    if not any(map(is_value, operands)):
        # Only closing over a Value makes this any work.
        with contextlib.suppress(_GaveValue):
            functions = _plain_only(call_fun, fun), _plain_only(call_jvp, jvp)
            return custom_jvp_call_p.bind(
                *operands, subfuns=functions, symbolic_zeros=symbolic_zeros
            )

    def primal(*args: Any) -> list[Any]:
        return _outputs(call_fun(*args), args)

    if _jax.is_eager(trace.parent_trace):  # Nothing can ask for the derivative.
        return primal(*operands)

    def derivative(args: Sequence[Any], leaf_tangents: Sequence[Any]) -> tuple[Any, Any]:
        tangents = [_array_tangent(cls, x, t, symbolic_zeros) for x, t in zip(args, leaf_tangents)]
        results = call_jvp(*args, *tangents)
        half = len(results) // 2
        # An argument that comes back with its own tangent keeps the tangents of its leaves.
        passed_on = {(id(x), id(t)): leaves for x, t, leaves in zip(args, tangents, leaf_tangents)}
        outputs, output_tangents = [], []
        for x, t in zip(_outputs(results[:half], args), results[half:]):
            fitted = passed_on.get((id(x), id(t)))
            check_alike(x, t, "A custom_jvp gave a result and a tangent")
            if fitted is None and (_is_zero(t) or is_linear(x)):
                fitted = _leaf_tangent(x, t)
            outputs.append(plain(x) if fitted is None else x)
            output_tangents.append(plain(t) if fitted is None else fitted)
        return outputs, output_tangents

    function = jax.custom_jvp(primal)
    function.defjvp(derivative, symbolic_zeros=True)
    return function(*operands)


def _magnitude(cotangent: Any) -> Any:
    """A cotangent as a plain array. It may have picked up a type from the residuals."""
    leaves = jax.tree.leaves(cotangent)
    is_wrapper = [jnp.shape(x) for x in leaves] == [aval_of(cotangent).shape]
    return leaves[0] if is_wrapper and is_linear(cotangent) else plain(cotangent)


def _check_scales(cls: type[BoxingTrace], pairs: Sequence[tuple[Any, Any]]) -> None:
    """Refuses cotangents whose leaves are off by a factor, as when kilometres meet metres.

    A leaf's cotangent is right if each primal times its cotangent sums to the same type.
    """

    def pairing(primal: Any, cotangent: Any) -> Any:
        operands = [cotangent] if primal is None else [cotangent, primal]
        (total,) = cls().call(lambda *xs: [jnp.sum(functools.reduce(jnp.multiply, xs))], operands)
        form = _array_form(total) if is_value(total) else None
        return total if form is None else form

    found: list[Any] = []
    for pair in pairs:
        if any(map(is_value, pair)) and not _is_zero(pair[1]):
            # A type without these two rules leaves nothing to compare.
            with contextlib.suppress(Exception):
                found.append(jax.tree.structure(jax.eval_shape(pairing, *pair)))
    if any(structure != found[0] for structure in found):
        raise TypeError(
            "Cannot differentiate this custom_vjp from outside `quaxify`: its arguments and "
            f"results are on different scales, {found}. Convert them to matching units first, or "
            "take the gradient inside, as `quaxify(jax.grad(f))`."
        )


def _leaf_cotangent(cls: type[BoxingTrace], primal: Any, cotangent: Any) -> Any:
    """The cotangents of the leaves of `primal`, given that of the array it stands for."""
    if primal is None:
        return _magnitude(cotangent)
    if not is_linear(primal):
        return jax.vjp(_array_form, primal)[1](_magnitude(cotangent))[0]
    check_linear(cls, primal)
    fitted = _leaf_tangent(primal, cotangent)
    if fitted is None:
        raise TypeError(
            f"A custom_vjp gave a cotangent that does not fit the leaves of its "
            f"{type(primal).__name__} argument. Let that type materialise, or define its "
            "`differentiable_form`."
        )
    return fitted


def _values_only(items: Sequence[Any]) -> list[Value | None]:
    """The backward pass needs each Value for its type, and a plain array not at all."""
    return [x if is_value(x) else None for x in items]


def custom_vjp(
    trace: BoxingTrace,
    fun: Any,
    fwd: Any,
    bwd: Any,
    operands: list[Any],
    *,
    out_trees: Callable[[], tuple[Any, Any, Sequence[int | None]]],
    symbolic_zeros: bool,
) -> list[Any]:
    call_fun, call_fwd = _caller(trace, fun), _caller(trace, fwd)
    call_bwd, cls = _caller(trace, bwd, _jax.call_bwd), type(trace)

    def forward(*marked: Any) -> tuple[list[Any], Any]:
        args = [jax.tree.map(lambda leaf: leaf.value, x) for x in marked]
        perturbed = [any(leaf.perturbed for leaf in jax.tree.leaves(x)) for x in marked]
        results = call_fwd(*itertools.chain(*zip(args, perturbed)))  # JAX interleaves the two.
        # JAX leaves out the residuals that are inputs, and lists which inputs those are.
        forwarded = out_trees()[2]
        count = forwarded.count(None)
        computed, outputs = iter(results[:count]), _outputs(results[count:])
        residuals = [next(computed) if i is None else args[i] for i in forwarded]
        return outputs, (residuals, _values_only(args), _values_only(outputs))

    def backward(saved: Any, cotangents: Sequence[Any]) -> tuple[Any, ...]:
        residuals, args, outputs = saved
        given = [_array_tangent(cls, x, ct, symbolic_zeros) for x, ct in zip(outputs, cotangents)]
        results = call_bwd(*residuals, *given)
        _check_scales(cls, [*zip(outputs, given), *zip(args, results)])
        return tuple(
            None if _is_zero(ct) else _leaf_cotangent(cls, x, ct) for x, ct in zip(args, results)
        )

    function = jax.custom_vjp(lambda *args: _outputs(call_fun(*args)))
    function.defvjp(forward, backward, symbolic_zeros=True)
    return function(*operands)
