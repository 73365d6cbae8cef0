"""Patterns that are reported to go wrong on devices. No exported package may hold one."""

import collections
from pathlib import Path

from axnt.coreml._tools import ct

FORBIDDEN = {"scaled_dot_product_attention", "slice_update", "non_zero"}


def operations(block):
    for op in block.operations:
        yield op
        for inner in op.blocks:
            yield from operations(inner)


def functions(path):
    """Each function's inputs and its block."""
    spec = ct.utils.load_spec(str(Path(path, "Data/com.apple.CoreML/model.mlmodel")))
    for name, function in spec.mlProgram.functions.items():
        yield name, function.inputs, function.block_specializations[function.opset]


def counts(path, function="main"):
    """How often each operation other than a constant occurs."""
    (block,) = [block for name, _, block in functions(path) if name == function]
    return collections.Counter(op.type for op in operations(block) if op.type != "const")


def _argument(op, name):
    return op.inputs[name].arguments[0].name


def _is_two(op):
    tensor = op.attributes["val"].immediateValue.tensor
    return list(tensor.floats.values) == [2] or tensor.bytes.values == b"\x00\x40"


def _faults_in(inputs, block):
    ops = list(operations(block))
    yield from (op.type for op in ops if op.type in FORBIDDEN)
    producers = {output.name: op for op in ops for output in op.outputs}
    for op in ops:
        base = producers.get(_argument(op, "x")) if op.type == "pow" else None
        if base is not None and base.type == "const" and _is_two(base):
            yield "pow with the base 2"
        if op.type == "write_state" and _argument(op, "data") in block.outputs:
            yield "an output that is written to state"
        if any(
            axis.HasField("unknown") for x in op.outputs for axis in x.type.tensorType.dimensions
        ):
            yield "a flexible shape"
    # A loop's two blocks take the same variables.
    carried = [x for op in ops if op.blocks for x in op.blocks[0].inputs]
    names = [x.name for x in (*inputs, *carried, *(x for op in ops for x in op.outputs))]
    yield from (
        f"two values named {n}" for n, uses in collections.Counter(names).items() if uses > 1
    )


def faults(path):
    found = [fault for _, inputs, block in functions(path) for fault in _faults_in(inputs, block)]
    sizes = [file.stat().st_size for file in Path(path).rglob("*.bin")]
    return found + ["a weight file over 2 GiB"] * (max(sizes, default=0) > 2**31)
