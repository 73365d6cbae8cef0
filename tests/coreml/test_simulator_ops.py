"""Each simulated op, in a saved package, against JAX or an example in MIL's documentation."""

import functools
import math
import operator

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

pytest.importorskip("axnt.coreml._tools", exc_type=ModuleNotFoundError)

from coreml.mil_packages import mb, op_types, save_mil, spec_of, state_spec

from axnt.coreml._simulator import Simulator
from axnt.coreml._simulator.ops import EXACT, OPS, compressed

rng = np.random.default_rng(0)


def normal(*shape):
    return rng.normal(size=shape).astype(np.float32)


def ints(value):
    return np.array(value, np.int32)


def floats(value):
    return np.array(value, np.float32)


class Input:
    """An argument that arrives at run time, so that the converter cannot fold the op."""

    def __init__(self, value):
        self.value = value


CASES = {}


def case(op, expected, **arguments):
    """`expected` gives the results. Arrays called `x` or `y` are inputs, like any `Input`."""
    for name in {"x", "y"} & arguments.keys():
        arguments[name] = Input(arguments[name])
    number = sum(other == op for other, _, _ in CASES.values())
    CASES[f"{op}_case{number}"] = (op, expected, arguments)


X, Y, ROW = 2 * normal(3, 4), normal(3, 4), normal(4)
UNIT, POSITIVE = np.tanh(Y) * 0.9, np.abs(X) + 0.1
CUBE, IMAGE, SIGNAL = normal(2, 3, 4), normal(2, 4, 6, 8), normal(2, 4, 9)
LARGE, SMALL = ints([2**31 - 1, -(2**31), 16777217, -70001]), ints([3, 7, -2, 2048])
P, Q = np.array([True, True, False, False]), np.array([True, False, True, False])
TIES = floats([[1, 3, 3, 0], [2, 2, -1, 2]])

# Elementwise.
for op in ["abs", "atan", "ceil", "cos", "cosh", "exp", "exp2", "floor", "sign", "sin", "sinh"]:
    case(op, lambda op=op: getattr(jnp, op)(X), x=X)
for op in ["acos", "asin", "atanh", "square", "tan", "tanh"]:
    case(op, lambda op=op: getattr(jnp, op)(UNIT), x=UNIT)
WIDE = floats([-200, -3, -0.5, 0, 0.5, 7, 200])
for op in ["relu", "relu6", "sigmoid", "silu", "softplus"]:
    case(op, lambda op=op: getattr(jax.nn, op)(WIDE), x=WIDE)
case("softsign", lambda: jax.nn.soft_sign(X), x=X)
case("sqrt", lambda: jnp.sqrt(POSITIVE), x=POSITIVE)
case("erf", lambda: lax.erf(X), x=X)
case("round", lambda: floats([0, 2, 2, -2, 3]), x=floats([0.5, 1.5, 2.5, -1.5, 2.6]))
case("log", lambda: jnp.log(POSITIVE), x=POSITIVE)
case("log", lambda: floats([np.log(2.0**-149)]), x=floats([0]))
case("log", lambda: jnp.log(POSITIVE + 0.5), x=POSITIVE, epsilon=0.5)
case("rsqrt", lambda: floats([1e6, 0.5]), x=floats([0, 4]))
case("inverse", lambda: floats([1e4, 1 / 2.0001]), x=floats([0, 2]))
case("clip", lambda: jnp.clip(X, -0.5, 1), x=X, alpha=-0.5, beta=1.0)
case("threshold", lambda: jnp.maximum(X, 0.5), x=X, alpha=0.5)
case("elu", lambda: jax.nn.elu(X, 0.7), x=X, alpha=0.7)
case("leaky_relu", lambda: jax.nn.leaky_relu(X, 0.2), x=X, alpha=0.2)
case("prelu", lambda: jax.nn.leaky_relu(IMAGE, ROW[:, None, None]), x=IMAGE, alpha=ROW)
case("scaled_tanh", lambda: 3 * jnp.tanh(X / 2), x=X, alpha=3.0, beta=0.5)
case("gelu", lambda: jax.nn.gelu(X, approximate=False), x=X)
case("gelu", lambda: jax.nn.gelu(X), x=X, mode="TANH_APPROXIMATION")
case("gelu", lambda: X * jax.nn.sigmoid(1.702 * X), x=X, mode="SIGMOID_APPROXIMATION")
case("cast", lambda: ints([-1, 0, 2]), x=floats([-1.9, 0.9, 2.5]), dtype="int32")
case("cast", lambda: ints([4464]), x=ints([70000]), dtype="int16")
case("cast", lambda: np.array([False, True]), x=floats([0, 0.1]), dtype="bool")
case("cast", lambda: floats([2048, 2052]), x=ints([2049, 2051]), dtype="fp16")
case("select", lambda: jnp.where(P, X, ROW), cond=Input(P), a=Input(X), b=ROW)

