"""The package on disk: its metadata, and replacing it without ever leaving half of one."""

import contextlib
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

from axnt.coreml._layout import METADATA_KEY, Layout
from axnt.coreml._tools import ct

PathLike = str | os.PathLike[str]

_SPEC = Path("Data", "com.apple.CoreML", "model.mlmodel")


def _is_package(path: Path) -> bool:
    return (path / "Manifest.json").is_file() and (path / _SPEC).is_file()


def read_layout(path: Path) -> Layout:
    if not path.exists():
        raise FileNotFoundError(f"There is no package at {path}. Write one with `coreml.export`.")
    if not _is_package(path):
        raise ValueError(f"{path} is not an .mlpackage: it lacks Manifest.json or {_SPEC}.")
    metadata = ct.utils.load_spec(str(path / _SPEC)).description.metadata.userDefined
    if METADATA_KEY not in metadata:
        raise ValueError(
            f"{path} has no axnt state layout, so it was not written by `coreml.export`. Open it "
            "with coremltools, or export it again."
        )
    return Layout.from_json(metadata[METADATA_KEY])


def write_layout(path: Path, layout: Layout) -> None:
    spec = ct.utils.load_spec(str(path / _SPEC))
    spec.description.metadata.userDefined[METADATA_KEY] = layout.to_json()
    (path / _SPEC).unlink()  # coremltools leaves it readable by its owner alone.
    (path / _SPEC).write_bytes(spec.SerializeToString())


def destination(path: PathLike) -> Path:
    target = Path(path).expanduser()
    if target.suffix != ".mlpackage":
        raise ValueError(f"A package's path ends in .mlpackage, and {str(path)!r} does not.")
    if target.exists() and not _is_package(target):
        raise FileExistsError(
            f"{target} exists and is not a package. Move it, or use another path."
        )
    return target.resolve()


@contextlib.contextmanager
def replacing(target: Path) -> Iterator[Path]:
    """Gives a path in a scratch folder, which becomes `target` if the block succeeds."""
    target.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".axnt-", dir=target.parent) as scratch:
        new, old = Path(scratch, "new.mlpackage"), Path(scratch, "old")
        yield new
        try:
            if target.exists():
                target.rename(old)
            new.rename(target)
        except BaseException:
            if old.exists():
                old.rename(target)
            raise
