"""Weights as a package holds them, for JAX's side of a verification: expanded once, to float32.

Expanding them in each call takes SmolLM2's from 0.1 s to 0.7 s. And a package does not round codes
times scales to bfloat16 on their way to float32, so JAX must not either.
"""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Primitive

from axnt._export.quantised import Quantised
from axnt.quax import ArrayValue
from axnt.quax._value import plain

MOVES = frozenset(
    ["transpose", "reshape", "squeeze", "slice", "dynamic_slice", "gather", "broadcast_in_dim"]
)


class _Widened(ArrayValue):
    """bfloat16 to the program, and float32 in fact."""

    array: jax.Array

    def aval(self) -> jax.core.ShapedArray:
        return jax.core.ShapedArray(self.array.shape, jnp.bfloat16)

    def materialise(self) -> jax.Array:
        return self.array.astype(jnp.bfloat16)

    @staticmethod
    def default(primitive: Primitive, values: Sequence[Any], params: Mapping[str, Any]) -> Any:
        arrays = [x.array if isinstance(x, _Widened) else x for x in values]
        if primitive.name in MOVES:
            return _Widened(primitive.bind(*arrays, **params))
        is_wide = params.get("preferred_element_type") == np.float32
        if is_wide or primitive.name == "convert_element_type":
            return primitive.bind(*arrays, **params)
        return primitive.bind(*map(plain, values), **params)


@jax.jit
def _in_float32(x: Any) -> jax.Array:
    if isinstance(x, Quantised):
        return dataclasses.replace(x, expanded_dtype=np.dtype(np.float32)).materialise()
    return x.astype(np.float32)


def expanded(weight: Any) -> Any:
    if weight.dtype == jnp.bfloat16:
        return _Widened(_in_float32(weight))
    if isinstance(weight, Quantised):
        return _in_float32(weight).astype(weight.dtype)
    return jax.device_put(weight)
