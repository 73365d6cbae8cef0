"""How a Value passes for an array: as a tracer of the trace that will dispatch on it."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend.core import Primitive, set_current_trace

from axnt.quax import _jax
from axnt.quax._value import Value, aval_of, is_value

_jax.hide_from_tracebacks(__file__)


class _QuaxTracer(jax.core.Tracer):
    __slots__ = ("value",)

    def __init__(self, trace: "BoxingTrace", value: Value) -> None:
        super().__init__(trace, aval_of(value))
        self.value = value


class _Level:
    """What the re-entries of one interpreter share, so that they own each other's tracers."""

    has_values = False


class BoxingTrace(jax.core.Trace):
    """The part of an `Interpreter` that its built-in rules use."""

    def __init__(self, level: _Level | None = None) -> None:
        super().__init__()
        self.requires_low = False
        self.parent_trace = _jax.current_trace()
        self.tag = level or _Level()

    def dispatch(self, primitive: Primitive, operands: list[Any], params: dict[str, Any]) -> Any:
        """Applies a primitive to unboxed operands, under the parent."""
        raise NotImplementedError

    def box(self, x: Any) -> Any:
        """Disguises a Value as an array. Call it under the parent, since `aval` may bind."""
        if is_value(x):
            self.tag.has_values = True
            return _QuaxTracer(self, x)
        return x

    def unbox(self, x: Any) -> Any:
        return x.value if type(x) is _QuaxTracer and x._trace.tag is self.tag else x

    def unbox_tree(self, tree: Any) -> Any:
        return jax.tree.map(self.unbox, tree) if self.tag.has_values else tree

    def call(self, fn: Callable[..., Sequence[Any]], operands: Sequence[Any]) -> list[Any]:
        """Runs a function of flat arrays on operands that may be Values."""
        boxed = [self.box(x) for x in operands]
        with set_current_trace(self):
            return [self.unbox(x) for x in fn(*boxed)]

    @classmethod
    def run(
        cls, jaxpr: _jax.Jaxpr, operands: Sequence[Any], extra: Any = ()
    ) -> tuple[list[Any], Any]:
        """Runs the body of a higher-order primitive. Values have nothing `extra` to carry."""
        return cls().call(lambda *args: _jax.evaluate(jaxpr, args), operands), extra

    def _owns_any(self, args: Sequence[Any]) -> bool:
        if self.tag.has_values:
            for x in args:
                if type(x) is _QuaxTracer and x._trace.tag is self.tag:
                    return True
        return False
