"""The low-level route: real conversions, checked for which tensors became state."""

import dataclasses
import sys
import types

import jax
import jax.extend.mlir
import jax.numpy as jnp
import numpy as np
import pytest
from jax.interpreters.mlir import make_ir_context
from support import assert_close, run_python

from axnt import State, implicit, init, managed, restores, unwrap
from axnt._names import RESERVED, leaf_names
from axnt.coreml._simulator import Simulator
from axnt.coreml._tools import ct, quiet, stablehlo_coreml

x = np.array([1.0, 2.0], np.float32)


@restores(total=np.zeros(2))
def add(x):
    global total
    total += x
    return total


@restores(last=np.zeros(2))
def remember(x):
    global last
    last = 2 * x


@restores(count=0, gain=1.0, fine=0.0)
def awkward():
    return gain


@pytest.fixture
def convert(tmp_path):
    def convert(fn, *args, specs=None):
        exported = jax.export.export(jax.jit(fn))(*args)
        module = jax.extend.mlir.deserialize_portable_artifact(
            exported.mlir_module_serialized, context=make_ir_context()
        )
        target, specs = ct.target.iOS18, specs or unwrap(fn).cml_state_specs()
        with quiet():
            program = stablehlo_coreml.convert(module, target, states=specs)
            pipeline = stablehlo_coreml.build_pass_pipeline()
            pipeline.remove_passes({"common::canonicalize_inplace_pattern"})
            model = ct.convert(
                program,
                source="milinternal",
                minimum_deployment_target=target,
                pass_pipeline=pipeline,
                skip_model_load=True,
            )
            model.save(str(tmp_path / "model.mlpackage"))
        description = model.get_spec().description
        return [each.name for each in description.input], [each.name for each in description.state]

    return convert


def state_after_two_steps(folder, **inputs):
    simulator = Simulator(folder / "model.mlpackage")
    state = simulator.make_state()
    for _ in range(2):
        simulator.predict(inputs, state)
    return state


child = managed("layer.0")(jax.jit(implicit(add)))
library = types.ModuleType("library")
library.remember = remember


class Model:
    def helper(self, x):
        return child(..., x)

    @jax.jit(static_argnums=0)
    @implicit
    def forward(self, x):
        library.remember(x)
        return jax.lax.map(lambda x: self.helper(x), x[None])

    @implicit
    def delegate(self, x):
        return self.layer(x)


def test_accessors_work_before_any_call():
    with pytest.raises(AttributeError):
        Model.forward.initial_state  # noqa: B018
    boundary = unwrap(Model().forward)
    expected = State({"layer.0": State(total=np.zeros(2))}, last=np.zeros(2))
    assert jax.tree.structure(boundary.initial_state) == jax.tree.structure(expected)
    assert_close(boundary.defaults["layer.0"]["total"], np.zeros(2))
    assert [name for name, _ in boundary.state_leaves()] == ["last", "layer_0_total"]
    assert boundary.cml_state_specs("main") == {"main": boundary.cml_state_specs()}


def test_closures_are_followed_and_other_boundaries_are_not():
    local, own_state = restores(local=1.0)(lambda: 0), implicit(add)
    assert implicit(lambda: (local(), own_state(None, x))).initial_state._fields == ("local",)


def test_two_arms_may_declare_one_key():
    other = restores(total=np.zeros(2))(lambda x: x)
    step = implicit(lambda x: jax.lax.cond(x[0] > 0, add, other, x))
    assert_close(step.initial_state, State(total=np.zeros(2)))


@pytest.mark.parametrize(
    "inner",
    [
        restores(cache=lambda x: jnp.zeros(x.shape))(lambda x: x),
        lambda x, child=managed("n{x.ndim}")(implicit(add)): child(..., x),  # noqa: B008
        lambda x, child=managed("n")(jax.vmap(implicit(add))): child(..., x),  # noqa: B008
    ],
)
def test_what_needs_arguments_points_to_init(inner):
    step = implicit(inner)
    with pytest.raises(ValueError, match=r"axnt\.init"):
        step.state_leaves()
    assert_close(init(step, x), step.initial_state)


def test_a_block_held_by_the_instance_points_to_init():
    with pytest.raises(ValueError, match=r"self\.layer.*axnt\.init"):
        Model.delegate.state_leaves()


def test_a_call_does_not_change_what_the_code_shows():
    step = implicit(lambda x, both: (add(x), both and remember(x)))
    assert step.initial_state._fields == ("last", "total")
    step({"total": x, "spare": 1.0}, x, False)
    assert_close(step.initial_state, State(last=np.zeros(2), total=np.zeros(2)))
    assert [name for name, _ in step.state_leaves(x, both=False)] == ["total"]


