"""Pure steps, and the state of every kind that a step may have."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from coreml.device_patterns import counts
from export.packages import both_precisions, export_pure, normal
from jax import lax
from support import assert_close

from axnt import State, coreml, implicit, managed, restores

x = normal(4)


def swap(state, x):
    return x, state


@both_precisions
@pytest.mark.parametrize(
    "values",
    [
        np.uint32([[0, 2**32 - 1], [2**31, 7]]),
        np.int8([[-128, 127], [0, -1]]),
        np.uint16([[65535, 0], [2049, 1]]),
        np.array([[1.5, -3e38], [1e-20, 0]], jnp.bfloat16),
        np.complex64([[1 + 2j, 0], [-3j, 0.5]]),
        np.arange(128, dtype=np.int32).reshape((2,) * 7),
        np.arange(-2000, 2000, dtype=np.int32).reshape(2, -1) ** 3,
        jax.random.split(jax.random.key(3), (2, 2)),
    ],
    ids=lambda values: f"{values.dtype}{values.ndim}",
)
def test_state_inputs_and_outputs_of_any_dtype(values, precision, path):
    first, second = values
    coreml.export(swap, first, path=path, state=first, precision=precision)
    model = coreml.load(path)
    assert_close(model.state, first, 0)
    assert_close(model.predict({"x": second})["output"], first, 0)
    assert_close(model.state, second, 0)
    model.state = first
    assert_close(model.predict({"x": second})["output"], first, 0)


@both_precisions
def test_random_numbers_have_the_bits_of_jax(precision, path):
    @implicit
    @restores(key=jax.random.key(7))
    def draw(x):
        global key
        key, *keys = jax.random.split(key, 4)
        bits, uniform = jax.random.bits(keys[0], (70, 70)), jax.random.uniform(keys[1], (5,))
        return {"bits": bits, "uniform": uniform, "token": jax.random.categorical(keys[2], x)}

    coreml.export(draw, x, path=path, precision=precision)
    model, state = coreml.load(path), None
    for _ in range(3):
        state, expected = draw(state, x)
        assert_close(model.predict({"x": x}), expected, 0)
    assert_close(model.state, state, 0)


def test_writes_to_a_ref_are_kept(path):
    def fn(x):
        total = jax.new_ref(jnp.zeros(4))
        total[1] = 5.0

        def add(i, _):
            total[...] += i * x

        lax.fori_loop(0, 50, add, None)
        return total[...]

    _, run = export_pure(fn, x, path=path)
    assert_close(run(-x), np.float32([0, 5, 0, 0]) - 1225 * x)


def test_a_ref_from_outside_is_refused(path):
    total = jax.new_ref(jnp.zeros(4))

    def fn(x):
        total[...] += x
        return total[...]

    with pytest.raises(coreml.UnsupportedError, match=r"closes over a `jax\.Ref`"):
        export_pure(fn, x, path=path)


def test_prints_are_left_out(path):
    def fn(x):
        jax.debug.print("{}", x)
        return lax.map(lambda x: (jax.debug.callback(print, x), 2 * x)[1], x)

    assert_close(export_pure(fn, x, path=path)[1](-x), -2 * x)


def test_state_that_is_not_used_costs_nothing_and_state_that_is_only_read_is_a_weight(path):
    def step(state, x):
        return {**state, "count": state["count"] + 1}, state["model"](x)

    unused = normal(300, 300), jnp.zeros(3, jnp.float8_e4m3fn), jax.random.key(0, impl="rbg"), "a"
    model = eqx.nn.MLP(4, 4, 512, 1, key=jax.random.key(0))
    state = {"model": model, "unused": unused, "empty": np.zeros(0), "count": 0}
    report = coreml.export(step, x, path=path, state=state)
    assert report.size < 60_000 and report.states == {"count": 6}
    assert counts(path)["linear"] == 2
    package = coreml.load(path)
    assert_close(package.predict({"x": -x})["output"], model(-x))
    package.state = {**state, "count": 41}
    package.predict({"x": x})
    assert package.state["count"] == 42
    with pytest.raises(ValueError, match="'model/layers/0/bias' was fixed at export"):
        package.state = {**state, "model": eqx.nn.MLP(4, 4, 512, 1, key=jax.random.key(1))}
    with pytest.raises(coreml.VerificationError, match="fixed another value"):
        other = {**state, "model": eqx.nn.MLP(4, 4, 512, 1, key=jax.random.key(1))}
        coreml.verify(step, path, [x], state=other)


@pytest.mark.parametrize(
    "step, message",
    [
        (lambda s, x: (s + x, x), r"given the state float32\[\], and returns float32\[4\]"),
        (lambda s, x: ({"a": s}, x), "keeps its structure"),
        (lambda s, x: x, r"returns `\(state, result\)`"),
    ],
)
def test_a_pure_step_must_give_back_its_kind_of_state(step, message, path):
    with pytest.raises(TypeError, match=message):
        coreml.export(step, x, path=path, state=0.0)


@restores(total=np.zeros(4))
def add(x):
    global total
    total += x
    return total


def test_a_state_that_is_one_level_off_is_refused(path):
    step = implicit(lambda x: managed("inner")(implicit(add))(..., x))
    trained, _ = step(None, x)
    for wrong in (trained.inner, State(outer=trained)):
        with pytest.raises(
            ValueError, match=r"lacks 'inner/total'.*no function uses its '.*total'"
        ):
            coreml.export(step, x, path=path, state=wrong)
    coreml.export(step, x, path=path, state=State(inner=trained.inner, optimiser=1.0))
    assert_close(coreml.load(path).predict({"x": x})["output"], 2 * x)


def test_a_boundary_behind_a_plain_function_starts_from_a_part_of_its_state(path):
    step = implicit(lambda x: add(x) + managed("inner")(implicit(add))(..., x))
    coreml.export(lambda state, x: step(state, x), x, path=path, state={"total": x})
    assert_close(coreml.load(path).predict({"x": x})["output"], 3 * x)


def test_a_kalman_filter(path):
    motion, sensor = np.eye(4) + np.eye(4, k=2), np.eye(2, 4)

    def step(state, seen):
        mean, spread = motion @ state[0], motion @ state[1] @ motion.T + 0.01 * np.eye(4)
        doubt = sensor @ spread @ sensor.T + 0.25 * np.eye(2)
        gain = jax.scipy.linalg.solve(doubt, sensor @ spread, assume_a="pos").T
        surprise = seen - sensor @ mean
        fit = surprise @ jnp.linalg.inv(doubt) @ surprise + jnp.log(jnp.linalg.det(doubt))
        return (mean + gain @ surprise, spread - gain @ sensor @ spread), fit

    start, track = (np.zeros(4), np.eye(4)), normal(200, 2).cumsum(0)
    coreml.export(step, track[0], path=path, state=start)
    assert coreml.verify(step, path, track, state=start).largest_error < 1e-4


@pytest.mark.parametrize("size", [512, 1000, 4096])
def test_a_long_transform_needs_no_large_matrix(size, path):
    fn = lambda x: jnp.fft.irfft(jnp.fft.rfft(x) * 1j)  # noqa: E731
    report, run = export_pure(fn, normal(size), path=path)
    assert report.size < 300_000
    assert_close(run(normal(size, seed=1)), fn(normal(size, seed=1)), 1e-4)


@pytest.mark.parametrize(
    "fn, example, message",
    [
        (jnp.fft.fft, normal(2053), r"test_any_model\.py.*prime factor 2053"),
        (
            lambda x: x.astype(jnp.float8_e4m3fn).astype(float),
            x,
            r"test_any_model\.py.*Use float32",
        ),
        (lambda n: jax.random.bits(jax.random.key(n, impl="rbg")), 0, "default generator"),
        (lambda x: x, np.zeros(0), "Input 'xs_0' is empty"),
        (lambda x: x, jax.ShapeDtypeStruct(jax.export.symbolic_shape("n"), "float32"), "symbolic"),
    ],
)
def test_refusals(fn, example, message, path):
    with pytest.raises(coreml.UnsupportedError, match=message):
        export_pure(lambda x: fn(x), example, path=path)


def test_64_bits_are_refused_with_their_line(path):
    with jax.enable_x64(), pytest.raises(ValueError, match=r"`float64` at .*test_any_model\.py"):
        export_pure(lambda x: jnp.sin(x.astype("float64")).astype("float32"), x, path=path)


def test_a_primitive_that_jax_cannot_lower_is_refused_with_its_line(path):
    native = jax.extend.core.Primitive("native")
    native.def_abstract_eval(lambda x: x)
    with pytest.raises(coreml.UnsupportedError, match=r"`native` at .*test_any_model\.py"):
        export_pure(lambda x: native.bind(x), x, path=path)


@pytest.mark.parametrize("dtype", [np.uint32, np.int8])
def test_bit_operations_on_large_arrays(dtype, path):
    a, b = np.random.default_rng(0).integers(0, 2**32, (2, 5000)).astype(dtype)
    fn = lambda a, b: (a ^ b, a & b[0], a | 0x55)  # noqa: E731
    assert_close(export_pure(fn, 0 * a, 0 * b, path=path)[1](a, b), fn(a, b), 0)
