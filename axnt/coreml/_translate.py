"""Translates a JAX program to MIL operations, by way of StableHLO and stablehlo-coreml."""

import contextlib
import functools
import itertools
from collections.abc import Iterator
from typing import Any

import jax
import jax.extend.mlir
import numpy as np
from jax.extend.mlir import ir
from jax.interpreters import mlir

from axnt.coreml._tools import ct
from axnt.quax import _jax

# isort: split
from coremltools.converters.mil.mil import Builder as mb
from stablehlo_coreml import converter as hlo
from stablehlo_coreml.translation_context import TranslationContext

TARGET = ct.target.iOS18


def _module(jaxpr: _jax.Jaxpr) -> Any:
    run = jax.jit(lambda *args: _jax.evaluate(jaxpr, args), keep_unused=True)
    structs = [jax.ShapeDtypeStruct(aval.shape, aval.dtype) for aval in jaxpr.in_avals]
    exported = jax.export.export(run, platforms=["cpu"])(*structs)
    module = jax.extend.mlir.deserialize_portable_artifact(
        exported.mlir_module_serialized, context=mlir.make_ir_context()
    )
    hlo._normalize_module(module)
    return module


class _Context(TranslationContext):
    """Numbers each inlined call, where the base class searches for a free name from the start."""

    def __init__(self) -> None:
        super().__init__()
        self._calls = itertools.count()

    def push_function(self, name: str) -> str:
        return super().push_function(f"{name}_{next(self._calls)}")


@contextlib.contextmanager
def _cheap_names() -> Iterator[None]:
    """The converter looks values up by name, and MLIR numbers the whole module to give one."""
    value_class: Any = ir.Value
    original = vars(value_class)["get_name"]
    value_class.get_name = lambda value, *_, **__: f"%{hash(value)}"
    try:
        yield
    finally:
        value_class.get_name = original


def _operations(block: Any) -> Iterator[Any]:
    for op in list(block.operations):
        yield op
        for inner in op.blocks:
            yield from _operations(inner)


def _mend(block: Any) -> None:
    @functools.cache
    def zero(dtype: np.dtype) -> Any:
        return mb.const(val=dtype.type(0), before_op=next(iter(block.operations)))

    for op in _operations(block):
        if op.op_type == "reshape" and op.x.rank == 0 and op.x.op and op.x.op.op_type == "squeeze":
            # Constant folding crashes on a squeeze to a scalar, which is undone here anyway.
            op.set_inputs(x=op.x.op.x, no_check_var_types=True)
        elif op.op_type in ("rsqrt", "log"):
            # MIL adds an epsilon by default, and JAX does not.
            op.set_inputs(epsilon=zero(np.asarray(op.epsilon.val).dtype))


def translate(jaxpr: _jax.Jaxpr, block: Any, arguments: list[Any]) -> list[Any]:
    """Adds the program to the open MIL `block`. Weights are arguments, so MLIR never holds them."""
    module = _module(jaxpr)
    converter, context = hlo.StableHloConverter(opset_version=TARGET), _Context()
    converter.func_index = {function.name.value: function for function in module.body}
    main = converter.func_index["main"]
    with _cheap_names():
        for parameter, argument in zip(main.arguments, arguments, strict=True):
            context.add_variable(parameter.get_name(), argument)
        try:
            results = converter.process_block(context, main.body.blocks[0]) or []
        except Exception as error:
            raise NotImplementedError(
                f"This step uses an operation that cannot be converted to Core ML: {error!r}"
            ) from error
    _mend(block)
    return results
