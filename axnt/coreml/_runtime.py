"""Runs a package: with Core ML on a Mac that has stateful models, and else with the simulator."""

import platform
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from axnt._export.model import RunError, Runner
from axnt._export.target import CannotRun
from axnt.coreml._layout import Layout, image_axes
from axnt.coreml._simulator import SimulationError, Simulator, UnsupportedOps
from axnt.coreml._tools import ct

_FIRST_MACOS = 15


def _stored_inputs(
    layout: Layout, function: str, inputs: Mapping[str, np.ndarray]
) -> dict[str, Any]:
    stored = {}
    for tensor in layout.functions[function].inputs:
        x, (shape, dtype) = inputs[tensor.name], layout.input_type(tensor)
        if tensor.name in layout.images:
            padded, order = image_axes(tensor)
            x = x.reshape(padded).transpose(order)
        stored[tensor.name] = x.astype(dtype, copy=False).reshape(shape)
    return stored


class _Simulated(Runner):
    backend, description = "simulator", "simulated"

    def __init__(self, path: Path, layout: Layout) -> None:
        try:
            self._layout, self._simulator = layout, Simulator(path)
        except UnsupportedOps as error:
            raise CannotRun(str(error)) from error

    def reset(self) -> None:
        self._state = self._simulator.make_state()

    def predict(self, function: str, inputs: dict[str, np.ndarray]) -> Mapping[str, np.ndarray]:
        stored = _stored_inputs(self._layout, function, inputs)
        self._latest = stored, dict(self._state), function
        try:
            return self._simulator.predict(stored, self._state, function)
        except SimulationError as error:
            raise RunError(str(error)) from error
        finally:
            self.overflows = self._simulator.overflows

    def replay(self, watch: Callable[[str, np.ndarray], object]) -> None:
        inputs, state, function = self._latest
        self._simulator.predict(inputs, dict(state), function, watch)

    def read_state(self) -> list[np.ndarray]:
        return self._layout.decode(self._state)

    def write_state(self, values: Sequence[np.ndarray]) -> None:
        self._state = self._layout.encode(values)


class _Native(Runner):
    """Apple's runtime. All functions share one MLState."""

    backend, description = "coreml", "run by Core ML"

    def __init__(self, path: Path, layout: Layout, compute_units: str) -> None:
        self._layout = layout
        self._models = {
            name: ct.models.MLModel(
                str(path),
                compute_units=ct.ComputeUnit[compute_units.upper()],
                function_name=None if list(layout.functions) == ["main"] else name,
            )
            for name in layout.functions
        }

    def reset(self) -> None:
        first = next(iter(self._models.values()))
        self._state: Any = first.make_state() if self._layout.leaves else None

    def predict(self, function: str, inputs: dict[str, np.ndarray]) -> Mapping[str, np.ndarray]:
        stored = _stored_inputs(self._layout, function, inputs)
        for name in stored.keys() & self._layout.images:
            from PIL import Image  # coremltools takes an image in no other form.

            pixels = np.moveaxis(stored[name][0], 0, -1).astype(np.uint8)
            stored[name] = Image.fromarray(pixels[..., 0] if pixels.shape[-1] == 1 else pixels)
        return self._models[function].predict(stored, self._state)

    def read_state(self) -> list[np.ndarray]:
        names = self._layout.state_shapes()
        return self._layout.decode({name: self._state.read_state(name) for name in names})

    def write_state(self, values: Sequence[np.ndarray]) -> None:
        for name, tensor in self._layout.encode(values).items():
            self._state.write_state(name, tensor.astype(np.float32))


def open_runner(path: Path, layout: Layout, backend: str | None, compute_units: str) -> Runner:
    has_core_ml = int(platform.mac_ver()[0].partition(".")[0] or 0) >= _FIRST_MACOS
    available = ("coreml", "simulator") if has_core_ml else ("simulator",)
    if backend is not None and backend not in available:
        raise ValueError(f"Backend {backend!r} is not available here. Choose from {available}.")
    if (backend or available[0]) == "coreml":
        return _Native(path, layout, compute_units)
    return _Simulated(path, layout)
