"""Reconciles Values with plain arrays where control flow needs one structure for both.

The array takes the Value's type if that type's own `select_n` can pick between the two. Failing
that, the Value is materialised.
"""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import lax
from jax.interpreters import ad

from axnt.quax import _jax, _registry
from axnt.quax._staging import Traced, trace_flat
from axnt.quax._value import is_value

_jax.hide_from_tracebacks(__file__)


class Form(NamedTuple):
    """A Value without its data, which can outlive the trace that it came from."""

    structure: Any
    avals: list[Any]


def forms(items: Sequence[Any]) -> list[Form | None]:
    """None stands for a plain array."""
    return [_form(x) if is_value(x) else None for x in items]


def _form(value: Any) -> Form:
    leaves, structure = jax.tree.flatten(value)
    return Form(structure, [jax.typeof(leaf) for leaf in leaves])


def select(*operands: Any) -> Any:
    """`lax.select_n`, by the rule or the `default` of the Values among its operands."""
    if rule := _registry.find_rule(lax.select_n_p, operands):
        return rule(*operands)
    return _registry.find_default(operands)(lax.select_n_p, list(operands), {})


def _promote(x: Any, form: Form) -> Any:
    """`x` in the given form, or as it is if the type's rules refuse, or give something else."""
    if is_value(x):
        return x
    try:
        operands = [np.False_, x, form.structure.unflatten(map(ad.zeros_like_aval, form.avals))]
        picked = select(*operands)
    except Exception:
        return x
    return picked if jax.tree.structure(picked) == form.structure else x


class Settler:
    """Remembers the form that each position has to take. A change means tracing again."""

    def __init__(self, problem: str) -> None:
        self.problem = problem
        # A position goes from absent to a form, or from either to None, so the attempts end.
        self.settled: dict[tuple[Hashable, int], Form | None] = {}
        self.changed = False

    def settle(self, attempt: Callable[..., Any], treedef: Any, avals: Sequence[Any]) -> Traced:
        """Traces `attempt`, as `trace_flat` does, until it changes nothing."""

        def finish(*args: Any) -> Any:
            # Raising out of a body would leak its trace, so a misfit is left for JAX to refuse.
            try:
                return attempt(*args)
            except TypeError:
                if self.changed:
                    return None
                raise

        while True:
            self.changed = False
            traced = trace_flat(finish, treedef, avals)
            if not self.changed:
                return traced

    def require_plain(self, group: Hashable, positions: Sequence[int]) -> None:
        for i in positions:
            self._require(group, i, None)

    def apply(self, group: Hashable, items: Sequence[Any]) -> list[Any]:
        return [
            self._convert(x, self.settled[group, i]) if (group, i) in self.settled else x
            for i, x in enumerate(items)
        ]

    def match(
        self, group: Hashable, expected: Sequence[Form | None], items: Sequence[Any]
    ) -> list[Any]:
        """Gives `items` the `expected` forms, or notes what to expect in the next attempt."""
        result = list(items)
        for i, (form, x) in enumerate(zip(expected, items, strict=True)):
            is_settled = (group, i) in self.settled
            if form is None and is_value(x) and not is_settled:
                self._require(group, i, _form(x))
                continue
            result[i] = x = self._convert(x, form)
            if form is None or jax.tree.structure(x) == form.structure:
                continue
            if is_value(x) and not is_settled:
                raise TypeError(f"{self.problem}: {form.structure} against {_form(x).structure}.")
            self._require(group, i, None)
        return result

    def _require(self, group: Hashable, position: int, form: Form | None) -> None:
        self.settled[group, position] = form
        self.changed = True

    def _convert(self, x: Any, form: Form | None) -> Any:
        if form is not None:
            return _promote(x, form)
        try:
            return x.materialise() if is_value(x) else x
        except Exception as error:
            raise TypeError(
                f"{self.problem}: a {type(x).__name__} meets a plain array, and cannot be "
                f"materialised as one ({error}). Use the same type on both sides."
            ) from error
