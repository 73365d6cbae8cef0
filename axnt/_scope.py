"""How a block's reads and writes reach the boundary above it.

Directly under its boundary, a block calls the scope. With a JAX transform in between, it binds a
primitive instead, so that the transform sees the read and the write and JAX's caches keep them.
"""

import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, NoReturn

import jax
from jax.extend.core import Effect, Primitive, set_current_trace
from jax.interpreters import ad, batching

from axnt._sites import Site
from axnt._slots import Leaves, Slot
from axnt._state import Path
from quax import _jax

_jax.hide_from_tracebacks(__file__)


class Restore(NamedTuple):
    """One finished use of a key."""

    slot: Slot
    site: Site
    written: bool


class _Current(threading.local):
    scope: "Scope | None" = None
    arrived = False  # Whether the latest commit reached its scope, or a jaxpr that is carried.


_current = _Current()


class Scope:
    """One namespace in one trace: where values come from, and what has been saved."""

    __slots__ = ("claimed", "fetch", "outer", "restores", "trace", "written")

    def __init__(self, fetch: Callable[[Sequence[Slot], Site], list[Leaves]]) -> None:
        self.fetch = fetch
        self.claimed: dict[str, Site] = {}
        self.restores: list[Restore] = []
        self.written: dict[Path, Leaves] = {}

    def __enter__(self) -> "Scope":
        self.trace, self.outer = _jax.current_trace(), _current.scope
        _current.scope = self
        return self

    def __exit__(self, *exception: object) -> None:
        _current.scope = self.outer

    def read_outer(self, slots: Sequence[Slot], site: Site) -> list[Leaves]:
        """Reads as the code that entered this scope would."""
        _current.scope, inner = self.outer, _current.scope
        try:
            return read(slots, site)
        finally:
            _current.scope = inner

    def check_unclaimed(self, slot: Slot, site: Site) -> None:
        name = slot.path[0]
        if name in self.claimed:
            kind = "Branch" if len(slot.path) > 1 else "State"
            raise RuntimeError(
                f"{kind} {name!r} was already restored in this trace.\n"
                f"  first: {self.claimed[name]}\n  again: {site}\n"
                'To give each call its own state, name a branch for each: `@managed("layer{i}")`. '
                "To update one state several times, call the block from `lax.scan` or "
                "`lax.fori_loop`, with jit enabled."
            )

    def save(self, restores: Sequence[Restore], values: Sequence[Leaves]) -> None:
        for slot, site, _ in restores:
            self.check_unclaimed(slot, site)
        remaining = iter(values)
        for slot, site, written in restores:
            self.claimed[slot.path[0]] = site
            if written:
                self.written[slot.path] = next(remaining)
        self.restores += restores


def read(slots: Sequence[Slot], site: Site) -> list[Leaves]:
    """The current values of `slots`."""
    scope, trace = _current.scope, _jax.current_trace()
    if scope is not None and trace is scope.trace:
        for slot in slots:
            scope.check_unclaimed(slot, site)
        return scope.fetch(slots, site)
    if not slots:
        return []
    if scope is None:
        _missing_boundary(slots[0], site, _jax.staged_for(trace))
    if jax.sharding.get_abstract_mesh().empty:
        avals = [jax.core.ShapedArray(*types) for slot in slots for types in slot.types]
    else:
        # Under a mesh a type includes its sharding, which only the stored value knows.
        with set_current_trace(scope.trace):
            avals = [jax.typeof(x) for leaves in scope.fetch(slots, site) for x in leaves]
    return _split(read_p.bind(slots=tuple(slots), site=site, avals=tuple(avals)), slots)


def commit(restores: Sequence[Restore], values: Sequence[Leaves]) -> None:
    """Ends each restore. `values` has an item for each one that is `written`."""
    scope = _current.scope
    if scope is not None and _jax.current_trace() is scope.trace:
        scope.save(restores, values)
    elif restores:
        _current.arrived = False
        commit_p.bind(*(x for leaves in values for x in leaves), restores=tuple(restores))
        if not _current.arrived:  # A transform such as `linear_transpose` kept it.
            _missing_boundary(restores[0].slot, restores[0].site, None)


