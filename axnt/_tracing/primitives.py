"""Reads and commits as JAX primitives, for when a transform lies between a block and its scope.

The transform then sees both, and JAX's caches keep them. Each passes down through the traces until
it meets that of its scope, or stays in a jaxpr that `carrying.py` will lift it out of.
"""

import threading
import weakref
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, NoReturn

import jax
from jax.extend.core import Effect, Primitive, set_current_trace
from jax.interpreters import ad, batching, mlir

from axnt._python.sites import Site
from axnt._state import random_keys
from axnt._state.slots import Leaves, Slot
from axnt._tracing import jax_internals
from axnt._tracing.jax_internals import Staging
from axnt._tracing.scopes import Repeat, Scope, Update, current

jax_internals.hide_from_tracebacks(__file__)


class Restore(NamedTuple):
    """An `Update` as a jaxpr holds it: without its leaves, which are operands there."""

    slot: Slot
    site: Site
    written: bool


class StateEffect(Effect):
    def __repr__(self) -> str:
        return "State"


STATE_EFFECT = StateEffect()

# JAX's names for the traces that end in a primitive which `carrying.py` handles. State is refused
# under any other, so a name that JAX changes is an error and not a lost write.
CARRYING_TRANSFORMS = frozenset(
    ["scan", "fori_loop", "while_body", "while_cond", "cond", "switch", "checkpoint / remat"]
)


def missing_boundary(slot: Slot, site: Site, staging: Staging | None) -> NoReturn:
    if staging is None or staging.transform in CARRYING_TRANSFORMS:
        raise NameError(
            f"State {slot} is used at {site}, but the call is missing 'state': no boundary is "
            "above it. Decorate the outermost function with `@implicit`. State cannot pass "
            "through a custom derivative, a shard_map or a callback on its way there."
        )
    function = staging.function
    raise NameError(
        f"State {slot} is used at {site}, inside `{function}`, which is traced by "
        f"{staging.transform} and is missing 'state'. Put `@implicit` directly on `{function}`, "
        "below the transform, and pass it the state. To call it from another step, add "
        f"`@managed` on top and call `{function}(..., x)`."
    )


def refuse_staged_state(jaxpr: jax_internals.Jaxpr, staging: Staging | None) -> None:
    """For a trace that `jax.eval_shape` left in JAX's cache, and that is now to be run."""
    for eqn in jaxpr.eqns:
        if eqn.primitive is read_p:
            missing_boundary(eqn.params["slots"][0], eqn.params["site"], staging)


def per_slot(slots: Iterable[Slot], arrays: Iterable[Any]) -> list[Leaves]:
    remaining = iter(arrays)
    return [[next(remaining) for _ in slot.types] for slot in slots]


def _updates(restores: Sequence[Restore], operands: Iterable[Any]) -> list[Update]:
    written = iter(per_slot([each.slot for each in restores if each.written], operands))
    return [(each.slot, each.site, next(written) if each.written else None) for each in restores]


class _Delivery(threading.local):
    arrived = False  # Whether the latest commit reached its scope, or a jaxpr that is carried.


_delivery = _Delivery()


def _check_passes(trace: Any, slot: Slot, site: Site) -> None:
    staging = jax_internals.staged_for(trace)
    is_opaque = staging is not None and staging.transform not in CARRYING_TRANSFORMS
    if jax_internals.is_eager(trace) or (is_opaque and not jax_internals.is_shape_only()):
        missing_boundary(slot, site, staging)


def _written_under(scope: Scope, trace: Any) -> dict[Any, Leaves | None]:
    """What was committed through the derivative `trace`, with the tangents that it left behind."""
    if scope.with_tangents is None:
        scope.with_tangents = weakref.WeakKeyDictionary()
    return scope.with_tangents.setdefault(trace, {})


class _Read(Primitive):
    multiple_results = True

    def bind_with_trace(self, trace: Any, args: Any, avals: Any, params: Any, /) -> list[Any]:
        scope, slots, site = current.scope, params["slots"], params["site"]
        if scope is not None and trace is scope.ledger.trace:
            with set_current_trace(trace):
                values = scope.read(slots, site)
            if scope.ledger.trace is not trace:
                raise TypeError(
                    f"State {slots[0]}, at {site}, starts from a quax Value under a transform, in "
                    "an eager step whose state has none. Start from `axnt.init(step, *args)`."
                )
            return [x for leaves in values for x in leaves]
        _check_passes(trace, slots[0], site)
        arrays = super().bind_with_trace(trace, args, avals, params)
        if scope is None or not jax_internals.differentiates(trace):
            return arrays
        written, values = _written_under(scope, trace), []
        for slot, leaves in zip(slots, per_slot(slots, arrays)):
            if (latest := written.get(slot.path, leaves)) is None:
                raise RuntimeError(
                    f"State {slot} was already restored inside this derivative, and is again at "
                    f"{site}. While JAX checks for leaked tracers, that needs `@in_order` on the "
                    "function that is differentiated."
                )
            values += latest
        return values


