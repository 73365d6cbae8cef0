"""Which call of a block defined a function, and which function a decorator hides.

A function does not remember the call that made it, but it does hold its code. So a block that
defines functions runs on a copy of its code, in which theirs ends with one more constant: a tag.
"""

import inspect
from collections.abc import Collection, Iterator
from types import CodeType, FunctionType
from typing import Any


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


def hidden_user(wrapper: FunctionType, names: Collection[str]) -> Any:
    """What uses these names, if `wrapper` is from another module and lacks `functools.wraps`."""
    waiting, seen = [wrapper], set()
    while waiting:
        fn = waiting.pop()
        inner = inspect.unwrap(fn)
        if id(fn) in seen or not inspect.isfunction(inner) or hasattr(fn, "_axnt_block"):
            continue
        seen.add(id(fn))
        if uses_any(inner, names):
            return None if inner.__globals__ is wrapper.__globals__ else fn
        waiting += filter(callable, closed_over(inner).values())
    return None
