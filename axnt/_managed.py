"""`@managed`: a child step that takes its state from the boundary above it."""

import functools
import inspect
import re
import string
from collections.abc import Callable, Sequence
from typing import Any, overload

import jax
import jax.numpy as jnp
from jax.extend.core import set_current_trace

from axnt._discovery import CHILDREN
from axnt._implicit import Boundary, state_parameter, step_signature
from axnt._init import probe
from axnt._scope import ChildScope, commit, read
from axnt._sites import Site, call_site, definition
from axnt._slots import Slot
from axnt._state import Path, State
from axnt._store import PROBE, holds_value
from axnt._wrappers import is_jitted, layers, supports_descriptors
from quax import _jax
from quax._interpreter import Interpreter
from quax._value import is_value

_jax.hide_from_tracebacks(__file__)

_NO_STATE = jax.tree.structure(None)


class _BranchName(string.Formatter):
    """A format string over the arguments of a call."""

    def __init__(self, template: str, fn: Callable[..., Any]) -> None:
        self.template = template
        fields = [field for _, field, _, _ in self.parse(template) if field is not None]
        self.signature = step_signature(fn) if fields else None
        self.fixed = None if fields else template.format()
        for field in fields:
            name = re.split(r"[.\[]", field)[0]
            if self.signature and name not in self.signature.parameters:
                raise ValueError(
                    f"Branch {template!r} uses {name!r}, which is not among the parameters "
                    f"{self.signature}. Name a parameter, or double the braces to keep them."
                )

    def __call__(self, args: Sequence[Any], kwargs: dict[str, Any]) -> str:
        if self.signature is None:
            return self.fixed
        bound = self.signature.bind(*args, **kwargs)
        bound.apply_defaults()
        return self.vformat(self.template, (), bound.arguments)

    def convert_field(self, value: Any, conversion: str | None) -> Any:
        if isinstance(value, jax.core.Tracer):
            raise TypeError(
                f"Branch {self.template!r} is named after a traced value. Pass a Python int or "
                "string, and keep it static. To scan over layers, stack their states instead."
            )
        if type(value).__repr__ is object.__repr__ and type(value).__str__ is object.__str__:
            raise TypeError(
                f"Branch {self.template!r} would be named after the address of {value!r}, which "
                'changes from run to run. Use an attribute, as in "{self.name}".'
            )
        return super().convert_field(value, conversion)


def _run_inline(
    child: Boundary[..., Any], branch: Path, args: Any, kwargs: dict[str, Any], site: Site
) -> Any:
    """Runs a bare boundary's function in place. Each block reads from above, under `branch`."""
    _, args = child.split(args, kwargs)
    scope = ChildScope(branch, site)
    result = scope.run(child.fn, args, kwargs)
    child._seen = scope.slots(), len(scope.prefix), _NO_STATE, False
    scope.hand_over()
    return result


def _run_wrapped(fn: Any, branch: Path, call_with: Any, site: Site) -> Any:
    """Runs a child under `jit`, `vmap` or another wrapper, which needs a real state."""
    slots, outline = probe(fn, *call_with(PROBE))
    slots = [slot.under(branch) for slot in slots]
    args, kwargs = call_with(outline.unflatten(map(Slot.unflatten, slots, read(slots, site))))
    state, result = fn(*args, **kwargs)
    try:
        values = outline.flatten_up_to(state)
    except ValueError:
        raise TypeError(
            f"Other keys were restored at {site}, than when the child was first traced. "
            "What it restores may depend on its arguments, but on nothing else."
        ) from None
    commit([(slot, site, slot.flatten(value, site)) for slot, value in zip(slots, values)])
    return result


def _state_place(args: Sequence[Any], kwargs: dict[str, Any], expected: Any) -> Any:
    """The position or keyword at which `...` stands for the state."""
    for place, x in (*enumerate(args), *kwargs.items()):
        if x is ... and (expected is None or place in expected):
            return place
    return None


def _child(fn: Callable[..., Any], template: str | None) -> Callable[..., Any]:
    name = None if template is None else _BranchName(template, fn)
    expected, callee = state_parameter(fn), definition(layers(fn)[-1])

    donates = any(is_jitted(layer) and _jax.donates(layer) for layer in layers(fn))

    @functools.wraps(fn)
    def child(*args: Any, **kwargs: Any) -> Any:
        place = _state_place(args, kwargs, expected)
        if place is None:
            return fn(*args, **kwargs)
        site, trace = call_site(callee), _jax.current_trace()
        branch = () if name is None else (name(args, kwargs),)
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

    is_formatted = name is not None and name.fixed is None
    CHILDREN[child] = template if name is None or is_formatted else name.fixed, is_formatted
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
