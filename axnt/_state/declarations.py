"""What a default is declared as: fixed arrays, or an initialiser that takes shapes."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, Generic, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from axnt._state.slots import Source, overflows, struct_of
from axnt._tracing import jax_internals
from axnt.quax._staging import trace_flat
from axnt.quax._value import ARRAY_LIKE

jax_internals.hide_from_tracebacks(__file__)

T = TypeVar("T")

_IMMUTABLE = (jax.ShapeDtypeStruct, bool, int, float, complex, str)


def _check_arrays(name: str, default: Any) -> None:
    for path, leaf in jax.tree.leaves_with_path(default):
        where = repr(name + jax.tree_util.keystr(path))
        if isinstance(leaf, jax.ShapeDtypeStruct):
            raise _needs_value(name)
        if not isinstance(leaf, ARRAY_LIKE):
            raise TypeError(
                f"The default of {where} is {leaf!r}, which is not an array or a scalar. Keep "
                "only arrays in state, as `equinox.filter(default, equinox.is_array)` does."
            )
        if isinstance(leaf, np.ndarray | np.generic) and overflows(leaf, jnp.result_type(leaf)):
            raise TypeError(
                f"The default of {where} has values that do not fit in {jnp.result_type(leaf)}."
            )


def _needs_value(name: str) -> TypeError:
    return TypeError(
        f"The initialiser of {name!r} uses the values of an argument, but gets only its shape and "
        "dtype. Start from zeros and a flag, and take the value in the block: "
        f"`{name} = jnp.where(started, {name}, x)`."
    )


def _snapshot(leaf: Any) -> Any:
    if isinstance(leaf, jax.Array):
        with jax.ensure_compile_time_eval():
            return jnp.copy(leaf)
    # NumPy keeps a decorator from starting JAX's backend, which `jax.distributed` must precede.
    return np.array(leaf)


class Declaration(Generic[T]):
    """One default. `build(template, source)` turns it into what its owner needs, such as a slot."""

    def __init__(self, name: str, default: Any, build: Callable[[Any, Source], T]) -> None:
        # A model is callable too, but it is a pytree of arrays.
        self.is_initialiser = callable(default) and jax.tree.structure(default).node_data() is None
        if default is None:
            raise TypeError(
                f"The default of {name!r} is None, which has no shape. Give an array, or an "
                f"initialiser such as `{name}=lambda x: jnp.zeros(x.shape)`."
            )
        if not self.is_initialiser:
            _check_arrays(name, default)
            default = jax.tree.map(_snapshot, default)  # Changing the original must not reach it.
        self.name, self.default, self.build = name, default, build
        self._cached = functools.lru_cache(64, typed=True)(self._make)

    def __reduce__(self) -> tuple[Any, ...]:
        return Declaration, (self.name, self.default, self.build)

    def get(self, args: Sequence[Any], kwargs: dict[str, Any]) -> T:
        """The default for a call with these arguments."""
        x64 = (
            jax_internals.settings.jax_enable_x64
        )  # It decides what dtype a Python or NumPy number gets.
        if not self.is_initialiser:
            return self._cached(x64, None)
        leaves, structure = jax.tree.flatten((args, kwargs))
        leaves = [struct_of(x) if isinstance(x, jax.Array | np.ndarray) else x for x in leaves]
        cacheable = all(isinstance(x, _IMMUTABLE) for x in leaves)
        settings = x64, jax.sharding.get_abstract_mesh()
        return (self._cached if cacheable else self._make)(settings, structure, *leaves)

    def _make(self, settings: Any, structure: Any, *leaves: Any) -> T:
        if not self.is_initialiser:
            arrays = jax.tree.leaves(self.default)
            return self.build(jax.tree.map(struct_of, self.default), lambda: arrays)
        call = functools.partial(self._initialise, *structure.unflatten(leaves))
        jaxpr, result = trace_flat(call, jax.tree.structure(()), ())
        template = result.unflatten(map(struct_of, jaxpr.out_avals))
        return self.build(template, lambda: jax_internals.evaluate(jaxpr, ()))

    def _initialise(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        try:
            default = self.default(*args, **kwargs)
        except (TypeError, AttributeError, ValueError) as error:
            if "ShapeDtypeStruct" in str(error):
                raise _needs_value(self.name) from error
            raise
        _check_arrays(self.name, default)
        return default
