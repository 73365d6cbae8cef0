"""Python's `if` decides by shape, while tracing. `lax.cond` decides by value, while running."""

import jax
import jax.numpy as jnp
from jax import lax

from axnt import implicit, restores

doublings: jax.Array


@restores(doublings=0)
def double(head):
    global doublings
    doublings += 1
    return head * 2.0


@jax.jit
@implicit
def shape_or_value_branch(x, threshold):
    if x.shape[0] < 3:
        return jnp.zeros(3) + threshold
    return lax.cond(x.sum() > threshold, double, lambda head: head + 1.0, x[:3])


state = None
for values, threshold in [([1, 2, 3, 4, 5], 10), ([1, 2, 3, 4, 5], 15), ([0.5, 0.5], 1), ([], 2)]:
    state, y = shape_or_value_branch(state, jnp.array(values, float), float(threshold))
    print(y.tolist(), f"after {state.doublings} doubling")
