"""The base classes of array-ish types."""

import abc
import math
from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

import equinox as eqx
import jax
import numpy as np
from jax.extend.core import Primitive

from axnt.quax import _jax, _other_quax
from axnt.quax._construction import QuickModule

Module = TypeVar("Module", bound=eqx.Module)

ARRAY_LIKE = (jax.Array, jax.core.Tracer, np.ndarray, np.generic, bool, int, float, complex)


# Equinox would make a bound method a module, which costs more than most rules do.
_method = object.__getattribute__


class Value(QuickModule):
    """An object that JAX code can use as if it were a JAX type. Most subclass `ArrayValue`."""

    @abc.abstractmethod
    def aval(self) -> jax.core.AbstractValue:
        """The type that JAX sees. One instance must always give the same answer."""

    @abc.abstractmethod
    def materialise(self) -> Any:
        """The plain JAX equivalent, used where no rule applies. May raise to forbid that."""

    @staticmethod
    def default(primitive: Primitive, values: Sequence[Any], params: Mapping[str, Any]) -> Any:
        """Handles each primitive that has no matching rule: materialises, then binds."""
        for value in values:
            if not isinstance(value, (Value, jax.Ref, *ARRAY_LIKE)):
                raise TypeError(
                    f"Primitive {primitive} got an operand of type {type(value)} that is "
                    "neither a quax.Value nor array-like."
                )
        return primitive.bind(*map(plain, values), **params)

    def differentiable_form(self) -> Any:
        """The array through which custom derivatives reach this Value's leaves, or None.

        None means that the Value is linear in its leaves, so that a tangent is a Value of the
        same type. By default this is `materialise()`, or None if that raises. Override it
        in a type that is not linear and refuses to materialise.
        """
        try:
            return self.materialise()
        except Exception:
            return None


class ArrayValue(Value):
    """A `Value` that stands for an array.

    Example:
        ```python
        class Meters(quax.ArrayValue):
            array: jax.Array

            def aval(self):
                return jax.core.ShapedArray(self.array.shape, self.array.dtype)

            def materialise(self):
                raise ValueError("Refusing to drop the unit.")
        ```
    """

    @abc.abstractmethod
    def aval(self) -> jax.core.ShapedArray:
        """The shape and dtype that JAX sees."""

    @property
    def shape(self) -> tuple[int, ...]:
        return aval_of(self).shape

    @property
    def dtype(self) -> np.dtype:
        return aval_of(self).dtype

    @property
    def ndim(self) -> int:
        return len(aval_of(self).shape)

    @property
    def size(self) -> int:
        return math.prod(aval_of(self).shape)


def is_value(x: object) -> bool:
    # `isinstance` would go through ABCMeta, which is several times slower on this hot path.
    return Value in type(x).__mro__


def plain(x: Any) -> Any:
    return _method(x, "materialise")() if is_value(x) else x


def aval_of(x: Any) -> Any:
    return _method(x, "aval")() if is_value(x) else jax.typeof(x)


def is_elementwise(x: Any) -> bool:
    """Whether `x` has leaves, and all of them have the shape of the array that it stands for."""
    return {jax.typeof(leaf).shape for leaf in jax.tree.leaves(x)} == {aval_of(x).shape}


def unchecked(cls: type[Module], **fields: Any) -> Module:
    """Builds a module from fields known to be valid, without its constructor and checks."""
    module = object.__new__(cls)
    vars(module).update(fields)
    return module


def _missed_boundary(value: Value) -> TypeError:
    return TypeError(
        f"Encountered Quax value of type {type(value)}. Pass it across a `quax.quaxify` boundary "
        "before using it: create it outside, and give it to the quaxified function as an "
        "argument, as in `quax.quaxify(lambda x, y: x + y)(value, other)`. A Value that is "
        "created inside, or closed over, never becomes an array." + _other_quax.hint()
    )


_jax.refuse_as_operand(Value, _missed_boundary)
