"""Exports, run by `coreml.load`: by Core ML on a Mac, and simulated elsewhere."""

import collections
import functools
import sys

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from export.packages import both_precisions
from jax import lax
from support import ROOT, assert_close

from axnt import State, coreml, implicit, init, managed, pack, restores
from axnt._export import report as _report
from axnt.coreml._tools import ct
from quax.examples.unitful import Unitful, meters

x = np.array([1.0, -2.0], np.float32)


def holder(default):
    """Stores its input, and returns what it held."""

    @implicit
    @restores(held=default)
    def swap(value):
        global held
        old, held = held, value
        return old

    return swap


@restores(total=np.ones(2))
def add(x):
    global total
    total += x
    return total


step = implicit(add)


@both_precisions
def test_integers_are_exact(path, precision):
    values = np.array([0, 1, -1, 2049, -2049, 70000, 2**22, 2**31 - 1, -(2**31)], np.int32)
    values = np.append(values, np.random.default_rng(0).integers(-(2**31), 2**31, 999, np.int32))
    coreml.export(holder(0 * values), values, path=path, precision=precision)
    model = coreml.load(path)
    model.predict({"value": values})
    assert (model.state.held == values).all()
    assert (model.predict({"value": values})["output"] == values).all()


def test_float32_keeps_its_precision_at_every_size(path):
    generator = np.random.default_rng(0)
    values = generator.choice([-1, 1], 4000) * 10 ** generator.uniform(-30, 38, 4000)
    values = np.float32([*values, 0, np.inf, -np.inf, np.nan, 1e-12, 1e12, 65520, 256])
    coreml.export(holder(np.zeros_like(values)), values, path=path)
    model = coreml.load(path)
    model.predict({"value": values})
    for stored in (model.state.held, model.predict({"value": values})["output"]):
        np.testing.assert_allclose(stored, values, rtol=2e-7)


def test_counters_pass_2048(path):
    @implicit
    @restores(whole=0, real=0.0, small=0.0)
    def count(step):
        global whole, real, small
        whole, real, small = whole + 1, real + step, small + 0.001

    coreml.export(count, 1.0, path=path)
    model = coreml.load(path)
    for _ in range(3000):
        assert model.predict({"step": 1.0}) == {}
    assert (model.state.whole, model.state.real) == (3000, 3000)
    assert model.state.small == pytest.approx(3, abs=2e-4)


@both_precisions
@pytest.mark.parametrize(
    "default",
    [
        np.float32([1000, -np.inf]),
        np.float16([1, 2]),
        np.int32([-7, 70000]),
        np.array([True, False]),
    ],
)
def test_non_zero_defaults_from_a_zero_state(path, precision, default):
    zeros = np.zeros_like(default)
    coreml.export(holder(default), zeros, path=path, precision=precision)
    model = coreml.load(path)
    for _ in range(2):
        assert model.state.held.dtype == default.dtype
        assert model.state.held.tolist() == default.tolist()
        outputs = [model.predict({"value": zeros})["output"].tolist() for _ in range(2)]
        assert outputs == [default.tolist(), [0, 0]]
        model.reset()


@both_precisions
def test_indices_above_32767(path, precision):
    table = jnp.arange(70001.0)[:, None] % 1009
    coreml.export(
        implicit(lambda ids: table[ids]), np.int32([1, 2]), path=path, precision=precision
    )
    assert_close(
        coreml.load(path).predict({"ids": [40000, 70000]})["output"],
        table[np.array([40000, 70000])],
    )


@both_precisions
def test_awkward_state_graphs(path, precision):
    @implicit
    @restores(state=0.0, mul_0=np.zeros(2), unused=np.zeros(2), constant=0.0, x=np.zeros(2))
    def update(v):
        global state, mul_0, constant, x
        state, constant, mul_0, x = v.sum(), 3.0, x, mul_0 + v
        return {"a": x, "b": x, "v": v, "fixed": jnp.ones(2), "list": state}

    outer = implicit(lambda x: managed(update)(..., x))
    assert coreml.export(outer, x, path=path, precision=precision).verification
    assert set(coreml.load(path).predict({"x": x})) == {"a", "b", "v", "fixed", "list_"}


@both_precisions
def test_a_cache_written_by_index_drops_what_is_out_of_range(path, precision):
    @implicit
    @restores(cache=np.zeros((3, 2)), heads=np.zeros((2, 3)), i=0)
    def write(row):
        global cache, heads, i
        cache, heads, i = cache.at[i].set(row), heads.at[:, i].add(row), i + 1

    coreml.export(write, x, path=path, precision=precision)
    model = coreml.load(path)
    for n in range(1, 6):
        model.predict({"row": n * x})
    expected = np.outer([1, 2, 3], x)
    assert_close(model.state, State(cache=expected, heads=expected.T, i=5))


