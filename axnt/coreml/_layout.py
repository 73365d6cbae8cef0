"""Where a package keeps each leaf of the state, and how its inputs and outputs are stored."""

import dataclasses
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import ClassVar

import numpy as np

from axnt._export import signature
from axnt._export.graph.node import FLOAT16, INT32, new_workspace, parameter
from axnt._export.graph.program import Graph, run
from axnt._export.program import Program
from axnt._export.signature import Tensor
from axnt._names import tensor_names
from axnt.coreml._encodings import ENCODINGS, encode, encoding_for

MAX_RANK = 5
_LARGEST_SHARED = 1024  # Leaves of up to this many elements share one tensor.
_WIDTH_MULTIPLE = 32


def stored_shape(shape: Sequence[int]) -> tuple[int, ...]:
    """Core ML has no scalars, and at most five axes."""
    extra = max(len(shape) - MAX_RANK, 0) + 1
    return (math.prod(shape[:extra]), *shape[extra:])


def stored_dtype(dtype: np.dtype) -> np.dtype:
    """Inputs and outputs can only be floats or int32. A uint32 keeps its bits."""
    return dtype if dtype.kind == "f" else INT32


def image_axes(tensor: Tensor) -> tuple[list[int], list[int]]:
    """An image's shape with four axes, and the order of those that gives Core ML's (1, C, H, W)."""
    shape = list(
        tensor.shape[1:] if len(tensor.shape) == 4 and tensor.shape[0] == 1 else tensor.shape
    )
    if tensor.dtype == "uint8" and len(shape) == 2:
        return [1, 1, *shape], [0, 1, 2, 3]
    if tensor.dtype == "uint8" and len(shape) == 3 and {shape[0], shape[2]} & {1, 3}:
        return [1, *shape], [0, 3, 1, 2] if shape[2] in (1, 3) else [0, 1, 2, 3]
    raise ValueError(
        f"Input {tensor.name!r} is {tensor.dtype}{list(tensor.shape)}, so it cannot be an image. "
        "Give uint8 of shape (height, width), or with 1 or 3 channels before or after those."
    )


@dataclasses.dataclass
class Leaf(signature.Leaf):
    encoding: str
    tensors: list[str]  # One for each part of the encoding.
    flag: str | None  # The tensor with an element that is zero until this leaf is first written.
    offsets: list[int] | None = None  # Where each part begins, if `tensors` are the shared one.
    flag_offset: int = 0

    @property
    def size(self) -> int:
        return math.prod(self.held_shape)

    def parts(self, tensors: Mapping[str, np.ndarray]) -> Iterator[np.ndarray]:
        """A flat view of each part."""
        for name, start in zip(self.tensors, self.offsets or [0] * len(self.tensors)):
            yield tensors[name].reshape(-1)[start : start + self.size]


@dataclasses.dataclass
class Layout(signature.Layout):
    VERSION: ClassVar[int] = 2
    LEAF: ClassVar[type] = Leaf

    shared: dict[str, int] = dataclasses.field(default_factory=dict)  # That tensor's name and size.
    images: list[str] = dataclasses.field(default_factory=list)

    def state_shapes(self) -> dict[str, tuple[int, ...]]:
        shapes = {name: stored_shape(x.held_shape) for x in self.leaves for name in x.tensors}
        shapes |= {leaf.flag: (1,) for leaf in self.leaves if leaf.flag}
        return shapes | {name: (size,) for name, size in self.shared.items()}

    def state_bytes(self) -> dict[str, int]:
        return {leaf.name: 2 * len(leaf.tensors) * leaf.size for leaf in self.leaves}

    def input_type(self, tensor: Tensor) -> tuple[tuple[int, ...], np.dtype]:
        if tensor.name not in self.images:
            return stored_shape(tensor.held_shape), stored_dtype(tensor.held_dtype)
        shape, order = image_axes(tensor)
        return tuple(shape[axis] for axis in order), np.dtype(np.float32)

    def decode(self, tensors: Mapping[str, np.ndarray]) -> list[np.ndarray]:
        """The value of each leaf, given the package's state tensors."""
        with np.errstate(all="ignore"):
            return [
                leaf.default_array()
                if leaf.flag and not tensors[leaf.flag][leaf.flag_offset]
                else ENCODINGS[leaf.encoding]
                .read(list(leaf.parts(tensors)))
                .astype(leaf.held_dtype)
                for leaf in self.leaves
            ]

    def encode(self, values: Sequence[np.ndarray]) -> dict[str, np.ndarray]:
        tensors = {name: np.zeros(shape, FLOAT16) for name, shape in self.state_shapes().items()}
        for leaf, value in zip(self.leaves, values):
            flat = value.ravel().astype(stored_dtype(value.dtype))
            with new_workspace():
                x = parameter(flat.shape, flat.dtype)
                parts = run(Graph([x], encode(leaf.encoding, x)), [flat])
            if leaf.encoding == "float16":
                leaf.check_narrowed(flat, parts[0])
            for view, part in zip(leaf.parts(tensors), parts):
                view[:] = part
            if leaf.flag:
                tensors[leaf.flag][leaf.flag_offset] = 1
        return tensors


def plan(program: Program, images: Sequence[str]) -> Layout:
    inputs = [x for function in program.functions.values() for x in function.inputs]
    for name in sorted(set(images) - {x.name for x in inputs}):
        raise ValueError(f"`images` names {name!r}, but the inputs are {[x.name for x in inputs]}.")
    leaves = [
        Leaf(**vars(each.leaf), encoding=encoding_for(each.dtype), tensors=[], flag=None)
        for each in program.state
    ]
    large = [leaf for leaf in leaves if leaf.size > _LARGEST_SHARED]
    paths = [
        [*(name for _, name in leaf.path), *filter(None, [part])] or ["state"]
        for leaf in large
        for part in ENCODINGS[leaf.encoding].parts
    ]
    taken = {x.name for each in program.functions.values() for x in (*each.inputs, *each.outputs)}
    shared, *names = tensor_names([["shared"], *paths], taken, "_state")
    remaining = iter(names)
    for leaf in large:
        leaf.tensors = [next(remaining) for _ in ENCODINGS[leaf.encoding].parts]

    # Leaves that are encoded alike and written together lie side by side, to be coded at once.
    groups: dict[tuple[str, tuple[str, ...]], list[Leaf]] = {}
    flagged: dict[tuple[str, ...], list[Leaf]] = {}
    for leaf, each in zip(leaves, program.state):
        if leaf.size <= _LARGEST_SHARED:
            groups.setdefault((leaf.encoding, each.writers), []).append(leaf)
        if any(default.any() for default in each.defaults.values()):
            flagged.setdefault(each.writers, []).append(leaf)
    end = 0
    for (encoding, _), group in groups.items():
        width, count = sum(leaf.size for leaf in group), len(ENCODINGS[encoding].parts)
        for leaf in group:
            leaf.tensors, leaf.offsets = [shared] * count, [end + i * width for i in range(count)]
            end += leaf.size
        end += (count - 1) * width
    for group in flagged.values():
        for leaf in group:
            leaf.flag, leaf.flag_offset = shared, end
        end += 1
    sizes = {shared: -(-end // _WIDTH_MULTIPLE) * _WIDTH_MULTIPLE} if end else {}
    about = program.functions, program.uses_float16, program.constants, program.weights
    return Layout(leaves, *about, sizes, list(images))
