"""Symbolic zeros against real ones."""

import jax
import jax.numpy as jnp
import pytest
from dispatch.support import bare, both_ways, normal
from jax import lax
from support import assert_close

import quax
from quax.examples.lora import LoraArray
from quax.examples.unitful import Unitful, meters
from quax.examples.zero import Zero

pytestmark = pytest.mark.usefixtures("no_leak_check")

X, ZERO = normal(0, 2, 3), Zero((2, 3), jnp.float32)


@both_ways
def test_results_that_stay_symbolic(run):
    def program(z, x):
        arithmetic = z + z, z * x, 2 * z, z * z, z @ x.T, x.T @ z, z**2
        layouts = z[None], z[:, 1:], z.astype(int), lax.dynamic_slice(z, (1, 1), (1, 2))
        return *arithmetic, *layouts, lax.dynamic_update_slice(z, z[:1], (1, 0))

    results = run(program)(ZERO, X)
    assert {type(result) for result in results} == {Zero}
    assert_close(tuple(z.materialise() for z in results), program(jnp.zeros((2, 3)), X))


@both_ways
def test_results_that_are_plain(run):
    def program(z, x):
        return z + x, x[0] + z, z + 1, z + jnp.arange(3), z**0, z**-1, jnp.cos(z), jnp.zeros(2)

    assert_close(run(program)(ZERO, X), program(jnp.zeros((2, 3)), X))


@both_ways
def test_beside_other_values(run):
    length = run(jnp.add)(ZERO, Unitful(X[0], meters))
    assert length.units == {meters: 1}
    assert_close(bare(length), jnp.stack([X[0], X[0]]))
    lora = LoraArray(X.T, rank=1, key=jax.random.key(0))
    assert run(jnp.matmul)(lora, ZERO) == Zero((3, 3), jnp.float32)


def test_mul_honours_out_dtype():
    product = quax.quaxify(lax.mul)(Zero((), jnp.int8), jnp.int8(2), out_dtype=jnp.int32)
    assert product == Zero((), jnp.int32)


def test_slice_bounds_are_checked():
    with pytest.raises(TypeError, match="limit_indices"):
        quax.quaxify(lambda z: lax.slice(z, (0, 0), (3, 3)))(ZERO)
