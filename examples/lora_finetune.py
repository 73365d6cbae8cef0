"""Fine-tunes LoRA adapters on a frozen model, with the adapters and the optimiser as state."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax

from axnt import implicit, quax, restores
from axnt.quax.examples.lora import LoraArray, loraify

STEPS = 100
model_key, lora_key, data_key = jax.random.split(jax.random.key(0), 3)
pretrained = eqx.nn.MLP(8, 2, 32, 2, jnp.tanh, key=model_key)
inputs = jax.random.normal(data_key, (64, 8))
targets = jax.vmap(pretrained)(inputs) + 0.5 * jnp.tanh(inputs[:, :2])
optimiser = optax.adam(1e-2)

# Only `a` and `b` are trained, so the frozen weights get no gradient and no optimiser moments.
adapted = loraify(pretrained, rank=2, scale=0.1, key=lora_key)
is_factor = jax.tree.map_with_path(lambda path, _: path[-1].name in ("a", "b"), adapted)
initial_adapters, frozen = eqx.partition(adapted, is_factor)
initial_factors, adapter_structure = jax.tree.flatten(initial_adapters)


def error(model, x, y):
    return jnp.mean((jax.vmap(model)(x) - y) ** 2)


def with_factors(factors):
    return eqx.combine(adapter_structure.unflatten(factors), frozen)


def lora_error(factors, x, y):
    return quax.quaxify(error)(with_factors(factors), x, y)


@restores(factors=initial_factors, moments=optimiser.init(initial_factors))
def train(x, y):
    global factors, moments
    loss, gradients = jax.value_and_grad(lora_error)(factors, x, y)
    updates, moments = optimiser.update(gradients, moments)
    factors = optax.apply_updates(factors, updates)
    return loss


@jax.jit
@implicit
def step(x, y):
    return train(x, y)


def dense_error(factors, x, y):
    """The same loss without quax: each weight is replaced by `w + a @ b`."""

    def is_lora(node):
        return isinstance(node, LoraArray)

    def merge(node):
        return node.w + node.a @ node.b if is_lora(node) else node

    return error(jax.tree.map(merge, with_factors(factors), is_leaf=is_lora), x, y)


@jax.jit
def dense_step(carry, _):
    """The same step without axnt, to check against."""
    factors, moments = carry
    loss, gradients = jax.value_and_grad(dense_error)(factors, inputs, targets)
    updates, moments = optimiser.update(gradients, moments)
    return (optax.apply_updates(factors, updates), moments), loss


def main():
    state, losses = None, []
    for _ in range(STEPS):
        state, loss = step(state, inputs, targets)
        losses.append(float(loss))

    start = initial_factors, optimiser.init(initial_factors)
    _, expected = jax.lax.scan(dense_step, start, length=STEPS)
    np.testing.assert_allclose(losses, expected, rtol=1e-2)
    assert losses[-1] < losses[0] / 5

    trained = sum(factor.size for factor in state.factors)
    total = sum(x.size for x in jax.tree.leaves(eqx.filter(pretrained, eqx.is_array)))
    print(f"Loss {losses[0]:.4f} -> {losses[-1]:.4f}, as with dense weights.")
    print(f"Trained {trained} numbers beside {total} frozen ones.")


if __name__ == "__main__":
    main()
