"""What the expressions of one function stand for, as far as that is known before a call."""

import builtins
import functools
import inspect
import operator
import re
import sys
from collections.abc import Iterator
from types import CodeType, ModuleType
from typing import Any

import jax

from axnt._python.bytecode import Attribute, Body, Call, Constant, Import, Mixture, Variable
from axnt._python.closures import closed_over
from axnt._python.globals import MISSING

_LIBRARIES = {"jax", "jaxlib", "equinox", "numpy", "optax", "quax", "axnt"}
# A method of one of these names is taken to be that of an array or a container.
_DATA_METHODS = frozenset(
    name for cls in (jax.Array, jax.core.Tracer, list, str) for name in dir(cls)
) - {"__call__", "encode"} | {"items", "keys", "values", "get"}
_INDEXED_METHODS = frozenset(["set", "add", "subtract", "multiply", "divide", "power", "apply"])
_TAKES_FUNCTION = re.compile(r"^f$|fun|fn|branches")
_CALL_THEIR_FIRST = (map, filter, functools.partial, functools.reduce, operator.call)
_LOOK_UP_NAMES = (getattr, globals, locals, vars, eval)


def is_stateless(module: str | None) -> bool:
    root = (module or "").partition(".")[0]
    return root in _LIBRARIES or root in sys.stdlib_module_names


def _owner_class(fn: Any) -> Any:
    first, *rest = fn.__qualname__.split(".")[:-1] or [""]
    start = fn.__globals__.get(first, MISSING)
    return functools.reduce(lambda x, name: inspect.getattr_static(x, name, MISSING), rest, start)


def _known_locals(fn: Any, instance: Any) -> dict[str, Any]:
    positional = fn.__code__.co_varnames[: fn.__code__.co_argcount]
    known = dict(zip(positional[::-1], (fn.__defaults__ or ())[::-1])) | (fn.__kwdefaults__ or {})
    known |= closed_over(fn)
    for name in {"self", "cls"} & set(fn.__code__.co_varnames[:1]):
        known[name] = _owner_class(fn) if instance is MISSING else instance
    return known


def attribute(owner: Any, name: str) -> Any:
    """As `getattr`, without running any of the owner's code."""
    x = inspect.getattr_static(owner, name, MISSING)
    is_field = inspect.ismemberdescriptor(x) or name in getattr(type(owner), "_fields", ())
    if is_field and not isinstance(owner, type):
        return getattr(owner, name, MISSING)
    return MISSING if is_field else x


def _is_overridden(cls: type, name: str) -> bool:
    subclasses: list[type] = type.__subclasses__(cls)
    return any(name in vars(each) or _is_overridden(each, name) for each in subclasses)


def _is_parameter(variable: Variable) -> bool:
    if variable.code is None or variable.name == ".0":
        return False
    found = inspect.getargs(variable.code)
    return variable.name in (*found.args, found.varargs, found.varkw)


class Names:
    def __init__(self, fn: Any, instance: Any) -> None:
        self.fn, self.body, self.known = fn, Body(fn.__code__), _known_locals(fn, instance)

    def resolve(self, expression: Any) -> Any:
        """The object that it is sure to be, or MISSING."""
        match expression:
            case Variable(name, None):
                return self.fn.__globals__.get(name, vars(builtins).get(name, MISSING))
            case Variable(name, code) if code is self.fn.__code__ and name in self.known:
                return self.known[name]
            case Import(name):
                return sys.modules.get(name, MISSING) if is_stateless(name) else MISSING
            case Attribute(Call(Variable("super", None)), name) if "__class__" in self.known:
                parents = self.known["__class__"].__mro__[1:]
                return next((vars(cls)[name] for cls in parents if name in vars(cls)), MISSING)
            case Attribute(owner, name) if (base := self.resolve(owner)) is not MISSING:
                x = attribute(base, name)
                if not self.is_any_instance(owner):
                    return x
                # Each instance may have a value of its own, and each subclass a method.
                is_code = callable(x) or isinstance(x, property | classmethod)
                return x if is_code and not _is_overridden(base, name) else MISSING
        return MISSING

    def owner(self, expression: Any) -> Any:
        """What a method would get as `self`."""
        match expression:
            case Attribute(Call(Variable("super", None))):
                return self.known.get("self", MISSING)
            case Attribute(owner) if not isinstance(x := self.resolve(owner), ModuleType):
                return x
        return MISSING

    def is_any_instance(self, expression: Any) -> bool:
        """Whether it is `self`, of which only the class is known."""
        is_self = expression == Variable("self", self.fn.__code__)
        return is_self and isinstance(self.known.get("self"), type)

    def unknown_code(self) -> str | None:
        """Something that may be called, and that comes from an argument or is looked up by name."""
        for call in self.body.calls:
            for callee in (call.callee, *self._functions_given(call)):
                if not _is_data_method(callee) and (source := self._source(callee, set())):
                    return source
        return None

    def _functions_given(self, call: Call) -> list[Any]:
        """The arguments that a library would call."""
        callee = self.resolve(call.callee)
        if any(callee is each for each in _CALL_THEIR_FIRST):
            return list(call.args[:1])
        if callee is MISSING or not is_stateless(getattr(callee, "__module__", None)):
            return []
        try:
            names = list(inspect.signature(callee).parameters)
        except (TypeError, ValueError):
            return []
        if call.keywords is None:
            return list(call.args) if names and _TAKES_FUNCTION.search(names[0]) else []
        count = len(call.args) - len(call.keywords)
        pairs = (*zip(names, call.args[:count]), *zip(call.keywords, call.args[count:]))
        return [x for name, x in pairs if _TAKES_FUNCTION.search(name)]

    def _source(self, expression: Any, seen: set[Any]) -> str | None:
        if expression in seen:
            return None
        seen.add(expression)
        if isinstance(expression, Variable) and _is_parameter(expression):
            is_given = self.resolve(expression) is MISSING or self.is_any_instance(expression)
            if is_given:
                return expression.name
        elif isinstance(expression, Import) and not is_stateless(expression.name):
            return f"import {expression.name}"
        elif isinstance(expression, Call):
            callee = self.resolve(expression.callee)
            if any(callee is each for each in _LOOK_UP_NAMES):
                return f"{callee.__name__}(...)"
        elif isinstance(expression, Attribute):
            is_known = self.resolve(expression) is not MISSING
            source = None if is_known else self._source(expression.owner, seen)
            is_direct = source and isinstance(expression.owner, Variable | Attribute)
            return f"{source}.{expression.name}" if is_direct else source
        return next(filter(None, (self._source(x, seen) for x in self._parts(expression))), None)

    def _parts(self, expression: Any) -> Iterator[Any]:
        """What it may be made from."""
        match expression:
            case Variable():
                yield from self.body.assigned.get(expression, ())
            case Mixture(parts):
                yield from parts
            case Call(Constant(CodeType() as code), args):  # It may return what it closes over.
                yield from (*args, *(Variable(name, self.fn.__code__) for name in code.co_freevars))
            case Call(callee, args):
                yield from self._functions_given(expression) or (callee, *args)


def _is_data_method(callee: Any) -> bool:
    if not isinstance(callee, Attribute):
        return False
    is_indexed = isinstance(callee.owner, Mixture)  # As in `x.at[i].set(y)`.
    return callee.name in _DATA_METHODS or (is_indexed and callee.name in _INDEXED_METHODS)
