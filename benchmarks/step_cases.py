"""One call of a step, jitted or eager, beside the same step threaded by hand."""

import collections
import dataclasses
import functools

import jax
import jax.numpy as jnp
import peers
from jax import lax
from steps import (
    X,
    axnt_step,
    block,
    chained,
    from_start,
    hand_step,
    independent,
    jitted,
    layered,
    start,
    stepper,
    zeros,
)


def step_case(n, layer, with_peers):
    others = {f"peer:{name}": functools.partial(f, n, layer) for name, f in peers.STEPS.items()}
    return {
        "hand": lambda: stepper(jitted(hand_step(layer)), zeros(n)),
        "axnt": lambda: from_start(axnt_step(n, layer)),
        "axnt packed": lambda: from_start(axnt_step(n, layer), packed=True),
        **(others if with_peers else {}),
    }


def one_key_case():
    def named():
        cls = collections.namedtuple("Named", zeros(1))

        def step(state, x):
            state, y = hand_step(chained)(state._asdict(), x)
            return cls(**state), y

        return stepper(jitted(step), cls(**zeros(1)))

    return {**step_case(1, chained, False), "hand with a namedtuple": named}


def mixed_zeros(n):
    dtypes = [jnp.float32, jnp.float32, jnp.int32, jnp.float16]
    return {f"k{i:04}": jnp.zeros([(), (5,), (2, 3)][i % 3], dtypes[i % 4]) for i in range(n)}


def mixed_layer(value, x):
    is_counter = value.dtype == jnp.int32
    return value + 1 if is_counter else (0.9 * value + x).astype(value.dtype), x


def by_branch(step):
    def each_branch(state, x):
        outcomes = {name: step(each, x) for name, each in state.items()}
        return {name: each for name, (each, _) in outcomes.items()}, outcomes["b0"][1]

    return each_branch


def in_branches(inner, count, wrap=lambda f: f):
    import axnt

    child = axnt.managed("b{i}")(wrap(axnt.implicit(lambda i, x: inner(x))))
    return axnt.implicit(lambda x: next(iter([child(..., i, x) for i in range(count)])))


def mixed_case(branches, keys):
    def hand():
        state = {f"b{i}": mixed_zeros(keys) for i in range(branches)}
        return stepper(jitted(by_branch(hand_step(mixed_layer))), state, X[0])

    def ours(packed):
        step = in_branches(block(mixed_zeros(keys), mixed_layer), branches)
        return from_start(step, X[0], packed=packed)

    return {"hand": hand, "axnt": lambda: ours(False), "axnt packed": lambda: ours(True)}


def method_case():
    def build(forward, state):
        @jax.tree_util.register_dataclass
        @dataclasses.dataclass
        class Model:
            gain: jax.Array
            step = jax.jit(forward, donate_argnums=1)

        return stepper(Model(jnp.ones(())).step, state)

    def ours():
        import axnt

        inner = block(zeros(16), chained)
        return build(axnt.implicit(lambda self, x: inner(self.gain * x)), axnt.State(zeros(16)))

    return {
        "hand": lambda: build(lambda self, s, x: hand_step(chained)(s, self.gain * x), zeros(16)),
        "axnt": ours,
    }


def pair(by_hand, first, make, *args):
    """`make(axnt)` gives the function that `by_hand` threads by hand, from the state `first()`."""

    def ours():
        import axnt

        return from_start(axnt.implicit(make(axnt)), *args)

    return {"hand": lambda: stepper(jitted(by_hand), first(), *args), "axnt": ours}


def scan_case(length):
    def make(axnt):
        return functools.partial(lax.map, block(zeros(4), chained))

    by_hand = functools.partial(lax.scan, hand_step(chained))
    return pair(by_hand, lambda: zeros(4), make, jnp.full((length, 8), 0.5))


def in_order_case():
    def make(axnt):
        inner = block(zeros(4), chained)
        return axnt.in_order(lambda x: inner(inner(x)))

    step = hand_step(chained)
    return pair(lambda state, x: step(*step(state, x)), lambda: zeros(4), make)


def next_key_case():
    def make(axnt):
        inner = block(zeros(3), chained)
        return lambda x: inner(x + jax.random.normal(axnt.next_key(), x.shape))

    def first():
        import axnt

        return dict(start(axnt.implicit(make(axnt))))

    def by_hand(state, x):
        stream, key = jax.random.split(state.pop("next_key"))
        state, y = hand_step(chained)(state, x + jax.random.normal(key, x.shape))
        return {**state, "next_key": stream}, y

    return pair(by_hand, first, make)


def per_iteration_case(layers, rows):
    def attend(cache, x):
        cache = lax.dynamic_update_slice(cache, x[None], (jnp.argmax(x), 0))
        return cache, jnp.tanh(x + cache.mean(0))

    def caches(*stack):
        return {key: jnp.zeros((*stack, rows, 8)) for key in zeros(4)}

    def by_hand(state, x):
        def layer(x, row):
            row, y = hand_step(attend)(row, x)
            return y[0], row

        return lax.scan(layer, x, state)[::-1]

    def make(axnt):
        child = axnt.managed("layers", per_iteration=True)(axnt.implicit(block(caches(), attend)))
        return lambda x: lax.scan(lambda x, _: (child(..., x)[0], None), x, length=layers)[0]

    return pair(by_hand, lambda: caches(layers), make)


def eager_case(n):
    def ours():
        step = axnt_step(n, independent)
        return stepper(step, start(step))

    return {"hand": lambda: stepper(hand_step(independent), zeros(n)), "axnt": ours}


case = functools.partial
CASES = {
    **{f"Chained step, {n} keys": case(step_case, n, chained, True) for n in (4, 20, 200)},
    "Layered step, 20 keys": case(step_case, 20, layered, True),
    "Layered step, 200 keys": case(step_case, 200, layered, False),
    **{f"Independent step, {n} keys": case(step_case, n, independent, False) for n in (20, 200)},
    "Step with one key": one_key_case,
    "Step with 16 mixed keys in 4 branches": case(mixed_case, 4, 4),
    "Step with 200 mixed keys in 20 branches": case(mixed_case, 20, 10),
    "Method with 16 keys": method_case,
    "Block in a scan of 10,000 steps": case(scan_case, 10_000),
    "`in_order`, 4 keys": in_order_case,
    "`next_key`, 4 keys": next_key_case,
    "`per_iteration`, 12 layers of 4 small caches": case(per_iteration_case, 12, 4),
    "`per_iteration`, 12 layers of 4 large caches": case(per_iteration_case, 12, 4096),
    **{f"Eager step, {n} keys": case(eager_case, n) for n in (4, 16, 200)},
    "Eager step, one key": case(eager_case, 1),
}
