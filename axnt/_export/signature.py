"""What a package says about itself in its metadata: its functions, and the leaves of its state."""

import base64
import dataclasses
import json
import re
import zlib
from collections.abc import Sequence
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import DictKey, SequenceKey

from axnt._export.graph.node import is_symbolic
from axnt._export.refusals import UnsupportedError
from axnt._names import path_parts
from axnt._state.state import State

METADATA_KEY = "axnt.layout"
KEY = "key<fry>"

# What a graph holds each dtype in. A complex number and a key are pairs, along one more axis.
_HELD = {
    **{name: name for name in ("bool", "float16", "float32")},
    **{
        f"{sign}int{bits}": f"{sign}int{max(bits, 8)}"
        for sign in ("", "u")
        for bits in (4, 8, 16, 32)
    },
    **{"bfloat16": "float32", "complex64": "float32", KEY: "uint32"},
}


def can_hold(dtype: Any) -> bool:
    return str(dtype) in _HELD


def dtype_advice(dtype: Any) -> str:
    if jnp.issubdtype(dtype, jax.dtypes.prng_key):
        return "Use JAX's default generator: `jax.random.key(seed)`."
    return "Use a dtype of at most 32 bits, such as float32 or int32, with `jax_enable_x64` off."


def check_dtype(what: str, dtype: Any) -> None:
    if not can_hold(dtype):
        raise UnsupportedError(
            f"{what} has dtype {dtype}, which a package cannot hold. {dtype_advice(dtype)}"
        )


def held(x: Any) -> np.ndarray:
    """An array of JAX's, as a graph holds it."""
    array = np.asarray(jax.random.key_data(x) if str(x.dtype) == KEY else x)
    if array.dtype.kind == "c":
        return np.stack([array.real, array.imag], -1)
    return array.astype(_HELD.get(str(array.dtype), array.dtype), copy=False)


@dataclasses.dataclass
class Tensor:
    """An array as JAX sees it. In a loaded package, a symbolic size is its text."""

    name: str
    shape: Sequence[Any]
    dtype: str

    @staticmethod
    def of(name: str, aval: Any, role: str) -> "Tensor":
        check_dtype(f"{role} {name!r}", aval.dtype)
        if role == "State" and is_symbolic(aval.shape):
            raise UnsupportedError(
                f"State {name!r} has the symbolic shape {aval.shape}, and a package's state has a "
                "fixed one. Give it the largest size that it will need."
            )
        if role == "Input" and not all(re.fullmatch(r"\w+", str(size)) for size in aval.shape):
            raise UnsupportedError(
                f"Input {name!r} has the symbolic shape {aval.shape}. Let each axis be a number "
                "or one variable."
            )
        if 0 in aval.shape:
            raise UnsupportedError(
                f"{role} {name!r} is empty, which a package's cannot be. Drop it."
            )
        return Tensor(name, aval.shape, str(aval.dtype))

    @property
    def held_shape(self) -> tuple[int, ...]:
        return (*self.shape, 2) if self.dtype in ("complex64", KEY) else tuple(self.shape)

    @property
    def held_dtype(self) -> np.dtype:
        return np.dtype(_HELD[self.dtype])

    def from_held(self, array: Any) -> Any:
        array = np.asarray(array).astype(self.held_dtype, copy=False)
        array = array if is_symbolic(self.shape) else array.reshape(self.held_shape)
        if self.dtype == KEY:
            return jax.random.wrap_key_data(array, impl="threefry2x32")
        if self.dtype == "complex64":
            return np.ascontiguousarray(array).view(np.complex64)[..., 0]
        return array.astype(jnp.dtype(self.dtype), copy=False)


# Each step is a container kind (field, key or index) and a name.
Path = tuple[tuple[str, str], ...]


def leaves_by_path(state: Any) -> dict[Path, Any]:
    """The arrays of a state. Whatever else a pure step keeps there is fixed at export."""
    kinds = {DictKey: "key", SequenceKey: "index"}
    return {
        tuple(zip([kinds.get(type(key), "field") for key in path], path_parts(path))): leaf
        for path, leaf in jax.tree.leaves_with_path(state)
        if hasattr(leaf, "dtype") or isinstance(leaf, int | float | complex)
    }


