"""Random stateful programs, each with its hand-threaded twin, for any target to be tested on.

python -m export.generated [--target coreml] [--count 300]
"""

import argparse
import importlib
import tempfile
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from export.sweep import SUFFIXES, mismatch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from jax import lax

from axnt import implicit, managed, restores

SIZE = 6
W = np.random.default_rng(0).normal(0, 0.4, (SIZE, SIZE)).astype(np.float32)

# Each maps a vector and an index to a vector. None jumps at a float that rounding could move.
PURE = {
    "linear": lambda x, i: x @ W + W[0],
    "gelu": lambda x, i: jax.nn.gelu(x),
    "softmax": lambda x, i: jax.nn.softmax(jnp.where(jnp.arange(SIZE) <= i, x, -1e9)),
    "norm": lambda x, i: x * lax.rsqrt(jnp.mean(x * x) + 0.1),
    "sort": lambda x, i: jnp.sort(x),
    "cumsum": lambda x, i: jnp.cumsum(x) / 2,
    "roll": lambda x, i: jnp.roll(x, i),
    "pick": lambda x, i: x - x[i] / 2,
    "set": lambda x, i: x.at[i].set(1.0),
    "add at": lambda x, i: x.at[jnp.array([i, 2, i + 1])].add(x[:3]),
    "window": lambda x, i: jnp.tile(lax.dynamic_slice(x, [i], [3]), 2),
    "rotate": lambda x, i: x * jnp.cos(i * jnp.linspace(0.01, 1, SIZE)),
    "floor": lambda x, i: jnp.log(jnp.maximum(x * x + 0.5, 1e-10)),
    "spectrum": lambda x, i: jnp.fft.irfft(jnp.fft.rfft(x) * jnp.arange(4) / 2),
    "bits": lambda x, i: x + ((i ^ (i >> 1)) & 3),
    "solve": lambda x, i: jnp.linalg.solve(W + 3 * np.eye(SIZE) + jnp.diag(jnp.tanh(x)), x),
    "convolve": lambda x, i: jnp.convolve(x, W[1, :3], "same"),
}


def _cache(state, x, i):
    state = state.at[i].set(jnp.tile(x, 30))
    return state, x + state[:, :SIZE].mean(0)


def _noise(key, x, i):
    key, draw = jax.random.split(key)
    return key, x + jax.random.uniform(draw, x.shape)


# A default, and a hand-threaded step.
STATEFUL = {
    "average": (np.ones(SIZE, np.float32), lambda s, x, i: (0.9 * s + 0.1 * x, x - s)),
    "count": (np.int32(-2), lambda s, x, i: (s + i, x + s % 3)),
    "delay": (np.zeros(SIZE, np.float32), lambda s, x, i: (x, s)),
    "peak": (np.float32(-np.inf), lambda s, x, i: (jnp.maximum(s, x.max()), x + jnp.tanh(s))),
    "toggle": (np.True_, lambda s, x, i: (s ^ (i > 0), jnp.where(s, x, -x))),
    "cache": (np.zeros((8, 30 * SIZE), np.float32), _cache),
    "noise": (jax.random.key(1), _noise),
}

LEAVES = st.sampled_from([*PURE, *STATEFUL])
PROGRAMS = st.recursive(
    LEAVES,
    lambda parts: st.one_of(
        st.tuples(st.sampled_from(["then", "cond"]), parts, parts),
        st.tuples(st.sampled_from(["short scan", "long scan", "while", "vmap"]), parts),
    ),
    max_leaves=4,
)


