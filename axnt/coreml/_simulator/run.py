"""Executes planned steps, and holds each result to its declared type.

A float16 tensor lives in a float32 array. Unless only state is rounded, each of its elements is a
float16 value.
"""

import functools
import os
from collections.abc import Callable
from typing import Any, Literal, get_args

import numpy as np

from axnt.coreml._simulator.half import HALF, SINGLE, narrow, rounded
from axnt.coreml._simulator.ops.control import Cell
from axnt.coreml._simulator.package import Package
from axnt.coreml._simulator.plan import Block, Function, Step, Variable, plan

Rounding = Literal["every operation", "state"]
Watch = Callable[[str, np.ndarray], object]


class SimulationError(RuntimeError):
    """An op did something that MIL leaves undefined, or broke its declared type."""


class Simulator:
    """A saved .mlpackage, run with NumPy by MIL's documented semantics.

    Each op computes in float32. Apple's runtime may fuse ops, accumulate in float16 or keep more
    precision than is declared, so the last bits on a device can differ.

    Args:
        path: The package.
        rounding: Where a float16 value is rounded. A device may do either, or anything between.
            With "state" it keeps float32's precision and range, through casts too, until it
            reaches a real float16 buffer: a state, or an output. Inputs arrive in such buffers.

    Attributes:
        overflows: The ops that overflowed float16 in the latest `predict`, each once, in order.

    Raises:
        UnsupportedOps: If the package uses ops that are not simulated.
        ValueError: If `path` is not an intact ML Program package.

    Example:
        >>> simulator = Simulator("counter.mlpackage")
        >>> state = simulator.make_state()
        >>> outputs = simulator.predict({"x": np.ones(3, np.float32)}, state)
    """

    def __init__(
        self, path: str | os.PathLike[str], rounding: Rounding = "every operation"
    ) -> None:
        if rounding not in get_args(Rounding):
            raise ValueError(f"`rounding` is one of {get_args(Rounding)}, not {rounding!r}.")
        self._round_results = rounding == "every operation"
        package = Package(path)
        try:
            with np.errstate(all="ignore"):
                self._functions = plan(package, self._round_results)
        except KeyError as error:
            raise ValueError(f"{path} is damaged: its program never defines {error}.") from error
        except (ValueError, IndexError, TypeError, ArithmeticError) as error:
            raise ValueError(f"{path} is damaged: {error}.") from error
        self._default = package.default_function
        self.overflows: list[str] = []

    def make_state(self) -> dict[str, np.ndarray]:
        """Zeros for every state of every function, by name."""
        state: dict[str, np.ndarray] = {}
        for function in self._functions.values():
            for name, _, (dtype, shape) in function.states:
                zeros = np.zeros([size or 0 for size in shape], dtype)
                if state.setdefault(name, zeros).shape != shape:
                    raise ValueError(
                        f"The package's functions cannot share the state {name!r}: it has shape "
                        f"{state[name].shape} in one and {shape} in another."
                    )
        return state

    def predict(
        self,
        inputs: dict[str, np.ndarray],
        state: dict[str, np.ndarray],
        function: str | None = None,
        watch: Watch | None = None,
    ) -> dict[str, np.ndarray]:
        """Runs one function, by default the package's own, and returns its outputs by name.

        The entries of `state` that it writes are replaced, once the whole call has succeeded.

        `watch(name, array)` is called with each result of each op, as it is computed. That leaves
        out constants, and the ops inside a loop or a branch. A float16 result comes as float32,
        and no array may be written to.

        Raises:
            SimulationError: Naming the op that failed, such as one with an index out of range.
        """
        name = self._default if function is None else function
        if name not in self._functions:
            raise ValueError(f"The package has no function {name!r}, only {[*self._functions]}.")
        call = _Call(self._functions[name], self._round_results, watch)
        self.overflows = call.overflows
        # The processor's overflow flag is free, where a scan of every result is not.
        with np.errstate(all="ignore", over="call", call=call.flag):
            return call.run(inputs, state)


