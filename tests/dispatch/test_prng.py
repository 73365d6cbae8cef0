"""Keys as Values, against `jax.random`."""

import jax
import jax.numpy as jnp
import pytest
from dispatch.support import bare, every_way
from support import assert_close

import quax
from quax.examples import prng

pytestmark = pytest.mark.usefixtures("no_leak_check")

KEY, JAX_KEY = prng.ThreeFry(5), jax.random.key(5)


@pytest.mark.parametrize("dtype", [float, jnp.float16, jnp.bfloat16])
def test_uniform(dtype):
    arguments = (4, 2), dtype, jnp.array([-1.0, 2.0]), 4.0
    actual, expected = prng.uniform(KEY, *arguments), jax.random.uniform(JAX_KEY, *arguments)
    assert actual.dtype == expected.dtype
    assert_close(
        actual.astype(float), expected.astype(float), 2 * float(jnp.finfo(actual.dtype).eps)
    )


def test_uniform_in_double_precision():
    with jax.enable_x64():
        assert_close(prng.uniform(KEY, (3,)), jax.random.uniform(JAX_KEY, (3,)), 0)


@pytest.mark.parametrize("dtype", [float, complex])
@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit])
def test_normal(dtype, wrap):
    draw = wrap(lambda key: prng.normal(key, (5,), dtype))
    assert_close(draw(KEY), jax.random.normal(JAX_KEY, (5,), dtype))


@pytest.mark.parametrize(
    "draw, dtype", [(prng.uniform, int), (prng.uniform, jnp.float8_e5m2), (prng.normal, int)]
)
def test_bad_dtypes(draw, dtype):
    with pytest.raises(ValueError, match="dtype"):
        draw(KEY, (), dtype)


def test_split():
    keys = prng.split(KEY, 3)
    assert [type(key) for key in keys] == [prng.ThreeFry] * 3
    assert_close(bare(keys), list(jax.random.key_data(jax.random.split(JAX_KEY, 3))), 0)


@every_way
def test_where_picks_between_keys(run):
    other = prng.ThreeFry(6)
    assert run(jnp.where)(True, KEY, other) == KEY
    both, swapped = (jax.vmap(prng.ThreeFry)(jnp.array(seeds)) for seeds in ([5, 6], [6, 5]))
    picked = run(jnp.where)(jnp.array([False, True]), both, swapped)
    assert_close(bare(picked), jnp.stack([other.value, other.value]), 0)


def test_key_is_not_a_number():
    with pytest.raises(TypeError, match="Refusing to materialise"):
        quax.quaxify(lambda key: key + 1)(KEY)
    with pytest.raises(TypeError, match="filter_spec"):
        quax.quaxify(prng.normal)(KEY)
