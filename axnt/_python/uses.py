"""Refuses the uses of a bound global that JAX's tracing would make wrong, by reading the stack."""

import dis
from types import CodeType, FrameType
from typing import Any

import jax

from axnt._python.closures import nested_code
from axnt._python.sites import frames_from, is_library
from axnt._tracing import jax_internals, stale_traces

jax_internals.hide_from_tracebacks(__file__)

_WRITES = {
    dis.opmap[f"{action}_{place}"]
    for action in ("STORE", "DELETE")
    for place in ("GLOBAL", "ATTR", "SUBSCR")
}


class LostWrite(RuntimeError):
    """State was assigned where the block would not see it."""


def _place(user: FrameType) -> str:
    return f"`{user.f_code.co_name}` ({user.f_code.co_filename}:{user.f_lineno})"


def outlived(name: str, user: FrameType, closure: CodeType) -> RuntimeError:
    return RuntimeError(
        f"{_place(user)} uses state {name!r}, but `{closure.co_name}` was defined in a call of its "
        "block that has returned. That happens to a function that is returned or kept, and to a "
        f"backward rule. Give it the value: pass `{name}` as an argument, or copy it to a local "
        "in the block and use that."
    )


def check(name: str, user: FrameType, block_trace: Any, block_frame: FrameType | None) -> None:
    """Call for a use of the global under another trace than its block's."""
    around_block = set(jax_internals.enclosing(block_trace))
    traces = jax_internals.enclosing(jax_internals.current_trace())
    staged = [t for t in traces if t not in around_block and jax_internals.staged_for(t)]
    if not staged or is_library(user.f_code):
        return
    if user.f_code.co_code[user.f_lasti] in _WRITES:
        raise LostWrite(
            f"{_place(user)} assigns state {name!r} from inside a jit, loop or cond, but the block "
            "that restored it is outside, so the write would be lost. Return the new value and "
            f"assign it in the block, or move `@restores({name}=...)` onto the inner function."
        )
    if any(map(jax_internals.is_rehearsal, staged)):
        return  # Nothing of it will run.
    frames = list(frames_from(user, block_frame))
    if reused := _reused_function([frame.f_code for frame in reversed(frames)], len(staged)):
        raise RuntimeError(
            f"{_place(user)} reads state {name!r} while JAX traces `{reused.co_name}`. JAX caches "
            f"that trace, so later calls would see a stale {name!r}. Pass it as an argument, or "
            f"define `{reused.co_name}` inside the block."
        )
    stale_traces.note_read(frames)  # Even so, the block may keep the function for its next call.


def _reused_function(stack: list[CodeType], staged: int) -> CodeType | None:
    """A function that JAX is tracing, and that was not defined during this call of the block."""
    starts_trace = jax_internals.builds_jaxpr
    if sum(map(starts_trace, stack)) < staged:
        starts_trace = jax_internals.is_jax  # JAX has renamed it, so suspect any call from JAX.
    defined_here: set[CodeType] = set()
    is_traced = False
    for code in stack:
        if is_library(code):
            is_traced = is_traced or starts_trace(code)
            continue
        if is_traced and code not in defined_here:
            return code
        is_traced = False
        defined_here.update(nested_code(code))
    return None


def check_unchanged(name: str, value: Any, before: list[Any]) -> None:
    after, again = jax.tree.leaves(value), jax.tree.leaves(value)
    makes_its_leaves = list(map(id, after)) != list(map(id, again))
    if list(map(id, after)) != list(map(id, before)) and not makes_its_leaves:
        raise LostWrite(
            f"State {name!r} was changed in place from inside a jit, loop or cond, which runs its "
            "Python once whatever happens. Return the new value, and assign it in the block."
        )
