"""Worked quax types. Each loads, and registers its rules, when it is first used."""

import importlib
from types import ModuleType

__all__ = ["lora", "named", "prng", "sparse", "structured_matrices", "unitful", "zero"]


def __getattr__(name: str) -> ModuleType:
    if name in (*__all__, "hijax"):
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
