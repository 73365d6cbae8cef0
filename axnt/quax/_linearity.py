"""Whether a Value is linear in its leaves, so that its tangent can be a Value of the same type."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from axnt.quax import _jax, _registry
from axnt.quax._boxing import BoxingTrace
from axnt.quax._staging import trace_flat
from axnt.quax._value import Value, aval_of, is_value

_jax.hide_from_tracebacks(__file__)


def is_linear(x: Any) -> bool:
    """What the type says, by giving no `differentiable_form`."""
    if not is_value(x):
        return True
    leaves, structure = jax.tree.flatten((x,))
    return _form_computes_nothing(structure, tuple(map(jax.typeof, leaves)), _registry.version())


@functools.lru_cache(256)
def _form_computes_nothing(structure: Any, avals: tuple[Any, ...], rules_version: int) -> bool:
    form, _ = trace_flat(lambda value: value.differentiable_form(), structure, avals)
    return not form.eqns


def _is_inexact(x: Any) -> bool:
    return jnp.issubdtype(x.dtype, jnp.inexact)


def inexact_leaves(value: Value) -> list[Any]:
    return list(filter(_is_inexact, map(jax.typeof, jax.tree.leaves(value))))


def check_linear(interpreter: Callable[[], BoxingTrace], value: Value) -> None:
    """Refuses a type that has not said whether it is linear, and does not look or act so."""
    if type(value).differentiable_form is not Value.differentiable_form:
        return
    leaves, structure = jax.tree.flatten(value)
    shapes = [x.shape for x in inexact_leaves(value)]
    is_factored = len(shapes) > 1 and set(shapes) != {aval_of(value).shape}
    avals = tuple(map(jax.typeof, leaves))
    if is_factored or not _doubles(interpreter, structure, avals, _registry.version()):
        raise TypeError(
            f"Cannot differentiate a custom derivative with respect to a {type(value).__name__}, "
            "which may not be linear in its leaves. Define its `differentiable_form` method, to "
            "give the array that it stands for, or None if it is linear."
        )


@functools.lru_cache(256)
def _doubles(
    interpreter: Callable[[], BoxingTrace],
    structure: Any,
    avals: tuple[Any, ...],
    rules_version: int,
) -> bool:
    """False if the type's own rules double it in another way than by doubling its leaves."""
    for double in (lambda x: [x + x], lambda x: [2 * x]):
        # A type without this rule leaves nothing to compare.
        with contextlib.suppress(Exception), jax.core.eval_context():
            # Small enough that no type wraps or saturates. Integers may be indices, and are zero.
            leaves = [jnp.full(a.shape, 0.25 if _is_inexact(a) else 0, a.dtype) for a in avals]
            (result,) = interpreter().call(double, [structure.unflatten(leaves)])
            for old, new in zip(leaves, structure.flatten_up_to(result)):
                if _is_inexact(old) and not jnp.allclose(new, 2 * old, rtol=0.01):
                    return False
    return True
