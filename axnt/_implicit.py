"""`@implicit`: the boundary at which named state becomes an argument and a result."""

import functools
import inspect
import keyword
import types
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Concatenate, Generic, ParamSpec, Protocol, TypeVar, overload

import jax
from jax.extend.core import set_current_trace

from axnt._accessors import Accessors, needs_positions
from axnt._python.wrappers import bound_count, layers, signature_of, supports_descriptors
from axnt._state.packing import PackedState, repack, unpack
from axnt._state.state import State, as_state
from axnt._tracing import jax_internals
from axnt._tracing.scope import Scope, call_in
from axnt._tracing.store import Store, holds_value
from axnt.quax._interpreter import Interpreter
from axnt.quax._value import is_value

jax_internals.hide_from_tracebacks(__file__)

P = ParamSpec("P")
Q = ParamSpec("Q")
R = TypeVar("R")
S = TypeVar("S")

_flatten = jax.tree_util.default_registry.flatten


def _with_state(fn: Callable[..., Any], argname: str) -> tuple[inspect.Signature, int]:
    """The boundary's signature, and the position of the state in it."""
    signature = signature_of(fn)
    if argname in signature.parameters:
        raise TypeError(
            f"`{getattr(fn, '__name__', fn)}` already has a parameter {argname!r}. `@implicit` "
            'adds the state itself: remove that parameter, or choose a name: `@implicit("carry")`.'
        )
    parameters = list(signature.parameters.values())
    position = int(bool(parameters) and parameters[0].name in ("self", "cls"))
    kind: Any = inspect.Parameter.POSITIONAL_OR_KEYWORD
    if any(p.kind is p.POSITIONAL_ONLY for p in parameters[position:]):
        kind = inspect.Parameter.POSITIONAL_ONLY
    parameters.insert(position, inspect.Parameter(argname, kind))
    result = signature.return_annotation
    if result is not signature.empty:
        result = types.GenericAlias(tuple, (State, result))
    return signature.replace(parameters=parameters, return_annotation=result), position


