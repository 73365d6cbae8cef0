"""The low-level route to Core ML: jax.export, stablehlo-coreml, coremltools.

`axnt.coreml.export` does all of this in one call, without the limits that are noted here.
"""

import coremltools as ct
import jax
import jax.extend.mlir
import jax.numpy as jnp
from jax.interpreters.mlir import make_ir_context
from stablehlo_coreml import convert

from axnt import coreml, implicit, restores

smoothed: jax.Array


@implicit
@restores(smoothed=jnp.zeros(4))  # Core ML state is float16, and starts at zero.
def step(x):
    global smoothed
    smoothed = 0.9 * smoothed + 0.1 * x
    return x - smoothed


exported = jax.export.export(jax.jit(step, keep_unused=True))(step.initial_state, jnp.zeros(4))
module = jax.extend.mlir.deserialize_portable_artifact(
    exported.mlir_module_serialized, context=make_ir_context()
)
program = convert(module, ct.target.iOS18, states=step.cml_state_specs())
model = ct.convert(
    program,
    source="milinternal",
    minimum_deployment_target=ct.target.iOS18,
    pass_pipeline=coreml.pass_pipeline(),  # Without the passes that change results.
    skip_model_load=True,
)
model.save("smoother.mlpackage")
print("Core ML states:", [state.name for state in model.get_spec().description.state])
