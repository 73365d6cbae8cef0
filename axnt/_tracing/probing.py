"""How a boundary hands its defaults out through whatever wraps it.

Given `PROBE` for a state, a boundary returns one opaque primitive in place of the defaults. In the
wrapper's jaxpr it is then plain to see what the wrapper did to them: `vmap` may add an axis, but
nothing may change a value.
"""

import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend.core import Literal, Primitive

from axnt._python.wrappers import is_jitted
from axnt._state import random_keys
from axnt._state.slots import Defaults, Slot, slots_of, struct_of
from axnt._state.state import State, items, with_entries
from axnt._tracing import jax_internals
from axnt.quax._interpreter import Interpreter
from axnt.quax._staging import trace_flat

jax_internals.hide_from_tracebacks(__file__)

# The key has no leaves, so it passes through `jit` and `vmap` and is part of their cache keys.
PROBE_KEY = "<not yet initialised>"
PROBE = State({PROBE_KEY: None})

ARRAYS = (jax.Array, np.ndarray, jax.ShapeDtypeStruct)

defaults_p = Primitive("default_state")
defaults_p.multiple_results = True

_CALLS = frozenset(["jit", "shard_map", "checkpoint", "remat2"])
# These move numbers about, or say where they live.
_REARRANGEMENTS = frozenset(
    """broadcast_in_dim convert_element_type copy device_put name optimization_barrier pvary reshape
    reshard sharding_constraint squeeze stop_gradient transpose""".split()  # noqa: SIM905
)


@defaults_p.def_abstract_eval
def _defaults_types(slots: Sequence[Slot]) -> list[Any]:
    structs = jax.tree.leaves([slot.template for slot in slots])
    return [jax.core.ShapedArray(struct.shape, struct.dtype) for struct in structs]


def is_probe(state: State) -> bool:
    return PROBE_KEY in state._positions


def with_defaults(state: State, slots: Sequence[Slot]) -> State:
    structure = jax.tree.structure([slot.template for slot in slots])
    defaults = structure.unflatten(defaults_p.bind(slots=tuple(slots)))
    return with_entries(state, [(slot.path, value) for slot, value in zip(slots, defaults)])


def _declared_shapes(jaxpr: jax_internals.Jaxpr, inputs: Sequence[Any] = ()) -> list[Any]:
    """For each output, the shape of the default that it holds, or None for any other value."""
    shapes = dict(zip(jaxpr.invars, inputs))

    def shape_of(var: Any) -> Any:
        return None if isinstance(var, Literal) else shapes.get(var)

    for eqn in jaxpr.eqns:
        operands = list(map(shape_of, eqn.invars))
        if eqn.primitive is defaults_p:
            shapes.update((var, var.aval.shape) for var in eqn.outvars)
        elif eqn.primitive.name in _CALLS:
            body = jax_internals.opened(eqn.params["jaxpr"])
            shapes.update(zip(eqn.outvars, _declared_shapes(body, operands)))
        elif eqn.primitive.name in _REARRANGEMENTS:
            shapes.update(zip(eqn.outvars, operands))
    return list(map(shape_of, jaxpr.outvars))


class _Expander(Interpreter):
    def intercepts(self, primitive: Primitive) -> bool:
        return primitive is defaults_p or primitive.name in _CALLS

    def dispatch(self, primitive: Primitive, operands: list[Any], params: dict[str, Any]) -> Any:
        if primitive is defaults_p:
            return jax.tree.leaves(list(map(Defaults().of, params["slots"])))
        return super().dispatch(primitive, operands, params)


class Keys(NamedTuple):
    """What a step restores."""

    slots: list[Slot]
    outline: Any  # The structure of a state that has one leaf for each slot.
    streams: list[Slot]  # The slots again, with other PRNG keys for each element of a `vmap`.


_GIVE_INIT = (
    "For `init`, pass the boundary under it. For a child, give the first state yourself: "
    "`managed(name, init=...)`."
)

_keys_of_jaxpr: weakref.WeakKeyDictionary[Any, Keys] = weakref.WeakKeyDictionary()


def _name(fn: Any) -> str:
    return f"`{getattr(fn, '__name__', fn)}`"


def _keys_from(jaxpr: jax_internals.Jaxpr, structure: Any, fn: Any) -> Keys:
    """Turns the state that a probed function returned into one slot for each key."""
    result = structure.unflatten(jaxpr.out_avals)
    state = result[0] if type(result) in (tuple, list) and len(result) == 2 else None
    if not isinstance(state, State) or not is_probe(state):
        raise TypeError(
            f"{_name(fn)} must hand its state to an `@implicit` function and return that "
            f"function's `(state, result)`. {_GIVE_INIT}"
        )
    template = jax.tree.map(struct_of, State({k: x for k, x in items(state) if k != PROBE_KEY}))
    structs = jax.tree.leaves_with_path(template)
    wanted = [i < len(structs) for i in range(len(jaxpr.out_avals))]
    defaults, _ = jax_internals.keep_outputs(jaxpr, wanted)
    shapes = _declared_shapes(jax_internals.opened(defaults))
    paths = [(jax.tree_util.keystr(path, simple=True, separator="/"),) for path, _ in structs]
    if None in shapes:
        raise TypeError(
            f"{_name(fn)} changes the state outside its `@implicit` boundary, so what "
            f"{paths[shapes.index(None)][0]!r} starts from cannot be told. {_GIVE_INIT}"
        )
    is_mapped = [struct.shape != shape for (_, struct), shape in zip(structs, shapes)]

    def source() -> list[Any]:
        return _Expander.run(defaults, ())[0]

    def told_apart() -> list[Any]:
        leaves = zip(source(), paths, is_mapped)
        return [random_keys.tell_apart(x, path) if mapped else x for x, path, mapped in leaves]

    slots, outline = slots_of(template, source)
    return Keys(slots, outline, slots_of(template, told_apart)[0] if any(is_mapped) else slots)


def probe(fn: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Keys:
    """The keys that `fn` restores for these arguments, one of which is `PROBE`."""
    try:
        return _probe(fn, args, kwargs)
    except (TypeError, ValueError, AttributeError, KeyError) as error:
        if PROBE_KEY not in str(error):
            raise
        raise TypeError(
            f"{_name(fn)} uses its state outside a boundary: it reads it, loops over it, or gives "
            f"its keys different axes. So axnt cannot find its keys by tracing it. {_GIVE_INIT}"
        ) from error


def _probe(fn: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Keys:
    if is_jitted(fn):
        traced = fn.trace(*args, **kwargs)  # JAX caches this, and so decides what is static.
        if (keys := _keys_of_jaxpr.get(jaxpr := traced.jaxpr)) is None:
            keys = _keys_of_jaxpr[jaxpr] = _keys_from(jaxpr, traced.out_tree, fn)
        return keys
    leaves, structure = jax.tree.flatten((args, kwargs))

    def call(*arrays: Any) -> Any:
        traced = iter(arrays)
        args, kwargs = structure.unflatten(
            next(traced) if isinstance(x, ARRAYS) else x for x in leaves
        )
        return fn(*args, **kwargs)

    arrays = tuple(x for x in leaves if isinstance(x, ARRAYS))
    return _keys_from(*trace_flat(call, jax.tree.structure(arrays), arrays), fn)


def slots_for(fn: Any, position: int, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Slot]:
    """As `probe`, for arguments that leave out the state, which `fn` takes at `position`."""
    return probe(fn, (*args[:position], PROBE, *args[position:]), kwargs).slots
