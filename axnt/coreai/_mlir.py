"""Builds and saves Core AI's MLIR. Every private name of coreai-core that axnt uses is here."""

import contextlib
import hashlib
import json
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np

from axnt._export.graph.node import is_symbolic
from axnt._export.refusals import UnsupportedError
from axnt._export.target import Options

try:
    from coreai import authoring  # Any other part is a circular import before this one.
except ImportError as error:
    raise ModuleNotFoundError(
        "Core AI export needs coreai-core. Install axnt with its `coreai` extra: run "
        '`pip install ".[coreai]"` in the axnt checkout.',
        name="coreai",
    ) from error

from coreai._compiler import ir
from coreai._compiler.dialects import coreai as dialect
from coreai._compiler.type_mapping import _NUMPY_TO_MLIR_DTYPE
from coreai.runtime import AIModelAssetMetadata

PROGRAM_FILE, _HASH_FILE = "main.mlirb", "main.hash"
NIBBLES = (jnp.int4, jnp.uint4)
ALIGNMENT = 16  # What coreai-core gives its own constants.
_STAND_IN = "builtin.unrealized_conversion_cast"

Value = Any
# Builds the operations of a block from its arguments, and gives its results.
Body = Callable[[Sequence[Value]], Sequence[Value]]
InvalidOperation = ir.MLIRError


@contextlib.contextmanager
def new_module() -> Iterator[Any]:
    """Leaving the block runs Apple's own rewrites."""
    # A known location would put the paths of this machine in the model.
    with authoring.Context(), authoring.DebugInfo.unknown().activate():
        module = authoring.Module.create()
        with ir.InsertionPoint(module._body):
            yield module
        try:
            with module:
                pass
        except RuntimeError as error:
            raise UnsupportedError(
                "Core AI's compiler refused the converted step, which is a fault in axnt. Export "
                "parts of the step to find the cause, and write that part another way."
            ) from error


def save(module: Any, path: Path, options: Options, custom: Mapping[str, str]) -> None:
    """The model is whole once `seal` has hashed its program."""
    metadata = AIModelAssetMetadata()
    metadata.author, metadata.license = options.author or "", options.license or ""
    metadata.model_description = options.description or ""
    for key, value in custom.items():
        metadata.set_custom(key, value)
    # `save_asset` reads a program back whole to hash it, which would hold the weights twice.
    with new_module() as empty:
        pass
    authoring.AIProgram(empty).save_asset(path, metadata)
    authoring.AIProgram(module)._save_bytecode(path / PROGRAM_FILE)


def seal(path: Path, program: Iterable[bytes | memoryview]) -> None:
    """Hashes each piece of the program while the next is made."""
    digest = hashlib.sha256()
    with ThreadPoolExecutor(1) as thread:
        hashing = thread.submit(digest.update, b"")
        for piece in program:
            hashing.result()
            hashing = thread.submit(digest.update, piece)
    (path / _HASH_FILE).write_bytes(digest.digest())


def tensor_type(shape: Sequence[Any], dtype: Any) -> Any:
    sizes = [ir.ShapedType.get_dynamic_size() if is_symbolic([n]) else n for n in shape]
    return ir.RankedTensorType.get(sizes, _NUMPY_TO_MLIR_DTYPE[np.dtype(dtype).type]())


def operation(name: str, operands: Sequence[Value], result: Any, **attributes: str) -> Value:
    """Raises `InvalidOperation` if Core AI's definition of it does not allow these types."""
    parsed = {key: ir.Attribute.parse(text) for key, text in attributes.items()}
    op = ir.Operation.create(f"coreai.{name}", [result], operands, parsed)
    op.verify()
    return op.result


def inline_data(array: np.ndarray) -> Any:
    return dialect.create_constant_attr(array.copy())


def filled_data(shape: Sequence[int], value: np.ndarray) -> Any:
    kind = tensor_type(shape, value.dtype)
    if value.dtype.kind == "f":
        element = ir.FloatAttr.get(kind.element_type, float(value))
    else:
        element = ir.IntegerAttr.get(kind.element_type, int(value))
    return ir.DenseElementsAttr.get_splat(kind, element)


