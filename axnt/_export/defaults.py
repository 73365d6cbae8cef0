"""The state that an export starts from."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import Literal

from axnt._export.inlining import inline
from axnt._python.globals import MISSING
from axnt._state.random_keys import is_key
from axnt._state.slots import Defaults, Slot
from axnt._state.state import EMPTY, State, with_entries
from axnt._tracing.store import Store

_COPIES = ("broadcast_in_dim", "convert_element_type", "copy")


def _is_zero(value: Any) -> bool:
    """Bit for bit, so -0.0 is not."""
    is_number = not is_key(getattr(value, "dtype", int))
    return is_number and not np.asarray(value).ravel().view(np.uint8).any()


def _start_at_zero(slots: Sequence[Slot]) -> set[Slot]:
    """Those of these plain arrays whose defaults are zeros, found without making them."""
    jaxpr, arrays = inline(jax.make_jaxpr(lambda: list(map(Defaults().of, slots)))())
    zeros = {var for var, x in zip(jaxpr.invars, arrays) if _is_zero(x)}

    def is_zero(var: Any) -> bool:
        return _is_zero(var.val) if isinstance(var, Literal) else var in zeros

    for eqn in jaxpr.eqns:
        if eqn.primitive.name in _COPIES and all(map(is_zero, eqn.invars)):
            zeros.update(eqn.outvars)
    return {slot for slot, var in zip(slots, jaxpr.outvars) if is_zero(var)}


def first_state(slots: Sequence[Slot], given: State) -> State:
    """Each key from `given`, or else its default.

    An empty cache takes no memory here. A model's caches can outweigh its quantised weights.
    """
    store = Store(given)
    missing = [x for x in slots if x.array_type and store.given_value(x.path) is MISSING]
    zeros = _start_at_zero(missing)

    def value(slot: Slot) -> Any:
        if slot in zeros:
            return np.broadcast_to(np.zeros((), slot.template.dtype), slot.template.shape)
        return slot.unflatten(store.lookup(slot))

    return with_entries(EMPTY, [(slot.path, value(slot)) for slot in slots])