class _Call:
    """The values of one call of a function."""

    def __init__(self, function: Function, round_results: bool, watch: Watch | None) -> None:
        self.function, self.round_results, self.watch = function, round_results, watch
        self.values = function.slots.copy()
        self.overflows: list[str] = []
        self.flagged = False

    def flag(self, *_: Any) -> None:
        self.flagged = True

    def run(
        self, inputs: dict[str, np.ndarray], state: dict[str, np.ndarray]
    ) -> dict[str, np.ndarray]:
        for variable in self.function.inputs:
            self.values[variable.slot] = self.admit("input", variable, inputs)
        cells = {}
        for variable in self.function.states:
            cell = Cell(self.admit("state", variable, state))
            self.values[variable.slot] = cells[variable.name] = cell

        body = self.function.body
        outputs = {
            variable.name: self.release(f"output {variable.name!r}", variable, value)
            for variable, value in zip(body.outputs, self.block(body))
        }
        for name, _, declared in self.function.states:
            if cells[name].written:
                state[name] = _copy_as(cells[name].value, declared.dtype)
        return outputs

    def release(self, label: str, variable: Variable, value: np.ndarray) -> np.ndarray:
        if variable.type.dtype == HALF and not self.round_results:
            self.flagged = False
            value = self.round_to_half(value, label)
        return _copy_as(value, variable.type.dtype)

    def admit(self, kind: str, variable: Variable, given: dict[str, np.ndarray]) -> np.ndarray:
        label = f"{kind} {variable.name!r}"
        if variable.name not in given:
            raise ValueError(f"The {label} is missing.")
        value = np.asarray(given[variable.name])
        if not variable.type.allows(value.shape):
            raise ValueError(f"The {label} needs shape {variable.type.shape}, not {value.shape}.")
        if variable.type.dtype == HALF:
            self.flagged = False
            return self.round_to_half(value, label)
        return value.astype(variable.type.dtype, copy=False)

    def block(self, block: Block, *arguments: np.ndarray) -> tuple[np.ndarray, ...]:
        values = self.values
        for variable, argument in zip(block.inputs, arguments, strict=True):
            values[variable.slot] = argument
        for step in block.steps:
            operands = {name: fetch(values) for name, fetch in step.operands}
            if step.blocks:
                operands["blocks"] = [functools.partial(self.block, b) for b in step.blocks]
            self.flagged = False
            try:
                results = step.compute(**operands)
            except (IndexError, ValueError, TypeError) as error:
                raise SimulationError(f"{step.label} failed: {error}") from error
            if step.writes_state and not self.round_results:
                cell = operands["input"]  # Core ML has no state but float16.
                cell.value = self.round_to_half(cell.value, step.label)
            if type(results) is not tuple:
                results = (results,)
            if len(results) != len(step.results):
                raise SimulationError(
                    f"{step.label} gave {len(results)} results, but declares {len(step.results)}."
                )
            for variable, result in zip(step.results, results):
                values[variable.slot] = self.as_declared(step, variable, np.asarray(result))
            if self.watch is not None and block is self.function.body:
                for name, slot, _ in step.results:
                    self.watch(name, values[slot])
            for slot in step.frees:
                values[slot] = None
        self.flagged = False  # An overflow in here is not the enclosing op's.
        return tuple([values[variable.slot] for variable in block.outputs])

    def as_declared(self, step: Step, variable: Variable, result: np.ndarray) -> np.ndarray:
        declared = variable.type
        if result.shape != declared.shape and not declared.allows(result.shape):
            raise SimulationError(
                f"{step.label} gave shape {result.shape}, but declares {declared.shape}."
            )
        if declared.dtype is not HALF:
            return result.astype(declared.dtype, copy=False)
        if self.round_results and not (step.exact and result.dtype == SINGLE):
            return self.round_to_half(result, step.label)
        self.note_overflow(result, step.label)
        return result.astype(SINGLE, copy=False)

    def round_to_half(self, value: np.ndarray, label: str) -> np.ndarray:
        result = rounded(value)
        self.note_overflow(result, label)
        return result

    def note_overflow(self, result: np.ndarray, label: str) -> None:
        # The flag alone is not enough: a sigmoid overflows on its way to a finite result.
        if self.flagged and label not in self.overflows and np.isinf(result).any():
            self.overflows.append(label)


def _copy_as(value: np.ndarray, dtype: np.dtype) -> np.ndarray:
    return narrow(value) if dtype == HALF else np.array(value, dtype, order="C")
