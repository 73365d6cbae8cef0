"""A traced step: its flat jaxpr, its weights, its graph, and what JAX computes for it."""

import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Var, jaxprs_in_params

from axnt._export import inlining
from axnt._export.entry import EntryPoint
from axnt._export.graph.node import Node, apply, cast, constant, once, parameter, reshape
from axnt._export.graph.program import Graph, value_of, walk
from axnt._export.graph.shapes import concat, cut
from axnt._export.passes.compression import dequantise, keep_codes, product_weights, with_dtype
from axnt._export.passes.loops import simplify_loops
from axnt._export.quantised import Quantised, quantise_array
from axnt._export.reading.complex import Complex, Value
from axnt._export.reading.operations import BFLOAT16_MANTISSA
from axnt._export.reading.stablehlo import read
from axnt._export.refusals import UnsupportedError
from axnt._export.signature import Path, Tensor, can_hold, held, leaves_by_path, show_path
from axnt._export.weight_names import identity, weight_paths
from axnt._state.slots import struct_of
from axnt._state.state import describe
from axnt._tracing.jax_internals import Jaxpr
from axnt.quax._value import plain

# For each `weights=`: the bits of a code, and how many codes share a scale.
QUANTISATIONS = {"int8": (8, None), "int4": (4, 32)}
_SMALLEST_WEIGHT = 16  # A smaller array is treated as the numbers in the program are.
_SMALLEST_QUANTISED = 1024
_MOST_TURNS = 1000


def _equations(jaxpr: Jaxpr) -> Iterator[Any]:
    for eqn in jaxpr.eqns:
        yield eqn
        for inner in jaxprs_in_params(eqn.params):
            yield from _equations(inner)


def _weight(array: np.ndarray, path: Sequence[str] | None) -> Node:
    if array.size < _SMALLEST_WEIGHT:
        return constant(array)
    node = functools.partial(Node, "weight", (), array.shape, array.dtype)
    return once(identity(array), lambda: node(value=array, name=path and tuple(path)))


def _as_value(x: Node, dtype: Any) -> Value:
    if not jnp.issubdtype(dtype, jnp.complexfloating):
        return x
    return Complex(*(reshape(cut(x, x.ndim - 1, i, i + 1), x.shape[:-1]) for i in (0, 1)))


def _as_node(x: Value, dtype: Any) -> Node:
    if isinstance(x, Complex):
        return concat([reshape(part, (*x.shape, 1)) for part in (x.real, x.imag)], len(x.shape))
    is_unrounded = dtype == jnp.bfloat16 and x.op not in ("round_mantissa", "parameter")
    return apply("round_mantissa", x, bits=BFLOAT16_MANTISSA) if is_unrounded else x


