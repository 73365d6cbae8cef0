"""What a boundary can say about its state, for exporting it by hand."""

import warnings
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.tree_util import keystr

from axnt._names import leaf_names, path_parts
from axnt._python.discovery import reachable_slots
from axnt._state.slots import Slot, default_state, is_key
from axnt._state.state import State, as_state, items, with_entries
from axnt._tracing.store import PROBE_KEY


def _as_dict(state: State) -> dict[str, Any]:
    return {key: _as_dict(x) if isinstance(x, State) else x for key, x in items(state)}


def needs_positions(boundary: Any, arguments: Any) -> bool:
    """Whether JAX will drop this trace's argument names, while the state's positions are sure."""
    arrays = (x for x in jax.tree.leaves(arguments) if isinstance(x, jax.Array))
    sizes = (size for x in arrays for size in x.shape)
    return boundary.position == 0 and any(map(jax.export.is_symbolic_dim, sizes))


class Accessors:
    """These describe the latest trace. Before any, they follow the names in the function's code."""

    __slots__ = ("_seen",)

    fn: Any
    argname: str

    def __init__(self) -> None:
        # Of the latest call: the slots, how many branches deep this boundary was in their paths,
        # the structure of its state, and `needs_positions`.
        self._seen: tuple[Sequence[Slot], int, Any, bool] | None = None

    def _slots(self) -> list[Slot]:
        if self._seen is None:
            return reachable_slots(self.fn)
        slots, depth, *_ = self._seen
        return [slot.below(depth) for slot in slots]

    @property
    def initial_state(self) -> State:
        """The default state, in new buffers that are safe to donate."""
        return default_state(self._slots())

    @property
    def defaults(self) -> dict[str, Any]:
        """The default state, as nested dicts."""
        return _as_dict(self.initial_state)

    def state_leaves(self) -> list[tuple[str, Any]]:
        """The Core ML name and the default of each leaf, in the order of the exported outputs."""
        state = self.initial_state
        return list(zip(leaf_names(state), jax.tree.leaves(state)))

    def check_non_float_defaults(self) -> list[str]:
        """The names of the leaves that Core ML cannot hold as they are."""
        return [n for n, x in self.state_leaves() if not jnp.issubdtype(x.dtype, jnp.floating)]

    def check_non_zero_defaults(self) -> list[str]:
        """The names of the leaves that Core ML would start at zero, where JAX does not."""
        return [name for name, x in self.state_leaves() if is_key(x.dtype) or jnp.any(x != 0)]

    def cml_state_specs(self, function_name: str | None = None) -> dict[Any, Any]:
        """The `states=` mapping for `stablehlo_coreml.convert`.

        Tensors are bound by name, so an export that lacks one fails to convert. It never binds
        another in its place. `axnt.coreml.export` needs none of this, and has neither limit below.

        Args:
            function_name: The module's function that the mapping is for, if it has several.

        Warns:
            UserWarning: If a default is not floating point, or is not zero.
        """
        from axnt.coreml._tools import stablehlo_coreml

        for names, problem in (
            (self.check_non_float_defaults(), "must be floating point, and these are not"),
            (self.check_non_zero_defaults(), "start at zero, and these have non-zero defaults"),
        ):
            if names:
                warnings.warn(
                    f"Core ML states {problem}: {', '.join(names)}. `axnt.coreml.export` encodes "
                    "them so that they behave as in JAX.",
                    stacklevel=2,
                )
        specs = {
            argument: stablehlo_coreml.StateSpec(output=output, name=name)
            for argument, output, name in self._bindings()
        }
        return specs if function_name is None else {function_name: specs}

    def _bindings(self) -> list[tuple[int | str, int | str, str]]:
        """For each leaf: the argument and the result as JAX exports them, and its own name."""
        *_, layout, by_position = self._seen or (jax.tree.structure(None), False)
        given = layout.unflatten(range(layout.num_leaves))
        inputs = {
            tuple(path_parts(path)): (path, i) for path, i in jax.tree.leaves_with_path(given)
        }
        kept = State({key: x for key, x in items(as_state(given)) if key != PROBE_KEY})
        state = with_entries(kept, [(slot.path, slot.template) for slot in self._slots()])
        bindings: list[tuple[int | str, int | str, str]] = []
        paths = [path for path, _ in jax.tree.leaves_with_path(state)]
        for output, (path, name) in enumerate(zip(paths, leaf_names(state))):
            argument, position = inputs.get(tuple(path_parts(path)), (path, None))
            if not by_position:
                bindings.append((self.argname + keystr(argument), f"result[0]{keystr(path)}", name))
            elif position is not None:
                bindings.append((position, output, name))
            else:
                raise ValueError(
                    f"The exported state has no input for {name!r}. Export with the whole state, "
                    "from `axnt.init`."
                )
        return bindings
