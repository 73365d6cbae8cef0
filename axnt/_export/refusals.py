"""Says what cannot be exported, at which line of the user's code, and what to do about it."""

import re
import sysconfig
from typing import Any

_INSTALLED = tuple(sysconfig.get_path(kind) for kind in ("purelib", "platlib", "stdlib"))
_FRAME = re.compile(r'"([^"]*)"\("([^"]+)":(\d+):')
_OPERATION = re.compile(r'"(?:[^"]*/)?([\w-]+):?"')

_IN_THE_APP = "Compute it in the app and pass the result as an input, or before the export"
NEEDS_FIXED_SIZE = "It needs axes of a fixed size. Pad its operand to one."

# The primitives that no package can hold, and the way out.
ADVICE = {
    **dict.fromkeys(
        ["svd", "eig", "eigh", "schur", "hessenberg", "tridiagonal"],
        f"{_IN_THE_APP}. `solve`, `inv`, `det` and `cholesky` do convert.",
    ),
    **dict.fromkeys(
        ["qr", "geqrf", "geqp3", "householder_product", "ormqr"],
        f"{_IN_THE_APP}. For least squares, `solve` the normal equations.",
    ),
    **dict.fromkeys(
        ["pure_callback", "io_callback", "ffi_call"],
        "A package cannot call Python or native code. Compute it with JAX, or in the app.",
    ),
}


class UnsupportedError(ValueError, NotImplementedError):
    """The step holds something that a package cannot."""


class Line:
    """Where an operation comes from. Most are never shown, so nothing is decoded before."""

    __slots__ = ("caller", "location")

    def __init__(self, location: Any, caller: "Line | None") -> None:
        self.location, self.caller = location, caller

    def _frames(self) -> list[tuple[str, str, str]]:
        return _FRAME.findall(str(self.location)) + (self.caller._frames() if self.caller else [])

    @property
    def operation(self) -> str:
        found = _OPERATION.search(str(self.location))
        return found[1] if found else "an operation"

    def __str__(self) -> str:
        frames = self._frames()
        # A layer of an installed library is no more the user's than JAX is.
        for function, file, line in sorted(frames, key=lambda f: f[1].startswith(_INSTALLED)):
            return f"{file}:{line}, in {function.rpartition('.')[2]}"
        return "an unknown line"


def refuse(what: str, line: Line | str | None, advice: str | None = None) -> UnsupportedError:
    advice = advice or f"{_IN_THE_APP}."
    return UnsupportedError(f"`{what}` at {line} cannot be exported. {advice}")
