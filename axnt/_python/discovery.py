"""Finds a step's state before any call, by following the names in its code."""

import dis
import functools
import inspect
import sys
import weakref
from collections.abc import Iterator
from types import CodeType, ModuleType
from typing import Any, NoReturn

import jax

from axnt._python.globals import MISSING, nested_code
from axnt._python.wrappers import is_jitted, is_transform, layers
from axnt._state.slots import Slot, shared
from axnt._state.state import Path

# Each block's keys. One with an initialiser has no slot until it is called.
BLOCKS: weakref.WeakKeyDictionary[Any, dict[str, Slot | None]] = weakref.WeakKeyDictionary()
# Each child's branch, or the format string that names it after arguments.
CHILDREN: weakref.WeakKeyDictionary[Any, Path | str] = weakref.WeakKeyDictionary()

_STATELESS = sys.stdlib_module_names | {"jax", "jaxlib", "equinox", "numpy", "quax", "axnt"}


def _needs_arguments(reason: str) -> NoReturn:
    raise ValueError(
        f"The state cannot be known before a call: {reason}. Use `axnt.init(fn, *args)`, after "
        "which this works too."
    )


def _is_boundary(x: Any) -> bool:
    return hasattr(type(x), "state_leaves")


def _chains(code: CodeType) -> Iterator[tuple[list[str], bool, bool]]:
    """Each dotted name that `code` loads, whether it is a global, and whether it is called."""
    chain: list[str] = []
    is_global = called = False
    for op in dis.get_instructions(code):
        if op.opname in ("LOAD_ATTR", "LOAD_METHOD") and chain:
            chain.append(op.argval)
            called = op.opname == "LOAD_METHOD" or "NULL" in op.argrepr
        elif op.opname != "EXTENDED_ARG":
            if chain:
                yield chain, is_global, called
            chain, is_global, called = [], op.opname == "LOAD_GLOBAL", False
            if is_global or "LOAD_FAST" in op.opname or op.opname == "LOAD_DEREF":
                chain = [op.argval[-1] if isinstance(op.argval, tuple) else op.argval]


def _owner_class(fn: Any) -> Any:
    first, *rest = fn.__qualname__.split(".")[:-1] or [""]
    start = fn.__globals__.get(first, MISSING)
    return functools.reduce(lambda x, name: inspect.getattr_static(x, name, MISSING), rest, start)


def _known_locals(fn: Any, instance: Any) -> dict[str, Any]:
    positional = fn.__code__.co_varnames[: fn.__code__.co_argcount]
    known = dict(zip(positional[::-1], (fn.__defaults__ or ())[::-1])) | (fn.__kwdefaults__ or {})
    for name, cell in zip(fn.__code__.co_freevars, fn.__closure__ or ()):
        try:
            known[name] = cell.cell_contents
        except ValueError:
            continue  # Not assigned yet.
    for name in {"self", "cls"} & set(fn.__code__.co_varnames[:1]):
        known[name] = _owner_class(fn) if instance is MISSING else instance
    return known


class _Search:
    def __init__(self) -> None:
        self.slots: dict[Path, Slot] = {}
        self.visited: dict[tuple[int, int], Any] = {}

    def add(self, slot: Slot) -> None:
        other = self.slots.get(slot.path, slot)
        if (other.structure, other.types) != (slot.structure, slot.types):
            _needs_arguments(f"two blocks declare {slot} differently")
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
        if fn in CHILDREN:
            return self._visit_child(fn, instance)
        for key, slot in BLOCKS.get(fn, {}).items():
            self.add(slot or _needs_arguments(f"{key!r} has an initialiser"))
        self.visit(getattr(fn, "__wrapped__", None), instance)
        if fn.__globals__.get("__name__", "").partition(".")[0] in _STATELESS:
            return
        known = _known_locals(fn, instance)
        for code in (fn.__code__, *nested_code(fn.__code__)):
            for chain, is_global, called in _chains(code):
                owner, x = MISSING, (fn.__globals__ if is_global else known).get(chain[0], MISSING)
                for name in chain[1:]:
                    owner = MISSING if isinstance(x, ModuleType) else x
                    x = x if x is MISSING else inspect.getattr_static(x, name, MISSING)
                if x is not MISSING:
                    self.visit(x, owner)
                elif called and chain[0] == "self" and not hasattr(jax.Array, chain[-1]):
                    _needs_arguments(f"what `{'.'.join(chain)}` calls depends on the instance")

    def _visit_child(self, child: Any, instance: Any) -> None:
        branch = CHILDREN[child]
        if isinstance(branch, str):
            _needs_arguments(f"branch {branch!r} is named after arguments")
        for layer in layers(child)[1:]:
            if _is_boundary(layer):
                for slot in reachable_slots(layer.fn, instance):
                    self.add(slot.under(branch))
                return
            if is_transform(layer) and not is_jitted(layer):
                break
        _needs_arguments(f"child `{child.__name__}` is under a transform that may reshape it")


def reachable_slots(fn: Any, instance: Any = MISSING) -> list[Slot]:
    """The keys of the blocks and children that `fn` can reach by name."""
    search = _Search()
    try:
        search.visit(fn, instance)
    except RecursionError:
        _needs_arguments("its children call each other")
    return list(search.slots.values())