for op, reference in {
    "add": jnp.add,
    "sub": jnp.subtract,
    "mul": jnp.multiply,
    "floor_div": jnp.floor_divide,
    "mod": jnp.mod,
    "maximum": jnp.maximum,
    "minimum": jnp.minimum,
}.items():
    case(op, functools.partial(reference, X, ROW), x=X, y=ROW)
    case(op, functools.partial(reference, LARGE, SMALL), x=LARGE, y=SMALL)
for op in ["equal", "not_equal", "greater", "greater_equal", "less", "less_equal"]:
    case(op, lambda op=op: getattr(jnp, op)(TIES, 2), x=TIES, y=floats([2]))
for op in ["logical_and", "logical_or", "logical_xor"]:
    case(op, lambda op=op: getattr(jnp, op)(P, Q), x=P, y=Q)
case("logical_not", lambda: ~P, x=P)
case("real_div", lambda: jnp.divide(X, ROW), x=X, y=ROW)
case("pow", lambda: jnp.power(POSITIVE, ROW), x=POSITIVE, y=ROW)
case("pow", lambda: ints([3**19, 0, -1]), x=ints([3, 2, -1]), y=ints([19, -1, -3]))

# Layout.
A, B = ints([[1, 2], [3, 4], [5, 6]]), ints([[7, 8], [9, 10], [11, 12]])
case("identity", lambda: X, x=X)
case("reshape", lambda: CUBE.reshape(4, 6), x=CUBE, shape=[4, -1])
case("reshape", lambda: X.reshape(1, 1, 3, 4), x=X, shape=[1, 0, -1, 0])
case("reshape", lambda: X.reshape(2, 6), x=X, shape=Input(ints([2, 6])))
case("shape", lambda: ints([2, 3, 4]), x=CUBE)
case("expand_dims", lambda: X[None, :, :, None], x=X, axes=[0, -1])
case("squeeze", lambda: X, x=X[None, :, None])
case("squeeze", lambda: X[:, None], x=X[None, :, None], axes=[0, 1])
case("transpose", lambda: jnp.transpose(CUBE, (2, 0, 1)), x=CUBE, perm=[-1, 0, 1])
case("reverse", lambda: CUBE[::-1, :, ::-1], x=CUBE, axes=[0, 2])
case("reverse", lambda: X[::-1, ::-1], x=X)
case("tile", lambda: jnp.tile(X, (2, 3)), x=X, reps=[2, 3])
case("concat", lambda: jnp.concatenate([X, Y], 1), values=[Input(X), Y], axis=-1)
case(
    "concat",
    lambda: ints([[1, 2], [7, 8], [3, 4], [9, 10], [5, 6], [11, 12]]),
    values=[Input(A), B],
    axis=0,
    interleave=True,
)
case("stack", lambda: jnp.stack([X, Y], -1), values=[Input(X), Y], axis=-1)
case("split", lambda: jnp.split(X, 2, 1), x=X, num_splits=2, axis=1)
case("split", lambda: jnp.split(X, [1], 0), x=X, split_sizes=[1, 2], axis=0)
case("fill", lambda: jnp.full((2, 3), 1.5), shape=Input(ints([2, 3])), value=1.5)
case("fill_like", lambda: jnp.full((3, 4), 7), ref_tensor=Input(X), value=7)
case("range_1d", lambda: jnp.arange(2, 11, 3), start=2, end=Input(ints(11)), step=3)
PADS = [(0, 0), (1, 2), (3, 0)]
case(
    "pad",
    lambda: jnp.pad(CUBE, PADS, constant_values=2),
    x=CUBE,
    pad=[1, 2, 3, 0],
    constant_val=2.0,
)
case("pad", lambda: jnp.pad(CUBE, PADS, "reflect"), x=CUBE, pad=[1, 2, 3, 0], mode="reflect")
case("pad", lambda: jnp.pad(CUBE, PADS, "edge"), x=CUBE, pad=[1, 2, 3, 0], mode="replicate")
case(
    "sliding_windows",
    lambda: jnp.stack([IMAGE[:, :, 0:3], IMAGE[:, :, 2:5]], 2),
    x=IMAGE,
    axis=2,
    size=3,
    stride=2,
)
# Eight channels of one pixel, as two channels of four: TensorFlow's order, then PyTorch's.
DEEP = floats(range(8)).reshape(1, 8, 1, 1)
BY_DEPTH = floats([[[[0, 2], [4, 6]], [[1, 3], [5, 7]]]])
BY_PIXEL = floats([[[[0, 1], [2, 3]], [[4, 5], [6, 7]]]])
DEEP, BY_DEPTH, BY_PIXEL = (
    np.block([[a, a + 8], [a + 16, a + 24]]) for a in (DEEP, BY_DEPTH, BY_PIXEL)
)
case("depth_to_space", lambda: BY_DEPTH, x=DEEP, block_size=2)
case("space_to_depth", lambda: DEEP, x=BY_DEPTH, block_size=2)
case("pixel_shuffle", lambda: BY_PIXEL, x=DEEP, upscale_factor=2)
case("pixel_unshuffle", lambda: DEEP, x=BY_PIXEL, downscale_factor=np.uint32(2))

