"""Units: each rule's numbers against plain JAX, and its units against a table."""

import copy
import pickle

import jax
import jax.numpy as jnp
import pytest
from dispatch.support import bare, both_ways, every_way, normal
from jax import lax
from support import assert_close, run_python

import quax
from quax.examples.unitful import Dimension, Unitful, kilograms, meters, seconds

pytestmark = pytest.mark.usefixtures("no_leak_check")

X, Y, T = jnp.abs(normal(0, 2, 3)), normal(1, 2, 3), jnp.abs(normal(2, 3))
ARGS = Unitful(X, meters), Unitful(Y, meters), Unitful(T, seconds)
INDICES = jnp.array([1, 0])

# Functions of two lengths and a time, by the powers of metres and seconds in all their results.
RESULTS = {
    "arithmetic": ((1, 0), lambda x, y, t: (x + y, x - y, -x, abs(y), 2 * x, x / 2, x % y)),
    "extremes": ((1, 0), lambda x, y, t: (jnp.maximum(x, y), jnp.clip(y, 0, x), jax.nn.relu(y))),
    "where": ((1, 0), lambda x, y, t: (jnp.where(x > y, x, y), jnp.where(y > 0, y, 0))),
    "reductions": ((1, 0), lambda x, y, t: (x.sum(0), x.mean(), x.max(), x.cumsum(), x.std())),
    "roots": ((1, 0), lambda x, y, t: (jnp.linalg.norm(x), (x * x) ** 0.5, jnp.cbrt(x**3))),
    "slices": ((1, 0), lambda x, y, t: (x[0], x[:, ::-1], x[INDICES], x[INDICES[0]], *x)),
    "updates": ((1, 0), lambda x, y, t: (x.at[0].set(y[1]), x.at[INDICES].add(y), jnp.pad(x, 1))),
    "shapes": ((1, 0), lambda x, y, t: (x.T, x.ravel(), x[None], jnp.tile(x, 2), jnp.sort(x))),
    "joins": ((1, 0), lambda x, y, t: (jnp.stack([x, y]), jnp.concatenate([x, y, x, y]))),
    "casts": ((1, 0), lambda x, y, t: (x.astype("float16"), x.astype("int32"), jnp.array(x))),
    "areas": ((2, 0), lambda x, y, t: (x @ y.T, jnp.square(x), x.prod(0), jnp.cross(x, y))),
    "speeds": ((1, -1), lambda x, y, t: (x / t, x @ (1 / t), x * t**-1, x * lax.rsqrt(t * t))),
    "cancelled": ((0, 0), lambda x, y, t: (x / y, x**0, x * t / (t * y))),
    "tests": (None, lambda x, y, t: (x < y, x == y, y >= 0, x != jnp.inf, jnp.isfinite(x))),
    "numbers": (None, lambda x, y, t: (jnp.sign(y), x.argmax(), jnp.arctan2(x, y), jnp.sin(y / x))),
}


@both_ways
@pytest.mark.parametrize("name", RESULTS)
def test_numbers_and_units(run, name):
    powers, fn = RESULTS[name]
    results = run(fn)(*ARGS)
    assert_close(bare(results), jax.jit(fn)(X, Y, T))
    units = powers and {base: n for base, n in zip((meters, seconds), powers) if n}
    assert [getattr(x, "units", None) for x in results] == [units] * len(results)


@every_way
@pytest.mark.parametrize(
    "fn",
    [
        lambda x, y, t: x + t,
        lambda x, y, t: x - 1,
        lambda x, y, t: x + 0,
        lambda x, y, t: x < t,
        lambda x, y, t: x < 1,
        lambda x, y, t: jnp.where(x > y, x, t),
        lambda x, y, t: jnp.where(x > y, x, 1),
        lambda x, y, t: jnp.maximum(x, Y),
        lambda x, y, t: jnp.concatenate([x[0], t]),
        lambda x, y, t: jnp.concatenate([Y, Y, Y, x]),
        lambda x, y, t: x.at[0].set(t),
        lambda x, y, t: Y[x.astype(int)],
        lambda x, y, t: jnp.sqrt(x),
        lambda x, y, t: x**0.3,
        lambda x, y, t: 2.0**x,
        lambda x, y, t: jnp.exp(x),
    ],
)
def test_bad_physics(run, fn):
    with pytest.raises(ValueError, match="units"):
        run(fn)(*ARGS)


def test_sort_keeps_each_operand_apart():
    keys, values = quax.quaxify(lax.sort)((Unitful(T, seconds), Unitful(X[0], meters)))
    assert (keys.units, values.units) == ({seconds: 1}, {meters: 1})
    assert_close(bare((keys, values)), lax.sort((T, X[0])))


def test_units_are_normalised_and_copied():
    units = {kilograms: 1, meters: 0}
    mass = Unitful(1.0, units)
    units[seconds] = 1
    assert str(mass.units) == "{kg: 1}"
    with pytest.raises(TypeError, match="Dimension"):
        Unitful(1.0, "kg")


def test_dimensions_equal_only_themselves_and_their_copies():
    amperes = Dimension("A")
    assert Dimension("m") != meters
    assert pickle.loads(pickle.dumps(amperes)) is copy.deepcopy(amperes) is amperes


def test_pickle_loads_in_another_process(tmp_path):
    path = tmp_path / "speed.pickle"
    path.write_bytes(pickle.dumps(Unitful(2.0, {meters: 1, seconds: -1})))
    code = """
import pathlib, pickle, sys
from quax.examples.unitful import meters, seconds
speed = pickle.loads(pathlib.Path(sys.argv[1]).read_bytes())
print(speed.array, speed.units == {meters: 1, seconds: -1})
"""
    assert run_python(code, path).split() == ["2.0", "True"]
