"""The state layer's verbs in one exported step, against the same step in JAX."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from state.blocks import XS, cell
from support import assert_close

from axnt import coreml, implicit, in_order, init, managed, next_key, reseed, resume

noisy = implicit(lambda x: cell(x + jax.random.uniform(next_key())))
layers = managed("layers", per_iteration=True)(noisy)
cells = jax.vmap(noisy)


@managed("streams", init=lambda xs: init(cells, xs))
def resetting(state, xs):
    return cells(state._replace(h=jnp.where(xs < 0, init(cells, xs).h, state.h)), xs)


@jax.jit
@implicit
@in_order
def step(xs):
    shared = cell(xs[0]) + cell(xs[1]) + jax.vmap(lambda _: jax.random.uniform(next_key()))(xs)
    return shared + lax.map(lambda x: layers(..., x), xs) + resetting(..., xs)


def test_a_resumed_and_reseeded_step_goes_on_in_its_package(tmp_path):
    state = resume({"h": 0.75}, reseed(init(step, XS), 3), partial=True)
    coreml.export(step, XS, state=state, path=tmp_path / "step.mlpackage", verify=False)
    model = coreml.load(tmp_path / "step.mlpackage")
    for xs in np.random.default_rng(0).normal(size=(3, 3)).astype(np.float32):
        state, expected = step(state, xs)
        assert_close(model.predict({"xs": xs})["output"], expected, 1e-4)
    assert_close(model.state, state, 1e-4)


def test_jax_export_serialises_it_too():
    state = init(step, XS)
    loaded = jax.export.deserialize(jax.export.export(step)(state, XS).serialize())
    assert_close(loaded.call(state, XS), step(state, XS))
