"""Holds a hijax value inside a quax Value, so that existing JAX code can run on a hijax type.

The hijax names are re-exported under one spelling for every supported version of JAX.
"""

from collections.abc import Callable, Mapping
from typing import Any

import jax
from jax.experimental.hijax import (
    HiPspec,
    HiType,
    ShapedArray,
    Zero,
    aval_method,
    aval_property,
    instantiate_zeros,
    register_hitype,
)
from jax.extend.core import Primitive

from axnt.quax import _jax
from axnt.quax._registry import register_mixed, tolerant
from axnt.quax._value import ArrayValue

__all__ = [
    "HIJAX_FLOOR",
    "HiPrim",
    "HiPspec",
    "HiType",
    "HiValue",
    "MappingSpec",
    "ShapedArray",
    "VJPHiPrimitive",
    "Zero",
    "aval_method",
    "aval_property",
    "instantiate_zeros",
    "register_hitype",
    "register_rules",
]

HIJAX_FLOOR = (0, 10, 2)
"""The oldest version of JAX that this module supports, to compare with `jax.__version_info__`."""

HiPrim: Any
MappingSpec: Any
HiPrim, MappingSpec = _jax.hijax_classes()
VJPHiPrimitive = HiPrim


class HiValue(ArrayValue):
    """An `ArrayValue` whose one leaf is a hijax value, of a type with `shape` and `dtype`."""

    leaf: Any

    def aval(self) -> jax.core.ShapedArray:
        # Not the hijax type itself, which `jax.numpy` would refuse as an array.
        hitype = jax.typeof(self.leaf)
        if not (hasattr(hitype, "shape") and hasattr(hitype, "dtype")):
            raise TypeError(
                f"{type(hitype).__name__} needs `shape` and `dtype` attributes to be the leaf of a "
                f"{type(self).__name__}. Add them, or override `aval`."
            )
        return jax.core.ShapedArray(hitype.shape, hitype.dtype)

    def materialise(self) -> Any:
        raise ValueError(
            f"Refusing to materialise a {type(self).__name__}: that would drop its hijax type. "
            "Give the operation a hijax primitive, and pass it to `register_rules`."
        )

    def differentiable_form(self) -> None:
        return None  # The hijax type has tangents of its own.


def register_rules(cls: type[HiValue], rules: Mapping[Primitive, Callable[..., Any]], /) -> None:
    """Registers a quax rule for each primitive, for every mix of `cls` and plain operands.

    Args:
        cls: A subclass of `HiValue`.
        rules: For each primitive, a function of its operands, with each `cls` replaced by its
            leaf, and of its parameters by keyword. Results of a hijax type are wrapped in `cls`.

    Example:
        ```python
        register_rules(Length, {lax.add_p: lambda x, y: Add(jax.typeof(x), jax.typeof(y))(x, y)})
        ```
    """
    if not (isinstance(cls, type) and issubclass(cls, HiValue)):
        raise TypeError(f"register_rules takes a subclass of HiValue, not {cls!r}.")
    for primitive, function in rules.items():
        register_mixed(primitive, cls, _on_leaves(cls, tolerant(function)))


def _on_leaves(cls: type[HiValue], function: Callable[..., Any]) -> Callable[..., Any]:
    def rule(*operands: Any, **params: Any) -> Any:
        # Unflattening keeps static fields, and avoids an `__init__` that takes something else.
        structure: Any = jax.tree.structure(next(x for x in operands if isinstance(x, cls)))

        def wrap(x: Any) -> Any:
            return structure.unflatten([x]) if isinstance(jax.typeof(x), HiType) else x

        leaves = [x.leaf if isinstance(x, cls) else x for x in operands]
        return jax.tree.map(wrap, function(*leaves, **params))

    return rule
