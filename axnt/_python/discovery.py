"""Finds a step's state before any call, by following the names in its code."""

import functools
import inspect
import sys
from types import ModuleType
from typing import Any

import jax

from axnt._python.bytecode import chains
from axnt._python.closures import closed_over, nested_code
from axnt._python.globals import MISSING
from axnt._python.wrappers import is_jitted, is_transform, layers
from axnt._state.slots import Slot, shared
from axnt._state.state import Path

_STATELESS = sys.stdlib_module_names | {"jax", "jaxlib", "equinox", "numpy", "quax", "axnt"}
_DATA_ATTRIBUTES = frozenset(
    name
    for cls in (jax.core.ShapedArray, jax.Array, jax.core.Tracer, dict, list, str)
    for name in dir(cls)
) | {"set", "add"}


class NeedsArguments(ValueError):
    def __init__(self, reason: str) -> None:
        super().__init__(
            f"The state cannot be known without arguments: {reason}. Use `axnt.init(fn, *args)`, "
            "or give `state_leaves` or `cml_state_specs` those arguments."
        )


def _is_boundary(x: Any) -> bool:
    return hasattr(type(x), "state_leaves")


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


def _resolve(names: list[str], variables: dict[str, Any]) -> tuple[Any, Any]:
    """The object that the last name is an attribute of, and its value. Either may be MISSING."""
    owner, x = MISSING, variables.get(names[0], MISSING)
    for name in names[1:]:
        owner = MISSING if isinstance(x, ModuleType) else x
        x = x if x is MISSING else inspect.getattr_static(x, name, MISSING)
        is_code = callable(x) or isinstance(x, property | classmethod)
        if inspect.ismemberdescriptor(x) or (
            names[0] == "self" and isinstance(owner, type) and not is_code
        ):
            x = MISSING  # Each instance may have its own.
    return owner, x


def _is_data(attributes: list[str]) -> bool:
    return bool(attributes) and _DATA_ATTRIBUTES.issuperset(attributes)


class _Search:
    def __init__(self) -> None:
        self.slots: dict[Path, Slot] = {}
        self.visited: dict[tuple[int, int], Any] = {}

    def add(self, slot: Slot) -> None:
        other = self.slots.get(slot.path, slot)
        if not other.is_like(slot):
            raise NeedsArguments(f"two blocks declare {slot} differently")
        self.slots[slot.path] = shared(other, slot)

    def visit(self, x: Any, instance: Any = MISSING) -> None:
        if (id(x), id(instance)) in self.visited or _is_boundary(x):
            return  # A boundary that is not managed keeps its state to itself.
        self.visited[id(x), id(instance)] = x
        if inspect.isfunction(x):
            self._visit_function(x, instance)
        elif inspect.ismethod(x):
            self.visit(x.__func__, x.__self__)
        elif isinstance(x, functools.partial):
            self.visit((x.func, x.args, x.keywords))
        elif isinstance(x, list | tuple | dict):
            for item in x.values() if isinstance(x, dict) else x:
                self.visit(item)
        elif isinstance(x, property):
            self.visit(x.fget, instance)
        elif isinstance(x, classmethod) or (callable(x) and not isinstance(x, type)):
            self.visit(getattr(x, "__wrapped__", None), instance)
            self.visit(inspect.getattr_static(type(x), "__call__", None), x)

    def _visit_function(self, fn: Any, instance: Any) -> None:
        module = fn.__globals__.get("__name__", "")
        if module == "axnt._managed" and hasattr(fn, "_axnt_child"):
            return self._visit_child(fn, instance)
        if module == "axnt._restores" and hasattr(fn, "_axnt_block"):
            for key, declared in fn._axnt_block.declared.items():
                if declared.is_initialiser:
                    raise NeedsArguments(f"{key!r} has an initialiser")
                self.add(declared.get((), {}))
        if stream_slot := getattr(fn, "_axnt_stream", None):
            self.add(stream_slot())
        self.visit(getattr(fn, "__wrapped__", None), instance)
        if module.partition(".")[0] not in _STATELESS:
            self._visit_names(fn, instance)

    def _visit_names(self, fn: Any, instance: Any) -> None:
        known, unknown = _known_locals(fn, instance), []
        for code in (fn.__code__, *nested_code(fn.__code__)):
            for chain in chains(code):
                owner, x = _resolve(chain.names, fn.__globals__ if chain.is_global else known)
                if x is not MISSING:
                    self.visit(x, owner)
                elif not chain.is_global:
                    unknown.append(chain)
        # An argument may hold blocks, which run directly or through a local, as in a `for` loop.
        runs_something = any(c.may_run and not _is_data(c.names[1:][-1:]) for c in unknown)
        arguments = inspect.getargs(fn.__code__)
        for names, _, may_run in unknown:
            if names[0] in (*arguments.args, arguments.varargs, arguments.varkw):
                is_field = len(names) > 1 and not _is_data(names[1:])
                if (is_field and runs_something) or (may_run and len(names) == 1):
                    raise NeedsArguments(
                        f"`{'.'.join(names)}`, in `{fn.__name__}`, may call blocks"
                    )

    def _visit_child(self, fn: Any, instance: Any) -> None:
        child = fn._axnt_child
        if child.name is not None:
            raise NeedsArguments(f"branch {child.template!r} is named after arguments")
        if child.per_iteration or (child.init is not None and child.init.is_initialiser):
            raise NeedsArguments(f"the shapes in branch {child.template!r} depend on them")
        for slot in _child_slots(child, instance):
            self.add(slot.under(child.branch))


def _child_slots(child: Any, instance: Any) -> list[Slot]:
    if child.init is not None:
        return child.init.get((), {}).slots
    for layer in layers(child.fn):
        if _is_boundary(layer):
            return reachable_slots(layer.fn, instance)
        if is_transform(layer) and not is_jitted(layer):
            break
    raise NeedsArguments(f"{child.callee} is under a transform that may reshape its state")


def reachable_slots(fn: Any, instance: Any = MISSING) -> list[Slot]:
    """The keys of the blocks and children that `fn` can reach by name."""
    search = _Search()
    try:
        search.visit(fn, instance)
    except RecursionError:
        raise NeedsArguments("its children call each other") from None
    return list(search.slots.values())
