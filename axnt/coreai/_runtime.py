"""Runs a model on Core AI's runtime. That is in another process, so it cannot take this one down,
print to its console, or meet a notebook's event loop."""

import contextlib
import multiprocessing
import os
import shutil
import subprocess
import sys
import tempfile
import threading
import weakref
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from axnt._export.model import RunError, Runner
from axnt.coreai._layout import Layout


def _end(process: subprocess.Popen[bytes], folder: Path) -> None:
    process.kill()
    process.communicate()
    shutil.rmtree(folder)


class _Worker:
    """A process that runs `_worker.py`."""

    def __init__(self) -> None:
        # The runtime compiles each model into a temporary folder, which a crash would leave.
        folder = Path(tempfile.mkdtemp(prefix="axnt-coreai-"))
        self._log, self._lock = folder / "log", threading.Lock()
        self._connection, theirs = multiprocessing.Pipe()
        script = Path(__file__).with_name("_worker.py")
        with theirs, self._log.open("wb") as log:
            self._process = subprocess.Popen(
                [sys.executable, "-P", script, str(theirs.fileno())],
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                pass_fds=[theirs.fileno()],
                env={**os.environ, "TMPDIR": str(folder), "PYTHONPATH": os.pathsep.join(sys.path)},
                start_new_session=True,  # Ctrl-C is for the user's process.
            )
        self.end = weakref.finalize(self, _end, self._process, folder)

    def is_alive(self) -> bool:
        return self._process.poll() is None

    def ask(self, method: str, *arguments: Any) -> Any:
        with self._lock:
            if not self.end.alive:
                raise RunError(
                    "Core AI's runtime was stopped in an earlier call, and the model's state with "
                    "it. Load the model again."
                )
            try:
                self._connection.send((method, *arguments))
                error, result = self._connection.recv()
            except (EOFError, ConnectionError):
                raise RunError(self._last_words()) from None
            except BaseException:  # After an interrupt, a late reply would answer the next call.
                self.end()
                raise
        if error is not None:
            raise RunError(f"Core AI's runtime failed: {error}")
        return result

    def _last_words(self) -> str:
        status, lines = self._process.wait(), self._log.read_text(errors="replace").splitlines()
        self.end()
        said = " ".join([line for line in lines if "Loading function" not in line][-3:])
        return f"Core AI's runtime crashed, with status {status}. {said}".strip()


# A worker takes 0.3 s to start, so one whose model is gone waits here for the next.
_idle: list[_Worker] = []


def _acquire() -> _Worker:
    with contextlib.suppress(IndexError):
        if (worker := _idle.pop()).is_alive():
            return worker
    return _Worker()


def _release(worker: _Worker) -> None:
    with contextlib.suppress(RunError):
        if not _idle:
            worker.ask("unload")
            _idle.append(worker)
        else:
            worker.end()


class Runtime(Runner):
    """All functions share one buffer for each leaf."""

    backend = "coreai"

    def __init__(self, path: Path, layout: Layout, compute_units: str) -> None:
        self._layout, self._worker = layout, _acquire()
        weakref.finalize(self, _release, self._worker).atexit = False
        try:
            functions = list(layout.functions)
            is_native = self._worker.ask("load", str(path.resolve()), functions, compute_units)
        except RunError as error:
            raise RunError(
                f"{path} cannot be loaded. If it is damaged, copy or export it again. {error}"
            ) from None
        self.description = "run by Core AI's runtime"
        if not is_native:
            self.description += ": its CPU reference, and no device"

    def reset(self) -> None:
        self._worker.ask("reset", self._layout.buffers())

    def predict(self, function: str, inputs: dict[str, np.ndarray]) -> Mapping[str, np.ndarray]:
        return self._worker.ask("predict", function, inputs)

    def read_state(self) -> list[np.ndarray]:
        return self._layout.decode(self._worker.ask("read"))

    def write_state(self, values: Sequence[np.ndarray]) -> None:
        self._worker.ask("write", self._layout.encode(values))
