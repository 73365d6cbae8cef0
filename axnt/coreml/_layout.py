"""The description that a package carries in its metadata: its functions and its state layout."""

import base64
import dataclasses
import json
import zlib
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax.tree_util import DictKey, SequenceKey

from axnt._names import path_parts, tensor_names
from axnt._state.state import State
from axnt.coreml._encodings import ENCODINGS, encoding_for
from axnt.coreml._limits import check_tensor

METADATA_KEY = "axnt.layout"
VERSION = 1


@dataclasses.dataclass
class Tensor:
    """An array as JAX sees it. Core ML gives a scalar the shape `[1]`."""

    name: str
    shape: Sequence[int]
    dtype: str

    @property
    def stored_shape(self) -> tuple[int, ...]:
        return tuple(self.shape) or (1,)

    @property
    def stored_dtype(self) -> np.dtype:
        """Inputs and outputs can only be floats or int32."""
        return np.dtype(self.dtype if self.dtype.startswith("float") else "int32")


@dataclasses.dataclass
class Leaf(Tensor):
    """One array of the state, whose `name` is its path joined by slashes."""

    path: list[list[str]]  # Each step is a container kind (field, key or index) and a name.
    encoding: str
    tensors: list[str]
    flag: str | None  # A state that is zero until this leaf is first written.
    default: str | None  # Base64 of the zlib-compressed bytes, unless they are all zero.

    def default_array(self) -> np.ndarray:
        if self.default is None:
            return np.zeros(self.shape, self.dtype)
        data = zlib.decompress(base64.b64decode(self.default))
        return np.frombuffer(data, self.dtype).reshape(self.shape).copy()


@dataclasses.dataclass
class Function:
    inputs: list[Tensor]
    outputs: list[Tensor]


@dataclasses.dataclass
class Layout:
    leaves: list[Leaf]
    functions: dict[str, Function]
    uses_float16: bool

    def state_shapes(self) -> dict[str, tuple[int, ...]]:
        shapes = {name: leaf.stored_shape for leaf in self.leaves for name in leaf.tensors}
        return shapes | {leaf.flag: (1,) for leaf in self.leaves if leaf.flag}

    def to_json(self) -> str:
        return json.dumps({"version": VERSION, **dataclasses.asdict(self)})

    @classmethod
    def from_json(cls, text: str) -> "Layout":
        data = json.loads(text)
        if data["version"] > VERSION:
            raise ValueError(
                f"This package has state layout {data['version']}, and this axnt reads up to "
                f"{VERSION}. Upgrade axnt."
            )
        functions = {
            name: Function(*([Tensor(**t) for t in each[side]] for side in ("inputs", "outputs")))
            for name, each in data["functions"].items()
        }
        return cls([Leaf(**leaf) for leaf in data["leaves"]], functions, data["uses_float16"])

    def decode(self, tensors: Mapping[str, np.ndarray]) -> list[np.ndarray]:
        """The value of each leaf, given the package's state tensors."""
        return [
            leaf.default_array()
            if leaf.flag and not tensors[leaf.flag].any()
            else ENCODINGS[leaf.encoding]
            .decode([tensors[name] for name in leaf.tensors])
            .astype(leaf.dtype)
            .reshape(leaf.shape)
            for leaf in self.leaves
        ]

    def tree(self, values: Sequence[Any]) -> State:
        return (
            _nest([(leaf.path, x) for leaf, x in zip(self.leaves, values)]) if values else State()
        )


def _nest(entries: Sequence[tuple[Sequence[Any], Any]]) -> Any:
    """Rebuilds the containers. The user's own classes are not in the package, and become States."""
    if not entries[0][0]:
        return entries[0][1]
    groups: dict[str, list[Any]] = {}
    for path, value in entries:
        groups.setdefault(path[0][1], []).append((path[1:], value))
    children = {name: _nest(group) for name, group in groups.items()}
    kind = entries[0][0][0][0]
    if kind == "index":
        return tuple(children.get(str(i)) for i in range(max(map(int, children)) + 1))
    return children if kind == "key" else State(children)


PathKey = tuple[tuple[str, str], ...]


def leaves_by_path(state: State) -> dict[PathKey, Any]:
    kinds = {DictKey: "key", SequenceKey: "index"}
    return {
        tuple(zip([kinds.get(type(key), "field") for key in path], path_parts(path))): leaf
        for path, leaf in jax.tree.leaves_with_path(state)
    }


def path_key(leaf: Leaf) -> PathKey:
    return tuple((kind, name) for kind, name in leaf.path)


def _pack_default(array: np.ndarray) -> str | None:
    return base64.b64encode(zlib.compress(array.tobytes(), 1)).decode() if array.any() else None


def plan_state(starts: Mapping[str, State], taken: set[str], half: bool) -> list[Leaf]:
    """Lays out the state that the functions share, given what each one starts from."""
    users: dict[PathKey, dict[str, Any]] = {}
    for function, start in starts.items():
        for path, default in leaves_by_path(start).items():
            users.setdefault(path, {})[function] = default
    leaves: list[Leaf] = []
    flags: dict[tuple[str, ...], list[Leaf]] = {}
    for path, defaults in sorted(users.items()):
        name = "/".join(part for _, part in path)
        first = next(iter(defaults.values()))
        check_tensor(f"State {name!r}", first)
        types = {f: f"{x.dtype}{list(x.shape)}" for f, x in defaults.items()}
        if len(set(types.values())) > 1:
            raise ValueError(
                f"The functions disagree on state {name!r}: {types}. Declare it alike."
            )
        leaf = Leaf(
            name, first.shape, str(first.dtype), [list(step) for step in path],
            encoding_for(first.dtype, half), [], None, _pack_default(np.asarray(first)),
        )  # fmt: skip
        leaves.append(leaf)
        if any(np.asarray(x).any() for x in defaults.values()):
            # Leaves that the same functions write are first written together.
            flags.setdefault(tuple(defaults), []).append(leaf)
    paths = [
        [*(name for _, name in leaf.path), *filter(None, [part])]
        for leaf in leaves
        for part in ENCODINGS[leaf.encoding].parts
    ]
    names = iter(tensor_names([*paths, *(["started", *group] for group in flags)], taken, "_state"))
    for leaf in leaves:
        leaf.tensors = [next(names) for _ in ENCODINGS[leaf.encoding].parts]
    for group, flag in zip(flags.values(), names):
        for leaf in group:
            leaf.flag = flag
    return leaves
