"""Random nestings of blocks, children and transforms, against the hand-threaded program.

Set AXNT_PROGRAMS to try more of them, and pass `-s` to see the counts.
"""

import collections
import itertools
import os

import jax
import jax.numpy as jnp
import pytest
from hypothesis import HealthCheck, given, seed, settings
from hypothesis import strategies as st
from jax import lax
from support import assert_close

from axnt import implicit, in_order, init, managed, next_key, reseed, restores, resume

PROGRAMS = int(os.environ.get("AXNT_PROGRAMS", "30"))
STEPS = jnp.array([0.3, -0.7])

UNARY = ["scan", "fori", "while", "map", "checkpoint", "grad", "jvp", "vmap", "pmean"]
UNARY += ["flat", "branch", "jitted_flat", "jitted_branch", "streams"]
UNARY += ["in_order", "in_order", "per_iteration", "per_iteration", "init"]
BINARY = ["sequence", "cond", "switch", "same_arms"]


def trees(depth):
    leaf = st.tuples(st.sampled_from(["block", "block", "counter", "pure", "noise"]))
    if depth == 0:
        return leaf
    inner = st.deferred(lambda: trees(depth - 1))
    unary = st.tuples(st.sampled_from(UNARY), inner)
    return st.one_of(unary, st.tuples(st.sampled_from(BINARY), inner, inner), unary, leaf)


def mix(h, x):
    h = jnp.tanh(0.8 * h + x)
    return h, h * jnp.cos(x)


def count(n, x):
    return n + 1, jnp.sin(x * (1 + 0.1 * n))


def make_block(key, update):
    namespace = {"update": update}
    exec(f"def block(x):\n global {key}\n {key}, y = update({key}, x)\n return y", namespace)
    return restores(**{key: 0.5})(namespace["block"])


def transform(kind, f, g=None):
    """Wraps functions of `(state, x) -> (state, y)`. With axnt, that state is None."""

    def loop(carry, step):
        return f(carry[0], carry[1] + step), None

    def derivative(s, x):
        (y, s), slope = jax.value_and_grad(lambda x: f(s, x)[::-1], has_aux=True)(x)
        return s, y + 0.3 * jnp.tanh(slope)

    def forward(s, x):
        y, slope, s = jax.jvp(lambda x: f(s, x)[::-1], (x,), (jnp.ones_like(x),), has_aux=True)
        return s, y + 0.3 * jnp.tanh(slope)

    def mapped(s, x, reduce):
        s, ys = jax.vmap(lambda x: f(s, reduce(x)), out_axes=(None, 0), axis_name=f)(x + STEPS)
        return s, ys.mean()

    def sequential_map(s, x):
        if s is None:
            return None, lax.map(lambda x: f(None, x)[1], x + STEPS).mean()
        s, ys = lax.scan(f, s, x + STEPS)
        return s, ys.mean()

    return {
        "scan": lambda s, x: lax.scan(loop, (s, x), STEPS)[0],
        "fori": lambda s, x: lax.fori_loop(0, 2, lambda i, c: f(*c), (s, x)),
        "while": lambda s, x: lax.while_loop(
            lambda c: c[0] < jnp.where(x > 0, 2, 0), lambda c: (c[0] + 1, f(*c[1])), (0, (s, x))
        )[1],
        "map": sequential_map,
        "checkpoint": jax.checkpoint(f),
        "grad": derivative,
        "jvp": forward,
        "vmap": lambda s, x: mapped(s, x, lambda x: x),
        "pmean": lambda s, x: mapped(s, x, lambda x: lax.pmean(x, f)),
        "sequence": lambda s, x: g(*f(s, x)),
        "cond": lambda s, x: lax.cond(x > 0.1, f, g, s, x),
        "switch": lambda s, x: lax.switch((3 * x).astype(int), [f, g, lambda *a: a], s, x),
        "same_arms": lambda s, x: lax.cond(x > 0.1, f, lambda s, x: f(s, -x), s, x),
    }[kind]


def noise(name):
    def by_hand(s, x):
        stream, key = jax.random.split(s[name]["next_key"])
        return {**s, name: {"next_key": stream}}, x + jax.random.uniform(key)

    child = managed(name)(implicit(lambda x: x + jax.random.uniform(next_key())))
    return lambda s, x: (s, child(..., x)), by_hand, {name: {"next_key": jax.random.key(0)}}


def has_hand_threaded_twin(tree, is_mapped=False):
    """Under `vmap` each lane draws its own keys, which test_random.py checks."""
    kind, *children = tree
    is_mapped = is_mapped or kind in ("vmap", "pmean")
    draws_lanes = kind == "noise" and is_mapped
    return not draws_lanes and all(has_hand_threaded_twin(each, is_mapped) for each in children)


def is_float(x):
    return jnp.issubdtype(x.dtype, jnp.floating)


