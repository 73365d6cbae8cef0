"""Exports, run by Core AI's runtime."""

import inspect
import json
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from coreai.authoring import AIModelAsset
from coreai_support import normal, program, stateless
from export.sweep_cases import CASES
from jax import lax
from support import ROOT, assert_close, finish, start_python

import axnt
from axnt import State, coreai, implicit, restores
from axnt.coreai import _operations
from export import generated, sweep

x = np.float32([1, -2])


@implicit
@restores(total=np.ones(2), count=0)
def add(x):
    global total, count
    total, count = total + x, count + 1
    return total


@pytest.mark.parametrize("name", list(CASES)[::40])
def test_a_slice_of_the_sweep(path, name):
    assert sweep.check_case(name, path, None, coreai) == {}


def test_a_few_generated_programs(path):
    assert len(generated.run(5, coreai, path)) >= 4


def test_the_report_says_what_ran_it(path):
    report = coreai.export(add, x, path=path, author="Zoë", description='A "sum"')
    assert "run by Core AI's runtime" in str(report)
    assert report.states == {"count": 4, "total": 8}
    assert report.costs["main"].operations > report.costs["main"].float32_operations > 0
    metadata = AIModelAsset.load(path).metadata
    assert (metadata.author, metadata.model_description) == ("Zoë", 'A "sum"')
    assert b"_mlir.py" not in (path / "main.mlirb").read_bytes()


def test_state_keeps_its_dtype_and_its_name(path):
    names = ["bool", "int8", "uint8", "int16", "uint16", "int32", "uint32", "float16", "float32"]
    start = {f"a_{name}": np.zeros(3, name) for name in names}
    coreai.export(lambda _, new: (new, None), start, path=path, state=start)
    kinds = dict(re.findall(r"handle<tensor<3x(\w+)>> {[^}]*name = \"(\w+)\"", program(path)))
    assert kinds == dict(
        zip(["i1", "si8", "ui8", "si16", "ui16", "si32", "ui32", "f16", "f32"], start)
    )
    values = {key: np.array([-1, 2**11 - 1, 0]).astype(zeros.dtype) for key, zeros in start.items()}
    model = coreai.load(path)
    model.predict({f"new_{key}": value for key, value in values.items()})
    assert_close(model.state, values, 0)


def test_keys_complex_numbers_and_bfloat16_are_state_too(path):
    def step(state, x):
        key, z, coarse = state
        key, use = jax.random.split(key)
        return (key, z * 1j + x, coarse + x.astype(coarse.dtype)), jax.random.uniform(use, [3])

    state = jax.random.key(7), jnp.ones(2, jnp.complex64), jnp.full(2, 0.3, jnp.bfloat16)
    coreai.export(step, x, path=path, state=state)
    model = coreai.load(path)
    for _ in range(3):
        state, expected = step(state, x)
        assert_close(model.predict({"x": x})["output"], expected, 0)
    assert_close(model.state[:2], state[:2])
    assert (model.state[2] == state[2]).all()


def test_a_default_is_not_restored_when_the_state_returns_to_zero(path):
    coreai.export(add, x, path=path)
    model = coreai.load(path)
    assert_close(model.state, State(count=0, total=np.ones(2)))
    for expected in (0, -1):
        assert_close(model.predict({"x": -np.ones(2)})["output"], np.full(2, float(expected)))
    model.state = State(count=5, total=np.zeros(2))
    model.predict({"x": x})
    assert_close(model.state, State(count=6, total=x))
    model.reset()
    assert_close(model.predict({"x": x})["output"], x + 1)


def test_buffers_may_swap_and_share_values(path):
    def step(state, x):
        a, b, _, _ = state
        return (b, a + x, a + x, x), (a, b, a + x, x)

    state = (x, 2 * x, 3 * x, 4 * x)
    coreai.export(step, x, path=path, state=state)
    model = coreai.load(path)
    for _ in range(3):
        state, expected = step(state, x)
        assert_close(tuple(model.predict({"x": x}).values()), expected)
        assert_close(model.state, state)


