"""Low-rank adaptation: fine-tune `w + a @ b` without ever forming that sum."""

from collections.abc import Mapping
from typing import Any, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax

from axnt import quax
from axnt.quax._value import is_value
from axnt.quax.examples._contraction import EXTRA, arrange, contract, label_axes
from axnt.quax.examples._shared import check_may_materialise, redispatch

__all__ = ["LoraArray", "loraify"]

Model = TypeVar("Model")


class LoraArray(quax.ArrayValue):
    """Stands for `w + a @ b`. It starts equal to `w`, since `b` starts at zero.

    Args:
        weight: The array to adapt, of shape `(*batch, x, y)`.
        rank: The inner size of `a @ b`.
        scale: The standard deviation of the initial `a`.
        allow_materialise: Whether an operation with no rule may form the sum.
        stop_gradient: Whether `weight` is frozen, and so gets a zero gradient.
        key: The PRNG key that draws `a`.
    """

    _w: jax.Array
    a: jax.Array
    b: jax.Array
    stop_gradient: bool = eqx.field(static=True)
    allow_materialise: bool = eqx.field(static=True)

    def __init__(
        self,
        weight: jax.Array,
        *,
        rank: int,
        scale: float = 0.01,
        allow_materialise: bool = False,
        stop_gradient: bool = True,
        key: jax.Array,
    ) -> None:
        if weight.ndim < 2:
            raise ValueError(f"A LoRA weight needs two or more axes, not shape {weight.shape}.")
        *batch, x, y = weight.shape
        self._w = weight
        self.a = scale * jax.random.normal(key, (*batch, x, rank), weight.dtype)
        self.b = jnp.zeros((*batch, rank, y), weight.dtype)
        self.stop_gradient = stop_gradient
        self.allow_materialise = allow_materialise

    @property
    def w(self) -> jax.Array:
        """The original weight, with its gradient stopped if it is frozen."""
        return lax.stop_gradient(self._w) if self.stop_gradient else self._w

    def aval(self) -> jax.core.ShapedArray:
        aval = jax.typeof(self._w)
        return aval.update(weak_type=False) if aval.weak_type else aval  # Or JAX would cast it.

    def materialise(self) -> jax.Array:
        check_may_materialise(self)
        return self.differentiable_form()

    def differentiable_form(self) -> jax.Array:
        return self.w + self.a @ self.b


def loraify(
    model: Model,
    *,
    rank: int,
    scale: float = 0.01,
    allow_materialise: bool = False,
    stop_gradient: bool = True,
    key: jax.Array,
) -> Model:
    """A copy of `model` in which each `equinox.nn.Linear` has a `LoraArray` for a weight.

    The arguments are those of `LoraArray`. Call the result through `quax.quaxify`.

    Example:
        ```python
        adapted = loraify(eqx.nn.MLP(2, 2, 64, 2, key=key), rank=4, key=key)
        quax.quaxify(adapted)(jnp.ones(2))
        ```
    """

    def is_linear(node: Any) -> bool:
        return isinstance(node, eqx.nn.Linear)

    def adapt(node: Any) -> Any:
        nonlocal key
        if not is_linear(node):
            return node
        key, subkey = jax.random.split(key)
        weight = LoraArray(
            node.weight,
            rank=rank,
            scale=scale,
            allow_materialise=allow_materialise,
            stop_gradient=stop_gradient,
            key=subkey,
        )
        return eqx.tree_at(lambda linear: linear.weight, node, weight)

    return jax.tree.map(adapt, model, is_leaf=is_linear)


@jax.jit(static_argnames=("side", "frozen", "settings"))
def _factored(w: Any, a: Any, b: Any, other: Any, side: int, frozen: bool, settings: Any) -> Any:
    """Jitted, so that layers of one shape share one trace of these five operations."""
    params = dict(settings)
    w = lax.stop_gradient(w) if frozen else w
    lhs, rhs = (other, w) if side else (w, other)
    *labels, wanted = label_axes(lhs.ndim, rhs.ndim, params["dimension_numbers"])
    (*batch, row, column), other_labels = labels[side], labels[1 - side]
    a, b = (a, [*batch, row, EXTRA]), (b, [*batch, EXTRA, column])
    near, far = (a, b) if row in other_labels else (b, a)
    narrow = contract(near, (other, other_labels), [*wanted, *batch], params)
    left, right = (narrow, far) if side else (far, narrow)
    update = contract(left, right, wanted, params)
    return lax.add_p.bind(lax.dot_general_p.bind(lhs, rhs, **params), arrange(update, wanted))


def _dot_general(operands: list[Any], side: int, params: Mapping[str, Any]) -> Any:
    """The product of `operands`, of which the one at index `side` is the `LoraArray`."""
    lora, other = operands[side], operands[1 - side]
    summed, batch = (axes[side] for axes in params["dimension_numbers"])
    matrix = {lora.a.ndim - 2, lora.a.ndim - 1}
    if len(matrix.intersection(summed)) != 1 or matrix.intersection(batch):
        operands[side] = lora.materialise()
        return redispatch(lax.dot_general_p, *operands, **params)
    factored = quax.quaxify(_factored) if is_value(other) else _factored
    return factored(lora._w, lora.a, lora.b, other, side, lora.stop_gradient, tuple(params.items()))


@quax.register(lax.dot_general_p)
def dot_general_lora_any(lhs: LoraArray, rhs: Any, **params: Any) -> Any:
    return _dot_general([lhs, rhs], 0, params)


# Of two LoraArrays the left goes first, and its factors then meet the right by this rule.
@quax.register(lax.dot_general_p, precedence=-1)
def dot_general_any_lora(lhs: Any, rhs: LoraArray, **params: Any) -> Any:
    return _dot_general([lhs, rhs], 1, params)


@quax.register(lax.stop_gradient_p)
def stop_gradient_lora(x: LoraArray) -> LoraArray:
    return lax.stop_gradient(x)
