"""A traced step: its flat jaxpr, its weights, and what it does with each leaf of the state."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Var

from axnt._export import inlining
from axnt._export.entry import EntryPoint
from axnt._export.expanded import MOVES
from axnt._export.graph.program import Graph
from axnt._export.quantised import Quantised
from axnt._export.refusals import UnsupportedError
from axnt._export.signature import Path, Tensor, leaves_by_path
from axnt._state.slots import struct_of
from axnt._state.state import describe


class Step:
    """`jaxpr` maps `(*weights, *start, *inputs)` to `(*start, *outputs)`.

    Attributes:
        changed: The leaves of the state that it may change.
        used: Those that it reads or changes.
        graph: Once it has been read, its graph.
        quantised: Makes each argument of `jaxpr` that `weights=` has replaced, by position.
    """

    def __init__(self, entry: EntryPoint, given: Any) -> None:
        self.entry, self.given, self._state = entry, given, entry.start(given)
        self.start = leaves_by_path(self._state)
        structs = [struct_of(x) for x in self.start.values()]
        jaxpr = jax.make_jaxpr(self._flat)(structs, *entry.input_types)
        self.jaxpr, self.weights = inlining.inline(jaxpr)
        if any(isinstance(x, jax.Ref) for x in self.weights):
            raise UnsupportedError(
                "The step closes over a `jax.Ref`, which is state that a package would not keep. "
                "Declare it with `@restores`, or pass it in `state=` as an array."
            )
        results = self.jaxpr.out_avals[len(self.start) :]
        self.outputs = [Tensor.of(n, x, "Output") for n, x in zip(entry.output_names, results)]
        self.changed, self.used = self._usage()
        self.graph: Graph | None = None
        self.quantised: dict[int, Callable[[], Quantised]] = {}

    def _usage(self) -> tuple[set[Path], set[Path]]:
        before = dict(zip(self.start, self.jaxpr.invars[len(self.weights) :]))
        after = dict(zip(self.start, self.jaxpr.outvars))
        changed = {path for path in before if after[path] is not before[path]}
        operands = [x for eqn in self.jaxpr.eqns for x in eqn.invars]
        operands += [*(after[path] for path in changed), *self.jaxpr.outvars[len(before) :]]
        needed = {x for x in operands if isinstance(x, Var)}
        return changed, changed | {path for path, x in before.items() if x in needed}

    def _flat(self, arrays: Sequence[Any], *inputs: Any) -> list[Any]:
        leaves, structure = jax.tree.flatten(self._state)
        traced = iter(arrays)
        state = structure.unflatten(next(traced) if hasattr(x, "dtype") else x for x in leaves)
        new, outputs = self.entry(state, *inputs)
        after = {path: jnp.asarray(x) for path, x in leaves_by_path(new).items()}
        types = [[(x.shape, x.dtype) for x in each] for each in (arrays, after.values())]
        if jax.tree.structure(new) != structure or types[0] != types[1]:
            raise TypeError(
                f"The step is given the state {describe(state)}, and returns {describe(new)}. A "
                "package's state keeps its structure, shapes and dtypes: make `state=` match."
            )
        return [*after.values(), *outputs]

    @functools.cached_property
    def coarsest_float(self) -> str:
        """The least precise dtype that the program computes in. Moving one does not count."""
        results = (
            x
            for e in inlining.equations(self.jaxpr)
            if e.primitive.name not in MOVES
            for x in e.outvars
        )
        dtypes = {str(getattr(x.aval, "dtype", "")) for x in results}
        return next((name for name in ("bfloat16", "float16") if name in dtypes), "float32")
