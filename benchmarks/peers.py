"""The benchmark's step in each other library, written as its documentation suggests."""

import jax
import jax.numpy as jnp
from cases import X, axnt_step, jitted, stepper, update, zeros


def published_axnt(n):
    step = axnt_step(n)
    return stepper(jitted(step), jax.tree.map(jnp.copy, step.initial_state))


def nnx(n):
    from flax import nnx

    class Model(nnx.Module):
        def __init__(self):
            self.values = nnx.List([nnx.Variable(x) for x in zeros(n).values()])

    @nnx.jit(donate_argnums=0)
    def step(model, x):
        for i, variable in enumerate(model.values):
            variable[...] = update(i, variable[...], x)
        return model.values[0][...]

    model = Model()
    return lambda: step(model, X)


def haiku(n):
    import haiku as hk

    @hk.without_apply_rng
    @hk.transform_with_state
    def model(x):
        for i, key in enumerate(zeros(n)):
            hk.set_state(key, update(i, hk.get_state(key, (4,), init=jnp.zeros), x))
        return hk.get_state("k0000")

    return stepper(jitted(lambda state, x: model.apply({}, state, x)[::-1]), model.init(None, X)[1])


def equinox(n):
    import equinox as eqx

    class Model(eqx.Module):
        indices: list

        def __init__(self):
            self.indices = [eqx.nn.StateIndex(x) for x in zeros(n).values()]

    model, state = eqx.nn.make_with_state(Model)()

    def step(state, x):
        for i, index in enumerate(model.indices):
            state = state.set(index, update(i, state.get(index), x))
        return state, state.get(model.indices[0])

    return stepper(jitted(step), state)


def ninjax(n):
    import ninjax as nj

    class Model(nj.Module):
        def __call__(self, x):
            for i, key in enumerate(zeros(n)):
                self.write(key, update(i, self.value(key, jnp.zeros, 4), x))
            return self.read("k0000")

    step = nj.pure(Model(name="model"))
    return stepper(jitted(step), {f"model/{key}": x for key, x in zeros(n).items()})


def refs(n):
    @jax.jit
    def step(refs, x):
        for i, ref in enumerate(refs):
            ref[...] = update(i, ref[...], x)
        return refs[0][...]

    state = [jax.new_ref(x) for x in zeros(n).values()]
    return lambda: step(state, X)


STEPS = {
    "published axnt": published_axnt,
    "Flax NNX": nnx,
    "Haiku": haiku,
    "Equinox": equinox,
    "ninjax": ninjax,
    "jax.new_ref": refs,
}
