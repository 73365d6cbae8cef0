"""Decodes a MIL function, once, into steps that read and write numbered slots."""

import functools
from collections import ChainMap
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from operator import itemgetter
from typing import Any, NamedTuple

from axnt.coreml._simulator.constants import Constant, Constants
from axnt.coreml._simulator.half import SINGLE
from axnt.coreml._simulator.ops import EXACT, OPS, as_argument, is_plain, parameters
from axnt.coreml._simulator.package import Package, TensorType, tensor_type

# Parameters that take several tensors.
_VARIADIC = ("values", "loop_vars")


class UnsupportedOps(NotImplementedError):
    """The package uses ops that the simulator lacks. `ops` lists them."""

    def __init__(self, ops: list[str]) -> None:
        super().__init__(ops)
        self.ops = ops

    def __str__(self) -> str:
        return f"The simulator lacks these MIL ops: {', '.join(self.ops)}."


class Variable(NamedTuple):
    name: str
    slot: int
    type: TensorType


@dataclass(slots=True)
class Step:
    label: str
    compute: Callable[..., Any]  # The op, with its constant arguments bound.
    operands: list[tuple[str, Callable[[list[Any]], Any]]]  # How to fetch each other argument.
    blocks: list["Block"]
    results: list[Variable]
    exact: bool  # Whether float16 results need no rounding.
    writes_state: bool
    reads: set[int]  # With those of its blocks.
    frees: list[int] = field(default_factory=list)


class Block(NamedTuple):
    inputs: list[Variable]
    steps: list[Step]
    outputs: list[Variable]
    captures: set[int]  # What it reads from enclosing blocks.


class Function(NamedTuple):
    inputs: list[Variable]
    states: list[Variable]
    body: Block
    slots: list[Any]  # How a call starts: constants in place, and `None` elsewhere.


def plan(package: Package, round_results: bool) -> dict[str, Function]:
    """Plans every function, or raises `UnsupportedOps` before reading any weights."""
    for name, function in package.functions.items():
        if function.opset not in function.block_specializations:
            raise ValueError(f"the function {name!r} has no body")
    bodies = {name: f.block_specializations[f.opset] for name, f in package.functions.items()}
    if lacking := {op for body in bodies.values() for op in _unsupported(body)}:
        raise UnsupportedOps(sorted(lacking))
    constants = Constants(package, round_results)
    return {
        name: _Planner(constants).function(function, bodies[name])
        for name, function in package.functions.items()
    }


def _unsupported(block: Any) -> Iterator[str]:
    for op in block.operations:
        if op.type != "const" and op.type not in OPS:
            yield op.type
        elif any(tensor_type(output.type) is None for output in op.outputs):
            yield f"{op.type} (for its result type)"
        else:
            for name in op.inputs:
                if name not in parameters(op.type):
                    yield f"{op.type} (with {name})"
        for inner in op.blocks:
            yield from _unsupported(inner)


def _fetch_all(slots: list[int], values: list[Any]) -> list[Any]:
    return [values[slot] for slot in slots]


def _fetch_plain(op_type: str, name: str, slot: int, values: list[Any]) -> Any:
    return as_argument(op_type, name, values[slot])


