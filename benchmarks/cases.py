"""What is timed. A case gives, for each variant, a function that builds what to call repeatedly.

This module is imported on both sides: in this checkout, and in the peers' environment, where
`axnt` and `quax` are the published packages. It reaches a library only inside its variant.
"""

import collections
import functools
import pickle
import tempfile

import jax
import jax.numpy as jnp
import numpy as np
import quax_cases
from jax import lax

X = jnp.float32(0.5)


def update(i, value, x):
    return value * (0.5 + i / 4000) + x


def mixed_update(i, value, x):
    return value + 1 if value.dtype == jnp.int32 else update(i, value, x).astype(value.dtype)


def zeros(n):
    return {f"k{i:04}": jnp.zeros(4) for i in range(n)}


def mixed_zeros(n):
    dtypes = [jnp.float32, jnp.float32, jnp.int32, jnp.float16]
    return {f"k{i:04}": jnp.zeros([(), (5,), (2, 3)][i % 3], dtypes[i % 4]) for i in range(n)}


def stepper(step, state, *args):
    def run():
        nonlocal state
        state, y = step(state, *(args or [X]))
        return y

    return run


def jitted(step):
    return jax.jit(step, donate_argnums=0)


def hand_step(change=update):
    def step(state, x):
        state = {key: change(i, value, x) for i, (key, value) in enumerate(state.items())}
        return state, state["k0000"]

    return step


def block(defaults, change=update):
    """What a user would type for these keys."""
    import axnt

    lines = [f"global {', '.join(defaults)}"]
    lines += [f"{key} = change({i}, {key}, x)" for i, key in enumerate(defaults)]
    namespace = {"change": change}
    exec("def block(x):\n " + "\n ".join([*lines, "return k0000"]), namespace)
    return axnt.restores(**defaults)(namespace["block"])


def axnt_step(n):
    import axnt

    inner = block(zeros(n))
    return axnt.implicit(lambda x: inner(x))


def start(step, packed=False, *args):
    import axnt

    state = axnt.init(step, *(args or [X]))
    return axnt.pack(state) if packed else state


def step_case(n):
    def ours(packed):
        step = axnt_step(n)
        return stepper(jitted(step), start(step, packed))

    def named():
        cls = collections.namedtuple("Named", zeros(n))

        def step(state, x):
            state, y = hand_step()(state._asdict(), x)
            return cls(**state), y

        return stepper(jitted(step), cls(**zeros(n)))

    import peers

    return {
        "hand": lambda: stepper(jitted(hand_step()), zeros(n)),
        "hand with a namedtuple": named,
        "axnt": lambda: ours(False),
        "axnt packed": lambda: ours(True),
        **{f"peer:{name}": functools.partial(build, n) for name, build in peers.STEPS.items()},
    }


def mixed_case(branches, keys):
    def hand():
        def step(state, x):
            outcomes = {name: hand_step(mixed_update)(each, x) for name, each in state.items()}
            return {name: each for name, (each, _) in outcomes.items()}, outcomes["b0"][1]

        return stepper(jitted(step), {f"b{i}": mixed_zeros(keys) for i in range(branches)})

    def ours(packed):
        import axnt

        inner = block(mixed_zeros(keys), mixed_update)
        child = axnt.managed("b{i}")(axnt.implicit(lambda i, x: inner(x)))
        step = axnt.implicit(lambda x: next(iter([child(..., i, x) for i in range(branches)])))
        return stepper(jitted(step), start(step, packed))

    return {"hand": hand, "axnt": lambda: ours(False), "axnt packed": lambda: ours(True)}


def eager_case(n):
    def ours():
        step = axnt_step(n)
        return stepper(step, start(step))

    return {"hand": lambda: stepper(hand_step(), zeros(n)), "axnt": ours}


def scan_case(length):
    xs = jnp.linspace(0, 1, length)

    def ours():
        import axnt

        inner = block(zeros(4))
        step = axnt.implicit(lambda xs: lax.map(inner, xs))
        return stepper(jitted(step), start(step, False, xs), xs)

    def hand():
        return stepper(jitted(lambda state, xs: lax.scan(hand_step(), state, xs)), zeros(4), xs)

    return {"hand": hand, "axnt": ours}


def tracer(make_step, state):
    """Builds the step anew each time, so that nothing of it is in JAX's caches."""
    return lambda: jax.make_jaxpr(lambda s, x: make_step()(s, x))(state, X).out_avals[-1].size


def compile_case(n):
    def compiler(packed):
        step = axnt_step(n)
        state = start(step, packed)
        return lambda: jitted(lambda s, x: step(s, x)).lower(state, X).compile() and 0

    return {"axnt": lambda: compiler(False), "axnt packed": lambda: compiler(True)}


def trace_keys_case(n):
    def ours():
        step = axnt_step(n)
        return tracer(lambda: step, start(step))

    return {"hand": lambda: tracer(hand_step, zeros(n)), "axnt": ours}


def trace_branches_case(n, wrap=lambda f: f):
    def hand():
        def make():
            layer = wrap(hand_step())

            def step(state, x):
                outcomes = {name: layer(each, x) for name, each in state.items()}
                return {name: each for name, (each, _) in outcomes.items()}, outcomes["b0"][1]

            return step

        return tracer(make, {f"b{i}": zeros(4) for i in range(n)})

    def ours():
        import axnt

        inner = block(zeros(4))

        def make():
            child = axnt.managed("b{i}")(wrap(axnt.implicit(lambda i, x: inner(x))))
            return axnt.implicit(lambda x: next(iter([child(..., i, x) for i in range(n)])))

        return tracer(make, start(make()))

    return {"hand": hand, "axnt": ours}