# Indexing.
case(
    "slice_by_index",
    lambda: X[1:, :-1:2],
    x=X,
    begin=Input(ints([1, 0])),
    end=[9, -1],
    stride=[1, 2],
)
case(
    "slice_by_index",
    lambda: CUBE[1, :2, ::-1],
    x=CUBE,
    begin=[1, 2, 0],
    end=[0, 2, 0],
    stride=[1, 1, -1],
    begin_mask=[False, True, True],
    end_mask=[False, False, True],
    squeeze_mask=[True, False, False],
)
case("slice_by_size", lambda: X[1:3, 2:], x=X, begin=Input(ints([1, 2])), size=[2, -1])
case(
    "slice_update",
    lambda: jnp.asarray(X).at[1:3, ::2].set(Y[:2, :2]),
    x=X,
    update=Input(Y[:2, :2]),
    begin=Input(ints([1, 0])),
    end=[3, 4],
    stride=[1, 2],
)
PICKS, PAIRS = ints([[2, 0], [1, 1]]), ints([[1, 2], [0, 0], [1, 2]])
ALONG = ints([[3, 0], [1, 1], [2, 0]])
case("gather", lambda: jnp.take(CUBE, PICKS, 1), x=CUBE, indices=Input(PICKS), axis=-2)
case("gather", lambda: X[2], x=X, indices=Input(ints(2)))
case(
    "gather",
    lambda: jax.vmap(lambda x, i: x[:, i])(CUBE, PICKS),
    x=CUBE,
    indices=Input(PICKS),
    axis=2,
    batch_dims=1,
)
case(
    "gather_along_axis",
    lambda: jnp.take_along_axis(X, ALONG, 1),
    x=X,
    indices=Input(ALONG),
    axis=-1,
)
case("gather_nd", lambda: CUBE[[1, 0, 1], [2, 0, 2]], x=CUBE, indices=Input(PAIRS))
case("gather_nd", lambda: CUBE[[0, 1], [2, 1], [0, 1]], x=CUBE, indices=Input(PICKS), batch_dims=1)
for mode, method in {
    "add": "add",
    "sub": "subtract",
    "mul": "multiply",
    "div": "divide",
    "max": "max",
    "min": "min",
}.items():
    case(
        "scatter_nd",
        lambda method=method: getattr(jnp.asarray(CUBE).at[*PAIRS.T], method)(Y),
        data=Input(CUBE),
        indices=Input(PAIRS),
        updates=Y,
        mode=mode,
    )
