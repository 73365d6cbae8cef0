"""Reads an .mlpackage: its protobuf, the types declared there, and its constants."""

import json
import math
import os
import struct
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from google.protobuf.message import DecodeError  # type: ignore[import-untyped]

from axnt.coreml._simulator.half import HALF, SINGLE, widen
from axnt.coreml._simulator.ops.compressed import unpack
from axnt.coreml._tools import ct

_MIL = ct.proto.MIL_pb2
# Integers that are stored several to a byte, by their bits. Arrays give each a byte of its own.
_PACKED = {_MIL.UINT1: 1, _MIL.UINT2: 2, _MIL.UINT3: 3, _MIL.UINT4: 4, _MIL.INT4: 4, _MIL.UINT6: 6}
_DTYPES: dict[int, np.dtype] = {
    **dict.fromkeys(_PACKED, np.dtype(np.uint8)),
    _MIL.INT4: np.dtype(np.int8),
    _MIL.BOOL: np.dtype(bool),
    _MIL.STRING: np.dtype(str),
    _MIL.FLOAT16: HALF,
    _MIL.FLOAT32: SINGLE,
    _MIL.INT8: np.dtype(np.int8),
    _MIL.INT16: np.dtype(np.int16),
    _MIL.INT32: np.dtype(np.int32),
    _MIL.UINT8: np.dtype(np.uint8),
    _MIL.UINT16: np.dtype(np.uint16),
    _MIL.UINT32: np.dtype(np.uint32),
}

# A weight's record: a sentinel, its dtype, its size in bytes, and where its data starts.
_RECORD = struct.Struct("<IIQQ")
_SENTINEL = 0xDEADBEEF


class TensorType(NamedTuple):
    """A declared type. `None` in the shape is a size that is known only at run time."""

    dtype: np.dtype
    shape: tuple[int | None, ...]

    def allows(self, shape: tuple[int, ...]) -> bool:
        return len(shape) == len(self.shape) and all(
            declared in (None, size) for declared, size in zip(self.shape, shape)
        )


def tensor_type(value_type: Any) -> TensorType | None:
    """The type of a tensor, or of the tensor in a state. `None` if NumPy cannot hold it."""
    if value_type.HasField("stateType"):
        value_type = value_type.stateType.wrappedType
    tensor = value_type.tensorType
    if tensor.dataType not in _DTYPES:
        return None
    shape = tuple(d.constant.size if d.HasField("constant") else None for d in tensor.dimensions)
    return TensorType(_DTYPES[tensor.dataType], shape)


class Package:
    """The functions of a saved ML Program, and the constants that they share."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        spec = ct.proto.Model_pb2.Model()
        try:
            manifest = json.loads(Path(path, "Manifest.json").read_bytes())
            entry = manifest["itemInfoEntries"][manifest["rootModelIdentifier"]]
            model = Path(path, "Data", entry["path"])
            spec.ParseFromString(model.read_bytes())
        except (OSError, ValueError, KeyError, TypeError, DecodeError) as error:
            raise ValueError(f"{path} is not a readable .mlpackage: {error}") from error
        if not spec.mlProgram.functions:
            raise ValueError(f"{path} holds no ML Program, and only those can be simulated.")
        self.functions: dict[str, Any] = dict(sorted(spec.mlProgram.functions.items()))
        self.default_function: str = spec.description.defaultFunctionName or "main"
        self._folder = model.parent

    def read(self, value: Any) -> np.ndarray:
        """A stored constant, with float16 widened."""
        declared = tensor_type(value.type)
        if declared is None:
            raise ValueError("a constant has a type that is not simulated")
        dtype, shape = declared.dtype, [size or 0 for size in declared.shape]
        count, packed_bits = math.prod(shape), _PACKED.get(value.type.tensorType.dataType)
        tensor = value.immediateValue.tensor
        field = tensor.WhichOneof("value")
        if value.HasField("blobFileValue"):
            size = math.ceil(count * (packed_bits or 8 * dtype.itemsize) / 8)
            data = self._blob(value.blobFileValue.fileName, value.blobFileValue.offset, size)
        elif field == "bytes":
            data = np.frombuffer(tensor.bytes.values, np.uint8)
        else:
            listed = list(getattr(tensor, field).values) if field else []
            return np.array(listed, SINGLE if dtype == HALF else dtype).reshape(shape)
        if packed_bits:
            return unpack(data, packed_bits, count, signed=dtype.kind == "i").reshape(shape)
        return (widen(data.view(HALF)) if dtype == HALF else data.view(dtype)).reshape(shape)

    def _blob(self, name: str, offset: int, size: int) -> np.ndarray:
        path = self._folder / name.removeprefix("@model_path/")
        try:
            with path.open("rb") as file:
                file.seek(offset)
                sentinel, _, stored, start = _RECORD.unpack(file.read(_RECORD.size))
                if sentinel != _SENTINEL or stored != size:
                    raise ValueError(f"no record of {size} bytes starts at byte {offset}")
                if start + size > path.stat().st_size:
                    raise ValueError("the file ends early")
                file.seek(start)
                return np.fromfile(file, np.uint8, size)
        except (OSError, ValueError, OverflowError, struct.error) as error:
            raise ValueError(f"the weights in {path} are missing or damaged ({error})") from error
