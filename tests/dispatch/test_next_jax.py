"""What quax does on a JAX that has renamed or added something: the right thing, or an error."""

import ast
import graphlib

import jax
import jax.numpy as jnp
import pytest
from dispatch.support import Sticky
from jax import lax
from support import ROOT, run_python

from axnt.quax import _control_flow
from axnt.quax._interpreter import Interpreter


@pytest.mark.parametrize(
    "program",
    [
        lambda x: lax.scan(lambda c, _: (c + x, None), x, length=2),
        lambda x: lax.while_loop(lambda c: c < 2, jnp.exp, x),
        lambda x: lax.cond(x > 0, jnp.sin, jnp.cos, x),
        jax.checkpoint(jnp.sin),
    ],
)
def test_new_parameter_is_not_dropped(program):
    eqn = jax.make_jaxpr(program)(1.0).eqns[-1]
    operands = [Sticky(jnp.zeros((), var.aval.dtype)) for var in eqn.invars]
    with pytest.raises(NotImplementedError, match=r"\['novel'\].*would drop"):
        _control_flow.rebuild(
            eqn.primitive, {**eqn.params, "novel": 1}, Interpreter.run, operands, ()
        )


def test_names_that_serve_one_rule_may_go():
    code = """
    import equinox, jax, jax.experimental.hijax, jax.numpy as jnp
    from jax._src import core, hijax, literals
    from jax._src.lax import parallel

    gone = {
        core: ["pvary_p"],
        hijax: ["MappingSpec", "HiPrim", "VJPHiPrimitive", "call_hi_primitive_p"],
        literals: ["TypedComplex"],
        parallel: ["psum_invariant_p"],
    }
    for module, names in gone.items():
        for name in names:
            vars(module).pop(name, None)

    from axnt import quax
    from axnt.quax.examples.unitful import Unitful, meters

    print(quax.quaxify(jnp.square)(Unitful(jnp.ones(()), meters)).units)
    """
    assert run_python(code).strip() == "{m: 2}"


def test_imports_stay_inside_quax_and_make_no_circle():
    files = {
        ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
        for path in (ROOT / "axnt/quax").rglob("*.py")
    }
    needs = {name: set() for name in files}
    for name, path in files.items():
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom) and node.module.split(".")[0] in ("axnt", "quax"):
                for alias in node.names:
                    submodule = f"{node.module}.{alias.name}"
                    needs[name].add(submodule if submodule in files else node.module)
    assert set().union(*needs.values()) <= set(files)
    graphlib.TopologicalSorter(needs).prepare()  # Raises at a circle.
