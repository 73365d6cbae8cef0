"""What the simulator promises beyond single ops: rounding, state, functions and errors."""

import shutil
import tracemalloc

import numpy as np
import pytest

pytest.importorskip("axnt.coreml._tools", exc_type=ModuleNotFoundError)

from coreml.mil_packages import mb, operations, read_spec, save_mil, spec_file, spec_of, state_spec

from axnt.coreml._simulator import SimulationError, Simulator, UnsupportedOps
from axnt.coreml._tools import ct, quiet


def half(*values):
    return np.array(values, np.float16)


def ints(*values):
    return np.array(values, np.int32)


def traced(function):
    """The result of `function()`, and the most bytes that it had allocated at once."""
    tracemalloc.start()
    try:
        return function(), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


TABLE = np.arange(16, dtype=np.float16)


@pytest.fixture(scope="module")
def accumulator(tmp_path_factory):
    """Adds `x` to a state, and only then looks `i` up in a table."""

    def build(x, i, total):
        before = mb.read_state(input=total)
        after = mb.coreml_update_state(state=total, value=mb.add(x=before, y=x, name="sum"))
        entry = mb.gather(x=TABLE, indices=i, name="lookup")
        table = mb.slice_by_size(x=TABLE, begin=mb.sub(x=i, y=i), size=[16])
        return {"before": before, "after": after, "entry": entry, "table": table, "same": x}

    path = tmp_path_factory.mktemp("simulator") / "accumulator.mlpackage"
    return save_mil(path, build, x=spec_of(half(0, 0)), i=spec_of(ints(0)), total=state_spec(2))


@pytest.fixture
def copied(accumulator, tmp_path):
    return shutil.copytree(accumulator, tmp_path / "copy.mlpackage")


STEP = {"x": half(1, 2), "i": ints(3)}


def test_state_starts_at_zero_and_carries_over(accumulator):
    simulator = Simulator(accumulator)
    state, other = simulator.make_state(), simulator.make_state()
    for step in range(3):
        outputs = simulator.predict(STEP, state)
        np.testing.assert_array_equal(outputs["before"], step * half(1, 2), strict=True)
        np.testing.assert_array_equal(outputs["after"], (step + 1) * half(1, 2), strict=True)
    np.testing.assert_array_equal(state["total"], half(3, 6), strict=True)
    np.testing.assert_array_equal(other["total"], half(0, 0), strict=True)


def test_a_float16_counter_stalls_at_2048(accumulator):
    simulator, state = Simulator(accumulator), {"total": half(2046, 2046)}
    for _ in range(4):
        simulator.predict(STEP, state)
    np.testing.assert_array_equal(state["total"], half(2048, 2054))


def test_arrays_are_neither_changed_nor_shared(accumulator):
    simulator = Simulator(accumulator)
    inputs, state = {"x": half(1, 2), "i": ints(3)}, simulator.make_state()
    initial = state["total"]
    for output in simulator.predict(inputs, state).values():
        output[...] = -1
    assert inputs["x"].tolist() == state["total"].tolist() == [1, 2]
    assert initial.tolist() == [0, 0]
    np.testing.assert_array_equal(simulator.predict(inputs, state)["table"], TABLE)


@pytest.mark.parametrize("index", [16, -1])
def test_an_index_out_of_range_names_the_op_and_leaves_the_state(accumulator, index):
    simulator, state = Simulator(accumulator), {"total": half(5, 5)}
    with pytest.raises(SimulationError, match=rf"gather \(op 'lookup'\).*index {index} "):
        simulator.predict({**STEP, "i": ints(index)}, state)
    assert state["total"].tolist() == [5, 5]


def test_slices_and_scatters_out_of_range_are_not_clamped(tmp_path):
    def build(x, a, b, c):
        end = mb.add(x=b, y=2)
        return {
            "sliced": mb.slice_by_size(x=x, begin=a, size=[2]),
            "updated": mb.slice_update(x=x, update=half(1, 1), begin=b, end=end),
            "scattered": mb.scatter(data=x, indices=c, updates=half(1)),
        }

    inputs = {"x": half(1, 2, 3), "a": ints(1), "b": ints(1), "c": ints(2)}
    specs = {name: spec_of(value) for name, value in inputs.items()}
    simulator = Simulator(save_mil(tmp_path / "m.mlpackage", build, **specs))
    assert simulator.predict(inputs, {})["updated"].tolist() == [1, 1, 1]
    for name, op in {"a": "slice_by_size", "b": "slice_update", "c": "scatter"}.items():
        with pytest.raises(SimulationError, match=f"^{op} "):
            simulator.predict({**inputs, name: inputs[name] + 1}, {})


