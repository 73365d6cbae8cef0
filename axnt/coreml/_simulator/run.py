"""Executes planned steps, and holds each result to its declared type.

A float16 tensor lives in a float32 array, every element of which is a float16 value.
"""

import functools
import os
from typing import Any

import numpy as np

from axnt.coreml._simulator.ops.control import Cell
from axnt.coreml._simulator.package import HALF, SINGLE, Package
from axnt.coreml._simulator.plan import Block, Function, Variable, plan


class SimulationError(RuntimeError):
    """An op did something that MIL leaves undefined, or broke its declared type."""


class Simulator:
    """A saved .mlpackage, run with NumPy by MIL's documented semantics.

    Each op computes in float32 and its result is rounded to the declared dtype. Apple's runtime
    may fuse ops or accumulate in float16, so the last bits on a device can differ.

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

    def __init__(self, path: str | os.PathLike[str]) -> None:
        package = Package(path)
        self._functions = plan(package)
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
    ) -> dict[str, np.ndarray]:
        """Runs one function, by default the package's own, and returns its outputs by name.

        The entries of `state` that it writes are replaced, once the whole call has succeeded.

        Raises:
            SimulationError: Naming the op that failed, such as one with an index out of range.
        """
        name = self._default if function is None else function
        if name not in self._functions:
            raise ValueError(f"The package has no function {name!r}, only {[*self._functions]}.")
        call = _Call(self._functions[name])
        self.overflows = call.overflows
        # The processor's overflow flag is free, where a scan of every result is not.
        with np.errstate(all="ignore", over="call", call=call.flag):
            return call.run(inputs, state)


class _Call:
    """The values of one call of a function."""

    def __init__(self, function: Function) -> None:
        self.function = function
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
            variable.name: np.array(value, variable.type.dtype, order="C")
            for variable, value in zip(body.outputs, self.block(body))
        }
        for name, _, declared in self.function.states:
            if cells[name].written:
                state[name] = np.array(cells[name].value, declared.dtype, order="C")
        return outputs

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
            except (IndexError, ValueError) as error:
                raise SimulationError(f"{step.label} failed: {error}") from error
            if type(results) is not tuple:
                results = (results,)
            if len(results) != len(step.results):
                raise SimulationError(
                    f"{step.label} gave {len(results)} results, but declares {len(step.results)}."
                )
            for (_, slot, declared), result in zip(step.results, results):
                result = np.asarray(result)
                if result.shape != declared.shape and not declared.allows(result.shape):
                    raise SimulationError(
                        f"{step.label} gave shape {result.shape}, but declares {declared.shape}."
                    )
                if declared.dtype is not HALF:
                    result = result.astype(declared.dtype, copy=False)
                elif not (step.exact and result.dtype == SINGLE):
                    result = self.round_to_half(result, step.label)
                values[slot] = result
            for slot in step.frees:
                values[slot] = None
        self.flagged = False  # An overflow in here is not the enclosing op's.
        return tuple([values[variable.slot] for variable in block.outputs])

    def round_to_half(self, value: np.ndarray, label: str) -> np.ndarray:
        rounded = value.astype(HALF, copy=False).astype(SINGLE)
        # The flag alone is not enough: a sigmoid overflows on its way to a finite result.
        if self.flagged and label not in self.overflows and np.isinf(rounded).any():
            self.overflows.append(label)
        return rounded
