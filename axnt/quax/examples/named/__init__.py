"""Arrays whose axes have identities, so that mixing two of them up is an error."""

import dataclasses
import functools
from typing import Any, Generic, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import Primitive

from axnt import quax
from axnt.quax._registry import register_mixed
from axnt.quax._value import aval_of
from axnt.quax.examples._contraction import label_axes
from axnt.quax.examples._shared import check_may_materialise, redispatch, with_materialise

__all__ = ["Axis", "NamedArray", "trace"]

Array = TypeVar("Array")


@dataclasses.dataclass(frozen=True, eq=False)
class Axis:
    """An axis of the given length, or of any length if that is None. Equal only to itself."""

    size: int | None


class NamedArray(quax.ArrayValue, Generic[Array]):
    """An array with an `Axis` for each of its dimensions.

    Args:
        array: The data, which may itself be a Value.
        axes: One distinct `Axis` for each dimension.
        allow_materialise: Whether an operation with no rule, or `.shape`, may ignore the names.
    """

    array: Array
    axes: tuple[Axis, ...] = eqx.field(static=True, converter=tuple)
    allow_materialise: bool = eqx.field(default=False, static=True)

    def __check_init__(self) -> None:
        if len(set(self.axes)) != len(self.axes):
            raise ValueError(f"The axes of a NamedArray must be distinct, but got {self.axes}.")
        self.aval()

    def aval(self) -> jax.core.ShapedArray:
        # Checked here as well, since vmap and scan slice the array without telling its axes.
        aval = aval_of(self.array)
        sizes = [axis.size for axis in self.axes]
        if len(sizes) != aval.ndim or any(s not in (None, n) for s, n in zip(sizes, aval.shape)):
            raise ValueError(f"An array of shape {aval.shape} does not fit the axes {self.axes}.")
        return aval

    @property
    def shape(self) -> tuple[int, ...]:
        check_may_materialise(self)
        return self.aval().shape

    def materialise(self) -> Any:
        check_may_materialise(self)
        return self.array.materialise() if isinstance(self.array, quax.Value) else self.array

    def enable_materialise(self, allow_materialise: bool = True) -> "NamedArray[Array]":
        """A copy with `allow_materialise` changed."""
        return with_materialise(self, allow_materialise)


def _elementwise(primitive: Primitive, *operands: Any, **params: Any) -> NamedArray:
    names: list[Any] = [x.axes if isinstance(x, NamedArray) else aval_of(x).shape for x in operands]
    unnamed = [aval_of(x) for x in operands if not isinstance(x, NamedArray)]
    if len(set(names) - {()}) > 1 or any(aval.ndim for aval in unnamed):
        raise ValueError(
            f"Cannot broadcast named axes {names[0]} and {names[1]}. Both operands need the same "
            "axes in the same order, unless one is a scalar."
        )
    arrays = [x.array if isinstance(x, NamedArray) else x for x in operands]
    return NamedArray(redispatch(primitive, *arrays, **params), max(names, key=len))


def _register_elementwise(primitive: Primitive) -> None:
    register_mixed(primitive, NamedArray, functools.partial(_elementwise, primitive))

    # A rule that the other type has for this pair comes first.
    @quax.register(primitive, precedence=-1)
    def binary_named_value(x: NamedArray, y: quax.ArrayValue, **params: Any) -> NamedArray:
        return _elementwise(primitive, x, y, **params)

    @quax.register(primitive, precedence=-1)
    def binary_value_named(x: quax.ArrayValue, y: NamedArray, **params: Any) -> NamedArray:
        return _elementwise(primitive, x, y, **params)


for _primitive in (lax.add_p, lax.sub_p, lax.mul_p):
    _register_elementwise(_primitive)


@quax.register(lax.convert_element_type_p)
def convert_element_type_named(x: NamedArray, **params: Any) -> NamedArray:
    array = redispatch(lax.convert_element_type_p, x.array, **params)
    return NamedArray(array, x.axes, x.allow_materialise)


@quax.register(lax.dot_general_p)
def dot_general_named_named(lhs: NamedArray, rhs: NamedArray, **params: Any) -> NamedArray:
    numbers = params["dimension_numbers"]
    for verb, pairs in zip(("contract", "batch"), numbers):
        for i, j in zip(*pairs):
            exist = 0 <= i < lhs.ndim and 0 <= j < rhs.ndim  # JAX refuses any others, below.
            if exist and lhs.axes[i] is not rhs.axes[j]:
                raise TypeError(
                    f"Cannot {verb} mismatched dimensions: axis {i} of the left operand and axis "
                    f"{j} of the right are different `Axis` objects."
                )
    product = redispatch(lax.dot_general_p, lhs.array, rhs.array, **params)
    lhs_labels, rhs_labels, labels = label_axes(lhs.ndim, rhs.ndim, numbers)
    axis = dict(zip(lhs_labels + rhs_labels, lhs.axes + rhs.axes))
    return NamedArray(product, tuple(axis[label] for label in labels))


def trace(
    array: NamedArray,
    *,
    offset: int = 0,
    axis1: Axis,
    axis2: Axis,
    dtype: jax.typing.DTypeLike | None = None,
) -> NamedArray:
    """`jax.numpy.trace` over two named axes, which the result lacks. Call it outside `quaxify`."""
    if axis1 is axis2 or not {axis1, axis2} <= set(array.axes):
        raise ValueError(f"`trace` needs two different axes out of {array.axes}.")
    first, second = array.axes.index(axis1), array.axes.index(axis2)
    total = quax.quaxify(jnp.trace)(array.array, offset, first, second, dtype)
    return NamedArray(total, tuple(axis for axis in array.axes if axis not in (axis1, axis2)))
