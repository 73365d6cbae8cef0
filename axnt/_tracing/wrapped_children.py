"""Lets a wrapped child's real call reuse what its probe learned of the children inside it.

Without this each level would trace the next twice, and the last of them 2 ** depth times.
"""

import contextlib
import threading
from collections.abc import Callable, Hashable, Iterator
from typing import NamedTuple

from axnt._tracing.probing import Keys


class _Found(NamedTuple):
    keys: Keys
    inner: "Record"


# By the place of each call. None where that does not tell two calls apart.
Record = dict[Hashable, _Found | None]


class _Current(threading.local):
    record: Record | None = None
    is_replay = False


_current = _Current()


@contextlib.contextmanager
def replaying(record: Record | None, is_replay: bool = True) -> Iterator[None]:
    outer = _current.record, _current.is_replay
    _current.record, _current.is_replay = record, is_replay
    try:
        yield
    finally:
        _current.record, _current.is_replay = outer


def keys_of(place: Hashable, probe: Callable[[], Keys]) -> _Found:
    """The keys of the child that is called at `place`, and the record to replay while it runs."""
    record = _current.record
    if record is not None and _current.is_replay and (found := record.get(place)):
        return found
    inner: Record = {}
    with replaying(inner, is_replay=False):
        found = _Found(probe(), inner)
    if record is not None and not _current.is_replay:
        record[place] = None if place in record else found
    return found
