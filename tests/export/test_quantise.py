"""`axnt.quantise`, in JAX alone."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import axnt
from axnt import quax
from axnt._export.quantised import Quantised, quantise_array

rng = np.random.default_rng(0)


def normal(*shape):
    return rng.standard_normal(shape, np.float32)


def expanded(codes, scales):
    scales = np.asarray(scales, np.float32)
    for axis, size in enumerate(codes.shape):
        scales = scales.repeat(size // scales.shape[axis], axis)
    return np.asarray(codes) * scales


def dense(weight):
    return expanded(weight.codes, weight.scales)


def error(array, bits=4, block=32):
    """Each row's error, relative to its size."""
    lost = expanded(*quantise_array(array, bits, block, 1)) - array
    return np.linalg.norm(lost, axis=1) / np.linalg.norm(array, axis=1)


@pytest.mark.parametrize(
    ("shape", "block", "axis", "scales_shape"),
    [
        ((5, 64), 32, 1, (5, 2)),
        ((64, 5), 32, 0, (2, 5)),
        ((3, 64, 2), 32, -2, (3, 2, 2)),
        ((5, 64), None, 1, (5, 1)),
        ((5, 100), 32, 1, (5, 4)),
        ((5, 74), 32, 1, (5, 2)),
        ((5, 67), 32, 1, (5, 1)),
        ((5, 7), 32, 1, (5, 1)),
        ((4200, 32), 32, 1, (4200, 1)),  # More than one chunk.
    ],
)
def test_codes_times_scales_are_near_the_weights(shape, block, axis, scales_shape):
    array = normal(*shape)
    codes, scales = quantise_array(array, 4, block, axis)
    assert (codes.dtype, codes.shape) == (np.int8, shape)
    assert (scales.dtype, scales.shape) == (np.float16, scales_shape)
    assert codes.min() == -8 and codes.max() <= 7
    assert np.abs(expanded(codes, scales) - array).max() < np.abs(array).max() / 6


@pytest.mark.parametrize(("bits", "at_most"), [(4, 0.86), (8, 0.98)])
def test_it_loses_less_than_scaling_by_the_largest_weight(bits, at_most):
    array = normal(500, 32)
    step = np.abs(array).max(1, keepdims=True) / (2 ** (bits - 1) - 1)
    plain = np.linalg.norm(np.rint(array / step) * step - array, axis=1)
    assert error(array, bits).mean() < at_most * (plain / np.linalg.norm(array, axis=1)).mean()


def test_weights_that_the_codes_can_hold_are_exact():
    codes = rng.integers(-7, 8, (6, 32))
    codes[:, 5] = -8
    array = (codes * np.float32([0.5, -0.5, 3, -(2**-12), 1024, 0])[:, None]).astype(np.float32)
    np.testing.assert_array_equal(expanded(*quantise_array(array, 4, 32, 1)), array)


def test_tiny_and_large_weights_keep_their_precision():
    array = normal(5, 32) * np.float32([1e-6, 1e-5, 1e-3, 1e3, 1e5])[:, None]
    assert error(array).max() < 0.13
    assert error(array, bits=8).max() < 0.03