class Step:
    """`jaxpr` maps `(*weights, *start, *inputs)` to `(*start, *outputs)`.

    Attributes:
        changed: The leaves of the state that it may change.
        used: Those that it reads or changes.
        graph: What `read_graph` gave, against which a package's values can be compared.
    """

    def __init__(self, entry: EntryPoint, given: Any) -> None:
        self.entry, self._state = entry, entry.start(given)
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
        before = self.jaxpr.invars[len(self.weights) :]
        after = self.jaxpr.outvars
        self.changed = {path for path, old, new in zip(self.start, before, after) if new is not old}
        operands = [x for eqn in self.jaxpr.eqns for x in eqn.invars]
        operands += [x for i, x in enumerate(after) if i >= len(self.start) or x is not before[i]]
        needed = {x for x in operands if isinstance(x, Var)}
        self.used = self.changed | {path for path, x in zip(self.start, before) if x in needed}
        self.graph = Graph((), ())
        self._quantised: dict[int, Quantised] = {}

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
        moves = ("transpose", "reshape", "squeeze", "slice", "gather", "broadcast_in_dim")
        results = (
            x for e in _equations(self.jaxpr) if e.primitive.name not in moves for x in e.outvars
        )
        dtypes = {str(getattr(x.aval, "dtype", "")) for x in results}
        return next((name for name in ("bfloat16", "float16") if name in dtypes), "float32")

    def read_graph(self, state: Mapping[Path, Tensor], weights: str | None) -> Graph:
        """The step over `(*state, *inputs)`. Its other leaves of state become weights."""
        tensors = [*state.values(), *self.entry.inputs]
        parameters = [parameter(x.held_shape, x.held_dtype) for x in tensors]
        given = dict(zip(state, parameters))
        paths = weight_paths(self.entry.owners)
        sources: dict[Node, int] = {}

        def argument(position: int, x: Any, path: Path | None) -> Node:
            if path in given:
                return given[path]
            if path is not None and path not in self.used:
                return parameter((), bool)  # It only passes through, whatever its dtype.
            if not can_hold(x.dtype):
                name = show_path(path) if path else "/".join(paths.get(identity(x), ["?"]))
                Tensor.of(name, x, "Weight")
            array = np.asarray(x) if x.dtype == jnp.bfloat16 else held(x)
            node = _weight(array, [n for _, n in path] if path else paths.get(identity(array)))
            sources[node] = position
            return cast(node, np.float32) if x.dtype == jnp.bfloat16 else node

        arrays = [*((x, None) for x in self.weights), *((x, p) for p, x in self.start.items())]
        nodes = [argument(i, *each) for i, each in enumerate(arrays)] + parameters[len(state) :]
        is_unused = [
            path not in given and path is not None and path not in self.used for _, path in arrays
        ]
        dtypes = [bool if unused else x.dtype for x, unused in zip(self.jaxpr.in_avals, is_unused)]
        dtypes += [x.dtype for x in self.entry.input_types]
        values = read(self.jaxpr, list(map(_as_value, nodes, dtypes)))
        results = list(zip(values, (x.dtype for x in self.jaxpr.out_avals)))
        new = {p: _as_node(*each) for p, each in zip(self.start, results) if p in self.changed}
        outputs = [_as_node(*each) for each in results[len(self.start) :]]
        graph = simplify_loops(
            Graph(parameters, [*(new.get(p, x) for p, x in given.items()), *outputs])
        )
        replaced = self._quantise(graph, sources, weights) if weights else {}
        self.graph = keep_codes(graph, replaced)
        for number, node in enumerate(walk(self.graph.results, lambda x: x.fixed)):
            node.label = None if node.fixed else f"_{number}_{node.op}"
        return self.graph

    def _quantise(
        self, graph: Graph, sources: Mapping[Node, int], weights: str
    ) -> dict[Node, Node]:
        replaced = {}
        for node, axis in product_weights(graph).items():
            if node.size >= _SMALLEST_QUANTISED and node.shape == self._array(sources[node]).shape:
                compressed = once(
                    (node, axis, weights), functools.partial(_compressed, node, axis, weights)
                )
                replaced[node] = with_dtype(
                    compressed, np.float32 if node.dtype == jnp.bfloat16 else node.dtype
                )
                codes, scales = (jnp.asarray(value_of(x)) for x in compressed.inputs[:2])
                bits, _ = QUANTISATIONS[weights]
                self._quantised[sources[node]] = Quantised(codes, scales, bits, node.dtype)
        return replaced

    def _array(self, position: int) -> Any:
        return [*self.weights, *self.start.values()][position]

    @functools.cached_property
    def constants(self) -> dict[int, Any]:
        """JAX's arguments that never change, by position."""
        return jax.device_put(dict(enumerate(self.weights)) | self._quantised)

    @functools.cached_property
    def _compiled(self) -> Any:
        def run(arguments: list[Any], most_turns: Any) -> Any:
            return inlining.run_with_limit(self.jaxpr, list(map(plain, arguments)), most_turns)

        return jax.jit(run)

    def in_jax(
        self,
        constants: Mapping[int, Any],
        state: Mapping[Path, Any],
        inputs: Sequence[Any],
        is_made_up: bool = True,
    ) -> tuple[dict[Path, Any], list[Any]] | None:
        """The new state and the outputs, or None if a loop does not end on made-up inputs."""
        current = [state.get(path, default) for path, default in self.start.items()]
        arguments = [constants.get(i, x) for i, x in enumerate([*self.weights, *current, *inputs])]
        results, ended = self._compiled(arguments, _MOST_TURNS if is_made_up else 2**31 - 1)
        new = {
            p: x if p in self.changed else old for p, x, old in zip(self.start, results, current)
        }
        return (new, results[len(self.start) :]) if ended else None


def _compressed(weight: Node, axis: int, weights: str) -> Node:
    codes, scales = quantise_array(weight.attrs["value"], *QUANTISATIONS[weights], axis)
    name = weight.attrs["name"]
    return dequantise(_weight(codes, name), _weight(scales, name and (*name, "scales")))
