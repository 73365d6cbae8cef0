"""Flattens a traced step: with every call inlined, all weights are constants at the top level."""

import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
from jax import lax
from jax.extend import source_info_util
from jax.extend.core import Primitive, jaxprs_in_params, primitives, set_current_trace

from axnt._tracing import jax_internals
from axnt._tracing.keep import keep_p
from axnt.quax import _control_flow
from axnt.quax._interpreter import Interpreter

# What only tells XLA where or when to compute, and what only prints.
_SKIPPED: dict[str, Callable[[list[Any]], Any]] = {
    **dict.fromkeys(["optimization_barrier", "device_put"], list),
    **dict.fromkeys(["sharding_constraint", "reshard", keep_p.name], lambda xs: xs[-1]),
    **dict.fromkeys(["debug_print", "debug_callback"], lambda _: []),
}
_CALLS = {
    primitives.jit_p.name: "jaxpr",
    jax_internals.remat_p.name: "jaxpr",
    "composite": "jaxpr",
    "closed_call": "call_jaxpr",
}
_OTHERS = (
    "dot_general",
    "custom_jvp_call",
    "custom_vjp_call",
    "custom_linear_solve",
    "call_hi_primitive",
)
_INTERCEPTED = frozenset(
    [*_SKIPPED, *_CALLS, *_OTHERS, *(p.name for p in _control_flow.PRIMITIVES)]
)


_JAX_FOLDER = os.path.join(*jax.__path__, "")


class Inliner(Interpreter):
    _line: Any = None

    def intercepts(self, primitive: Primitive) -> bool:
        return primitive.name in _INTERCEPTED

    def dispatch(self, primitive: Primitive, operands: list[Any], params: dict[str, Any]) -> Any:
        name = primitive.name
        if name in _SKIPPED:
            return _SKIPPED[name](operands)
        if name in _CALLS:
            return self._call_jaxpr(params[_CALLS[name]], operands)
        if name == "dot_general":
            if isinstance(params["precision"], lax.DotAlgorithm | lax.DotAlgorithmPreset):
                params = {**params, "precision": None}  # It names a kernel, which a CPU may lack.
            return primitive.bind(*operands, **params)
        if name == "custom_linear_solve":
            lengths = params["const_lengths"]
            start = lengths.matvec + lengths.vecmat
            arguments = [*operands[start : start + lengths.solve], *operands[sum(lengths) :]]
            return self._call_jaxpr(params["jaxprs"].solve, arguments)
        if name == "call_hi_primitive":
            with set_current_trace(self):
                return primitive.to_lojax(*operands, **params)
        if platforms := params.get("branches_platforms"):
            portable = next(i for i, names in enumerate(platforms) if not names or "cpu" in names)
            return self._call_jaxpr(params["branches"][portable], operands[1:])
        return _control_flow.rebuild(primitive, params, self.run, operands, ())[0]

    def process_primitive(self, primitive: Primitive, args: Any, params: Any, /) -> Any:
        with source_info_util.user_context(self._line):
            return super().process_primitive(primitive, args, params)

    def _call(self, fn: Callable[..., Any], debug_info: Any, operands: Sequence[Any]) -> list[Any]:
        """What a function of JAX's does, such as `jnp.linalg.svd`, is done at its caller's line."""
        outer = self._line
        if outer is None and (debug_info.func_filename or "").startswith(_JAX_FOLDER):
            self._line = source_info_util.current().traceback
        results = self.call(fn, operands)
        self._line = outer
        return results

    def _call_jaxpr(self, jaxpr: jax_internals.Jaxpr, operands: Sequence[Any]) -> list[Any]:
        debug_info = (jaxpr.jaxpr if hasattr(jaxpr, "jaxpr") else jaxpr).debug_info
        return self._call(lambda *args: jax_internals.evaluate(jaxpr, args), debug_info, operands)

    def _call_primal(self, primitive: Primitive, fun: Any, *rest: Any, **params: Any) -> Any:
        return self._call(fun.call_wrapped, fun.debug_info, rest[-1])

    process_custom_jvp_call = process_custom_vjp_call = _call_primal  # type: ignore[assignment]


def inline(jaxpr: jax_internals.Jaxpr) -> tuple[jax_internals.Jaxpr, list[Any]]:
    """A jaxpr with no calls that takes its weights as its first inputs, and those weights."""
    flat = jax.make_jaxpr(lambda *args: Inliner.run(jaxpr, args)[0])(*jaxpr.in_avals)
    return jax_internals.consts_as_inputs(flat)


def equations(jaxpr: jax_internals.Jaxpr) -> Iterator[Any]:
    for eqn in jaxpr.eqns:
        yield eqn
        for inner in jaxprs_in_params(eqn.params):
            yield from equations(inner)
