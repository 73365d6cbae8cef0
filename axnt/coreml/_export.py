"""`export` and `export_functions`: trace, lay out the state, convert, verify, save."""

import math
import warnings
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

from axnt._names import tensor_names
from axnt.coreml import _mil, _program
from axnt.coreml._entry import EntryPoint
from axnt.coreml._layout import Layout, plan_state
from axnt.coreml._limits import uses_float16
from axnt.coreml._package import PathLike, destination, replacing, write_layout
from axnt.coreml._report import Progress, Report, show_tensors
from axnt.coreml._tools import quiet
from axnt.coreml._verify import Verification, check, example_runs

Precision = Literal["float16"] | None


def _write(
    entries: Mapping[str, EntryPoint], state: Any, half: bool, path: Path, progress: Progress
) -> Layout:
    starts = {name: entry.start(state) for name, entry in entries.items()}
    traced = {name: _program.trace(entry, starts[name]) for name, entry in entries.items()}
    functions = {name: function for name, (_, function) in traced.items()}
    taken = {t.name for each in functions.values() for t in (*each.inputs, *each.outputs)}
    has_float16 = half or any(uses_float16(jaxpr) for jaxpr, _ in traced.values())
    layout = Layout(plan_state(starts, taken, half), functions, has_float16)
    programs = {
        name: _program.encode(*traced[name], starts[name], layout.leaves, half) for name in entries
    }
    is_single = list(entries) == ["main"]
    parts = {name: path.with_name(f"part{i}.mlpackage") for i, name in enumerate(entries)}
    with quiet():
        for name, part in parts.items():
            progress(f"converting {name}")
            target = path if is_single else part
            _mil.convert(programs.pop(name), functions[name], layout.state_shapes(), target)
        if not is_single:
            progress("sharing weights between the functions")
            _mil.merge(parts, path)
    write_layout(path, layout)
    return layout


def _export(
    calls: Mapping[str, tuple[Any, Sequence[Any], dict[str, Any]]],
    path: PathLike,
    precision: Precision,
    verify: bool,
    state: Any,
) -> Report:
    if precision not in (None, "float16"):
        raise ValueError(f'`precision` is None, to follow JAX, or "float16", not {precision!r}.')
    target = destination(path)
    verification = Verification(reason="verify=False")
    with Progress() as progress, replacing(target) as draft:
        progress("tracing")
        entries = {name: EntryPoint(*call) for name, call in calls.items()}
        layout = _write(entries, state, precision == "float16", draft, progress)
        if verify:
            progress("comparing the package with JAX")
            verification = check(draft, lambda _: example_runs(entries), state)
    if verify and not verification:
        warnings.warn(f"{target.name} is {verification}", stacklevel=3)
    return Report(
        target,
        sum(file.stat().st_size for file in target.rglob("*") if file.is_file()),
        {
            name: f"({show_tensors(each.inputs)}) -> ({show_tensors(each.outputs)})"
            for name, each in layout.functions.items()
        },
        {leaf.name: 2 * len(leaf.tensors) * math.prod(leaf.shape) for leaf in layout.leaves},
        verification,
    )


def export(
    fn: Callable[..., Any],
    /,
    *args: Any,
    path: PathLike,
    precision: Precision = None,
    verify: bool = True,
    state: Any = None,
    **kwargs: Any,
) -> Report:
    """Saves a step as a stateful Core ML package, and checks it against JAX.

    From a zero `make_state()`, the package computes what `fn` computes from None.

    Args:
        fn: An `@implicit` function or bound method, jitted or not. The arrays that it closes
            over, or holds in `self`, become weights.
        *args: Example arguments, without the state. Arrays and Python numbers become inputs.
        path: Where to save, ending in `.mlpackage`. If the export fails, it is left untouched.
        precision: None follows the JAX program. "float16" makes weights, compute and float state
            float16, while integers stay exact and sums of squares stay float32.
        verify: Whether to run several steps in both JAX and the package, and compare them.
        state: A state, packed or not, for the package to start from in place of the defaults.
        **kwargs: Example keyword arguments.

    Returns:
        A summary that prints well.

    Raises:
        ValueError: If the step holds something that Core ML cannot.
        VerificationError: If the package computes something else.

    Example:
        ```python
        print(coreml.export(step, jnp.zeros(128), path="model.mlpackage"))
        ```
    """
    return _export({"main": (fn, args, kwargs)}, path, precision, verify, state)


def export_functions(
    functions: Mapping[str, Sequence[Any]],
    /,
    *,
    path: PathLike,
    precision: Precision = None,
    verify: bool = True,
    state: Any = None,
) -> Report:
    """Saves several steps as one package, in which they share their state and their weights.

    Args:
        functions: For each name, a tuple of the step and its example arguments.
        path: As for [`export`][axnt.coreml.export].
        precision: Likewise.
        verify: Likewise.
        state: Likewise.

    Example:
        ```python
        coreml.export_functions(
            {"prefill": (prefill, tokens), "decode": (decode, token)}, path="model.mlpackage"
        )
        ```
    """
    if not functions:
        raise ValueError('`functions` is empty. Give at least one, as in `{"main": (step, x)}`.')
    for name, call in functions.items():
        if (valid := tensor_names([[name]])[0]) != name:
            raise ValueError(f"Core ML cannot name a function {name!r}. Use {valid!r}.")
        if not isinstance(call, tuple | list) or not call:
            raise TypeError(f"Function {name!r} must be a tuple: `(step, *example_arguments)`.")
    calls = {name: (fn, args, {}) for name, (fn, *args) in functions.items()}  # type: ignore[var-annotated]
    return _export(calls, path, precision, verify, state)
