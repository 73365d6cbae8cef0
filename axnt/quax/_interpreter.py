"""The trace that dispatches primitives on Values, and leaves plain arrays to its parent."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend.core import Primitive, set_current_trace

from axnt.quax import _calls, _control_flow, _derivatives, _jax, _registry
from axnt.quax._boxing import BoxingTrace
from axnt.quax._value import ARRAY_LIKE, is_value

_jax.hide_from_tracebacks(__file__)

# Rules that hold for every Value. Each takes the interpreter, the operands and the parameters.
BUILT_IN_RULES: dict[Primitive, Callable[..., Any]] = {**_calls.RULES, **_control_flow.VALUE_RULES}


def _several(primitive: Primitive, results: Any) -> Any:
    # Iterating over one array would give its rows, and over a Value with `__getitem__`, never end.
    if type(results) is not list and (is_value(results) or isinstance(results, ARRAY_LIKE)):
        raise TypeError(
            f"`{primitive}` has a list of results, but its rule gave a bare "
            f"{type(results).__name__}. Return `[result]`, even if there is only one."
        )
    return results


class Interpreter(BoxingTrace):
    """One level of dispatch. Rules run under the parent, which sees only the Values' leaves."""

    def intercepts(self, primitive: Primitive) -> bool:
        """Whether to dispatch `primitive` even when all of its operands are plain."""
        return False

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
            if not primitive.multiple_results:
                return self.box(result)
            return [self.box(x) for x in _several(primitive, result)]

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
        if _jax.is_activation(functions[0]):  # It closes over nothing, so its operands decide.
            dispatches = self._owns_any(args) or self.intercepts(primitive)
        else:
            dispatches = self._may_dispatch(primitive)
        if not dispatches:
            return self._forward(primitive, args, {**params, "subfuns": functions})
        with set_current_trace(self.parent_trace):
            results = rule(self, *functions, [self.unbox(x) for x in args], **params)
            return [self.box(x) for x in results]

    def _may_dispatch(self, primitive: Primitive) -> bool:
        # Plain operands settle nothing here: a Python function can close over a Value.
        return self.tag.has_values or self.intercepts(primitive)

    def _forward(self, primitive: Primitive, args: Sequence[Any], params: Any) -> Any:
        avals = tuple(map(jax.typeof, args))
        return primitive.bind_with_trace(self.parent_trace, args, avals, params)
