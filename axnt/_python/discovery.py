"""Finds a step's state before any call, by following the names in its code."""

import functools
import inspect
import itertools
from types import ModuleType
from typing import Any

import equinox as eqx
import jax
import numpy as np

from axnt._python.bytecode import Attribute
from axnt._python.globals import MISSING
from axnt._python.names import Names, attribute, is_stateless
from axnt._python.wrappers import is_jitted, is_transform, layers
from axnt._state.slots import Slot, shared
from axnt._state.state import Path

_DATA = (jax.Array, np.ndarray, str, bytes, int, float, type(None))


class NeedsArguments(ValueError):
    def __init__(self, reason: str) -> None:
        super().__init__(
            f"The state cannot be known without arguments: {reason}. Use `axnt.init(fn, *args)`, "
            "or give `state_leaves` or `cml_state_specs` those arguments."
        )


def _is_boundary(x: Any) -> bool:
    return hasattr(type(x), "state_leaves")


class _Search:
    """Follows each name to the blocks that it may lead to.

    Attributes:
        objects: Those that the code handles whole, so that any variable may come to hold one.
        attributes: The names of those that it takes from such variables.
    """

    def __init__(self) -> None:
        self.slots: dict[Path, Slot] = {}
        self.visited: dict[tuple[int, int], Any] = {}
        self.objects: list[Any] = []
        self.attributes: set[str] = set()

    def add(self, slot: Slot) -> None:
        other = self.slots.get(slot.path, slot)
        if not other.is_like(slot):
            raise NeedsArguments(f"two blocks declare {slot} differently")
        self.slots[slot.path] = shared(other, slot)

    def visit(self, x: Any, instance: Any = MISSING) -> None:
        if x is MISSING or isinstance(x, _DATA) or (id(x), id(instance)) in self.visited:
            return
        if _is_boundary(x):
            return  # A boundary that is not managed keeps its state to itself.
        self.visited[id(x), id(instance)] = x
        if inspect.isfunction(x):
            self._visit_function(x, instance)
        elif inspect.ismethod(x):
            self.visit(x.__func__, x.__self__)
        elif isinstance(x, functools.partial):
            self.visit((x.func, x.args, x.keywords))
        elif isinstance(x, list | tuple | dict | set | frozenset):
            for item in x.values() if isinstance(x, dict) else x:
                self.visit(item)
        elif isinstance(x, property):
            self.visit(x.fget, instance)
        elif isinstance(x, type | ModuleType):
            self._visit_namespace(x)
        else:
            self._visit_object(x, instance)

    def _visit_namespace(self, x: Any) -> None:
        if not is_stateless(x.__module__ if isinstance(x, type) else x.__name__):
            self.objects.append(x)
            for name in ("__init__", "__post_init__", "__call__") if isinstance(x, type) else ():
                self.visit(attribute(x, name), x)

    def _visit_object(self, x: Any, instance: Any) -> None:
        self.objects.append(x)
        if callable(x) or isinstance(x, classmethod):
            self.visit(getattr(x, "__wrapped__", None), instance)
        call = attribute(type(x), "__call__")
        self.visit(call, x)
        if isinstance(x, eqx.Module) and is_stateless(getattr(call, "__module__", None)):
            self.visit(vars(x))  # Such as `Sequential`, whose own code is not followed.

    def visit_attributes(self) -> None:
        """Tries each of the attributes on each of the objects, until that finds no more."""
        size = None
        while size != (size := (len(self.objects), len(self.attributes))):
            for x, name in itertools.product(self.objects, self.attributes):
                self.visit(attribute(x, name), MISSING if isinstance(x, ModuleType) else x)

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
        if not is_stateless(module):
            self._visit_names(Names(fn, instance))

    def _visit_names(self, names: Names) -> None:
        for expression in names.body.loads:
            while (x := names.resolve(expression)) is MISSING and isinstance(expression, Attribute):
                self.attributes.add(expression.name)
                expression = expression.owner
            if not names.is_any_instance(expression):
                self.visit(x, names.owner(expression))
        if source := names.unknown_code():
            raise NeedsArguments(f"`{source}`, in `{names.fn.__name__}`, may call blocks")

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
        search.visit_attributes()
    except RecursionError:
        raise NeedsArguments("its children call each other") from None
    return list(search.slots.values())
