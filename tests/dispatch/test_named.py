"""Named axes."""

import jax
import jax.numpy as jnp
import pytest
from dispatch.support import Sticky, bare, every_way, normal
from jax import lax
from support import assert_close

import quax
from quax.examples.named import Axis, NamedArray, trace
from quax.examples.unitful import Unitful, meters

pytestmark = pytest.mark.usefixtures("no_leak_check")

ROW, COLUMN, ANY = Axis(3), Axis(3), Axis(None)
X, Y = normal(0, 3, 3), normal(1, 3, 3)
MATRIX = NamedArray(X, (ROW, COLUMN))


@pytest.mark.parametrize("axes", [(ROW, ROW), (ROW,), (ROW, Axis(4))])
def test_axes_must_fit(axes):
    with pytest.raises(ValueError, match="axes"):
        NamedArray(X, axes)


def test_names_are_not_dropped_unless_allowed():
    for drop in (lambda x: x.shape, quax.quaxify(jnp.transpose)):
        with pytest.raises(RuntimeError, match="Refusing to materialise"):
            drop(MATRIX)
    allowed = MATRIX.enable_materialise()
    assert (allowed.shape, MATRIX.allow_materialise) == ((3, 3), False)
    assert_close(quax.quaxify(jnp.transpose)(allowed), X.T)


@every_way
def test_elementwise(run):
    def program(x, y, scalar):
        return 2 * (x + y) * scalar - x

    other, scalar = NamedArray(Y, (ROW, COLUMN), True), NamedArray(jnp.array(3.0), ())
    result = run(program)(MATRIX, other, scalar)
    assert (result.axes, result.allow_materialise) == ((ROW, COLUMN), False)
    assert_close(bare(result), program(X, Y, 3.0))


@pytest.mark.parametrize("other", [NamedArray(Y, (COLUMN, ROW)), NamedArray(Y, (ROW, ANY)), Y])
def test_elementwise_needs_the_same_axes(other):
    for operands in [(MATRIX, other), (other, MATRIX)]:
        with pytest.raises(ValueError, match="Cannot broadcast named axes"):
            quax.quaxify(jnp.add)(*operands)


@every_way
def test_dot_general(run):
    def product(x, y):
        return lax.dot_general(x, y, (((0,), (2,)), ((1,), (0,))))

    z = normal(2, 3, 5, 3)
    result = run(product)(MATRIX, NamedArray(z, (COLUMN, ANY, ROW)))
    assert result.axes == (COLUMN, ANY)
    assert_close(bare(result), jnp.einsum("rc,car->ca", X, z))
    with pytest.raises(TypeError, match="Cannot contract mismatched dimensions"):
        run(product)(MATRIX, NamedArray(z, (ROW, ANY, COLUMN)))
    with pytest.raises(TypeError, match="Cannot batch mismatched dimensions"):
        run(product)(MATRIX, NamedArray(z, (Axis(3), ANY, ROW)))
    with pytest.raises(TypeError, match="dimension numbers"):
        run(lambda x: lax.dot_general(x, x, (((5,), (0,)), ((), ()))))(MATRIX)


def test_trace():
    z = normal(2, 3, 5, 3)
    result = trace(NamedArray(z, (ROW, ANY, COLUMN)), offset=1, axis1=COLUMN, axis2=ROW)
    assert result.axes == (ANY,)
    assert_close(bare(result), z[1, :, 0] + z[2, :, 1])
    with pytest.raises(ValueError, match="two different axes"):
        trace(MATRIX, axis1=ROW, axis2=ROW)


def test_array_may_be_a_value():
    lengths = NamedArray[Unitful](Unitful(X, meters), (ROW, COLUMN))
    areas = quax.quaxify(jnp.multiply)(lengths, lengths)
    assert areas.array.units == {meters: 2}
    assert_close(bare(areas), X * X)


def test_vmap_may_not_slice_a_named_axis_away():
    with pytest.raises(ValueError, match="does not fit the axes"):
        jax.vmap(quax.quaxify(lambda x: x + x))(MATRIX)


@every_way
@pytest.mark.parametrize("op", [lax.add, lax.sub, lax.mul])
def test_scalar_of_another_type(run, op):
    axes, two = (Axis(3), Axis(3)), jnp.float32(2)
    results = run(lambda x, y: (op(x, y), op(y, x)))(NamedArray(X, axes), Sticky(two))
    assert [(x.axes, type(x.array)) for x in results] == [(axes, Sticky)] * 2
    assert_close(bare(results), (op(X, two), op(two, X)))
    with pytest.raises(ValueError, match="Cannot broadcast named axes"):
        run(op)(NamedArray(X, axes), Sticky(X))