def damped(step):
    return lambda s, x: step(jax.tree.map(lambda h: 0.9 * h if is_float(h) else h, s), x)


def build(tree, names):
    """Gives the axnt function, the hand-threaded one, and the latter's initial state."""
    kind, *children = tree
    name = f"k{next(names):03}"
    if kind == "pure":
        return (lambda s, x: (s, jnp.sin(x)),) * 2 + ({},)
    if kind == "noise":
        return noise(name)
    if not children:
        update = mix if kind == "block" else count
        block = make_block(name, update)

        def by_hand(s, x):
            value, y = update(s[name], x)
            return {**s, name: value}, y

        return lambda s, x: (s, block(x)), by_hand, {name: jnp.float32(0.5)}
    ours, theirs, starts = zip(*(build(child, names) for child in children))
    start = starts[0] if kind == "same_arms" else dict(collections.ChainMap(*starts))
    if kind in UNARY[:9] + BINARY:
        return transform(kind, *ours), transform(kind, *theirs), start
    if kind == "in_order":
        twice = in_order(transform("sequence", ours[0], transform("checkpoint", ours[0])))
        return twice, transform("sequence", theirs[0], theirs[0]), start
    step = implicit(lambda x: ours[0](None, x)[1])
    step = jax.jit(step) if "jitted" in kind else step
    if "flat" in kind:
        flat = managed(step)
        return lambda s, x: (s, flat(..., x)), theirs[0], start
    spread, inner = (lambda x: x), theirs[0]
    if kind == "streams":
        step, inner, spread = jax.vmap(step), jax.vmap(inner), lambda x: x + STEPS
        start = jax.tree.map(lambda x: jnp.stack([x, x]), start)
    child = managed(name)(step)
    if kind == "per_iteration":
        layer = managed(name, per_iteration=True)(step)
        child, spread = lambda _, xs: lax.map(lambda x: layer(..., x), xs), lambda x: x + STEPS
        inner = lambda s, xs: lax.map(lambda row: theirs[0](*row), (s, xs))  # noqa: E731
        start = jax.tree.map(lambda x: jnp.stack([x, x]), start)
    if kind == "init":
        child, inner = managed(name, init=lambda x: init(step, x))(damped(step)), damped(inner)

    def branch_by_hand(s, x):
        value, y = inner(s[name], spread(x))
        return {**s, name: value}, y.mean()

    return lambda s, x: (s, child(..., spread(x)).mean()), branch_by_hand, {name: start}


def by_path(state):
    """The leaves of a State or of nested dicts, by their paths."""
    leaves = jax.tree.leaves_with_path(state)
    return {jax.tree_util.keystr(path, simple=True, separator="/"): x for path, x in leaves}


def outcomes(step, state):
    """Two calls, and the gradient of a third through its state and its result."""
    results = []
    for x in (0.4, -0.2):
        state, y = step(state, jnp.float32(x))
        results.append((by_path(state), y))

    def loss(state, x):
        return sum(leaf.sum() for leaf in jax.tree.leaves(step(state, x)) if is_float(leaf))

    def gradient():
        slopes = jax.grad(loss, (0, 1), allow_int=True)(state, jnp.float32(0.6))
        return by_path(jax.tree.map(lambda x: x if is_float(x) else None, slopes))

    return results, gradient


def test_programs_agree_with_hand_threading():
    tally, seen = collections.Counter(), set()

    @seed(2027)
    @settings(
        max_examples=PROGRAMS, deadline=None, database=None, suppress_health_check=list(HealthCheck)
    )
    @given(
        st.tuples(st.sampled_from(UNARY), trees(3)).filter(has_hand_threaded_twin), st.booleans()
    )
    def check(tree, jitted):
        ours, theirs, start = build(tree, itertools.count())
        step = implicit(lambda x: ours(None, x)[1])
        step = jax.jit(step) if jitted else step
        seen.add((tree, jitted))
        if tally.total() % 50 == 0:
            jax.clear_caches()
        draws = "'noise'" in repr(tree)
        start = reseed(start, 1) if draws else start
        try:
            expected, expected_gradient = outcomes(jax.jit(theirs), start)
        except ValueError as error:
            # By hand there is no such program either: state differs across a vmap, or reverse
            # mode meets a while_loop.
            assert "out_axes" in str(error) or "Reverse-mode" in str(error)
            with pytest.raises(ValueError, match=r"differs across the batch|Reverse-mode"):
                step(None, jnp.float32(0.4))
            tally["refused, as by hand"] += 1
            return
        first = resume(start, init(step, jnp.float32(0))) if draws else None
        actual, actual_gradient = outcomes(step, first)
        assert_close(actual, expected, 1e-3)
        if "'while'" not in repr(tree):
            assert_close(actual_gradient(), expected_gradient(), 1e-3)
        tally["agreed"] += 1

    check()
    print(dict(tally), f"{len(seen)} distinct")
    assert tally["agreed"] > PROGRAMS / 2
