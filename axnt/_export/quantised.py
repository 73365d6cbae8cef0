"""Weights as small integer codes, with a float16 scale for each block of them."""

import dataclasses
import functools
from typing import Any, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from axnt.quax import ArrayValue, Value, register

Tree = TypeVar("Tree")

# Weights go through one compiled function this many at a time, whatever their shapes.
_CHUNK = 1 << 17

# The scales that are tried send a block's largest weight this far past the lowest code.
_OVERSHOOTS = (0.0, -0.25, 0.25, -0.5, 0.5)


class Quantised(ArrayValue):
    """An array that is stored as `codes` times `scales`. [`quantise`][axnt.quantise] makes them.

    Attributes:
        codes: int8, of the array's shape, in the range of a signed integer of `bits` bits.
        scales: float16, of the array's rank, with one element for each block of codes.
        bits: 4 or 8. An export packs the codes to this size.
    """

    codes: jax.Array
    scales: jax.Array
    bits: int = eqx.field(static=True)
    expanded_dtype: np.dtype = eqx.field(static=True)

    def aval(self) -> jax.core.ShapedArray:
        return jax.core.ShapedArray(self.codes.shape, self.expanded_dtype)

    def materialise(self) -> jax.Array:
        # The exporter recognises this arithmetic, and keeps the codes.
        in_blocks, per_block = [], []
        for size, count in zip(self.codes.shape, self.scales.shape, strict=True):
            in_blocks += [size] if count in (1, size) else [count, size // count]
            per_block += [count] if count in (1, size) else [count, 1]
        codes = jnp.reshape(self.codes, in_blocks).astype(jnp.float32)
        values = codes * jnp.reshape(self.scales, per_block).astype(jnp.float32)
        return values.reshape(self.codes.shape).astype(self.expanded_dtype)


def _expanded_for(weight: Quantised, dtype: Any) -> jax.Array:
    """Goes straight to a wider float, as a package does, without rounding to bfloat16 first."""
    if jnp.issubdtype(dtype, jnp.floating) and dtype.itemsize > weight.dtype.itemsize:
        weight = dataclasses.replace(weight, expanded_dtype=dtype)
    return weight.materialise()


@register(lax.convert_element_type_p)
def _convert_element_type(x: Quantised, **params: Any) -> jax.Array:
    return lax.convert_element_type_p.bind(_expanded_for(x, params["new_dtype"]), **params)


@register(lax.dot_general_p)
def _dot_general_right(x: ArrayLike, weight: Quantised, **params: Any) -> jax.Array:
    return lax.dot_general_p.bind(x, _expanded_for(weight, jnp.result_type(x)), **params)


@register(lax.dot_general_p)
def _dot_general_left(weight: Quantised, x: ArrayLike, **params: Any) -> jax.Array:
    return lax.dot_general_p.bind(_expanded_for(weight, jnp.result_type(x)), x, **params)


def quantise(
    tree: Tree, bits: int = 4, block: int | None = 32, *, axis: int | None = None, dtype: Any = None
) -> Tree:
    """The same pytree, with each matrix of floats stored as small integers times scales.

    The result runs in JAX, as an argument of a boundary or of `quax.quaxify`, so you can measure
    what it loses. An export of it holds exactly these codes and scales.

    Args:
        tree: Weights, or a model that holds them. Every float array with two or more axes longer
            than 1 is quantised, so leave out any table that must stay exact.
        bits: The size of a code, 4 or 8.
        block: How many neighbours along `axis` share a scale, or None for all of them. A length
            that it does not divide gets its nearest divisor.
        axis: By default, each array's last axis that holds a whole block, or else its longest.
            That suits weights of shape `(outputs, inputs)`. For `(inputs, outputs)`, give 0.
        dtype: What the arrays expand to, by default their own dtype. Give float32 for bfloat16
            weights that meet float32 activations. Otherwise a lookup or a `.T` rounds each code
            times its scale to bfloat16, which loses as much as int8 does.

    Example:
        ```python
        small = axnt.quantise(weights, bits=4, block=32)
        state, logits = Decoder(small).decode(state, token)
        ```
    """
    _check_options(bits, block)
    if dtype is not None and not jnp.issubdtype(dtype, jnp.floating):
        raise ValueError(f"`dtype` is what the weights expand to, so a float type, not {dtype!r}.")
    done: dict[int, Quantised] = {}  # Tied weights stay tied.

    def convert(path: Any, leaf: Any) -> Any:
        if not _is_matrix(leaf):
            return leaf
        if id(leaf) not in done:
            along = _default_axis(leaf.shape, block) if axis is None else axis
            try:
                codes, scales = quantise_array(leaf, bits, block, along)
            except ValueError as error:
                name = jax.tree_util.keystr(path, simple=True, separator="/") or "the array"
                raise ValueError(f"Cannot quantise {name}. {error}") from None
            seen = jax.dtypes.canonicalize_dtype(leaf.dtype if dtype is None else dtype)
            done[id(leaf)] = Quantised(jax.device_put(codes), jax.device_put(scales), bits, seen)
        return done[id(leaf)]

    with jax.ensure_compile_time_eval():
        result = jax.tree.map_with_path(convert, tree, is_leaf=lambda x: isinstance(x, Value))
    if not done:
        raise ValueError(
            f"This {type(tree).__name__} holds no matrix of floats to quantise. Give a pytree of "
            "weights that are not quantised yet. For weights that a function closes over, export "
            'it with `weights="int4"` or `weights="int8"`.'
        )
    return result


def quantise_array(
    array: Any, bits: int, block: int | None, axis: int
) -> tuple[np.ndarray, np.ndarray]:
    """The int8 codes and float16 scales of `array`, in blocks along `axis`."""
    _check_options(bits, block)
    if isinstance(array, jax.core.Tracer):
        raise ValueError("It is being traced. Quantise once, outside `jax.jit` and the step.")
    if not -array.ndim <= axis < array.ndim:
        raise ValueError(f"Its shape is {array.shape}, which has no axis {axis}.")
    moved = np.moveaxis(np.asarray(array), axis, -1)
    blocks = moved.reshape(-1, _block_length(moved.shape[-1], block))
    codes, scales = np.empty(blocks.shape, np.int8), np.empty(len(blocks), np.float32)
    chunk = np.zeros((max(_CHUNK // blocks.shape[1], 1), blocks.shape[1]), np.float32)
    with jax.ensure_compile_time_eval():
        for start in range(0, len(blocks), len(chunk)):
            count = min(len(chunk), len(blocks) - start)
            chunk[:count] = blocks[start : start + count]
            new_codes, new_scales = jax.device_get(_quantise_blocks(chunk, bits))
            codes[start : start + count] = new_codes[:count]
            scales[start : start + count] = new_scales[:count]
    if not (np.abs(scales) <= np.finfo(np.float16).max).all():
        raise ValueError(
            "It holds a NaN, an infinity or a value too large for a float16 scale. If it is a "
            "mask or a table, leave it out."
        )

    def moved_back(x: np.ndarray) -> np.ndarray:
        return np.ascontiguousarray(np.moveaxis(x.reshape(*moved.shape[:-1], -1), -1, axis))

    return moved_back(codes), moved_back(scales.astype(np.float16))


@functools.partial(jax.jit, static_argnames="bits")
def _quantise_blocks(blocks: jax.Array, bits: int) -> tuple[jax.Array, jax.Array]:
    """For each row, the codes and the scale with the least error among those tried."""
    lowest, highest = -(2 ** (bits - 1)), 2 ** (bits - 1) - 1

    def codes_for(values: jax.Array) -> jax.Array:
        return jnp.clip(jnp.rint(values), lowest, highest)

    # There is one more negative code than positive. A scale of the right sign gives it to the
    # largest weight, whichever sign that has.
    x = blocks.T
    top, bottom = x.max(0), x.min(0)
    peak = jnp.where(top > -bottom, top, bottom)
    unit = x / jnp.where(peak == 0, 1, peak)

    # Each squared error counts by its weight's size. Counted equally, the outliers that a model
    # relies on are clipped, and SmolLM2 strays a fifth further from its unquantised self.
    importance = jnp.abs(unit)

    def attempt(overshoot: jax.Array) -> tuple[jax.Array, jax.Array]:
        codes = codes_for(unit * (lowest - overshoot))
        agreement = (importance * codes * unit).sum(0)
        energy = (importance * codes * codes).sum(0)
        fitted = agreement / jnp.maximum(energy, 1)  # The least-squares scale for these codes.
        return fitted, fitted * agreement

    fitted, error_removed = lax.map(attempt, jnp.array(_OVERSHOOTS, jnp.float32))
    best = jnp.take_along_axis(fitted, error_removed.argmax(0)[None], axis=0)[0]
    scales = _to_half(peak * best)
    codes = codes_for(blocks / jnp.where(scales == 0, 1, scales)[:, None])
    return codes.astype(jnp.int8), scales


def _to_half(x: jax.Array) -> jax.Array:
    # Float16's tiniest numbers are far apart, so rounding one down would clip a whole block.
    tiny = jnp.sign(x) * jnp.ceil(jnp.abs(x) * 2.0**24) * 2.0**-24
    return jnp.where(jnp.abs(x) < 2.0**-14, tiny, lax.reduce_precision(x, 8, 10))


def _block_length(length: int, block: int | None) -> int:
    if block is None:
        return length
    # Never much shorter than was asked, or the scales would outweigh the codes.
    candidates = np.arange(min((block + 1) // 2, length), length + 1)
    divisors = candidates[length % candidates == 0]
    return int(divisors[np.abs(divisors - min(block, length)).argmin()])


def _default_axis(shape: tuple[int, ...], block: int | None) -> int:
    enough = min(block or 32, max(shape))
    return max(axis for axis, size in enumerate(shape) if size >= enough)


def _is_matrix(leaf: Any) -> bool:
    if not isinstance(leaf, jax.Array | np.ndarray) or not jnp.issubdtype(leaf.dtype, jnp.floating):
        return False
    return leaf.size > 0 and sum(size > 1 for size in leaf.shape) >= 2


def _check_options(bits: Any, block: Any) -> None:
    if not isinstance(bits, int | np.integer) or bits not in (4, 8):
        raise ValueError(f"`bits` must be 4 or 8, not {bits!r}.")
    if block is not None and not (isinstance(block, int | np.integer) and block > 1):
        raise ValueError(
            f"`block` must be an integer above 1, or None for one scale a row, not {block!r}."
        )
