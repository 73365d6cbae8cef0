"""The front end keeps an input's axis symbolic, for the targets that can."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from export.packages import normal
from jax import lax

from axnt import coreml
from axnt._export.entry import EntryPoint
from axnt._export.graph.node import new_workspace
from axnt._export.graph.program import all_nodes
from axnt._export.program import prepare
from axnt._export.step import Step

W, KERNEL = normal(8, 8), normal(4, 8, 3)
CASES = {
    "layers": lambda x: jax.nn.softmax(jax.nn.gelu(jax.nn.standardize(x) @ W + W[0])),
    "attention": lambda x: jax.nn.dot_product_attention(*[x[:, None]] * 3, is_causal=True),
    "mean over it": lambda x: x - x.mean(0) + x.var(0),
    "last row": lambda x: x[-1] + x[0] + x[1:].sum(0) + x[::2].max(0),
    "joined": lambda x: jnp.concatenate([W, x, x])[3:].reshape(-1, 4),
    "positions": lambda x: x * jnp.arange(x.shape[0])[:, None] / x.shape[0],
    "padded": lambda x: jnp.pad(x, ((1, x.shape[0]), (0, 0))),
    "looked up": lambda x: jnp.asarray(W)[x.argmax(1)] + x[x.argmax(0)].sum(0),
    "written": lambda x: lax.dynamic_update_slice(jnp.zeros((64, 8)), x, (x[0].argmax(), 0)),
    "window": lambda x: lax.dynamic_slice(jnp.ones((64, 8)).cumsum(0), (x[0].argmax(), 0), x.shape),
    "scanned": lambda x: lax.scan(lambda h, row: (jnp.tanh(h @ W + row),) * 2, W[0], x),
    "convolved": lambda x: lax.conv(x.T[None], KERNEL, (1,), [(2, 0)]),
    "sorted": lambda x: (jnp.sort(x, 0), jnp.argsort(x, 0), jnp.cumsum(x, 0), lax.top_k(x, 2)),
    "scattered": lambda x: jnp.zeros(8).at[x.argmax(1)].add(x[:, 0]),
}


def example():
    shape = jax.export.symbolic_shape("n, 8", constraints=["n >= 2", "n <= 64"])
    return jax.ShapeDtypeStruct(shape, np.float32)


def program_for(fn, is_half=False):
    with new_workspace():
        step = Step(EntryPoint(lambda state, x: (state, fn(x)), [example()], {}), ())
        return prepare({"main": step}, (), is_half, None)


@pytest.mark.parametrize("is_half", [False, True])
@pytest.mark.parametrize("name", CASES)
def test_the_graph_has_the_shapes_that_jax_infers(name, is_half):
    program = program_for(CASES[name], is_half)
    expected = jax.tree.leaves(jax.eval_shape(CASES[name], example()))
    assert [str(x.shape) for x in program.graphs["main"].results] == [
        str(x.shape) for x in expected
    ]
    assert program.functions["main"].limits == {"n": (2, 64)}


def test_layers_are_still_recognised():
    ops = [x.op for x in all_nodes(program_for(CASES["layers"]).graphs["main"]) if not x.fixed]
    assert ops == ["parameter", "layer_norm", "linear", "gelu", "softmax"]


def test_what_needs_a_fixed_size_is_refused_with_its_line():
    with pytest.raises(coreml.UnsupportedError, match=r"test_symbolic\.py.*fixed size"):
        program_for(lambda x: jnp.cumprod(x, 0))
