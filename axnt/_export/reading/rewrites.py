"""Replaces the primitives that JAX would lower to library calls, or to forms that hide them."""

import functools
import json
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Primitive, set_current_trace

from axnt._export.graph.node import is_symbolic
from axnt._export.inlining import Inliner
from axnt._export.reading import linalg
from axnt._export.refusals import ADVICE, NEEDS_FIXED_SIZE

CALL_TARGET = "axnt"


def _whole(name: str, like: Sequence[Any], *operands: Any, **attrs: Any) -> list[Any]:
    """One custom call, which the reader turns into the operation of that name."""
    types = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in like]
    return list(jax.ffi.ffi_call(CALL_TARGET, types)(*operands, call=json.dumps([name, attrs])))


def _unary(name: str, x: Any, **_: Any) -> Any:
    return _whole(name, [x], x)[0]


def _precise(x: Any) -> Any:
    return (
        _unary("precise", jnp.asarray(x)) if jnp.issubdtype(jnp.result_type(x), jnp.inexact) else x
    )


def _indices_like(x: Any) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(x.shape, jnp.int32)


def _arg_extreme(reduce: Any, x: Any, *, axes: Sequence[int], index_dtype: Any) -> Any:
    """The first of equal values, which no target's own argmax promises."""
    (axis,) = axes
    x = x.astype(jnp.int32) if x.dtype == bool else x
    found = (x == reduce(x, axis, keepdims=True)) | (x != x)
    positions = lax.broadcasted_iota(jnp.int32, x.shape, axis)
    return jnp.where(found, positions, x.shape[axis] - 1).min(axis).astype(index_dtype)


def _cumulative(combine: Any, x: Any, *, axis: int, reverse: bool) -> Any:
    x = jnp.flip(x, axis) if reverse else x
    if combine is lax.add:
        (x,) = _whole("cumsum", [x], x, axis=axis)
    else:
        for step in range(max(int(x.shape[axis]) - 1, 0).bit_length()):
            done, rest = jnp.split(x, [2**step], axis)
            earlier = lax.slice_in_dim(x, 0, rest.shape[axis], axis=axis)
            x = jnp.concatenate([done, combine(earlier, rest)], axis)
    return jnp.flip(x, axis) if reverse else x


def _sort(*operands: Any, dimension: int, is_stable: bool, num_keys: int) -> list[Any]:
    """Sorts stably by each key in turn, from the last."""
    keys = [jnp.asarray(x) for x in operands[:num_keys]]
    keys = [part for x in keys for part in ((x.real, x.imag) if jnp.iscomplexobj(x) else (x,))]
    order = None

    def pick(x: Any, indices: Any) -> Any:
        return x if indices is None else _whole("take_along", [x], x, indices, axis=dimension)[0]

    for key in reversed(keys):
        keeps_ties = len(operands) > 1 or len(keys) > 1
        options = {"axis": dimension, "keeps_ties": keeps_ties}
        (step,) = _whole("sort_order", [_indices_like(key)], pick(key, order), **options)
        order = step if order is None else pick(order, step)
    return [pick(x, order) for x in operands]


def _top_k(x: Any, *, k: int, axis: int, **_: Any) -> list[Any]:
    x = jnp.moveaxis(x, axis, -1)
    like = jax.ShapeDtypeStruct((*x.shape[:-1], k), x.dtype)
    return [jnp.moveaxis(y, -1, axis) for y in _whole("top_k", [like, _indices_like(like)], x, k=k)]


def _approximate_top_k(
    x: Any, *, k: int, reduction_dimension: int, is_max_k: bool, **_: Any
) -> list[Any]:
    values, indices = _top_k(x if is_max_k else -x, k=k, axis=reduction_dimension)
    return [values if is_max_k else -values, indices]


def _chosen(
    x: Any, select_prim: Primitive, window: Any, strides: Any, padding: Any, gaps: Any
) -> Any:
    """The flat position in `x` of the largest or smallest element of each window."""
    flat = np.pad(np.arange(x.size, dtype=np.int32).reshape(x.shape), padding, constant_values=-1)
    spans = [(size - 1) * gap + 1 for size, gap in zip(window, gaps)]
    views = np.lib.stride_tricks.sliding_window_view(flat, spans)
    views = views[tuple(slice(None, None, step) for step in (*strides, *gaps))]
    places = jnp.asarray(views.reshape(*views.shape[: x.ndim], math.prod(window)))
    values = x.ravel()[places] if select_prim is lax.ge_p else -x.ravel()[places]
    best = jnp.argmax(jnp.where(places < 0, -jnp.inf, values), -1, keepdims=True)
    return jnp.take_along_axis(places, best, -1, mode="clip")[..., 0]


