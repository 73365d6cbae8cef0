"""Meshes, solvers, `eval_shape`, `disable_jit` and Flax, inside a boundary."""

from importlib.util import find_spec

import diffrax
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import optimistix
import pytest
from jax import lax
from jax.sharding import AxisType
from state.blocks import XS, assert_leaves_close, cell, chain, update
from support import assert_close, eager_and_jitted, raises_each_time

from axnt import implicit, init, managed, next_key, restores
from axnt.quax._interpreter import Interpreter
from axnt.quax.examples.unitful import Unitful, meters

ROWS = np.arange(12, dtype=np.float32).reshape(3, 4) / 10


@restores(total=jnp.zeros_like, lagged=jnp.zeros_like)
def accumulate(x):
    global total, lagged
    total, lagged = jax.nn.relu(0.5 * total) + jnp.where(x > 0, x, 0), total
    return total


def accumulated(rows):
    totals = [np.zeros(4)]
    for row in rows:
        totals.append(0.5 * totals[-1] + row)
    return totals[-2:]


stacked = managed("rows", per_iteration=True)(implicit(accumulate))
LOOPS = {
    "scan": (lambda xs: lax.map(accumulate, xs), accumulated(ROWS)),
    "cond": (
        lambda xs: lax.map(lambda x: lax.cond(True, jax.checkpoint(accumulate), jnp.sin, x), xs),
        accumulated(ROWS),
    ),
    "stacked": (lambda xs: lax.map(lambda x: stacked(..., x), xs), [0 * ROWS, ROWS]),
}


@pytest.mark.parametrize("name", LOOPS)
@pytest.mark.parametrize("is_manual", [False, True], ids=["explicit", "shard_map"])
def test_a_loop_starts_from_defaults_on_a_mesh(name, is_manual):
    loop, expected = LOOPS[name]
    step, columns = implicit(loop), jax.P(None, "d")
    with jax.set_mesh(jax.make_mesh((2,), ("d",), axis_types=(AxisType.Explicit,))):
        if is_manual:
            spec = columns if name == "stacked" else jax.P("d")
            step = jax.shard_map(step, in_specs=(spec, columns), out_specs=(spec, columns))
        rows, step = jax.device_put(ROWS, columns), jax.jit(step)
        for start in (None, init(step, rows)):
            assert_leaves_close(step(start, rows)[0], expected)


def test_a_state_that_all_devices_share_stays_replicated():
    def loss(rows):
        return lax.map(jax.checkpoint(lambda row: cell(lax.psum(row.sum(), "d"))), rows).sum()

    columns = jax.P(None, "d")
    with jax.set_mesh(jax.make_mesh((2,), ("d",), axis_types=(AxisType.Explicit,))):
        specs = jax.P(), columns
        step = jax.shard_map(implicit(jax.grad(loss)), in_specs=specs, out_specs=specs)
        result = jax.jit(step)(None, jax.device_put(ROWS, columns))
    slope = jax.grad(lambda rows: chain(0.25, rows.sum(1))[1])(ROWS)
    assert_leaves_close(result, (chain(0.25, ROWS.sum(1))[0], slope))


@restores(rate=2.0)
def decay(t, y, args):
    return -rate * y


def integrate(field, y):
    term = diffrax.ODETerm(field)
    return diffrax.diffeqsolve(term, diffrax.Heun(), 0, 1, 0.25, y, max_steps=4).ys[0]


def find_root(field, y):
    solver = optimistix.Newton(1e-5, 1e-5)
    return optimistix.root_find(lambda z, _: field(0, z, None) + y, solver, y, max_steps=4).value


@eager_and_jitted
@pytest.mark.parametrize("solve", [integrate, find_root])
@jax.check_tracer_leaks(False)  # The solvers themselves do not pass it.
def test_a_block_that_only_reads_works_inside_a_solver(wrap, solve):
    step, y = wrap(implicit(lambda y: solve(decay, y))), jnp.ones(())
    exact = {integrate: lambda r: (1 - r / 4 + r * r / 32) ** 4, find_root: lambda r: 1 / r}[solve]
    for rate in (1.0, 0.5):
        state, result = step({"rate": jnp.float32(rate)}, y)
        assert_close((state.rate, result), (rate, exact(rate)))
    assert_close(jax.grad(lambda s: step(s, y)[1])(state).rate, jax.grad(exact)(0.5), 1e-4)


@eager_and_jitted
def test_a_library_jit_reads_each_branch_and_never_writes(wrap):
    helper = eqx.filter_jit(lambda y: decay(0, y, None))
    child = managed("{name}")(implicit(lambda name, y: helper(y)))
    step = wrap(implicit(lambda y: (child(..., "a", y), child(..., "b", y))))
    for rate in (3.0, 4.0):
        assert step({"a": {"rate": jnp.float32(rate)}}, jnp.ones(()))[1] == (-rate, -2)
    writer = wrap(implicit(lambda x: eqx.filter_jit(cell)(x)))
    raises_each_time(NameError, "'h' is written.*may only read", writer, None, jnp.ones(()))


