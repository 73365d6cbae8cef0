"""What an export tells its user: progress on the way, and a summary at the end."""

import dataclasses
import sys
import threading
import time
from pathlib import Path

from axnt.coreml._layout import Tensor
from axnt.coreml._verify import Verification

_QUIET_SECONDS = 3.0
_STATES_SHOWN = 12


class Progress:
    """Names each stage on stderr, once an export has turned out to be a long one."""

    def __init__(self) -> None:
        self._stream, self._start = sys.stderr, time.monotonic()
        self._stage, self._loud = "", False
        self._timer = threading.Timer(_QUIET_SECONDS, self._speak)

    def __enter__(self) -> "Progress":
        self._timer.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self._timer.cancel()

    def __call__(self, stage: str) -> None:
        self._stage = stage
        if self._loud:
            self._speak()

    def _speak(self) -> None:
        self._loud = True
        elapsed = time.monotonic() - self._start
        print(f"axnt.coreml [{elapsed:3.0f} s] {self._stage}", file=self._stream, flush=True)


def _size(count: float) -> str:
    for unit in ("B", "kB", "MB"):
        if count < 1000:
            return f"{count:.3g} {unit}"
        count /= 1000
    return f"{count:.3g} GB"


def show_tensors(tensors: list[Tensor]) -> str:
    return ", ".join(f"{t.name}: {t.dtype}{list(t.shape)}" for t in tensors)


@dataclasses.dataclass(frozen=True, repr=False)
class Report:
    """What was exported. Print it.

    Attributes:
        path: The package.
        size: Its size on disk, in bytes.
        functions: Each function's signature, as text.
        states: The bytes that each state leaf takes on the device.
        verification: The result of comparing the package with JAX.
    """

    path: Path
    size: int
    functions: dict[str, str]
    states: dict[str, int]
    verification: Verification

    def __repr__(self) -> str:
        states = [f"    {name}: {_size(size)}" for name, size in self.states.items()]
        if len(states) > _STATES_SHOWN:
            states[_STATES_SHOWN:] = [f"    ... {len(states) - _STATES_SHOWN} more"]
        return "\n".join(
            [
                f"{self.path.name}, {_size(self.size)}",
                *(f"  {name}{signature}" for name, signature in self.functions.items()),
                f"  state, {_size(sum(self.states.values()))}",
                *states,
                f"  {self.verification}",
            ]
        )
