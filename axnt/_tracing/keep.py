"""`keep(*old, new) -> new` stops `jit` from dropping the input of a state that is only written."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from axnt._state.slots import Leaves
from axnt._state.state import Path
from axnt._tracing.scopes import Update
from axnt.quax._interpreter import BUILT_IN_RULES

keep_p = Primitive("keep_state")
keep = keep_p.bind


def _last(*args: Any) -> Any:
    return args[-1]


keep_p.def_impl(_last)
keep_p.def_abstract_eval(_last)
mlir.register_lowering(keep_p, lambda context, *args: args[-1:], cacheable=False)
ad.primitive_jvps[keep_p] = lambda primals, tangents: (keep(*primals), tangents[-1])
ad.primitive_transposes[keep_p] = lambda cotangent, *args: [*[None] * (len(args) - 1), cotangent]
batching.fancy_primitive_batchers[keep_p] = lambda axis, args, dims: (keep(*args), dims[-1])
BUILT_IN_RULES[keep_p] = lambda trace, operands, params: operands[-1]


def keep_inputs(updates: Sequence[Update], before: Mapping[Path, Leaves]) -> Sequence[Update]:
    """Ties the old value of each written key to the first array that is written."""
    old = jax.tree.leaves([before[slot.path] for slot, _, written in updates if written])
    for i, (slot, site, leaves) in enumerate(updates):
        arrays, structure = jax.tree.flatten(leaves)
        if arrays:
            kept = structure.unflatten([keep(*old, arrays[0]), *arrays[1:]])
            return [*updates[:i], (slot, site, kept), *updates[i + 1 :]]
    return updates
