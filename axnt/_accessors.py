"""What a boundary can say about its state, for exporting it by hand."""

import warnings
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.tree_util import keystr

from axnt._history import ExportedAs, History
from axnt._names import leaf_names, path_parts
from axnt._python.discovery import NeedsArguments, reachable_slots
from axnt._state.random_keys import is_key
from axnt._state.slots import Slot, default_state
from axnt._state.state import State, as_state, items, with_entries


def _as_dict(state: State) -> dict[str, Any]:
    return {key: _as_dict(x) if isinstance(x, State) else x for key, x in items(state)}


def _named_leaves(slots: Sequence[Slot]) -> list[tuple[str, Any]]:
    state = default_state(slots)
    return list(zip(leaf_names(state), jax.tree.leaves(state)))


def _non_float(leaves: Sequence[tuple[str, Any]]) -> list[str]:
    return [name for name, x in leaves if not jnp.issubdtype(x.dtype, jnp.floating)]


def _non_zero(leaves: Sequence[tuple[str, Any]]) -> list[str]:
    return [name for name, x in leaves if is_key(x.dtype) or jnp.any(x != 0)]


def _state_spec_class() -> Any:
    try:
        from stablehlo_coreml import StateSpec
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"`cml_state_specs` needs {error.name}. Install axnt with its `coreml` extra.",
            name=error.name,
        ) from error
    return StateSpec


class Accessors:
    """Without example arguments, these answer only if the state cannot depend on them.

    That is so if the function's code names all its blocks, or else if all its calls have agreed.
    """

    __slots__ = ("_history",)

    fn: Any
    argname: str
    position: int

    def __init__(self) -> None:
        self._history = History()

    def _slots_for(self, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Slot]:
        raise NotImplementedError

    def _slots(self, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None) -> list[Slot]:
        if args or kwargs:
            return self._slots_for(args, kwargs or {})
        try:
            slots = reachable_slots(self.fn)
        except NeedsArguments:
            if not self._history.has_calls():
                raise
        else:
            if self._history.is_within(slots):
                return slots
        return self._history.agreed_slots()

    @property
    def initial_state(self) -> State:
        """The default state, in new buffers that are safe to donate."""
        return default_state(self._slots())

    @property
    def defaults(self) -> dict[str, Any]:
        """The default state, as nested dicts."""
        return _as_dict(self.initial_state)

    def state_leaves(self, /, *args: Any, **kwargs: Any) -> list[tuple[str, Any]]:
        """The Core ML name and the default of each leaf, in the order of the exported outputs.

        Args:
            *args: Example arguments without the state, as for `init`, if the state depends on them.
            **kwargs: Example keyword arguments.
        """
        return _named_leaves(self._slots(args, kwargs))

    def check_non_float_defaults(self) -> list[str]:
        """The names of the leaves that Core ML cannot hold as they are."""
        return _non_float(self.state_leaves())

    def check_non_zero_defaults(self) -> list[str]:
        """The names of the leaves that Core ML would start at zero, where JAX does not."""
        return _non_zero(self.state_leaves())

    def cml_state_specs(
        self, /, *args: Any, function_name: str | None = None, **kwargs: Any
    ) -> dict[Any, Any]:
        """The `states=` mapping for `stablehlo_coreml.convert`.

        Tensors are bound by name, so an export that lacks one fails to convert. It never binds
        another in its place. `axnt.coreml.export` needs none of this, and has neither limit below.

        Args:
            *args: Example arguments without the state, as for `init`, if the state depends on
                them. A string on its own is `function_name`.
            function_name: The module's function that the mapping is for, if it has several.
            **kwargs: Example keyword arguments. The state that was exported may be among them,
                if it is not just the one from `init`.

        Warns:
            UserWarning: If a default is not floating point, or is not zero.
        """
        spec = _state_spec_class()
        if function_name is None and len(args) == 1 and isinstance(args[0], str):
            function_name, args = args[0], ()
        given = kwargs.pop(self.argname, None)
        slots = self._slots(args, kwargs)
        leaves = _named_leaves(slots)
        for names, problem in (
            (_non_float(leaves), "must be floating point, and these are not"),
            (_non_zero(leaves), "start at zero, and these have non-zero defaults"),
        ):
            if names:
                warnings.warn(
                    f"Core ML states {problem}: {', '.join(names)}. `axnt.coreml.export` encodes "
                    "them so that they behave as in JAX.",
                    stacklevel=2,
                )
        if args or kwargs or given is not None:
            given = default_state(slots) if given is None else given
            exported = ExportedAs.of(given, self.position, (args, kwargs))
        else:
            exported = self._history.agreed_export()
        specs = {
            argument: spec(output=output, name=name)
            for argument, output, name in self._bindings(slots, exported)
        }
        return specs if function_name is None else {function_name: specs}

    def _bindings(
        self, slots: Sequence[Slot], exported: ExportedAs
    ) -> list[tuple[int | str, int | str, str]]:
        """For each leaf: the argument and the result as JAX exports them, and its own name."""
        given = exported.structure.unflatten(range(exported.structure.num_leaves))
        inputs = {
            tuple(path_parts(path)): (path, i) for path, i in jax.tree.leaves_with_path(given)
        }
        state = with_entries(as_state(given), [(slot.path, slot.template) for slot in slots])
        bindings: list[tuple[int | str, int | str, str]] = []
        paths = [path for path, _ in jax.tree.leaves_with_path(state)]
        for output, (path, name) in enumerate(zip(paths, leaf_names(state))):
            argument, position = inputs.get(tuple(path_parts(path)), (path, None))
            if not exported.by_position:
                bindings.append((self.argname + keystr(argument), f"result[0]{keystr(path)}", name))
            elif position is not None:
                bindings.append((position, output, name))
            else:
                raise ValueError(
                    f"The exported state has no input for {name!r}. Export with the whole state, "
                    "from `axnt.init`."
                )
        return bindings
