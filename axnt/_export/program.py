"""The functions of one package, ready for a target to lower."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np

from axnt._export.entry import unpacked
from axnt._export.graph.program import Graph, all_nodes, walk
from axnt._export.passes.compression import keep_codes
from axnt._export.passes.constants import store_constants
from axnt._export.passes.layers import recognise_layers
from axnt._export.passes.precision import narrow
from axnt._export.passes.rearranging import sink_rearrangements
from axnt._export.reading.sizes import size_limits
from axnt._export.refusals import refuse
from axnt._export.signature import (
    Constant,
    Function,
    Leaf,
    Path,
    Tensor,
    can_hold,
    checksum,
    dtype_advice,
    held,
    leaves_by_path,
    pack_default,
    show_path,
)
from axnt._export.step import Step
from axnt._export.step_graph import read_step

# A declared leaf of up to this many bytes stays state even if it is only read, for the app to set.
_SMALL_BYTES = 4096


@dataclasses.dataclass
class Stored:
    """A leaf of the state that the package holds.

    Attributes:
        dtype: What the graphs hold it in: float16, if it was narrowed.
        defaults: For each function that uses it, what that one starts from.
        writers: The functions that have to write it.
    """

    leaf: Leaf
    dtype: np.dtype
    defaults: dict[str, np.ndarray]
    writers: tuple[str, ...]


@dataclasses.dataclass
class Program:
    """Each graph maps `(*state, *inputs)` to `(*state, *outputs)`, with all of the state."""

    graphs: dict[str, Graph]
    functions: dict[str, Function]
    state: list[Stored]
    constants: list[Constant]
    uses_float16: bool
    weights: str | None

    def watching(self, function: str) -> "Program":
        """One function alone, whose outputs are its labelled values, as `value<label>`."""
        graph = self.graphs[function]
        found = (x for x in walk(graph.results) if x.label and can_hold(x.dtype))
        nodes = {f"value{x.label}": x for x in found}
        outputs = [Tensor(name, x.shape, x.dtype.name) for name, x in nodes.items()]
        results = [*graph.results[: len(self.state)], *nodes.values()]
        return dataclasses.replace(
            self,
            graphs={function: Graph(graph.parameters, results)},
            functions={function: dataclasses.replace(self.functions[function], outputs=outputs)},
        )


def _check_given(steps: Mapping[str, Step], given: Any) -> None:
    have = {show_path(path) for path in leaves_by_path(unpacked(given))}
    want = {show_path(path) for step in steps.values() for path in step.start}
    if have - want and want - have:
        raise ValueError(
            f"`state=` lacks {_listed(want - have)}, which would start from their defaults, while "
            f"no function uses its {_listed(have - want)}. Give the state at the level of nesting "
            "that the step has, or leave out what is not used."
        )


def _listed(names: set[str]) -> str:
    return ", ".join(map(repr, sorted(names)[:8])) + (" and more" if len(names) > 8 else "")


def _constant(path: Path, x: Any) -> Constant:
    is_kept = can_hold(x.dtype) and x.size * x.dtype.itemsize <= _SMALL_BYTES
    default = pack_default(held(x)) if is_kept else None
    return Constant(show_path(path), x.shape, str(x.dtype), path, default, checksum(x), is_kept)


def _is_state(path: Path, owners: Mapping[str, Step]) -> bool:
    """Whether the package has to hold a leaf as state, for the functions that have it."""
    starts = {name: step.start[path] for name, step in owners.items()}
    types = {name: f"{x.dtype}{list(x.shape)}" for name, x in starts.items()}
    if len(set(types.values())) > 1:
        raise ValueError(
            f"The functions disagree on state {show_path(path)!r}: {types}. Declare it alike."
        )
    first, *others = starts.values()
    if first.size == 0:
        return False
    if any(path in step.changed for step in owners.values()):
        return True
    if others and len(set(map(checksum, starts.values()))) > 1:
        return True
    is_declared = any(step.entry.is_boundary and path in step.used for step in owners.values())
    return is_declared and first.size * first.dtype.itemsize <= _SMALL_BYTES


def _sort_state(steps: Mapping[str, Step]) -> tuple[dict[Path, Tensor], list[Constant]]:
    state, constants = {}, []
    for path in sorted({path for step in steps.values() for path in step.start}):
        owners = {name: step for name, step in steps.items() if path in step.start}
        first = next(iter(owners.values())).start[path]
        if _is_state(path, owners):
            state[path] = Tensor.of(show_path(path), first, "State")
        else:
            constants.append(_constant(path, first))
    return state, constants


def _check_dtypes(graph: Graph) -> Graph:
    for node in all_nodes(graph):
        if node.dtype is not None and node.dtype.itemsize > 4 and not node.fixed:
            raise refuse(str(node.dtype), node.line, dtype_advice(node.dtype))
    return graph


def prepare(steps: Mapping[str, Step], given: Any, is_half: bool, weights: str | None) -> Program:
    _check_given(steps, given)
    tensors, constants = _sort_state(steps)
    graphs = []
    for step in steps.values():
        graph = _check_dtypes(read_step(step, tensors, weights))
        graph = sink_rearrangements(recognise_layers(graph, step.coarsest_float == "bfloat16"))
        graphs.append(keep_codes(graph, {}))  # Those two may have transposed a quantised weight.
    defaults = [
        {name: held(step.start[path]) for name, step in steps.items() if path in step.start}
        for path in tensors
    ]
    if is_half:
        graphs = narrow(graphs, [list(each.values()) for each in defaults])
    state = []
    for i, ((path, tensor), starts) in enumerate(zip(tensors.items(), defaults)):
        first, *others = starts.values()
        writers = [name for name, g in zip(steps, graphs) if g.results[i] is not g.parameters[i]]
        if any(x.tobytes() != first.tobytes() for x in others):
            writers = list(starts)  # As in JAX, whichever is called first fixes the value.
        leaf = Leaf(tensor.name, tensor.shape, tensor.dtype, path, pack_default(first))
        state.append(Stored(leaf, graphs[0].parameters[i].dtype, starts, tuple(writers)))
    return Program(
        {name: store_constants(graph) for name, graph in zip(steps, graphs)},
        {
            name: Function(step.entry.inputs, step.outputs, size_limits(step.entry.inputs))
            for name, step in steps.items()
        },
        state,
        constants,
        is_half or any(step.coarsest_float != "float32" for step in steps.values()),
        weights,
    )
