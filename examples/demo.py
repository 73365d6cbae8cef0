"""A streaming onset detector: stepped under jit, then exported to Core ML and run from there."""

import jax
import jax.numpy as jnp
import numpy as np

from axnt import coreml, implicit, init, restores

background: jax.Array
onsets: jax.Array


@jax.jit(donate_argnames="state")
@implicit
@restores(background=1.0, onsets=0)
def detect(frame):
    global background, onsets
    energy = jnp.square(frame).mean()
    is_onset = energy > 4 * background
    background = 0.9 * background + 0.1 * energy
    onsets += is_onset
    return {"is_onset": is_onset, "onsets": onsets}


frames = np.random.default_rng(0).normal(size=(100, 160)).astype(np.float32)
frames[[20, 55, 90]] *= 5

state, in_jax = init(detect, frames[0]), []
for i, frame in enumerate(frames):
    state, result = detect(state, frame)
    in_jax += [i] if result["is_onset"] else []
print("JAX hears onsets in frames", in_jax)

print(coreml.export(detect, frames[0], path="demo.mlpackage"))

model = coreml.load("demo.mlpackage")
in_package = [i for i, frame in enumerate(frames) if model.predict({"frame": frame})["is_onset"]]
print(f"The package ({model.backend}) hears onsets in frames", in_package)