def named_data(array: np.ndarray, name: str) -> Any:
    """Refers to a contiguous array's own memory where it can, so that a weight is not copied."""
    data = array.reshape(-1).view(np.uint8)
    if array.dtype in NIBBLES:
        nibbles = np.pad(data & 15, (0, data.size % 2))
        data = nibbles[::2] | (nibbles[1::2] << 4)
    if data.ctypes.data % ALIGNMENT:
        data = data.copy()
    kind = tensor_type(array.shape, array.dtype)
    return ir.DenseResourceElementsAttr.get_from_buffer(data, name, kind, ALIGNMENT)


def constant(data: Any) -> Value:
    return dialect.ConstantOp(value=data).result


def stand_in(number: int, kind: Any) -> Value:
    """A value that Apple's rewrites cannot look into, and so never fold."""
    attributes = {"number": ir.StringAttr.get(str(number))}
    return ir.Operation.create(_STAND_IN, [kind], attributes=attributes).result


def replace_stand_ins(module: Any, data: Callable[[int], Any]) -> None:
    """Makes each stand-in that the rewrites have left the constant `data(number)`."""
    found = []

    def note(op: Any) -> Any:
        if op.name == _STAND_IN:
            found.append(op)
        return ir.WalkResult.ADVANCE

    module._mlir_module.operation.walk(note)
    for op in found:
        with module._context, op.location, ir.InsertionPoint(op):
            op.result.replace_all_uses_with(constant(data(int(op.attributes["number"].value))))
        op.erase()


def function(
    name: str,
    inputs: Mapping[str, Any],
    outputs: Sequence[str],
    body: Body,
    state: Collection[str] = (),
    **options: Any,
) -> Any:
    """The buffers of the `state` come first among the inputs, and among the outputs."""
    types = [dialect.HandleType.get(kind) if x in state else kind for x, kind in inputs.items()]
    graph = dialect.GraphOp(name, types, [], **options)
    with graph.block:
        arguments, count = list(graph.arguments), len(state)
        reads = [dialect.read_handle(x, dialect.create_token()) for x in arguments[:count]]
        results = list(body([*(old for old, _ in reads), *arguments[count:]]))
        for i, (old, token) in enumerate(reads):
            is_kept = results[i] == old
            results[i] = token if is_kept else dialect.write_handle(arguments[i], results[i], token)
        graph.outputs_spec = list(zip(outputs, results, strict=True))
    keys = ["coreai.name", "MutableBuffers.buffer_mutation"]
    graph.arg_attrs = [
        ir.DictAttr.get(dict.fromkeys(keys if x in state else keys[:1], ir.StringAttr.get(x)))
        for x in inputs
    ]
    return graph


def _attribute_text(value: Any) -> str:
    if isinstance(value, tuple):
        return f"[{', '.join(map(_attribute_text, value))}]"
    if isinstance(value, bool):
        return str(value).lower()
    return f"{value} : si64" if isinstance(value, int) else f"{value:.9e} : f32"


def composite(
    symbol: str, name: str, inputs: Mapping[str, Any], attributes: Mapping[str, Any], body: Body
) -> Callable[..., Sequence[Value]]:
    """A function that Apple's compiler knows by `name`, and may have a kernel for."""
    pairs = {**attributes, "version": 1}.items()
    text = ", ".join(f"{key} = {_attribute_text(value)}" for key, value in pairs)
    declaration = ir.Attribute.parse(
        f'#coreai.composite_declaration<"{name}" = {{input_names = {json.dumps(list(inputs))}, '
        f'output_names = ["output"], op_attrs = {{{text}}}}}>'
    )
    owner = ir.InsertionPoint.current.block.owner.operation
    while owner.parent.name != "builtin.module":
        owner = owner.parent
    options: dict[str, Any] = {"private": True, "no_inline": True, "composite_decl": declaration}
    return function(symbol, inputs, ["output"], body, ip=ir.InsertionPoint(owner), **options)


def branch(condition: Value, results: Sequence[Any], arms: Sequence[Body]) -> Sequence[Value]:
    op = dialect.IfOp(list(results), condition)
    for builder, arm in zip((op.then_region_builder, op.else_region_builder), arms):
        with builder:
            dialect.yield_(list(arm([])))
    return list(op.results)


def loop(start: Sequence[Value], test: Body, body: Body) -> Sequence[Value]:
    op = dialect.WhileOp([x.type for x in start], list(start))
    with op.before_region_builder as block:
        dialect.condition(*test(block.arguments), *block.arguments)
    with op.after_region_builder as block:
        dialect.yield_(list(body(block.arguments)))
    return list(op.results)
