"""Runs a package: with Core ML on macOS, and with the simulator elsewhere."""

import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

import numpy as np

from axnt._state.state import State
from axnt.coreml._layout import Layout, Tensor
from axnt.coreml._package import PathLike, read_layout
from axnt.coreml._simulator import Simulator
from axnt.coreml._tools import ct

Backend = Literal["coreml", "simulator"]


class _CoreML:
    """Apple's runtime, with the simulator's interface. All functions share one MLState."""

    overflows: tuple[str, ...] = ()

    def __init__(self, path: Path, layout: Layout) -> None:
        self._has_state = bool(layout.leaves)
        self._models = {
            name: ct.models.MLModel(
                str(path), function_name=None if list(layout.functions) == ["main"] else name
            )
            for name in layout.functions
        }

    def make_state(self) -> Any:
        return next(iter(self._models.values())).make_state() if self._has_state else None

    def predict(self, inputs: dict[str, np.ndarray], state: Any, function: str) -> Any:
        return self._models[function].predict(inputs, state)


def _checked(tensor: Tensor, given: Any) -> np.ndarray:
    array = np.asarray(given)
    if array.shape not in (tuple(tensor.shape), tensor.stored_shape):
        raise ValueError(
            f"Input {tensor.name!r} has shape {tuple(tensor.shape)}, not {array.shape}."
        )
    is_float = tensor.dtype.startswith("float")
    if array.dtype.kind not in ("biuf" if is_float else "biu"):
        raise TypeError(f"Input {tensor.name!r} is {tensor.dtype}, not {array.dtype}. Cast it.")
    if not is_float and (array.astype(tensor.dtype) != array).any():
        raise ValueError(f"Input {tensor.name!r} has values that do not fit in {tensor.dtype}.")
    return array.astype(tensor.stored_dtype).reshape(tensor.stored_shape)


class Model:
    """A loaded package and its state. Get one from [`load`][axnt.coreml.load].

    Attributes:
        backend: What runs it: "coreml" or "simulator".
        functions: The names of its entry points. The first is the default.
    """

    def __init__(self, path: Path, backend: Backend) -> None:
        self._path, self._layout = path, read_layout(path)
        self.backend, self.functions = backend, tuple(self._layout.functions)
        self._runner: Any = _CoreML(path, self._layout) if backend == "coreml" else Simulator(path)
        self.reset()

    def __repr__(self) -> str:
        runner = "run by Core ML" if self.backend == "coreml" else "run by the simulator"
        return f"<Model {self._path.name}: {', '.join(self.functions)}; {runner}>"

    def reset(self) -> None:
        """Returns to the state that the model starts from."""
        self._state = self._runner.make_state()

    @property
    def state(self) -> State:
        """The current state, decoded into NumPy arrays of the shapes and dtypes that JAX has."""
        return self._layout.tree(self._leaves())

    def _leaves(self) -> list[np.ndarray]:
        tensors = self._state
        if self.backend == "coreml":
            tensors = {name: tensors.read_state(name) for name in self._layout.state_shapes()}
        return self._layout.decode(tensors)

    def _function(self, function: str | None) -> str:
        if function is not None and function not in self.functions:
            raise ValueError(f"There is no function {function!r}. Choose from {self.functions}.")
        return function or self.functions[0]

    def predict(
        self, inputs: Mapping[str, Any], function: str | None = None
    ) -> dict[str, np.ndarray]:
        """Runs one step, and keeps the new state.

        Args:
            inputs: An array for each of the function's inputs, by name.
            function: The entry point, if the package has several.

        Returns:
            The outputs by name, with the shapes and dtypes that JAX gives them.
        """
        function = self._function(function)
        signature = self._layout.functions[function]
        names = [tensor.name for tensor in signature.inputs]
        if not isinstance(inputs, Mapping):
            raise TypeError(f"`predict` takes a dict with the keys {names}.")
        if set(inputs) != set(names):
            raise ValueError(f"Function {function!r} takes the inputs {names}, not {list(inputs)}.")
        arrays = {tensor.name: _checked(tensor, inputs[tensor.name]) for tensor in signature.inputs}
        outputs = self._runner.predict(arrays, self._state, function)
        return {
            each.name: np.asarray(outputs[each.name], each.dtype).reshape(each.shape)
            for each in signature.outputs
        }


def load(path: PathLike, *, backend: Backend | None = None) -> Model:
    """Opens an exported package.

    Args:
        path: The .mlpackage.
        backend: "coreml" or "simulator". The default is Core ML on macOS, else the simulator.

    Example:
        ```python
        model = coreml.load("model.mlpackage")
        y = model.predict({"x": x})["output"]
        ```
    """
    available = ("coreml", "simulator") if sys.platform == "darwin" else ("simulator",)
    if backend is not None and backend not in available:
        raise ValueError(f"Backend {backend!r} is not available here. Choose from {available}.")
    return Model(Path(path).expanduser(), backend or available[0])  # type: ignore[arg-type]
