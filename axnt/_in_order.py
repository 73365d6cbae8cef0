"""`@in_order`: a function in which a key may be restored again, and sees the latest write."""

import functools
import sys
from collections.abc import Callable
from typing import Any, TypeVar

from axnt._implicit import find_boundary
from axnt._python.sites import call_site, definition
from axnt._python.wrappers import layers, supports_descriptors
from axnt._tracing import jax_internals
from axnt._tracing.routes import call_as_child

jax_internals.hide_from_tracebacks(__file__)

Fn = TypeVar("Fn", bound=Callable[..., Any])


@supports_descriptors
def _wrap(fn: Callable[..., Any]) -> Callable[..., Any]:
    callee = definition(layers(fn)[-1])
    if find_boundary(fn) is not None:
        raise TypeError(
            f"{callee} is a boundary, whose state `@in_order` cannot reach from outside. Put "
            "`@in_order` under `@implicit`."
        )

    @functools.wraps(fn)
    def ordered(*args: Any, **kwargs: Any) -> Any:
        return call_as_child(fn, args, kwargs, call_site(sys._getframe(1), callee), in_order=True)

    return ordered


def in_order(fn: Fn, /) -> Fn:
    """Lets a key or a branch be restored again during one call of `fn`.

    Each restore sees the latest write. To the caller, the call is one restore of each key.

    Args:
        fn: A function that calls blocks or children, under a boundary.

    Returns:
        The function, with its signature.

    Example:
        ```python
        @implicit
        @in_order
        def towers(left, right):
            return batch_norm(left) @ batch_norm(right).T
        ```
    """
    return _wrap(fn)
