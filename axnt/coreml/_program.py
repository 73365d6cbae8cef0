"""Turns an entry point into a JAX program over the package's float16 state tensors."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from axnt._state.state import State
from axnt.coreml._encodings import ENCODINGS
from axnt.coreml._entry import EntryPoint
from axnt.coreml._half import Half, halve
from axnt.coreml._layout import Function, Leaf, Tensor, leaves_by_path, path_key
from axnt.coreml._limits import check_program, check_tensor
from axnt.coreml._rewrites import rewrite
from axnt.quax import _jax
from axnt.quax._interpreter import Interpreter
from axnt.quax._value import plain


class Program(NamedTuple):
    """`jaxpr` maps `(*weights, *states, *inputs)` to `(*states, *outputs)`."""

    jaxpr: _jax.Jaxpr
    weights: list[Any]
    states: list[str]


def _tensors(names: Sequence[str], avals: Sequence[Any]) -> list[Tensor]:
    return [Tensor(name, aval.shape, str(aval.dtype)) for name, aval in zip(names, avals)]


def trace(entry: EntryPoint, start: State) -> tuple[_jax.Jaxpr, Function]:
    """The step over flat arrays, `(*state, *inputs) -> (*state, *outputs)`, and its signature."""
    jaxpr = rewrite(jax.make_jaxpr(entry)(start, *entry.input_types))
    outputs = jaxpr.out_avals[len(jax.tree.leaves(start)) :]
    for name, aval in zip(entry.output_names, outputs):
        check_tensor(f"Output {name!r}", aval)
    inputs = _tensors(entry.input_names, entry.input_types)
    return jaxpr, Function(inputs, _tensors(entry.output_names, outputs))


def _load(leaf: Leaf, tensors: dict[str, Any], default: Any) -> Any:
    value = ENCODINGS[leaf.encoding].decode([tensors[name] for name in leaf.tensors])
    value = value.reshape(leaf.shape)
    if leaf.flag and (default := np.asarray(default)).any():
        if (default == default.flat[0]).all():
            default = default.flat[0]  # A filled cache need not be stored in the package.
        with np.errstate(over="ignore"):
            default = default.astype(value.dtype)
        value = jnp.where(tensors[leaf.flag][0] > 0, value, default)
    is_halved = leaf.encoding == "float16" and leaf.dtype == "float32"
    return Half(value) if is_halved else value.astype(leaf.dtype)


def encode(
    jaxpr: _jax.Jaxpr, function: Function, start: State, leaves: Sequence[Leaf], half: bool
) -> Program:
    """Wraps a traced step in the decoding and encoding of the state that it uses."""
    check_program(jaxpr)
    by_path = {path_key(leaf): leaf for leaf in leaves}
    used = [(by_path[path], default) for path, default in leaves_by_path(start).items()]
    shapes = {name: leaf.stored_shape for leaf, _ in used for name in leaf.tensors}
    flags = {leaf.flag: (1,) for leaf, _ in used if leaf.flag}
    shapes |= flags
    body, weights = _jax.consts_as_inputs(jaxpr)
    narrow = halve if half else lambda x: x
    weights = [narrow(x) for x in weights]

    def step(stored: Sequence[Any], inputs: Sequence[Any]) -> list[Any]:
        tensors = dict(zip(shapes, stored))
        state = [_load(leaf, tensors, default) for leaf, default in used]
        inputs = [narrow(x.astype(each.dtype)) for x, each in zip(inputs, function.inputs)]
        results, _ = Interpreter.run(body, [*weights, *state, *inputs])
        for (leaf, _), value in zip(used, results):
            value = value.array if isinstance(value, Half) else jnp.asarray(value)
            parts = ENCODINGS[leaf.encoding].encode(value.reshape(leaf.stored_shape))
            tensors.update(zip(leaf.tensors, parts))
        tensors.update({flag: jnp.ones(1, jnp.float16) for flag in flags})
        outputs = zip(results[len(used) :], function.outputs)
        return [*tensors.values(), *(jnp.asarray(plain(x), t.stored_dtype) for x, t in outputs)]

    encoded = jax.make_jaxpr(step)(
        [jax.ShapeDtypeStruct(shape, jnp.float16) for shape in shapes.values()],
        [jax.ShapeDtypeStruct(each.shape, each.stored_dtype) for each in function.inputs],
    )
    return Program(*_jax.consts_as_inputs(encoded), list(shapes))
