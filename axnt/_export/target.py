"""`export`, `export_functions`, `load` and `verify`, for any target.

An export traces each step (`entry`, `step`), reads it into a graph (`reading`), improves that
(`program`, `passes`), has the target write it, and runs what was written (`verification`).
"""

import abc
import contextlib
import dataclasses
import functools
import os
import tempfile
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

import numpy as np

from axnt._export.entry import EntryPoint
from axnt._export.graph.node import new_workspace
from axnt._export.model import Model, cast_safely
from axnt._export.probes import Call, example_runs
from axnt._export.program import Program, prepare
from axnt._export.report import Cost, Progress, Report, show_tensors
from axnt._export.step import Step
from axnt._export.step_graph import QUANTISATIONS
from axnt._export.verification import Verification, check
from axnt._names import tensor_names
from axnt._state.state import describe

PathLike = str | os.PathLike[str]
COMPUTE_UNITS = ("cpu_and_gpu", "cpu_only", "cpu_and_ne", "all")


class CannotRun(NotImplementedError):
    """Nothing on this machine can run the package."""


def _check_tolerance(tolerance: Any) -> None:
    if tolerance is not None and not (
        isinstance(tolerance, int | float) and 0 <= tolerance < np.inf
    ):
        raise ValueError(f"`tolerance` is a relative error such as 1e-3, not {tolerance!r}.")


def _compute_units(given: Any) -> str:
    name = str(getattr(given, "name", given or COMPUTE_UNITS[0])).lower()
    if name not in COMPUTE_UNITS:
        raise ValueError(f"`compute_units` is one of {COMPUTE_UNITS}, not {given!r}.")
    return name


@dataclasses.dataclass(frozen=True)
class Options:
    """The keywords of an export. `Target.export` describes them."""

    precision: Literal["float16"] | None = None
    weights: Literal["int8", "int4"] | None = None
    verify: bool = True
    tolerance: float | None = None
    state: Any = None
    compute_units: Any = None
    images: Sequence[str] | None = None
    author: str | None = None
    license: str | None = None
    description: str | None = None

    def __post_init__(self) -> None:
        if self.precision not in (None, "float16"):
            raise ValueError(
                f'`precision` is None, to follow JAX, or "float16", not {self.precision!r}.'
            )
        if not isinstance(self.weights, str | None) or self.weights not in (None, *QUANTISATIONS):
            raise ValueError(
                f'`weights` is None, "int8" or "int4", not {describe(self.weights)}. Pass an '
                "example argument of that name by position."
            )
        _check_tolerance(self.tolerance)
        _compute_units(self.compute_units)
        if self.images is not None and not isinstance(self.images, list | tuple):
            raise TypeError('`images` is a list of the names of inputs, such as `["frame"]`.')
        for name in ("author", "license", "description"):
            if not isinstance(getattr(self, name), str | None):
                raise TypeError(f"`{name}` is a string, not {getattr(self, name)!r}.")


@dataclasses.dataclass
class Written:
    costs: dict[str, Cost]
    state_bytes: dict[str, int]


@contextlib.contextmanager
def _replacing(target: Path) -> Iterator[Path]:
    """Gives a path in a scratch folder, which becomes `target` if the block succeeds."""
    target.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".axnt-", dir=target.parent) as scratch:
        new, old = Path(scratch, "new" + target.suffix), Path(scratch, "old")
        yield new
        try:
            if target.exists():
                target.rename(old)
            new.rename(target)
        except BaseException:
            if old.exists():
                old.rename(target)
            raise


