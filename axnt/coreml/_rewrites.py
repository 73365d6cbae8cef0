"""Replaces the JAX operations that would convert wrongly, slowly or not at all."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Primitive, primitives, set_current_trace

from axnt._tracing import jax_internals as _jax
from axnt._tracing.keep import keep_p
from axnt.coreml._scatter import COMBINERS, scatter
from axnt.quax import _control_flow
from axnt.quax._interpreter import BUILT_IN_RULES, Interpreter


def _arg_extreme(reduce: Any, x: Any, *, axes: Sequence[int], index_dtype: Any) -> Any:
    """The converter would loop over every element: 50,000 steps to pick a token."""
    (axis,) = axes
    x = x.astype(jnp.int32) if x.dtype == bool else x
    found = (x == reduce(x, axis, keepdims=True)) | (x != x)
    positions = lax.broadcasted_iota(jnp.int32, x.shape, axis)
    return jnp.where(found, positions, x.shape[axis]).min(axis).astype(index_dtype)


def _pad(x: Any, value: Any, *, padding_config: Sequence[tuple[int, int, int]]) -> Any:
    """Core ML pads only floats, only at the edges, and only with a constant."""
    is_simple = jnp.issubdtype(x.dtype, jnp.floating) and not isinstance(value, jax.core.Tracer)
    if is_simple and not any(interior for _, _, interior in padding_config):
        return lax.pad(x, value, padding_config)

    def filler(shape: Sequence[int], axis: int, size: int) -> Any:
        return jnp.broadcast_to(value, (*shape[:axis], size, *shape[axis + 1 :]))

    for axis, (low, high, interior) in enumerate(padding_config):
        if interior and (length := x.shape[axis]) > 1:
            column = jnp.expand_dims(x, axis + 1)
            spread = lax.concatenate([column, filler(column.shape, axis + 1, interior)], axis + 1)
            x = lax.collapse(spread, axis, axis + 2)
            x = lax.slice_in_dim(x, 0, length + (length - 1) * interior, axis=axis)
        before, after = ([filler(x.shape, axis, n)] if n > 0 else [] for n in (low, high))
        x = lax.concatenate([*before, *([x] if x.shape[axis] else []), *after], axis)
        x = lax.slice_in_dim(x, max(-low, 0), x.shape[axis] - max(-high, 0), axis=axis)
    return x


def _convolution(x: Any, kernel: Any, **params: Any) -> Any:
    """Core ML has no negative padding."""
    if max(params["lhs_dilation"], default=1) == 1:
        padding = []
        for axis, (low, high) in zip(params["dimension_numbers"].lhs_spec[2:], params["padding"]):
            if min(low, high) < 0:
                x = lax.slice_in_dim(x, max(-low, 0), x.shape[axis] - max(-high, 0), axis=axis)
            padding.append((max(low, 0), max(high, 0)))
        params["padding"] = tuple(padding)
    return lax.conv_general_dilated_p.bind(x, kernel, **params)


def _cumulative(primitive: Primitive, combine: Any, x: Any, *, axis: int, reverse: bool) -> Any:
    """The converter takes integers through float32, which rounds above 2**24."""
    if not jnp.issubdtype(x.dtype, jnp.integer):
        return primitive.bind(x, axis=axis, reverse=reverse)
    with set_current_trace(Rewriter()):
        return lax.associative_scan(combine, x, reverse, axis)


def _pow(x: Any, y: Any) -> Any:
    """coremltools cancels a square against a square root, and loses the `abs`."""
    is_square = not isinstance(y, jax.core.Tracer) and np.ndim(y) == 0 and y == 2
    return x * x if is_square else lax.pow(x, jnp.asarray(y, x.dtype))


def _divide(primitive: Primitive, x: Any, y: Any) -> Any:
    """The converter divides magnitudes, and the lowest int32 has none."""
    if jax.typeof(x).dtype != jnp.int32:
        return primitive.bind(x, y)
    lowest = jnp.equal(x, np.iinfo(np.int32).min).astype(jnp.int32)
    result = primitive.bind(x + lowest * jnp.abs(y), y)
    return result - lowest * jnp.sign(y) if primitive is lax.div_p else result


def _log1p(x: Any, **_: Any) -> Any:
    return jnp.where(abs(x) < 0.01, x * (1 + x * (x / 3 - 0.5)), jnp.log(1 + x))


def _expm1(x: Any, **_: Any) -> Any:
    return jnp.where(abs(x) < 0.01, x * (1 + x * (x / 6 + 0.5)), jnp.exp(x) - 1)


def _atan2(y: Any, x: Any) -> Any:
    """The converter's version is wrong along y = 0."""
    return jnp.where(y == 0, jnp.where(x < 0, np.pi, 0).astype(x.dtype), lax.atan2(y, x))


