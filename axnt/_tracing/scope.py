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

from axnt._python.sites import Site
from axnt._state.slots import Leaves, Slot
from axnt._state.state import Path
from axnt._tracing import jax_internals

jax_internals.hide_from_tracebacks(__file__)


# One finished use of a key. The leaves are None if it was only read.
Update = tuple[Slot, Site, Leaves | None]
Fetch = Callable[[Sequence[Slot], Site], list[Leaves]]


class Restore(NamedTuple):
    """An `Update` as a jaxpr holds it: without its leaves, which are operands there."""

    slot: Slot
    site: Site
    written: bool


class _Current(threading.local):
    scope: "Scope | None" = None
    arrived = False  # Whether the latest commit reached its scope, or a jaxpr that is carried.


_current = _Current()


class Scope:
    """One namespace in one trace: where values come from, and what has been saved."""

    __slots__ = ("claimed", "fetch", "slots", "trace", "updates")

    prefix: Path = ()  # The branches that `fetch` and `updates` have in front of each path.

    def __init__(self, fetch: Fetch) -> None:
        self.fetch = fetch
        self.claimed: dict[str, Site] = {}
        self.updates: list[Update] = []
        self.slots: list[Slot] = []  # The updates without their values, to outlive the call.
        self.trace = jax_internals.current_trace()

    def check_unclaimed(self, slots: Sequence[Slot], site: Site) -> None:
        for slot in slots:
            if (name := slot.path[0]) in self.claimed:
                raise RuntimeError(
                    f"{'Branch' if len(slot.path) > 1 else 'State'} {name!r} was already restored "
                    f"in this trace.\n  first: {self.claimed[name]}\n  again: {site}\n"
                    "To give each call its own state, name a branch for each: "
                    '`@managed("layer{i}")`. To update one state several times, call the block '
                    "from `lax.scan` or `lax.fori_loop`, with jit enabled."
                )

    def read(self, slots: Sequence[Slot], site: Site) -> list[Leaves]:
        """The current values of `slots`."""
        if self.claimed:
            self.check_unclaimed(slots, site)
        return self.fetch(slots, site)

    def commit(self, updates: Sequence[Update]) -> None:
        """Ends the use of each key."""
        claimed, prefix = self.claimed, self.prefix
        if claimed:
            for slot, site, _ in updates:
                self.check_unclaimed([slot], site)
        for update in updates:
            slot, site, leaves = update
            claimed[slot.path[0]] = site
            if prefix:
                update = slot.under(prefix), site, leaves
            self.updates.append(update)
            self.slots.append(update[0])


class ChildScope(Scope):
    """The namespace of a child that runs in place.

    With no transform in between it shares its parent's `fetch`, so a read is one step at any depth.
    """

    __slots__ = ("branch", "is_clear", "parent", "prefix", "site")

    def __init__(self, branch: Path, site: Site) -> None:
        outer = _current.scope
        super().__init__(lambda slots, _: call_in(outer, _RELAY.read, (slots, site), {}))
        self.branch, self.prefix, self.site, self.is_clear = branch, branch, site, False
        self.parent = scope_for(self.trace)
        if isinstance(self.parent, Scope):
            self.fetch, self.prefix = self.parent.fetch, self.parent.prefix + branch

    def check_unclaimed(self, slots: Sequence[Slot], site: Site) -> None:
        super().check_unclaimed(slots, site)
        # No scope above can claim a name while this one runs, so a branch need ask only once.
        if isinstance(self.parent, Scope) and slots and not self.is_clear:
            self.parent.check_unclaimed([slot.under(self.branch) for slot in slots], self.site)
            self.is_clear = bool(self.branch)

    def read(self, slots: Sequence[Slot], site: Site) -> list[Leaves]:
        self.check_unclaimed(slots, site)
        return self.fetch([slot.under(self.prefix) for slot in slots], site)

    def hand_over(self) -> None:
        """Commits the child's updates above it, where the one call claims them all."""
        if not isinstance(self.parent, Scope):
            self.parent.commit([(slot, self.site, leaves) for slot, _, leaves in self.updates])
        elif self.updates:
            self.parent.claimed.update(dict.fromkeys(self.branch or self.claimed, self.site))
            self.parent.updates += self.updates
            self.parent.slots += self.slots


