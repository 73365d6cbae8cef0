"""What an export tells its user: progress on the way, and a summary at the end."""

import dataclasses
import sys
import threading
import time
from pathlib import Path
from typing import NamedTuple

from axnt._export.signature import Tensor
from axnt._export.verification import Verification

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
        print(f"axnt export [{elapsed:3.0f} s] {self._stage}", file=self._stream, flush=True)


def _size(count: float) -> str:
    for unit in ("B", "kB", "MB"):
        if count < 1000:
            return f"{count:.3g} {unit}"
        count /= 1000
    return f"{count:.3g} GB"


def show_tensors(tensors: list[Tensor]) -> str:
    return ", ".join(f"{t.name}: {t.dtype}{list(t.shape)}" for t in tensors)


class Cost(NamedTuple):
    """What one call of a function runs. Constants are left out, and a loop's body counts once.

    Attributes:
        operations: How many there are.
        float32_operations: How many give float32, which the Neural Engine does not have.
        bytes_written: The size of all their results.
    """

    operations: int
    float32_operations: int
    bytes_written: int

    def __str__(self) -> str:
        counts = f"{self.operations} operations, {self.float32_operations} in float32"
        return f"{counts}, writing {_size(self.bytes_written)}"


@dataclasses.dataclass(frozen=True, repr=False)
class Report:
    """What was exported. Print it.

    Attributes:
        path: The package.
        size: Its size on disk, in bytes.
        functions: Each function's signature, as text.
        states: The bytes that each state leaf takes on the device.
        verification: The result of comparing the package with JAX.
        costs: For each function, its `operations`, `float32_operations` and `bytes_written`.
    """

    path: Path
    size: int
    functions: dict[str, str]
    states: dict[str, int]
    verification: Verification
    costs: dict[str, Cost]

    def __repr__(self) -> str:
        states = [f"    {name}: {_size(size)}" for name, size in self.states.items()]
        if len(states) > _STATES_SHOWN:
            states[_STATES_SHOWN:] = [f"    ... {len(states) - _STATES_SHOWN} more"]
        return "\n".join(
            [
                f"{self.path.name}, {_size(self.size)}",
                *(
                    f"  {name}{text}\n    {self.costs[name]}"
                    for name, text in self.functions.items()
                ),
                f"  state, {_size(sum(self.states.values()))}",
                *states,
                f"  {self.verification}",
            ]
        )
