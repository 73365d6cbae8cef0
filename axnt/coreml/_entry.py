"""An entry point: a user's step, seen as a function of flat, named tensors."""

import functools
import inspect
from collections import OrderedDict
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from axnt._implicit import state_parameter, step_signature
from axnt._init import ARRAYS, declared_slots
from axnt._names import path_parts, tensor_names
from axnt._python.wrappers import is_jitted, layers
from axnt._state.packing import unpack
from axnt._state.slots import struct_of
from axnt._state.state import EMPTY, State, with_entries
from axnt._tracing import jax_internals as _jax
from axnt._tracing.store import Store
from axnt.coreml._limits import check_tensor


def _is_input(leaf: Any) -> bool:
    return isinstance(leaf, (*ARRAYS, np.generic)) or type(leaf) in (int, float)


def _output_paths(result: Any) -> list[list[str]]:
    paths = []
    for path, _ in jax.tree.leaves_with_path(result):
        is_named = path and not isinstance(path[0], jax.tree_util.SequenceKey)
        paths.append(path_parts(path) if is_named else ["output", *path_parts(path)])
    return paths


class EntryPoint:
    """Arrays and Python numbers among the arguments are inputs. All else is fixed at export."""

    def __init__(self, fn: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        if not callable(fn):
            raise TypeError(f"Expected a step, with its example arguments after it, not {fn!r}.")
        self._position, _ = state_parameter(fn) or (0, "")
        self._static = {n for f in layers(fn) if is_jitted(f) for n in _jax.static_parameters(f)}
        self._fn = functools.partial(fn, *args[: self._position])  # A `self` holds weights.
        parameters = list(step_signature(fn).parameters.values())
        self._signature = inspect.Signature(parameters[self._position :])
        self._arguments, varying = self._bind(args, kwargs)
        found, self._structure = jax.tree.flatten_with_path(varying)
        self._leaves = [leaf for _, leaf in found]
        found = [(path, leaf) for path, leaf in found if _is_input(leaf)]
        self.input_names = tensor_names([path_parts(path) for path, _ in found])
        self.examples = [leaf for _, leaf in found]
        self.input_types = [struct_of(leaf) for leaf in self.examples]
        for name, struct in zip(self.input_names, self.input_types):
            check_tensor(f"Input {name!r}", struct)
        self.slots = declared_slots(self._step, self.input_types, {})
        self.output_names: list[str] = []

    def _bind(self, args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[Any, Any]:
        """All arguments by name, and those that are not static, in the parameters' order."""
        try:
            arguments = self._signature.bind(None, *args[self._position :], **kwargs).arguments
        except TypeError as error:
            raise TypeError(
                f"The arguments do not fit {self._signature}: {error}. Give every argument but "
                "the state, as for `axnt.init`."
            ) from None
        _, *named = arguments.items()
        return arguments, OrderedDict(item for item in named if item[0] not in self._static)

    def inputs_of(self, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any]:
        """The inputs of another call, which must agree with this one on all else."""
        arguments, varying = self._bind(args, kwargs)
        ours, theirs = self._fixed(self._arguments), self._fixed(arguments)
        for name in {**ours, **theirs}:
            if name not in ours or name not in theirs or ours[name] != theirs[name]:
                raise ValueError(
                    f"Argument {name!r} differs between the steps in more than its arrays and "
                    "numbers. A package fixes the rest at export, so give it alike in every step."
                )
        return [leaf for leaf in jax.tree.leaves(varying) if _is_input(leaf)]

    def _fixed(self, arguments: dict[str, Any]) -> dict[str, Any]:
        def without_inputs(tree: Any) -> Any:
            leaves, structure = jax.tree.flatten(tree)
            return structure, [None if _is_input(leaf) else leaf for leaf in leaves]

        return {n: x if n in self._static else without_inputs(x) for n, x in arguments.items()}

    def _step(self, state: Any, *inputs: Any) -> tuple[State, Any]:
        given = iter(inputs)
        leaves = [next(given) if _is_input(leaf) else leaf for leaf in self._leaves]
        arguments = {**self._arguments, **self._structure.unflatten(leaves)}
        arguments[next(iter(arguments))] = state
        bound = inspect.BoundArguments(self._signature, arguments)  # type: ignore[arg-type]
        outcome = self._fn(*bound.args, **bound.kwargs)
        if type(outcome) is not tuple or len(outcome) != 2:
            raise TypeError("A step returns `(state, result)`. Decorate it with `@implicit`.")
        return unpack(outcome[0]), outcome[1]

    def __call__(self, state: Any, *inputs: Any) -> tuple[State, list[Any]]:
        state, result = self._step(state, *inputs)
        self.output_names = tensor_names(_output_paths(result), self.input_names, "_output")
        return state, jax.tree.leaves(result)

    def start(self, given: Any) -> State:
        """This entry point's keys, from `given` where it has them and else from their defaults."""
        store = Store(unpack(given), None)
        return with_entries(EMPTY, [(s.path, s.unflatten(store.lookup(s))) for s in self.slots])
