"""Runs the same steps in JAX and in a saved package, and compares outputs and state."""

import dataclasses
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from axnt._export.comparing import BARS, Bar, describe_worst, differences, error
from axnt._export.graph.program import Graph, evaluate
from axnt._export.model import Model, RunError
from axnt._export.probes import Call
from axnt._export.signature import Path, checksum, held, show_path
from axnt._export.step import Step

_SHAKES = 4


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


def _shaken(tree: Any, size: float, seed: int) -> Any:
    """Moves each float by up to `size` of itself. The opposite `size` moves it the other way."""
    generator = np.random.default_rng(seed)

    def shake(x: Any) -> Any:
        if not jnp.issubdtype(x.dtype, jnp.inexact):
            return x
        noise = generator.random(x.shape, np.float32) * (2 * size) - size
        return (np.asarray(x) + np.asarray(x) * noise).astype(x.dtype)

    return jax.tree.map(shake, tree)


def _is_matrix(x: Any) -> bool:
    return sum(size > 1 for size in x.shape) > 1


class _Comparison:
    """One call, on both sides."""

    def __init__(
        self, model: Model, step: Step, call: Call, state: Mapping[Path, Any], bar: Bar
    ) -> None:
        self.model, self.step, self.call, self.before, self.bar = model, step, call, state, bar
        self.leaves = {leaf.key: leaf for leaf in model._layout.leaves}
        self.paths = [path for path in step.start if path in self.leaves]
        self.names = [f"output {x.name!r}" for x in step.outputs]
        self.names += [f"state {show_path(path)!r}" for path in self.paths]

    def tensors(self, outcome: tuple[Mapping[Path, Any], Sequence[Any]]) -> list[np.ndarray]:
        state, outputs = outcome
        return [held(x) for x in (*outputs, *(state[path] for path in self.paths))]

    def in_package(self) -> tuple[dict[Path, Any], list[Any]]:
        inputs = dict(zip(self.step.entry.input_names, self.call.inputs))
        outputs = self.model.predict(inputs, self.call.function)
        if list(outputs) != self.step.entry.output_names:
            raise VerificationError(
                f"it gives {list(outputs)}, and JAX {self.step.entry.output_names}."
            )
        pairs = zip(self.leaves.values(), self.model._runner.read_state())
        return {leaf.key: leaf.from_held(x) for leaf, x in pairs}, list(outputs.values())

    def check_constants(self, after: Mapping[Path, Any], is_first: bool) -> None:
        constants = {leaf.key: leaf for leaf in self.model._layout.constants}
        for path in after.keys() - self.leaves.keys():
            if path not in constants:
                raise VerificationError(f"it lacks state {show_path(path)!r}.")
            may_differ = is_first or path in self.step.changed
            if may_differ and checksum(after[path]) != constants[path].checksum:
                raise VerificationError(f"it fixed another value for state {show_path(path)!r}.")

    def neighbours(self) -> Iterator[list[np.ndarray]]:
        """What JAX gives when inputs, state and matrices move by about their rounding."""
        step = self.step
        matrices = {i: x for i, x in step.constants.items() if _is_matrix(x)}
        given = matrices, {**step.start, **self.before}, self.call.inputs
        for seed, sign in itertools.product(range(_SHAKES), (1, -1)):
            matrices, state, inputs = _shaken(given, sign * self.bar.rounding, seed)
            if outcome := step.in_jax(step.constants | matrices, state, inputs):
                yield self.tensors(outcome)

    def unexplained(
        self, actual: Sequence[np.ndarray], expected: Sequence[np.ndarray], failing: set[int]
    ) -> set[int]:
        """The failing tensors that are not as unstable in JAX itself."""
        moved = {i: np.zeros(expected[i].shape, bool) for i in failing}
        for shaken in self.neighbours():
            for i in list(failing):
                ours, spread = (error(x[i], expected[i], self.bar) for x in (actual, shaken))
                if np.isfinite(ours):
                    is_explained = ours <= 2 * spread
                else:  # An integer or an infinity may differ only where JAX's own does.
                    moved[i] |= differences(_rough(shaken[i]), _rough(expected[i]))
                    stable = np.where(moved[i], expected[i], actual[i])
                    is_explained = error(stable, expected[i], self.bar) <= self.bar.tolerance
                if is_explained:
                    failing.remove(i)
            if not failing:
                break
        return failing

    def first_departure(self, failed: int) -> str:
        """The user's line at which the package's values first leave those of the graph as read."""
        step = self.step
        values: dict[Any, np.ndarray] = {}
        if not step.graph.results:
            step.read_graph(self.leaves, self.model._layout.weights)
        self.model._runner.replay(values.__setitem__)
        state = [self.before.get(path, step.start.get(path)) for path in self.leaves]
        arguments: list[Any] = [None if x is None else held(x) for x in (*state, *self.call.inputs)]
        results = dict(zip(self.leaves, step.graph.results))
        last = [*step.graph.results[len(self.leaves) :], *(results[p] for p in self.paths)][failed]
        for node, expected in evaluate(Graph(step.graph.parameters, [last]), arguments):
            actual = values.get(node.label)
            if actual is not None and actual.size == node.size:
                actual = actual.astype(node.dtype).reshape(node.shape)
                if error(actual, expected, self.bar) > self.bar.tolerance:
                    return f" It first leaves JAX at {node.line}."
        return f" It is computed at {last.line}." if last.line else ""