def _compose(kind, first, second, state, x, i):
    """`first` and `second` are steps. With axnt, their state is None."""
    if kind == "then":
        one, x = first(state[0], x, i)
        two, x = second(state[1], x, i + 1)
        return (one, two), x
    if kind == "cond":
        arms = [lambda: _compose("then", first, _skip, state, x, i)]
        arms += [lambda: _compose("then", _skip, second, state, x, i - 1)]
        return lax.cond(i % 2 == 0, *arms)

    def turn(n, carry):
        one, y = first(carry[0], carry[1], i + n)
        return one, jnp.tanh(y) / 2

    if kind == "while":
        one, x = lax.fori_loop(0, i % 3, turn, (state[0], x))
        return (one, state[1]), x
    steps = jnp.arange(2 if kind == "short scan" else 35)
    (one, x), ys = lax.scan(lambda c, n: (turn(n, c), c[1]), (state[0], x), steps)
    return (one, state[1]), x + ys.mean(0)


def _skip(state, x, i):
    return state, x


def _block(default, threaded):
    @restores(held=default)
    def block(x, i):
        global held
        held, y = threaded(held, x, i)
        return y

    return block


def build(program):
    """The program's default state, its hand-threaded step, and its function for axnt."""
    if program in PURE:
        return None, lambda state, x, i: (state, PURE[program](x, i)), PURE[program]
    if program in STATEFUL:
        return *STATEFUL[program], _block(*STATEFUL[program])
    kind, *parts = program
    built = [build(part) for part in parts] + [(None, _skip, lambda x, i: x)]
    (default, first, first_fn), (other, second, second_fn) = built[:2]
    if kind == "vmap":
        if default is not None and jax.tree.leaves(default):
            return default, first, first_fn

        def mapped(x, i):
            lanes = jnp.stack([x, -x]), jnp.stack([i, i + 1])
            return jax.vmap(lambda x, i: first(default, x, i)[1])(*lanes).mean(0)

        return None, lambda state, x, i: (state, mapped(x, i)), mapped

    def child(name, fn):
        step = managed(name)(implicit(fn))
        return lambda _, x, i: (None, step(..., x, i))

    steps = child("a", first_fn), child("b", second_fn)
    return (
        (default, other),
        lambda state, x, i: _compose(kind, first, second, state, x, i),
        lambda x, i: _compose(kind, *steps, (None, None), x, i)[1],
    )


def check(program, precision, target, path):
    """Runs the package and the hand-threaded program on inputs unlike the example."""
    state, threaded, fn = build(program)
    # Under a branch axnt folds the branch's name into a key, so it is threaded by hand there.
    is_pure = "noise" in str(program)
    step = (
        (lambda state, x, i: threaded(state, x, i)) if is_pure else implicit(lambda x, i: fn(x, i))
    )
    options = {"path": path, "precision": precision, "state": state if is_pure else None}
    target.export(step, W[2], np.int32(1), **options)
    model, threaded = target.load(path), jax.jit(threaded)
    for x, i in [(0 * W[0], 0), (-abs(W[1]), -2), (np.round(W[3]), 5), (3 * W[4], 2047), (W[5], 3)]:
        state, expected = threaded(state, x, np.int32(i))
        actual = model.predict({"x": x, "i": i})["output"]
        assert mismatch(actual, expected, precision is not None) is None, (program, x, i)


def run(count, target, path):
    """Checks `count` programs, the same ones each time, and gives the distinct ones."""
    seen = set()

    @settings(
        max_examples=count,
        derandomize=True,
        database=None,
        deadline=None,
        suppress_health_check=list(HealthCheck),
    )
    @given(PROGRAMS, PROGRAMS, st.sampled_from([None, "float16"]))
    def each(first, second, precision):
        check(program := ("then", first, second), precision, target, path)
        seen.add((program, precision))
        jax.clear_caches()

    each()
    return seen


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--target", choices=SUFFIXES, default="coreml")
    parser.add_argument("--count", type=int, default=300)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        target = importlib.import_module(f"axnt.{args.target}")
        seen = run(args.count, target, Path(folder, "program" + SUFFIXES[args.target]))
    print(f"{len(seen)} distinct programs agree with hand threading on jax {jax.__version__}")