case(
    "scatter",
    lambda: jnp.asarray(X).at[:, ints([3, 0])].set(Y[:, :2]),
    data=Input(X),
    indices=ints([3, 0]),
    updates=Y[:, :2],
    axis=1,
    mode="update",
)
case(
    "scatter_along_axis",
    lambda: jnp.asarray(X).at[np.arange(3)[:, None], ALONG].add(Y[:, :2]),
    data=Input(X),
    indices=ALONG,
    updates=Y[:, :2],
    axis=1,
)
case("non_zero", lambda: ints([[0, 1], [1, 0]]), x=floats([[0, 2], [-1, 0]]))

# Reductions.
for op, reference in {
    "reduce_sum": jnp.sum,
    "reduce_prod": jnp.prod,
    "reduce_mean": jnp.mean,
    "reduce_max": jnp.max,
    "reduce_min": jnp.min,
    "reduce_l1_norm": functools.partial(jnp.linalg.vector_norm, ord=1),
    "reduce_l2_norm": jnp.linalg.vector_norm,
    "reduce_log_sum_exp": jax.nn.logsumexp,
    "reduce_sum_square": lambda x, **over: jnp.sum(x * x, **over),
}.items():
    case(op, functools.partial(reference, CUBE, axis=(0, 2)), x=CUBE, axes=[0, -1])
    case(op, functools.partial(reference, CUBE, keepdims=True), x=CUBE, keep_dims=True)
case("reduce_sum", lambda: jnp.sum(LARGE, keepdims=True), x=LARGE, keep_dims=True)
case("reduce_log_sum_exp", lambda: floats([200]), x=WIDE, keep_dims=True)
case("reduce_argmax", lambda: jnp.argmax(TIES, -1), x=TIES)
case("reduce_argmin", lambda: jnp.argmin(X, 0, keepdims=True), x=X, axis=0, keep_dims=True)
case("cumsum", lambda: jnp.cumsum(X, 1), x=X, axis=1)
case("cumsum", lambda: lax.cumsum(X, reverse=True) - X, x=X, exclusive=True, reverse=True)
case("argsort", lambda: jnp.argsort(TIES, descending=True), x=TIES)
case("argsort", lambda: jnp.argsort(LARGE, descending=True), x=LARGE)
case("argsort", lambda: jnp.argsort(X, 0), x=X, axis=0, ascending=True)
case("topk", lambda: lax.top_k(TIES, 3), x=TIES, k=3)
case("topk", lambda: jnp.sort(X, 0)[:2], x=X, k=2, axis=0, ascending=True, return_indices=False)

# Layers.
GAMMA, BETA, VARIANCE = normal(4), normal(4), POSITIVE[0]
KEYS, VALUES, BIAS = normal(2, 5, 4), normal(2, 5, 6), normal(3, 5)
CAUSAL = np.tri(3, 5, dtype=bool)


def standardized(x, axes, epsilon=1e-5):
    return jax.nn.standardize(x, axes, epsilon=epsilon)


def attention(**masks):
    heads = [a[:, :, None] for a in (CUBE, KEYS, VALUES[..., :4])]
    masks = {name: mask[None, None] for name, mask in masks.items()}
    return jax.nn.dot_product_attention(*heads, **masks)[:, :, 0]


