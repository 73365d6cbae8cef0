"""Writes each weight to disk as soon as it is computed, so that no second copy of all is held."""

from collections.abc import Callable, Hashable
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from axnt._export.weights import contiguous, fingerprint
from axnt.coreml._tools import ct

# isort: split
from coremltools.converters.mil import mil
from coremltools.converters.mil.backend.mil.load import MILProtoExporter

VERSION = ct.target.iOS18.value
# The Neural Engine is reported not to be offered a model with a weight file over 2 GiB.
_LARGEST_FILE = 2**31 - 2**20
_BLOB_OVERHEAD = 128
_LARGEST_KEPT = 2**16  # coremltools infers shapes from the values of small constants.


class Weight(NamedTuple):
    """For a large one that has been written, `value` has only the right shape and dtype."""

    identity: str
    value: np.ndarray


class _Uncopied(np.ndarray):
    """coremltools copies a weight twice on its way to disk: 110 MB for SmolLM2's embedding."""

    def flatten(self, order: Any = "C") -> Any:
        return self.reshape(-1)

    def tobytes(self, order: Any = "C") -> Any:
        return self.data


class WeightFiles(MILProtoExporter):
    """Also turns `prog`, once it has its functions, into a protocol buffer."""

    def __init__(self, folder: Path) -> None:
        super().__init__(mil.Program(), str(folder), VERSION)
        self._files, self._bytes = 0, 0
        self._known: dict[Hashable, Weight] = {}

    def get_weight_path(self, op: Any) -> str:
        size = op.outputs[0].val.nbytes + _BLOB_OVERHEAD
        if self._bytes and self._bytes + size > _LARGEST_FILE:
            self._files, self._bytes = self._files + 1, 0
        self._bytes += size
        return str(Path(self.weights_dir, f"weight{self._files or ''}.bin"))

    def constant(
        self, key: Hashable, compute: Callable[[], np.ndarray], define: Callable[[Weight], Any]
    ) -> Any:
        """Gives the variable that `define` makes. All functions share equal values."""
        if key in self._known:
            return define(self._known[key])
        array = contiguous(compute()).view()
        array.flags.writeable = False  # Operations share it, and coremltools writes into some.
        is_large = array.size > _LARGEST_KEPT
        stand_in = np.broadcast_to(np.zeros((), array.dtype), array.shape) if is_large else array
        self._known[key] = Weight(fingerprint(array), stand_in)
        var = define(self._known[key])
        if is_large:
            self.create_file_value(
                SimpleNamespace(
                    op=var.op, dtype=var.dtype, sym_type=var.sym_type, val=array.view(_Uncopied)
                )
            )
        return var
