"""Trains a classifier of nested layers, resumes it with one more, and exports it for evaluation."""

import pickle

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax

from axnt import coreml, implicit, init, managed, next_key, reseed, restores, resume

WIDTH, STEPS = 16, 40
optimiser = optax.adam(0.02)

mean: jax.Array
variance: jax.Array
model: "Classifier"
moments: optax.OptState


class Norm(eqx.Module):
    gain: jax.Array

    @managed("norm")
    @implicit
    @restores(mean=np.zeros(WIDTH), variance=np.ones(WIDTH))
    def __call__(self, x, training):
        global mean, variance
        if not training:
            return self.gain * (x - mean) / jnp.sqrt(variance + 1e-5)
        mean = 0.9 * mean + 0.1 * x.mean(0)
        variance = 0.9 * variance + 0.1 * x.var(0)
        return self.gain * (x - x.mean(0)) / jnp.sqrt(x.var(0) + 1e-5)


class Layer(eqx.Module):
    weight: jax.Array
    norm: Norm

    @managed("layer{i}")
    @implicit
    def __call__(self, i, x, training):
        hidden = jax.nn.relu(self.norm(..., x @ self.weight, training))
        if training:
            hidden *= jax.random.bernoulli(next_key(), 0.9, hidden.shape) / 0.9
        return x + hidden


class Classifier(eqx.Module):
    first: jax.Array
    layers: list[Layer]
    last: jax.Array

    def __call__(self, x, training):
        x = x @ self.first
        for i, layer in enumerate(self.layers):
            x = layer(..., i, x, training)
        return x @ self.last


def build(depth):
    random = np.random.default_rng(depth)

    def weight(*shape):
        return jnp.array(random.normal(0, shape[0] ** -0.5, shape))

    layers = [Layer(weight(WIDTH, WIDTH), Norm(jnp.full(WIDTH, 0.5))) for _ in range(depth)]
    return Classifier(weight(2, WIDTH), layers, weight(WIDTH, 2))


def trainer(untrained):
    @jax.jit(donate_argnames="state")
    @implicit
    @restores(model=untrained, moments=optimiser.init(untrained))
    def train(x, labels):
        global model, moments

        def loss(model):
            return optax.softmax_cross_entropy_with_integer_labels(model(x, True), labels).mean()

        updates, moments = optimiser.update(jax.grad(loss)(model), moments)
        model = optax.apply_updates(model, updates)

    return train


x = jax.random.normal(jax.random.key(0), (128, 2))
labels = (x[:, 0] * x[:, 1] > 0).astype(int)

train = trainer(build(1))
state = reseed(init(train, x, labels), 7)
for _ in range(STEPS):
    state, _ = train(state, x, labels)
checkpoint = pickle.dumps(state)

# The new layer's weights, statistics and moments start from their defaults. The rest goes on.
train = trainer(build(2))
state = resume(pickle.loads(checkpoint), init(train, x, labels), partial=True)
for _ in range(STEPS):
    state, _ = train(state, x, labels)

trained = state.model
evaluate = implicit(lambda x: trained(x, training=False))
print(coreml.export(evaluate, x, state=state, path="classifier.mlpackage"))
logits = coreml.load("classifier.mlpackage").predict({"x": x})["output"]
print(f"accuracy of the package: {(logits.argmax(1) == labels).mean():.2f}")