_REWRITES: dict[Primitive, Callable[..., Any]] = {
    **{primitive: functools.partial(scatter, primitive) for primitive in COMBINERS},
    lax.argmax_p: functools.partial(_arg_extreme, jnp.max),
    lax.argmin_p: functools.partial(_arg_extreme, jnp.min),
    lax.asinh_p: lambda x, **_: lax.sign(x) * lax.asinh(lax.abs(x)),
    lax.atan2_p: _atan2,
    lax.conv_general_dilated_p: _convolution,
    lax.cummax_p: functools.partial(_cumulative, lax.cummax_p, lax.max),
    lax.cummin_p: functools.partial(_cumulative, lax.cummin_p, lax.min),
    lax.cumsum_p: functools.partial(_cumulative, lax.cumsum_p, lax.add),
    lax.div_p: functools.partial(_divide, lax.div_p),
    lax.rem_p: functools.partial(_divide, lax.rem_p),
    lax.expm1_p: _expm1,
    lax.log1p_p: _log1p,
    lax.optimization_barrier_p: lambda *xs: list(xs),
    lax.pad_p: _pad,
    lax.pow_p: _pow,
    lax.sharding_constraint_p: lambda x, **_: x,
    lax.device_put_p: lambda *xs, **_: list(xs),
}
_CALLS = (primitives.jit_p, _jax.remat_p)
_INTERCEPTED = frozenset([*_REWRITES, *_CALLS, *_control_flow.PRIMITIVES, keep_p])


class Rewriter(Interpreter):
    """Also inlines every call, which brings all weights to the top level as constants."""

    def intercepts(self, primitive: Primitive) -> bool:
        return primitive in _INTERCEPTED

    def dispatch(self, primitive: Primitive, operands: list[Any], params: dict[str, Any]) -> Any:
        if primitive in _REWRITES:
            return _REWRITES[primitive](*operands, **params)
        if primitive in _CALLS:
            return self.run(params["jaxpr"], operands)[0]
        if platforms := params.get("branches_platforms"):
            portable = next(i for i, names in enumerate(platforms) if not names or "cpu" in names)
            return self.run(params["branches"][portable], operands[1:])[0]
        return BUILT_IN_RULES[primitive](self, operands, params)

    def _call_primal(self, primitive: Primitive, fun: Any, *rest: Any, **params: Any) -> Any:
        return self.process_call(primitive, fun, rest[-1], params)

    process_custom_jvp_call = process_custom_vjp_call = _call_primal  # type: ignore[assignment]


def rewrite(jaxpr: _jax.Jaxpr) -> _jax.Jaxpr:
    """An equivalent program, without what its outputs do not need."""
    rewritten = jax.make_jaxpr(lambda *args: Rewriter.run(jaxpr, args)[0])(*jaxpr.in_avals)
    pruned, used = _jax.keep_outputs(rewritten, [True] * len(jaxpr.out_avals))

    def with_all_inputs(*args: Any) -> list[Any]:
        return _jax.evaluate(pruned, [x for x, is_used in zip(args, used) if is_used])

    return jax.make_jaxpr(with_all_inputs)(*jaxpr.in_avals)
