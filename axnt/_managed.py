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
from axnt._init import probe
from axnt._python.branch_names import BranchName, fields_of
from axnt._python.discovery import CHILDREN
from axnt._python.sites import Site, call_site, definition
from axnt._python.wrappers import is_jitted, layers, supports_descriptors
from axnt._state.slots import Slot
from axnt._state.state import Path, State
from axnt._tracing import jax_internals
from axnt._tracing.scope import ChildScope, call_in, scope_for
from axnt._tracing.store import PROBE, holds_value
from axnt.quax._interpreter import Interpreter
from axnt.quax._value import is_value

jax_internals.hide_from_tracebacks(__file__)

_NO_STATE = jax.tree.structure(None)


def _run_inline(
    child: Boundary[..., Any], branch: Path, args: Any, kwargs: dict[str, Any], site: Site
) -> Any:
    """Runs a bare boundary's function in place. Each block reads from above, under `branch`."""
    _, args = child.split(args, kwargs)
    scope = ChildScope(branch, site)
    result = call_in(scope, child.fn, args, kwargs)
    child._seen = scope.slots, len(scope.prefix), _NO_STATE, False
    scope.hand_over()
    return result


def _run_wrapped(fn: Any, branch: Path, call_with: Any, site: Site) -> Any:
    """Runs a child under `jit`, `vmap` or another wrapper, which needs a real state."""
    slots, outline = probe(fn, *call_with(PROBE))
    slots, scope = [slot.under(branch) for slot in slots], scope_for(jax_internals.current_trace())
    args, kwargs = call_with(outline.unflatten(map(Slot.unflatten, slots, scope.read(slots, site))))
    state, result = fn(*args, **kwargs)
    try:
        values = outline.flatten_up_to(state)
    except ValueError:
        raise TypeError(
            f"Other keys were restored at {site}, than when the child was first traced. "
            "What it restores may depend on its arguments, but on nothing else."
        ) from None
    scope.commit([(slot, site, slot.flatten(x, site)) for slot, x in zip(slots, values)])
    return result


def _state_place(args: Sequence[Any], kwargs: dict[str, Any], expected: Any) -> Any:
    """The position or keyword at which `...` stands for the state."""
    for place, x in (*enumerate(args), *kwargs.items()):
        if x is ... and (expected is None or place in expected):
            return place
    return None


def _child(fn: Callable[..., Any], template: str | None) -> Callable[..., Any]:
    name = BranchName(template, step_signature(fn)) if template and fields_of(template) else None
    fixed = () if template is None or name else (template.format(),)
    expected, callee = state_parameter(fn), definition(layers(fn)[-1])
    donates = any(is_jitted(layer) and jax_internals.donates(layer) for layer in layers(fn))

    @functools.wraps(fn)
    def child(*args: Any, **kwargs: Any) -> Any:
        place = _state_place(args, kwargs, expected)
        if place is None:
            return fn(*args, **kwargs)
        site, trace = call_site(sys._getframe(1), callee), jax_internals.current_trace()
        branch = fixed if name is None else (name(args, kwargs),)
        has_values = holds_value((*args, *kwargs.values()))
        if has_values and isinstance(trace, Interpreter):
            # They have to meet the Values in the state, which belong to this interpreter.
            with set_current_trace(trace.parent_trace):
                args, kwargs = jax.tree.map(trace.box, (args, kwargs), is_leaf=is_value)
            has_values = False
        if isinstance(fn, Boundary) and inspect.isfunction(fn.fn) and not has_values:
            return _run_inline(fn, branch, args, kwargs, site)

        def call_with(state: State) -> tuple[Sequence[Any], dict[str, Any]]:
            if donates:  # The buffers belong to the parent's caller.
                state = jax.tree.map(jnp.copy, state)
            if isinstance(place, str):
                return args, {**kwargs, place: state}
            return (*args[:place], state, *args[place + 1 :]), kwargs

        return _run_wrapped(fn, branch, call_with, site)

    CHILDREN[child] = fixed if name is None else name.template
    return child


@overload
def managed(branch: Callable[..., Any], /) -> Callable[..., Any]: ...
@overload
def managed(branch: str | None = None, /) -> Callable[[Callable[..., Any]], Callable[..., Any]]: ...
def managed(branch: Any = None, /) -> Any:
    """Lets a step be called as `child(..., x)`, with its state kept by the enclosing boundary.

    Args:
        branch: The name of the child's own nested `State`: a format string over the call's
            arguments, such as `"layer{i}"`. Without one, the child shares its parent's keys.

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
    if branch is None or isinstance(branch, str):
        return supports_descriptors(lambda fn: _child(fn, branch))
    return managed()(branch)