@both_precisions
def test_control_flow(path, precision):
    inner = managed("inner")(jax.jit(step))

    @implicit
    def run(xs, n):
        ys = lax.map(lambda x: lax.cond(x[0] > 0, add, jnp.sin, x), xs)
        return ys, lax.fori_loop(0, n, lambda i, y: 0.5 * inner(..., jax.nn.relu(y)), ys[0])

    xs = np.float32([[1, 2], [-1, 3], [2, 0]])
    coreml.export(run, xs, 2, path=path, precision=precision)
    assert coreml.verify(run, path, [(xs, 0), (-xs, 3), {"n": 1, "xs": xs}]).steps == 3


def test_a_norm_does_not_overflow_in_float16(path):
    def norm(x):
        return (x - x.mean()) * lax.rsqrt(x.var() + 1e-12)

    big = np.float32([3000, -3000, 10, 0])
    coreml.export(implicit(norm), big, path=path, precision="float16")
    assert_close(coreml.load(path).predict({"x": big})["output"], norm(big), 2e-3)


def test_float16_halves_the_weights_and_keeps_masks_finite(path):
    w = np.random.default_rng(0).normal(size=(2, 50000)).astype(np.float32)
    masked = implicit(lambda x, keep: jax.nn.softmax(jnp.where(keep, x @ w, -1e30)[:4]))
    sizes = [
        coreml.export(masked, x, np.False_, path=path, precision=p).size for p in (None, "float16")
    ]
    assert sizes[1] < 0.6 * sizes[0]
    assert_close(coreml.load(path).predict({"x": x, "keep": False})["output"], np.full(4, 0.25))


Pair = collections.namedtuple("Pair", "low high")


@pytest.mark.parametrize(
    "result, names",
    [
        (lambda y: y, ["output"]),
        (lambda y: (y, y), ["output_0", "output_1"]),
        (lambda y: Pair(y, y), ["low", "high"]),
        (lambda y: {"a.b": [y]}, ["a_b_0"]),
    ],
)
def test_output_names(path, result, names):
    coreml.export(implicit(lambda x: result(add(x))), x, path=path)
    assert [each.name for each in ct.utils.load_spec(str(path)).description.output] == names


class Layer(eqx.Module):
    weight: jax.Array

    @jax.jit(static_argnames="times")
    @implicit
    def forward(self, batch, times, *, mode=None):
        return add(self.weight * batch["a"] * times + batch["b"])


@pytest.mark.parametrize("bound", [True, False])
def test_methods_pytrees_and_static_arguments(path, bound):
    layer, batch = Layer(jnp.array([2.0, 3.0])), {"a": x, "b": jax.ShapeDtypeStruct((), "float32")}
    call = (layer.forward,) if bound else (Layer.forward, layer)
    coreml.export(*call, batch, times=2, path=path)
    assert_close(
        coreml.load(path).predict({"batch_a": x, "batch_b": 1})["output"], np.float32([6, -10])
    )


@pytest.mark.parametrize("jit", [eqx.filter_jit, jax.jit])
@pytest.mark.parametrize("pick", [lambda model: model, lambda model: model.__call__])
def test_a_callable_model(path, jit, pick):
    class Scale(eqx.Module):
        weight: jax.Array

        @jit
        @implicit
        def __call__(self, audio):
            return add(self.weight * audio)

    coreml.export(pick(Scale(jnp.array(2.0))), x, path=path)
    assert_close(coreml.load(path).predict({"audio": x})["output"], 1 + 2 * x)


@pytest.mark.parametrize("form", [pack, State._asdict])
def test_starting_from_a_given_state(path, form):
    state = form(step(None, x)[0])
    donating = jax.jit(step, donate_argnames="state")
    coreml.export(donating, x, path=path, state=state)
    assert_close(coreml.load(path).predict({"x": x})["output"], 1 + 2 * x)
    assert coreml.verify(donating, path, [x], state=state)


@pytest.mark.parametrize("wraps", [functools.wraps(step), lambda fn: fn])
def test_a_wrapper_that_changes_and_packs_the_state(path, wraps):
    @wraps
    def halving(state, x):
        state, y = step(state, x)
        return pack(jax.tree.map(lambda leaf: leaf / 2, state)), y

    with pytest.raises(TypeError, match="give `state=`"):
        coreml.export(halving, x, path=path)
    coreml.export(halving, x, path=path, state=init(step, x))
    model = coreml.load(path)
    assert_close([model.predict({"x": x})["output"] for _ in range(2)], [1 + x, (1 + x) / 2 + x])


def test_pytrees_and_values_as_state(path):
    adam = optax.adam(0.1)

    @implicit
    @restores(moments=adam.init({"w": x}), length=Unitful(jnp.ones(2), meters))
    def update(x):
        global moments, length
        updates, moments = adam.update({"w": x}, moments)
        length = length * updates["w"]

    coreml.export(update, x, path=path)
    model = coreml.load(path)
    model.predict({"x": x})
    assert model.state.moments[0].count == 1
    assert_close(model.state.moments[0].mu["w"], 0.1 * x)
    assert_close(model.state.length.array, update(None, x)[0].length.array)