def test_only_matrices_of_floats_change_and_ties_are_kept():
    table = normal(6, 64)
    tree = {
        "in": table,
        "out": table,
        "kernel": jnp.asarray(normal(2, 32, 3, 3), jnp.bfloat16),
        "double": normal(4, 32).astype(np.float64),
        "rest": [normal(64), normal(64, 1, 1), np.eye(3, dtype=int), np.ones((0, 3, 3)), "a", 2.0],
    }
    small = axnt.quantise(tree)
    assert small["in"] is small["out"]
    assert all(new is old for new, old in zip(small["rest"], tree["rest"], strict=True))
    assert small["kernel"].scales.shape == (2, 1, 3, 3)
    assert (small["kernel"].shape, small["kernel"].dtype) == ((2, 32, 3, 3), jnp.bfloat16)
    assert small["kernel"].materialise().dtype == jnp.bfloat16
    exact = axnt.quantise(tree["kernel"], dtype=jnp.float32)
    np.testing.assert_array_equal(exact.materialise(), dense(small["kernel"]), strict=True)
    assert small["double"].materialise().dtype == np.float32
    assert axnt.quantise([small["in"], table], bits=8, axis=0)[0] is small["in"]


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["eager", "jit"])
def test_a_step_gives_what_the_expanded_weights_do(wrap):
    @axnt.restores(total=np.zeros(8, np.float32))
    def body(weights, token):
        global total
        x = weights["table"][token]
        x, _ = lax.scan(lambda x, w: (jnp.tanh(x @ w / 8), None), x, weights["stack"])
        total += x @ weights["table"].T
        return total

    step = wrap(axnt.implicit(body))
    small = axnt.quantise({"table": normal(8, 64), "stack": normal(2, 64, 64)})
    table, stack = dense(small["table"]), dense(small["stack"])
    state, expected = None, 0
    for token in [3, 5, 3]:
        state, actual = step(state, small, token)
        expected += np.tanh(np.tanh(table[token] @ stack[0] / 8) @ stack[1] / 8) @ table.T
        np.testing.assert_allclose(actual, expected, atol=1e-4)


def test_bfloat16_weights_meet_float32_without_being_rounded():
    def uses(w, eye):
        return eye @ w, w @ eye, w.astype(jnp.float32), w.astype(jnp.int32), eye.astype(w.dtype) @ w

    small = axnt.quantise(jnp.asarray(9 * normal(32, 32), jnp.bfloat16))
    *wide, integers, narrow = quax.quaxify(uses)(small, jnp.eye(32))
    for actual in wide:
        np.testing.assert_array_equal(actual, dense(small), strict=True)
    np.testing.assert_array_equal(integers, small.materialise().astype(jnp.int32), strict=True)
    np.testing.assert_array_equal(narrow, small.materialise(), strict=True)


def test_a_quantised_module_runs_under_quaxify_and_passes_gradients_to_its_input():
    layer, x = eqx.nn.Linear(64, 3, key=jax.random.key(0)), normal(64)
    small = axnt.quantise(layer, bits=8, block=None)
    assert isinstance(small.weight, Quantised) and small.bias is layer.bias
    np.testing.assert_allclose(quax.quaxify(small)(x), layer(x), atol=0.02)
    gradient = jax.grad(lambda x: quax.quaxify(small)(x).sum())(x)
    np.testing.assert_allclose(gradient, dense(small.weight).sum(0), atol=1e-6)


@pytest.mark.parametrize(
    ("tree", "options", "message"),
    [
        (normal(2, 32), {"bits": 3}, "`bits` must be 4 or 8, not 3"),
        (normal(2, 32), {"bits": "int4"}, "`bits` must be 4 or 8"),
        (normal(2, 32), {"block": 0}, "`block` must be an integer above 1"),
        (normal(2, 32), {"block": 32.0}, "`block` must be an integer above 1"),
        (normal(2, 32), {"dtype": jnp.int8}, "so a float type"),
        ({"w": normal(2, 32)}, {"axis": 2}, r"quantise w\. .* has no axis 2"),
        ({"a": [np.float32([[0, 1], [np.nan, 2]])]}, {}, r"quantise a/0\. It holds a NaN"),
        ({"mask": np.float32([[0, -np.inf], [0, 0]])}, {}, "quantise mask.*leave it out"),
        ({"mask": np.float32([[0, -1e9], [0, 0]])}, {}, "too large for a float16 scale"),
        (lambda x: x, {}, 'function holds no matrix.*weights="int4"'),
    ],
)
def test_bad_input_is_refused(tree, options, message):
    with pytest.raises(ValueError, match=message):
        axnt.quantise(tree, **options)


def test_traced_weights_are_refused_but_constants_under_jit_are_not():
    weight = normal(2, 32)
    with pytest.raises(ValueError, match=r"outside `jax\.jit`"):
        jax.jit(axnt.quantise)(weight)
    inside = jax.jit(lambda: axnt.quantise(weight).materialise())()
    np.testing.assert_array_equal(inside, dense(axnt.quantise(weight)))
