"""Reconciles Values with plain arrays where control flow needs one structure for both."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeVar

import jax

from quax import _jax
from quax._value import is_value

_jax.hide_from_tracebacks(__file__)

T = TypeVar("T")


class _Retry(Exception):
    pass


class Settler:
    """Remembers the positions that have to be plain. Each new one restarts the tracing."""

    def __init__(self, problem: str) -> None:
        self.problem = problem
        self.plain: set[tuple[Hashable, int]] = set()

    def settle(self, attempt: Callable[[], T]) -> T:
        while True:
            try:
                return attempt()
            except _Retry:
                continue

    def require_plain(self, group: Hashable, positions: Sequence[int]) -> None:
        if positions:
            self.plain.update((group, i) for i in positions)
            raise _Retry

    def apply(self, group: Hashable, items: Sequence[Any]) -> list[Any]:
        return [
            self._materialise(x) if (group, i) in self.plain else x for i, x in enumerate(items)
        ]

    def match(self, group: Hashable, expected: Sequence[Any], items: Sequence[Any]) -> list[Any]:
        """Gives `items` the `expected` structures, or restarts with fewer Values expected."""
        result, demoted = [], []
        for i, (structure, x) in enumerate(zip(expected, items, strict=True)):
            if structure.node_data() is None:
                x = self._materialise(x)
            elif not is_value(x):
                demoted.append(i)
            elif jax.tree.structure(x) != structure:
                raise TypeError(f"{self.problem}: {structure} against {jax.tree.structure(x)}.")
            result.append(x)
        self.require_plain(group, demoted)
        return result

    def _materialise(self, x: Any) -> Any:
        if not is_value(x):
            return x
        try:
            return x.materialise()
        except Exception as error:
            raise TypeError(
                f"{self.problem}: a {type(x).__name__} meets a plain array, and cannot be "
                f"materialised as one ({error}). Use the same type on both sides."
            ) from error


def structures(items: Sequence[Any]) -> list[Any]:
    return [jax.tree.structure(x) for x in items]