def test_each_result_is_rounded_but_not_each_partial_sum(tmp_path):
    def build(x):
        one = np.float16(1)
        return {
            "stepwise": mb.add(x=mb.add(x=x, y=one), y=one),
            "summed": mb.matmul(x=x, y=np.ones((3, 1), np.float16)),
        }

    x = half(2048, 1, 1)[None]
    simulator = Simulator(save_mil(tmp_path / "m.mlpackage", build, x=spec_of(x)))
    outputs = simulator.predict({"x": x}, {})
    assert outputs["stepwise"].tolist() == [[2048, 3, 3]]
    assert outputs["summed"].tolist() == [[2050]]


@pytest.fixture(scope="module")
def overflowing(tmp_path_factory):
    def build(x, n):
        def body(i, _):
            return mb.add(x=i, y=1.0), mb.mul(x=x, y=np.float16(100), name="looped")

        squared = mb.mul(x=x, y=x, name="squared")
        _, looped = mb.while_loop(
            _cond=lambda i, _: mb.less(x=i, y=3.0), _body=body, loop_vars=(np.float32(0), x)
        )
        return {
            "a": mb.add(x=squared, y=x, name="inherits"),
            "b": mb.exp(x=x, name="grown"),
            "c": mb.sigmoid(x=mb.mul(x=x, y=np.float16(-1))),
            "d": mb.cast(x=n, dtype="fp16", name="narrowed"),
            "e": mb.real_div(x=x, y=np.float16(0)),
            "f": looped,
        }

    path = tmp_path_factory.mktemp("simulator") / "overflowing.mlpackage"
    return Simulator(save_mil(path, build, x=spec_of(half(0)), n=spec_of(ints(0))))


@pytest.mark.parametrize(
    ("x", "n", "expected"),
    [
        (1000, 0, ["mul (op 'squared')", "mul (op 'looped')", "exp (op 'grown')"]),
        (12, 0, ["exp (op 'grown')"]),
        (1, 65520, ["cast (op 'narrowed')"]),
        (1, 65519, []),
        (1e5, 0, ["input 'x'"]),
        (np.inf, 0, []),
    ],
)
def test_overflows_name_only_the_ops_where_they_start(overflowing, x, n, expected):
    overflowing.predict({"x": np.array([x], np.float32), "n": ints(n)}, {})
    assert overflowing.overflows == expected


def test_functions_share_state_and_weights(tmp_path):
    weight = np.random.default_rng(0).normal(size=(1024, 1024)).astype(np.float16)
    x = np.eye(1, 1024, dtype=np.float16)

    def write(x, memory):
        product = mb.matmul(x=x, y=weight)
        return {"y": mb.coreml_update_state(state=memory, value=product)}

    def read(x, memory, calls):
        count = mb.add(x=mb.read_state(input=calls), y=np.float16(1))
        return {
            "y": mb.add(x=mb.read_state(input=memory), y=mb.matmul(x=x, y=weight)),
            "count": mb.coreml_update_state(state=calls, value=count),
        }

    specs = {"x": spec_of(x), "memory": state_spec(1, 1024)}
    first = save_mil(tmp_path / "write.mlpackage", write, **specs)
    specs = {"x": spec_of(x), "memory": state_spec(1, 1024), "calls": state_spec(1)}
    second = save_mil(tmp_path / "read.mlpackage", read, **specs)
    with quiet():
        both = ct.utils.MultiFunctionDescriptor()
        both.add_function(str(first), "main", "write")
        both.add_function(str(second), "main", "read")
        both.default_function_name = "write"
        ct.utils.save_multifunction(both, str(tmp_path / "both.mlpackage"))

    simulator, peak = traced(lambda: Simulator(tmp_path / "both.mlpackage"))
    assert peak < 1.8 * weight.astype(np.float32).nbytes  # One copy, and what it is made from.
    state = simulator.make_state()
    assert state.keys() == {"memory", "calls"}
    np.testing.assert_array_equal(simulator.predict({"x": x}, state)["y"], weight[:1])
    np.testing.assert_array_equal(simulator.predict({"x": x}, state, "read")["y"], 2 * weight[:1])
    assert state["calls"] == 1
    with pytest.raises(ValueError, match=r"no function 'main', only \['read', 'write'\]"):
        simulator.predict({"x": x}, state, "main")