def show_path(path: Sequence[Sequence[str]]) -> str:
    return "/".join(name for _, name in path) or "state"


def checksum(x: Any) -> int:
    is_key = jnp.issubdtype(x.dtype, jax.dtypes.prng_key)
    array = np.ascontiguousarray(jax.random.key_data(x) if is_key else x)
    return zlib.crc32(array.reshape(-1).view(np.uint8).data)


@dataclasses.dataclass
class Leaf(Tensor):
    """One array of the state, whose `name` is its path joined by slashes."""

    path: Sequence[Sequence[str]]
    default: str | None  # Base64 of the zlib-compressed held bytes, unless they are all zero.

    @property
    def key(self) -> Path:
        return tuple((kind, name) for kind, name in self.path)

    def default_array(self) -> np.ndarray:
        if self.default is None:
            return np.zeros(self.held_shape, self.held_dtype)
        data = zlib.decompress(base64.b64decode(self.default))
        return np.frombuffer(data, self.held_dtype).reshape(self.held_shape).copy()

    def check_narrowed(self, value: np.ndarray, narrowed: np.ndarray) -> None:
        if (np.isinf(narrowed) & np.isfinite(value)).any():
            raise ValueError(
                f"State {self.name!r} is float16 in this package, and has values that do not fit "
                'in it. Export without `precision="float16"`, or with them in `state=`.'
            )


def pack_default(array: np.ndarray) -> str | None:
    return base64.b64encode(zlib.compress(array.tobytes(), 1)).decode() if array.any() else None


@dataclasses.dataclass
class Constant(Leaf):
    """A leaf that no function changes, so that it is a weight or is left out."""

    checksum: int
    is_kept: bool  # Whether it is small enough for `default` to hold it.


@dataclasses.dataclass
class Function:
    inputs: list[Tensor]
    outputs: list[Tensor]
    # The least and the greatest value of each symbolic size.
    limits: dict[str, Sequence[int]] = dataclasses.field(default_factory=dict)


@dataclasses.dataclass
class Layout:
    """A target says which version it writes, and which kind of `Leaf` it has."""

    VERSION: ClassVar[int]
    LEAF: ClassVar[type]

    leaves: list[Any]
    functions: dict[str, Function]
    uses_float16: bool
    constants: list[Constant] = dataclasses.field(default_factory=list)
    weights: str | None = None  # The export's `weights=`.

    def to_json(self) -> str:
        def plain(x: Any) -> Any:
            return vars(x) if dataclasses.is_dataclass(x) else str(x)  # Or a symbolic size.

        return json.dumps({"version": self.VERSION, **vars(self)}, default=plain)

    @classmethod
    def from_json(cls, text: str) -> Self:
        data = json.loads(text)
        if (version := data.pop("version")) > cls.VERSION:
            raise ValueError(
                f"This package has state layout {version}, and this axnt reads up to "
                f"{cls.VERSION}. Upgrade axnt."
            )
        for each in data["functions"].values():
            each.update({side: [Tensor(**x) for x in each[side]] for side in ("inputs", "outputs")})
        data["functions"] = {name: Function(**each) for name, each in data["functions"].items()}
        data["leaves"] = [cls.LEAF(**leaf) for leaf in data["leaves"]]
        data["constants"] = [Constant(**leaf) for leaf in data.get("constants", [])]
        return cls(**data)


def nest(entries: Sequence[tuple[Sequence[Sequence[str]], Any]]) -> Any:
    """Rebuilds the containers. The user's own classes are not in the package, and become States."""
    if not entries:
        return State()
    first_path, first_value = entries[0]
    if not first_path:
        return first_value
    groups: dict[str, list[Any]] = {}
    for ((_, name), *rest), value in entries:
        groups.setdefault(name, []).append((rest, value))
    children = {name: nest(group) for name, group in groups.items()}
    kind, _ = first_path[0]
    if kind == "index":
        return tuple(children.get(str(i)) for i in range(max(map(int, children)) + 1))
    return children if kind == "key" else State(children)