def _rough(x: np.ndarray) -> np.ndarray:
    return np.where(np.isfinite(x), 0, x) if x.dtype.kind == "f" else x


def _compare(
    comparison: _Comparison, is_first: bool
) -> tuple[dict[Path, Any], float | None] | None:
    """The next state and the largest error, which is None for an unstable step."""
    step, call, bar = comparison.step, comparison.call, comparison.bar
    outcome = step.in_jax(step.constants, comparison.before, call.inputs, call.is_made_up)
    if outcome is None:
        return None
    comparison.check_constants(outcome[0], is_first)
    ours = comparison.in_package()
    actual, expected = comparison.tensors(ours), comparison.tensors(outcome)
    for name, x, y in zip(comparison.names, actual, expected):
        if x.shape != y.shape:
            raise VerificationError(f"{name} has shape {x.shape}, and {y.shape} in JAX.")
    if call.is_made_up:  # Where JAX gives NaN, such an input is outside the step's domain.
        actual = [np.where(y != y, y, x) if (y != y).any() else x for x, y in zip(actual, expected)]
    errors = [error(x, y, bar) for x, y in zip(actual, expected)]
    if not (failing := {i for i, size in enumerate(errors) if size > bar.tolerance}):
        return {**comparison.before, **outcome[0]}, max(errors, default=0.0)
    if failing := comparison.unexplained(actual, expected, failing):
        i = min(failing)
        size = f" (error {errors[i]:.1e}, tolerance {bar.tolerance:.1e})" * bool(errors[i] < np.inf)
        worst = describe_worst(actual[i], expected[i])
        raise VerificationError(
            f"{comparison.names[i]} {worst}{size}.{comparison.first_departure(i)}"
        )
    # Both sides are right, so JAX goes on from where the package is.
    return {**comparison.before, **outcome[0], **{p: ours[0][p] for p in comparison.paths}}, None


def check(
    model: Model, steps: Mapping[str, Step], runs: Iterable[Iterable[Call]], tolerance: float | None
) -> Verification:
    """Compares each run of calls, starting each from a fresh state."""
    kinds = {step.coarsest_float for step in steps.values()}
    kind = "float16" if model._layout.uses_float16 else "float32"
    bar = BARS["bfloat16" if "bfloat16" in kinds else kind].within(tolerance)
    errors: list[float | None] = []
    started: set[str] = set()
    for calls in runs:
        model.reset()
        state: dict[Path, Any] = {}
        for number, call in enumerate(calls, 1):
            comparison = _Comparison(model, steps[call.function], call, state, bar)
            try:
                outcome = _compare(comparison, call.function not in started)
            except (VerificationError, RunError) as failure:
                overflows = model._runner.overflows
                cause = f" The first float16 overflow was in {overflows[0]}." if overflows else ""
                inputs = ", on inputs unlike the example" * call.is_made_up
                raise VerificationError(
                    f"The package differs from JAX at step {number} of {call.function!r}{inputs}: "
                    f"{failure}{cause}"
                ) from None
            if outcome is not None:
                state, size = outcome
                errors.append(size)
                started.add(call.function)
    largest = max((size for size in errors if size is not None), default=0.0)
    runner = model._runner
    return Verification(
        len(errors), largest, runner.backend, None, errors.count(None), runner.description
    )