def test_intermediates_are_freed(tmp_path):
    def build(x):
        for _ in range(30):
            x = mb.add(x=x, y=1.0)
        return {"y": x}

    x = np.zeros(100_000, np.float32)
    simulator = Simulator(save_mil(tmp_path / "m.mlpackage", build, x=spec_of(x)))
    outputs, peak = traced(lambda: simulator.predict({"x": x}, {}))
    assert (outputs["y"] == 30).all()
    assert peak < 4 * x.nbytes


def test_every_missing_op_is_named_even_inside_a_branch(tmp_path):
    def build(x):
        positive = mb.greater(x=mb.reduce_sum(x=x), y=0.0)
        y = mb.cond(
            pred=positive, _true_fn=lambda: mb.band_part(x=x), _false_fn=lambda: mb.abs(x=x)
        )
        return {"y": mb.add(x=y, y=mb.random_normal(shape=[2, 2]))}

    path = save_mil(tmp_path / "m.mlpackage", build, x=mb.TensorSpec((2, 2)))
    with pytest.raises(UnsupportedOps, match=r"ops: band_part, random_normal\.$"):
        Simulator(path)


def test_an_unknown_parameter_is_not_ignored(copied):
    spec = read_spec(copied)
    op = next(op for op in operations(spec) if op.type == "add")
    op.inputs["alpha"].CopyFrom(op.inputs["x"])
    spec_file(copied).write_bytes(spec.SerializeToString())
    with pytest.raises(UnsupportedOps, match=r"add \(with alpha\)"):
        Simulator(copied)


def test_a_result_must_have_its_declared_shape(copied):
    spec = read_spec(copied)
    op = next(op for op in operations(spec) if op.type == "add")
    op.outputs[0].type.tensorType.dimensions[0].constant.size = 3
    spec_file(copied).write_bytes(spec.SerializeToString())
    with pytest.raises(SimulationError, match=r"'sum'\) gave shape \(2,\), but declares \(3,\)"):
        Simulator(copied).predict(STEP, {"total": half(0, 0)})


@pytest.mark.parametrize(
    ("state", "message"),
    [({}, "state 'total' is missing"), ({"total": half(0)}, r"needs shape \(2,\), not \(1,\)")],
)
def test_a_state_that_does_not_fit_is_refused(accumulator, state, message):
    with pytest.raises(ValueError, match=message):
        Simulator(accumulator).predict(STEP, state)


def test_watch_sees_each_top_level_result_in_order(overflowing):
    seen = {}
    overflowing.predict({"x": half(3), "n": ints(7)}, {}, watch=seen.__setitem__)
    names = ["squared", "inherits", "narrowed", "f"]
    assert [(name, seen[name]) for name in seen if name in names] == [*zip(names, [9, 12, 7, 300])]
    assert "looped" not in seen


@pytest.fixture(scope="module")
def through_half(tmp_path_factory):
    def build(x, kept):
        narrowed = mb.cast(x=x, dtype="fp16", name="narrowed")
        stored = mb.coreml_update_state(state=kept, value=narrowed, name="keep")
        return {
            "passed": mb.cast(x=mb.add(x=narrowed, y=np.float16(1)), dtype="fp32"),
            "stored": mb.cast(x=stored, dtype="fp32"),
            "given": narrowed,
        }

    path = tmp_path_factory.mktemp("simulator") / "through_half.mlpackage"
    return save_mil(path, build, x=mb.TensorSpec((3000,)), kept=state_spec(3000))


@pytest.mark.parametrize(
    ("rounding", "passed", "overflows"),
    [
        ("every operation", [2048, np.inf], ["cast (op 'narrowed')"]),
        ("state", [2050, 100_001], ["write_state (op 'keep_write_state')", "output 'given'"]),
    ],
)
def test_state_is_rounded_in_either_mode(through_half, rounding, passed, overflows):
    simulator = Simulator(through_half, rounding=rounding)
    state = simulator.make_state()
    outputs = simulator.predict({"x": np.tile(np.float32([2049, 1e5]), 1500)}, state)
    assert outputs["passed"][:2].tolist() == passed
    for buffer in [outputs["stored"], outputs["given"], state["kept"]]:
        assert buffer.tolist() == [2048, np.inf] * 1500
    assert simulator.overflows == overflows


def test_an_unknown_rounding_is_refused(accumulator):
    with pytest.raises(ValueError, match=r"'every operation', 'state'\), not 'never'"):
        Simulator(accumulator, rounding="never")
