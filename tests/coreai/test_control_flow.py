"""Random nests of loops and branches, over arrays of one size, whose memory Core AI can reuse.

`python tests/coreai/test_control_flow.py COUNT` runs that many.
"""

import random
import sys
import tempfile
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from support import assert_close

from axnt import coreai

OPERATIONS = [
    lambda a, b: a + b,
    lambda a, b: a - 3 * b,
    lambda a, b: a[::-1] ^ b,
    lambda a, b: jnp.where(a > b, a // 2, b + 1),
    lambda a, b: a.at[b[0] % 4].set(b[1]),
    lambda a, b: lax.dynamic_update_slice(a, b[:2], [b[0] % 4]),
    lambda a, b: (a.reshape(2, 2) * b.reshape(2, 2).T).ravel(),
]


def block(generator, values, depth, count):
    """Gives `count` values: new ones, given ones or constants."""
    values = [*values, jnp.arange(4)]
    for _ in range(generator.randrange(9)):
        a, b, c = (generator.choice(values) for _ in range(3))
        kind, seed = generator.randrange(7 if depth else 5), generator.random()

        def inner(salt, *given, seed=seed, outer=tuple(values[-3:])):
            return block(random.Random(seed + salt), [*outer, *given], depth - 1, 3)

        if kind == 5:
            values += lax.cond(a[0] % 2 == 0, lambda: inner(0), lambda: inner(1))
        elif kind == 6:
            values += lax.while_loop(
                lambda carry, a=a: carry[0] < 2 + (a[0] + carry[1][1][2]) % 3,
                lambda carry: (carry[0] + 1, inner(0, *carry[1], *carry[1])),
                (0, [a, b, c]),
            )[1]
        else:
            values.append(generator.choice(OPERATIONS)(a, b))
    return [generator.choice(values[-7:]) for _ in range(count)]


def check(path, seed):
    def step(state, x):
        generator, values = random.Random(seed), [*state, x]
        for _ in range(4):
            values += block(generator, values[-6:], 2, 3)
        return values[-2:], values

    state = [np.int32([1, 2, 3, 4]), np.zeros(4, np.int32)]
    coreai.export(step, state[0], path=path, state=state, verify=False)
    model, reference = coreai.load(path), jax.jit(step)
    for x in np.random.default_rng(seed).integers(-99, 99, (4, 4), np.int32):
        state, expected = reference(state, x)
        assert_close(list(model.predict({"x": x}).values()), expected, 0)


# The last three met faults in Apple's compiler that the others did not.
@pytest.mark.parametrize("seed", [0, 1, 2, 3, 20, 23])
def test_against_jax(path, seed):
    check(path, seed)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        for seed in range(count := int(sys.argv[1])):
            print(seed, end="\r", flush=True)
            check(Path(folder, "nest.aimodel"), seed)
            jax.clear_caches()
    print(f"{count} nests of loops and branches agree with JAX")
