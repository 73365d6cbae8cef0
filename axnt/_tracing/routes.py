"""The way from a block or a child to the scope above it: a plain call, or through a transform."""

import dataclasses
import itertools
import sys
from collections.abc import Callable, Sequence
from types import FrameType
from typing import Any, NoReturn, Protocol

import jax
from jax.extend.core import set_current_trace

from axnt._python.sites import Site, frames_from, is_equinox
from axnt._state.slots import Leaves, Slot
from axnt._state.state import Path
from axnt._tracing import jax_internals, stale_traces
from axnt._tracing.primitives import CARRYING_TRANSFORMS, bind_commit, bind_read, missing_boundary
from axnt._tracing.scopes import Ledger, Repeat, Scope, Update, call_in, current

jax_internals.hide_from_tracebacks(__file__)


class Route(Protocol):
    def read(self, slots: Sequence[Slot], site: Site) -> list[Leaves]: ...

    def commit(self, updates: Sequence[Update], repeat: Repeat | None = None) -> None: ...


def route_from(trace: Any) -> Route:
    """Where code that runs under `trace`, the current one, reads and commits."""
    scope = current.scope
    if scope is not None and scope.ledger.trace is trace:
        return scope
    outside = _outside_library_jit(scope, trace)
    if outside is None or jax_internals.is_shape_only():
        return _Relay(scope)
    return _ReadOnly(scope, outside)


class _Relay:
    """Binds primitives, for the transforms in between to see."""

    def __init__(self, scope: Scope | None) -> None:
        self.scope = scope

    def read(self, slots: Sequence[Slot], site: Site) -> list[Leaves]:
        if not slots:
            return []
        scope, trace = self.scope, jax_internals.current_trace()
        is_cut_off = scope is None or scope.ledger.trace not in jax_internals.enclosing(trace)
        if is_cut_off and not jax_internals.is_shape_only():
            missing_boundary(slots[0], site, jax_internals.staged_for(trace))
        if scope is None or is_cut_off or jax.sharding.get_abstract_mesh().empty:
            avals = [aval for slot in slots for aval in _declared_types(slot)]
        else:
            avals = [aval for slot in slots for aval in _stored_types(scope, slot, site)]
        return call_in(scope, bind_read, (slots, site, avals), {})

    def commit(self, updates: Sequence[Update], repeat: Repeat | None = None) -> None:
        if updates:
            call_in(self.scope, bind_commit, (updates, repeat), {})


def _declared_types(slot: Slot) -> list[Any]:
    return [jax.core.ShapedArray(shape, dtype) for shape, dtype in slot.types]


def _stored_types(scope: Scope, slot: Slot, site: Site) -> list[Any]:
    """Under a mesh a type includes its sharding, which only the stored value knows."""
    (placed,) = scope.placed([slot])
    if placed.per_iteration or placed.has_values:
        return _declared_types(slot)
    with set_current_trace(scope.ledger.trace):
        return list(map(jax.typeof, scope.ledger.peek(placed, site)))


def _outside_library_jit(scope: Scope | None, trace: Any) -> Any:
    """The trace around the outermost `equinox.filter_jit` between here and the scope, if any."""
    outside = None
    for each in jax_internals.enclosing(trace):
        if scope is None or each is scope.ledger.trace:
            return outside
        staging = jax_internals.staged_for(each)
        if (
            staging
            and staging.transform not in CARRYING_TRANSFORMS
            and is_equinox(staging.filename)
        ):
            outside = each.parent_trace
    return None


class _ReadOnly:
    """Reads from outside the `filter_jit` of a solver, such as diffrax's, which closes over it."""

    def __init__(self, scope: Scope | None, outside: Any) -> None:
        self.scope, self.outside = scope, outside

    def read(self, slots: Sequence[Slot], site: Site) -> list[Leaves]:
        stale_traces.note_read(itertools.takewhile(self._is_inside, frames_from(sys._getframe())))
        slots = [dataclasses.replace(slot, repeatable=True) for slot in slots]
        with set_current_trace(self.outside):
            route = call_in(self.scope, route_from, (self.outside,), {})
            values = route.read(slots, site)
            route.commit([(slot, site, None) for slot in slots])
        return values

    def _is_inside(self, frame: FrameType) -> bool:
        enters_a_scope = frame.f_code in (call_in.__code__, call_as_child.__code__)
        return not (enters_a_scope and frame.f_locals["scope"] is self.scope)

    def commit(self, updates: Sequence[Update], repeat: Repeat | None = None) -> None:
        for slot, site, written in updates:
            if written is not None:
                raise NameError(
                    f"State {slot} is written at {site}, inside an `equinox.filter_jit` that is "
                    "missing 'state'. There, as in a diffrax or optimistix solver, a block may "
                    "only read. Write after the call, or put `@implicit` under the `filter_jit` "
                    "and `@managed` above it."
                )


def needs_loop(slot: Slot, site: Site) -> NoReturn:
    raise TypeError(
        f"State {slot}, at {site}, is declared `per_iteration`, but the nearest loop between it "
        "and its boundary has no known length, or there is none. Call the child from `lax.scan`, "
        "`lax.map`, or a `lax.fori_loop` with Python ints for bounds."
    )


class _Iteration:
    """Serves `per_iteration` state in a scan that `jax.disable_jit` runs in Python."""

    def __init__(self, outer: Route, index: int, length: int) -> None:
        self.outer, self.index, self.length = outer, index, length
        self.stacks: dict[Path, tuple[Slot, Leaves]] = {}

    def read(self, slots: Sequence[Slot], site: Site) -> list[Leaves]:
        stacked = [slot.stacked(self.length) for slot in slots]
        for slot, leaves in zip(stacked, self.outer.read(stacked, site)):
            self.stacks[slot.path] = slot, leaves
        return [[x[self.index] for x in self.stacks[slot.path][1]] for slot in slots]

    def commit(self, updates: Sequence[Update], repeat: Repeat | None = None) -> None:
        stacked: list[Update] = []
        for row, site, written in updates:
            slot, stacks = self.stacks[row.path]
            changed = [x.at[self.index].set(new) for x, new in zip(stacks, written or ())]
            stacked.append((slot, site, None if written is None else changed))
        self.outer.commit(stacked, repeat)


def route_for_child(per_iteration: bool) -> Route:
    route = route_from(jax_internals.current_trace())
    if per_iteration and (loop := jax_internals.unrolled_loop()):
        iteration = jax_internals.iteration_of(loop)
        return route if iteration is None else _Iteration(route, *iteration)
    return route


def call_as_child(
    fn: Callable[..., Any],
    args: Sequence[Any],
    kwargs: dict[str, Any],
    site: Site,
    branch: Path = (),
    *,
    in_order: bool = False,
    per_iteration: bool = False,
) -> Any:
    """Runs `fn` in place, in a scope of its own. If it raises, it saves nothing."""
    route = route_for_child(per_iteration)
    parent = route if isinstance(route, Scope) else Scope(Ledger(route.read), is_relayed=True)
    scope, ledger = parent.child(branch, site, in_order, per_iteration), parent.ledger
    start = len(ledger.saved), len(ledger.replaced)
    current.scope, outer = scope, current.scope  # `call_in` would cost each level a frame.
    try:
        result = fn(*args, **kwargs)
    except BaseException:
        ledger.roll_back(*start)
        raise
    finally:
        current.scope = outer
    if parent is route:
        scope.close()
    else:
        route.commit([(slot, site, new) for slot, _, new in ledger.saved.values()], ledger.repeat)
    return result
