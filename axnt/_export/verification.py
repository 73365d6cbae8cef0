"""Runs the same steps in JAX and in a saved package, and compares outputs and state."""

import dataclasses
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from axnt._export.comparing import BARS, Bar, describe_worst, error, is_within_spread
from axnt._export.graph.program import Graph, evaluate
from axnt._export.model import Model, RunError
from axnt._export.probes import Call
from axnt._export.reference import Outcome, Reference
from axnt._export.refusals import UnsupportedError
from axnt._export.signature import Path, checksum, held, show_path
from axnt._export.step import Step
from axnt._export.step_graph import read_step

# Exports and loads `Program.watching` for the function of this name.
Watch = Callable[[str], Model]


class VerificationError(RuntimeError):
    """The package does not compute what the JAX function computes."""


@dataclasses.dataclass(frozen=True)
class Verification:
    """What a check found. It is true only if the package was run, and matched.

    Attributes:
        steps: How many steps were compared.
        largest_error: The largest error of a tensor, relative to that tensor's size.
        backend: What ran the package.
        reason: Why the package is unverified, if it is.
        unstable_steps: In how many steps JAX itself moves by more than the tolerance when its
            inputs are rounded, as at a near tie. The package was held to that spread there.
    """

    steps: int = 0
    largest_error: float | None = None
    backend: str | None = None
    reason: str | None = None
    unstable_steps: int = 0
    _runner: str = dataclasses.field(default="", repr=False)

    def __bool__(self) -> bool:
        return self.reason is None

    def __str__(self) -> str:
        if not self:
            return f"unverified: {self.reason}"
        text = f"matches JAX over {self.steps} steps ({self._runner})"
        text += f", largest error {self.largest_error:.1e}"
        unstable = f", but for {self.unstable_steps} that rounding decides, such as near ties"
        return text + (unstable if self.unstable_steps else "")


