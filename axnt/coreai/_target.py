"""Core AI as a target: what it adds to the export that all targets share."""

from pathlib import Path

from axnt._export.model import Model
from axnt._export.program import Program
from axnt._export.refusals import UnsupportedError
from axnt._export.signature import METADATA_KEY
from axnt._export.target import Options, Target, Written
from axnt.coreai import _mlir
from axnt.coreai._constants import Constants
from axnt.coreai._emitter import Emitter
from axnt.coreai._layout import plan, read_layout
from axnt.coreai._lowering import lower
from axnt.coreai._runtime import Runtime


class CoreAI(Target):
    _suffix = ".aimodel"

    def _is_package(self, path: Path) -> bool:
        return (path / "metadata.json").is_file() and (path / _mlir.PROGRAM_FILE).is_file()

    def _write(self, program: Program, path: Path, options: Options) -> Written:
        if options.images:
            raise UnsupportedError(
                "`images=` is for Core ML. Leave it out: a Core AI model takes uint8 as it is."
            )
        layout = plan(program)
        constants = Constants()
        emitter = Emitter(layout, constants)
        with _mlir.new_module() as module:
            costs = {name: emitter.function(name, f) for name, f in lower(program, layout).items()}
        constants.deferred.reserve(module)
        _mlir.save(module, path, options, {METADATA_KEY: layout.to_json()})
        _mlir.seal(path, constants.deferred.write(path / _mlir.PROGRAM_FILE))
        return Written(costs, layout.state_bytes())

    def _open(self, path: Path, backend: str | None, compute_units: str) -> Model:
        if backend not in (None, Runtime.backend):
            raise ValueError(f"Core AI has one backend, {Runtime.backend!r}, and no {backend!r}.")
        layout = read_layout(path)
        return Model(path, layout, Runtime(path, layout, compute_units))
