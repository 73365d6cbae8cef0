"""One block, used by a function and by a dataclass method."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp

from axnt import implicit, restores

momentum: jax.Array


@restores(momentum=jnp.ones(()))
def block(x):
    global momentum
    momentum += x
    return x + momentum


@jax.jit(donate_argnames="state")
@implicit
def step(x):
    return block(x)


@jax.tree_util.register_dataclass
@dataclass
class Model:
    gain: float

    @jax.jit(donate_argnames="state")
    @implicit
    def forward(self, x):
        return self.gain * block(x)


state, first = step(None, 2.0)
state, second = step(state, 3.0)
print(f"function: {first}, {second}; momentum is {state.momentum}")

model = Model(gain=10.0)
state, first = model.forward(None, 2.0)
state, second = Model.forward(model, state, 3.0)
print(f"method: {first}, {second}; momentum is {state.momentum}")
