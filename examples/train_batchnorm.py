"""Trains a network whose weights, optimiser, BatchNorm statistics and dropout are all state."""

import jax
import jax.numpy as jnp
import numpy as np
import optax

from axnt import implicit, restores

WIDTH = 16
first, second = jax.random.split(jax.random.key(0))
start = {"in": jax.random.normal(first, (2, WIDTH)), "out": jax.random.normal(second, (WIDTH,)) / 4}
optimiser = optax.adam(0.02)

mean: jax.Array
variance: jax.Array
rng: jax.Array
weights: dict
moments: optax.OptState


@restores(mean=np.zeros(WIDTH), variance=np.ones(WIDTH))
def batch_norm(x, training):
    global mean, variance
    if not training:
        return (x - mean) / jnp.sqrt(variance + 1e-5)
    mean = 0.9 * mean + 0.1 * x.mean(0)
    variance = 0.9 * variance + 0.1 * x.var(0)
    return (x - x.mean(0)) / jnp.sqrt(x.var(0) + 1e-5)


@restores(rng=jax.random.key(1))
def dropout(x):
    global rng
    rng, key = jax.random.split(rng)
    return x * jax.random.bernoulli(key, 0.9, x.shape) / 0.9


def network(parameters, x, training):
    hidden = jax.nn.relu(batch_norm(x @ parameters["in"], training))
    return (dropout(hidden) if training else hidden) @ parameters["out"]


@jax.jit(donate_argnames="state")
@implicit
@restores(weights=start, moments=optimiser.init(start))
def train(x, y):
    global weights, moments
    loss, grads = jax.value_and_grad(lambda w: jnp.mean((network(w, x, True) - y) ** 2))(weights)
    updates, moments = optimiser.update(grads, moments)
    weights = optax.apply_updates(weights, updates)
    return loss


@jax.jit
@implicit
@restores(weights=start)
def predict(x):
    return network(weights, x, training=False)


x = jax.random.normal(jax.random.key(2), (64, 2))
y = x[:, 0] * x[:, 1]
state = None
for _ in range(100):
    state, loss = train(state, x, y)
print(f"training loss {loss:.3f}, evaluation loss {jnp.mean((predict(state, x)[1] - y) ** 2):.3f}")
