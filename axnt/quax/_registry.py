"""Which rule handles a primitive, given the types of its operands."""

import functools
import inspect
import types
import typing
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import plum
from jax.extend.core import Primitive
from jax.typing import ArrayLike

from axnt.quax import _jax, _other_quax
from axnt.quax._value import Value, is_value

Rule = TypeVar("Rule", bound=Callable[..., Any])


# These two serve the plum functions that rules call, as those of unxt and quaxed do. A rule's
# operand may be a literal where they promise a `jax.Array`, and they would resolve each call anew.
for _literal in _jax.LITERAL_TYPES:
    plum.add_conversion_method(_literal, jax.Array, lambda obj: jnp.asarray(obj))
jax.Array.__faithful__ = True  # type: ignore[attr-defined]


def _members(hint: Any) -> tuple[Any, ...]:
    is_union = typing.get_origin(hint) in (typing.Union, types.UnionType)
    return typing.get_args(hint) if is_union else (hint,)


def _needs_value(hint: Any) -> bool:
    classes = (typing.get_origin(member) or member for member in _members(hint))
    return all(isinstance(cls, type) and issubclass(cls, Value) for cls in classes)


def _decided_by_type(hint: Any) -> bool:
    # plum distrusts `Tracer` for its metaclass.
    return all(m is jax.core.Tracer or plum.is_faithful(m) for m in _members(hint))


@functools.cache
def tolerant(rule: Callable[..., Any]) -> Callable[..., Any]:
    """JAX keeps adding parameters that default to None. A rule need not name those."""
    parameters = inspect.signature(rule).parameters
    if any(p.kind is p.VAR_KEYWORD for p in parameters.values()):
        return rule
    return lambda *operands, **params: rule(
        *operands, **{k: v for k, v in params.items() if v is not None or k in parameters}
    )


class _Table:
    """The rules of one primitive."""

    def __init__(self, primitive: Primitive) -> None:
        def dispatcher() -> None: ...

        dispatcher.__name__ = dispatcher.__qualname__ = f"{primitive}_dispatcher"
        self.function = plum.Function(dispatcher)
        self.found: dict[tuple[type, ...], Callable[..., Any] | None] = {}

    @functools.cached_property
    def cacheable(self) -> bool:
        signatures = [method.signature for method in self.function.methods]
        hints = [hint for signature in signatures for hint in signature.types]
        hints += [signature.varargs for signature in signatures if signature.has_varargs]
        return all(map(_decided_by_type, hints))

    def matches_plain_arrays(self) -> bool:
        signatures = (method.signature for method in self.function.methods)
        return any(not any(map(_needs_value, s.types or (s.varargs,))) for s in signatures)

    def find(self, operands: Sequence[Any]) -> Callable[..., Any] | None:
        # One class of tracer may stand for an array or for something else, so its type counts.
        key = tuple([type(x.aval if isinstance(x, jax.core.Tracer) else x) for x in operands])
        if key in self.found:
            return self.found[key]
        try:
            rule = tolerant(self.function.resolve_method(tuple(operands))[0])
        except plum.NotFoundLookupError:
            rule = None
        if self.cacheable:
            self.found[key] = rule
        return rule


_tables: dict[Primitive, _Table] = {}
_registrations = 0


def register(primitive: Primitive, /, *, precedence: int = 0) -> Callable[[Rule], Rule]:
    """Registers a rule for `primitive`, chosen by the annotations of its operands.

    Args:
        primitive: The JAX primitive, such as `jax.lax.add_p`.
        precedence: Among rules that match equally well, the highest wins.

    Returns:
        A decorator that hands the rule back unchanged.

    Example:
        ```python
        @quax.register(jax.lax.add_p)
        def add_meters_meters(x: Meters, y: Meters, **params) -> Meters:
            return Meters(x.array + y.array)
        ```
    """
    table = _table(primitive)

    def decorate(rule: Rule) -> Rule:
        for hint in getattr(rule, "__annotations__", {}).values():
            _other_quax.refuse_annotation(_members(hint))
        table.function.register(rule, precedence=precedence)
        _forget_lookups(table)
        return rule

    return decorate


def register_mixed(primitive: Primitive, cls: type[Value], rule: Callable[..., Any]) -> None:
    """Registers `rule` for any mix of `cls` and plain arrays with a `cls` among the first three.

    One signature for each place of the first `cls`: they neither overlap nor match plain arrays.
    """
    table = _table(primitive)

    def mixed(*operands: Any, **params: Any) -> Any:
        return rule(*operands, **params)

    mixed.__name__ = mixed.__qualname__ = f"{primitive}_{cls.__name__.lower()}"
    for place in range(3):
        signature = plum.Signature(*[ArrayLike] * place, cls, varargs=ArrayLike | cls)
        table.function.register(mixed, signature, precedence=None)
    _forget_lookups(table)


def _table(primitive: Primitive) -> _Table:
    if not isinstance(primitive, Primitive):
        raise TypeError(
            f"quax.register takes a JAX primitive, such as `jax.lax.add_p`, not {primitive!r}. "
            "`jax.make_jaxpr` shows which primitives a function uses."
        )
    if primitive not in _tables:
        _tables[primitive] = _Table(primitive)
    return _tables[primitive]


def _forget_lookups(table: _Table) -> None:
    global _registrations
    _registrations += 1
    table.found.clear()
    vars(table).pop("cacheable", None)
    primitives_with_plain_rules.cache_clear()


def version() -> int:
    """Changes with each registration, so that cached traces can tell that they are stale."""
    return _registrations


@functools.cache
def primitives_with_plain_rules() -> frozenset[Primitive]:
    return frozenset(p for p, table in _tables.items() if table.matches_plain_arrays())


def find_rule(primitive: Primitive, operands: Sequence[Any]) -> Callable[..., Any] | None:
    table = _tables.get(primitive)
    return None if table is None else table.find(operands)


def find_default(operands: Sequence[Any]) -> Callable[..., Any]:
    """The one override of `Value.default` among the operands, or else the base version."""
    overrides = {type(x).default: type(x) for x in operands if is_value(x)}
    overrides.pop(Value.default, None)
    if len(overrides) > 1:
        raise TypeError(
            f"Multiple array-ish types {set(overrides.values())} are specifying default process "
            "rules. Register a rule for this combination, or nest one `quaxify` for each type."
        )
    return next(iter(overrides), Value.default)
