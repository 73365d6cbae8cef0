"""How state is stored: few tensors, few passes over a cache, and no trust in a cast to round."""

import jax.numpy as jnp
import numpy as np
import pytest
from coreml.device_patterns import counts, functions
from export.packages import both_precisions, normal
from jax import lax
from support import ROOT, assert_close

from axnt import State, coreml, implicit, managed, restores
from axnt.coreml import _package
from axnt.coreml._simulator import Simulator

x = np.float32([1, -2])


@pytest.mark.parametrize("rounding", ["every operation", "state"])
@pytest.mark.parametrize("size", [1, 1025])
def test_encodings_hold_however_a_device_rounds(rounding, size, path):
    @implicit
    @restores(real=np.zeros(size), whole=np.zeros(size, np.int32), held=np.zeros(size))
    def count(x):
        global real, whole, held
        real, whole, held = real + 101, whole - 1_000_001, x

    coreml.export(count, np.ones(size), path=path)
    simulator, layout = Simulator(path, rounding), _package.read_layout(path)
    tensors, generator = simulator.make_state(), np.random.default_rng(0)
    for turn in range(1, 200):
        signs, exponents = generator.choice([-1, 1], size), generator.uniform(-100, 127, size)
        x = np.float32(signs * 2 ** (exponents if turn % 2 else exponents.round()))
        x = np.nextafter(x, 0) if turn % 4 == 0 else x
        simulator.predict({"x": x}, tensors)
        held, real, whole = layout.decode(tensors)
        assert (real == 101 * turn).all() and (whole == -1_000_001 * turn).all()
        np.testing.assert_allclose(held, x, rtol=2e-7)


def states(path):
    _, inputs, _ = next(functions(path))
    typed = {x.name: x.type.stateType.wrappedType.tensorType for x in inputs}
    return {n: [axis.constant.size for axis in t.dimensions] for n, t in typed.items() if t.rank}


def test_small_leaves_and_flags_share_one_padded_tensor(path):
    @managed("layer{i}")
    @implicit
    @restores(mean=np.ones(2), calls=0, seen=False)
    def layer(i, x):
        global mean, calls, seen
        mean, calls, seen = mean + x, calls + i, x[0] > 0
        return mean

    coreml.export(implicit(lambda x: sum(layer(..., i, x) for i in range(10))), x, path=path)
    assert states(path) == {"shared": [128]}


WRITES = {
    "a row": lambda cache, rows, at: lax.dynamic_update_slice(cache, rows[:1], (at, 0)),
    "by index": lambda cache, rows, at: cache.at[at].set(rows[0]),
    "rows": lambda cache, rows, at: lax.dynamic_update_slice(cache, rows, (at, 0)),
    "rows by index": lambda cache, rows, at: cache.at[at + jnp.arange(4)].set(rows),
}


@both_precisions
@pytest.mark.parametrize("how", WRITES)
def test_writing_rows_is_one_pass_and_codes_only_those(how, precision, path):
    @implicit
    @restores(cache=np.zeros((4096, 8)))
    def step(rows, at):
        global cache
        cache = WRITES[how](cache, rows, at)
        return cache[at - 1]

    report = coreml.export(step, normal(4, 8), 2, path=path, precision=precision)
    # Reading the state counts as one pass too.
    assert report.costs["main"].bytes_written < 2.2 * report.states["cache"]
    calls = [(normal(4, 8, seed=i), at) for i, at in enumerate([0, 1, 4094, 4095, 5000, -1, -5000])]
    assert coreml.verify(step, path, calls)


@both_precisions
def test_state_that_a_function_only_reads_is_not_written(precision, path):
    @restores(table=np.ones((600, 2)), gain=2.0)
    def access(x, writes):
        global table, gain
        if writes:
            table, gain = table + x, gain + 1
        return gain * table[0]

    both = {"read": (implicit(access), x, False), "write": (implicit(access), x, True)}
    coreml.export_functions(both, path=path, precision=precision)
    assert "write_state" not in counts(path, "read")
    model = coreml.load(path)
    outputs = [model.predict({"x": x}, name)["output"] for name in ("read", "write", "read")]
    assert_close(outputs, [np.float32([2, 2]), 3 * (1 + x), 3 * (1 + x)])


def test_functions_that_start_a_key_differently(path):
    def reader(default):
        return implicit(restores(gain=default)(lambda x: gain * x))

    coreml.export_functions({"a": (reader(2.0), x), "b": (reader(3.0), x)}, path=path)
    model = coreml.load(path)
    assert_close([model.predict({"x": x}, name)["output"] for name in "ba"], [3 * x, 3 * x])


@restores(half=np.zeros(2, np.float16), seen=False, total=np.ones(2))
def _inner(x):
    global half, seen, total
    half, seen, total = x.astype(jnp.float16), True, total + x
    return total


@implicit
@restores(count=0)
def first_step(x):
    global count
    count += 1
    return managed("inner")(implicit(_inner))(..., x)


@implicit
@restores(cache=np.zeros((600, 2)), gain=2.0, unused=3)
def second_step(x):
    """What `layout_v2.mlpackage` was exported from."""
    global cache
    cache = cache.at[1].add(x)
    return gain * managed(first_step)(..., x) + cache[1]


@pytest.mark.parametrize("version, step", [(1, first_step), (2, second_step)])
def test_a_stored_package_verifies_and_takes_a_state(version, step):
    path = ROOT / f"tests/fixtures/layout_v{version}.mlpackage"
    assert coreml.verify(step, path, [x, -3.3 * x, 1e-9 * x])
    model, (state, _) = coreml.load(path), step(None, x)
    state = state._replace(
        count=-70_000, inner=state.inner._replace(total=np.float32([1e-20, 1e30]))
    )
    model.state = state
    np.testing.assert_allclose(model.state.inner.total, state.inner.total, 2e-7)
    state, expected = step(state, x)
    assert_close(model.predict({"x": x})["output"], expected)
    assert_close(model.state, state)


def test_a_bad_state_is_refused_and_changes_nothing(path):
    @implicit
    @restores(held=np.zeros(2), n=0)
    def swap(x):
        global held
        held = x
        return n

    coreml.export(swap, x, path=path, precision="float16")
    model = coreml.load(path)
    model.state = {"held": x, "n": 3}
    for error, message, state in [
        (ValueError, r"lacks \['n'\], and the package lacks \['m'\]", {"held": x, "m": 1}),
        (ValueError, r"State 'held' has shape \(2,\)", {"held": x[:1], "n": 1}),
        (TypeError, "State 'n' is int32", {"held": x, "n": 0.5}),
        (ValueError, "'held' is float16 in this package", {"held": 1e6 * x, "n": 1}),
    ]:
        with pytest.raises(error, match=message):
            model.state = state
    assert_close(model.state, State(held=x, n=3))


def test_bytes_that_move_into_a_wider_leaf_do_not_narrow_it(path):
    def step(state, x):
        small, _ = state
        return (small + 1, jnp.concatenate([small[1:].astype(int), x[None]])), ()

    start = np.zeros(2000, np.int8), np.zeros(2000, np.int32)
    coreml.export(step, 0, path=path, state=start, verify=False)
    assert coreml.verify(step, path, [70_001, -4097], state=start)
