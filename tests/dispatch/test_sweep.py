"""`jax.numpy` and `jax.lax` give the same numbers on a wrapped array as on a bare one."""

import jax
import jax.numpy as jnp
import jax.scipy as jsp
import pytest
from dispatch.support import Sticky, Wrapper, bare, normal
from jax import lax
from support import assert_close

import quax

A, B = jnp.abs(normal(0, 3, 3)) / 4 + 0.1 + jnp.eye(3) / 4, normal(1, 3, 3)
V, W = normal(2, 3), normal(3, 3)
INTS = jnp.array([2, 0, 1])

BY_NAME = [
    (jnp, (A,), "abs arccos arcsinh arctanh cbrt ceil cos cosh exp exp2 expm1 floor log log1p"),
    (jnp, (A,), "negative reciprocal rint sign sinc sqrt square tan tanh isnan isfinite signbit"),
    (jnp, (B,), "sum prod mean std var max min argmax argmin median any cumsum cumprod ptp"),
    (jnp, (B,), "ravel transpose flip sort argsort tril diag trace diff nan_to_num array copy"),
    (jnp, (B,), "nansum frexp modf gradient cov unstack rot90 count_nonzero"),
    (jnp, (A, B), "add subtract multiply divide power maximum arctan2 hypot logaddexp remainder"),
    (jnp, (A, B), "floor_divide copysign equal less isclose matmul tensordot kron append divmod"),
    (jnp, (V, W), "dot vdot outer cross convolve polyval meshgrid searchsorted isin"),
    (jnp, (INTS, INTS), "bitwise_and bitwise_xor left_shift gcd take"),
    (jnp.linalg, (A,), "norm det slogdet inv qr svd eigh pinv"),
    (jnp.linalg, (A, B), "solve"),
    (jnp.fft, (B,), "fft rfft2"),
    (jax.nn, (B,), "relu gelu silu softplus softmax log_softmax logsumexp"),
    (jsp.special, (A,), "erf gammaln logit"),
    (lax, (A,), "rsqrt logistic digamma erf_inv stop_gradient cummax cumlogsumexp"),
    (lax, (A,), "optimization_barrier"),
    (lax, (A, B), "nextafter complex rem dot"),
    (lax, (INTS,), "population_count clz"),
]
CASES = {
    f"{module.__name__}.{name}": (getattr(module, name), args)
    for module, args, names in BY_NAME
    for name in names.split()
} | {
    "where": (lambda a, b: jnp.where(a > b, a, 0), (A, B)),
    "clip": (lambda b: jnp.clip(b, -0.5, 0.5), (B,)),
    "einsum": (lambda a, b, v: jnp.einsum("ij,jk,k->i", a, b, v), (A, B, V)),
    "concatenate": (lambda a: jnp.concatenate([B, a, B]), (A,)),
    "stack": (lambda a, b: jnp.stack([a, b], 1), (A, B)),
    "split": (lambda a: jnp.split(a, 3), (A,)),
    "tile": (lambda a: jnp.tile(a, (2, 1)), (A,)),
    "repeat": (lambda v: jnp.repeat(v, 2), (V,)),
    "roll": (lambda v: jnp.roll(v, 1), (V,)),
    "pad": (lambda a: jnp.pad(a, 1, mode="reflect"), (A,)),
    "astype": (lambda a: (a * 9).astype(jnp.int8), (A,)),
    "asarray": (lambda a: jnp.asarray([a[0], V]), (A,)),
    "index": (lambda a, i: (a[1], a[::-1, None], a[i, i], a[i[0]]), (A, INTS)),
    "update": (lambda a, i, v: a.at[i, 0].add(v).at[1].set(v), (A, INTS, V)),
    "iterate": (lambda a: [row * 2 for row in a], (A,)),
    "interp": (lambda v: jnp.interp(v, jnp.arange(3.0), v), (V,)),
    "unique": (lambda i: jnp.unique(i, size=2), (INTS,)),
    "nonzero": (lambda i: jnp.nonzero(i, size=2), (INTS,)),
    "ldexp": (jnp.ldexp, (V, INTS)),
    "digitize": (lambda v: jnp.digitize(v, jnp.arange(-1.0, 2)), (V,)),
    "top_k": (lambda b: lax.top_k(b, 2), (B,)),
    "bitcast": (lambda v: lax.bitcast_convert_type(v, jnp.int32), (V,)),
    "conv": (lambda a, b: lax.conv(a[None, None], b[None, None], (1, 1), "SAME"), (A, B)),
    "reduce": (lambda a: lax.reduce(a, 0.0, lambda x, y: x + y + x * y, (0,)), (A,)),
    "window": (lambda b: lax.reduce_window(b, -jnp.inf, lax.max, (2, 2), (1, 1), "VALID"), (B,)),
    "associative_scan": (lambda v: lax.associative_scan(jnp.add, v), (V,)),
    "map": (lambda b: lax.map(jnp.sum, b), (B,)),
    "switch": (lambda i, v: lax.switch(i[2], [jnp.sin, jnp.cos, jnp.tan], v), (INTS, V)),
    "piecewise": (lambda v: jnp.piecewise(v, [v < 0, v > 1], [jnp.sin, 1.0, jnp.cos]), (V,)),
    "device_put": (jax.device_put, (V,)),
    "random": (lambda v: v + jax.random.normal(jax.random.key(0), (3,)), (V,)),
    "callback": (lambda v: jax.pure_callback(lambda x: x * 2, V, v), (V,)),
}


@pytest.mark.parametrize("name", CASES)
def test_wrapped_matches_plain(name):
    fn, args = CASES[name]

    # One compilation for all three keeps the sweep quick.
    @jax.jit
    def run(*args):
        return fn(*args), [quax.quaxify(fn)(*map(cls, args)) for cls in (Wrapper, Sticky)]

    expected, results = run(*args)
    for result in results:
        assert_close(bare(result), expected)
    assert isinstance(jax.tree.leaves(results[1], lambda x: isinstance(x, Sticky))[0], Sticky)


@pytest.mark.usefixtures("no_leak_check")
@pytest.mark.parametrize("name", list(CASES)[::6])
def test_wrapped_matches_plain_eagerly(name):
    fn, args = CASES[name]
    assert_close(bare(quax.quaxify(fn)(*map(Sticky, args))), fn(*args))
