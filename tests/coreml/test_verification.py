"""Verification has to be able to fail."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from export.packages import normal

from axnt import coreml, implicit, restores
from axnt._export.passes import precision
from axnt.coreml import _encodings, _mil_operations, _runtime
from axnt.coreml._simulator import ops
from axnt.coreml._tools import ct

x = np.array([1.0, -2.0], np.float32)


# These are too large to share a tensor.
@implicit
@restores(first=np.zeros((600, 2), np.float16), second=np.zeros((600, 2), np.float16))
def step(x):
    global first, second
    first += x.astype(jnp.float16)
    second += jnp.square(x).astype(jnp.float16)
    return x


@pytest.fixture
def path(tmp_path, monkeypatch):
    # Only the simulator names overflows and lines.
    monkeypatch.setattr(_runtime.platform, "mac_ver", lambda: ("14.0", (), ""))
    return tmp_path / "model.mlpackage"


def damaged(path, damage):
    coreml.export(step, x, path=path)
    file = path / "Data/com.apple.CoreML/model.mlmodel"
    spec = ct.utils.load_spec(str(file))
    (block,) = spec.mlProgram.functions["main"].block_specializations.values()
    damage(block.operations, [op for op in block.operations if op.type == "write_state"])
    file.write_bytes(spec.SerializeToString())


def test_two_states_swapped(path):
    def swap(operations, writes):
        a, b = (op.inputs["input"].arguments[0] for op in writes)
        a.name, b.name = b.name, a.name

    damaged(path, swap)
    with pytest.raises(coreml.VerificationError, match=r"step 1 of 'main': state 'first' is 4.0"):
        coreml.verify(step, path, [x, x])


def test_a_dropped_write(path):
    damaged(path, lambda operations, writes: operations.remove(writes[1]))
    with pytest.raises(coreml.VerificationError, match=r"step 2 of 'main': state 'second' is 0.0"):
        coreml.verify(step, path, [0 * x, x])


def test_an_overflow_stops_the_export_and_names_the_op(path):
    growing = implicit(lambda x: {"y": x * x[::-1]})
    with pytest.raises(coreml.VerificationError, match=r"step 1.*output 'y'.*overflow was in mul"):
        coreml.export(growing, 300 * x, path=path, precision="float16")
    assert not path.exists()
    report = coreml.export(growing, 300 * x, path=path, precision="float16", verify=False)
    assert not report.verification and "unverified" in str(report)


def test_an_example_of_zeros_still_finds_a_fault(path, monkeypatch):
    halving = _encodings.ENCODINGS["float16"]._replace(encode=lambda x: [x * 0.5])
    monkeypatch.setitem(_encodings.ENCODINGS, "float16", halving)
    with pytest.raises(coreml.VerificationError, match="state 'first'"):
        coreml.export(step, 0 * x, path=path)


def test_another_model_is_not_mistaken_for_this_one(path):
    coreml.export(step, x, path=path)
    with pytest.raises(coreml.VerificationError, match="lacks state 'third'"):
        coreml.verify(implicit(restores(third=0.0)(lambda x: x)), path, [x])
    with pytest.raises(ValueError, match="nothing would be compared"):
        coreml.verify(step, path, [])


@pytest.mark.parametrize(
    "later, name",
    [
        ((x, False, 2), "negate"),
        ((x, True, 3), "power"),
        ((x, True), "power"),
        (([x], True, 2), "x"),
    ],
)
def test_steps_must_agree_on_what_the_package_fixes(path, later, name):
    @jax.jit(static_argnames=["negate", "power"])
    @implicit
    def fixed(x, negate, power=1):
        return (-x if negate else x) ** power

    coreml.export(fixed, x, True, 2, path=path)
    assert coreml.verify(fixed, path, [(x, True, 2), {"power": 2, "negate": True, "x": 2 * x}])
    with pytest.raises(ValueError, match=f"Argument '{name}' differs"):
        coreml.verify(fixed, path, [(x, True, 2), later])


def test_steps_must_agree_on_a_string(path):
    fixed = implicit(lambda x, mode: x if mode == "on" else -x)
    coreml.export(fixed, x, "on", path=path)
    with pytest.raises(ValueError, match="Argument 'mode' differs"):
        coreml.verify(fixed, path, [(x, "on"), (x, "off")])


def test_what_the_simulator_cannot_run_is_unverified(path, monkeypatch):
    monkeypatch.delitem(ops.OPS, "tanh")
    with pytest.warns(UserWarning, match="unverified.*tanh"):
        report = coreml.export(implicit(lambda x: jnp.tanh(x)), x, path=path)
    assert not report.verification


def narrowing_everything(monkeypatch):
    monkeypatch.setattr(precision._Planner, "_plan_operation", lambda *_: precision._Plan())


def floored(x):
    gain = jnp.tanh(x) ** 2
    return jnp.log(
        jnp.maximum(gain, 1e-10)  # Zero in float16.
    )


def rotated(position):
    angles = position * np.float32([1, 0.56, 0.31])
    return jnp.cos(angles)


@pytest.mark.parametrize("fn, example", [(floored, x), (rotated, 0)])
def test_a_fault_that_the_example_hides_is_found_with_its_line(fn, example, path, monkeypatch):
    narrowing_everything(monkeypatch)
    line = fn.__code__.co_firstlineno + 2
    with pytest.raises(
        coreml.VerificationError, match=rf"unlike the example.*py:{line}, in {fn.__name__}"
    ):
        coreml.export(implicit(fn), example, path=path, precision="float16")


def test_a_fault_for_negative_inputs_is_found(path, monkeypatch):
    monkeypatch.setitem(_mil_operations._UNARY, "abs", "identity")
    with pytest.raises(coreml.VerificationError, match=r"unlike the example.*first leaves JAX"):
        coreml.export(implicit(lambda x: abs(x) + 1), np.ones(8), path=path)


def test_a_later_step_is_not_cut_to_the_dtype_of_the_first(path):
    step = implicit(lambda x: 2 * x)
    coreml.export(step, 1, path=path)
    with pytest.raises(TypeError, match="Input 'x' is int32"):
        coreml.verify(step, path, [1, 0.5])


def test_drift_is_not_mistaken_for_rounding(path, monkeypatch):
    @implicit
    @restores(average=np.zeros(2))
    def smooth(x):
        global average
        average = 0.9999 * average + 0.0001 * x

    narrowing_everything(monkeypatch)
    monkeypatch.setattr(precision, "_held", lambda *_: precision._Plan())
    coreml.export(smooth, x, path=path, precision="float16")
    with pytest.raises(coreml.VerificationError, match="state 'average'"):
        coreml.verify(smooth, path, [x] * 2000)


def test_near_ties_are_no_false_alarm(path):
    weight = normal(64, 4000, scale=0.1)
    best = implicit(lambda x: jax.lax.top_k(jnp.tanh(x @ weight), 40))
    coreml.export(best, normal(64), path=path, precision="float16")
    checked = coreml.verify(best, path, normal(20, 64))
    assert checked.unstable_steps > 0 and "near ties" in str(checked)


def test_a_wrong_index_is_no_near_tie(path):
    weight = normal(64, 100)
    coreml.export(
        implicit(lambda x: (x @ weight).argmin()), normal(64), path=path, precision="float16"
    )
    with pytest.raises(coreml.VerificationError, match="output 'output'"):
        coreml.verify(implicit(lambda x: (x @ weight).argmax()), path, normal(3, 64))


def test_the_tolerance_sets_the_bar(path):
    weight = normal(2, 100)
    product = implicit(lambda x: x @ weight)
    with pytest.raises(coreml.VerificationError, match=r"tolerance 1\.0e-05"):
        coreml.export(product, x, path=path, precision="float16", tolerance=1e-5)
    coreml.export(product, x, path=path)
    louder = implicit(lambda x: 1.01 * x @ weight)
    assert coreml.verify(louder, path, [x], tolerance=0.02)
    with pytest.raises(coreml.VerificationError, match=r"error 9\.9e-03.* at .*test_verification"):
        coreml.verify(louder, path, [x])


def test_an_input_on_which_a_loop_never_ends_is_skipped(path):
    doubling = implicit(lambda x: jax.lax.while_loop(lambda x: x < 100, lambda x: 2 * x, x))
    assert 0 < coreml.export(doubling, 3.0, path=path).verification.steps < 5
