"""A function's bytecode, read back as expressions: what it loads, assigns and calls.

Only the instructions that matter are known by name. Any other mixes what it takes off the stack.
"""

import collections
import dis
import re
from collections.abc import Sequence
from dataclasses import dataclass
from types import CodeType
from typing import Any

_LOCAL = re.compile(r"(LOAD|STORE)_(?:FAST|DEREF|CLOSURE|CLASSDEREF)")
_CALLS = ("CALL", "CALL_KW", "CALL_FUNCTION_EX")
_IGNORED = ("PRECALL", "EXTENDED_ARG", "NOP", "NOT_TAKEN", "RESUME", "MAKE_CELL", "DELETE_FAST")
_ONLY_POP = ("POP_", "JUMP", "STORE_", "END_FOR", "RETURN_", "COPY_FREE_VARS")
_ENDS = ("JUMP_FORWARD", "JUMP_BACKWARD", "RETURN_VALUE", "RETURN_CONST", "RAISE", "RERAISE")


@dataclass(frozen=True)
class Variable:
    name: str
    code: CodeType | None  # Where it is a local. None for a global.


@dataclass(frozen=True, eq=False)
class Attribute:
    owner: Any
    name: str


@dataclass(frozen=True, eq=False)
class Call:
    callee: Any
    args: Sequence[Any]
    keywords: Sequence[str] | None  # Those of the last arguments. None if any are unpacked.


@dataclass(frozen=True, eq=False)
class Constant:
    value: Any


@dataclass(frozen=True, eq=False)
class Import:
    name: str


@dataclass(frozen=True, eq=False)
class Mixture:
    """A container of these, an item of one, or the result of an operator."""

    parts: Sequence[Any]


_NOTHING = Mixture(())


class Body:
    """Covers the functions that the code defines too, and ignores the order of statements.

    Attributes:
        loads: Each variable that is used, with the attributes that follow it.
        assigned: All that each local is given, or has put into it.
    """

    def __init__(self, code: CodeType) -> None:
        self.loads: list[Any] = []
        self.calls: list[Call] = []
        self.assigned: dict[Variable, list[Any]] = collections.defaultdict(list)
        _Reader(self, code, {}).read()


def _joined(one: list[Any], other: list[Any]) -> list[Any]:
    """The stack where two paths meet."""
    pairs = zip(one, [*other, *one[len(other) :]])
    return [x if x is y else Mixture([x, y]) for x, y in pairs]