class Target(abc.ABC):
    """`axnt.coreml` and `axnt.coreai` each have these four as functions, and the classes below."""

    _suffix: str

    @abc.abstractmethod
    def _is_package(self, path: Path) -> bool: ...

    def _check_entry(self, entry: EntryPoint) -> None:  # noqa: B027
        """Refuses inputs that the target cannot have, before the step is traced."""

    @abc.abstractmethod
    def _write(self, program: Program, path: Path, options: Options) -> Written: ...

    @abc.abstractmethod
    def _open(self, path: Path, backend: str | None, compute_units: str) -> Model:
        """Raises `CannotRun` if the package is intact, and yet cannot be run here."""

    def export(
        self,
        fn: Callable[..., Any],
        /,
        *args: Any,
        path: PathLike,
        precision: Literal["float16"] | None = None,
        weights: Literal["int8", "int4"] | None = None,
        verify: bool = True,
        tolerance: float | None = None,
        state: Any = None,
        compute_units: Any = None,
        images: Sequence[str] | None = None,
        author: str | None = None,
        license: str | None = None,
        description: str | None = None,
        **kwargs: Any,
    ) -> Report:
        """Saves a step as a stateful package, and checks it against JAX.

        From zero-filled state, the package computes what `fn` computes from None.

        Args:
            fn: An `@implicit` function or bound method, jitted or not; or, with `state`, any pure
                step. The arrays that it closes over, or holds in `self`, become weights.
            *args: Example arguments, without the state. Arrays and Python numbers become inputs.
            path: Where to save. If the export fails, it is left untouched.
            precision: None follows the JAX program. "float16" narrows weights, activations and
                stored state, and keeps in float32 what float16 would overflow or let drift.
            weights: "int8" or "int4" quantises the weights of products and embeddings.
            verify: Whether to run several steps in both JAX and the package, and compare them.
            tolerance: The relative error that verification allows, in place of its own.
            state: A state, packed or not, for the package to start from in place of the defaults.
            compute_units: Where a Mac verifies it, as for `load`.
            images: The names of uint8 inputs that the app passes as images.
            author: For the package's metadata.
            license: Likewise.
            description: Likewise.
            **kwargs: Example keyword arguments.

        Returns:
            A summary that prints well.

        Raises:
            UnsupportedError: If the step holds something that a package cannot.
            VerificationError: If the package computes something else.

        Example:
            ```python
            print(coreml.export(step, jnp.zeros(128), path="model.mlpackage"))
            ```
        """
        about = compute_units, images, author, license, description
        options = Options(precision, weights, verify, tolerance, state, *about)
        return self._export({"main": (fn, args, kwargs)}, path, options, takes_keywords=True)

    def export_functions(
        self, functions: Mapping[str, Sequence[Any]], /, *, path: PathLike, **options: Any
    ) -> Report:
        """Saves several steps as one package, in which they share their state and their weights.

        Args:
            functions: For each name, a tuple of the step and its example arguments.
            path: Where to save.
            **options: Any of those of `export`, from `precision` to `description`.

        Example:
            ```python
            coreml.export_functions(
                {"prefill": (prefill, tokens), "decode": (decode, token)}, path="model.mlpackage"
            )
            ```
        """
        if not functions:
            raise ValueError(
                '`functions` is empty. Give at least one, as in `{"main": (step, x)}`.'
            )
        calls: dict[str, Any] = {}
        for name, call in functions.items():
            if (valid := tensor_names([[name]])[0]) != name:
                raise ValueError(f"A package cannot name a function {name!r}. Use {valid!r}.")
            if not isinstance(call, tuple | list) or not call:
                raise TypeError(f"Function {name!r} must be a tuple: `(step, *example_arguments)`.")
            calls[name] = call[0], call[1:], {}
        return self._export(calls, path, Options(**options), takes_keywords=False)

    def _destination(self, path: PathLike) -> Path:
        target = Path(path).expanduser()
        if target.suffix != self._suffix:
            raise ValueError(
                f"A package's path ends in {self._suffix}, and {str(path)!r} does not."
            )
        if target.exists() and not self._is_package(target):
            raise FileExistsError(
                f"{target} exists and is not a package. Move it, or use another path."
            )
        return target.resolve()

    def _export(
        self, calls: Mapping[str, Any], path: PathLike, options: Options, takes_keywords: bool
    ) -> Report:
        target = self._destination(path)
        verification = Verification(reason="verify=False")
        with Progress() as progress, new_workspace(), _replacing(target) as draft:
            progress("tracing")
            entries = {name: EntryPoint(*call) for name, call in calls.items()}
            for entry in entries.values():
                self._check_entry(entry)
                _check_unhidden(entry.unset_parameters() if takes_keywords else (), options)
            steps = {name: Step(entry, options.state) for name, entry in entries.items()}
            progress("converting")
            program = prepare(steps, options.state, options.precision == "float16", options.weights)
            written = self._write(program, draft, options)
            if options.verify:
                progress("comparing the package with JAX")
                try:
                    model = self.load(draft, compute_units=options.compute_units)
                except CannotRun as error:
                    verification = Verification(reason=str(error))
                    warnings.warn(f"{target.name} is {verification}", stacklevel=3)
                else:
                    runs = example_runs(entries)
                    watch = functools.partial(self._watch, program, draft, options)
                    verification = check(model, steps, runs, options.tolerance, watch)
        return Report(
            target,
            sum(file.stat().st_size for file in target.rglob("*") if file.is_file()),
            {
                name: f"({show_tensors(each.inputs)}) -> ({show_tensors(each.outputs)})"
                for name, each in program.functions.items()
            },
            written.state_bytes,
            verification,
            written.costs,
        )

    def _watch(self, program: Program, beside: Path, options: Options, function: str) -> Model:
        path = beside.with_stem("watching")
        self._write(program.watching(function), path, options)
        return self.load(path, compute_units=options.compute_units)

    def load(
        self, path: PathLike, *, backend: str | None = None, compute_units: Any = None
    ) -> Model:
        """Opens an exported package.

        Args:
            path: The package.
            backend: For Core ML, "coreml" or "simulator". The default is Core ML on macOS 15 or
                later, and else the simulator.
            compute_units: Where a Mac may run it: "cpu_and_gpu" (the default), "cpu_only",
                "cpu_and_ne" or "all". A `coremltools.ComputeUnit` works too.

        Example:
            ```python
            model = coreml.load("model.mlpackage")
            y = model.predict({"x": x})["output"]
            ```
        """
        path = Path(path).expanduser()
        if not path.exists():
            raise FileNotFoundError(f"There is no package at {path}. Write one with `export`.")
        if not self._is_package(path):
            raise ValueError(f"{path} is not an {self._suffix}, or has lost some of its files.")
        return self._open(path, backend, _compute_units(compute_units))

    def verify(
        self,
        fn: Callable[..., Any],
        path: PathLike,
        inputs: Iterable[Any],
        *,
        function: str | None = None,
        state: Any = None,
        tolerance: float | None = None,
        compute_units: Any = None,
    ) -> Verification:
        """Checks a package against a step, on your own sequence of inputs.

        Args:
            fn: The step that was exported. If that was with `weights=`, it is quantised alike.
            path: The package.
            inputs: For each step, its only argument, a tuple of its arguments, or a dict of them
                by parameter name.
            function: The package's entry point, if it has several.
            state: What JAX starts from, if the package was exported with a `state`.
            tolerance: The relative error to allow, in place of the default.
            compute_units: As for `load`.

        Returns:
            What was found. It is false if nothing here can run the package.

        Raises:
            VerificationError: At the first output or state that differs.
        """
        _check_tolerance(tolerance)
        calls = [
            ((), dict(x)) if isinstance(x, Mapping) else (x if type(x) is tuple else (x,), {})
            for x in inputs
        ]
        if not calls:
            raise ValueError(
                "`inputs` is empty, so nothing would be compared. Give at least one step."
            )
        entry = EntryPoint(fn, *calls[0])
        try:
            model = self.load(path, compute_units=compute_units)
        except CannotRun as error:
            return Verification(reason=str(error))
        name = model._function(function)

        def typed(call: Any) -> list[Any]:
            pairs = zip(entry.inputs_of(*call), entry.inputs)
            return [cast_safely("Input", tensor, x) for x, tensor in pairs]

        run = [Call(name, typed(call)) for call in calls]
        with new_workspace():
            return check(model, {name: Step(entry, state)}, [run], tolerance)


def _check_unhidden(parameters: Iterable[str], options: Options) -> None:
    """An option could be meant for the step, which would then keep its default in silence."""
    for name in sorted(set(parameters) - {"precision", "verify", "state"}):
        if name in vars(options) and getattr(options, name) is not None:
            raise TypeError(
                f"`{name}` is an option of `export`, and a parameter of the step too. Pass the "
                "step's by position, or bind it with `functools.partial`."
            )