case("matmul", lambda: jnp.matmul(CUBE, Y.T), x=CUBE, y=Y, transpose_y=True)
case("matmul", lambda: jnp.matmul(X.T, CUBE), x=X, y=CUBE, transpose_x=True)
case("matmul", lambda: jnp.matmul(ROW, X.T), x=ROW, y=X.T)
case("matmul", lambda: jnp.matmul(LARGE[None], SMALL[:, None]), x=LARGE[None], y=SMALL[:, None])
case("linear", lambda: jnp.matmul(CUBE, Y.T) + ROW[:3], x=CUBE, weight=Y, bias=ROW[:3])
case("softmax", lambda: jax.nn.softmax(50 * X, 0), x=50 * X, axis=0)
case("layer_norm", lambda: standardized(X, (0, 1)), x=X, axes=[0, 1])
case(
    "layer_norm",
    lambda: standardized(SIGNAL, 1, 0.1) * GAMMA[:, None] + BETA[:, None],
    x=SIGNAL,
    axes=[-2],
    gamma=GAMMA,
    beta=BETA,
    epsilon=0.1,
)
case(
    "instance_norm",
    lambda: standardized(IMAGE, (2, 3)) * GAMMA[:, None, None] + BETA[:, None, None],
    x=IMAGE,
    gamma=GAMMA,
    beta=BETA,
)
case(
    "batch_norm",
    lambda: ((SIGNAL.mT - ROW) * lax.rsqrt(VARIANCE + 0.1) * GAMMA + BETA).mT,
    x=SIGNAL,
    mean=ROW,
    variance=VARIANCE,
    gamma=GAMMA,
    beta=BETA,
    epsilon=0.1,
)
case(
    "l2_norm",
    lambda: IMAGE * lax.rsqrt(jnp.sum(IMAGE**2, (1, 2, 3), keepdims=True) + 9),
    x=IMAGE,
    epsilon=9.0,
)
QKV = {"query": Input(CUBE), "key": KEYS, "value": VALUES[..., :4]}
case("scaled_dot_product_attention", attention, **QKV)
case("scaled_dot_product_attention", lambda: attention(mask=CAUSAL), **QKV, attn_mask=Input(CAUSAL))
case("scaled_dot_product_attention", lambda: attention(bias=BIAS), **QKV, attn_mask=Input(BIAS))

# Windows.
W1, W2, W3, VOLUME = (
    normal(6, 4, 4),
    normal(6, 2, 3, 2),
    normal(2, 1, 2, 2, 2),
    normal(1, 1, 3, 4, 5),
)
convolve = lax.conv_general_dilated
case("conv", lambda: convolve(VOLUME, W3, (1, 1, 1), "VALID"), x=VOLUME, weight=W3)
for padding in ["same", "same_lower"]:
    case(
        "conv",
        functools.partial(convolve, SIGNAL, W1, (2,), padding.upper()),
        x=SIGNAL,
        weight=W1,
        strides=[2],
        pad_type=padding,
    )
GROUPED = {
    "strides": [1, 2],
    "pad_type": "custom",
    "pad": [2, 0, 1, 3],
    "dilations": [2, 1],
    "groups": 2,
}


def grouped(x):
    return convolve(x, W2, (1, 2), [(2, 0), (1, 3)], rhs_dilation=(2, 1), feature_group_count=2)


def transposed(convolution, x, y):
    return jax.linear_transpose(convolution, x)(y)[0]


case(
    "conv", lambda: grouped(IMAGE) + W1[:, :1, :1], x=IMAGE, weight=W2, bias=W1[:, 0, 0], **GROUPED
)
FEATURES, STEPS = normal(2, 6, 4, 6), normal(2, 6, 3)
case(
    "conv_transpose",
    lambda: transposed(grouped, IMAGE, FEATURES) + ROW[:, None, None],
    x=FEATURES,
    weight=W2,
    bias=ROW,
    **GROUPED,
)
for padding, length, options in [
    ("valid", 8, {}),
    ("valid", 9, {"output_shape": [2, 4, 9]}),
    ("same", 6, {}),
    ("same", 5, {"output_shape": [2, 4, 5]}),
]:
    forward = functools.partial(convolve, rhs=W1, window_strides=(2,), padding=padding.upper())
    case(
        "conv_transpose",
        functools.partial(transposed, forward, SIGNAL[..., :length], STEPS),
        x=STEPS,
        weight=W1,
        strides=[2],
        pad_type=padding,
        **options,
    )


