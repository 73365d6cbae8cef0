"""Saves real packages for the simulator's tests, from MIL or from JAX."""

import jax
import jax.extend.mlir
import numpy as np
from jax.interpreters.mlir import make_ir_context

from axnt.coreml._tools import ct, quiet, stablehlo_coreml

mil = ct.converters.mil.mil
mb, types = mil.Builder, mil.types


def spec_of(array):
    return mb.TensorSpec(array.shape, types.numpy_type_to_builtin_type(array.dtype))


def state_spec(*shape):
    return mb.StateTensorSpec(shape, types.fp16)


def save(program, path, pipeline, precision=ct.precision.FLOAT32, target=ct.target.iOS18):
    with quiet():
        ct.convert(
            program,
            source="milinternal",
            minimum_deployment_target=target,
            compute_precision=precision,
            pass_pipeline=pipeline,
            skip_model_load=True,
        ).save(str(path))
    return path


def save_mil(path, build, target=ct.target.iOS18, **specs):
    """Saves `build(**inputs)`, a dict of named outputs, with no pass that would replace an op."""
    with quiet():
        with mil.Function(specs, opset_version=target) as function:
            outputs = build(**function.inputs)
            function.set_outputs([mb.identity(x=v, name=name) for name, v in outputs.items()])
        program = mil.Program()
        program.add_function("main", function)
    return save(program, path, ct.PassPipeline.EMPTY, target=target)


def save_jax(path, function, *arguments, precision=ct.precision.FLOAT32):
    """Saves a JAX function by the stock route, with all of its fusion passes."""
    exported = jax.export.export(jax.jit(function, keep_unused=True))(*arguments)
    module = jax.extend.mlir.deserialize_portable_artifact(
        exported.mlir_module_serialized, context=make_ir_context()
    )
    with quiet():
        program = stablehlo_coreml.convert(module, minimum_deployment_target=ct.target.iOS18)
    return save(program, path, stablehlo_coreml.build_pass_pipeline(), precision)


def spec_file(path):
    return path / "Data" / "com.apple.CoreML" / "model.mlmodel"


def read_spec(path):
    return ct.proto.Model_pb2.Model.FromString(spec_file(path).read_bytes())


def operations(spec):
    """Every op of a saved program, nested ones too."""

    def walk(block):
        for op in block.operations:
            yield op
            for inner in op.blocks:
                yield from walk(inner)

    for function in spec.mlProgram.functions.values():
        yield from walk(function.block_specializations[function.opset])


def op_types(path):
    return {op.type for op in operations(read_spec(path))}


def by_position(path, arguments):
    names = [feature.name for feature in read_spec(path).description.input]
    return {name: np.atleast_1d(value) for name, value in zip(names, arguments, strict=True)}
