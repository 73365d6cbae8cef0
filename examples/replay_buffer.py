"""Q-learning on a corridor: mapped environments fill a buffer, which the same step samples."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from axnt import implicit, in_order, managed, next_key, restores

CELLS, ENVIRONMENTS, ROLLOUT, CAPACITY, BATCH = 5, 8, 4, 256, 64

cell: jax.Array
buffer: jax.Array
stored: jax.Array
q: jax.Array


@managed("environments")
@jax.vmap
@implicit
@restores(cell=0)
def act(preferences):
    """Goes left or right, often at random. Reaching the last cell ends the episode."""
    global cell
    explores = jax.random.bernoulli(next_key(), 0.7)
    action = jnp.where(explores, jax.random.randint(next_key(), (), 0, 2), preferences[cell])
    before, after = cell, jnp.maximum(cell + 2 * action - 1, 0)
    cell = jnp.where(after == CELLS - 1, 0, after)
    return jnp.stack([before, action, after])


replay = restores(buffer=np.zeros((CAPACITY, 3), int), stored=0)


@replay
def remember(transitions):
    global buffer, stored
    buffer = buffer.at[(stored + jnp.arange(len(transitions))) % CAPACITY].set(transitions)
    stored += len(transitions)


@replay
def sample():
    return buffer[jax.random.randint(next_key(), (BATCH,), 0, jnp.minimum(stored, CAPACITY))]


@jax.jit(donate_argnames="state")
@implicit
@in_order
@restores(q=np.zeros((CELLS, 2)))
def learn():
    global q
    preferences = jnp.tile(q.argmax(1), (ENVIRONMENTS, 1))
    lax.fori_loop(0, ROLLOUT, lambda *_: remember(act(..., preferences)), None)
    before, action, after = sample().T
    q = q.at[before, action].set(jnp.where(after == CELLS - 1, 1, 0.9 * q[after].max(1)))


state = None
for _ in range(30):
    state, _ = learn(state)
print("value of each cell:", np.round(state.q.max(1)[:-1], 3))
