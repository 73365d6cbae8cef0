"""An IIR filter fed chunk by chunk, and a recurrent cell trained through time."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from axnt import implicit, restores

B, A = (0.2, 0.4, 0.2), (1.0, -0.4, 0.2)

delays: jax.Array
hidden: jax.Array


@restores(delays=np.zeros(2))
def biquad(x):
    global delays
    y = B[0] * x + delays[0]
    delays = jnp.stack([B[1] * x - A[1] * y + delays[1], B[2] * x - A[2] * y])
    return y


@jax.jit
@implicit
def low_pass(chunk):
    return lax.map(biquad, chunk)


signal = jax.random.normal(jax.random.key(0), (96,))
state, chunks = None, []
for chunk in jnp.split(signal, [32, 48, 80]):
    state, filtered = low_pass(state, chunk)
    chunks.append(filtered)
streamed, whole = jnp.concatenate(chunks), low_pass(None, signal)[1]
print(f"chunks differ from the whole signal by {jnp.abs(streamed - whole).max():.1e}")


@restores(hidden=0.0)
def cell(weights, x):
    global hidden
    hidden = jnp.tanh(weights[0] * hidden + weights[1] * x)
    return weights[2] * hidden


@jax.jit
@implicit
def learn(weights, xs, targets):
    def loss(weights):
        return jnp.mean((lax.map(lambda x: cell(weights, x), xs) - targets) ** 2)

    value, grads = jax.value_and_grad(loss)(weights)
    return weights - 0.2 * grads, value


weights, losses = jnp.full(3, 0.3), []
for _ in range(50):
    _, (weights, value) = learn(None, weights, signal, whole)
    losses.append(value)
print(f"the cell learns the filter: loss {losses[0]:.3f} -> {losses[-1]:.3f}")
