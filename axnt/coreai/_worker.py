"""Runs one model at a time on Core AI's runtime, in a process of its own, as that can abort.

It is run as a script, and imports neither axnt nor JAX, so that it starts quickly. Its argument is
a socket, on which it answers each `(method, *arguments)` with `(error, result)`.
"""

import asyncio
import contextlib
import os
import sys
import threading
from multiprocessing.connection import Connection
from typing import Any

import numpy as np
from coreai import authoring, runtime

Arrays = dict[str, np.ndarray]


def _specialisation(compute_units: str) -> Any:
    options = runtime.SpecializationOptions
    if not options.is_supported():
        return None
    if compute_units in ("all", "cpu_only"):
        return options.default() if compute_units == "all" else options.cpu_only()
    kinds = runtime.ComputeUnitKind
    kind = kinds.gpu() if compute_units == "cpu_and_gpu" else kinds.neural_engine()
    return options.from_preferred_compute_unit_kind(kind)


def _tensors(arrays: Arrays) -> dict[str, Any]:
    return {name: runtime.NDArray(np.array(x, order="C")) for name, x in arrays.items()}


def _arrays(tensors: dict[str, Any]) -> Arrays:
    return {name: x.numpy().copy() for name, x in tensors.items()}


class Session:
    def __init__(self) -> None:
        self._resources = contextlib.AsyncExitStack()
        self._functions: dict[str, Any] = {}
        self._state: dict[str, Any] = {}

    async def load(self, path: str, names: list[str], compute_units: str) -> bool:
        """Gives whether the operating system's own framework runs it."""
        options = _specialisation(compute_units)
        executable = authoring.AIModelAsset.load(path).executable(options)
        model = await self._resources.enter_async_context(executable)
        self._functions = {name: model.load_function(name) for name in names}
        return options is not None

    async def unload(self) -> None:
        self._functions, self._state = {}, {}
        await self._resources.aclose()

    async def reset(self, buffers: dict[str, Any]) -> None:
        self._state = _tensors({name: np.zeros(*kind) for name, kind in buffers.items()})

    async def read(self) -> Arrays:
        return _arrays(self._state)

    async def write(self, buffers: Arrays) -> None:
        self._state = _tensors(buffers)

    async def predict(self, name: str, inputs: Arrays) -> Arrays:
        function = self._functions[name]
        state = {key: self._state[key] for key in function.desc.state_names}
        return _arrays(await function(_tensors(inputs), state))


async def serve(connection: Connection) -> None:
    session = Session()
    reply: tuple[str | None, Any]
    while True:
        method, *arguments = connection.recv()
        try:
            reply = None, await getattr(session, method)(*arguments)
        except Exception as error:
            reply = str(error) or repr(error), None
        connection.send(reply)


def _end_with_parent() -> None:
    """Also in the middle of a call, which may be a loop that never ends."""
    os.read(sys.stdin.fileno(), 1)
    os._exit(0)


if __name__ == "__main__":
    threading.Thread(target=_end_with_parent, daemon=True).start()
    asyncio.run(serve(Connection(int(sys.argv[1]))))
