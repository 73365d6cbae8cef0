"""Binds state into a module's globals, for one thread, and watches how it is used there.

A binding's dict key is a `str` subclass that equals the name only in its own thread. So threads
need no lock around a block, which could deadlock with JAX's caches. The same comparison sees
each use of the global, including those that JAX would cache and replay with a stale value.
"""

import dis
import sys
import threading
import weakref
from collections.abc import Iterator
from types import CodeType, FrameType
from typing import Any

import jax

from axnt._python.sites import is_library
from axnt._tracing import jax_internals
from axnt._tracing.scope import CARRYING_TRANSFORMS

jax_internals.hide_from_tracebacks(__file__)

MISSING: Any = object()

_WRITES = (dis.opmap["STORE_GLOBAL"], dis.opmap["DELETE_GLOBAL"])
_lock = threading.Lock()


class LostWrite(RuntimeError):
    """State was assigned where the block would not see it."""


class Binding(str):
    __slots__ = ("frame", "shadowed", "trace", "variable")
    __hash__ = str.__hash__

    variable: "Variable"
    shadowed: "Binding | None"
    trace: Any
    frame: FrameType | None

    def __eq__(self, other: object) -> bool:
        variable = self.variable
        if type(other) is not str or other != variable.name:
            return self is other
        if variable.active.get(threading.get_ident(), variable.outside) is not self:
            return False
        if self.frame is not None and jax_internals.current_trace() is not self.trace:
            _check_use(self, sys._getframe(1))
        return True

    def release(self) -> Any:
        """Gives the final value, or MISSING if the block deleted it."""
        variable, self.frame, self.trace = self.variable, None, None
        namespace, active = variable.namespace, variable.active
        _lent.containers.pop(id(self), None)
        value = namespace.pop(self, MISSING)
        with _lock:
            if self.shadowed is not None:
                active[threading.get_ident()] = self.shadowed
                return value
            del active[threading.get_ident()]
            if not active and variable.outside is not None:
                outside, variable.outside = variable.outside, None
                if outside in namespace:
                    namespace[variable.name] = namespace.pop(outside)
        return value


class Variable:
    """One name in one module."""

    def __init__(self, namespace: dict[str, Any], name: str) -> None:
        self.namespace, self.name = namespace, name
        self.active: dict[int, Binding] = {}
        self.outside: Binding | None = None  # Shows other threads a global that existed before.

    def bind(self, value: Any, frame: FrameType, trace: Any) -> Binding:
        binding = Binding(self.name)
        binding.variable, binding.frame, binding.trace = self, frame, trace
        thread = threading.get_ident()
        with _lock:
            if not self.active and self.name in self.namespace:
                self.outside = outside = Binding(self.name)
                outside.variable, outside.frame = self, None
                self.namespace[outside] = self.namespace.pop(self.name)
            binding.shadowed = self.active.get(thread)
            self.active[thread] = binding
        self.namespace[binding] = value
        return binding


_variables: weakref.WeakValueDictionary[tuple[int, str], Variable] = weakref.WeakValueDictionary()


def variable_for(namespace: dict[str, Any], name: str) -> Variable:
    with _lock:
        return _variables.setdefault((id(namespace), name), Variable(namespace, name))


def nested_code(code: CodeType) -> Iterator[CodeType]:
    for const in code.co_consts:
        if isinstance(const, CodeType):
            yield const
            yield from nested_code(const)


def _check_use(binding: Binding, user: FrameType) -> None:
    """Refuses a use of the global inside a function that JAX traces once and then replays."""
    inner = set(jax_internals.enclosing(jax_internals.current_trace())) - set(
        jax_internals.enclosing(binding.trace)
    )
    transforms = {staged[0] for staged in map(jax_internals.staged_for, inner) if staged}
    if not transforms or user.f_globals is not binding.variable.namespace:
        return
    name, code = binding.variable.name, user.f_code
    place = f"`{code.co_name}` ({code.co_filename}:{user.f_lineno})"
    if code.co_code[user.f_lasti] in _WRITES:
        raise LostWrite(
            f"{place} assigns state {name!r} from inside a jit, loop or cond, but the block that "
            "restored it is outside, so the write would be lost. Return the new value and assign "
            f"it in the block, or move `@restores({name}=...)` onto the inner function."
        )
    if reused := _reused_function(user, binding.frame):
        raise RuntimeError(
            f"{place} reads state {name!r} while JAX traces `{reused.co_name}`. JAX caches that "
            f"trace, so later calls would see a stale {name!r}. Pass it as an argument, or define "
            f"`{reused.co_name}` inside the block."
        )
    if transforms <= CARRYING_TRANSFORMS:
        value = binding.variable.namespace[binding]
        _lent.containers.setdefault(id(binding), (binding, value, jax.tree.leaves(value)))


class _Lent(threading.local):
    def __init__(self) -> None:
        # The state that a loop body or an arm has read, and its leaves at that time.
        self.containers: dict[int, tuple[Binding, Any, list[Any]]] = {}


_lent = _Lent()


def check_not_mutated() -> None:
    """Call once control flow is traced. Changing a dict in place needs no assignment to show."""
    while _lent.containers:
        _, (binding, value, before) = _lent.containers.popitem()
        if list(map(id, jax.tree.leaves(value))) != list(map(id, before)):
            raise RuntimeError(
                f"State {binding.variable.name!r} was changed in place from inside a jit, loop or "
                "cond, which runs its Python once whatever happens. Return the new value, and "
                "assign it in the block."
            )


def _reused_function(user: FrameType, block: FrameType | None) -> CodeType | None:
    """A function that JAX is tracing, and that was not defined during this call of the block."""
    stack = []
    frame: FrameType | None = user
    while frame is not None and frame is not block:
        stack.append(frame.f_code)
        frame = frame.f_back
    defined_here: set[CodeType] = set()
    staging = False
    for code in reversed(stack):
        if is_library(code):
            staging = staging or jax_internals.builds_jaxpr(code)
            continue
        if staging and code not in defined_here:
            return code
        staging = False
        defined_here.update(nested_code(code))
    return None
