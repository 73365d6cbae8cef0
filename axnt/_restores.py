"""`@restores`: a block, whose named state lives in its module's globals while it runs."""

import functools
import inspect
import keyword
import sys
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from axnt._python.discovery import BLOCKS
from axnt._python.globals import MISSING, variable_for
from axnt._python.sites import Site, call_site, definition
from axnt._python.wrappers import is_transform, layers, signature_of, supports_descriptors
from axnt._state.slots import Leaves, Slot, overflows, struct_of
from axnt._tracing import carrying, custom_derivatives, jax_internals
from axnt._tracing.scope import Update, scope_for
from axnt.quax._staging import trace_flat
from axnt.quax._value import ARRAY_LIKE

jax_internals.hide_from_tracebacks(__file__)
carrying.install()
custom_derivatives.install()

Fn = TypeVar("Fn", bound=Callable[..., Any])

_IMMUTABLE = (jax.ShapeDtypeStruct, bool, int, float, complex, str)


def _check_arrays(key: str, default: Any) -> None:
    for path, leaf in jax.tree.leaves_with_path(default):
        if not isinstance(leaf, ARRAY_LIKE):
            raise TypeError(
                f"The default of {key + jax.tree_util.keystr(path)!r} is {leaf!r}, which is not an "
                "array or a scalar. Keep only arrays in state, as `equinox.partition` would."
            )
        if isinstance(leaf, np.ndarray | np.generic) and overflows(
            leaf, dtype := jnp.result_type(leaf)
        ):
            raise TypeError(f"The default of {key!r} has values that do not fit in {dtype}.")


def _snapshot(leaf: Any) -> Any:
    if isinstance(leaf, jax.Array):
        with jax.ensure_compile_time_eval():
            return jnp.copy(leaf)
    # NumPy keeps a decorator from starting JAX's backend, which `jax.distributed` must precede.
    return np.array(leaf)


def _fixed_slot(key: str, default: Any) -> Slot:
    """Copies the default, so that changing or donating the original does not reach it."""
    _check_arrays(key, default)
    if default is None:
        raise TypeError(
            f"The default of {key!r} is None, which has no shape. Give an array, or an "
            f"initialiser such as `{key}=lambda x: jnp.zeros(x.shape)`."
        )
    arrays = [_snapshot(leaf) for leaf in jax.tree.leaves(default)]
    return Slot.declare((key,), jax.tree.map(struct_of, default), lambda: arrays)


