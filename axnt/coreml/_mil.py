"""Builds a stateful function in MIL, Core ML's language, and saves it as a package."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from axnt._names import tensor_names
from axnt.coreml._layout import Function
from axnt.coreml._program import Program
from axnt.coreml._tools import ct, stablehlo_coreml
from axnt.coreml._translate import TARGET, translate

# isort: split
from coremltools.converters.mil import mil
from coremltools.converters.mil.mil import Builder as mb
from coremltools.converters.mil.mil.passes.pass_registry import PASS_REGISTRY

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


def _optimise(program: Any) -> None:
    pipeline = stablehlo_coreml.build_pass_pipeline()
    pipeline.remove_passes({f"common::{name}" for name in _HARMFUL_PASSES})
    # coremltools' own loop validates the program after each of a hundred passes, which takes
    # longer than they do. `ct.convert` validates the result.
    for name in pipeline.passes:
        PASS_REGISTRY[name].set_options(pipeline.get_options(name))
        PASS_REGISTRY[name](program)


def _write_state(state: Any, old: Any, new: Any, is_output: bool) -> None:
    if is_output or new.val is not None or not new.op or new.op.op_type in _FRAGILE_SOURCES:
        # Core ML is reported to crash, or to lose the write, on each of these as they are.
        new = mb.add(x=mb.fill_like(ref_tensor=old, value=np.float16(0)), y=new)
    mb.coreml_update_state(state=state, value=new)


def convert(program: Program, function: Function, states: Mapping[str, Any], path: Path) -> None:
    """Saves one function, which declares all of `states` so that functions can share them."""
    placeholders = {
        each.name: mb.placeholder(
            each.stored_shape, mil.types.numpy_type_to_builtin_type(each.stored_dtype)
        )
        for each in function.inputs
    } | {name: mb.state_tensor_placeholder(shape, mil.types.fp16) for name, shape in states.items()}
    with mil.Function(placeholders, opset_version=TARGET) as block:
        weights = [mb.const(val=np.atleast_1d(np.asarray(x))) for x in program.weights]
        stored = [mb.read_state(input=block.inputs[name]) for name in program.states]
        inputs = [block.inputs[each.name] for each in function.inputs]
        results = translate(program.jaxpr, block, [*weights, *stored, *inputs])
        block.set_outputs([mb.identity(x=x) for x in results] or [mb.const(val=np.float32(0))])
    mil_program = mil.Program()
    mil_program.add_function("main", block)
    _optimise(mil_program)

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
        minimum_deployment_target=TARGET,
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
