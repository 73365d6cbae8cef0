"""Finds the user's line, for error messages."""

import os
from collections.abc import Iterator
from types import CodeType, FrameType
from typing import Any, NamedTuple

import equinox
import jax
from jax.extend import source_info_util

_OURS = os.path.dirname(os.path.dirname(__file__))
_LIBRARIES = tuple(os.path.join(folder, "") for folder in (_OURS, *jax.__path__, *equinox.__path__))
# So that JAX, too, attributes each operation to the user's line and not to ours.
source_info_util.register_exclusion(_LIBRARIES[0])


_new_tuple = tuple.__new__  # Each block makes a Site, and this skips its Python `__new__`.


class Site(NamedTuple):
    filename: str
    line: int
    callee: str

    def __repr__(self) -> str:
        return f"{self.filename}:{self.line}, by {self.callee}"


def is_library(code: CodeType) -> bool:
    return code.co_filename.startswith(_LIBRARIES)


def is_equinox(filename: str) -> bool:
    return filename.startswith(_LIBRARIES[-1])


def frames_from(frame: FrameType | None, stop: FrameType | None = None) -> Iterator[FrameType]:
    """`frame` and its callers, up to but not including `stop`."""
    while frame is not None and frame is not stop:
        yield frame
        frame = frame.f_back


def definition(fn: Any) -> str:
    name, code = getattr(fn, "__name__", repr(fn)), getattr(fn, "__code__", None)
    return f"`{name}` ({code.co_filename}:{code.co_firstlineno})" if code else f"`{name}`"


def call_site(frame: FrameType, callee: str) -> Site:
    """The user's line that is running in `frame`, or else nearest below it."""
    while (filename := frame.f_code.co_filename).startswith(_LIBRARIES) and frame.f_back:
        frame = frame.f_back
    return _new_tuple(Site, (filename, frame.f_lineno, callee))