def test_functions_share_state_and_weights(path):
    w = np.random.default_rng(0).normal(size=(2, 50000)).astype(np.float32)
    other, seen = managed("other")(step), managed(holder(7.0))
    functions = {
        "fast": (implicit(lambda x: add(x) @ w), x),
        "slow": (implicit(lambda x: (add(x) + other(..., x)) @ w + seen(..., x[0])), x),
    }
    report = coreml.export_functions(functions, path=path)
    assert w.nbytes < report.size < 1.3 * w.nbytes
    model, state = coreml.load(path), None
    for name in ("fast", "fast", "slow", "fast", "slow"):
        state, expected = functions[name][0](state, x)
        assert_close(model.predict({"x": x}, function=name)["output"], expected, 1e-4)
    assert_close(model.state, state)
    declared = [list(each.state) for each in ct.utils.load_spec(str(path)).description.functions]
    assert declared[0] == declared[1]
    assert "slow(x: float32[2])" in str(report) and "other/total: 12 B" in str(report)


def test_functions_must_agree_on_a_key(path):
    functions = {"a": (holder(0.0), 1.0), "b": (holder(0), 1)}
    with pytest.raises(ValueError, match="disagree on state 'held'"):
        coreml.export_functions(functions, path=path)


def test_a_failed_export_leaves_the_path_untouched(path):
    coreml.export(step, x, path=path)
    with pytest.raises(NotImplementedError, match="cannot be exported"):
        coreml.export(implicit(lambda m: jnp.linalg.svd(m)), np.eye(2), path=path)
    assert coreml.verify(step, path, [x])
    assert list(path.parent.iterdir()) == [path]


def test_bad_paths_and_arguments(path):
    path.mkdir()
    (path / "notes.txt").write_text("mine")
    other = path.with_name("other.mlpackage")
    for error, message, call in [
        (FileExistsError, "not a package", lambda: coreml.export(step, x, path=path)),
        (ValueError, "ends in .mlpackage", lambda: coreml.export(step, x, path=path.parent)),
        (ValueError, "float16", lambda: coreml.export(step, x, path=other, precision="int8")),
        (TypeError, "but the state", lambda: coreml.export(step, init(step, x), x, path=other)),
        (TypeError, "@implicit", lambda: coreml.export(lambda s, x: x, x, path=other)),
        (ValueError, "'a_b'", lambda: coreml.export_functions({"a b": (step, x)}, path=other)),
        (TypeError, "tuple", lambda: coreml.export_functions({"a": step}, path=other)),
        (ValueError, "not an .mlpackage", lambda: coreml.load(path)),
        (FileNotFoundError, "no package", lambda: coreml.load(other)),
    ]:
        with pytest.raises(error, match=message):
            call()
    assert (path / "notes.txt").read_text() == "mine"


def test_bad_inputs_leave_the_state_as_it_was(path):
    coreml.export(holder(np.int32([1, 2])), np.int32([3, 4]), path=path)
    model = coreml.load(path)
    for error, message, call in [
        (ValueError, r"inputs \['value'\]", ({},)),
        (ValueError, r"'value' has shape \(2,\)", ({"value": [1, 2, 3]},)),
        (TypeError, "'value' is int32", ({"value": [0.5, 1.5]},)),
        (ValueError, "do not fit", ({"value": [2**40, 0]},)),
        (ValueError, "no function 'other'", ({"value": [1, 2]}, "other")),
        (TypeError, "takes a dict", (np.int32([1, 2]),)),
    ]:
        with pytest.raises(error, match=message):
            model.predict(*call)
    assert model.state.held.tolist() == [1, 2]
    assert model.backend == ("coreml" if sys.platform == "darwin" else "simulator")


def test_only_a_long_export_shows_progress(path, capfd, monkeypatch):
    monkeypatch.setattr(_report, "_QUIET_SECONDS", 3600)
    coreml.export(step, x, path=path)
    assert capfd.readouterr() == ("", "")
    monkeypatch.setattr(_report, "_QUIET_SECONDS", 0)
    coreml.export(step, x, path=path)
    assert "comparing the package with JAX" in capfd.readouterr().err


def test_the_stored_package_opens():
    model = coreml.load(ROOT / "tests/fixtures/layout_v1.mlpackage")
    assert_close(
        model.state,
        State(count=0, inner=State(half=np.float16(x * 0), seen=False, total=x * 0 + 1)),
    )
    for _ in range(2):
        assert set(model.predict({"x": x})) == {"output"}
    assert_close(
        model.state, State(count=2, inner=State(half=np.float16(x), seen=True, total=1 + 2 * x))
    )
