"""`@implicit`: the boundary at which named state becomes an argument and a result."""

import functools
import inspect
import keyword
import sys
import types
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Concatenate, Generic, ParamSpec, Protocol, TypeVar, overload

from axnt._accessors import Accessors
from axnt._python.stack import call_with_room
from axnt._python.wrappers import bound_count, layers, signature_of, supports_descriptors
from axnt._state.packing import PackedState, repack, unpack
from axnt._state.slots import Slot
from axnt._state.state import State, as_state
from axnt._tracing import jax_internals
from axnt._tracing.interpreter import BoundaryInterpreter
from axnt._tracing.probing import slots_for
from axnt._tracing.scopes import current
from axnt.quax import _other_quax

jax_internals.hide_from_tracebacks(__file__)

P = ParamSpec("P")
Q = ParamSpec("Q")
R = TypeVar("R")
S = TypeVar("S")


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
    __slots__ = ("__dict__", "__weakref__", "argname", "fn", "position")

    def __init__(self, fn: Callable[P, R], argname: str) -> None:
        super().__init__()
        functools.update_wrapper(self, fn)
        self.fn: Callable[..., Any] = fn
        self.argname = argname
        self.__signature__, self.position = _with_state(fn, argname)

    def __repr__(self) -> str:
        return f"<implicit {getattr(self, '__qualname__', self.fn)}{self.__signature__}>"

    def __reduce__(self) -> Any:
        name: str = getattr(self, "__qualname__", "")
        found: Any = sys.modules.get(self.__module__)
        for part in name.split("."):
            found = getattr(found, part, None)
        # cloudpickle sends the functions of a script whole, since its receiver has no such script.
        pickler = sys._getframe(1).f_globals.get("__name__", "")
        is_sent_whole = self.__module__ == "__main__" and "cloudpickle" in pickler
        return name if found is self and not is_sent_whole else (Boundary, (self.fn, self.argname))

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
                f"{self} is missing {self.argname!r}. Pass the state first, or None to start from "
                "the defaults. If this is a `@managed` child in another step, pass `...`."
            )
        return (args[1], args[:1] + args[2:]) if self.position else (args[0], args[1:])

    def _run(self, given: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[State, Any]:
        state = given if isinstance(given, State) else as_state(given)
        interpreter = BoundaryInterpreter()
        is_traced = not jax_internals.is_eager(interpreter.parent_trace)
        try:
            if is_traced and current.scope is None:
                state, result, slots = call_with_room(
                    interpreter.step, state, self.fn, args, kwargs
                )
            else:
                state, result, slots = interpreter.step(state, self.fn, args, kwargs)
        except RecursionError as error:
            if current.scope is not None:
                raise
            raise RecursionError(
                f"{self} ran out of Python's stack. If a child calls itself, end the recursion. If "
                "children really nest this deep, call them one after another, or raise "
                f"`sys.setrecursionlimit` from {sys.getrecursionlimit()}."
            ) from error
        except Exception as error:
            _other_quax.add_note(error, (given, args, kwargs))
            raise
        self._history.note(slots)
        if is_traced:
            self._history.note_export(given, state, self.position, (args, kwargs))
        return state, result

    def _slots_for(self, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Slot]:
        return slots_for(self, self.position, args, kwargs)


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
