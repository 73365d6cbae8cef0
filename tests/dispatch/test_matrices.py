"""Sparse and tridiagonal arrays against dense ones."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from dispatch.support import bare, both_ways, normal
from jax import lax
from support import assert_close

import quax
from quax.examples.sparse import BCOO
from quax.examples.structured_matrices import TridiagonalMatrix
from quax.examples.unitful import Unitful, meters

pytestmark = pytest.mark.usefixtures("no_leak_check")

DATA = normal(0, 2, 3)
INDICES = jnp.array([[[0, 1], [2, 3], [0, 1]], [[1, 1], [2, 0], [0, 3]]])
SPARSE = BCOO(DATA, INDICES, (2, 3, 4))
DENSE = np.zeros((2, 3, 4), "float32")
for batch, entry in np.ndindex(2, 3):
    DENSE[batch, *INDICES[batch, entry]] += DATA[batch, entry]


@pytest.mark.parametrize(
    "data, indices, shape",
    [
        (DATA[:1], INDICES, (2, 3, 4)),
        (DATA, INDICES, (5, 3, 4)),
        (DATA[:, :2], INDICES, (2, 3, 4)),
        (DATA, INDICES, (2, 3)),
    ],
)
def test_sparse_shapes_must_agree(data, indices, shape):
    with pytest.raises(ValueError, match="needs data of shape"):
        BCOO(data, indices, shape)


@both_ways
def test_sparse_results(run):
    def program(s, x):
        layouts = jnp.broadcast_to(s, (5, 2, 3, 4)), jnp.squeeze(s[None], 0)
        return s + s, s * x, x[0, 0] * s, 2 * s, s * x[None], *layouts

    x = normal(1, 2, 3, 4)
    results = run(program)(SPARSE, x)
    assert [s.data.shape[-1] for s in results] == [6, 3, 3, 3, 3, 3, 3]
    assert_close(tuple(s.enable_materialise().materialise() for s in results), program(DENSE, x))


@both_ways
def test_sparse_plus_dense(run):
    x = normal(1, 4)
    assert_close(run(lambda s, x: (s + x, 1 + s))(SPARSE, x), (DENSE + x, 1 + DENSE))


def test_sparse_under_an_outer_vmap():
    x = normal(1, 2, 3, 4)
    assert_close(jax.vmap(quax.quaxify(jnp.add))(SPARSE, x), DENSE + x)


def test_sparse_materialises_only_if_allowed():
    allowed = SPARSE.enable_materialise()
    assert_close(quax.quaxify(lambda x, y: jnp.cos(x + y))(allowed, allowed), jnp.cos(2 * DENSE))
    with pytest.raises(RuntimeError, match="Refusing to materialise"):
        quax.quaxify(lambda x, y: jnp.cos(x + y))(allowed, SPARSE)


@pytest.mark.parametrize(
    "fn, operand",
    [
        (lambda s: s * s, SPARSE),
        (lambda s: s[..., None], SPARSE),
        (jnp.squeeze, BCOO([1.0], [[0]], (1,))),
        (lambda s: s * jnp.ones(3), BCOO([1.0], [[0]], (1,))),
    ],
)
def test_unsupported_sparse_operations(fn, operand):
    with pytest.raises(NotImplementedError, match="BCOO"):
        quax.quaxify(fn)(operand)


def tridiagonal(*batch, n=4, **options):
    diagonals = [normal(seed, *batch, size) for seed, size in enumerate([n - 1, n, n - 1])]
    dense = np.vectorize(
        lambda *rows: sum(np.diag(row, k - 1) for k, row in enumerate(rows)),
        signature="(m),(n),(m)->(n,n)",
    )(*diagonals)
    return TridiagonalMatrix(*diagonals, **options), dense


@both_ways
@pytest.mark.parametrize(
    "batch, n, other, numbers",
    [
        ((), 4, (4,), (((1,), (0,)), ((), ()))),
        ((), 1, (1,), (((1,), (0,)), ((), ()))),
        ((2,), 4, (3, 4, 5), (((2,), (1,)), ((), ()))),
        ((2, 3), 4, (4, 5, 3), (((3,), (0,)), ((1,), (2,)))),
        ((2,), 4, (4, 2), (((0, 2), (1, 0)), ((), ()))),
    ],
)
def test_tridiagonal_products(run, batch, n, other, numbers):
    (matrix, dense), x = tridiagonal(*batch, n=n), normal(3, *other)
    result = run(lambda m, x: lax.dot_general(m, x, numbers))(matrix, x)
    assert_close(result, lax.dot_general(dense, x, numbers))


@both_ways
def test_tridiagonal_times_another_value(run):
    (matrix, dense), x = tridiagonal(), normal(3, 4)
    result = run(jnp.matmul)(matrix, Unitful(x, meters))
    assert result.units == {meters: 1}
    assert_close(bare(result), dense @ x)


@pytest.mark.parametrize("fn", [lambda m: jnp.ones(4) @ m, lambda m: jnp.tensordot(m, m, 3)])
def test_tridiagonal_materialises_only_if_allowed(fn):
    with pytest.raises(RuntimeError, match="Refusing to materialise"):
        quax.quaxify(fn)(tridiagonal(2)[0])
    matrix, dense = tridiagonal(2, allow_materialise=True)
    assert_close(quax.quaxify(fn)(matrix), fn(dense))


@pytest.mark.parametrize("lower", [jnp.ones(3), jnp.ones((1, 2)), jnp.ones(2, int)])
def test_diagonals_must_agree(lower):
    with pytest.raises(ValueError, match="The diagonals need"):
        TridiagonalMatrix(lower, jnp.ones(3), jnp.ones(2))


@pytest.mark.parametrize("n", [1, 2, 3])
def test_tridiagonal_with_few_rows(n):
    lower, main, upper, x = normal(n, 4, n)
    dense = jnp.diag(lower[1:], -1) + jnp.diag(main) + jnp.diag(upper[1:], 1)
    matrix = TridiagonalMatrix(lower[1:], main, upper[1:])
    assert_close(quax.quaxify(jnp.matmul)(matrix, x), dense @ x)


@pytest.mark.parametrize(("rows", "other"), [(2, (2, 3)), (2, (1, 3)), (2, ()), (1, (2, 3))])
def test_sparse_plus_dense_that_broadcasts(rows, other):
    data, indices = normal(0, rows, 2), jnp.ones((rows, 2, 1), int)
    dense, y = jnp.zeros((rows, 3)).at[:, 1].set(data.sum(1)), normal(1, *other)
    assert_close(quax.quaxify(lax.add)(BCOO(data, indices, (rows, 3)), y), dense + y)