def call_in(
    scope: Scope | None, fn: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]
) -> Any:
    _current.scope, outer = scope, _current.scope
    try:
        return fn(*args, **kwargs)
    finally:
        _current.scope = outer


class _Relay:
    """Stands in for the scope, where a transform lies in between."""

    def read(self, slots: Sequence[Slot], site: Site) -> list[Leaves]:
        scope = _current.scope
        if not slots:
            return []
        if scope is None:
            _missing_boundary(
                slots[0], site, jax_internals.staged_for(jax_internals.current_trace())
            )
        if jax.sharding.get_abstract_mesh().empty:
            avals = [jax.core.ShapedArray(*types) for slot in slots for types in slot.types]
        else:
            # Under a mesh a type includes its sharding, which only the stored value knows.
            with set_current_trace(scope.trace):
                avals = [jax.typeof(x) for leaves in scope.read(slots, site) for x in leaves]
        remaining = iter(read_p.bind(slots=tuple(slots), site=site, avals=tuple(avals)))
        return [[next(remaining) for _ in slot.types] for slot in slots]

    def commit(self, updates: Sequence[Update]) -> None:
        if not updates:
            return
        _current.arrived = False
        restores = tuple(Restore(slot, site, leaves is not None) for slot, site, leaves in updates)
        commit_p.bind(*(x for *_, leaves in updates for x in leaves or ()), restores=restores)
        if not _current.arrived:  # A transform such as `linear_transpose` kept it.
            _missing_boundary(restores[0].slot, restores[0].site, None)


_RELAY = _Relay()


def in_boundary() -> bool:
    return _current.scope is not None


def scope_for(trace: Any) -> Scope | _Relay:
    """Where code that runs under `trace`, the current one, reads and commits."""
    scope = _current.scope
    return scope if scope is not None and scope.trace is trace else _RELAY


def _updates(restores: Sequence[Restore], operands: Sequence[Any]) -> list[Update]:
    remaining = iter(operands)
    return [
        (slot, site, [next(remaining) for _ in slot.types] if written else None)
        for slot, site, written in restores
    ]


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
jax_internals.allow_in_control_flow(_StateEffect)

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
                return deliver(scope, args, **params)
        staged = jax_internals.staged_for(trace)
        if jax_internals.is_eager(trace) or (staged and staged[0] not in CARRYING_TRANSFORMS):
            slot, site = first(**params)[:2]
            _missing_boundary(slot, site, staged)
        _current.arrived = staged is not None
        return None

    jax_internals.intercept_bind(primitive, route)
    return primitive


def _deliver_read(scope: Scope, _: Any, slots: Sequence[Slot], site: Site, avals: Any) -> list[Any]:
    return [x for leaves in scope.read(slots, site) for x in leaves]


def _deliver_commit(scope: Scope, args: Sequence[Any], restores: Sequence[Restore]) -> list[Any]:
    scope.commit(_updates(restores, args))
    return []


read_p = _state_primitive("read_state", lambda slots, site, avals: (slots[0], site), _deliver_read)
commit_p = _state_primitive("commit_state", lambda restores: restores[0], _deliver_commit)


def _commit_jvp(primals: Any, tangents: Any, restores: Any) -> tuple[list[Any], list[Any]]:
    # A key is restored once, so nothing inside this derivative can read what is saved here.
    return commit_p.bind(*primals, restores=restores), []


def _commit_batching(axis: Any, args: Any, dims: Any, restores: Any) -> tuple[list[Any], list[Any]]:
    for slot, site, axes in _updates(restores, dims):
        if any(axis is not None for axis in axes or ()):
            raise ValueError(
                f"State {slot} is written at {site}, under `jax.vmap`, with a value or a condition "
                "that differs across the batch. For one state per element, map the boundary: "
                '`managed("streams")(jax.vmap(child))`, where `child` is `@implicit`. For one '
                "shared state, reduce the value first, with `lax.pmean`."
            )
    return commit_p.bind(*args, restores=restores), []


ad.primitive_jvps[commit_p] = _commit_jvp
batching.fancy_primitive_batchers[commit_p] = _commit_batching
