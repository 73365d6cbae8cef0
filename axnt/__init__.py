"""Stateful JAX: write code that updates named state, and get pure steps from it."""

from axnt._export.quantised import quantise
from axnt._implicit import Boundary, implicit, unwrap
from axnt._init import init
from axnt._managed import managed
from axnt._restores import restores
from axnt._state.packing import PackedState, pack, unpack
from axnt._state.serialisation import deserialise_filter, serialise_filter
from axnt._state.state import State

__all__ = [
    "Boundary",
    "PackedState",
    "State",
    "deserialise_filter",
    "implicit",
    "init",
    "managed",
    "pack",
    "quantise",
    "restores",
    "serialise_filter",
    "unpack",
    "unwrap",
]
