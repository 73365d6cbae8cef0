"""Which buffer of a model holds each leaf of the state. This is a stored format."""

import dataclasses
import json
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import ClassVar

import numpy as np

from axnt._export import signature
from axnt._export.graph.node import INT32
from axnt._export.program import Program
from axnt._names import tensor_names


@dataclasses.dataclass
class Leaf(signature.Leaf):
    buffer: str
    buffer_dtype: str  # float16, if the export narrowed it.
    flag: str | None  # An int32 buffer that is zero until this leaf is first written.


@dataclasses.dataclass
class Layout(signature.Layout):
    VERSION: ClassVar[int] = 1
    LEAF: ClassVar[type] = Leaf

    def buffers(self) -> dict[str, tuple[tuple[int, ...], np.dtype]]:
        """The shape and dtype of each."""
        values = {x.buffer: (x.held_shape, np.dtype(x.buffer_dtype)) for x in self.leaves}
        return values | {leaf.flag: ((), INT32) for leaf in self.leaves if leaf.flag}

    def state_bytes(self) -> dict[str, int]:
        return {
            leaf.name: math.prod(leaf.held_shape) * np.dtype(leaf.buffer_dtype).itemsize
            for leaf in self.leaves
        }

    def decode(self, buffers: Mapping[str, np.ndarray]) -> list[np.ndarray]:
        return [
            leaf.default_array()
            if leaf.flag and not buffers[leaf.flag]
            else buffers[leaf.buffer].astype(leaf.held_dtype, copy=False)
            for leaf in self.leaves
        ]

    def encode(self, values: Sequence[np.ndarray]) -> dict[str, np.ndarray]:
        buffers = {leaf.flag: np.ones((), INT32) for leaf in self.leaves if leaf.flag}
        for leaf, value in zip(self.leaves, values):
            with np.errstate(over="ignore"):
                buffers[leaf.buffer] = value.astype(leaf.buffer_dtype, copy=False)
            leaf.check_narrowed(value, buffers[leaf.buffer])
        return buffers


def plan(program: Program) -> Layout:
    taken = {x.name for each in program.functions.values() for x in (*each.inputs, *each.outputs)}
    paths = [[name for _, name in each.leaf.path] or ["state"] for each in program.state]
    names = tensor_names(paths, taken, "_state")
    has_default = [any(x.any() for x in each.defaults.values()) for each in program.state]
    # Leaves that the same functions write share a flag.
    groups = list(dict.fromkeys(x.writers for x, flag in zip(program.state, has_default) if flag))
    flag_paths = [["started", str(i)] if i else ["started"] for i in range(len(groups))]
    flags = dict(zip(groups, tensor_names(flag_paths, {*taken, *names}, "_flag")))
    leaves = [
        Leaf(
            **vars(each.leaf),
            buffer=name,
            buffer_dtype=each.dtype.name,
            flag=flags[each.writers] if is_flagged else None,
        )
        for each, name, is_flagged in zip(program.state, names, has_default)
    ]
    about = program.functions, program.uses_float16, program.constants, program.weights
    return Layout(leaves, *about)


def read_layout(path: Path) -> Layout:
    try:
        metadata = json.loads((path / "metadata.json").read_bytes())
        text = metadata.get("creatorDefinedMetadata", {}).get(signature.METADATA_KEY)
        if text is not None:
            return Layout.from_json(text)
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise ValueError(f"The state layout of {path} cannot be read. {error}") from error
    raise ValueError(
        f"{path} has no axnt state layout, so it was not written by `coreai.export`. Open it with "
        "coreai-core, or export it again."
    )