class _Planner:
    def __init__(self, constants: Constants) -> None:
        self.constants = constants
        self.constant_in: dict[int, Constant] = {}  # By slot.
        self.slots: list[Any] = []

    def function(self, function: Any, body: Any) -> Function:
        inputs: list[Variable] = []
        states: list[Variable] = []
        for named in function.inputs:
            group = states if named.type.HasField("stateType") else inputs
            group.append(self.variable(named.name, named.type))
        scope = ChainMap({variable.name: variable for variable in inputs + states})
        return Function(inputs, states, self.block(body, scope), self.slots)

    def variable(self, name: str, value_type: Any) -> Variable:
        declared = tensor_type(value_type)
        if declared is None:
            raise UnsupportedOps([f"the type of {name!r}"])
        self.slots.append(None)
        return Variable(name, len(self.slots) - 1, declared)

    def constant(self, name: str, value: Any) -> Variable:
        variable = self.variable(name, value.type)
        self.constant_in[variable.slot] = self.constants.stored(value)
        return variable

    def expanded(self, op: Any, scope: ChainMap[str, Variable]) -> Iterator[Variable]:
        """The results of a `constexpr_*` op. Before iOS 18, its operands are attributes."""
        sources = {name: self.sources(op, name, scope)[0] for name in op.inputs}
        for name in op.attributes.keys() & parameters(op.type).keys():
            sources[name] = self.constant(name, op.attributes[name])
        operands = {name: self.constant_in[source.slot] for name, source in sources.items()}
        for position, named in enumerate(op.outputs):
            result = self.variable(named.name, named.type)
            constant = self.constants.expanded(op.type, operands, position, result.type)
            self.constant_in[result.slot] = constant
            yield result

    def sources(self, op: Any, name: str, scope: ChainMap[str, Variable]) -> list[Variable]:
        return [
            scope[binding.name] if binding.name else self.constant(name, binding.value)
            for binding in op.inputs[name].arguments
        ]

    def load(self, variables: list[Variable]) -> list[Variable]:
        """Puts the constants among `variables` in their slots."""
        for _, slot, _ in variables:
            if slot in self.constant_in:
                self.slots[slot] = self.constants.array(self.constant_in[slot])
        return variables

    def block(self, block: Any, outer: ChainMap[str, Variable]) -> Block:
        inputs = [self.variable(named.name, named.type) for named in block.inputs]
        scope = outer.new_child({variable.name: variable for variable in inputs})
        steps = []
        for op in block.operations:
            if op.type == "const":
                name = op.outputs[0].name
                scope[name] = self.constant(name, op.attributes["val"])
            elif op.type.startswith("constexpr_"):
                scope.update({result.name: result for result in self.expanded(op, scope)})
            else:
                steps.append(self.step(op, scope))
                scope.update({result.name: result for result in steps[-1].results})
        outputs = self.load([scope[name] for name in block.outputs])

        # A block frees only what it defines: a loop's next turn needs what it captures.
        own = {v.slot for v in inputs} | {v.slot for step in steps for v in step.results}
        needed = {v.slot for v in outputs}
        for step in reversed(steps):
            touched = step.reads | {v.slot for v in step.results}
            step.frees = [slot for slot in touched if slot in own and slot not in needed]
            needed |= touched
        return Block(inputs, steps, outputs, needed - own)

    def step(self, op: Any, scope: ChainMap[str, Variable]) -> Step:
        bound: dict[str, Any] = {}
        operands: list[tuple[str, Callable[[list[Any]], Any]]] = []
        sources: list[Variable] = []
        for name in op.inputs:
            variables = self.load(self.sources(op, name, scope))
            sources += variables
            slots = [variable.slot for variable in variables]
            if name in _VARIADIC:
                operands.append((name, functools.partial(_fetch_all, slots)))
            elif (constant := self.slots[slots[0]]) is not None:
                bound[name] = as_argument(op.type, name, constant)
            elif is_plain(op.type, name):
                operands.append((name, functools.partial(_fetch_plain, op.type, name, slots[0])))
            else:
                operands.append((name, itemgetter(slots[0])))
        blocks = [self.block(inner, scope) for inner in op.blocks]
        results = [self.variable(named.name, named.type) for named in op.outputs]
        names = op.attributes["name"].immediateValue.tensor.strings.values
        return Step(
            label=f"{op.type} (op {names[0]!r})" if names else op.type,
            compute=functools.partial(OPS[op.type], **bound),
            operands=operands,
            blocks=blocks,
            results=results,
            exact=op.type in EXACT and all(v.type.dtype != SINGLE for v in sources),
            writes_state=op.type == "write_state",
            reads={v.slot for v in sources}.union(*(block.captures for block in blocks)),
        )
