"""The dotted names that a function's code loads, and which of them it may run."""

import dis
import itertools
import sys
from collections.abc import Container, Iterator
from types import CodeType
from typing import NamedTuple

_LOADS = ("LOAD_GLOBAL", "LOAD_DEREF", "LOAD_FAST")

# The arguments that each of these calls, or walks through.
_TAKE_FUNCTIONS: dict[str, Container[int]] = {
    **dict.fromkeys(["checkpoint", "remat", "in_order", "quaxify", "partial"], (0,)),
    **dict.fromkeys(["grad", "value_and_grad", "filter_grad", "filter_value_and_grad"], (0,)),
    **dict.fromkeys(["hessian", "jacfwd", "jacrev", "jvp", "linearize", "vjp"], (0,)),
    **dict.fromkeys(["map", "scan", "vmap", "filter_vmap"], (0,)),
    **dict.fromkeys(["enumerate", "reversed", "getattr"], (0,)),
    **dict.fromkeys(["while_loop", "reduce"], (0, 1)),
    "zip": range(256),
    "switch": (1,),
    "cond": (1, 2),
    "fori_loop": (2,),
}


class Chain(NamedTuple):
    names: list[str]
    is_global: bool
    may_run: bool  # Whether it or an item of it is called, walked through, or given to a transform.


def chains(code: CodeType) -> Iterator[Chain]:
    ops = [op for op in dis.get_instructions(code) if op.opname != "EXTENDED_ARG"]
    effects = (dis.stack_effect(op.opcode, op.arg, jump=False) for op in ops)
    depths = list(itertools.accumulate(effects, initial=0))  # Of the stack, before each operation.
    functions: set[tuple[int, int]] = set()  # Each as its operation, and its depth in the stack.
    for start, op in enumerate(ops):
        makes_closure = (
            op.opname.startswith("LOAD_FAST") and op.argval in code.co_cellvars + code.co_freevars
        )
        if makes_closure or not any(load in op.opname for load in _LOADS):
            continue
        end = start + 1
        while ops[end].opname in ("LOAD_ATTR", "LOAD_METHOD"):
            end += 1
        # Python 3.13 handles two locals in one operation.
        *others, first = op.argval if isinstance(op.argval, tuple) else [op.argval]
        if others and op.opname.startswith("LOAD"):
            is_called = _gets_called(ops, depths, start + 1, depths[start] + 1)
            yield Chain(others, False, is_called or (start, depths[start]) in functions)
        names = [first, *(each.argval for each in ops[start + 1 : end])]
        is_given = (start, depths[start + 1] - 1) in functions
        may_run = is_given or _is_called(ops, depths, start, end) or ops[end].opname == "GET_ITER"
        yield Chain(names, op.opname == "LOAD_GLOBAL", may_run)
        if positions := _TAKE_FUNCTIONS.get(names[-1]):
            functions.update(_arguments(ops, depths, end, positions))


def _arguments(
    ops: list[dis.Instruction], depths: list[int], end: int, positions: Container[int]
) -> Iterator[tuple[int, int]]:
    """Where these arguments may be loaded, of the call whose function is loaded by `end`."""
    end += ops[end].opname == "PUSH_NULL"
    for i in itertools.takewhile(lambda i: depths[i] >= depths[end], range(end, len(ops))):
        yield from ((i, d) for d in (depths[i], depths[i] + 1) if d - depths[end] in positions)


def _is_called(ops: list[dis.Instruction], depths: list[int], start: int, end: int) -> bool:
    if ops[end - 1].opname == "LOAD_METHOD" or "NULL" in ops[end - 1].argrepr:
        return True
    if sys.version_info < (3, 13):
        return ops[start - 1].opname == "PUSH_NULL"
    return _gets_called(ops, depths, end, depths[end])


def _gets_called(ops: list[dis.Instruction], depths: list[int], end: int, depth: int) -> bool:
    """From Python 3.13, whether the value at this depth, or an item of it, is called."""
    on_stack = itertools.takewhile(lambda i: depths[i] >= depth, range(end, len(ops)))
    return any(ops[i].opname == "PUSH_NULL" and depths[i] == depth for i in on_stack)
