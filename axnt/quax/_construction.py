"""Builds a Value as Equinox builds a module, in a fifth of its 20 µs: each rule builds one.

Equinox inspects the class anew for each instance. Here that is done once, from the dataclass's
public description, so nothing depends on Equinox's internals.
"""

import dataclasses
import types
import warnings
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import equinox as eqx
import jax

_get, _set = object.__getattribute__, object.__setattr__

_HOLDS_NO_ARRAY = frozenset([str, bool, int, float, type(None)])

# The ids of the Values whose `__init__` is running. All others are frozen.
_unfinished: set[int] = set()


class _Field(NamedTuple):
    name: str
    converter: Callable[[Any], Any] | None
    is_static: bool


class _Recipe(NamedTuple):
    fields: dict[str, _Field]
    checks: list[Callable[[Any], None]]


def _recipe(cls: Any) -> _Recipe:
    """Made on first use, since a class decorator may still change a class that exists."""
    missing = {*cls.__abstractmethods__, *cls.__abstractvars__, *cls.__abstractclassvars__}
    if missing or cls._declared_abstract:
        lacks = f", which lacks {', '.join(sorted(missing))}" if missing else ""
        raise TypeError(f"Can't instantiate abstract class {cls.__name__}{lacks}.")
    fields = {
        f.name: _Field(f.name, f.metadata.get("converter"), f.metadata.get("static", False))
        for f in dataclasses.fields(cls)
    }
    checks = [
        vars(base)["__check_init__"] for base in cls.__mro__ if "__check_init__" in vars(base)
    ]
    cls._recipe = _Recipe(fields, checks)
    return cls._recipe


def _warn_of_static_array(name: str, value: Any) -> None:
    if any(map(eqx.is_array, jax.tree_util.tree_leaves(value))):
        warnings.warn(
            f"A JAX array is being set as static, in the field {name!r}. JAX will not transform "
            "it. Remove `static=True`, or store a tuple of Python numbers.",
            stacklevel=3,
        )


class _Probe(eqx.Module):
    field: Any


def _check_callable(instance: Any, name: str, value: Any) -> None:
    if getattr(value, "__self__", None) is instance:
        raise ValueError(
            f"Cannot assign methods in __init__: the field {name!r} would make a cycle of the "
            "pytree. Use a property."
        )
    if hasattr(value, "__wrapped__"):
        _Probe(value)  # Equinox warns if a transformed function hides arrays from the pytree.


class _Meta(type(eqx.Module)):  # type: ignore[misc]
    def __init__(cls, *args: Any, is_abstract: bool = False, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        cls._declared_abstract = is_abstract
        cls._recipe: _Recipe | None = None

    def __call__(cls: Any, /, *args: Any, **kwargs: Any) -> Any:
        fields, checks = cls._recipe or _recipe(cls)
        self = cls.__new__(cls, *args, **kwargs)
        _unfinished.add(id(self))
        try:
            type(self).__init__(self, *args, **kwargs)
        finally:
            _unfinished.discard(id(self))
        for name, converter, is_static in fields.values():
            try:
                value = _get(self, name)
            except AttributeError:
                raise TypeError(f"Field {name!r} was not initialized.") from None
            if converter is not None:
                value = converter(value)
                _set(self, name, value)
            if is_static and type(value) not in _HOLDS_NO_ARRAY:
                _warn_of_static_array(name, value)
        for check in checks:
            check(self)
        return self


if TYPE_CHECKING:
    QuickModule = eqx.Module  # So that type checkers see the fields as the constructor's arguments.
else:

    class QuickModule(eqx.Module, metaclass=_Meta):
        def __new__(cls, /, *args: Any, **kwargs: Any) -> Any:
            return object.__new__(cls)

        def __setattr__(self, name: str, value: Any) -> None:
            if id(self) not in _unfinished or name not in type(self).__dataclass_fields__:
                return super().__setattr__(name, value)
            if callable(value):
                _check_callable(self, name, value)
            return _set(self, name, value)

        def __getattribute__(self, name: str) -> Any:
            found = _get(self, name)
            # Equinox makes a bound method a pytree, and has nothing to add to any other attribute.
            return super().__getattribute__(name) if type(found) is types.MethodType else found
