"""quax beside the published one. Each variant imports `quax` itself, and so gets its own side's."""

import functools

import jax
import jax.numpy as jnp
from jax import lax


def quax_case(build):
    return {"peer:published quax": build, "axnt": build}


def unitful_add(wrap):
    import quax
    from quax.examples.unitful import Unitful, meters

    add, length = wrap(quax.quaxify(jnp.add)), Unitful(jnp.ones(4), meters)
    return lambda: add(length, length).array


def lora_case(activation):
    def tracing(network, weights):
        return lambda: (
            jax.make_jaxpr(lambda *a: network(*a))(weights, jnp.ones(8)).out_avals[0].size
        )

    def network(weights, x, product=jnp.matmul):
        return functools.reduce(lambda x, w: activation(product(w, x)), weights, x)

    def quaxified():
        import quax
        from quax.examples.lora import LoraArray

        weight = LoraArray(jnp.eye(8), rank=2, key=jax.random.key(0))
        return tracing(quax.quaxify(network), [weight] * 16)

    def factored(w, x):
        return lax.stop_gradient(w[0]) @ x + w[1] @ (w[2] @ x)

    weights = [(jnp.eye(8), jnp.ones((8, 2)), jnp.ones((2, 8)))] * 16
    by_hand = functools.partial(network, product=factored)
    return {**quax_case(quaxified), "hand": lambda: tracing(by_hand, weights)}


def loraify_case():
    import equinox as eqx

    def tracing(network):
        return lambda: jax.make_jaxpr(lambda x: network(x))(jnp.ones(8)).out_avals[0].size

    def quaxified():
        import quax
        from quax.examples.lora import loraify

        return tracing(quax.quaxify(loraify(model, rank=2, key=key)))

    key = jax.random.key(0)
    model = eqx.nn.MLP(8, 8, 8, 15, key=key)
    return {**quax_case(quaxified), "without LoRA": lambda: tracing(model)}


CASES = {
    "Eager quaxify(jnp.add)": lambda: quax_case(lambda: unitful_add(lambda f: f)),
    "jit(quaxify(jnp.add))": lambda: quax_case(lambda: unitful_add(jax.jit)),
    "Trace, 16-layer LoRA MLP, tanh": lambda: lora_case(jnp.tanh),
    "Trace, 16-layer LoRA MLP, relu": lambda: lora_case(jax.nn.relu),
    "Trace, 16-layer `loraify(eqx.nn.MLP)`": loraify_case,
}
