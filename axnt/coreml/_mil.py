"""Converts a program to MIL, Core ML's language, and saves it as a package."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import jax
import jax.extend.mlir
import numpy as np
from jax.interpreters import mlir

from axnt._names import tensor_names
from axnt.coreml._layout import Function
from axnt.coreml._program import Program
from axnt.coreml._tools import ct, stablehlo_coreml
from quax import _jax

# isort: split
from coremltools.converters.mil import mil
from coremltools.converters.mil.mil import Builder as mb
from coremltools.converters.mil.mil.passes.pass_pipeline import PassPipelineManager
from stablehlo_coreml import converter as hlo
from stablehlo_coreml.translation_context import TranslationContext

_TARGET = ct.target.iOS18

_HARMFUL_PASSES = {
    "add_fp16_cast",  # Precision is settled in JAX.
    "add_int16_cast",  # Wraps indices above 32767.
    "canonicalize_inplace_pattern",  # Crashes on `state = x.sum()`.
    "cast_optimization",  # Drops int32 -> float32 -> int32.
    "fuse_conv_scale",  # Turns `c / conv(x)` into `conv(x) / c`.
    "fuse_elementwise_to_batchnorm",  # Crashes on float16.
    "fuse_matmul_weight_bias",  # Loses the sign of `b - x @ w`.
    "select_optimization",  # Turns a mask into an addition, which lets NaN through.
}

_FRAGILE_SOURCES = ("slice_update", "read_state")


def _module(program: Program) -> Any:
    """Weights are arguments here, so that they never pass through MLIR."""
    run = jax.jit(lambda *args: _jax.evaluate(program.jaxpr, args), keep_unused=True)
    structs = [jax.ShapeDtypeStruct(aval.shape, aval.dtype) for aval in program.jaxpr.in_avals]
    exported = jax.export.export(run, platforms=["cpu"])(*structs)
    module = jax.extend.mlir.deserialize_portable_artifact(
        exported.mlir_module_serialized, context=mlir.make_ir_context()
    )
    hlo._normalize_module(module)
    return module


def _translate(module: Any, arguments: list[Any]) -> list[Any]:
    converter, context = hlo.StableHloConverter(opset_version=_TARGET), TranslationContext()
    converter.func_index = {function.name.value: function for function in module.body}
    main = converter.func_index["main"]
    for parameter, argument in zip(main.arguments, arguments, strict=True):
        context.add_variable(parameter.get_name(), argument)
    try:
        return converter.process_block(context, main.body.blocks[0]) or []
    except Exception as error:
        raise NotImplementedError(
            f"This step uses an operation that cannot be converted to Core ML: {error!r}"
        ) from error


def _operations(block: Any) -> Iterator[Any]:
    for op in list(block.operations):
        yield op
        for inner in op.blocks:
            yield from _operations(inner)


def _mend(block: Any) -> None:
    for op in _operations(block):
        if op.op_type == "reshape" and op.x.rank == 0 and op.x.op and op.x.op.op_type == "squeeze":
            # Constant folding crashes on a squeeze to a scalar, which is undone here anyway.
            op.set_inputs(x=op.x.op.x, no_check_var_types=True)
        elif op.op_type in ("rsqrt", "log"):
            # MIL adds an epsilon by default, and JAX does not.
            with op.enclosing_block:
                op.set_inputs(epsilon=mb.const(val=op.epsilon.val * 0, before_op=op))


def _write_state(state: Any, old: Any, new: Any, is_output: bool) -> None:
    if is_output or new.val is not None or not new.op or new.op.op_type in _FRAGILE_SOURCES:
        # Core ML is reported to crash, or to lose the write, on each of these as they are.
        new = mb.add(x=mb.fill_like(ref_tensor=old, value=np.float16(0)), y=new)
    mb.coreml_update_state(state=state, value=new)


def convert(program: Program, function: Function, states: Mapping[str, Any], path: Path) -> None:
    """Saves one function, which declares all of `states` so that functions can share them."""
    module = _module(program)
    placeholders = {
        each.name: mb.placeholder(
            each.stored_shape, mil.types.numpy_type_to_builtin_type(each.stored_dtype)
        )
        for each in function.inputs
    } | {name: mb.state_tensor_placeholder(shape, mil.types.fp16) for name, shape in states.items()}
    with mil.Function(placeholders, opset_version=_TARGET) as block:
        weights = [mb.const(val=np.atleast_1d(np.asarray(x))) for x in program.weights]
        stored = [mb.read_state(input=block.inputs[name]) for name in program.states]
        inputs = [block.inputs[each.name] for each in function.inputs]
        results = _translate(module, [*weights, *stored, *inputs])
        block.set_outputs([mb.identity(x=x) for x in results] or [mb.const(val=np.float32(0))])
    _mend(block)
    mil_program = mil.Program()
    mil_program.add_function("main", block)
    pipeline = stablehlo_coreml.build_pass_pipeline()
    pipeline.remove_passes({f"common::{name}" for name in _HARMFUL_PASSES})
    PassPipelineManager.apply_pipeline(mil_program, pipeline)

    # Writes and names come last, where no pass can reorder or merge them.
    with block:
        results = [_before_copies(x) for x in block.outputs]
        updated = dict(zip(program.states, results))
        outputs = results[len(program.states) :]
        read = {
            op.input.name: op.outputs[0] for op in block.operations if op.op_type == "read_state"
        }
        for name in states:
            old = read[name] if name in read else mb.read_state(input=block.inputs[name])
            new = updated.get(name, old)
            _write_state(block.inputs[name], old, new, any(new is x for x in outputs))
        named = [mb.identity(x=x, name=each.name) for x, each in zip(outputs, function.outputs)]
        if not named:  # Core ML needs an output.
            (name,) = tensor_names([["done"]], placeholders, "_output")
            named = [mb.identity(x=np.ones(1, np.int32), name=name)]
        block.set_outputs(named)
    ct.convert(
        mil_program,
        source="milinternal",
        minimum_deployment_target=_TARGET,
        compute_precision=ct.precision.FLOAT32,
        pass_pipeline=ct.PassPipeline.EMPTY,
        skip_model_load=True,
        package_dir=str(path),
    )


def _before_copies(var: Any) -> Any:
    while var.op is not None and var.op.op_type == "identity":
        var = var.op.x
    return var


def merge(parts: Mapping[str, Path], path: Path) -> None:
    """Joins single-function packages into one, which stores each weight once."""
    descriptor = ct.utils.MultiFunctionDescriptor()
    for name, part in parts.items():
        descriptor.add_function(str(part), "main", name)
    descriptor.default_function_name = next(iter(parts))
    ct.utils.save_multifunction(descriptor, str(path))