def _pooling_gradient(
    source: Any,
    x: Any,
    *,
    select_prim: Any,
    window_dimensions: Any,
    window_strides: Any,
    padding: Any,
) -> Any:
    places = _chosen(x, select_prim, window_dimensions, window_strides, padding, [1] * x.ndim)
    return jnp.zeros(x.size, source.dtype).at[places].add(source).reshape(x.shape)


def _pooling_tangent(tangent: Any, x: Any, **params: Any) -> Any:
    names = "select_prim", "window_dimensions", "window_strides", "padding", "window_dilation"
    return tangent.ravel()[_chosen(x, *(params[name] for name in names))]


_REWRITES: dict[str, Callable[..., Any]] = {
    **{
        name: functools.partial(_unary, name)
        for name in ("erf", "erfc", "asin", "acos", "atan", "sinh", "cosh")
    },
    "logistic": functools.partial(_unary, "sigmoid"),
    "argmax": functools.partial(_arg_extreme, jnp.max),
    "argmin": functools.partial(_arg_extreme, jnp.min),
    "cumsum": functools.partial(_cumulative, lax.add),
    "cumprod": functools.partial(_cumulative, lax.mul),
    "cummax": functools.partial(_cumulative, lax.max),
    "cummin": functools.partial(_cumulative, lax.min),
    "cumlogsumexp": functools.partial(_cumulative, jnp.logaddexp),
    "sort": _sort,
    "top_k": _top_k,
    "approx_top_k": _approximate_top_k,
    "select_and_scatter_add": _pooling_gradient,
    "select_and_gather_add": _pooling_tangent,
    "lu": lambda a: list(linalg.lu(_precise(a))),
    "cholesky": lambda a: linalg.cholesky(_precise(a)),
    "triangular_solve": lambda a, b, **how: linalg.triangular_solve(
        _precise(a), _precise(b), **how
    ),
}

# JAX expands these into series whose terms need float32.
_SERIES = frozenset(
    [
        *("lgamma", "digamma", "polygamma", "zeta", "erf_inv", "bessel_i0e", "bessel_i1e"),
        *("igamma", "igammac", "igamma_grad_a", "regularized_incomplete_beta"),
        *("asinh", "acosh", "atanh", "nextafter", "tridiagonal_solve"),
    ]
)


def _refused(primitive: Primitive, operands: list[Any], params: dict[str, Any], advice: str) -> Any:
    """The reader raises on this call, so only if its result is used."""
    types, _ = primitive.abstract_eval(*map(jax.typeof, operands), **params)
    results = _whole(
        "refused", jax.tree.leaves(types), *operands, what=primitive.name, advice=advice
    )
    return results if primitive.multiple_results else results[0]


class Rewriter(Inliner):
    def intercepts(self, primitive: Primitive) -> bool:
        name = primitive.name
        return (
            name in _REWRITES or name in _SERIES or name in ADVICE or super().intercepts(primitive)
        )

    def dispatch(self, primitive: Primitive, operands: list[Any], params: dict[str, Any]) -> Any:
        if params.get("target_name") == CALL_TARGET:
            return primitive.bind(*operands, **params)
        if primitive.name in ADVICE:
            return _refused(primitive, operands, params, ADVICE[primitive.name])
        if primitive.name in _SERIES:
            return primitive.bind(*map(_precise, operands), **params)
        if primitive.name not in _REWRITES:
            return super().dispatch(primitive, operands, params)
        try:
            with set_current_trace(self):
                return _REWRITES[primitive.name](*map(jnp.asarray, operands), **params)
        except (jax.errors.InconclusiveDimensionOperation, TypeError):
            if not any(is_symbolic(jnp.shape(x)) for x in operands):
                raise
            return _refused(primitive, operands, params, NEEDS_FIXED_SIZE)
