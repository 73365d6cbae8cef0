"""Names for tensors that are unique, and that Core ML accepts unchanged."""

import collections
import re
import zlib
from collections.abc import Collection, Sequence
from typing import Any

import jax

RESERVED = frozenset(
    [
        "any",
        "bool",
        "bf16",
        "dict",
        "false",
        "fp16",
        "fp32",
        "fp64",
        "func",
        "int8",
        "int16",
        "int32",
        "int64",
        "list",
        "program",
        "state",
        "string",
        "tensor",
        "true",
        "tuple",
        "uint8",
        "uint16",
        "uint32",
        "uint64",
    ]
)

# coremltools names its own operations `mul_0`, `reduce_sum_3_axes_0` and so on.
_OPERATION = re.compile(
    r"(abs|add|cast|ceil|concat|cond|const|conv|conv_transpose|coreml_update_state|cos|equal|erf|"
    r"exp|expand_dims|fill\w*|floor\w*|gather\w*|gelu|greater\w*|identity|less\w*|linear|log|"
    r"logical_\w+|matmul|maximum|minimum|mod|mul|pad|pow|read_state|real_div|reduce_\w+|reshape|"
    r"reverse|round|rsqrt|scatter\w*|select|shape|sigmoid|sign|sin|slice_\w+|softmax|sqrt|"
    r"squeeze|sub|tanh|tile|topk|transpose|while_loop)_\d+(_\w+)?"
)


def path_parts(path: Sequence[Any]) -> list[str]:
    return [jax.tree_util.keystr((key,), simple=True) for key in path]


def _valid(name: str) -> str:
    name = re.sub(r"[^A-Za-z0-9_]", "_", name)
    if not name[:1].isalpha() or _OPERATION.fullmatch(name):
        return f"var_{name}"
    return f"{name}_" if name in RESERVED else name


def tensor_names(
    paths: Sequence[Sequence[str]], taken: Collection[str] = (), suffix: str = ""
) -> list[str]:
    """A name for each path. A `taken` one gets `suffix`, and any that still clash a checksum."""
    names = [_valid("_".join(path)) for path in paths]
    names = [name + suffix if name in taken else name for name in names]
    uses = collections.Counter([*names, *taken])
    return [
        name if uses[name] == 1 else f"{name}_{zlib.crc32(ascii(list(path)).encode()):08x}"
        for name, path in zip(names, paths)
    ]


def leaf_names(tree: Any) -> list[str]:
    return tensor_names([path_parts(path) for path, _ in jax.tree.leaves_with_path(tree)])