def trace_depth_case(depth):
    def hand_level(state, x):
        own, y = hand_step()(state["own"], x)
        rest = {"inner": hand_level(state["inner"], x)[0]} if "inner" in state else {}
        return {"own": own, **rest}, y

    def hand():
        nest = functools.reduce(
            lambda s, _: {"own": zeros(4), "inner": s}, range(depth), {"own": zeros(4)}
        )
        return tracer(lambda: hand_level, nest)

    def ours():
        import axnt

        inner = block(zeros(4))
        step = axnt.implicit(lambda x: inner(x))
        for _ in range(depth):
            child = axnt.managed("inner")(step)
            step = axnt.implicit(lambda x, child=child: (inner(x), child(..., x))[0])
        return tracer(lambda: step, start(step))

    return {"hand": hand, "axnt": ours}


def gpt2_case():
    from export import gpt2

    def decoder():
        return gpt2.load("distilbert/distilgpt2", 1024)[0]

    token = jnp.int32(464)

    def hand():
        @jax.jit(donate_argnums=0)
        def decode(state, model, token):
            position, caches = state
            x = (model.weights["wte.weight"][token] + model.weights["wpe.weight"][position])[None]
            updated = []
            for i, cache in enumerate(caches):
                mixed = model._linear(f"h.{i}.attn.c_attn", model._norm(f"h.{i}.ln_1", x))
                query, *new = mixed.reshape(1, 3, model.heads, -1).transpose(1, 2, 0, 3)
                keys, values = map(
                    lax.dynamic_update_slice_in_dim, cache, new, [position] * 2, [1, 1]
                )
                updated.append((keys, values))
                scores = jnp.einsum("hqd,hkd->hqk", query / 8, keys)
                scores = jnp.where(jnp.arange(1024) <= position, scores, -jnp.inf)
                x += model._linear(
                    f"h.{i}.attn.c_proj", (jax.nn.softmax(scores) @ values).reshape(1, -1)
                )
                inner = model._linear(f"h.{i}.mlp.c_fc", model._norm(f"h.{i}.ln_2", x))
                x += model._linear(f"h.{i}.mlp.c_proj", jax.nn.gelu(inner))
            return (position + 1, updated), model._predict(x[0], position < 1024)

        caches = [tuple(jnp.zeros((12, 1024, 64)) for _ in "kv") for _ in range(6)]
        return stepper(decode, (jnp.int32(0), caches), decoder(), token)

    def ours():
        decode = decoder().decode
        return stepper(decode, start(decode, False, token), token)

    return {"hand": hand, "axnt": ours}


def interface_case(n):
    """The calls that users make around a step. Each stands beside the plain work it includes."""

    def with_state(use):
        import axnt

        step = jax.jit(axnt_step(n))
        state = start(step)
        return lambda: jax.block_until_ready(use(axnt, step, state)) is None

    return {
        "hand": lambda: lambda: jax.block_until_ready(zeros(n)) is None,
        "init": lambda: with_state(lambda axnt, step, state: axnt.init(step, X)),
        "pack and unpack": lambda: with_state(lambda axnt, _, state: axnt.unpack(axnt.pack(state))),
        "pickle and load": lambda: with_state(lambda _, __, s: pickle.loads(pickle.dumps(s))),
    }


def method_case():
    import dataclasses

    def build(forward, state):
        @jax.tree_util.register_dataclass
        @dataclasses.dataclass
        class Model:
            gain: jax.Array
            step = jax.jit(forward, donate_argnums=1)

        return stepper(Model(jnp.ones(())).step, state)

    def ours():
        import axnt

        inner = block(zeros(16))
        return build(axnt.implicit(lambda self, x: inner(self.gain * x)), axnt.State(zeros(16)))

    return {
        "hand": lambda: build(lambda self, s, x: hand_step()(s, self.gain * x), zeros(16)),
        "axnt": ours,
    }


def simulator_case():
    from export import audio

    step, frame = audio.Denoiser.random().__call__, np.ones(audio.FRAME, np.float32)

    def simulated():
        from axnt import coreml

        with tempfile.TemporaryDirectory() as folder:
            coreml.export(step, frame, path=f"{folder}/audio.mlpackage")
            model = coreml.load(f"{folder}/audio.mlpackage")
        return lambda: model.predict({"audio": frame})

    return {"jit": lambda: stepper(step, start(step, False, frame), frame), "simulator": simulated}


def leaves(n):
    return "1 leaf" if n == 1 else f"{n} leaves"


CASES = {
    **{f"Jitted step, {leaves(n)}": functools.partial(step_case, n) for n in (1, 16, 200, 1000)},
    "Jitted step, 16 mixed leaves in 4 branches": lambda: mixed_case(4, 4),
    "Jitted step, 200 mixed leaves in 20 branches": lambda: mixed_case(20, 10),
    "Jitted method, 16 leaves": method_case,
    "Block in a scan of 10,000 steps": lambda: scan_case(10_000),
    "distilgpt2, one token": gpt2_case,
    **{f"Eager step, {leaves(n)}": functools.partial(eager_case, n) for n in (1, 2, 16, 200)},
    **{f"Compile, {n} leaves": functools.partial(compile_case, n) for n in (16, 200)},
    **{f"Trace, {n} keys": functools.partial(trace_keys_case, n) for n in (20, 200, 2000)},
    **{f"Trace, {n} branches": functools.partial(trace_branches_case, n) for n in (10, 100)},
    "Trace, one jitted child for 100 layers": lambda: trace_branches_case(100, jax.jit),
    **{f"Trace, depth {n}": functools.partial(trace_depth_case, n) for n in (5, 20, 50)},
    **quax_cases.CASES,
    **{f"Around a step, {n} leaves": functools.partial(interface_case, n) for n in (16, 1000)},
    "Audio model, one frame": simulator_case,
}
