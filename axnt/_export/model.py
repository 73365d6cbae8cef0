"""A loaded package. A target supplies what runs it; checking and decoding are the same for all."""

import abc
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from axnt._export.entry import unpacked
from axnt._export.signature import (
    KEY,
    Layout,
    Tensor,
    checksum,
    held,
    leaves_by_path,
    nest,
    show_path,
)


class RunError(RuntimeError):
    """The runtime could not finish a call."""


class Runner(abc.ABC):
    """Runs one package, and holds its state. All arrays are as a graph holds them.

    Attributes:
        backend: Its name, as `load` takes it.
        description: How a report says that a result came from it.
        overflows: The operations that overflowed float16 in the latest call, if it can tell.
    """

    backend: str
    description: str
    overflows: Sequence[str] = ()

    @abc.abstractmethod
    def reset(self) -> None: ...

    @abc.abstractmethod
    def predict(self, function: str, inputs: dict[str, np.ndarray]) -> Mapping[str, np.ndarray]:
        """Raises `RunError` if the call fails."""

    @abc.abstractmethod
    def read_state(self) -> list[np.ndarray]:
        """The value of each of the layout's leaves."""

    @abc.abstractmethod
    def write_state(self, values: Sequence[np.ndarray]) -> None: ...

    def replay(self, watch: Callable[[str, np.ndarray], object]) -> None:  # noqa: B027
        """Shows `watch` the values of the latest call, by their nodes' labels, if it can."""


def cast_safely(role: str, tensor: Tensor, given: Any) -> Any:
    """`given` in the tensor's dtype. A cast that would change its meaning is refused."""
    what = f"{role} {tensor.name!r}"
    array = given if isinstance(given, jax.Array) else np.asarray(given)
    dtype = None if tensor.dtype == KEY else jnp.dtype(tensor.dtype)
    if dtype is None or jnp.issubdtype(array.dtype, jax.dtypes.prng_key):
        fits = str(array.dtype) == tensor.dtype
    else:
        kinds: list[DTypeLike] = [jnp.bool_, jnp.integer, jnp.floating, jnp.complexfloating]
        rank = max(i for i, kind in enumerate(kinds) if jnp.issubdtype(dtype, kind) or i == 1)
        fits = any(jnp.issubdtype(array.dtype, kind) for kind in kinds[: rank + 1])
    if not fits:
        raise TypeError(f"{what} is {tensor.dtype}, not {array.dtype}. Cast it.")
    if dtype is not None:
        given, array = np.asarray(array), np.asarray(array).astype(dtype, copy=False)
        if not jnp.issubdtype(dtype, jnp.inexact) and (array != given).any():
            raise ValueError(f"{what} has values that do not fit in {tensor.dtype}.")
    return array


def _checked(role: str, tensor: Tensor, given: Any, sizes: dict[str, int]) -> np.ndarray:
    """`sizes` collects the value of each symbolic size, which all inputs must agree on."""
    array = cast_safely(role, tensor, given)
    for variable, size in zip(tensor.shape, array.shape):
        if isinstance(variable, str) and size:
            sizes.setdefault(variable, size)
    shape = tuple(sizes.get(size, size) for size in tensor.shape)
    if array.shape not in (shape, shape or (1,)):
        raise ValueError(f"{role} {tensor.name!r} has shape {shape}, not {array.shape}.")
    return held(array.reshape(shape))


class Model:
    """A loaded package and its state. Get one from `load`.

    Attributes:
        backend: What runs it.
        functions: The names of its entry points. The first is the default.
    """

    def __init__(self, path: Path, layout: Layout, runner: Runner) -> None:
        self._path, self._layout, self._runner = path, layout, runner
        self.backend, self.functions = runner.backend, tuple(layout.functions)
        self.reset()

    def __repr__(self) -> str:
        return f"<Model {self._path.name}: {', '.join(self.functions)}; {self._runner.description}>"

    def reset(self) -> None:
        """Returns to the state that the model starts from."""
        self._runner.reset()

    @property
    def state(self) -> Any:
        """The current state, in arrays of the shapes and dtypes that JAX has. It can be assigned.

        A leaf over 4 KiB that no function changes is a weight, and is left out.
        """
        pairs = [*zip(self._layout.leaves, self._runner.read_state())]
        pairs += [(leaf, leaf.default_array()) for leaf in self._layout.constants if leaf.is_kept]
        pairs.sort(key=lambda pair: pair[0].key)
        return nest([(leaf.path, leaf.from_held(x)) for leaf, x in pairs])

    @state.setter
    def state(self, state: Any) -> None:
        given = {show_path(path): x for path, x in leaves_by_path(unpacked(state)).items()}
        for leaf in self._layout.constants:
            if leaf.name in given and checksum(jnp.asarray(given.pop(leaf.name))) != leaf.checksum:
                raise ValueError(
                    f"State {leaf.name!r} was fixed at export, as no function changes it. To give "
                    "it another value, export again with `state=`."
                )
        names = [leaf.name for leaf in self._layout.leaves]
        if set(names) != set(given):
            raise ValueError(
                f"The given state lacks {sorted(set(names) - set(given))}, and the package lacks "
                f"{sorted(set(given) - set(names))}. Start from `model.state`, and change that."
            )
        self._runner.write_state(
            [_checked("State", x, given[x.name], {}) for x in self._layout.leaves]
        )

    def _function(self, function: str | None) -> str:
        if function is not None and function not in self.functions:
            raise ValueError(f"There is no function {function!r}. Choose from {self.functions}.")
        return function or self.functions[0]

    def predict(self, inputs: Mapping[str, Any], function: str | None = None) -> dict[str, Any]:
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
        sizes: dict[str, int] = {}
        arrays = {x.name: _checked("Input", x, inputs[x.name], sizes) for x in signature.inputs}
        for variable, (least, most) in signature.limits.items():
            if not least <= sizes[variable] <= most:
                raise ValueError(
                    f"The size {variable!r} is from {least} to {most}, not {sizes[variable]}."
                )
        outputs = self._runner.predict(function, arrays)
        return {x.name: x.from_held(outputs[x.name]) for x in signature.outputs}
