"""The trace that dispatches primitives on Values, and leaves plain arrays to its parent."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend.core import Primitive, set_current_trace

from axnt.quax import _calls, _control_flow, _derivatives, _jax, _registry
from axnt.quax._value import Value, aval_of, is_value

_jax.hide_from_tracebacks(__file__)

# Rules that hold for every Value. Each takes the interpreter, the operands and the parameters.
BUILT_IN_RULES: dict[Primitive, Callable[..., Any]] = {**_calls.RULES, **_control_flow.VALUE_RULES}


class _QuaxTracer(jax.core.Tracer):
    __slots__ = ("value",)

    def __init__(self, trace: "Interpreter", value: Value) -> None:
        super().__init__(trace, aval_of(value))
        self.value = value


class _Level:
    """What the re-entries of one interpreter share, so that they own each other's tracers."""

    has_values = False


class Interpreter(jax.core.Trace):
    """One level of dispatch. Rules run under the parent, which sees only the Values' leaves."""

    def __init__(self, level: _Level | None = None) -> None:
        super().__init__()
        self.requires_low = False
        self.parent_trace = _jax.current_trace()
        self.tag = level or _Level()

    def intercepts(self, primitive: Primitive) -> bool:
        """Whether to dispatch `primitive` even when all of its operands are plain."""
        return False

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

    def dispatch(self, primitive: Primitive, operands: list[Any], params: dict[str, Any]) -> Any:
        if rule := _registry.find_rule(primitive, operands):
            return rule(*operands, **params)
        if rule := BUILT_IN_RULES.get(primitive):
            return rule(self, operands, params)
        return _registry.find_default(operands)(primitive, operands, params)

    def process_primitive(self, primitive: Primitive, args: Sequence[Any], params: Any, /) -> Any:
        if not (self._owns_any(args) or self.intercepts(primitive)):
            return self._forward(primitive, args, params)
        with set_current_trace(self.parent_trace):
            result = self.dispatch(primitive, [self.unbox(x) for x in args], params)
            return [self.box(x) for x in result] if primitive.multiple_results else self.box(result)

    def process_custom_jvp_call(
        self, primitive: Primitive, fun: Any, jvp: Any, args: Sequence[Any], /, **params: Any
    ) -> Any:
        return self._process_functions(primitive, _derivatives.custom_jvp, (fun, jvp), args, params)

    def process_custom_vjp_call(
        self, primitive: Primitive, fun: Any, fwd: Any, bwd: Any, args: Any, /, **params: Any
    ) -> Any:
        functions = fun, fwd, bwd
        return self._process_functions(primitive, _derivatives.custom_vjp, functions, args, params)

    def process_shard_map(self, primitive: Primitive, fun: Any, args: Any, **params: Any) -> Any:
        params = {**params, "subfuns": (fun,)}
        if not self._may_dispatch(primitive):
            return self._forward(primitive, args, params)
        with set_current_trace(self):
            return _calls.shard_map(self, primitive, args, params)

    def process_call(self, primitive: Primitive, fun: Any, args: Any, params: Any, /) -> Any:
        with set_current_trace(self):
            return fun.call_wrapped(*args)

    def stage_value(self, value: Any) -> Any:
        return value if self._owns_any([value]) else self.parent_trace.stage_value(value)

    def _process_functions(
        self, primitive: Primitive, rule: Callable[..., Any], functions: Any, args: Any, params: Any
    ) -> Any:
        is_plain = _jax.is_activation(functions[0]) and not self._owns_any(args)
        if not (self.intercepts(primitive) if is_plain else self._may_dispatch(primitive)):
            return self._forward(primitive, args, {**params, "subfuns": functions})
        with set_current_trace(self.parent_trace):
            results = rule(self, *functions, [self.unbox(x) for x in args], **params)
            return [self.box(x) for x in results]

    def _may_dispatch(self, primitive: Primitive) -> bool:
        # Plain operands settle nothing here: a Python function can close over a Value.
        return self.tag.has_values or self.intercepts(primitive)

    def _owns_any(self, args: Sequence[Any]) -> bool:
        if self.tag.has_values:
            for x in args:
                if type(x) is _QuaxTracer and x._trace.tag is self.tag:
                    return True
        return False

    def _forward(self, primitive: Primitive, args: Sequence[Any], params: Any) -> Any:
        avals = tuple(map(jax.typeof, args))
        return primitive.bind_with_trace(self.parent_trace, args, avals, params)
