"""Reads a traced step into a graph, with its weights as named, and perhaps quantised, constants."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from axnt._export.graph.node import FLOAT32, Node, apply, cast, constant, once, parameter, reshape
from axnt._export.graph.program import Graph, value_of, walk
from axnt._export.graph.shapes import concat, cut
from axnt._export.passes.compression import dequantise, keep_codes, product_weights, with_dtype
from axnt._export.passes.loops import simplify_loops
from axnt._export.quantised import Quantised, quantise_array
from axnt._export.reading.complex import Complex, Value
from axnt._export.reading.operations import BFLOAT16_MANTISSA
from axnt._export.reading.stablehlo import read
from axnt._export.signature import Path, Tensor, check_dtype, held, show_path
from axnt._export.step import Step
from axnt._export.weight_names import identity, weight_paths

# For each `weights=`: the bits of a code, and how many codes share a scale.
QUANTISATIONS = {"int8": (8, None), "int4": (4, 32)}
_SMALLEST_WEIGHT = 16  # A smaller array is treated as the numbers in the program are.
_SMALLEST_QUANTISED = 1024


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


def _in_nibbles(codes: np.ndarray, name: Sequence[str] | None) -> Node:
    """Holds 4-bit codes two to a byte until they are written. For SmolLM2 that saves 67 MB."""
    first, second = codes.reshape(2, -1)
    pairs = _weight(first << 4 | second & 15, name)
    halves = [apply("shift_right_signed", x, 4) for x in (pairs, apply("shift_left", pairs, 4))]
    return reshape(concat(halves, 0), codes.shape)


def _compressed(weight: Node, axis: int, weights: str) -> Node:
    bits, block = QUANTISATIONS[weights]
    codes, scales = quantise_array(weight.attrs["value"], bits, block, axis)
    name = weight.attrs["name"]
    hold = _in_nibbles if bits == 4 and codes.size % 2 == 0 else _weight
    return dequantise(hold(codes, name), _weight(scales, name and (*name, "scales")))


def _as_quantised(compressed: Node, bits: int, dtype: np.dtype) -> Quantised:
    codes, scales = (jnp.asarray(value_of(x)) for x in compressed.inputs[:2])
    return Quantised(codes, scales, bits, dtype)


def _quantise(
    step: Step, graph: Graph, sources: Mapping[Node, int], weights: str
) -> dict[Node, Node]:
    """Gives what replaces each weight, and has JAX's side of the step use the same."""
    bits, _ = QUANTISATIONS[weights]
    replaced = {}
    for node, axis in product_weights(graph).items():
        if node in sources and node.size >= _SMALLEST_QUANTISED:
            key = node, axis, weights
            compressed = once(key, functools.partial(_compressed, *key))
            replaced[node] = with_dtype(
                compressed, node.dtype if node.dtype.kind == "f" else FLOAT32
            )
            step.quantised[sources[node]] = functools.partial(
                _as_quantised, compressed, bits, node.dtype
            )
    return replaced


def read_step(step: Step, state: Mapping[Path, Tensor], weights: str | None) -> Graph:
    """The step over `(*state, *inputs)`. Its other leaves of state become weights."""
    parameters = [
        parameter(x.held_shape, x.held_dtype) for x in (*state.values(), *step.entry.inputs)
    ]
    given, paths = dict(zip(state, parameters)), weight_paths(step.entry.owners)
    arguments: list[Value] = []
    sources: dict[Node, int] = {}

    def add_weight(x: Any, path: Path | None) -> None:
        check_dtype(
            f"State {show_path(path)!r}" if path else f"A weight of shape {x.shape}", x.dtype
        )
        array = np.asarray(x) if x.dtype == jnp.bfloat16 else held(x)  # That one is cast lazily.
        node = _weight(array, [name for _, name in path] if path else paths.get(identity(array)))
        if node.shape == x.shape:
            sources[node] = len(arguments)
        arguments.append(
            _as_value(cast(node, FLOAT32) if x.dtype == jnp.bfloat16 else node, x.dtype)
        )

    for x in step.weights:
        add_weight(x, None)
    for path, x in step.start.items():
        if path in given:
            arguments.append(_as_value(given[path], x.dtype))
        elif path in step.used:
            add_weight(x, path)
        else:
            arguments.append(parameter((), bool))  # It only passes through, whatever its dtype.
    arguments += map(_as_value, parameters[len(state) :], (x.dtype for x in step.entry.input_types))

    results = list(zip(read(step.jaxpr, arguments), (x.dtype for x in step.jaxpr.out_avals)))
    new = {path: _as_node(*x) for path, x in zip(step.start, results) if path in step.changed}
    outputs = [_as_node(*x) for x in results[len(step.start) :]]
    graph = Graph(parameters, [*(new.get(path, x) for path, x in given.items()), *outputs])
    graph = simplify_loops(graph)
    step.graph = keep_codes(graph, _quantise(step, graph, sources, weights) if weights else {})
    for number, node in enumerate(walk(step.graph.results, lambda x: x.fixed)):
        node.label = None if node.fixed else f"_{number}_{node.op}"
    return step.graph
