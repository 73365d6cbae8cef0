"""Everyday JAX calls, for the export sweep. They are what people write, whether or not it converts.

`CASES[name].fn(*arrays)` gives a pytree of real arrays, and `draw` makes the arrays.
"""

import functools
import operator
from collections.abc import Callable
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from export.sweep_inputs import STYLES, Input, draw
from jax import image, lax, nn, random
from jax import scipy as jsp
from jax.experimental import io_callback
from jax.numpy import fft, linalg
from jax.scipy import special, stats

__all__ = ["CASES", "REFUSED", "STYLES", "Case", "Input", "draw"]


class Case(NamedTuple):
    fn: Callable
    inputs: tuple[Input, ...]


CASES: dict[str, Case] = {}


def case(name, fn, *inputs):
    assert name not in CASES, name
    # Positional arguments alone, whatever the signature of `fn`.
    CASES[name] = Case(lambda *arrays: fn(*arrays), inputs)


def each(module, names, *inputs, **options):
    """A case for each of the functions that `names` lists."""
    prefix = module.__name__.removeprefix("jax.").replace("numpy", "jnp")
    for name in names.split():
        case(f"{prefix}.{name}", functools.partial(getattr(module, name), **options), *inputs)


def floats(*shape, domain="any"):
    return Input(shape, np.float32, domain)


def ints(*shape, domain="any"):
    return Input(shape, np.int32, domain)


def index(*shape):
    return ints(*shape, domain="index")


def fixed(*shape):
    """A weight that the function closes over."""
    return np.random.default_rng(shape).normal(0, 0.5, shape).astype(np.float32)


S, V, V3, M, CUBE = floats(), floats(6), floats(3), floats(3, 4), floats(3, 4, 5)
SQUARE, SIGNAL, PLANE, TALL = floats(3, 3), floats(16), floats(6, 8), floats(6, 4)
POSITIVE, NONZERO, UNIT, SIGNED_UNIT, ABOVE_ONE, BOUNDED = (
    floats(3, 4, domain=domain)
    for domain in ["positive", "nonzero", "unit", "signed unit", "above one", "bounded"]
)
SORTED, DEFINITE = floats(6, domain="sorted"), floats(3, 3, domain="definite")
INVERTIBLE = floats(3, 3, domain="invertible")
INTS, DIVISORS, AT, PLACES = ints(3, 4), ints(3, 4, domain="nonzero"), index(), index(4)
DISTINCT, LABELS = ints(3, domain="distinct"), ints(3, domain="label")
COUNT, SEED = ints(domain="count"), ints(domain="seed")
MASK, FLAG = Input((3, 4), np.bool_), Input((), np.bool_)
HALF, BRAIN = jnp.float16, jnp.bfloat16

