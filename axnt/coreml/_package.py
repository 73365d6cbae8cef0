"""The package on disk: its program, its weight files and its metadata."""

import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from axnt._export.signature import METADATA_KEY
from axnt._export.target import Options
from axnt.coreml._layout import Layout
from axnt.coreml._tools import ct

# isort: split
from coremltools.converters.mil import mil
from coremltools.converters.mil.backend.mil.load import CoreMLProtoExporter, MILProtoExporter
from google.protobuf.message import DecodeError

_DATA = Path("Data", "com.apple.CoreML")
_SPEC = _DATA / "model.mlmodel"
# The Neural Engine is reported not to be offered a model with a weight file over 2 GiB.
_LARGEST_FILE = 2**31 - 2**20
_BLOB_OVERHEAD = 128


def is_package(path: Path) -> bool:
    return (path / "Manifest.json").is_file() and (path / _SPEC).is_file()


def read_layout(path: Path) -> Layout:
    try:
        metadata = ct.utils.load_spec(str(path / _SPEC)).description.metadata.userDefined
    except DecodeError as error:
        raise ValueError(
            f"{path} is damaged: {_SPEC} cannot be parsed. Copy or export it again."
        ) from error
    if METADATA_KEY not in metadata:
        raise ValueError(
            f"{path} has no axnt state layout, so it was not written by `coreml.export`. Open it "
            "with coremltools, or export it again."
        )
    try:
        return Layout.from_json(metadata[METADATA_KEY])
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise ValueError(f"The state layout of {path} cannot be read. {error}") from error


class _Exporter(MILProtoExporter):
    """Starts another weight file before one grows too large."""

    _files, _bytes = 0, 0

    def get_weight_path(self, op: Any) -> str:
        size = op.outputs[0].val.nbytes + _BLOB_OVERHEAD
        if self._bytes and self._bytes + size > _LARGEST_FILE:
            self._files, self._bytes = self._files + 1, 0
        self._bytes += size
        return str(Path(self.weights_dir, f"weight{self._files or ''}.bin"))


def _declare_images(description: Any, layout: Layout) -> None:
    kinds = ct.proto.FeatureTypes_pb2.ImageFeatureType
    for function in (description, *description.functions):
        for feature in function.input:
            if feature.name in layout.images:
                _, channels, height, width = feature.type.multiArrayType.shape
                colours = kinds.RGB if channels == 3 else kinds.GRAYSCALE
                feature.type.imageType.CopyFrom(
                    kinds(width=width, height=height, colorSpace=colours)
                )


def save(functions: Mapping[str, Any], layout: Layout, options: Options, path: Path) -> None:
    program, version = mil.Program(), ct.target.iOS18.value
    for name, function in functions.items():
        program.add_function(name, function)
    program.default_function_name = next(iter(functions))
    program.export_as_multifunction = list(functions) != ["main"]
    program._check_early_error_out_for_invalid_program()
    with (
        tempfile.TemporaryDirectory(dir=path.parent) as empty,
        tempfile.TemporaryDirectory(dir=path.parent) as weights,
    ):
        code = _Exporter(program, weights, version).export()
        spec = CoreMLProtoExporter(
            program, code, None, None, None, "mlprogram", "milinternal", version
        ).export(version)
        metadata = spec.description.metadata
        metadata.author, metadata.license = options.author or "", options.license or ""
        metadata.shortDescription = options.description or ""
        metadata.userDefined[METADATA_KEY] = layout.to_json()
        _declare_images(spec.description, layout)
        # coremltools would copy the weights, where they can be moved.
        ct.models.utils._create_mlpackage(spec, empty, str(path))
        for file in Path(weights).iterdir():
            file.rename(path / _DATA / "weights" / file.name)
    (path / _SPEC).unlink()  # coremltools leaves it readable by its owner alone.
    (path / _SPEC).write_bytes(spec.SerializeToString())
    (path / _DATA / "weights").chmod((path / _DATA).stat().st_mode)
