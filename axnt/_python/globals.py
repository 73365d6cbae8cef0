"""Binds state into a module's globals, for one call of a block.

A binding's dict key is a `str` subclass that equals the name only for the code that it is meant
for. So threads need no lock around a block, which could deadlock with JAX's caches, and a closure
sees the block that it was defined in. The same comparison sees each use of the global.
"""

import sys
import threading
import weakref
from collections.abc import Sequence
from types import CodeType, FrameType
from typing import Any

import jax

from axnt._python import uses
from axnt._python.closures import tag_of
from axnt._python.sites import frames_from, is_library
from axnt._tracing import jax_internals
from axnt._tracing.jax_internals import current_trace

jax_internals.hide_from_tracebacks(__file__)

MISSING: Any = object()

_lock = threading.RLock()
_frame = sys._getframe


class Variable:
    """One name in one module."""

    __slots__ = ("__weakref__", "is_captured", "name", "namespace", "outside", "users")

    def __init__(self, namespace: dict[str, Any], name: str) -> None:
        self.namespace, self.name = namespace, sys.intern(name)
        self.users = 0  # How many calls have it bound, in all threads.
        self.outside: Binding | None = None  # Holds the module's own global of this name.
        self.is_captured = False  # Whether a closure that may outlive its block uses it.


_variables: weakref.WeakValueDictionary[tuple[int, str], Variable] = weakref.WeakValueDictionary()


def variable_for(namespace: dict[str, Any], name: str) -> Variable:
    with _lock:
        return _variables.setdefault((id(namespace), name), Variable(namespace, name))


class Binding(str):
    __slots__ = ("call", "variable")
    __hash__ = str.__hash__

    call: "Call"
    variable: Variable

    def __eq__(self, other: object) -> bool:
        call = self.call
        try:
            is_own_body = other is self.variable.name and _frame(2) is call.frame
        except ValueError:  # The user is the outermost frame.
            is_own_body = False
        if is_own_body and current_trace() is call.trace:  # Nearly every use.
            return True
        if type(other) is not str:
            return self is other
        variable, user = self.variable, _frame(1)
        if other != variable.name or _meant(variable, user) is not self:
            return False
        if call is not _NO_CALL and current_trace() is not call.trace:
            uses.check(variable.name, user, call.trace, call.frame)
        return True


class Call:
    """One call of a block. Its keys are bound from its creation until `release`."""

    __slots__ = ("bindings", "caller", "code", "frame", "lent", "thread", "trace")

    def __init__(
        self, frame: FrameType | None, variables: Sequence[Variable], values: Sequence[Any]
    ) -> None:
        self.frame, self.trace, self.thread = frame, current_trace(), threading.get_ident()
        self.code: CodeType | None = None
        self.bindings: dict[Variable, Binding] = {}
        # For each trace that is open inside this call: the leaves of each key as it began.
        self.lent: dict[int, list[tuple[str, Any, list[Any]]]] = {}
        with _lock:
            for i, variable in enumerate(variables):
                namespace, name = variable.namespace, variable.name
                if not variable.users and (variable.outside is not None or name in namespace):
                    _set_aside(variable)
                variable.users += 1
                binding = self.bindings[variable] = Binding(name)
                binding.call, binding.variable = self, variable
                namespace[binding] = values[i]
        self.caller: Call | None = _running.call
        _running.call = self

    def release(self) -> list[Any]:
        """Gives the final value of each key, or MISSING if the block deleted it."""
        _running.call, values = self.caller, []
        self.frame = self.trace = self.code = None
        self.lent.clear()
        with _lock:
            for variable, binding in self.bindings.items():
                values.append(variable.namespace.pop(binding, MISSING))
                binding.call = _NO_CALL  # Ends a cycle.
                variable.users -= 1
                if variable.outside is not None and not variable.users:
                    _put_back(variable)
        return values

    def owner_of(self, variable: Variable) -> "Call | None":
        call: Call | None = self
        while call is not None and variable not in call.bindings:
            call = call.caller
        return call


class _Running(threading.local):
    call: Call | None = None


_running = _Running()
_NO_CALL = Call(None, (), ())
_NO_CALL.release()


def _set_aside(variable: Variable) -> None:
    """Moves the module's own global, if it has one, to a key that blocks do not see."""
    value, variable.outside = variable.namespace.pop(variable.name, MISSING), None
    if value is not MISSING:
        outside = Binding(variable.name)
        outside.call, outside.variable, variable.outside = _NO_CALL, variable, outside
        variable.namespace[outside] = value


def _put_back(variable: Variable) -> None:
    outside: Any = variable.outside
    if variable.is_captured and outside in variable.namespace:
        return  # It stays, so that a closure which outlives its block cannot take it for the key.
    value, variable.outside = variable.namespace.pop(outside, MISSING), None
    if value is not MISSING:
        variable.namespace[variable.name] = value


def _meant(variable: Variable, user: FrameType) -> Binding | None:
    """The binding that the code in `user` means by this name."""
    running = _running.call
    latest = running and running.owner_of(variable)
    for frame in frames_from(user, running.frame if running else None):
        if running is not None and frame.f_code is running.code:
            break
        tag = tag_of(frame.f_code)
        owner = tag.owner_of(variable) if type(tag) is Call else None
        # Threads that race to start one block can get each other's tags.
        if owner is None or (latest is not None and owner.thread != latest.thread):
            continue
        if owner.frame is not None:
            return owner.bindings[variable]
        if not is_library(user.f_code):
            raise uses.outlived(variable.name, user, frame.f_code)
    return variable.outside if latest is None else latest.bindings[variable]


def _calls() -> list[Call]:
    calls, call = [], _running.call
    while call is not None:
        calls.append(call)
        call = call.caller
    return calls


def lend_containers(trace: Any) -> None:
    """Notes the leaves of each key that could change in place, as JAX begins a trace."""
    if _running.call is None or jax_internals.is_own_function(trace):
        return
    for call in _calls():
        call.lent[id(trace)] = lent = []
        for variable, binding in call.bindings.items():
            value = variable.namespace.get(binding)
            if not isinstance(value, jax_internals.ARRAY_CLASSES):
                lent.append((variable.name, value, jax.tree.leaves(value)))


def check_containers(trace: Any) -> None:
    """Changing a dict needs no assignment, and through an alias not even the global's name."""
    for call in _calls():
        for name, value, before in call.lent.pop(id(trace), ()):
            uses.check_unchanged(name, value, before)
