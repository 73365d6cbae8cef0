"""Scans over layers whose weights are stacked, each with its own cache and random stream."""

import jax
import jax.numpy as jnp
from jax import lax

from axnt import State, implicit, init, restores

LAYERS, WIDTH = 4, 8

cache: jax.Array
rng: jax.Array
layers: State


@implicit
@restores(cache=jnp.zeros(WIDTH), rng=jax.random.key(0))
def layer(weight, x):
    global cache, rng
    rng, key = jax.random.split(rng)
    previous, cache = cache, x
    return jnp.tanh(weight @ (x + previous)) + 0.1 * jax.random.normal(key, x.shape)


def stacked_states(weights, x):
    states = init(jax.vmap(layer, (0, 0, None)), weights, x)
    return states._replace(rng=jax.random.split(jax.random.key(0), len(weights)))


@jax.jit
@implicit
@restores(layers=stacked_states)
def model(weights, x):
    global layers

    # A loop body shares one state between its iterations. To give each its own, scan over them.
    def body(x, inputs):
        state, x = layer(*inputs, x)
        return x, state

    x, layers = lax.scan(body, x, (layers, weights))
    return x


weights = jax.random.normal(jax.random.key(1), (LAYERS, WIDTH, WIDTH)) / WIDTH**0.5
state, outputs = None, []
for _ in range(3):
    state, y = model(state, weights, jnp.ones(WIDTH))
    outputs.append(y)
print(state)
