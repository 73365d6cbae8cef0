"""`quaxify`: the boundary at which Values turn into arrays, and back."""

from collections.abc import Callable
from typing import Any, Generic, TypeVar

import equinox as eqx
import jax
from jax.extend.core import Primitive, primitives, set_current_trace

from axnt.quax import _calls, _control_flow, _jax, _other_quax, _registry
from axnt.quax._construction import QuickModule
from axnt.quax._interpreter import Interpreter
from axnt.quax._value import is_value, unchecked

_jax.hide_from_tracebacks(__file__)

Fn = TypeVar("Fn", bound=Callable[..., Any])

_LOOKS = ("__module__", "__name__", "__qualname__", "__doc__")

HIGHER_ORDER = frozenset(
    [
        *_calls.RULES,
        *_control_flow.PRIMITIVES,
        primitives.custom_jvp_call_p,
        primitives.custom_vjp_call_p,
    ]
)


def _is_either_value(x: Any) -> bool:
    return is_value(x) or _other_quax.is_value(x)


class _Dispatcher(Interpreter):
    """Also honours rules written for plain arrays alone, at no cost while there are none."""

    def intercepts(self, primitive: Primitive) -> bool:
        ruled = _registry.primitives_with_plain_rules()
        return bool(ruled) and (primitive in ruled or primitive in HIGHER_ORDER)


class Quaxified(QuickModule, Generic[Fn]):
    """A function that takes Values. See `quaxify`."""

    fn: Fn
    filter_spec: Any = eqx.field(static=True)

    @property
    def __wrapped__(self) -> Fn:
        return self.fn

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        return self if instance is None else eqx.Partial(self, instance)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        call, spec = (self.fn, args, kwargs), self.filter_spec
        is_leaf = _is_either_value if _other_quax.value_class() else is_value
        # With the default spec nothing is left out, and partitioning would double a call's cost.
        chosen, rest = (call, None) if spec is True else eqx.partition(call, spec, is_leaf=is_leaf)
        leaves, structure = jax.tree.flatten(chosen, is_leaf)
        if is_leaf is _is_either_value:
            _other_quax.refuse_values(leaves)
        if spec is True and not any(map(is_value, leaves)):
            return call[0](*args, **kwargs)
        trace = _Dispatcher()
        boxed = structure.unflatten(map(trace.box, leaves))
        fn, args, kwargs = boxed if spec is True else eqx.combine(boxed, rest, is_leaf=is_leaf)
        with set_current_trace(trace):
            result = fn(*args, **kwargs)
        return trace.unbox_tree(result)


def quaxify(fn: Callable[..., Any], /, filter_spec: Any = True) -> Callable[..., Any]:
    """Makes a JAX function accept Values wherever it takes arrays.

    Args:
        fn: The function. If it is a pytree, such as a model, the Values in it count too.
        filter_spec: Which Values of `(fn, args, kwargs)` to handle, as for `equinox.partition`.
            The others reach `fn` as themselves, for an inner `quaxify`.

    Returns:
        A callable Equinox module. It runs each primitive by its registered rule.

    Example:
        ```python
        area = quax.quaxify(jnp.multiply)(Unitful(2.0, meters), Unitful(3.0, meters))
        ```
    """
    looks = {name: getattr(fn, name) for name in _LOOKS if hasattr(fn, name)}
    return unchecked(Quaxified, fn=fn, filter_spec=filter_spec, **looks)