class _Checker:
    """Holds the package and JAX side by side.

    Attributes:
        state: JAX's value for each leaf that a call has changed since the last reset.
        errors: Each call's largest error, or None for one that rounding decides.
    """

    def __init__(
        self, model: Model, steps: Mapping[str, Step], bar: Bar, watch: Watch | None
    ) -> None:
        self.model, self.steps, self.bar, self.watch = model, steps, bar, watch
        self.leaves = {leaf.key: leaf for leaf in model._layout.leaves}
        self.references: dict[Any, Reference] = {}
        self.state: dict[Path, Any] = {}
        self.errors: list[float | None] = []

    def reference(self, call: Call) -> Reference:
        """A step with a symbolic axis is traced again for each size."""
        shapes = [x.shape for x in call.inputs]
        if (key := (call.function, *shapes)) not in self.references:
            step = self.steps[call.function]
            if shapes != [x.shape for x in step.entry.inputs]:
                step = Step(step.entry.resized(shapes), step.given)
            if self.model._layout.weights and step.graph is None:
                read_step(step, self.leaves, self.model._layout.weights)
            self.check_constants(step.start)
            self.references[key] = Reference(step)
        return self.references[key]

    def check_constants(self, state: Mapping[Path, Any]) -> None:
        constants = {leaf.key: leaf for leaf in self.model._layout.constants}
        for path in sorted(state.keys() - self.leaves.keys()):
            if path not in constants:
                raise VerificationError(f"it lacks state {show_path(path)!r}.")
            if checksum(state[path]) != constants[path].checksum:
                raise VerificationError(f"it fixed another value for state {show_path(path)!r}.")

    def in_package(self, step: Step, call: Call) -> Outcome:
        outputs = self.model.predict(dict(zip(step.entry.input_names, call.inputs)), call.function)
        if list(outputs) != step.entry.output_names:
            raise VerificationError(f"it gives {list(outputs)}, and JAX {step.entry.output_names}.")
        pairs = zip(self.leaves.values(), self.model._runner.read_state())
        return Outcome({leaf.key: leaf.from_held(x) for leaf, x in pairs}, list(outputs.values()))

    def compare(self, call: Call) -> None:
        reference = self.reference(call)
        step, bar = reference.step, self.bar
        if (theirs := reference(self.state, call.inputs, may_hang=call.is_made_up)) is None:
            return
        self.check_constants(theirs.state)
        ours = self.in_package(step, call)
        before = {p: self.state.get(p, x) for p, x in step.start.items() if p in self.leaves}

        def tensors(outcome: Outcome) -> list[np.ndarray]:
            state = (outcome.state.get(path, x) for path, x in before.items())
            return [held(x) for x in (*outcome.outputs, *state)]

        names = [f"output {x.name!r}" for x in step.outputs]
        names += [f"state {show_path(path)!r}" for path in before]
        actual, expected = tensors(ours), tensors(theirs)
        for name, x, y in zip(names, actual, expected):
            if x.shape != y.shape:
                raise VerificationError(f"{name} has shape {x.shape}, and {y.shape} in JAX.")
        if call.is_made_up:  # Where JAX gives NaN, such an input is outside the step's domain.
            actual = [
                np.where(y != y, y, x) if (y != y).any() else x for x, y in zip(actual, expected)
            ]
        errors = [error(x, y, bar) for x, y in zip(actual, expected)]
        failing = [i for i, size in enumerate(errors) if size > bar.tolerance]
        if not failing:
            self.state |= before | theirs.state
            self.errors.append(max(errors, default=0.0))
            return

        spreads: dict[int, list[np.ndarray]] = {i: [] for i in failing}
        for neighbour in map(tensors, reference.neighbours(self.state, call.inputs, bar.rounding)):
            for i, seen in list(spreads.items()):
                seen.append(neighbour[i])
                if is_within_spread(actual[i], expected[i], seen, bar):
                    del spreads[i]
            if not spreads:
                break
        for i in spreads:
            size = f" (error {errors[i]:.1e}, tolerance {bar.tolerance:.1e})"
            raise VerificationError(
                f"{names[i]} {describe_worst(actual[i], expected[i])}"
                f"{size if errors[i] < np.inf else ''}.{self.departure(step, call, before, i)}"
            )
        # Both sides are right, so JAX goes on from where the package is.
        self.state |= {path: ours.state[path] for path in before}
        self.errors.append(None)

    def values_in_package(
        self, step: Step, call: Call, before: Mapping[Path, Any]
    ) -> dict[Any, np.ndarray]:
        """By their labels. A runtime that cannot show them runs a package that returns them."""
        values: dict[Any, np.ndarray] = {}
        self.model._runner.replay(values.__setitem__)
        if values or self.watch is None:
            return values
        state = [held(before.get(path, x.default_array())) for path, x in self.leaves.items()]
        try:
            watching = self.watch(call.function)
            watching._runner.write_state(state)
            outputs = watching.predict(dict(zip(step.entry.input_names, call.inputs)))
        except (RunError, UnsupportedError, ValueError):
            return {}  # The difference is still reported, by the line of the output.
        return {name.removeprefix("value"): x for name, x in outputs.items()}

    def departure(self, step: Step, call: Call, before: Mapping[Path, Any], failed: int) -> str:
        """The user's line at which the package's values first leave those of the graph as read."""
        graph = step.graph or read_step(step, self.leaves, self.model._layout.weights)
        is_exported = step is self.steps[call.function]  # Else the package has another graph.
        values = self.values_in_package(step, call, before) if is_exported else {}
        state = dict(zip(self.leaves, graph.results))
        last = [*graph.results[len(state) :], *(state[path] for path in before)][failed]
        given = [*map(before.get, self.leaves), *call.inputs]
        arguments: list[Any] = [None if x is None else held(x) for x in given]
        for node, expected in evaluate(Graph(graph.parameters, [last]), arguments):
            actual = values.get(node.label)
            if actual is not None and actual.size == node.size:
                actual = actual.astype(node.dtype).reshape(node.shape)
                if error(actual, expected, self.bar) > self.bar.tolerance:
                    return f" It first leaves JAX at {node.line}."
        return f" It is computed at {last.line}." if last.line else ""


def check(
    model: Model,
    steps: Mapping[str, Step],
    runs: Iterable[Sequence[Call]],
    tolerance: float | None,
    watch: Watch | None = None,
) -> Verification:
    """Compares each run of calls, starting each from a fresh state."""
    is_coarse = any(step.coarsest_float == "bfloat16" for step in steps.values())
    bar = BARS["bfloat16" if is_coarse else "float16" if model._layout.uses_float16 else "float32"]
    checker, runner = _Checker(model, steps, bar.within(tolerance), watch), model._runner
    for calls in runs:
        model.reset()
        checker.state = {}
        for number, call in enumerate(calls, 1):
            try:
                checker.compare(call)
            except (VerificationError, RunError) as failure:
                inputs = ", on inputs unlike the example" if call.is_made_up else ""
                cause = "".join(
                    f" The first float16 overflow was in {x}." for x in runner.overflows[:1]
                )
                raise VerificationError(
                    f"The package differs from JAX at step {number} of {call.function!r}{inputs}: "
                    f"{failure}{cause}"
                ) from None
    errors = checker.errors
    largest = max((size for size in errors if size is not None), default=0.0)
    return Verification(
        len(errors), largest, runner.backend, None, errors.count(None), runner.description
    )
