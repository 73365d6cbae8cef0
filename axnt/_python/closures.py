"""Which call of a block defined a function, and which function a decorator hides.

A function does not remember the call that made it, but it does hold its code. So a block that
defines functions runs on a copy of its code, in which theirs ends with one more constant: a tag.
"""

import gc
import inspect
from collections.abc import Collection, Iterable, Iterator
from types import CodeType, FunctionType, ModuleType
from typing import Any

_DEEPEST_HIDING = 8  # How many closures, containers and objects a function is looked for through.


def nested_code(code: CodeType) -> Iterator[CodeType]:
    for const in code.co_consts:
        if isinstance(const, CodeType):
            yield const
            yield from nested_code(const)


def tagged(code: CodeType, tag: object, *own_tag: object) -> CodeType:
    """A copy of `code` in which each function that it defines carries `tag`."""
    consts = [tagged(x, tag, tag) if type(x) is CodeType else x for x in code.co_consts]
    return code.replace(co_consts=(*consts, *own_tag))


def tag_of(code: CodeType) -> Any:
    return code.co_consts[-1] if code.co_consts else None


def closed_over(fn: FunctionType) -> dict[str, Any]:
    values = {}
    for name, cell in zip(fn.__code__.co_freevars, fn.__closure__ or ()):
        try:
            values[name] = cell.cell_contents
        except ValueError:
            continue  # Not assigned yet.
    return values


def uses_any(fn: FunctionType, names: Collection[str]) -> bool:
    """Whether one of these names is in the code of `fn`, or of a helper in its module."""
    waiting, seen = [fn], {fn}
    while waiting:
        code = waiting.pop().__code__
        for name in (name for each in (code, *nested_code(code)) for name in each.co_names):
            if name in names:
                return True
            helper: Any = fn.__globals__.get(name)
            is_helper = inspect.isfunction(helper) and helper.__globals__ is fn.__globals__
            if is_helper and helper not in seen:
                seen.add(helper)
                waiting.append(helper)
    return False


def _held_by(x: Any) -> Iterable[Any]:
    """Where a decorator may keep the function that it was given."""
    if inspect.isfunction(x):
        defaults = (*(x.__defaults__ or ()), *(x.__kwdefaults__ or {}).values())
        return (*closed_over(x).values(), *defaults, *vars(x).values())
    return () if isinstance(x, type | ModuleType | CodeType) else gc.get_referents(x)


def hidden_user(wrapper: FunctionType, names: Collection[str]) -> Any:
    """What uses these names, if `wrapper` is from another module and lacks `functools.wraps`."""
    level: dict[int, Any] = {id(wrapper): wrapper}
    seen = dict(level)
    for _ in range(_DEEPEST_HIDING):
        for x in filter(callable, level.values()):
            inner = inspect.unwrap(x)
            if inspect.isfunction(inner) and uses_any(inner, names):
                return None if inner.__globals__ is wrapper.__globals__ else x
        held = (x for each in level.values() for x in _held_by(each) if id(x) not in seen)
        level = {id(x): x for x in held if not (callable(x) and hasattr(x, "_axnt_block"))}
        seen |= level
    return None
