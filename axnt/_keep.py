"""`keep(old, new) -> new` stops `jit` from dropping the input of a state that is only written."""

from collections.abc import Sequence
from typing import Any

from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from quax._interpreter import BUILT_IN_RULES

keep_p = Primitive("keep_state")
keep_p.multiple_results = True


def _new(args: Sequence[Any], kept: int) -> list[Any]:
    return list(args[kept:])


def _jvp(primals: Any, tangents: Any, kept: int) -> tuple[list[Any], list[Any]]:
    return keep_p.bind(*primals, kept=kept), _new(tangents, kept)


def _batch(axis: Any, args: Any, dims: Any, kept: int) -> tuple[list[Any], list[Any]]:
    return keep_p.bind(*args, kept=kept), _new(dims, kept)


keep_p.def_impl(lambda *args, kept: _new(args, kept))
keep_p.def_abstract_eval(lambda *avals, kept: _new(avals, kept))
mlir.register_lowering(keep_p, lambda context, *args, kept: _new(args, kept), cacheable=False)
ad.primitive_jvps[keep_p] = _jvp
ad.primitive_transposes[keep_p] = lambda cotangents, *args, kept: [*[None] * kept, *cotangents]
batching.fancy_primitive_batchers[keep_p] = _batch
BUILT_IN_RULES[keep_p] = lambda trace, operands, params: _new(operands, **params)


def keep(old: Sequence[Any], new: Sequence[Any]) -> list[Any]:
    return keep_p.bind(*old, *new, kept=len(old)) if new else []
