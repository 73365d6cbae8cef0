"""The steps that are timed, by hand and with axnt. Each key holds eight floats.

This module is imported on both sides: in this checkout, and in the peers' environment, where `axnt`
is the published package. It reaches a library only inside the function that needs it.
"""

import jax
import jax.numpy as jnp
import numpy as np

X = jnp.full(8, 0.5)
MIXER = np.random.default_rng(0).normal(0, 0.1, (8, 8)).astype(np.float32)


def independent(value, x):
    return 0.9 * value + x, x


def chained(value, x):
    """Each key feeds the next, as layers do."""
    value = 0.9 * value + x
    return value, x + 0.01 * value


def layered(value, x):
    value = 0.9 * value + x
    return value, jnp.tanh(MIXER @ value)


def zeros(n):
    return {f"k{i:04}": jnp.zeros(8) for i in range(n)}


def stepper(step, state, *args):
    def run():
        nonlocal state
        state, y = step(state, *(args or [X]))
        return y

    return run


def jitted(step):
    return jax.jit(step, donate_argnums=0)


def hand_step(layer):
    def step(state, x):
        new = {}
        for key, value in state.items():
            new[key], x = layer(value, x)
        return new, x + new[key]

    return step


def block(defaults, layer):
    """What a user would type for these keys."""
    import axnt

    lines = [f"global {', '.join(defaults)}", *(f"{k}, x = layer({k}, x)" for k in defaults)]
    namespace = {"layer": layer}
    exec("def block(x):\n " + "\n ".join([*lines, f"return x + {max(defaults)}"]), namespace)
    return axnt.restores(**defaults)(namespace["block"])


def axnt_step(n, layer):
    import axnt

    inner = block(zeros(n), layer)
    return axnt.implicit(lambda x: inner(x))


def start(step, *args, packed=False):
    import axnt

    state = axnt.init(step, *(args or [X]))
    return axnt.pack(state) if packed else state


def from_start(step, *args, packed=False):
    return stepper(jitted(step), start(step, *args, packed=packed), *args)
