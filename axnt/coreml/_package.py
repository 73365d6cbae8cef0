"""The package on disk: its program and its metadata."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from axnt._export.signature import METADATA_KEY
from axnt._export.target import Options
from axnt.coreml._layout import Layout
from axnt.coreml._tools import ct
from axnt.coreml._weights import VERSION, WeightFiles

# isort: split
from coremltools.converters.mil.backend.mil.load import CoreMLProtoExporter
from google.protobuf.message import DecodeError

_DATA = Path("Data", "com.apple.CoreML")
_SPEC = _DATA / "model.mlmodel"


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


def save(
    functions: Mapping[str, Any], weights: WeightFiles, layout: Layout, options: Options, path: Path
) -> None:
    program = weights.prog
    for name, function in functions.items():
        program.add_function(name, function)
    program.default_function_name = next(iter(functions))
    program.export_as_multifunction = list(functions) != ["main"]
    program.validate()
    program._check_early_error_out_for_invalid_program()
    no_classifier = None, None, None
    exporter = CoreMLProtoExporter(
        program, weights.export(), *no_classifier, "mlprogram", "milinternal", VERSION
    )
    spec = exporter.export(VERSION)
    weights.blob_writers.clear()  # This closes the files.
    metadata = spec.description.metadata
    metadata.author, metadata.license = options.author or "", options.license or ""
    metadata.shortDescription = options.description or ""
    metadata.userDefined[METADATA_KEY] = layout.to_json()
    _declare_images(spec.description, layout)
    # coremltools would copy the weights, where they can be moved.
    empty = path.with_name("empty")
    empty.mkdir()
    ct.models.utils._create_mlpackage(spec, str(empty), str(path))
    for file in Path(weights.weights_dir).iterdir():
        file.rename(path / _DATA / "weights" / file.name)
    (path / _SPEC).unlink()  # coremltools leaves it readable by its owner alone.
    (path / _SPEC).write_bytes(spec.SerializeToString())