def pooled(x, padding, initial=0.0, combine=lax.add):
    return lax.reduce_window(x, initial, combine, (1, 1, 3, 3), (1, 1, 2, 2), padding)


POOL = {"x": IMAGE, "kernel_sizes": [3, 3], "strides": [2, 2]}
case("max_pool", lambda: pooled(IMAGE, "SAME", -np.inf, lax.max), **POOL, pad_type="same")
case("l2_pool", lambda: jnp.sqrt(pooled(IMAGE**2, "VALID")), **POOL, pad_type="valid")
case("avg_pool", lambda: pooled(IMAGE, "SAME") / 9, **POOL, pad_type="same")
case(
    "avg_pool",
    lambda: pooled(IMAGE, "SAME") / pooled(jnp.ones_like(IMAGE), "SAME"),
    **POOL,
    pad_type="same",
    exclude_padding_from_average=True,
)
CEIL = {"x": floats([[[1, 2, 3, 4, 5]]]), "kernel_sizes": [2], "strides": [2], "ceil_mode": True}
case("avg_pool", lambda: floats([[[1.5, 3.5, 5]]]), **CEIL, pad_type="valid")
case("max_pool", lambda: floats([[[1, 3, 5]]]), **CEIL, pad_type="custom", pad=[1, 1])


def listed(value):
    return list(value) if isinstance(value, list | tuple) else [value]


def portable(array):
    """As one of the types that a package can take and return."""
    array = np.asarray(array)
    return array.astype(np.float32 if array.dtype.kind == "f" else np.int32)


def save_cases(path, cases, precision):
    """One package for all the cases, with its inputs. Floats are cast to `precision` inside."""
    given = {
        id(item): item.value
        for _, _, arguments in cases.values()
        for argument in arguments.values()
        for item in listed(argument)
        if isinstance(item, Input)
    }
    names = {key: f"input{number}" for number, key in enumerate(given)}
    inputs = {names[key]: np.atleast_1d(portable(value)) for key, value in given.items()}
    dtype = {"fp16": np.float16, "fp32": np.float32}[precision]

    def build(**variables):
        def bind(item):
            if isinstance(item, list):
                return [bind(part) for part in item]
            if not isinstance(item, Input):
                return dtype(item) if np.asarray(item).dtype.kind == "f" else item
            variable = variables[names[id(item)]]
            if item.value.dtype.kind in "bf":
                kind = "bool" if item.value.dtype == bool else precision
                variable = mb.cast(x=variable, dtype=kind)
            return variable if item.value.ndim else mb.squeeze(x=variable)

        outputs = {}
        for name, (op, _, arguments) in cases.items():
            results = getattr(mb, op)(**{key: bind(item) for key, item in arguments.items()})
            for number, result in enumerate(listed(results)):
                kind = "fp32" if result.dtype.__name__ in ("fp16", "fp32", "double") else "int32"
                outputs[f"{name}_{number}"] = mb.cast(x=result, dtype=kind)
        return outputs

    save_mil(path, build, **{name: spec_of(value) for name, value in inputs.items()})
    return inputs


@pytest.fixture(scope="module")
def single(tmp_path_factory):
    path = tmp_path_factory.mktemp("ops") / "single.mlpackage"
    inputs = save_cases(path, CASES, "fp32")
    return op_types(path), Simulator(path).predict(inputs, {})


@pytest.mark.parametrize("name", CASES)
def test_op(single, name):
    saved, outputs = single
    op, expected, _ = CASES[name]
    assert op in saved
    for number, reference in enumerate(map(portable, listed(expected()))):
        actual = outputs[f"{name}_{number}"]
        if reference.dtype == np.int32:
            np.testing.assert_array_equal(actual, reference, strict=True)
        else:
            np.testing.assert_allclose(actual, reference, rtol=1e-5, atol=2e-6, strict=True)


