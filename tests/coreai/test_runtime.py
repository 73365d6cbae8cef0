"""The process that runs a model, and what an app sees without it."""

import asyncio
import concurrent.futures
import os
import signal

import numpy as np
import pytest
from coreai.authoring import AIModelAsset
from coreai.runtime import NDArray
from jax import lax
from support import assert_close, run_python

from axnt import coreai
from axnt.coreai import _lowering

one = np.int32(1)


def count(state, x):
    return state + x, state


def test_an_app_needs_only_zero_filled_buffers(path):
    coreai.export(count, one, path=path, state=np.int32(40))

    async def app():
        async with AIModelAsset.load(path).executable() as model:
            main = model.load_function("main")
            kinds = {name: main.desc.state_descriptor(name) for name in main.desc.state_names}
            state = {name: NDArray(np.zeros(x.shape, x.dtype)) for name, x in kinds.items()}
            calls = [await main({"x": NDArray(np.array(one))}, state) for _ in range(3)]
            return [outputs["output"].numpy().item() for outputs in calls]

    assert asyncio.run(app()) == [40, 41, 42]


def test_a_crash_of_the_runtime_is_an_error(path, monkeypatch):
    def divide(state, x):
        return state, lax.div(one, x)

    monkeypatch.setattr(_lowering, "with_xla_integers", lambda graph: graph)
    with pytest.raises(coreai.VerificationError, match="runtime crashed"):
        coreai.export(divide, one, path=path, state=())
    assert not path.exists()
    coreai.export(divide, one, path=path, state=(), verify=False)
    model, other = coreai.load(path), coreai.load(path)
    with pytest.raises(RuntimeError, match="runtime crashed"):
        model.predict({"x": 0})
    with pytest.raises(RuntimeError, match="Load the model again"):
        model.predict({"x": 1})
    assert other.predict({"x": 1}) == coreai.load(path).predict({"x": 1}) == {"output": 1}


def test_an_endless_call_can_be_interrupted(path):
    def spin(state, x):
        return state, lax.while_loop(lambda n: n != 0, lambda n: n * 3, x)

    coreai.export(spin, one, path=path, state=(), verify=False)
    model = coreai.load(path)
    pid = model._runner._worker._process.pid
    previous = signal.signal(signal.SIGALRM, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            signal.setitimer(signal.ITIMER_REAL, 0.2)
            model.predict({"x": one})
    finally:
        signal.signal(signal.SIGALRM, previous)
    with pytest.raises(ProcessLookupError):
        os.kill(pid, 0)


def test_inside_an_event_loop_and_in_silence(path, capfd):
    async def cell():
        assert coreai.export(count, one, path=path, state=one).verification
        return coreai.load(path).predict({"x": one})

    assert asyncio.run(cell()) == {"output": 1}
    assert "Loading" not in "".join(capfd.readouterr())


def test_models_and_threads_keep_apart(path):
    coreai.export(count, one, path=path, state=np.int32(0))
    models = [coreai.load(path), coreai.load(path)]
    coreai.export(count, one, path=path, state=np.int32(99))
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda i: models[i % 2].predict({"x": 1 + i % 2}), range(40)))
    assert_close([model.state for model in models], [20, 40])


def test_it_needs_no_coremltools_and_leaves_nothing_behind(path, tmp_path):
    (tmp_path / "scratch").mkdir()
    printed = run_python(
        """
        import sys, tempfile
        sys.modules["coremltools"] = sys.modules["torch"] = None
        tempfile.tempdir = sys.argv[2]
        from axnt import coreai
        coreai.export(lambda state, x: (state + x, state), 1, path=sys.argv[1], state=5)
        model = coreai.load(sys.argv[1])
        print(model.predict({"x": 1})["output"])
        """,
        path,
        tmp_path / "scratch",
    )
    assert printed == "5\n"
    assert list((tmp_path / "scratch").iterdir()) == []
