"""Core ML as a target: what it adds to the export that all targets share."""

from pathlib import Path

import jax

from axnt._export.entry import EntryPoint
from axnt._export.model import Model
from axnt._export.program import Program
from axnt._export.refusals import UnsupportedError
from axnt._export.target import Options, Target, Written
from axnt.coreml import _package
from axnt.coreml._layout import plan
from axnt.coreml._lowering import lower
from axnt.coreml._mil import Emitter, cost
from axnt.coreml._runtime import open_runner
from axnt.coreml._tools import quiet
from axnt.coreml._weights import WeightFiles


class CoreML(Target):
    _suffix = ".mlpackage"

    def _is_package(self, path: Path) -> bool:
        return _package.is_package(path)

    def _check_entry(self, entry: EntryPoint) -> None:
        for tensor in entry.inputs:
            if any(map(jax.export.is_symbolic_dim, tensor.shape)):
                raise UnsupportedError(
                    f"Input {tensor.name!r} has the symbolic shape {tensor.shape}, which Core ML "
                    "does not combine with state. Export one function for each fixed shape, with "
                    "`export_functions`."
                )

    def _write(self, program: Program, path: Path, options: Options) -> Written:
        layout = plan(program, options.images or ())
        folder = path.with_name("weights")  # `path` is in a scratch folder of its own.
        folder.mkdir()
        with quiet():
            weights = WeightFiles(folder)
            emitter = Emitter(layout, weights)
            functions = {
                name: emitter.function(name, lower(program, name, layout))
                for name in program.graphs
            }
            _package.save(functions, weights, layout, options, path)
        return Written({name: cost(each) for name, each in functions.items()}, layout.state_bytes())

    def _open(self, path: Path, backend: str | None, compute_units: str) -> Model:
        layout = _package.read_layout(path)
        return Model(path, layout, open_runner(path, layout, backend, compute_units))