def test_ops_that_skip_rounding_still_give_float16_values(tmp_path):
    cases = {name: entry for name, entry in CASES.items() if entry[0] in EXACT}
    path = tmp_path / "half.mlpackage"
    inputs = save_cases(path, cases, "fp16")
    outputs = Simulator(path).predict(inputs, {})
    for name, (_, expected, _) in cases.items():
        for number, reference in enumerate(map(portable, listed(expected()))):
            if reference.dtype == np.float32:
                reference = reference.astype(np.float16)
            np.testing.assert_array_equal(outputs[f"{name}_{number}"], reference, err_msg=name)


@pytest.fixture(scope="module")
def control(tmp_path_factory):
    def build(n, total):
        def body(i, a):
            odd = mb.equal(x=mb.mod(x=mb.squeeze(x=i), y=2), y=1)
            a = mb.cond(
                pred=odd, _true_fn=lambda: mb.mul(x=a, y=3), _false_fn=lambda: mb.add(x=a, y=step)
            )
            return mb.add(x=i, y=1), a

        # Nothing after the loop uses `step`, so it must outlive each turn on the loop's account.
        step = mb.add(x=n, y=1)
        _, a = mb.while_loop(
            _cond=lambda i, _: mb.squeeze(x=mb.less(x=i, y=n)), _body=body, loop_vars=(ints([0]), n)
        )
        updated = mb.add(x=mb.read_state(input=total), y=mb.cast(x=a, dtype="fp16"))
        return {"a": a, "after": mb.coreml_update_state(state=total, value=updated)}

    path = tmp_path_factory.mktemp("ops") / "control.mlpackage"
    return save_mil(path, build, n=spec_of(ints([0])), total=state_spec(1))


def test_control_flow_and_state(control):
    simulator = Simulator(control)
    state, total = simulator.make_state(), 0
    for n in [0, 1, 4, 5]:
        expected = lax.fori_loop(0, n, lambda i, a, n=n: jnp.where(i % 2, 3 * a, a + n + 1), n)
        total += expected
        outputs = simulator.predict({"n": ints([n])}, state)
        assert outputs["a"] == expected
        assert outputs["after"] == state["total"] == total


def test_int32_wraps_and_divides_exactly(tmp_path):
    def build(x, y):
        return {op: getattr(mb, op)(x=x, y=y) for op in ["add", "sub", "mul", "floor_div", "mod"]}

    edges = ints([2**31 - 1, -(2**31), 2**24 + 1, -1, 1, 3, -7, 65537, 0x1BD11BDA])
    x, y = (grid.ravel() for grid in np.meshgrid(edges, edges))
    path = save_mil(tmp_path / "m.mlpackage", build, x=spec_of(x), y=spec_of(y))
    pairs = list(zip(x.tolist(), y.tolist()))
    for name, actual in Simulator(path).predict({"x": x, "y": y}, {}).items():
        exact = [getattr(operator, name.replace("_", ""))(a, b) for a, b in pairs]
        assert actual.tolist() == [(value + 2**31) % 2**32 - 2**31 for value in exact], name


def test_exact_gelu_is_accurate_in_both_tails():
    x = np.linspace(-9, 30, 4001, dtype=np.float32)
    expected = [value * math.erfc(-value / 2**0.5) / 2 for value in x.tolist()]
    np.testing.assert_allclose(OPS["gelu"](x), expected, rtol=2e-5)
    np.testing.assert_allclose(OPS["gelu"](x)[x > -1], np.array(expected)[x > -1], rtol=6e-7)


def test_every_op_has_a_case(control):
    structural = {"cond", "while_loop", "read_state", "write_state"}
    assert structural <= op_types(control)
    assert {op for op, _, _ in CASES.values()} | structural | compressed.OPS.keys() == OPS.keys()
