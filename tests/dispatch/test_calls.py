"""Values through jit, shard_map and custom_linear_solve."""

import jax
import jax.numpy as jnp
import pytest
from dispatch.support import Sticky, bare, both_ways, normal
from jax import lax
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from support import assert_close

import quax
from quax.examples.lora import LoraArray
from quax.examples.structured_matrices import TridiagonalMatrix
from quax.examples.unitful import Unitful, meters, seconds
from quax.examples.zero import Zero

X = normal(0, 4, 4)


@pytest.fixture
def mesh():
    return jax.make_mesh((2,), ("i",), axis_types=(AxisType.Auto,))


def test_inner_jit_keeps_its_shardings(mesh):
    rows, columns = NamedSharding(mesh, P("i")), NamedSharding(mesh, P(None, "i"))
    square = quax.quaxify(jax.jit(jnp.square, in_shardings=rows, out_shardings=columns))
    result = square(Unitful(X, meters))
    assert result.array.sharding == columns
    assert_close(bare(result), X * X)
    with pytest.raises(ValueError, match="does not match the sharding"):
        square(result)


def test_inner_jit_keeps_its_donation():
    add = quax.quaxify(jax.jit(lambda x, y: x + y, donate_argnums=1))
    kept, donated = Unitful(X + 0, meters), Unitful(X + 0, meters)
    assert_close(bare(add(kept, donated)), 2 * X)
    assert (kept.array.is_deleted(), donated.array.is_deleted()) == (False, True)


def test_inner_jit_is_traced_once_for_each_type():
    seen = []

    class Counted(Sticky):
        pass

    @quax.register(lax.sin_p)
    def sin_counted(x: Counted, **params):
        seen.append(x.shape)
        return x

    sine = quax.quaxify(jax.jit(lambda x: jnp.sin(x)))
    for x in (X, 2 * X, X[0], X):
        assert_close(bare(sine(Counted(x))), x)
    assert seen == [(4, 4), (4,)]


@both_ways
def test_shard_map_keeps_units(run, mesh):
    def program(x, t):
        def shard(rows):
            return rows / t, lax.psum(jnp.sum(rows * rows), "i")

        return jax.shard_map(shard, mesh=mesh, in_specs=P("i"), out_specs=(P("i"), P()))(x)

    speed, total = run(program)(Unitful(X, meters), Unitful(jnp.array(2.0), seconds))
    assert (speed.units, total.units) == ({meters: 1, seconds: -1}, {meters: 2})
    assert_close(bare((speed, total)), (X / 2, jnp.sum(X * X)))


@both_ways
def test_shard_map_with_values_that_cannot_be_split(run, mesh):
    def program(w, x, z):
        specs = P(), P("i"), P("i")
        mapped = jax.shard_map(
            lambda w, x, z: x @ w + z, mesh=mesh, in_specs=specs, out_specs=P("i")
        )
        return mapped(w, x, z)

    lora = LoraArray(X, rank=2, key=jax.random.key(0))
    assert_close(run(program)(lora, X, Zero((4, 4), jnp.float32)), X @ X)


@both_ways
def test_shard_map_of_plain_arrays_beside_a_value(run, mesh):
    double = jax.shard_map(lambda x: 2 * x, mesh=mesh, in_specs=P("i"), out_specs=P("i"))
    assert_close(bare(run(lambda x, y: double(x) * y)(X, Unitful(X, meters))), 2 * X * X)


def test_gradient_through_shard_map(mesh):
    square = jax.shard_map(jnp.square, mesh=mesh, in_specs=P("i"), out_specs=P("i"))
    gradient = jax.grad(lambda x: quax.quaxify(square)(x).array.sum())(Unitful(X, meters))
    assert_close(bare(gradient), 2 * X)


def solve_diagonal(d, b):
    return lax.custom_linear_solve(lambda x: d * x, b, lambda _, b: b / d, symmetric=True)


@both_ways
def test_linear_solve_keeps_units(run):
    result = run(solve_diagonal)(Unitful(X[0], seconds), Unitful(X[1], meters))
    assert result.units == {meters: 1, seconds: -1}
    assert_close(bare(result), X[1] / X[0])


def test_gradient_of_a_linear_solve():
    def loss(d, b):
        return quax.quaxify(solve_diagonal)(d, b).array.sum()

    gradients = jax.grad(loss, (0, 1))(Unitful(X[0], seconds), Unitful(X[1], meters))
    assert_close(bare(gradients), (-X[1] / X[0] ** 2, 1 / X[0]))


def test_linear_solve_must_undo_its_operator():
    def solve(d, b):
        return lax.custom_linear_solve(lambda x: d * x, b, lambda _, b: b * d)

    with pytest.raises(ValueError, match="different structures"):
        quax.quaxify(solve)(Unitful(X[0], seconds), Unitful(X[1], meters))


def test_conjugate_gradients_never_form_the_matrix():
    matrix = TridiagonalMatrix(-jnp.ones(3), 3 * jnp.ones(4), -jnp.ones(3))
    dense = 3 * jnp.eye(4) - jnp.eye(4, k=1) - jnp.eye(4, k=-1)
    solve = quax.quaxify(lambda a, b: jax.scipy.sparse.linalg.cg(lambda x: a @ x, b)[0])
    assert_close(solve(matrix, X[0]), jnp.linalg.solve(dense, X[0]), 1e-4)