# Elementwise.
each(jnp, "abs negative sign ceil floor round rint trunc square cbrt signbit deg2rad", M)
each(jnp, "tanh arctan arcsinh isnan isinf isfinite nan_to_num modf frexp", M)
each(jnp, "sin cos sinc sinh cosh exp exp2 expm1 i0", BOUNDED)
each(jnp, "log log2 log10 log1p sqrt reciprocal", POSITIVE)
each(jnp, "arcsin arccos arctanh tan", SIGNED_UNIT)
each(jnp, "arccosh", ABOVE_ONE)
each(jnp, "add subtract multiply maximum minimum fmax fmin arctan2 hypot copysign", M, M)
each(jnp, "logaddexp logaddexp2 heaviside isclose allclose array_equal nextafter", M, M)
each(jnp, "equal not_equal less less_equal greater greater_equal", M, M)
each(jnp, "divide floor_divide mod fmod divmod", BOUNDED, NONZERO)
each(jnp, "power float_power", POSITIVE, SIGNED_UNIT)
each(jnp, "logical_and logical_or logical_xor", MASK, MASK)
each(jnp, "where", MASK, M, M)
each(jnp, "ldexp", M, PLACES)
each(lax, "rsqrt", POSITIVE)
each(lax, "logistic round", M)
each(lax, "clamp", S, M, POSITIVE)
case("clip", lambda x: jnp.clip(x, -0.5, 1), M)
case("round to decimals", lambda x: jnp.round(x, 1), M)
case("integer powers", lambda x: (x**2, x**3, x**-1, x**0), NONZERO)
case("root by power", lambda x: (x**0.5, x**-0.5, x**1.5), POSITIVE)
case("two to the x", lambda x: 2.0**x, BOUNDED)
case("ten to the x", lambda x: 10 ** (x / 20), BOUNDED)
case("negative base to an integer", lambda x, n: x**n, NONZERO, PLACES)
case("floor division by a tenth", lambda x: (x // 0.1, x % 0.1), BOUNDED)
case("division by zero", lambda x, y: x / y, M, M)
case("safe division", lambda x, y: jnp.where(y == 0, 0, x / jnp.where(y == 0, 1, y)), M, M)
case("log with a floor", lambda x: jnp.log(jnp.maximum(x, 1e-10)), M)
case("decibels", lambda x: 10 * jnp.log10(x * x + 1e-12), M)
case("added mask", lambda x, keep: nn.softmax(x + (1 - keep) * -1e9), M, MASK)
case("lowest mask", lambda x, keep: nn.softmax(jnp.where(keep, x, jnp.finfo("f4").min)), M, MASK)
case("rotary angle", lambda n: jnp.cos((2000 + n) * 1e4 ** -(jnp.arange(8) / 8)), COUNT)
case("slow average", lambda mean, x: 0.9999 * mean + 0.0001 * x, M, M)
case("select", lambda x: jnp.select([x < -1, x < 1], [-x, x * x], 1.0), M)
case("piecewise", lambda x: jnp.piecewise(x, [x < 0, x > 1], [jnp.abs, 1.0, jnp.square]), V)
case("select_n", lambda i, x: lax.select_n(i, x, -x, 2 * x), LABELS, V3)
case("mu-law", lambda x: jnp.sign(x) * jnp.log1p(255 * jnp.abs(x)) / np.log(256), SIGNED_UNIT)
case("polyval", lambda p, x: jnp.polyval(p, x), V3, SIGNED_UNIT)
case("unwrap", jnp.unwrap, floats(6, domain="bounded"))
case("not", lambda a, b: ~a | (a & b), MASK, MASK)
case("arithmetic on flags", lambda a, b: (a + b, a * b, a == b, a > b, a * 2.0), MASK, MASK)
case("stop_gradient", lambda x: x + lax.stop_gradient(jnp.round(x) - x), M)

# Reductions, running totals and statistics.
each(jnp, "sum mean max min std var ptp argmax argmin median count_nonzero", M, axis=1)
each(jnp, "cumsum diff gradient trapezoid", M, axis=1)
each(jnp, "prod cumprod", SIGNED_UNIT, axis=1)
each(jnp, "any all", MASK, axis=0)
each(lax, "cummax cummin cumlogsumexp", M, axis=1)
for reduce in [jnp.nansum, jnp.nanmean, jnp.nanmax, jnp.nanargmin, jnp.nanstd]:
    case(f"jnp.{reduce.__name__}", lambda x, f=reduce: f(jnp.where(x < 0, jnp.nan, x), 0), M)
each(jnp, "cov", M)
case("corrcoef", lambda x: jnp.corrcoef(x + fixed(3, 4)), SIGNED_UNIT)
case("sum of everything", jnp.sum, CUBE)
case("mean over two axes", lambda x: x.mean((0, 2), keepdims=True), CUBE)
case("masked mean", lambda x, keep: jnp.mean(x, 1, where=keep), M, MASK)
case("masked max", lambda x, keep: jnp.max(x, 1, where=keep, initial=-9.0), M, MASK)
case("flat argmax", lambda x: jnp.unravel_index(x.argmax(), x.shape), M)
case("first true", lambda keep: keep.argmax(1), MASK)
case("count of flags", lambda keep: (keep.sum(), keep.cumsum(1), keep.mean()), MASK)
case("reverse cumsum", lambda x: lax.cumsum(x, 1, reverse=True), M)
case("weighted average", lambda x, w: jnp.average(x, 1, w), M, POSITIVE)
case("percentile", lambda x: jnp.percentile(x, jnp.array([10, 90]), axis=1), M)
case("quantile", jnp.quantile, V, floats(domain="unit"))
case("custom reduce", lambda x: lax.reduce(jnp.abs(x), 0.0, lax.max, (1,)), M)
case("histogram", lambda x: jnp.histogram(x, 4, (-2, 2)), SIGNAL)
case("histogram over its own range", lambda x: jnp.histogram(x, 4), SIGNAL)
case("bincount", lambda i: jnp.bincount(i, length=5), PLACES)
case("digitize", jnp.digitize, M, SORTED)

# Sorting and searching.
each(jnp, "sort argsort", M)
each(jnp, "searchsorted", SORTED, M)
each(jnp, "interp", M, SORTED, V)
each(jnp, "isin", PLACES, index(2))
each(jnp, "nonzero argwhere flatnonzero", MASK, size=5)
each(jnp, "unique", PLACES, size=4)
each(jnp, "partition", M, kth=1)
each(lax, "top_k approx_max_k", M, k=2)
case("argsort descending", lambda x: jnp.argsort(x, 0, descending=True), M)
case("sort of integers", lambda x: (jnp.sort(x), jnp.argsort(x)), INTS)
case("sort_key_val", lax.sort_key_val, V, V)
case("lexsort", lambda a, b: jnp.lexsort((a, b)), V, V)
case("ranks", lambda x: x.argsort().argsort(), V)
case("searchsorted right", lambda a, v: jnp.searchsorted(a, v, "right"), SORTED, V)
case("top-k filter", lambda x: jnp.where(x < lax.top_k(x, 3)[0][-1], -jnp.inf, x), V)
case("top-p filter", lambda x: nn.softmax(-jnp.sort(-x)).cumsum() < 0.9, V)

# Shapes.
each(jnp, "transpose ravel flip fliplr rot90 tril triu diagonal trace zeros_like atleast_3d", M)
each(jnp, "diag vander", V3)
each(jnp, "meshgrid append", V3, V)
for join in [jnp.concatenate, jnp.stack, jnp.hstack, jnp.vstack, jnp.dstack]:
    case(f"jnp.{join.__name__}", lambda x, y, join=join: join([x, y, x]), M, M)
for mode in ["constant", "edge", "reflect", "symmetric", "wrap"]:
    case(f"pad {mode}", lambda x, mode=mode: jnp.pad(x, ((1, 2), (2, 0)), mode), M)
case("pad with a value", lambda x, v: jnp.pad(x, 1, constant_values=v), M, S)
case("pad integers and flags", lambda x, b: (jnp.pad(x, 1), jnp.pad(b, 1)), INTS, MASK)
case("pad inside and crop", lambda x: lax.pad(x, 0.0, [(1, -1, 1), (0, 2, 2)]), M)
case("split", lambda x: (jnp.split(x, 2, 1), jnp.array_split(x, 2), jnp.unstack(x)), M)
case("moveaxis", lambda x: jnp.moveaxis(x, 0, -1).reshape(-1, 6), CUBE)
case("squeeze and expand", lambda x: x[None, :, None].squeeze(0), M)
case("broadcast_to", lambda x: jnp.broadcast_to(x[:, None], (2, 3, 4)), V3)
case("tile", lambda x: jnp.tile(x, (2, 1, 2)), M)
case("repeat", lambda x: jnp.repeat(x, 2, 1), M)
case("repeat by counts", lambda x, n: jnp.repeat(x, n, total_repeat_length=5), V3, LABELS)
case("roll", lambda x: jnp.roll(x, (1, -1), (0, 1)), M)
case("roll by an input", lambda x, n: jnp.roll(x, n, 1), M, AT)
case("insert and delete", lambda x: jnp.delete(jnp.insert(x, 2, 7.0), 0), V)
case("block", lambda x: jnp.block([[x, jnp.eye(3)], [jnp.zeros((3, 3)), x]]), SQUARE)
case("patches", lambda x: x.reshape(1, 2, 3, 2, 4, 1).transpose(0, 1, 3, 2, 4, 5).ravel(), PLANE)
case("rank six", lambda x: (x.reshape(2, 3, 2, 2, 2, 1) * fixed(3, 1, 2, 1, 2)).sum(2), PLANE)
case("empty slice", lambda x: jnp.concatenate([x[:0], x]) + x[6:].sum(), V)
case("linspace", lambda a, b: jnp.linspace(a, b, 5), S, S)
case("causal mask", lambda n: jnp.arange(6) <= n + jnp.arange(2)[:, None], AT)
case("full", lambda v: jnp.full((2, 3), v), S)
case("input and constant as outputs", lambda x: (x, x, jnp.ones(2)), V)
case("nested outputs", lambda x: {"max_pool": [x + 1, x * 2], "add": {"x": -x}}, V)

# Gathers.
case("x[i]", operator.getitem, M, AT)
case("x[indices]", operator.getitem, M, PLACES)
case("x[matrix of indices]", operator.getitem, M, index(2, 3))
case("x[:, i]", lambda x, i: x[:, i], M, PLACES)
case("x[i, j]", lambda x, i, j: x[i, j], M, PLACES, PLACES)
case("x[:, i, j]", lambda x, i, j: x[:, i, j], CUBE, PLACES, PLACES)
case("x[i, :, j]", lambda x, i, j: x[i, :, j], CUBE, PLACES, PLACES)
case("x[i[:, None], j]", lambda x, i, j: x[i[:, None], j], CUBE, PLACES, index(2))
case("x[1:, i]", lambda x, i: x[1:, i, ::2], CUBE, PLACES)
case("x[arange, i]", lambda x, i: x[jnp.arange(3), i], M, index(3))
case("strided slices", lambda x: (x[::-1, 1::2], x[..., -1], x[2:0:-1, None]), CUBE)
case("constant indices", lambda x: (x[:, np.array([3, 0, 0])], x[np.array([1, 0, 1]) > 0]), M)
case("embedding", lambda i: jnp.asarray(fixed(10, 4))[i], index(2, 3))
case("gather of integers and flags", lambda x, b, i: (x[i], b[i]), INTS, MASK, PLACES)
case("frames", lambda x: x[np.arange(0, 12, 4)[:, None] + np.arange(8)], SIGNAL)
for mode in ["fill", "clip", "wrap"]:
    case(f"take {mode}", lambda x, i, mode=mode: jnp.take(x, i, 1, mode=mode), M, PLACES)
case("get with a fill", lambda x, i: x.at[i].get(mode="fill", fill_value=-1), M, PLACES)
case("take_along_axis", lambda x, i: jnp.take_along_axis(x, i, 1), M, index(3, 2))
case("beam reorder", lambda x, i: jnp.take_along_axis(x, i[:, None, None], 0), CUBE, index(3))
case("choose", lambda i, x: jnp.choose(i, x, mode="clip"), PLACES, M)
case("dynamic_slice", lambda x, i, j: lax.dynamic_slice(x, (i, j), (2, 2)), M, AT, AT)
case("dynamic_index", lambda x, i: lax.dynamic_index_in_dim(x, i, 1, False), CUBE, AT)
case("vmap of x[i]", jax.vmap(operator.getitem), CUBE, index(3))
case("vmap of a slice", jax.vmap(lambda x, i: lax.dynamic_slice(x, (i,), (2,))), M, index(3))
case("triu_indices", lambda x: x[jnp.triu_indices(3)], SQUARE)

# Scatters.
for name in ["add", "subtract", "multiply", "min", "max"]:
    case(f"at[i].{name}", lambda x, i, v, op=name: getattr(x.at[i], op)(v), V, PLACES, floats(4))
case("at[i].set", lambda x, i, v: x.at[i].set(v), V, AT, S)
case("at[rows].set", lambda x, i, v: x.at[i].set(v), TALL, DISTINCT, M)
case("at[:, i].set", lambda x, i, v: x.at[:, i].set(v), M, AT, V3)
case("at[:, columns].add", lambda x, i, v: x.at[:, i].add(v), M, index(3), SQUARE)
case("at[i, j].add", lambda x, i, j: x.at[i, j].add(1.0), M, PLACES, PLACES)
case("at[i, :, j].set", lambda x, i, j: x.at[i, :, j].set(0.0), CUBE, PLACES, PLACES)
case("at[arange, i].set", lambda x, i, v: x.at[jnp.arange(3), i].set(v), M, index(3), V3)
case("at[i, 1:3].set", lambda x, i: x.at[i, 1:3].set(7.0), M, AT)
case("at[slice].set", lambda x, v: x.at[1:4].set(v).at[-1].set(0), V, V3)
case("at[stride].add", lambda x, v: x.at[::2].add(v), V, V3)
case("at with clip", lambda x, i: x.at[i].add(1.0, mode="clip"), V, PLACES)
case("at of integers", lambda x, i: x.at[i].add(1).at[i[0], 0].set(-5), INTS, PLACES)
case("at of flags", lambda b, i: b.at[i].set(True), MASK, PLACES)
case("at[i].apply", lambda x, i: x.at[i].apply(jnp.tanh), V, DISTINCT)
case("ring buffer", lambda x, n, v: x.at[n % 6].set(v), TALL, ints(), floats(4))
case("ring buffer of rows", lambda x, n, v: x.at[(n + jnp.arange(3)) % 6].set(v), TALL, AT, M)
case("overlap-add", lambda x: jnp.zeros(8).at[2 * np.arange(3)[:, None] + np.arange(4)].add(x), M)
case("cache rows", lambda x, v, i: lax.dynamic_update_slice(x, v, (i, 0)), TALL, M, AT)
case("update a patch", lambda x, v, i: lax.dynamic_update_slice(x, v, (i, i + 1)), PLANE, M, AT)
case("vmap of at", jax.vmap(lambda x, i, v: x.at[i].set(v)), M, index(3), V3)
case("vmap of update", jax.vmap(lambda x, i: lax.dynamic_update_slice(x, x[:2], (i,))), M, index(3))
case("put_along_axis", lambda x, i: jnp.put_along_axis(x, i, 0, 1, inplace=False), M, index(3, 1))
case("fill_diagonal", lambda x: jnp.fill_diagonal(x, 0, inplace=False), SQUARE)
each(jax.ops, "segment_sum segment_max", floats(4, 2), PLACES, num_segments=3)

# Products and linear algebra.
each(jnp, "dot vdot outer convolve correlate", V, V)
each(jnp, "matmul", CUBE, floats(5, 2))
each(jnp, "inner kron tensordot vecdot", M, M)
each(jnp, "cross", V3, V3)
for formula in ["ij,kj->ik", "ij,ij->i", "ij,kl->ikjl"]:
    case(f"einsum {formula}", functools.partial(jnp.einsum, formula), M, M)
case("einsum of three", lambda x, w: jnp.einsum("bi,ij,bj->b", x, w, x), M, floats(4, 4))
case("einsum of heads", lambda q, k: jnp.einsum("qhd,khd->hqk", q, k), CUBE, CUBE)
case("einsum of a diagonal", lambda x: jnp.einsum("ii->i", x), SQUARE)
case("batched matmul", lambda x: x[None] @ x.mT[:, None], CUBE)
case("dense layer", lambda x: x @ fixed(4, 5) + fixed(5), M)
case("matrix times vector", lambda x: fixed(4, 6) @ x, V)
case("matmul of integers", lambda x: x @ x.T, INTS)
case("convolve same", lambda x, h: jnp.convolve(x, h, "same"), SIGNAL, V3)
case("pairwise distances", lambda x: linalg.norm(x[:, None] - x, axis=-1), M)
case("other norms", lambda x: (linalg.norm(x, 1, 0), linalg.norm(x, jnp.inf, 1)), M)
each(linalg, "norm", M)
each(linalg, "inv det slogdet qr", INVERTIBLE)
each(linalg, "solve", INVERTIBLE, M)
each(linalg, "cholesky", DEFINITE)
each(linalg, "matrix_power", INVERTIBLE, n=3)
case("solve for a vector", linalg.solve, floats(4, 4, domain="invertible"), floats(4))
case("batched inv", linalg.inv, floats(3, 2, 2, domain="invertible"))
case("det of five by five", linalg.det, floats(5, 5, domain="invertible"))
each(jsp.linalg, "solve_triangular", DEFINITE, M, lower=True)
each(jsp.linalg, "lu", INVERTIBLE)
each(jsp.linalg, "expm", floats(3, 3, domain="signed unit"))
each(jsp.linalg, "block_diag", M, SQUARE)
each(jsp.linalg, "toeplitz", V3)
case("cho_solve", lambda a, b: jsp.linalg.cho_solve(jsp.linalg.cho_factor(a), b), DEFINITE, V3)
case("Kalman gain", lambda p, r: linalg.solve(p + r, p).T, DEFINITE, DEFINITE)

# Activations, attention and special functions.
each(nn, "relu relu6 sigmoid silu softplus soft_sign log_sigmoid leaky_relu elu celu selu", M)
each(nn, "gelu glu mish hard_sigmoid hard_silu hard_tanh squareplus sparse_plus", M)
each(nn, "softmax log_softmax logsumexp standardize", M)
each(nn, "one_hot", PLACES, num_classes=3)
case("exact gelu", lambda x: nn.gelu(x, approximate=False), M)
case("softmax over rows", lambda x: nn.softmax(x, 0), CUBE)
case("softmax where", lambda x, keep: nn.softmax(x, where=keep), M, MASK)
case("RMS norm", lambda x: x * lax.rsqrt(jnp.mean(x * x, -1, keepdims=True) + 1e-6) * fixed(4), M)
case("layer norm", lambda x: (x - x.mean(-1)[:, None]) / jnp.sqrt(x.var(-1)[:, None] + 1e-5), M)
case("unit length", lambda x: x / jnp.maximum(linalg.norm(x, axis=1, keepdims=True), 1e-12), M)
HEADS, ONE_HEAD = floats(1, 4, 2, 4, domain="bounded"), floats(1, 4, 1, 4, domain="bounded")
attention = nn.dot_product_attention
case("attention", attention, HEADS, HEADS, HEADS)
case("causal attention", lambda *x: attention(*x, is_causal=True), HEADS, HEADS, HEADS)
case("grouped attention", attention, HEADS, ONE_HEAD, ONE_HEAD)
case("masked attention", lambda x, m: attention(x, x, x, mask=m), HEADS, Input((4, 4), np.bool_))
each(special, "erf erfc expit ndtr log_ndtr i0e i1e", M)
each(special, "erfinv", SIGNED_UNIT)
each(special, "logit ndtri entr", UNIT)
each(special, "gammaln digamma", POSITIVE)
each(special, "gamma", UNIT)
each(special, "xlogy xlog1py rel_entr", POSITIVE, POSITIVE)
each(special, "betaln gammainc", UNIT, UNIT)
for name in ["norm", "laplace", "cauchy", "logistic"]:
    case(f"{name}.logpdf", getattr(stats, name).logpdf, M, M, POSITIVE)
case("norm.cdf", stats.norm.cdf, M)
case("beta.pdf", lambda x: stats.beta.pdf(x, 2.0, 3.0), UNIT)
case("poisson.logpmf", stats.poisson.logpmf, COUNT, POSITIVE)
case("multivariate_normal.logpdf", stats.multivariate_normal.logpdf, V3, V3, DEFINITE)

# Convolutions, pooling and images.
LINE, PICTURE, NHWC = floats(1, 2, 9), floats(1, 6, 7, 2), ("NHWC", "HWIO", "NHWC")


def conv(x, kernel=(3, 3, 2, 4), strides=(1, 1), padding="SAME", **options):
    weight = fixed(*kernel).astype(x.dtype)
    return lax.conv_general_dilated(x, weight, strides, padding, dimension_numbers=NHWC, **options)


def deconv(x, padding):
    return lax.conv_transpose(x, fixed(3, 3, 2, 4).astype(x.dtype), (2, 2), padding)


def pool(x, start=-jnp.inf, combine=lax.max, size=2, stride=2, padding="VALID", **options):
    window, strides = (1, size, size, 1), (1, stride, stride, 1)
    return lax.reduce_window(x, start, combine, window, strides, padding, **options)


for name, options in {
    "same": {},
    "valid": {"padding": "VALID"},
    "strided": {"strides": (2, 3)},
    "dilated": {"rhs_dilation": (2, 1)},
    "of an even size": {"kernel": (2, 4, 2, 3)},
    "pointwise": {"kernel": (1, 1, 2, 3)},
    "depthwise": {"kernel": (3, 3, 1, 4), "feature_group_count": 2},
    "that crops": {"padding": [(-1, 2), (0, -1)]},
    "of a dilated input": {"padding": [(2, 1), (1, 2)], "lhs_dilation": (2, 2)},
}.items():
    case(f"conv {name}", functools.partial(conv, **options), PICTURE)
for name, options in {
    "max": {},
    "overlapping max": {"size": 3, "padding": "SAME"},
    "dilated max": {"stride": 1, "window_dilation": (1, 2, 2, 1)},
    "min": {"start": jnp.inf, "combine": lax.min},
    "sum": {"start": 0.0, "combine": lax.add, "size": 3, "padding": "SAME"},
}.items():
    case(f"{name} pool", functools.partial(pool, **options), PICTURE)
case("causal conv", lambda x: lax.conv_general_dilated(x, fixed(3, 2, 3), [1], [(2, 0)]), LINE)
case("conv by an input", lambda x, w: lax.conv(x, w, [2], "SAME"), LINE, floats(3, 2, 3))
case("conv 3d", lambda x: lax.conv(x[None, None], fixed(2, 1, 2, 2, 2), [1] * 3, "SAME"), CUBE)
case("vmap of conv", jax.vmap(conv), floats(2, 1, 4, 4, 2))
case("conv_transpose same", lambda x: deconv(x, "SAME"), PICTURE)
case("conv_transpose valid", lambda x: deconv(x, "VALID"), PICTURE)
case("conv patches", lambda x: lax.conv_general_dilated_patches(x, [3], [2], "VALID"), LINE)
case("moving average", lambda x: lax.reduce_window(x, 0.0, lax.add, [4], [1], [(3, 0)]) / 4, SIGNAL)
case("pool of integers", lambda x: lax.reduce_window(x, 0, lax.add, (2, 2), (1, 1), "VALID"), INTS)
each(jsp.signal, "convolve2d correlate2d fftconvolve", PLANE, SQUARE, mode="same")
for method in ["nearest", "bilinear", "bicubic", "lanczos3"]:
    case(f"resize {method}", lambda x, how=method: image.resize(x, (1, 9, 14, 2), how), PICTURE)
case("resize down", lambda x: image.resize(x, (3, 3), "bilinear"), PLANE)
case(
    "translate",
    lambda x, t: image.scale_and_translate(x, (6, 8), (0, 1), jnp.ones(2), t, "linear"),
    PLANE,
    floats(2),
)
case(
    "map_coordinates",
    lambda x, at: jsp.ndimage.map_coordinates(x, list(at), 1),
    PLANE,
    floats(2, 5),
)
case("normalise pixels", lambda x: (x / 255 - fixed(3)) / 0.25, Input((4, 4, 3), np.uint8))

# Integers, of each width.
for dtype in [np.int8, np.uint8, np.int16, np.uint16, np.int32, np.uint32]:
    kind, X = dtype.__name__, Input((3, 4), dtype)
    case(f"{kind} arithmetic", lambda x, y: (x + y, x - y, x * y, -x, jnp.abs(x)), X, X)
    case(f"{kind} division", lambda x, y: (x // y, x % y), X, X._replace(domain="nonzero"))
    case(f"{kind} order", lambda x, y: (x < y, jnp.maximum(x, y), x.min(1), x.argmax(1)), X, X)
    case(f"{kind} bits", lambda x, y: (x & y, x | y, x ^ y, ~x), X, X)
    case(f"{kind} shifts", lambda x, n: (x << n, x >> n, x >> 3), X, X._replace(domain="shift"))
    case(f"{kind} sums", lambda x: (x.sum(1), x.cumsum(0)), X)
    case(f"{kind} from float", lambda x, dtype=dtype: (x * 255).astype(dtype), M)
    case(f"{kind} to others", lambda x: [x.astype(t) for t in ("f4", "i4", "i1", "u2", "?")], X)
each(lax, "div rem", INTS, DIVISORS)
each(lax, "population_count clz", INTS)
each(lax, "shift_right_logical", INTS, ints(3, 4, domain="shift"))
each(jnp, "gcd", PLACES, PLACES)  # JAX never returns from the lowest int32.
each(jnp, "packbits", MASK)
each(jnp, "unpackbits", Input((3,), np.uint8))
case("integer sign, clip and power", lambda x: (jnp.sign(x), jnp.clip(x, -3, 9), x**2), INTS)
case("true division of integers", operator.truediv, INTS, DIVISORS)
case("hash", lambda x: (x ^ (x >> 16)) * np.uint32(0x85EBCA6B), Input((6,), np.uint32))
case("bits of a float", lambda x: lax.bitcast_convert_type(x, jnp.int32), M)
case("unpack nibbles", lambda x: jnp.stack([x & 15, x >> 4], -1) - 8.0, Input((6,), np.uint8))
case("PCM samples", lambda x: jnp.clip(jnp.round(x * 32767), -32768, 32767).astype("i2"), M)
BYTES = Input((6, 4), np.int8)
case(
    "int8 cache", lambda c, v, i: c.at[i].set(jnp.round(v * 20).astype("i1")), BYTES, floats(4), AT
)
case("int8 weights", lambda x: x @ ((fixed(4, 5) * 50).astype("i1") * jnp.asarray(fixed(5))), M)
case("int8 product", lambda x: jnp.matmul(x, x.T, preferred_element_type=jnp.int32), BYTES)

# Narrow floats.
for dtype in [HALF, BRAIN]:
    kind, X = dtype.__name__, Input((3, 4), dtype, "bounded")
    case(f"{kind} round trip", lambda x, dtype=dtype: x.astype(dtype).astype("f4"), M)
    case(f"{kind} arithmetic", lambda x, y: x * y + 1, X, X)
    case(f"{kind} weights", lambda x, dtype=dtype: x @ fixed(4, 5).astype(dtype), M)
    case(f"{kind} layer", lambda x: nn.gelu(x @ fixed(4, 5).astype(x.dtype)), X)
    case(f"{kind} softmax and mean", lambda x: (nn.softmax(x), x.mean(1), x.argmax(1)), X)
    case(
        f"{kind} attention",
        lambda x: attention(x, x, x, is_causal=True),
        HEADS._replace(dtype=dtype),
    )
    case(f"{kind} conv", conv, PICTURE._replace(dtype=dtype))
    case(f"{kind} conv_transpose", lambda x: deconv(x, "SAME"), PICTURE._replace(dtype=dtype))
    case(f"{kind} cache", lambda c, v, i: c.at[i].set(v.astype(c.dtype)), X, floats(4), AT)
case("reduce_precision", lambda x: lax.reduce_precision(x, 5, 10), M)


# Complex numbers and Fourier transforms.
def parts(fn):
    """`fn`, with its complex result as real and imaginary parts."""
    return lambda *arrays: (jnp.real(z := fn(*arrays)), jnp.imag(z))


for name in ["fft", "ifft", "rfft", "fft2", "rfft2", "fftn"]:
    case(f"fft.{name}", parts(getattr(fft, name)), PLANE)
for name, fn in {
    "product": lambda z: z * (z + 1j).conj(),
    "quotient": lambda z: z / (z * z.conj() + 1 + 2j),
    "exp": jnp.exp,
    "log": lambda z: jnp.log(z + 30),
    "sqrt": lambda z: jnp.sqrt(z + 30),
    "power": lambda z: z**3,
    "matmul": lambda z: z @ z.conj().T,
    "sum": lambda z: z.sum(0) + z.cumsum(1).mean(0),
    "where": lambda z: jnp.where(z.real > 0, z, 0),
    "slices": lambda z: jnp.concatenate([z[1:], z[:1]]).at[0, 1].set(1j),
    "fft": lambda z: fft.fft(z, axis=0),
    "scan": lambda z: lax.scan(lambda s, x: ((0.6 + 0.7j) * s + x,) * 2, z[0], z)[1],
}.items():
    case(f"complex {name}", parts(lambda x, y, fn=fn: fn(x + 1j * y)), BOUNDED, BOUNDED)
case("magnitude and phase", lambda x, y: (jnp.abs(z := lax.complex(x, y)), jnp.angle(z)), M, M)
case("from polar", parts(lambda r, phase: r * jnp.exp(1j * phase)), M, BOUNDED)
case("rfft of an odd length", parts(lambda x: fft.rfft(x, 21, norm="ortho")), SIGNAL)
case("rfft of 512", lambda x: jnp.abs(fft.rfft(x * jnp.hanning(512))), floats(512))
case("log power spectrum", lambda x: jnp.log(jnp.abs(fft.rfft(x)) ** 2 + 1e-3), SIGNAL)
case("filter by irfft", lambda x: fft.irfft(fft.rfft(x) * fixed(9)), SIGNAL)
case("irfft of an odd length", lambda x, y: fft.irfft(x + 1j * y, 7), M, M)
case("irfft2", lambda x: fft.irfft2(fft.rfft2(x) * 0.5j), PLANE)
case("fftshift", lambda x: fft.fftshift(x) * fft.fftfreq(16), SIGNAL)
case("stft", parts(lambda x: jsp.signal.stft(x, nperseg=8)[2]), SIGNAL)
each(jsp.fft, "dct idct", M, norm="ortho")


# Control flow.
def halve_until_small(x):
    return lax.while_loop(lambda c: jnp.abs(c[0]) > 0.3, lambda c: (c[0] / 2, c[1] + 1), (x, 0))


def through_a_ref(x, i):
    ref = jax.new_ref(x)
    ref[0] += 1.0
    ref[i] = 2 * ref[1]
    return ref[...]


def rnn(h, x):
    h = jnp.tanh(h @ fixed(4, 4) + x)
    return h, h


@jax.custom_vjp
def straight_through(x):
    return jnp.round(x)


straight_through.defvjp(lambda x: (jnp.round(x), None), lambda _, g: (g,))

case("scan", lambda xs: lax.scan(lambda s, x: (0.5 * s + x, s), 0.0, xs), V)
case("scan of an RNN", lambda xs: lax.scan(rnn, jnp.zeros(4), xs), M)
case("scan in reverse", lambda xs: lax.scan(rnn, xs[0], xs, reverse=True, unroll=2), M)
case("scan with no inputs", lambda x: lax.scan(lambda s, _: (-s, s), x, length=3), V)
case("scan with a counter", lambda xs: lax.scan(lambda n, x: (n + (x > 0), n), 0, xs), V)
case("scan with a flag", lambda xs: lax.scan(lambda on, x: (on | (x > 1), on), False, xs), V)
case(
    "scan over layers",
    lambda x: lax.scan(lambda h, w: (jnp.tanh(h @ w), None), x, fixed(3, 4, 4))[0],
    M,
)
case(
    "scan in a scan",
    lambda xs: lax.scan(lambda h, x: lax.scan(rnn, h, x), xs[0, 0], xs),
    floats(2, 3, 4),
)
case(
    "cond in a scan",
    lambda xs: lax.scan(lambda s, x: (lax.cond(x > 0, jnp.add, jnp.minimum, s, x), s), 0.0, xs),
    V,
)
case("vmap of scan", jax.vmap(lambda xs: lax.scan(rnn, xs[0], xs)[1]), floats(2, 3, 4))
case(
    "associative_scan",
    lambda a, b: lax.associative_scan(lambda p, q: (p[0] * q[0], q[0] * p[1] + q[1]), (a, b)),
    UNIT,
    M,
)
case("map", lambda xs: lax.map(nn.softmax, xs), M)
case("map in batches", lambda xs: lax.map(jnp.tanh, xs, batch_size=2), M)
case("cond", lambda p, x: lax.cond(p, lambda: x * x, lambda: x), FLAG, V)
case("cond with constants", lambda p: lax.cond(p, lambda: (1.0, 2), lambda: (0.0, 3)), FLAG)
case(
    "cond in a cond",
    lambda x: lax.cond(x[0] > 0, lambda: lax.cond(x[1] > 0, jnp.abs, jnp.tanh, x), lambda: -x),
    V,
)
case("vmap of cond", jax.vmap(lambda x: lax.cond(x > 0, jnp.sqrt, jnp.negative, x)), V)
case("switch", lambda i, x: lax.switch(i, [jnp.tanh, jnp.abs, jnp.square], x), AT, V)
case("while_loop", halve_until_small, S)
case("vmap of while_loop", jax.vmap(halve_until_small), V)
case(
    "while_loop in a cond",
    lambda p, x: lax.cond(p, halve_until_small, lambda x: (x, 0), x),
    FLAG,
    S,
)
case("fori_loop", lambda x: lax.fori_loop(0, 3, lambda i, a: a.at[i].add(a[i + 1]), x), V)
case("fori_loop to an input", lambda n, x: lax.fori_loop(0, n, lambda i, a: a + i * x, x), COUNT, V)
case("Newton's root", lambda x: lax.fori_loop(0, 8, lambda _, r: (r + x / r) / 2, x), POSITIVE)
case("checkpoint and jit", jax.checkpoint(lambda x: jax.jit(jnp.tanh)(x) * x), M)
case("apply_along_axis", lambda x: jnp.apply_along_axis(jnp.sort, 0, x), M)
case("new_ref", through_a_ref, V, LABELS._replace(shape=()))


# Derivatives.
def gradient(fn):
    """The gradient, by the first argument, of a weighted sum of what `fn` gives."""
    return jax.grad(lambda *arrays: jnp.sum((y := fn(*arrays)) * fixed(*y.shape)))


for name in ["relu", "gelu", "silu", "softplus", "softmax", "log_softmax", "standardize"]:
    case(f"grad of {name}", gradient(getattr(nn, name)), BOUNDED)
for name, (fn, *inputs) in {
    "a dense layer": (lambda w, x: jnp.tanh(x @ w), floats(4, 2), M),
    "abs and clip": (lambda x: jnp.abs(x) + jnp.clip(x, -0.5, 1), M),
    "max": (lambda x: x.max(1), M),
    "prod": (lambda x: x.prod(1), SIGNED_UNIT),
    "cumsum": (lambda x: x.cumsum(1), M),
    "sort": (jnp.sort, M),
    "top_k": (lambda x: lax.top_k(x, 2)[0], M),
    "an embedding": (operator.getitem, M, PLACES),
    "slices": (lambda x, i: x[::2] * lax.dynamic_slice(x, (i,), (3,)), V, AT),
    "conv": (lambda x: conv(x, strides=(2, 2)), PICTURE),
    "a kernel": (lambda w, x: lax.conv(x, w, [2], "SAME"), floats(3, 2, 3), LINE),
    "a depthwise kernel": (
        lambda w, x: lax.conv_general_dilated(x, w, [1], "SAME", feature_group_count=2),
        floats(2, 1, 3),
        LINE,
    ),
    "max pooling": (pool, PICTURE),
    "overlapping max pooling": (lambda x: pool(x, size=3, padding="SAME"), PICTURE),
    "average pooling": (lambda x: pool(x, 0.0, lax.add) / 4, PICTURE),
    "resize": (lambda x: image.resize(x, (6, 8), "bilinear"), M),
    "attention": (lambda x: attention(x, x, x, is_causal=True), HEADS),
    "scan": (lambda xs: lax.scan(rnn, jnp.zeros(4), xs)[1], M),
    "cond": (lambda x, p: lax.cond(p, jnp.tanh, jnp.square, x), V, FLAG),
    "solve": (linalg.solve, INVERTIBLE, V3),
    "a spectrum": (lambda x: jnp.abs(fft.rfft(x) + 1j) ** 2, SIGNAL),
    "a custom rule": (straight_through, M),
}.items():
    case(f"grad of {name}", gradient(fn), *inputs)
case("jvp", lambda x, t: jax.jvp(nn.softmax, (x,), (t,)), V, V)
case("jacfwd", jax.jacfwd(lambda x: jnp.tanh(fixed(2, 3) @ x)), V3)
case("hessian", jax.hessian(nn.logsumexp), V3)


# Random numbers.
def seeded(name, fn, *inputs):
    case(f"random.{name}", lambda seed, *arrays: fn(random.key(seed), *arrays), SEED, *inputs)


for name in ["uniform", "normal", "bits", "gumbel", "exponential", "laplace", "rademacher"]:
    seeded(name, functools.partial(getattr(random, name), shape=(3, 5)))
seeded("split", lambda key: random.key_data(random.split(key, 3)))
seeded("fold_in", lambda key, n: random.uniform(random.fold_in(key, n)), COUNT)
seeded("bernoulli", lambda key, x: jnp.where(random.bernoulli(key, 0.8, x.shape), x / 0.8, 0), M)
seeded("randint", lambda key: random.randint(key, (6,), -3, 1000))
seeded("categorical", random.categorical, M)
seeded("choice", lambda key, x: random.choice(key, 6, (2,), p=nn.softmax(x)), V)
seeded("choice without replacement", lambda key, x: random.choice(key, x, (3,), False), V)
seeded("permutation", random.permutation, V)
seeded("truncated_normal", lambda key: random.truncated_normal(key, -2, 2, (6,)))
seeded("multivariate_normal", random.multivariate_normal, V3, DEFINITE)
seeded("gamma", lambda key: random.gamma(key, 2.0, (3,)))
seeded("poisson", lambda key: random.poisson(key, 3.0, (3,)))
seeded("uniform in float16", lambda key: random.uniform(key, (6,), HALF))
seeded("under vmap", lambda key: jax.vmap(random.normal)(random.split(key, 4)))
seeded(
    "in a scan",
    lambda key: lax.scan(lambda k, _: (random.split(k)[0], random.uniform(k)), key, length=3)[1],
)
case("random.PRNGKey", lambda seed: random.normal(random.PRNGKey(seed), (4,)), SEED)


# optax.
def two_updates(optimiser, weights, gradients):
    state = optimiser.init(weights)
    for _ in range(2):
        updates, state = optimiser.update(gradients, state, weights)
        weights = optax.apply_updates(weights, updates)
    return weights


for name in ["adam", "adamw", "adagrad", "rmsprop", "lion", "lamb", "adafactor"]:
    case(f"optax.{name}", functools.partial(two_updates, getattr(optax, name)(0.01)), M, M)
CLIPPED_SGD = optax.chain(optax.clip_by_global_norm(1.0), optax.sgd(0.1, momentum=0.9))
case("optax.sgd, clipped", functools.partial(two_updates, CLIPPED_SGD), M, M)
case("optax schedule", optax.warmup_cosine_decay_schedule(0.0, 0.1, 2, 6), COUNT)
each(optax, "softmax_cross_entropy sigmoid_binary_cross_entropy", M, UNIT)
each(optax, "softmax_cross_entropy_with_integer_labels", M, LABELS)
each(optax, "huber_loss cosine_similarity", NONZERO, NONZERO)


# Equinox.
def layer(name, build, *inputs, call=operator.call):
    """A case for the layer `build(key=...)`, which is made on first use."""

    @functools.cache
    def built():
        with jax.ensure_compile_time_eval():
            return build(key=random.key(0))

    case(f"eqx.{name}", lambda *arrays: call(built(), *arrays), *inputs)


def keyed(kind, *sizes, **options):
    return functools.partial(getattr(eqx.nn, kind), *sizes, **options)


def plain(kind, *sizes, **options):
    return lambda key: keyed(kind, *sizes, **options)()


def loss_gradient(model, x):
    return jax.tree.leaves(eqx.filter_grad(lambda model: jnp.mean(model(x) ** 2))(model))


def batch_norm(made, x):
    model, state = made
    return jax.vmap(model, (0, None), (0, None), axis_name="batch")(x, state)[0]


CHANNELS, SEQUENCE = floats(2, 6, 6), floats(2, 9)
layer("Linear", keyed("Linear", 6, 3), V)
layer("MLP", keyed("MLP", 4, 2, 8, 2), M, call=lambda model, x: jax.vmap(model)(x))
layer("Embedding", keyed("Embedding", 5, 4), AT)
layer("Conv1d", keyed("Conv1d", 2, 3, 3, dilation=2, padding=2), SEQUENCE)
layer("Conv2d", keyed("Conv2d", 2, 4, 3, 2, 1, groups=2), CHANNELS)
layer("Conv2d, circular", keyed("Conv2d", 2, 3, 3, padding=1, padding_mode="CIRCULAR"), CHANNELS)
layer("ConvTranspose1d", keyed("ConvTranspose1d", 2, 3, 4, 2, 1), SEQUENCE)
layer("ConvTranspose2d", keyed("ConvTranspose2d", 2, 3, 3, 2, 1, 1), CHANNELS)
layer(
    "ConvTranspose2d in float16",
    keyed("ConvTranspose2d", 2, 3, 3, 2, dtype=HALF),
    CHANNELS._replace(dtype=HALF),
)
layer("MaxPool1d", plain("MaxPool1d", 2, 2, use_ceil=True), SEQUENCE)
layer("MaxPool2d", plain("MaxPool2d", 3, 2, 1), CHANNELS)
layer("AvgPool2d", plain("AvgPool2d", 2, 2), CHANNELS)
layer("AdaptiveAvgPool2d", plain("AdaptiveAvgPool2d", 4), CHANNELS)
layer("LayerNorm", plain("LayerNorm", 6), V)
layer("RMSNorm", plain("RMSNorm", 6), V)
layer("GroupNorm", plain("GroupNorm", 2, 2), CHANNELS)
layer(
    "BatchNorm",
    lambda key: eqx.nn.make_with_state(eqx.nn.BatchNorm)(4, "batch", mode="batch"),
    M,
    call=batch_norm,
)
layer("PReLU", plain("PReLU"), V)
layer("Dropout", plain("Dropout"), V, SEED, call=lambda model, x, n: model(x, key=random.key(n)))
layer("GRUCell", keyed("GRUCell", 6, 3), V, V3)
layer("LSTMCell", keyed("LSTMCell", 6, 3), V, V3, V3, call=lambda cell, x, *state: cell(x, state))
layer(
    "MultiheadAttention",
    keyed("MultiheadAttention", 2, 4),
    BOUNDED,
    BOUNDED,
    BOUNDED,
    Input((3, 3), np.bool_),
)
layer("RotaryPositionalEmbedding", plain("RotaryPositionalEmbedding", 4), M)
layer("grad of MLP", keyed("MLP", 6, 2, 8, 1), V, call=loss_gradient)
layer("grad of Conv2d", keyed("Conv2d", 2, 3, 3), CHANNELS, call=loss_gradient)

# These have no counterpart on a device, so each must be refused with the user's line.
LIKE_V = jax.ShapeDtypeStruct((6,), np.float32)
REFUSED: dict[str, Case] = {
    "svd": Case(lambda x: linalg.svd(x, compute_uv=False), (M,)),
    "pinv": Case(lambda x: linalg.pinv(x), (M,)),
    "eigh": Case(lambda x: linalg.eigh(x)[0], (DEFINITE,)),
    "eigvals": Case(lambda x: linalg.eigvals(x).real, (SQUARE,)),
    "pure_callback": Case(lambda x: jax.pure_callback(np.sin, LIKE_V, x), (V,)),
    "io_callback": Case(lambda x: io_callback(np.sin, LIKE_V, x), (V,)),
}
