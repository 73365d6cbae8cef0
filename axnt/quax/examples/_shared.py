"""Small pieces that several examples use."""

import copy
from typing import Any, TypeVar

from jax.extend.core import Primitive

from axnt.quax._quaxified import quaxify

T = TypeVar("T")


@quaxify
def redispatch(primitive: Primitive, *operands: Any, **params: Any) -> Any:
    """Binds a primitive from inside a rule, leaving any other Value to its own rules."""
    return primitive.bind(*operands, **params)


def check_may_materialise(value: Any) -> None:
    if not value.allow_materialise:
        raise RuntimeError(
            f"Refusing to materialise a {type(value).__name__}: an operation has no rule for it. "
            "Register one, or create it with `allow_materialise=True`."
        )


def with_materialise(value: T, allow: bool) -> T:
    result = copy.copy(value)
    object.__setattr__(result, "allow_materialise", allow)
    return result