@eager_and_jitted
@pytest.mark.parametrize("eval_shape", [jax.eval_shape, eqx.filter_eval_shape])
def test_eval_shape_leaves_the_state_alone(wrap, eval_shape):
    def looped(xs):
        return lax.map(cell, xs), next_key()

    @implicit
    def step(x):
        assert eval_shape(looped, XS)[0].shape == (3,)
        return cell(x + jnp.zeros(eval_shape(cell, x).shape))

    assert_leaves_close(wrap(step)({"h": 0.5}, XS[0]), [update(0.5, XS[0])] * 2)
    assert eval_shape(cell, XS[0]).shape == ()


@eager_and_jitted
def test_what_eval_shape_has_cached_is_still_refused_under_jit(wrap):
    def helper(x):
        return cell(x)

    step = wrap(implicit(lambda x: (jax.eval_shape(helper, x), jax.jit(helper)(x))[1]))
    raises_each_time(NameError, "'h'.*`helper`", step, {"h": 0.5}, XS[0])


row = managed("row", per_iteration=True)(implicit(cell))


@pytest.mark.parametrize(
    "fn",
    [
        lambda xs: lax.map(cell, xs),
        lambda xs: lax.fori_loop(0, 3, lambda i, y: y + cell(xs[i]), 0.0),
        lambda xs: lax.while_loop(lambda y: y < 2, lambda y: y + cell(xs[0]), 0.0),
        lambda xs: lax.map(lambda _: jax.random.normal(next_key()), xs),
        lambda xs: lax.scan(lambda y, x: (row(..., x * y), None), 1.0, xs, reverse=True),
        jax.grad(lambda xs: lax.map(cell, xs).sum()),
    ],
)
def test_loops_run_under_disable_jit(fn):
    step, xs = jax.jit(implicit(fn)), jnp.array(XS)
    expected = step(step(None, xs)[0], xs)
    with jax.disable_jit(), jax.check_tracer_leaks(False):
        assert_close(step(step(None, xs)[0], xs), expected)


def test_disable_jit_keeps_the_single_restore_outside_loops():
    with jax.disable_jit():
        raises_each_time(RuntimeError, "already", implicit(lambda: cell(cell(1.0))), None)


@pytest.mark.skipif(not find_spec("flax"), reason="needs flax")
@eager_and_jitted
@pytest.mark.parametrize("start", [None, {"h": 0.25}])
def test_flax_nnx_trains_inside_a_boundary(wrap, start):
    from flax import nnx

    def build():
        rngs = nnx.Rngs(0)
        model = nnx.Sequential(nnx.Linear(3, 3, rngs=rngs), nnx.Dropout(0.5, rngs=rngs))
        return model, nnx.Optimizer(model, optax.sgd(0.1), wrt=nnx.Param)

    def train(model, optimiser, scale):
        model(XS)
        optimiser.update(model, nnx.grad(lambda model: scale * model(XS).sum())(model))
        return nnx.state(model, nnx.Param)

    step = implicit(lambda model, optimiser: train(model, optimiser, cell(1.0)))
    _, weights = (step if wrap is not jax.jit else nnx.jit(step))(start, *build())
    assert_leaves_close(weights, train(*build(), update(0.25, 1.0)))


@eager_and_jitted
def test_dispatch_serves_the_reads_and_the_commit(wrap, monkeypatch):
    from axnt._tracing.interpreter import BoundaryInterpreter

    served, dispatch = [], BoundaryInterpreter.dispatch
    monkeypatch.setattr(
        BoundaryInterpreter,
        "dispatch",
        lambda s, p, *a: served.append(p.name) or dispatch(s, p, *a),
    )
    assert issubclass(BoundaryInterpreter, Interpreter)
    state, _ = wrap(implicit(lambda xs: lax.map(cell, xs)))({"h": 0.25}, XS)
    assert served == ["read_state", "commit_state"]
    assert_close(state.h, chain(0.25, XS)[0])


@restores(length=Unitful(jnp.ones(()), meters))
def stretch(x):
    global length
    length = length + length
    return x


@pytest.mark.parametrize("reach", [stretch, lambda x: lax.map(stretch, x[None])[0]])
def test_an_eager_step_meets_a_value_whatever_it_did_before(reach):
    step = implicit(lambda x, far: cell(reach(x) if far else x))
    state = step(step(None, XS[0], False)[0], XS[0], False)[0]
    for _ in range(2):
        length = step(step(state, XS[0], True)[0], XS[0], True)[0].length
        assert (length.array, length.units) == (4, {meters: 1})


def test_a_first_value_under_an_eager_derivative_needs_init():
    step = implicit(lambda x: cell(jax.grad(stretch)(x)))
    raises_each_time(TypeError, r"'length'.*axnt\.init", step, {"h": 0.5}, 1.0)
    assert step(None, 1.0)[0].length.array == step(init(step, 1.0), 1.0)[0].length.array == 2


def test_a_read_inside_a_solver_leaves_the_step_around_it_cached():
    traces, scaled = [], restores(factor=2.0)(lambda x: factor * x)

    @jax.jit
    @implicit
    def step(x):
        traces.append(None)
        return eqx.filter_jit(lambda x: scaled(x))(x)

    for value in np.float32([2, 3, 4]):
        assert step({"factor": value}, 5.0)[1] == 5 * value
        lax.cond(True, lambda: 1, lambda: 2)  # Stale traces are evicted here.
    assert len(traces) == 1
    with jax.check_tracer_leaks():
        assert step({"factor": 6.0}, 5.0)[1] == 30
