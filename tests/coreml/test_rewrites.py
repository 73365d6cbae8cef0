"""Operations that convert wrongly, or not at all, without the export's rewrites and pipeline."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from axnt import coreml, implicit

generator = np.random.default_rng(0)
square, weight = generator.normal(size=(2, 4, 4)).astype(np.float32)
row, tiny = weight[0], np.float32([1e-9, -1e-5, 0.5])
large = np.int32([2**24 + 1, -(2**31), 7])
many = np.int32([0, 1, 2, 3, 0, 1, 2, 3, 9, -1])


def conv(x, padding):
    return lax.conv_general_dilated(x[None], np.abs(weight)[..., None], (1,), [padding])


CASES = {
    "set_row": (lambda x, i: x.at[i].set(row), square, np.int32(-1)),
    "set_constant_column": (lambda x: x.at[:, 1].set(0.0), square),
    "add_to_slice": (lambda x: x.at[1:].add(1.0), square),
    "clipped": (lambda x, i: x.at[i].max(row, mode="clip"), square, np.int32(9)),
    "many_rows": (lambda x, i: x.at[i].add(1.0), square, many),
    "many_columns": (lambda x, i: x.at[:, i].multiply(2.0), square, many),
    "mapped": (jax.vmap(lambda x, i: lax.dynamic_update_slice(x, row[:2], [i])), square, many[:4]),
    "set_bool": (lambda x, i: x.at[i].set(True), np.zeros(3, bool), np.int32(1)),
    "argmax": (lambda x: jnp.stack([x.argmax(0), x.argmin(1)]), np.round(square)),
    "interior_padding": (lambda x: lax.pad(x, 1.0, [(-1, 2, 1), (0, 0, 2)]), square),
    "integer_padding": (lambda x: jnp.pad(x, 1, constant_values=70001), large),
    "integer_scans": (lambda x: jnp.stack([jnp.cumsum(x), lax.cummax(x, reverse=True)]), large),
    "lowest_integer": (lambda x: jnp.stack([x // 2048, x % 7, lax.div(x, -3)]), large),
    "integer_round_trip": (lambda x: x.astype(jnp.float32).astype(jnp.int32), large),
    "associative_scan": (lambda x: lax.associative_scan(jnp.add, x), square),
    "small_arguments": (lambda x: jnp.stack([jnp.log1p(x), jnp.expm1(x)]), tiny),
    "no_epsilon": (lambda x: jnp.stack([lax.rsqrt(x), jnp.log(x)]), np.float32([0, 1e-12])),
    "asinh": (jnp.arcsinh, 1e3 * square),
    "atan2": (jnp.arctan2, np.float32([0, 0, 1, -1]), np.float32([0, -1, 0, -1])),
    "sqrt_of_square": (lambda x: jnp.sqrt(x**2.0), square),
    "bias_minus_product": (lambda x: row - x @ weight, square),
    "divided_by_convolution": (lambda x: row[:, None] / conv(x, (0, 0)), np.abs(square)),
    "negative_padding": (lambda x: conv(x, (-1, 0)), np.abs(square)),
    "masked_nan": (lambda x: jnp.where(np.arange(2) < 1, -jnp.inf, x), np.float32([np.nan, 1])),
    "platform_dependent": (jnp.diag, square),
}


@pytest.mark.parametrize("name", CASES)
def test_against_jax(tmp_path, name):
    fn, *args = CASES[name]
    path = tmp_path / "model.mlpackage"
    coreml.export(implicit(lambda *xs: fn(*xs)), *args, path=path, verify=False)
    actual = coreml.load(path).predict({f"xs_{i}": x for i, x in enumerate(args)})["output"]
    expected = np.asarray(jax.jit(fn)(*args))
    np.testing.assert_allclose(actual, expected, rtol=1e-4 if expected.dtype.kind == "f" else 0)
