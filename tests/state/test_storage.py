"""State goes through JAX's own tools into a fresh process, and across devices and processes."""

import pickle
import socket
import traceback

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest
from support import ROOT, assert_close, finish, run_python, start_python

from axnt import (
    State,
    deserialise_filter,
    implicit,
    init,
    managed,
    restores,
    resume,
    serialise_filter,
)

MODEL = """
import jax, numpy as np
from axnt import implicit, init, managed, restores

@managed("layer.{i}")
@implicit
@restores(rng=jax.random.key(0), count=0, pair={"a": np.ones(2, np.float32)})
def draw(i):
    global rng, count
    rng, key = jax.random.split(rng)
    count += 1
    return jax.random.uniform(key) + count + pair["a"].sum()

step = jax.jit(implicit(lambda: draw(..., 0) * draw(..., 1)))
"""


@pytest.fixture(scope="module")
def step():
    namespace = {"__name__": "model"}
    exec(MODEL, namespace)
    return namespace["step"]


def test_a_run_resumes_its_random_stream_in_a_new_process(step, tmp_path):
    state, _ = step(step(None)[0])
    (tmp_path / "pickle").write_bytes(pickle.dumps(state))
    eqx.tree_serialise_leaves(tmp_path / "state.eqx", state, serialise_filter(state))
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "orbax", state)
    (tmp_path / "step").write_bytes(jax.export.export(step)(state).serialize())
    resume = f"""
import pathlib, pickle, sys
import axnt, equinox as eqx, jax, orbax.checkpoint as ocp
folder = pathlib.Path(sys.argv[1])
exported = jax.export.deserialize(bytearray((folder / "step").read_bytes()))
unpickled = pickle.loads((folder / "pickle").read_bytes())
print(exported.call(unpickled)[1])
{MODEL}
print(step(unpickled)[1])
like = init(step)
spec = axnt.deserialise_filter(like)
print(step(eqx.tree_deserialise_leaves(folder / "state.eqx", like, spec))[1])
print(step(ocp.StandardCheckpointer().restore(folder / "orbax", init(step)))[1])
"""
    assert_close(list(map(float, run_python(resume, tmp_path).split())), [step(state)[1]] * 4)


@pytest.mark.parametrize("keys", [("a", "c"), ("a",), ("a", "b", "c")])
def test_orbax_refuses_a_model_whose_keys_differ(tmp_path, keys):
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "saved", State(a=jnp.ones(2), b=jnp.ones(2)))
        checkpointer.wait_until_finished()
        with pytest.raises(ValueError, match="do not match"):
            checkpointer.restore(tmp_path / "saved", State({key: jnp.zeros(2) for key in keys}))


@pytest.mark.parametrize("keys", [("a", "c"), ("a",), ("a", "b", "c")])
def test_equinox_refuses_a_model_whose_keys_differ(tmp_path, keys):
    saved, like = State(a=jnp.ones(2), b=jnp.ones(2)), State({key: jnp.zeros(2) for key in keys})
    eqx.tree_serialise_leaves(tmp_path / "saved", saved, serialise_filter(saved))
    with pytest.raises(RuntimeError) as caught:
        eqx.tree_deserialise_leaves(tmp_path / "saved", like, deserialise_filter(like))
    assert "different keys" in "".join(traceback.format_exception(caught.value))


def test_equinox_needs_no_filter_without_prng_keys(tmp_path):
    state = State({"layer.0": State(a=jnp.arange(2.0))}, n=jnp.int32(3))
    eqx.tree_serialise_leaves(tmp_path / "saved", state)
    like = jax.tree.map(jnp.zeros_like, state)
    assert_close(eqx.tree_deserialise_leaves(tmp_path / "saved", like), state)


def test_the_stored_equinox_file_opens():
    like = State(count=jnp.int32(0), rng=jax.random.key(0))
    path = ROOT / "tests/fixtures/state_v1.eqx"
    state = eqx.tree_deserialise_leaves(path, like, deserialise_filter(like))
    assert_close(state, State(count=3, rng=jax.random.key(7)))


