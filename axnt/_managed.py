"""`@managed`: a child step that takes its state from the boundary above it."""

import functools
import inspect
import re
import string
from collections.abc import Callable, Sequence
from typing import Any, overload

import jax
from jax.extend.core import set_current_trace

from axnt._discovery import CHILDREN
from axnt._implicit import Boundary, state_parameter
from axnt._init import probe
from axnt._scope import Restore, Scope, commit, read
from axnt._sites import Site, call_site, definition
from axnt._state import EMPTY, State, with_entries
from axnt._store import PROBE
from axnt._wrappers import layers, supports_descriptors
from quax import _jax
from quax._interpreter import Interpreter
from quax._value import is_value

_jax.hide_from_tracebacks(__file__)


class _BranchName(string.Formatter):
    """A format string over the arguments of a call."""

    def __init__(self, template: str, fn: Callable[..., Any]) -> None:
        self.template = template
        fields = [field for _, field, _, _ in self.parse(template) if field is not None]
        self.signature = inspect.signature(fn) if fields else None
        self.fixed = None if fields else template.format()
        for field in fields:
            name = re.split(r"[.\[]", field)[0]
            if self.signature and name not in self.signature.parameters:
                raise ValueError(
                    f"Branch {template!r} uses {name!r}, which is not among the parameters "
                    f"{self.signature}. Name a parameter, or double the braces to keep them."
                )

    def __call__(self, args: Sequence[Any], kwargs: dict[str, Any]) -> str | None:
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
    child: Boundary[..., Any], branch: str | None, args: Any, kwargs: dict[str, Any], site: Site
) -> Any:
    """Runs a bare boundary's function in place. Each block reads from above, under `branch`."""

    def fetch(slots: Sequence[Any], _: Site) -> Any:
        return scope.read_outer([slot.under(branch) for slot in slots], site)

    _, args = child.split(args, kwargs)
    with Scope(fetch) as scope:
        result = child.fn(*args, **kwargs)
    child._seen = scope.restores, jax.tree.structure(None), False
    restores = [Restore(slot.under(branch), site, written) for slot, _, written in scope.restores]
    commit(restores, [scope.written[slot.path] for slot, _, written in scope.restores if written])
    return result


def _run_wrapped(fn: Any, branch: str | None, call_with: Any, site: Site) -> Any:
    """Runs a child under `jit`, `vmap` or another wrapper, which needs a real state."""
    slots = probe(fn, *call_with(PROBE))
    outer = [slot.under(branch) for slot in slots]
    before = read(outer, site)
    given = {slot.path: slot.structure.unflatten(leaves) for slot, leaves in zip(slots, before)}
    args, kwargs = call_with(with_entries(EMPTY, given))
    state, result = fn(*args, **kwargs)
    if jax.tree.structure(state) != jax.tree.structure(with_entries(EMPTY, given)):
        raise TypeError(
            f"Other keys were restored at {site}, than when the child was first traced. "
            "What it restores may depend on its arguments, but on nothing else."
        )
    values = [
        each.flatten(functools.reduce(State.__getitem__, slot.path, state), site)
        for slot, each in zip(slots, outer)
    ]
    commit([Restore(slot, site, True) for slot in outer], values)
    return result


def _state_place(args: Sequence[Any], kwargs: dict[str, Any], expected: Any) -> int | str | None:
    """The position or keyword at which `...` stands for the state."""
    places = [i for i, x in enumerate(args) if x is ...] + [
        k for k, x in kwargs.items() if x is ...
    ]
    return next((place for place in places if expected is None or place in expected), None)


def _child(fn: Callable[..., Any], template: str | None) -> Callable[..., Any]:
    name = None if template is None else _BranchName(template, fn)
    expected, callee = state_parameter(fn), definition(layers(fn)[-1])

    @functools.wraps(fn)
    def child(*args: Any, **kwargs: Any) -> Any:
        place = _state_place(args, kwargs, expected)
        if place is None:
            return fn(*args, **kwargs)
        site, trace = call_site(callee), _jax.current_trace()
        branch = None if name is None else name(args, kwargs)
        leaves, structure = jax.tree.flatten((args, kwargs), is_leaf=is_value)
        has_values = any(map(is_value, leaves))
        if has_values and isinstance(trace, Interpreter):
            # They have to meet the Values in the state, which belong to this interpreter.
            with set_current_trace(trace.parent_trace):
                args, kwargs = structure.unflatten([trace.box(x) for x in leaves])
            has_values = False
        if isinstance(fn, Boundary) and inspect.isfunction(fn.fn) and not has_values:
            return _run_inline(fn, branch, args, kwargs, site)

        def call_with(state: State) -> tuple[Sequence[Any], dict[str, Any]]:
            if isinstance(place, str):
                return args, {**kwargs, place: state}
            return (*args[:place], state, *args[place + 1 :]), kwargs

        return _run_wrapped(fn, branch, call_with, site)

    CHILDREN[child] = (
        (None, False) if name is None else (name.fixed or template, name.fixed is None)
    )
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