def test_calls_that_disagree_give_no_answer_but_arguments_do():
    step = jax.jit(implicit(restores(cache=lambda x: jnp.zeros(x.shape))(lambda x: x)))
    for size in (2, 5, 2):
        step(None, jnp.ones(size))
    with pytest.raises(ValueError, match=r"different states.*axnt\.init"):
        unwrap(step).initial_state  # noqa: B018
    assert unwrap(step).state_leaves(jnp.ones(3))[0][1].shape == (3,)
    assert list(unwrap(step).cml_state_specs(jnp.ones(3))) == ["state.cache"]
    specs = unwrap(step).cml_state_specs(x, state={"cache": x}, function_name="main")
    assert list(specs["main"]) == ["state['cache']"]


def test_defaults_that_core_ml_would_change_are_reported():
    step = implicit(awkward)
    assert (step.check_non_float_defaults(), step.check_non_zero_defaults()) == (
        ["count"],
        ["gain"],
    )
    with pytest.warns(UserWarning) as caught:
        step.cml_state_specs()
    assert ["floating point" in str(w.message) for w in caught] == [True, False]
    assert "count" in str(caught[0].message) and "gain" in str(caught[1].message)


def test_names_are_unique_and_valid():
    from stablehlo_coreml.function_interface import sanitize_name

    keys = [*RESERVED, "a/b", "a.b", "a_b", "mul_0", "0", "", "_hidden", "é", "state_"]
    names = leaf_names(State(dict.fromkeys(keys, 0.0), a=State(b=0.0)))
    assert len(set(names)) == len(keys) + 1
    assert names == [sanitize_name(name) for name in names]


def test_write_only_state_without_keep_unused(convert, tmp_path):
    step = implicit(lambda x: (remember(x), x + 1)[1])
    assert convert(step, step.initial_state, x) == (["x"], ["last"])
    assert_close(state_after_two_steps(tmp_path, x=x), {"last": np.float16(2 * x)})


def test_self_with_arrays_ahead_of_the_state(convert, tmp_path):
    @jax.tree_util.register_dataclass
    @dataclasses.dataclass
    class Scaled:
        weight: jax.Array
        unused: jax.Array

        @implicit
        def forward(self, x):
            return child(..., self.weight * x)

    state = init(Scaled.forward, Scaled(x, x), x)
    assert convert(Scaled.forward, Scaled(x, x), state, x) == (
        ["self_weight", "x"],
        ["layer_0_total"],
    )
    assert_close(
        state_after_two_steps(tmp_path, self_weight=x, x=x),
        {"layer_0_total": np.float16(2 * x * x)},
    )


def test_a_dict_as_the_exported_state(convert):
    step = implicit(lambda x: child(..., x))
    assert convert(step, step.defaults, x) == (["x"], ["layer_0_total"])


@pytest.mark.parametrize("state", [None, {"total": np.zeros(2, np.float32)}])
def test_an_exported_state_that_lacks_a_key_fails(convert, state):
    with pytest.raises(ValueError, match=r"state\.last"):
        convert(implicit(lambda x: (remember(x), add(x))), state, x)


def test_entry_points_share_one_state(convert, tmp_path):
    both, one = implicit(lambda x: (remember(x), add(x))), implicit(lambda x: add(x) + 1)
    for specs in (both.cml_state_specs(), None):
        assert convert(one, both.initial_state, x, specs=specs) == (["x"], ["last", "total"])
        assert_close(
            state_after_two_steps(tmp_path, x=x),
            {"last": np.float16(0 * x), "total": np.float16(2 * x)},
        )


def test_symbolic_shapes_bind_by_position(convert):
    step = implicit(lambda rows: add(rows.sum(0)) + 1)
    rows = jax.ShapeDtypeStruct(jax.export.symbolic_shape("n, 2"), jnp.float32)
    assert convert(step, step.initial_state, rows)[1] == ["total"]
    with pytest.raises(ValueError, match="no input for 'total'"):
        convert(implicit(step.fn), None, rows)


def test_axnt_works_without_the_extra_and_says_what_to_install():
    printed = run_python("""
        import sys
        sys.modules["coremltools"] = None
        import axnt
        print(axnt.implicit(axnt.restores(a=1.0)(lambda: a))(None)[1])
        try:
            from axnt import coreml
        except ModuleNotFoundError as error:
            print(error)
    """)
    assert printed.startswith("1.0") and "[coreml]" in printed


def test_importing_is_quiet():
    import subprocess

    command = [sys.executable, "-c", "from axnt import coreml"]
    assert subprocess.run(command, capture_output=True, check=True).stderr == b""