def test_loops_and_branches_stay_so(path):
    weight = normal(20, 20)

    def step(state, n):
        def collatz(carry):
            n, y = carry
            return lax.cond(n % 2 == 0, lambda: (n // 2, y), lambda: (3 * n + 1, weight @ y))

        _, y = lax.while_loop(lambda carry: carry[0] > 1, collatz, (n % 50, state))
        return y / jnp.linalg.norm(y), lax.fori_loop(0, n % 9, lambda i, _: i, -1)

    state = normal(20)
    coreai.export(step, np.int32(6), path=path, state=state)
    assert "coreai.while" in program(path) and "coreai.if" in program(path)
    model = coreai.load(path)
    for n in np.int32([7, 0, 9]):
        state, expected = step(state, n)
        assert model.predict({"n": n})["output"] == expected
        assert_close(model.state, state)


def test_float16_state_refuses_what_it_cannot_hold(path):
    report = coreai.export(lambda old, x: (x, old), x, path=path, state=x, precision="float16")
    assert report.states == {"state": 4}
    model = coreai.load(path)
    with pytest.raises(ValueError, match="values that do not fit"):
        model.state = 1e6 * x
    assert_close(model.state, x)


def test_refusals(path):
    with pytest.raises(coreai.UnsupportedError, match=r"`eigh` at .*test_export.py:\d+"):
        coreai.export(stateless(lambda x: jnp.linalg.eigh(x)), np.eye(2), path=path, state=())
    with pytest.raises(coreai.UnsupportedError, match="`images=` is for Core ML"):
        coreai.export(add, x, path=path, images=["x"])
    with pytest.raises(ValueError, match=r"ends in \.aimodel"):
        coreai.export(add, x, path=path.with_suffix(".mlpackage"))
    assert list(path.parent.iterdir()) == []


def test_verify_notices_another_step(path):
    coreai.export(add, x, path=path)
    assert coreai.verify(add, path, [x, 2 * x]).steps == 2
    with pytest.raises(coreai.VerificationError, match="differs from JAX at step 1"):
        coreai.verify(lambda state, x: add(state, 2 * x), path, [x], state=axnt.init(add, x))


def test_a_difference_names_the_line_where_it_begins(path, monkeypatch):
    @implicit
    @restores(total=np.ones(2))
    def step(x):
        global total
        wave = jnp.sin(x + total)
        total = total + 2 * wave
        return total * x

    monkeypatch.setattr(_operations, "_UNARY", _operations._UNARY - {"sin"})
    monkeypatch.setitem(_operations._OTHERS, "sin", lambda _, x: _operations.Call("cos", [x]))
    line = inspect.unwrap(step).__code__.co_firstlineno + 4
    with pytest.raises(coreai.VerificationError, match=rf"first leaves JAX at .*py:{line},"):
        coreai.export(step, x, path=path)
    assert not list(path.parent.iterdir())


def test_what_cannot_be_loaded_says_why(path):
    coreai.export(add, x, path=path)
    with pytest.raises(ValueError, match="one backend"):
        coreai.load(path, backend="simulator")
    (path / "main.mlirb").write_bytes((path / "main.mlirb").read_bytes()[:200])
    with pytest.raises(RuntimeError, match=r"cannot be loaded\. If it is damaged"):
        coreai.load(path)
    metadata = json.loads((path / "metadata.json").read_text())
    for custom, match in [({"axnt.layout": '{"version": 2}'}, "Upgrade axnt"), ({}, "no axnt")]:
        (path / "metadata.json").write_text(
            json.dumps(metadata | {"creatorDefinedMetadata": custom})
        )
        with pytest.raises(ValueError, match=match):
            coreai.load(path)


def test_layout_1_still_opens():
    """`add(rows)` adds to `inner.total` and counts them; `peek()` gives `gain * inner.total`."""
    model = coreai.load(ROOT / "tests/fixtures/layout_v1.aimodel")
    fixed = {"gain": np.float32(3), "key": jax.random.key(5)}
    inner = State(seen=False, total=np.ones(2))
    assert_close(model.state, State(count=0, inner=inner, last=np.zeros(2), **fixed))
    for count in (1, 3):
        model.predict({"rows": np.tile(x, (count, 1))}, "add")
    assert_close(model.predict({}, "peek")["output"], 3 * (1 + 4 * x))
    inner = State(seen=True, total=1 + 4 * x)
    assert_close(model.state, State(count=4, inner=inner, last=x, **fixed))


def test_a_script_writes_this_format_when_its_path_says_so(path):
    printed = finish(start_python("export/audio.py", "--out", path, "--frames", 40))
    assert "On the whole stream: matches JAX over 40 steps (run by Core AI's runtime" in printed
