"""The benchmark's step in each other library, by the fastest routes in its documentation."""

import jax
import jax.numpy as jnp
from steps import X, axnt_step, jitted, stepper, zeros


def published_axnt(n, layer):
    step = axnt_step(n, layer)
    return stepper(jitted(step), jax.tree.map(jnp.copy, step.initial_state))


def update_in_place(variables, layer, x):
    for variable in variables:
        value, x = layer(variable[...], x)
        variable[...] = value
    return x + value


def nnx_model(n):
    from flax import nnx

    class Model(nnx.Module):
        def __init__(self):
            self.values = nnx.List([nnx.Variable(x) for x in zeros(n).values()])

    return nnx, Model()


def nnx_split(n, layer):
    """Splits once, outside the loop, and uses plain `jax.jit`."""
    nnx, model = nnx_model(n)
    graph, state = nnx.split(model)

    def step(state, x):
        model = nnx.merge(graph, state)
        y = update_in_place(model.values, layer, x)
        return nnx.state(model), y

    return stepper(jitted(step), state)


def nnx_partial(n, layer):
    nnx, model = nnx_model(n)
    step = nnx.jit_partial(
        lambda model, x: update_in_place(model.values, layer, x),
        model,
        donate_argnums=0,
        graph=False,
    )
    return lambda: step(X)


def haiku(n, layer):
    import haiku as hk

    @hk.without_apply_rng
    @hk.transform_with_state
    def model(x):
        for key in zeros(n):
            value, x = layer(hk.get_state(key, (8,), init=jnp.zeros), x)
            hk.set_state(key, value)
        return x + value

    return stepper(jitted(lambda state, x: model.apply({}, state, x)[::-1]), {"~": zeros(n)})


def equinox(n, layer):
    """Passes the leaves, and unflattens them inside `jit`."""
    import equinox as eqx

    class Model(eqx.Module):
        indices: list

        def __init__(self):
            self.indices = [eqx.nn.StateIndex(x) for x in zeros(n).values()]

    model, first = eqx.nn.make_with_state(Model)()
    leaves, structure = jax.tree.flatten(first)

    def step(leaves, x):
        state = structure.unflatten(leaves)
        for index in model.indices:
            value, x = layer(state.get(index), x)
            state = state.set(index, value)
        return jax.tree.leaves(state), x + value

    return stepper(jitted(step), leaves)


def ninjax(n, layer):
    import ninjax as nj

    class Model(nj.Module):
        def __call__(self, x):
            for key in zeros(n):
                value, x = layer(self.value(key, jnp.zeros, 8), x)
                self.write(key, value)
            return x + value

    step = nj.pure(Model(name="model"))
    return stepper(jitted(step), {f"model/{key}": x for key, x in zeros(n).items()})


def refs(n, layer):
    state = [jax.new_ref(x) for x in zeros(n).values()]
    step = jax.jit(lambda x: update_in_place(state, layer, x))
    return lambda: step(X)


STEPS = {
    "published axnt": published_axnt,
    "Haiku": haiku,
    "Equinox": equinox,
    "ninjax": ninjax,
    "jax.new_ref": refs,
}
if jax.__version_info__ < (0, 12):  # Flax does not import on later versions.
    STEPS |= {"Flax NNX, split": nnx_split, "Flax NNX, jit_partial": nnx_partial}
