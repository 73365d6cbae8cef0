"""Lets a wrapped child's real call reuse what its probe learned of the children inside it.

Without this each level would trace the next twice, and the last of them 2 ** depth times.
"""

import threading
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import jax

from axnt._tracing import jax_internals
from axnt._tracing.probing import Keys, probe
from axnt._tracing.scopes import current

jax_internals.hide_from_tracebacks(__file__)

_TRACEABLE = (*jax_internals.ARRAY_CLASSES, int, float)


class _Found(NamedTuple):
    keys: Keys
    inner: "Record"


# By the place of each call. None where that does not tell two calls apart.
Record = dict[Hashable, _Found | None]


class _Current(threading.local):
    record: Record | None = None
    is_replay = False


_current = _Current()


def call_with(
    record: Record | None, is_replay: bool, fn: Any, args: Sequence[Any], kwargs: dict[str, Any]
) -> Any:
    outer = _current.record, _current.is_replay
    _current.record, _current.is_replay = record, is_replay
    try:
        return fn(*args, **kwargs)
    finally:
        _current.record, _current.is_replay = outer


def keys_of_jitted(fn: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Keys:
    """JAX caches such a probe. But asking it takes as long as the call, for each of 100 layers."""
    leaves, structure = jax.tree.flatten((args, kwargs))
    is_dynamic = all(isinstance(x, _TRACEABLE) for x in leaves)
    if current.scope is None or not is_dynamic or jax_internals.has_static_arguments(fn):
        return call_with(None, False, probe, (fn, args, kwargs), {})
    known, key = current.scope.ledger.probed, (fn, structure, *map(jax.typeof, leaves))
    if key not in known:
        known[key] = call_with(None, False, probe, (fn, args, kwargs), {})
    return known[key]


def keys_of(place: Hashable, find: Callable[[], Keys]) -> _Found:
    """The keys of the child that is called at `place`, and the record to replay while it runs."""
    record = _current.record
    if record is not None and _current.is_replay and (found := record.get(place)):
        return found
    inner: Record = {}
    found = _Found(call_with(inner, False, find, (), {}), inner)
    if record is not None and not _current.is_replay:
        record[place] = None if place in record else found
    return found