def _split(flat: Sequence[Any], slots: Sequence[Slot]) -> list[Leaves]:
    remaining = iter(flat)
    return [[next(remaining) for _ in slot.types] for slot in slots]


def _written_slots(restores: Sequence[Restore]) -> list[Slot]:
    return [restore.slot for restore in restores if restore.written]


def _missing_boundary(slot: Slot, site: Site, staged: tuple[str, str] | None) -> NoReturn:
    if staged is None or staged[0] in CARRYING_TRANSFORMS:
        raise NameError(
            f"State {slot} is used at {site}, but the call is missing 'state': no boundary is "
            "above it. Decorate the outermost function with `@implicit`. State cannot pass "
            "through a custom derivative, a shard_map or a callback on its way there."
        )
    transform, function = staged
    raise NameError(
        f"State {slot} is used at {site}, inside `{function}`, which is traced by {transform} and "
        f"is missing 'state'. Put `@implicit` directly on `{function}`, below the transform, and "
        f"pass it the state. To call it from another step, add `@managed` on top and call "
        f"`{function}(..., x)`."
    )


class _StateEffect(Effect):
    def __repr__(self) -> str:
        return "State"


STATE_EFFECT = _StateEffect()
_jax.allow_in_control_flow(_StateEffect)

# JAX's names for the traces that end in a primitive which `_carrying` handles.
CARRYING_TRANSFORMS = frozenset(
    ["scan", "fori_loop", "while_body", "while_cond", "cond", "switch", "checkpoint / remat"]
)


def _state_primitive(
    name: str,
    first: Callable[..., Sequence[Any]],
    deliver: Callable[..., list[Any]],
) -> Primitive:
    """A primitive that passes down through the transforms until it meets its scope's trace."""
    primitive = Primitive(name)
    primitive.multiple_results = True
    primitive.def_effectful_abstract_eval(lambda *_, avals=(), **__: (list(avals), {STATE_EFFECT}))

    def route(trace: Any, args: Sequence[Any], params: dict[str, Any]) -> list[Any] | None:
        scope = _current.scope
        if scope is not None and trace is scope.trace:
            _current.arrived = True
            with set_current_trace(trace):
                return deliver(args, **params)
        staged = _jax.staged_for(trace)
        if _jax.is_eager(trace) or (staged and staged[0] not in CARRYING_TRANSFORMS):
            slot, site = first(**params)[:2]
            _missing_boundary(slot, site, staged)
        _current.arrived = staged is not None
        return None

    _jax.intercept_bind(primitive, route)
    return primitive


def _deliver_read(_: Any, slots: Sequence[Slot], site: Site, avals: Any) -> list[Any]:
    return [x for leaves in read(slots, site) for x in leaves]


def _deliver_commit(args: Sequence[Any], restores: Sequence[Restore]) -> list[Any]:
    commit(restores, _split(args, _written_slots(restores)))
    return []


read_p = _state_primitive("read_state", lambda slots, site, avals: (slots[0], site), _deliver_read)
commit_p = _state_primitive("commit_state", lambda restores: restores[0], _deliver_commit)


def _commit_jvp(primals: Any, tangents: Any, restores: Any) -> tuple[list[Any], list[Any]]:
    # A key is restored once, so nothing inside this derivative can read what is saved here.
    return commit_p.bind(*primals, restores=restores), []


def _commit_batching(axis: Any, args: Any, dims: Any, restores: Any) -> tuple[list[Any], list[Any]]:
    written = [restore for restore in restores if restore.written]
    for (slot, site, _), axes in zip(written, _split(dims, _written_slots(restores))):
        if any(axis is not None for axis in axes):
            raise ValueError(
                f"State {slot} is written at {site}, under `jax.vmap`, with a value or a condition "
                "that differs across the batch. For one state per element, map the boundary: "
                '`managed("streams")(jax.vmap(child))`, where `child` is `@implicit`. For one '
                "shared state, reduce the value first, with `lax.pmean`."
            )
    return commit_p.bind(*args, restores=restores), []


ad.primitive_jvps[commit_p] = _commit_jvp
batching.fancy_primitive_batchers[commit_p] = _commit_batching
