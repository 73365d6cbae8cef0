"""Random keys as Values, so that a generator is a class of your own."""

import abc
import math
from collections.abc import Sequence
from typing import Any, NoReturn, Self, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike, DTypeLike

from axnt import quax

__all__ = ["PRNG", "ThreeFry", "normal", "split", "uniform"]


class PRNG(quax.ArrayValue):
    """A random key. Subclasses supply `aval`, `random_bits` and `split`."""

    def materialise(self) -> NoReturn:
        raise TypeError("Refusing to materialise a PRNG key: it is not a number.")

    @abc.abstractmethod
    def random_bits(self, bit_width: int, shape: tuple[int, ...]) -> jax.Array:
        """Uniformly random unsigned integers of `bit_width` bits."""

    @abc.abstractmethod
    def split(self, num: int) -> Sequence[Self]:
        """`num` independent keys."""


class ThreeFry(PRNG):
    """JAX's default generator. It draws the same numbers as `jax.random.key(seed)`."""

    value: jax.Array

    def __init__(self, seed: ArrayLike) -> None:
        self.value = jax.random.key_data(jax.random.key(seed, impl="threefry2x32"))

    def aval(self) -> jax.core.ShapedArray:
        return jax.core.ShapedArray(self.value.shape[:-1], jnp.uint32)

    def random_bits(self, bit_width: int, shape: tuple[int, ...]) -> jax.Array:
        return jax.random.bits(self._typed(), shape, f"uint{bit_width}")

    def split(self, num: int) -> list[Self]:
        values = jax.random.key_data(jax.random.split(self._typed(), num))
        return [jax.tree.unflatten(jax.tree.structure(self), [value]) for value in values]

    def _typed(self) -> jax.Array:
        return jax.random.wrap_key_data(self.value, impl="threefry2x32")


Key = TypeVar("Key", bound=PRNG)


def _checked(key: Key) -> Key:
    if not isinstance(key, PRNG):
        raise TypeError(
            f"Expected a PRNG such as `ThreeFry(0)`, not {type(key).__name__}. Inside `quaxify` a "
            "key looks like an array: draw outside it, or leave the key out with `filter_spec`."
        )
    return key


def split(key: Key, num: int = 2) -> list[Key]:
    """A list of `num` independent keys."""
    return list(_checked(key).split(num))


def uniform(
    key: PRNG,
    shape: Sequence[int] = (),
    dtype: DTypeLike = float,
    minval: ArrayLike = 0.0,
    maxval: ArrayLike = 1.0,
) -> jax.Array:
    """Samples from `[minval, maxval)`. The bounds must broadcast to `shape`."""
    dtype, shape = jax.dtypes.canonicalize_dtype(dtype), tuple(shape)
    if not jnp.issubdtype(dtype, jnp.floating) or jnp.finfo(dtype).bits not in (16, 32, 64):
        raise ValueError(f"`uniform` needs a float dtype of 16, 32 or 64 bits, not {dtype}.")
    info = jnp.finfo(dtype)
    unsigned, width = np.dtype(f"uint{info.bits}"), 8 if info.nmant < 8 else info.bits
    mantissa = _checked(key).random_bits(width, shape).astype(unsigned) >> (width - info.nmant)
    # Under the exponent of 1.0, a random mantissa is uniform on [1, 2).
    unit = lax.bitcast_convert_type(mantissa | np.ones((), dtype).view(unsigned), dtype) - 1
    low, high = (jnp.broadcast_to(jnp.asarray(x, dtype), shape) for x in (minval, maxval))
    return jnp.maximum(low, unit * (high - low) + low)


def normal(key: PRNG, shape: Sequence[int] = (), dtype: DTypeLike = float) -> jax.Array:
    """Samples from the standard normal distribution, real or complex."""
    dtype = jax.dtypes.canonicalize_dtype(dtype)
    if jnp.issubdtype(dtype, jnp.complexfloating):
        real, imaginary = (normal(half, shape, jnp.finfo(dtype).dtype) for half in split(key))
        return lax.complex(real, imaginary) / math.sqrt(2)
    if not jnp.issubdtype(dtype, jnp.floating):
        raise ValueError(f"`normal` needs a float or complex dtype, not {dtype}.")
    above_minus_one = float(jnp.finfo(dtype).epsneg) - 1
    return math.sqrt(2) * lax.erf_inv(uniform(key, shape, dtype, above_minus_one))


@quax.register(lax.select_n_p)
def select_n_prng(which: ArrayLike, first: PRNG, *others: PRNG) -> PRNG:
    def select(*leaves: Any) -> jax.Array:
        leading = tuple(range(jnp.ndim(which)))
        return lax.select_n(lax.broadcast_in_dim(which, leaves[0].shape, leading), *leaves)

    return jax.tree.map(select, first, *others)