class Boundary(Accessors, Generic[P, R]):
    """What `@implicit` returns: a pure step, `(state, *args) -> (state, result)`."""

    # Wrappers copy `__dict__`, so only what they should show goes there.
    __slots__ = ("__dict__", "__weakref__", "_plain_states", "argname", "fn", "position")

    def __init__(self, fn: Callable[P, R], argname: str) -> None:
        super().__init__()
        functools.update_wrapper(self, fn)
        self.fn: Callable[..., Any] = fn
        self.argname = argname
        self.__signature__, self.position = _with_state(fn, argname)
        self._plain_states: set[Any] = set()

    def __repr__(self) -> str:
        return f"<implicit {getattr(self, '__qualname__', self.fn)}{self.__signature__}>"

    def __reduce__(self) -> Any:
        return self.__qualname__  # type: ignore[attr-defined]

    if TYPE_CHECKING:

        def __call__(self, state: Any, *args: P.args, **kwargs: P.kwargs) -> tuple[State, R]: ...

        @overload
        def __get__(self, instance: None, owner: type, /) -> Callable[..., tuple[State, R]]: ...
        @overload
        def __get__(
            self: "Boundary[Concatenate[Any, Q], S]", instance: object, owner: Any = None, /
        ) -> "Boundary[Q, S]": ...
        def __get__(self, instance: Any, owner: Any = None, /) -> Any: ...

    else:

        def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
            given, args = self.split(args, kwargs)
            if type(given) is PackedState:
                state, result = self._run(unpack(given), args, kwargs)
                return repack(state, given), result
            return self._run(given, args, kwargs)

        def __get__(self, instance: Any, owner: Any = None, /) -> Any:
            return self if instance is None else types.MethodType(self, instance)

    def split(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, tuple[Any, ...]]:
        """Takes the state out of a call's arguments."""
        if self.argname in kwargs:
            return kwargs.pop(self.argname), args
        if len(args) <= self.position:
            raise TypeError(
                f"{self} is missing {self.argname!r}. Pass None to start from defaults."
            )
        return args[self.position], args[: self.position] + args[self.position + 1 :]

    def _run(self, given: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[State, Any]:
        state, (_, layout) = as_state(given), _flatten(given)
        has_values = holds_value((self.fn, *args, *kwargs.values()))
        eager = jax_internals.is_eager(jax_internals.current_trace())
        # Eager operations are several times slower under any trace. So leave the interpreter out
        # once a call has shown that a state like this one is complete, and holds no Value.
        if eager and not has_values and layout in self._plain_states:
            store = Store(state, None)
            scope = Scope(store.fetch)
            result = call_in(scope, self.fn, args, kwargs)
        else:
            trace, fn = Interpreter(), self.fn
            store = Store(state, trace)
            if has_values:
                fn, args, kwargs = jax.tree.map(trace.box, (fn, args, kwargs), is_leaf=is_value)
            with set_current_trace(trace):
                scope = Scope(store.fetch)
                result = call_in(scope, fn, args, kwargs)
            result = trace.unbox_tree(result)
            if eager and not store.made and not trace.tag.has_values:
                self._plain_states.add(layout)
        self._seen = scope.slots, 0, layout, not eager and needs_positions(self, (args, kwargs))
        return store.result(scope.updates), result


class _Decorator(Protocol):
    def __call__(self, fn: Callable[P, R], /) -> Boundary[P, R]: ...


@overload
def implicit(fn: Callable[P, R], /, *, argname: str = ...) -> Boundary[P, R]: ...
@overload
def implicit(fn: str = ..., /, *, argname: str = ...) -> _Decorator: ...
def implicit(fn: Any = None, /, *, argname: str = "state") -> Any:
    """Turns `f(*args)` into the pure `f(state, *args) -> (state, result)`.

    Args:
        fn: The function, whose blocks use the state. Or a string, which is short for `argname`.
        argname: The name of the new parameter. It comes first, or after `self` or `cls`.

    Returns:
        The step, a [`Boundary`][axnt.Boundary]. Its state may be None, a `State`, a packed state,
        or nested mappings and namedtuples. Missing keys start from their defaults.

    Example:
        ```python
        @jax.jit(donate_argnames="state")
        @implicit
        def step(x):
            return accumulate(x)

        state, y = step(None, 2.0)
        ```
    """
    if isinstance(fn, str):
        fn, argname = None, fn
    if not argname.isidentifier() or keyword.iskeyword(argname):
        raise ValueError(f"The state parameter cannot be called {argname!r}. Use an identifier.")
    decorator = supports_descriptors(lambda fn: Boundary(fn, argname))
    return decorator if fn is None else decorator(fn)


def find_boundary(fn: Any) -> Boundary[..., Any] | None:
    return next((layer for layer in layers(fn) if isinstance(layer, Boundary)), None)


def unwrap(fn: Any) -> Boundary[..., Any]:
    """The `@implicit` boundary under `jax.jit`, `@managed`, a bound method or other wrappers.

    Example:
        ```python
        state = unwrap(jitted_step).initial_state
        ```
    """
    boundary = find_boundary(fn)
    if boundary is None:
        raise TypeError(
            f"{fn!r} has no `@implicit` boundary under it. Decorate the function with `@implicit`, "
            "and any wrapper of your own with `functools.wraps`."
        )
    return boundary


def step_signature(fn: Any) -> inspect.Signature:
    """The parameters of a step. `inspect` miscounts them for some wrapped methods."""
    boundary = find_boundary(fn)
    if boundary is None:
        return signature_of(fn)
    parameters = list(boundary.__signature__.parameters.values())
    return inspect.Signature(parameters[bound_count(fn, boundary) :])


def state_parameter(fn: Any) -> tuple[int, str] | None:
    """The position and name under which `fn` takes its state, if it wraps a boundary."""
    boundary = find_boundary(fn)
    position = -1 if boundary is None else boundary.position - bound_count(fn, boundary)
    return None if boundary is None or position < 0 else (position, boundary.argname)