class _Reader:
    def __init__(self, body: Body, code: CodeType, outer: dict[str, Variable]) -> None:
        self.body, self.code = body, code
        own = {name: Variable(name, code) for name in (*code.co_varnames, *code.co_cellvars)}
        free = {name: outer.get(name, Variable(name, code)) for name in code.co_freevars}
        self.locals = own | free
        self.stack: list[Any] = []  # None is the NULL that CPython puts beside a function.
        self.keywords: Sequence[str] = ()

    def read(self) -> None:
        jumped_from: dict[int, list[Any]] = {}
        has_ended = False
        for op in dis.get_instructions(self.code):
            other = jumped_from.get(op.offset, [])
            self.stack = other if has_ended else _joined(self.stack, other)
            if op.opcode in dis.hasjrel:
                size = len(self.stack) + dis.stack_effect(op.opcode, op.arg, jump=True)
                there = [*self.stack, _NOTHING][: max(size, 0)]
                jumped_from[op.argval] = _joined(there, jumped_from.get(op.argval, []))
            if op.opname not in _IGNORED:
                self._step(op, dis.stack_effect(op.opcode, op.arg, jump=False))
            has_ended = op.opname.startswith(_ENDS)

    def _pop(self, count: int) -> list[Any]:
        """A handler of exceptions starts with values that no instruction has pushed."""
        return [self.stack.pop() if self.stack else _NOTHING for _ in range(count)][::-1]

    def _load(self, expression: Any, nulls: int = 0) -> None:
        self.body.loads.append(expression)
        self.stack += [*[None] * nulls, expression]

    def _put_into(self, container: Any, values: Sequence[Any]) -> None:
        while isinstance(container, Attribute):
            container = container.owner
        if container in self.body.assigned:
            self.body.assigned[container].append(Mixture(values))

    def _step(self, op: dis.Instruction, effect: int) -> None:
        name, argument = op.opname, op.argval
        if name == "LOAD_FAST_AND_CLEAR":
            self.stack.append(_NOTHING)
        elif actions := _LOCAL.findall(name):  # From Python 3.13, there may be two.
            for action, local in zip(actions, argument if len(actions) > 1 else [argument]):
                if action == "LOAD":
                    self._load(self.locals[local])
                else:
                    self.body.assigned[self.locals[local]] += self._pop(1)
        elif name in ("LOAD_GLOBAL", "LOAD_NAME"):
            self._load(Variable(argument, None), effect - 1)
        elif name in ("LOAD_ATTR", "LOAD_METHOD"):
            (owner,) = self._pop(1)
            if self.body.loads and self.body.loads[-1] is owner:
                self.body.loads.pop()
            self._load(Attribute(owner, argument), effect)
        elif name == "LOAD_SUPER_ATTR":
            callee, _, _ = self._pop(3)
            del self.body.loads[-2:]  # The class and `self`, which the user did not write.
            self._load(Attribute(Call(callee, (), ()), argument), effect + 2)
        elif name == "LOAD_CONST":
            if isinstance(argument, CodeType):
                _Reader(self.body, argument, self.locals).read()
            self.stack.append(Constant(argument))
        elif name == "IMPORT_NAME":
            level, _ = self._pop(2)
            self.stack.append(Import("." * level.value + argument))
        elif name == "IMPORT_FROM":
            self.stack.append(Attribute(self.stack[-1], argument))
        elif name == "KW_NAMES":
            self.keywords = self.code.co_consts[op.arg or 0]
        elif name in _CALLS:
            self._call(name, (op.arg or 0) + 2 if name == "CALL" else 1 - effect)
        else:
            self._rearrange("BINARY_SUBSCR" if op.argrepr == "[]" else name, op.arg or 0, effect)

    def _call(self, name: str, count: int) -> None:
        callee, *args = [x for x in self._pop(count) if x is not None]
        keywords = args.pop().value if name == "CALL_KW" else self.keywords
        call = Call(callee, args, None if name == "CALL_FUNCTION_EX" else keywords)
        self.keywords = ()
        self.body.calls.append(call)
        self.stack.append(call)
        if isinstance(callee, Attribute) and callee.name in ("append", "extend", "insert"):
            self._put_into(callee.owner, args)
        # Python 3.11 makes a comprehension a function, and its iterator the parameter ".0".
        if isinstance(callee, Constant) and ".0" in getattr(callee.value, "co_varnames", ()):
            self.body.assigned[Variable(".0", callee.value)] += args

    def _rearrange(self, name: str, argument: int, effect: int) -> None:
        if name in ("COPY", "SWAP"):
            values = self._pop(argument)
            swapped = [values[-1], *values[1:-1], values[0]]
            self.stack += [*values, values[0]] if name == "COPY" else swapped
        elif name == "PUSH_NULL":
            self.stack.append(None)
        elif name in ("MAKE_FUNCTION", "SET_FUNCTION_ATTRIBUTE"):
            self.stack.append(self._pop(1 - effect)[-1])
        elif name in ("BINARY_SUBSCR", "BINARY_SLICE"):  # An index is never the item.
            self.stack.append(Mixture(self._pop(1 - effect)[:1]))
        elif name in ("STORE_ATTR", "STORE_SUBSCR"):
            value, container, *_ = self._pop(-effect)
            self._put_into(container, [value])
        elif name in ("LIST_APPEND", "SET_ADD", "MAP_ADD"):
            container, *others = self._pop(argument - effect)
            self.stack += [Mixture([container, *others[effect:]]), *others[:effect]]
        elif name.startswith(_ONLY_POP):
            self._pop(-effect)
        elif name.startswith(("LOAD_", "BUILD_")) and effect > 0:
            self.stack += [_NOTHING] * effect
        else:
            self.stack += [Mixture(self._pop(max(1 - effect, 1)))] * max(1 + effect, 1)