class _Commit(Primitive):
    multiple_results = True

    def bind_with_trace(self, trace: Any, args: Any, avals: Any, params: Any, /) -> list[Any]:
        scope, restores = current.scope, params["restores"]
        if scope is not None and trace is scope.ledger.trace:
            _delivery.arrived = True
            with set_current_trace(trace):
                scope.commit(_updates(restores, args), params["repeat"])
            return []
        _check_passes(trace, restores[0].slot, restores[0].site)
        _delivery.arrived = jax_internals.staged_for(trace) is not None
        if scope is not None and jax_internals.differentiates(trace):
            written = _written_under(scope, trace)
            for slot, _, leaves in _updates(restores, args):
                if any(jax_internals.belongs_to(x, trace) for x in leaves or ()):
                    # JAX's leak checker would report these tracers, once the derivative ends.
                    written[slot.path] = (
                        None if jax_internals.settings.jax_check_tracer_leaks else leaves
                    )
                elif leaves is not None:
                    written.pop(slot.path, None)
        return super().bind_with_trace(trace, args, avals, params)


read_p, commit_p = _Read("read_state"), _Commit("commit_state")


def bind_read(slots: Sequence[Slot], site: Site, avals: Sequence[Any]) -> list[Leaves]:
    return per_slot(slots, read_p.bind(slots=tuple(slots), site=site, avals=tuple(avals)))


def bind_commit(updates: Sequence[Update], repeat: Repeat | None) -> None:
    restores = tuple(Restore(slot, site, leaves is not None) for slot, site, leaves in updates)
    arrays = [x for _, _, leaves in updates for x in leaves or ()]
    _delivery.arrived = False
    commit_p.bind(*arrays, restores=restores, repeat=repeat)
    if not _delivery.arrived:  # A transform such as `linear_transpose` kept it.
        missing_boundary(restores[0].slot, restores[0].site, None)


def _commit_jvp(primals: Any, tangents: Any, **params: Any) -> tuple[list[Any], list[Any]]:
    # Outside the derivative the state has no tangent. Inside it, `_written_under` keeps that.
    return commit_p.bind(*primals, **params), []


def _read_batching(axis: Any, args: Any, dims: Any, **params: Any) -> tuple[list[Any], list[Any]]:
    """All lanes read the same state, except that each gets a random stream of its own."""
    arrays, axes, slots = [], [], params["slots"]
    for slot, leaves in zip(slots, per_slot(slots, read_p.bind(**params))):
        differs = slot.is_stream and axis.size != 0 and not jax_internals.maps_over_tangents(axis)
        arrays += [random_keys.for_lanes(x, axis.size) if differs else x for x in leaves]
        axes += [0 if differs else None] * len(leaves)
    return arrays, axes


def _commit_batching(axis: Any, args: Any, dims: Any, **params: Any) -> tuple[list[Any], list[Any]]:
    arrays = []
    for slot, site, pairs in _updates(params["restores"], zip(args, dims)):
        for array, dim in pairs or ():
            if dim is not None and not slot.is_stream:
                raise ValueError(
                    f"State {slot} is written at {site}, under `jax.vmap`, with a value or a "
                    "condition that differs across the batch. For one state per element, map the "
                    'boundary: `managed("streams")(jax.vmap(child))`, where `child` is '
                    "`@implicit`. For one shared state, reduce the value first, with `lax.pmean`."
                )
            # No lane has drawn from the stream that it ends with, so any one of them can go on.
            arrays.append(array if dim is None else jax.lax.index_in_dim(array, 0, dim, False))
    return commit_p.bind(*arrays, **params), []


def _read_lowering(context: Any, slots: Sequence[Slot], site: Site, avals: Any) -> NoReturn:
    missing_boundary(slots[0], site, None)


read_p.def_effectful_abstract_eval(lambda slots, site, avals: (list(avals), {STATE_EFFECT}))
commit_p.def_effectful_abstract_eval(lambda *args, restores, repeat: ([], {STATE_EFFECT}))
mlir.register_lowering(read_p, _read_lowering)
ad.primitive_jvps[commit_p] = _commit_jvp
batching.fancy_primitive_batchers[read_p] = _read_batching
batching.fancy_primitive_batchers[commit_p] = _commit_batching
