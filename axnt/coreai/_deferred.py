"""Large constants that have to be computed, such as a transposed weight, written one at a time.

MLIR saves a module from memory, where all of them would be at once. So it is given pages that are
never touched, and thus take no memory, but for a mark. Each value then overwrites its mark.
"""

import functools
import mmap
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from axnt._export.graph.node import Node
from axnt._export.graph.program import value_of
from axnt._export.weights import bands
from axnt.coreai import _mlir

_CHUNK = 2**20
_NUMBER_BYTES = 4


class Deferred:
    def __init__(self) -> None:
        self._constants: list[tuple[Node, str]] = []
        # With a number after it, it is as long as MLIR aligns data, so no mark spans two chunks.
        self._mark = os.urandom(_mlir.ALIGNMENT - _NUMBER_BYTES)
        self._unwritten: set[int] = set()

    def add(self, node: Node, name: str) -> Any:
        """Gives a function that adds the constant to the block that is being built."""
        self._constants.append((node, name))
        kind = _mlir.tensor_type(node.shape, node.dtype)
        return functools.partial(_mlir.stand_in, len(self._constants) - 1, kind)

    def reserve(self, module: Any) -> None:
        """Call once Apple's rewrites have run, as they would compute with the blank pages."""
        _mlir.replace_stand_ins(module, functools.cache(self._blank))

    def _blank(self, number: int) -> Any:
        node, name = self._constants[number]
        pages = mmap.mmap(-1, node.size * node.dtype.itemsize, mmap.MAP_PRIVATE)
        pages.write(self._mark + number.to_bytes(_NUMBER_BYTES))
        self._unwritten.add(number)
        return _mlir.named_data(np.frombuffer(pages, node.dtype).reshape(node.shape), name)

    def write(self, program: Path) -> Iterator[bytes | memoryview]:
        """Yields all of the finished file as it goes, so that hashing it needs no second read."""
        with program.open("r+b") as file:
            # Each chunk ends where a mark could begin.
            while chunk := file.read(_CHUNK - file.tell() % _mlir.ALIGNMENT):
                if not self._unwritten or (at := chunk.find(self._mark)) < 0:
                    yield chunk
                    continue
                yield chunk[:at]
                number = int.from_bytes(chunk[at + len(self._mark) : at + _mlir.ALIGNMENT])
                self._unwritten.remove(number)
                file.seek(at - len(chunk), os.SEEK_CUR)
                for band in bands(value_of(self._constants[number][0])):
                    file.write(band)
                    yield band
        if self._unwritten:
            raise RuntimeError("Core AI's program has no room for one of its weights.")
