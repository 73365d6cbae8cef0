"""What a step costs before it runs, and the calls that users make around it."""

import functools
import pickle

import jax
from step_cases import by_branch, in_branches
from steps import (
    X,
    axnt_step,
    block,
    chained,
    hand_step,
    independent,
    jitted,
    layered,
    start,
    zeros,
)


def tracer(make_step, state):
    """Builds the step anew each time, so that nothing of it is in JAX's caches."""
    return lambda: jax.make_jaxpr(lambda s, x: make_step()(s, x))(state, X).out_avals[-1].size


def compile_case(n, layer):
    def compiler(packed):
        step = axnt_step(n, layer)
        state = start(step, packed=packed)
        return lambda: jitted(lambda s, x: step(s, x)).lower(state, X).compile() and 0

    return {"axnt": lambda: compiler(False), "axnt packed": lambda: compiler(True)}


def keys_case(n):
    def ours():
        step = axnt_step(n, independent)
        return tracer(lambda: step, start(step))

    return {"hand": lambda: tracer(lambda: hand_step(independent), zeros(n)), "axnt": ours}


def branches_case(n, wrap=lambda f: f):
    def hand():
        state = {f"b{i}": zeros(4) for i in range(n)}
        return tracer(lambda: by_branch(wrap(hand_step(independent))), state)

    def ours():
        make = functools.partial(in_branches, block(zeros(4), independent), n, wrap)
        return tracer(make, start(make()))

    return {"hand": hand, "axnt": ours}


def depth_case(depth):
    def hand_level(state, x):
        own, y = hand_step(independent)(state["own"], x)
        rest = {"inner": hand_level(state["inner"], x)[0]} if "inner" in state else {}
        return {"own": own, **rest}, y

    def hand():
        state = {"own": zeros(4)}
        for _ in range(depth):
            state = {"own": zeros(4), "inner": state}
        return tracer(lambda: hand_level, state)

    def ours():
        import axnt

        inner = block(zeros(4), independent)
        step = axnt.implicit(lambda x: inner(x))
        for _ in range(depth):
            child = axnt.managed("inner")(step)
            step = axnt.implicit(lambda x, child=child: (inner(x), child(..., x))[0])
        return tracer(lambda: step, start(step))

    return {"hand": hand, "axnt": ours}


def around_case(n):
    """Each stands beside making the same arrays by hand."""

    def with_state(use):
        import axnt

        step = jax.jit(axnt_step(n, independent))
        state = start(step)
        return lambda: jax.block_until_ready(use(axnt, step, state)) is None

    uses = {
        "init": lambda axnt, step, state: axnt.init(step, X),
        "pack and unpack": lambda axnt, _, state: axnt.unpack(axnt.pack(state)),
        "pickle and load": lambda axnt, _, state: pickle.loads(pickle.dumps(state)),
        "resume": lambda axnt, _, state: axnt.resume(state, state),
    }
    return {
        "hand": lambda: lambda: jax.block_until_ready(zeros(n)) is None,
        **{name: functools.partial(with_state, use) for name, use in uses.items()},
    }


case = functools.partial
CASES = {
    **{f"Trace, {n} keys": case(keys_case, n) for n in (4, 20, 200, 2000)},
    **{f"Trace, {n} branches": case(branches_case, n) for n in (10, 100)},
    "Trace, one jitted child for 100 layers": case(branches_case, 100, jax.jit),
    **{f"Trace, depth {n}": case(depth_case, n) for n in (5, 50)},
    "Compile, 20 layered keys": case(compile_case, 20, layered),
    "Compile, 200 chained keys": case(compile_case, 200, chained),
    "Compile, 200 layered keys": case(compile_case, 200, layered),
    **{f"Around a step, {n} keys": case(around_case, n) for n in (16, 200)},
}
