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


def tagged_type():
    """A user's type, whose `default` spreads it to the result of every primitive."""
    import equinox as eqx

    import quax

    class Tagged(quax.ArrayValue):
        array: jax.Array
        tag: str = eqx.field(static=True, default="")

        def aval(self):
            return jax.core.ShapedArray(self.array.shape, self.array.dtype)

        def materialise(self):
            return self.array

        @staticmethod
        def default(primitive, values, params):
            arrays = [x.array if isinstance(x, Tagged) else x for x in values]
            result = primitive.bind(*arrays, **params)
            return [Tagged(x) for x in result] if primitive.multiple_results else Tagged(result)

    return Tagged


def construct():
    tagged, x = tagged_type(), jnp.ones(4)
    return lambda: tagged(x, "tag")


def construct_quantity():
    import unxt

    x = jnp.ones(4)
    return lambda: unxt.Q(x, "m")


def softmax_by_default():
    import quax

    softmax, x = quax.quaxify(jax.nn.softmax), tagged_type()(jnp.arange(8.0))
    return lambda: softmax(x)


def quantity_norm():
    import quaxed.numpy as qnp
    import unxt

    x = unxt.Q(jnp.arange(8.0), "m")
    return lambda: qnp.linalg.norm(x)


def scans(x, depth=1):
    def body(carry, _):
        return (scans(carry, depth - 1) if depth > 1 else carry * 0.5) + x, None

    return lax.scan(body, x, length=3)[0]


def cond(x):
    return lax.cond(jnp.asarray(True), lambda x: x * 0.5 + x, lambda x: x + x, x)


def tracing_case(program):
    """Each call makes its bodies anew, so no cache has seen them."""

    def tracing(function, x):
        return lambda: jax.make_jaxpr(lambda x: function(x))(x).out_avals[0].size

    def quaxified():
        import quax
        from quax.examples.unitful import Unitful, meters

        return tracing(quax.quaxify(program), Unitful(jnp.ones(4), meters))

    return {**quax_case(quaxified), "plain arrays": lambda: tracing(program, jnp.ones(4))}


def sparse_plus_dense(wrap, n):
    import quax
    from quax.examples.sparse import BCOO

    indices = jax.random.randint(jax.random.key(0), (4 * n, 2), 0, n)
    sparse, dense = BCOO(jnp.arange(4.0 * n), indices, (n, n)), jnp.ones((n, n))
    add = wrap(quax.quaxify(jnp.add))
    return lambda: add(sparse, dense)


def tridiagonal_product(n):
    import quax
    from quax.examples.structured_matrices import TridiagonalMatrix

    lower, main, upper, x = jax.random.uniform(jax.random.key(0), (4, n))
    matrix = TridiagonalMatrix(lower[1:], main, upper[1:])
    product = jax.jit(quax.quaxify(jnp.matmul))
    return lambda: product(matrix, x)


CASES = {
    "Eager quaxify(jnp.add)": lambda: quax_case(lambda: unitful_add(lambda f: f)),
    "jit(quaxify(jnp.add))": lambda: quax_case(lambda: unitful_add(jax.jit)),
    "Trace, 16-layer LoRA MLP, tanh": lambda: lora_case(jnp.tanh),
    "Trace, 16-layer LoRA MLP, relu": lambda: lora_case(jax.nn.relu),
    "Trace, 16-layer `loraify(eqx.nn.MLP)`": loraify_case,
    "Construct a Value": lambda: quax_case(construct),
    "`unxt.Q(x, unit)`": lambda: quax_case(construct_quantity),
    "Eager softmax through `default`": lambda: quax_case(softmax_by_default),
    "Eager norm of a `unxt.Q`": lambda: quax_case(quantity_norm),
    "Trace, a fresh scan": lambda: tracing_case(scans),
    "Trace, a fresh cond": lambda: tracing_case(cond),
    "Trace, four nested scans": lambda: tracing_case(functools.partial(scans, depth=4)),
    "Eager BCOO plus dense, 32 rows": lambda: quax_case(lambda: sparse_plus_dense(lambda f: f, 32)),
    "Jitted BCOO plus dense, 1,000 rows": lambda: quax_case(
        lambda: sparse_plus_dense(jax.jit, 1000)
    ),
    "Jitted tridiagonal product, 200,000 rows": lambda: quax_case(
        lambda: tridiagonal_product(200_000)
    ),
}
