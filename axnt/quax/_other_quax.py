"""Errors for a program that mixes this quax with the one on PyPI."""

import sys
from collections.abc import Iterable
from typing import Any

import jax

_WHICH = (
    "The quax from PyPI is installed, so `import quax` gives that one, and `axnt.quax` gives "
    "axnt's. Each serves only its own Values."
)
_SWITCH = (
    "Import the type, or its base class, from `axnt.quax`; or run `pip uninstall quax`, after "
    "which libraries such as unxt use axnt's too."
)


def value_class() -> type | None:
    """The other quax's `Value`, if that quax has been imported."""
    module = sys.modules.get("quax")
    return None if module is sys.modules["axnt.quax"] else getattr(module, "Value", None)


def is_value(x: Any) -> bool:
    return value_class() in type(x).__mro__


def _explain(cls: type) -> str:
    return f"{cls.__name__} is a Value of the other quax. {_WHICH} {_SWITCH}"


def hint() -> str:
    """For the error of a Value of ours that no boundary has caught."""
    return f" {_WHICH} This one needs `axnt.quax.quaxify`." if value_class() else ""


def refuse_values(leaves: Iterable[Any]) -> None:
    for leaf in filter(is_value, leaves):
        raise TypeError(
            f"{_explain(type(leaf))} To pass it on as it is, leave it out with `filter_spec`."
        )


def refuse_annotation(classes: Iterable[Any]) -> None:
    for cls in classes:
        if isinstance(cls, type) and value_class() in cls.__mro__:
            raise TypeError(f"This rule could never apply: {_explain(cls)}")


def add_note(error: BaseException, tree: Any) -> None:
    """For a step that failed on `tree`. It may hold the other's Values, but as ordinary pytrees."""
    if value_class():
        for cls in {type(x) for x in jax.tree.leaves(tree, is_leaf=is_value) if is_value(x)}:
            error.add_note(_explain(cls))