def test_the_stored_pickle_opens():
    state = pickle.loads((ROOT / "tests/fixtures/state_v1.pickle").read_bytes())
    branch = State(cache=jnp.arange(3.0), rng=jax.random.key(7))
    expected = State({"layer.0": branch}, count=jnp.int32(3), pair={"a": np.float32(0.5)})
    assert jax.tree.structure(state) == jax.tree.structure(expected)
    assert_close(resume(state, expected), expected)
    reader = managed("layer.0")(implicit(restores(rng=jax.random.key(0))(lambda: rng)))
    assert_close(jax.jit(implicit(lambda: reader(...)))(state)[1], jax.random.key(7))


@restores(rows=lambda x: jnp.zeros(x.shape))
def accumulate(x):
    global rows
    rows += x
    return rows


def looped(x):
    return jax.lax.fori_loop(0, 2, lambda i, _: accumulate(x), x)


@pytest.mark.parametrize("axis_type", [jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit])
@pytest.mark.parametrize("fn, times", [(accumulate, 1), (looped, 2)])
@pytest.mark.parametrize("manual", [False, True])
def test_state_keeps_its_sharding_and_is_donated(axis_type, fn, times, manual):
    mesh, spec = jax.make_mesh((2,), ("data",), (axis_type,)), jax.P("data")
    step, x = implicit(fn), jnp.arange(8.0).reshape(4, 2)
    sharding = jax.NamedSharding(mesh, spec)
    state, sharded = jax.device_put((init(step, x), x), sharding)
    if manual:
        step = jax.shard_map(step, mesh=mesh, in_specs=spec, out_specs=spec)
    step = jax.jit(step, donate_argnums=0)
    with jax.set_mesh(mesh):
        for _ in range(2):
            given, (state, _) = state, step(state, sharded)
            assert given.rows.is_deleted()
            assert state.rows.sharding.is_equivalent_to(sharding, 2)
    assert_close(state.rows, 2 * times * x)


DATA_PARALLEL = """
import sys
import jax, jax.numpy as jnp, numpy as np
from axnt import implicit, init, restores

@jax.jit(donate_argnames="state")
@implicit
@restores(weights=np.zeros(2, np.float32), mean=np.zeros(2, np.float32))
def step(x):
    global weights, mean
    mean = 0.5 * mean + 0.5 * x.mean(0)
    weights -= 0.01 * jax.grad(lambda w: jnp.mean((x @ w - 1) ** 2))(weights)

jax.config.update("jax_num_cpu_devices", 1)
if len(sys.argv) > 1:
    address = f"127.0.0.1:{sys.argv[1]}"
    jax.distributed.initialize(
        address, 2, int(sys.argv[2]), cluster_detection_method="deactivate",
        coordinator_bind_address=address,
    )
mesh = jax.make_mesh((jax.device_count(),), ("data",), (jax.sharding.AxisType.Auto,))
data = np.arange(16, dtype=np.float32).reshape(8, 2)
sharding = jax.NamedSharding(mesh, jax.P("data"))
x = jax.make_array_from_callback(data.shape, sharding, data.__getitem__)
state, _ = step(jax.device_get(init(step, x)), x)
print("result", jax.device_count(), *np.concatenate(jax.device_get(state)))
"""


def test_two_processes_match_one():
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    processes = [start_python("-c", DATA_PARALLEL, port, rank) for rank in range(2)]
    try:
        printed = [run_python(DATA_PARALLEL), *map(finish, processes)]
    finally:
        for process in processes:
            process.kill()
    single, *pair = [np.array(text.split("result")[1].split(), float) for text in printed]
    assert_close(single, np.array([1, 3.5, 4, 0.14, 0.16]))
    for result in pair:
        assert_close(result, np.array([2, *single[1:]]))
