"""Runs the same steps in JAX and in a saved package, and compares outputs and state."""

import dataclasses
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from axnt.coreml._entry import EntryPoint
from axnt.coreml._layout import leaves_by_path, path_key
from axnt.coreml._package import PathLike
from axnt.coreml._runtime import Model, load
from axnt.coreml._simulator import SimulationError, UnsupportedOps

# An element may be off by `relative * (largest in its tensor) + absolute`.
_TOLERANCES = {"float32": (1e-4, 1e-6), "float16": (2e-2, 1e-3)}
_MASK = 1e9  # Values this large are masks, and say nothing of their tensor's scale.
_ROUNDS = 4

Step = tuple[str, EntryPoint, Sequence[Any]]


class VerificationError(RuntimeError):
    """The package does not compute what the JAX function computes."""


@dataclasses.dataclass(frozen=True)
class Verification:
    """What a check found. It is true only if the package was run, and matched.

    Attributes:
        steps: How many steps were compared.
        largest_error: The largest difference, relative to the largest value of its tensor.
        backend: What ran the package.
        reason: Why the package is unverified, if it is.
    """

    steps: int = 0
    largest_error: float | None = None
    backend: str | None = None
    reason: str | None = None

    def __bool__(self) -> bool:
        return self.reason is None

    def __str__(self) -> str:
        if not self:
            return f"unverified: {self.reason}"
        where = "simulated" if self.backend == "simulator" else "run by Core ML"
        return (
            f"matches JAX over {self.steps} steps ({where}), largest error {self.largest_error:.1e}"
        )


def _compare(what: str, actual: np.ndarray, expected: Any, tolerance: tuple[float, float]) -> float:
    expected = np.asarray(expected)
    if actual.shape != expected.shape:
        raise VerificationError(f"{what} has shape {actual.shape}, and {expected.shape} in JAX.")
    wrong, error = actual != expected, 0.0
    if expected.dtype.kind == "f" and wrong.any():
        relative, absolute = tolerance
        ours, theirs = actual[wrong].astype(np.float64), expected[wrong].astype(np.float64)
        sizes = np.abs(expected.astype(np.float32, copy=False))
        scale = np.maximum(sizes.max(initial=0, where=sizes < _MASK), np.abs(theirs))
        with np.errstate(invalid="ignore"):
            errors = np.abs(ours - theirs) / (scale + absolute / relative)
        errors[np.isnan(ours) & np.isnan(theirs)] = 0
        wrong = np.array(wrong)
        wrong[wrong.copy()] = ~(errors <= relative)
        error = float(errors.max())
    if wrong.any():
        index = tuple(map(int, np.argwhere(wrong)[0]))
        raise VerificationError(
            f"{what} is {actual[index]} in the package and {expected[index]} in JAX, at index "
            f"{list(index)} ({wrong.sum()} of {wrong.size} elements differ)."
        )
    return error


def _run(model: Model, steps: Iterable[Step], state: Any) -> Iterator[float]:
    """Gives the largest error of each step."""
    layout = model._layout
    tolerance = _TOLERANCES["float16" if layout.uses_float16 else "float32"]
    overflow = None
    state = jax.tree.map(jnp.copy, state)  # The step may donate it.
    model.reset()
    for number, (function, entry, inputs) in enumerate(steps, 1):
        try:
            actual = model.predict(dict(zip(entry.input_names, inputs)), function)
            overflow = overflow or next(iter(model._runner.overflows), None)
            state, outputs = entry(
                state, *map(jnp.array, inputs, [t.dtype for t in entry.input_types])
            )
            if list(actual) != entry.output_names:
                raise VerificationError(f"it gives {list(actual)}, and JAX {entry.output_names}.")
            pairs = [(f"output {n!r}", actual[n], x) for n, x in zip(entry.output_names, outputs)]
            stored = dict(zip(map(path_key, layout.leaves), model._leaves()))
            for path, expected in leaves_by_path(entry.start(state)).items():
                what = f"state {'/'.join(name for _, name in path)!r}"
                if path not in stored:
                    raise VerificationError(f"it lacks {what}.")
                pairs.append((what, stored[path], expected))
            yield max((_compare(*pair, tolerance) for pair in pairs), default=0.0)
        except (VerificationError, SimulationError) as error:
            cause = f" The first float16 overflow was in {overflow}." if overflow else ""
            raise VerificationError(
                f"The package differs from JAX at step {number} of {function!r}: {error}{cause}"
            ) from None


def check(
    path: PathLike, runs: Callable[[Model], Iterable[Iterable[Step]]], state: Any
) -> Verification:
    """Compares each run of steps, starting each from a fresh state."""
    try:
        model = load(path)
    except UnsupportedOps as error:
        return Verification(reason=str(error))
    errors = [error for steps in runs(model) for error in _run(model, steps, state)]
    return Verification(len(errors), max(errors), model.backend)


def _vary(example: Any, struct: Any, generator: np.random.Generator, keep: bool) -> np.ndarray:
    """Floats are varied, as zeros would hide most faults. Integers may be indices, and are not."""
    if isinstance(example, jax.ShapeDtypeStruct):
        example = np.zeros(struct.shape)
    array = np.asarray(example, struct.dtype)
    if not jnp.issubdtype(array.dtype, jnp.floating) or (keep and array.any()):
        return array
    factor = generator.uniform(0.5, 1, array.shape)
    return np.asarray(
        array * factor if array.any() else generator.normal(size=array.shape), array.dtype
    )


def example_runs(entries: Mapping[str, EntryPoint]) -> list[list[Step]]:
    """All functions in turn for several rounds, and then each later one as the first call."""
    generator = np.random.default_rng(0)

    def step(name: str, keep: bool) -> Step:
        entry = entries[name]
        pairs = zip(entry.examples, entry.input_types)
        return name, entry, [_vary(example, struct, generator, keep) for example, struct in pairs]

    rounds = [step(name, i == 0) for i in range(_ROUNDS) for name in entries]
    return [rounds, *([step(name, True)] for name in list(entries)[1:])]


def verify(
    fn: Callable[..., Any],
    path: PathLike,
    inputs: Iterable[Any],
    *,
    function: str | None = None,
    state: Any = None,
) -> Verification:
    """Checks a package against a step, on your own sequence of inputs.

    Args:
        fn: The step that was exported.
        path: The .mlpackage.
        inputs: For each step, its only argument, a tuple of its arguments, or a dict of them by
            parameter name.
        function: The package's entry point, if it has several.
        state: What JAX starts from, if the package was exported with a `state`.

    Returns:
        What was found. It is false if the simulator cannot run the package.

    Raises:
        VerificationError: At the first output or state that differs.
    """
    calls = [
        ((), dict(x)) if isinstance(x, Mapping) else (x if type(x) is tuple else (x,), {})
        for x in inputs
    ]
    if not calls:
        raise ValueError("`inputs` is empty, so nothing would be compared. Give at least one step.")
    entry = EntryPoint(fn, *calls[0])

    def runs(model: Model) -> list[list[Step]]:
        return [[(model._function(function), entry, entry.inputs_of(*call)) for call in calls]]

    return check(path, runs, state)