class Initialiser:
    """A default that depends on the shapes of the block's arguments."""

    def __init__(self, key: str, fn: Callable[..., Any]) -> None:
        self.key, self.fn = key, fn
        self._cached = functools.lru_cache(64, typed=True)(self._trace)

    def slot(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Slot:
        leaves, structure = jax.tree.flatten((args, kwargs))
        leaves = [struct_of(x) if isinstance(x, jax.Array | np.ndarray) else x for x in leaves]
        cacheable = all(isinstance(x, _IMMUTABLE) for x in leaves)
        return (self._cached if cacheable else self._trace)(structure, *leaves)

    def _trace(self, structure: Any, *leaves: Any) -> Slot:
        def make() -> Any:
            args, kwargs = structure.unflatten(leaves)
            default = self.fn(*args, **kwargs)
            _check_arrays(self.key, default)
            return default

        jaxpr, result = trace_flat(make, jax.tree.structure(()), ())
        template = result.unflatten(map(struct_of, jaxpr.out_avals))
        return Slot.declare((self.key,), template, lambda: jax_internals.evaluate(jaxpr, ()))


def _declare(key: str, default: Any) -> Slot | Initialiser:
    if not key.isidentifier() or keyword.iskeyword(key):
        raise ValueError(f"State key {key!r} becomes a global, so it must be a Python identifier.")
    # A model is callable too, but it is a pytree of arrays.
    if callable(default) and jax.tree.structure(default).node_data() is None:
        return Initialiser(key, default)
    return _fixed_slot(key, default)


def _innermost(fn: Callable[..., Any], keys: Sequence[str]) -> Any:
    """The function whose globals hold the state. Refuses one that could not use them."""
    *wrappers, inner = layers(fn)
    name = getattr(inner, "__name__", repr(inner))
    for wrapper in wrappers:
        if is_transform(wrapper):
            raise TypeError(
                f"`{name}` has a transform under `@restores({keys[0]}=...)`, which would hide its "
                "writes. Put `@restores` directly on the function, and the transform above it."
            )
    if not inspect.isfunction(inner):
        raise TypeError(f"`@restores` takes a Python function, not {inner!r}. Wrap it in a `def`.")
    code = inner.__code__
    if code.co_flags & (inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR):
        raise TypeError(
            f"`{name}` is a generator or coroutine, so its body would run after {keys[0]!r} is "
            "saved. Move the update into a plain function, and decorate that."
        )
    for key in keys:
        if key in (*code.co_varnames, *code.co_cellvars, *code.co_freevars):
            fix = (
                "Rename one of them"
                if key in signature_of(inner).parameters
                else f"Add `global {key}` to its body"
            )
            raise TypeError(
                f"State {key!r} is a local variable or parameter in `{name}`, so writes to it "
                f"would be lost. {fix}."
            )
    return inner


def _update(slot: Slot, old: Leaves, value: Any, site: Site) -> Update:
    if value is MISSING:
        raise NameError(f"State {slot} was deleted at {site}. Assign it instead.")
    leaves, written = slot.flatten(value, site), None
    for i, leaf in enumerate(leaves):
        if leaf is old[i]:
            continue
        written = leaves
        if isinstance(leaf, jax.core.Tracer) and not jax_internals.is_live(leaf):
            raise RuntimeError(
                f"State {slot} was assigned inside a JAX transform, in the call "
                f"at {site}. Return the new value from the transformed function "
                "and assign it in the block, or make that function the block."
            )
    return slot, site, written


def _block(fn: Callable[..., Any], declared: dict[str, Slot | Initialiser]) -> Callable[..., Any]:
    inner = _innermost(fn, list(declared))
    callee = definition(inner)
    variables = [variable_for(inner.__globals__, key) for key in declared]
    declarations: list[Any] = list(declared.values())
    has_initialisers = any(isinstance(d, Initialiser) for d in declarations)

    @functools.wraps(fn)
    def block(*args: Any, **kwargs: Any) -> Any:
        caller, trace, slots = sys._getframe(1), jax_internals.current_trace(), declarations
        if has_initialisers:
            slots = [d if isinstance(d, Slot) else d.slot(args, kwargs) for d in declarations]
        site, scope = call_site(caller, callee), scope_for(trace)
        before = scope.read(slots, site)
        bindings, after = [], []
        try:
            for i, variable in enumerate(variables):
                bindings.append(variable.bind(slots[i].unflatten(before[i]), caller, trace))
            result = fn(*args, **kwargs)
        finally:
            for binding in bindings:
                after.append(binding.release())
        updates = []
        for i, value in enumerate(after):
            updates.append(_update(slots[i], before[i], value, site))
        scope.commit(updates)
        return result

    BLOCKS[block] = {key: d if isinstance(d, Slot) else None for key, d in declared.items()}
    return block


def restores(**defaults: Any) -> Callable[[Fn], Fn]:
    """Declares named state, which the function reads and assigns as globals.

    Args:
        **defaults: What each key starts from: an array, a scalar, a PRNG key, a quax Value or a
            pytree of them. Or an initialiser: a function of the block's arguments, which gets a
            `ShapeDtypeStruct` for each array.

    Returns:
        A decorator. The function keeps its signature, and runs under an `@implicit` boundary.

    Example:
        ```python
        @restores(total=0.0)
        def accumulate(x):
            global total
            total += x
            return total
        ```
    """
    if not defaults:
        raise TypeError("`@restores` needs a key and its default, as in `@restores(count=0)`.")
    declared = {key: _declare(key, default) for key, default in defaults.items()}
    return supports_descriptors(lambda fn: _block(fn, declared))
