"""An entry point: a user's step, seen as a function of flat, named tensors."""

import copy
import functools
import inspect
from collections import OrderedDict
from collections.abc import Callable, Sequence
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from axnt._export.defaults import first_state
from axnt._export.signature import Tensor
from axnt._implicit import state_parameter, step_signature
from axnt._init import ARRAYS, declared_slots
from axnt._names import path_parts, tensor_names
from axnt._python.wrappers import is_jitted, layers
from axnt._state.packing import PackedState, unpack
from axnt._state.slots import overflows, struct_of
from axnt._state.state import State, describe
from axnt._tracing import jax_internals


def _as_jax_has_it(leaf: Any) -> Any:
    """A leaf of a pure step's state, with a dtype that JAX will not change."""
    if isinstance(leaf, np.ndarray | np.generic | int | float | complex):
        if overflows(leaf, dtype := jnp.result_type(leaf)):
            raise ValueError(f"`state=` holds {describe(leaf)}, which does not fit in {dtype}.")
        return np.asarray(leaf, dtype)
    return leaf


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
        self.is_boundary = state_parameter(fn) is not None
        self._position, _ = state_parameter(fn) or (0, "")
        self._static = {
            n for f in layers(fn) if is_jitted(f) for n in jax_internals.static_parameters(f)
        }
        self._fn = functools.partial(fn, *args[: self._position])  # A `self` holds weights.
        parameters = list(step_signature(fn).parameters.values())
        self._signature = inspect.Signature(parameters[self._position :])
        self._arguments, varying = self._bind(args, kwargs)
        self.owners = fn, *args[: self._position]
        found, self._structure = jax.tree.flatten_with_path(varying)
        self._leaves = [leaf for _, leaf in found]
        found = [(path, leaf) for path, leaf in found if _is_input(leaf)]
        self.input_names = tensor_names([path_parts(path) for path, _ in found])
        self.examples = [leaf for _, leaf in found]
        self._set_types([struct_of(leaf) for leaf in self.examples])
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
        (first, leading), *named = arguments.items()
        named = named if leading is None else [(first, leading), *named]  # `*args` holds the state.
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

    def _step(self, state: Any, *inputs: Any) -> tuple[Any, Any]:
        given = iter(inputs)
        leaves = [next(given) if _is_input(leaf) else leaf for leaf in self._leaves]
        arguments = {**self._arguments, **self._structure.unflatten(leaves)}
        first = next(iter(self._signature.parameters.values()))
        is_variadic = first.kind is first.VAR_POSITIONAL
        arguments[first.name] = (state, *arguments[first.name][1:]) if is_variadic else state
        bound = inspect.BoundArguments(self._signature, arguments)  # type: ignore[arg-type]
        outcome = self._fn(*bound.args, **bound.kwargs)
        if type(outcome) is not tuple or len(outcome) != 2:
            raise TypeError(
                "A step returns `(state, result)`. Decorate it with `@implicit`, or for a pure "
                "step return both and give its first state as `state=`."
            )
        return unpacked(outcome[0]), outcome[1]

    def __call__(self, state: Any, *inputs: Any) -> tuple[Any, list[Any]]:
        state, result = self._step(state, *inputs)
        self.output_names = tensor_names(_output_paths(result), self.input_names, "_output")
        return state, jax.tree.leaves(result)

    def resized(self, shapes: Sequence[tuple[int, ...]]) -> "EntryPoint":
        """The same entry point, for inputs of other shapes."""
        other = copy.copy(self)
        other._set_types(
            [jax.ShapeDtypeStruct(s, x.dtype) for s, x in zip(shapes, self.input_types)]
        )
        return other

    def _set_types(self, types: list[jax.ShapeDtypeStruct]) -> None:
        self.input_types = types
        self.inputs = [Tensor.of(name, x, "Input") for name, x in zip(self.input_names, types)]

    def unset_parameters(self) -> set[str]:
        return self._signature.parameters.keys() - self._arguments.keys()

    def start(self, given: Any) -> Any:
        """A boundary's keys, from `given` or their defaults. For a pure step, all of `given`."""
        given = unpacked(given)
        if not self.is_boundary and given is not None and not self._hides_boundary(given):
            return jax.tree.map(_as_jax_has_it, given)
        self.is_boundary = True
        try:
            slots = declared_slots(self._step, self.input_types, {})
        except TypeError as error:  # A wrapper works on the state, so it counts as a pure step.
            if given is None:
                error.add_note("To export a step that handles its own state, give `state=`.")
                raise
            return jax.tree.map(_as_jax_has_it, given)
        return first_state(slots, unpack(given))

    def _hides_boundary(self, given: Any) -> bool:
        """Whether a plain function hands its state to a boundary, which may add keys to it."""
        if not isinstance(given, State | dict):
            return False
        state, _ = eqx.filter_eval_shape(self._step, given, *self.input_types)
        return isinstance(state, State) and jax.tree.structure(state) != jax.tree.structure(given)


def unpacked(state: Any) -> Any:
    return unpack(state) if isinstance(state, PackedState) else state
