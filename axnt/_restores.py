"""`@restores`: a block, whose named state lives in its module's globals while it runs."""

import functools
import inspect
import keyword
import sys
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax

from axnt._python.closures import hidden_user, nested_code, tagged
from axnt._python.globals import MISSING, Call, Variable, variable_for
from axnt._python.sites import Site, call_site, definition
from axnt._python.wrappers import is_transform, layers, signature_of, supports_descriptors
from axnt._state.declarations import Declaration
from axnt._state.random_keys import STREAM
from axnt._state.slots import Leaves, Slot, unflatten_all
from axnt._tracing import jax_internals, stale_traces
from axnt._tracing.routes import route_from
from axnt._tracing.scopes import Update
from axnt.quax import _other_quax

jax_internals.hide_from_tracebacks(__file__)

Fn = TypeVar("Fn", bound=Callable[..., Any])


def _declare(key: str, default: Any) -> Declaration[Slot]:
    if not key.isidentifier() or keyword.iskeyword(key):
        raise ValueError(f"State key {key!r} becomes a global, so it must be a Python identifier.")
    if key == STREAM:
        raise ValueError(f"State key {key!r} holds the stream of `axnt.next_key`. Rename it.")
    return Declaration(key, default, functools.partial(Slot.declare, (key,)))


def _innermost(fn: Callable[..., Any], keys: Sequence[str]) -> Any:
    """The function whose globals hold the state. Refuses one that could not use them."""
    *wrappers, inner = layers(fn)
    name = getattr(inner, "__name__", repr(inner))
    for wrapper in wrappers:
        if is_transform(wrapper):
            raise TypeError(
                f"`{name}` has a transform under `@restores({keys[0]}=...)`, which would hide its "
                "writes. Put `@restores` directly on the function, and the transform above it."
            )
    if not inspect.isfunction(inner):
        raise TypeError(f"`@restores` takes a Python function, not {inner!r}. Wrap it in a `def`.")
    if hidden := hidden_user(inner, keys):
        return _innermost(hidden, keys)
    code = inner.__code__
    if code.co_flags & (inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR):
        raise TypeError(
            f"`{name}` is a generator or coroutine, so its body would run after {keys[0]!r} is "
            "saved. Move the update into a plain function, and decorate that."
        )
    for key in keys:
        if key in (*code.co_varnames, *code.co_cellvars, *code.co_freevars):
            fix = (
                "Rename one of them"
                if key in signature_of(inner).parameters
                else f"Add `global {key}` to its body"
            )
            raise TypeError(
                f"State {key!r} is a local variable or parameter in `{name}`, so writes to it "
                f"would be lost. {fix}."
            )
    return inner


def _update(slot: Slot, old: Leaves, value: Any, site: Site) -> Update:
    if value is MISSING:
        raise NameError(f"State {slot} was deleted at {site}. Assign it instead.")
    leaves, written = slot.flatten(value, site), None
    for leaf, was in zip(leaves, old):
        if leaf is was:
            continue
        written = leaves
        if isinstance(leaf, jax.core.Tracer) and not jax_internals.is_live(leaf):
            raise RuntimeError(
                f"State {slot} was assigned inside a JAX transform, in the call "
                f"at {site}. Return the new value from the transformed function "
                "and assign it in the block, or make that function the block."
            )
    return slot, site, written


class Block:
    """What a block knows before it is called."""

    def __init__(self, fn: Callable[..., Any], declared: dict[str, Declaration[Slot]]) -> None:
        self.inner = _innermost(fn, list(declared))
        self.declared, self.callee = declared, definition(self.inner)
        self.code = self.inner.__code__
        self.defines_functions = any(nested_code(self.code))
        self.has_initialisers = any(each.is_initialiser for each in declared.values())
        self.fixed_slots: dict[bool, list[Slot]] = {}  # By whether x64 is enabled.

    def __getstate__(self) -> dict[str, Any]:
        # cloudpickle gives the function new globals, in which the variables have to be found anew.
        state = {**vars(self), "fixed_slots": {}}
        state.pop("variables", None)
        return state

    @functools.cached_property
    def variables(self) -> list[Variable]:
        captured = {name for code in nested_code(self.code) for name in code.co_names}
        variables = [variable_for(self.inner.__globals__, key) for key in self.declared]
        for variable in variables:
            variable.is_captured |= variable.name in captured
        return variables

    def slots(self, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Slot]:
        slots = [each.get(args, kwargs) for each in self.declared.values()]
        if not self.has_initialisers:
            self.fixed_slots[jax.enable_x64.value] = slots
        return slots


def _wrap(fn: Callable[..., Any], declared: dict[str, Declaration[Slot]]) -> Callable[..., Any]:
    block = Block(fn, declared)

    @functools.wraps(fn)
    def restoring(*args: Any, **kwargs: Any) -> Any:
        slots = block.fixed_slots.get(jax.enable_x64.value) or block.slots(args, kwargs)
        site = call_site(sys._getframe(1), block.callee)
        route = route_from(jax_internals.current_trace())
        before = route.read(slots, site)
        values = unflatten_all(slots, before)
        call = Call(sys._getframe(), block.variables, values)
        call.code = block.code
        if block.defines_functions:
            call.code = block.inner.__code__ = tagged(block.code, call)
        try:
            result = fn(*args, **kwargs)
        except Exception as error:
            _other_quax.add_note(error, values)
            raise
        finally:
            after = call.release()
            if block.defines_functions:
                block.inner.__code__ = block.code
            if stale_traces.pending.any:
                stale_traces.evict()
        updates: list[Update] = []
        for i, slot in enumerate(slots):
            old, new = before[i], after[i]
            if type(new) is jax_internals.ArrayImpl and new.aval is slot.last_fit:
                updates.append((slot, site, None if new is old[0] else [new]))
            else:
                updates.append(_update(slot, old, new, site))
        route.commit(updates)
        return result

    restoring._axnt_block = block  # type: ignore[attr-defined]
    return restoring


def restores(**defaults: Any) -> Callable[[Fn], Fn]:
    """Declares named state, which the function reads and assigns as globals.

    Args:
        **defaults: What each key starts from: an array, a scalar, a PRNG key, a quax Value or a
            pytree of them. Or an initialiser: a function of the block's arguments, which gets a
            `ShapeDtypeStruct` for each array.

    Returns:
        A decorator. The function keeps its signature, and runs under an `@implicit` boundary.

    Example:
        ```python
        @restores(total=0.0)
        def accumulate(x):
            global total
            total += x
            return total
        ```
    """
    if not defaults:
        raise TypeError("`@restores` needs a key and its default, as in `@restores(count=0)`.")
    declared = {key: _declare(key, default) for key, default in defaults.items()}
    return supports_descriptors(lambda fn: _wrap(fn, declared))
