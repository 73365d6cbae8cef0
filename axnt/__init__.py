"""Stateful JAX: write code that updates named state, and get pure steps from it."""

from axnt._export.quantised import quantise
from axnt._implicit import Boundary, implicit, unwrap
from axnt._in_order import in_order
from axnt._init import init
from axnt._managed import managed
from axnt._random import next_key, reseed
from axnt._restores import restores
from axnt._resume import resume
from axnt._state.packing import PackedState, pack, unpack
from axnt._state.serialisation import deserialise_filter, serialise_filter
from axnt._state.state import State
from axnt._tracing import hooks as _hooks

_hooks.install()

__all__ = [
    "Boundary",
    "PackedState",
    "State",
    "deserialise_filter",
    "implicit",
    "in_order",
    "init",
    "managed",
    "next_key",
    "pack",
    "quantise",
    "reseed",
    "restores",
    "resume",
    "serialise_filter",
    "unpack",
    "unwrap",
]
