"""Refuses what Core ML cannot hold, before any conversion starts."""

from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import source_info_util
from jax.extend.core import jaxprs_in_params

from axnt._state.slots import is_key
from axnt.quax import _jax

MAX_RANK = 5

_DTYPES = frozenset(["bool", "int8", "uint8", "int16", "uint16", "int32", "float16", "float32"])


def _dtype_advice(dtype: Any) -> str:
    if is_key(dtype):
        return "Draw the random numbers in the app, and pass them as an input."
    if jnp.issubdtype(dtype, jnp.complexfloating):
        return "Keep the real and imaginary parts in two float32 arrays."
    if jnp.issubdtype(dtype, jnp.integer):
        return "Use int32. If these are random bits, pass the random numbers as an input."
    return "Use float32 or float16."


def _problem(aval: Any) -> str | None:
    if str(aval.dtype) not in _DTYPES:
        return f"has dtype {aval.dtype}, which Core ML lacks. {_dtype_advice(aval.dtype)}"
    if len(aval.shape) > MAX_RANK:
        return f"has shape {aval.shape}, but Core ML stops at {MAX_RANK} axes. Merge some."
    if any(map(jax.export.is_symbolic_dim, aval.shape)):
        return (
            f"has the symbolic shape {aval.shape}, which Core ML does not combine with state. "
            "Export one function for each fixed shape, with `export_functions`."
        )
    return None


def check_tensor(what: str, aval: Any) -> None:
    problem = _problem(aval) or (0 in aval.shape and "is empty, which Core ML cannot be. Drop it.")
    if problem:
        raise ValueError(f"{what} {problem}")


def _equations(jaxpr: _jax.Jaxpr) -> Iterator[Any]:
    for eqn in jaxpr.eqns:
        yield eqn
        for inner in jaxprs_in_params(eqn.params):
            yield from _equations(inner)


def _avals(eqn: Any) -> list[Any]:
    return [var.aval for var in (*eqn.invars, *eqn.outvars) if hasattr(var.aval, "dtype")]


def check_program(jaxpr: _jax.Jaxpr) -> None:
    for eqn in _equations(jaxpr):
        problem = next(filter(None, map(_problem, _avals(eqn))), None)
        if "callback" in eqn.primitive.name:
            problem = "comes from Python, which Core ML cannot call. Compute it with JAX."
        if problem:
            where = source_info_util.summarize(eqn.source_info)
            raise ValueError(f"A value of `{eqn.primitive}`{where and ' at ' + where} {problem}")


def uses_float16(jaxpr: _jax.Jaxpr) -> bool:
    return any(aval.dtype == jnp.float16 for eqn in _equations(jaxpr) for aval in _avals(eqn))
