"""`@managed`: a child step that takes its state from the boundary above it."""

import functools
import inspect
import sys
from collections.abc import Callable, Sequence
from typing import Any, overload

import jax
import jax.numpy as jnp
from jax.extend.core import set_current_trace

from axnt._implicit import Boundary, state_parameter, step_signature
from axnt._python.branch_names import BranchName, fields_of
from axnt._python.sites import Site, call_site, definition
from axnt._python.wrappers import is_jitted, layers, supports_descriptors
from axnt._state import random_keys
from axnt._state.declarations import Declaration
from axnt._state.slots import Slot, Source, slots_of
from axnt._state.state import Path, describe
from axnt._tracing import jax_internals, wrapped_children
from axnt._tracing.interpreter import awaken, holds_value
from axnt._tracing.probing import PROBE, Keys, probe
from axnt._tracing.routes import call_as_child, route_for_child
from axnt.quax._interpreter import Interpreter
from axnt.quax._value import is_value

jax_internals.hide_from_tracebacks(__file__)

_NOT_GIVEN: Any = ...


def _keys_of_init(name: str, template: Any, source: Source) -> Keys:
    def told_apart() -> list[Any]:
        return [
            random_keys.tell_apart(x, (name,)) if random_keys.is_key(x.dtype) else x
            for x in source()
        ]

    slots, outline = slots_of(template, told_apart)
    return Keys(slots, outline, slots)


class Child:
    """What a child knows before it is called."""

    def __init__(self, fn: Any, template: str | None, init: Any, per_iteration: bool) -> None:
        self.fn, self.template, self.per_iteration = fn, template, per_iteration
        is_formatted = template is not None and fields_of(template)
        self.name = BranchName(template or "", step_signature(fn)) if is_formatted else None
        self.branch: Path = () if template is None or self.name else (template.format(),)
        self.init: Declaration[Keys] | None = init
        self.expected, self.callee = state_parameter(fn), definition(layers(fn)[-1])
        self.donates = any(is_jitted(each) and jax_internals.donates(each) for each in layers(fn))
        self.is_bare = init is None and isinstance(fn, Boundary) and inspect.isfunction(fn.fn)

    def state_place(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """The position or keyword at which `...` stands for the state."""
        for place, x in (*enumerate(args), *kwargs.items()):
            if x is ... and (self.expected is None or place in self.expected):
                return place
        return None

    def run_on_state(
        self,
        place: int | str,
        branch: Path,
        args: Sequence[Any],
        kwargs: dict[str, Any],
        site: Site,
    ) -> Any:
        """Runs a child that needs a real state: one with `init`, or under `jit` or `vmap`."""

        def with_state(*state: Any) -> tuple[Sequence[Any], dict[str, Any]]:
            if isinstance(place, str):
                others = {name: x for name, x in kwargs.items() if name != place}
                return args, others | dict(zip([place], state))
            return (*args[:place], *state, *args[place + 1 :]), kwargs

        inner = None
        if self.init is not None:
            keys = self.init.get(*with_state())
        elif is_jitted(self.fn):
            keys = wrapped_children.keys_of_jitted(self.fn, *with_state(PROBE))
        else:
            find = functools.partial(probe, self.fn, *with_state(PROBE))
            keys, inner = wrapped_children.keys_of((site, branch), find)
        slots = [slot.under(branch, self.per_iteration) for slot in keys.streams]
        route = route_for_child(self.per_iteration)
        state = keys.outline.unflatten(map(Slot.unflatten, slots, route.read(slots, site)))
        if self.donates:  # The buffers belong to the parent's caller.
            state = jax.tree.map(jnp.copy, state)
        outcome = wrapped_children.call_with(inner, True, self.fn, *with_state(state))
        values = self._new_values(keys, outcome, site)
        route.commit([(slot, site, slot.flatten(x, site)) for slot, x in zip(slots, values)])
        return outcome[1]

    def _new_values(self, keys: Keys, outcome: Any, site: Site) -> list[Any]:
        if type(outcome) not in (tuple, list) or len(outcome) != 2:
            raise TypeError(
                f"The child at {site}, returned {describe(outcome)}. Return `(state, result)`."
            )
        try:
            return keys.outline.flatten_up_to(outcome[0])
        except ValueError:
            advice = (
                "What it restores may depend on its arguments, but on nothing else."
                if self.init is None
                else "Give `init` every key that the child returns."
            )
            raise TypeError(
                f"Other keys were restored at {site}, than the child started with: it returned "
                f"{describe(outcome[0])}. {advice}"
            ) from None


def _wrap(child: Child) -> Callable[..., Any]:
    fn = child.fn

    @functools.wraps(fn)
    def delegating(*args: Any, **kwargs: Any) -> Any:
        place = child.state_place(args, kwargs)
        if place is None:
            return fn(*args, **kwargs)
        site, trace = call_site(sys._getframe(1), child.callee), jax_internals.current_trace()
        branch = child.branch if child.name is None else (child.name(args, kwargs),)
        has_values = holds_value((*args, *kwargs.values()))
        if has_values and isinstance(trace := awaken(trace), Interpreter):
            # They have to meet the Values in the state, which belong to this interpreter.
            with set_current_trace(trace.parent_trace):
                args, kwargs = jax.tree.map(trace.box, (args, kwargs), is_leaf=is_value)
            has_values = False
        if has_values or not child.is_bare:
            return child.run_on_state(place, branch, args, kwargs, site)
        _, args = fn.split(args, kwargs)
        return call_as_child(fn.fn, args, kwargs, site, branch, per_iteration=child.per_iteration)

    delegating._axnt_child = child  # type: ignore[attr-defined]
    return delegating


@overload
def managed(branch: Callable[..., Any], /) -> Callable[..., Any]: ...
@overload
def managed(
    branch: str | None = None, /, *, init: Any = ..., per_iteration: bool = ...
) -> Callable[[Callable[..., Any]], Callable[..., Any]]: ...
def managed(branch: Any = None, /, *, init: Any = _NOT_GIVEN, per_iteration: bool = False) -> Any:
    """Lets a step be called as `child(..., x)`, with its state kept by the enclosing boundary.

    Args:
        branch: The name of the child's own nested `State`: a format string over the call's
            arguments, such as `"layer{i}"`. Without one, the child shares its parent's keys.
        init: The child's first state: a pytree of arrays, or a function of the child's other
            arguments, which gets a `ShapeDtypeStruct` for each array. The child may then be any
            pure step, and may read, reset or reorder its state.
        per_iteration: Whether each iteration of the nearest `lax.scan` or `lax.map` has a state
            of its own. They are stacked on a leading axis.

    Returns:
        A decorator for any function `(state, *args) -> (state, result)` around a boundary. Given
        `...` for the state, the child returns its result alone. Given a state, it is unchanged.

    Example:
        ```python
        @managed("layer{i}")
        @implicit
        def layer(i, x):
            return accumulate(x)

        @implicit
        def model(x):
            return layer(..., 1, layer(..., 0, x))
        ```
    """
    if not isinstance(branch, str) and (init is not _NOT_GIVEN or per_iteration):
        raise TypeError(
            '`init` and `per_iteration` need a branch to keep the state in: `managed("name", ...)`.'
        )
    if branch is not None and not isinstance(branch, str):
        return managed()(branch)
    declared = None
    if branch is not None and init is not _NOT_GIVEN:
        declared = Declaration(branch, init, functools.partial(_keys_of_init, branch))
    return supports_descriptors(lambda fn: _wrap(Child(fn, branch, declared, per_iteration)))
