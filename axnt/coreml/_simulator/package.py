"""Reads an .mlpackage: its protobuf, the types declared there, and its constants."""

import json
import math
import os
import struct
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from google.protobuf.message import DecodeError  # type: ignore[import-untyped]

from axnt.coreml._tools import ct

HALF, SINGLE = np.dtype(np.float16), np.dtype(np.float32)

_MIL = ct.proto.MIL_pb2
_DTYPES: dict[int, np.dtype] = {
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
        except (OSError, ValueError, KeyError, DecodeError) as error:
            raise ValueError(f"{path} is not a readable .mlpackage: {error}") from error
        if not spec.HasField("mlProgram"):
            raise ValueError(f"{path} holds no ML Program, and only those can be simulated.")
        self.functions: dict[str, Any] = dict(sorted(spec.mlProgram.functions.items()))
        self.default_function: str = spec.description.defaultFunctionName or "main"
        self._folder = model.parent
        self._files: dict[str, np.ndarray] = {}
        self._weights: dict[tuple[str, int], np.ndarray] = {}

    def constant(self, value: Any) -> np.ndarray | None:
        """A read-only array, with float16 widened. `None` if NumPy cannot hold its type."""
        declared = tensor_type(value.type)
        if declared is None:
            return None
        shape = [size or 0 for size in declared.shape]
        if value.HasField("blobFileValue"):
            key = (value.blobFileValue.fileName, value.blobFileValue.offset)
            if key not in self._weights:
                data = self._blob(*key, math.prod(shape) * declared.dtype.itemsize)
                self._weights[key] = _widen(data.view(declared.dtype))
            return self._weights[key].reshape(shape)
        tensor = value.immediateValue.tensor
        field = tensor.WhichOneof("value")
        if field == "bytes":
            flat = np.frombuffer(tensor.bytes.values, declared.dtype)
        else:
            flat = np.array(list(getattr(tensor, field).values) if field else [], declared.dtype)
        return _widen(flat).reshape(shape)

    def _blob(self, name: str, offset: int, size: int) -> np.ndarray:
        path = self._folder / name.removeprefix("@model_path/")
        try:
            if name not in self._files:
                self._files[name] = np.asarray(np.memmap(path, np.uint8, mode="r"))
            file = self._files[name]
            sentinel, _, stored, start = _RECORD.unpack_from(file.data, offset)
        except (OSError, ValueError, struct.error) as error:
            raise ValueError(f"The weights in {path} are missing or damaged: {error}") from error
        if sentinel != _SENTINEL or stored != size or start + size > file.size:
            raise ValueError(f"The weights in {path} are damaged at byte {offset}.")
        return file[start : start + size]


def _widen(array: np.ndarray) -> np.ndarray:
    # NumPy has no fast float16 arithmetic, and float32 holds every float16 exactly.
    if array.dtype == HALF:
        array = array.astype(SINGLE)
    array.flags.writeable = False
    return array
