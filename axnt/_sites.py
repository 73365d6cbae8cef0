"""Finds the user's line, for error messages."""

import os
import sys
from types import CodeType
from typing import NamedTuple

import equinox
import jax

import quax

_LIBRARIES = tuple(
    os.path.join(folder, "")
    for folder in (os.path.dirname(__file__), *quax.__path__, *jax.__path__, *equinox.__path__)
)


class Site(NamedTuple):
    filename: str
    line: int

    def __repr__(self) -> str:
        return f"{self.filename}:{self.line}"


def is_library(code: CodeType) -> bool:
    return code.co_filename.startswith(_LIBRARIES)


def call_site() -> Site:
    """Where the user called the function that calls this one."""
    frame = sys._getframe(2)
    while frame.f_code.co_filename.startswith(_LIBRARIES) and frame.f_back:
        frame = frame.f_back
    return Site(frame.f_code.co_filename, frame.f_lineno)
