"""What many tests share."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

import jax
import numpy as np
import pytest

ROOT = Path(__file__).parent.parent

# Runs a test eagerly and under jit. Each test also calls twice, to hit JAX's caches.
eager_and_jitted = pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["eager", "jit"])


def _dtype(x):
    """As JAX would have it, so that a reference may be computed in NumPy's float64."""
    return jax.typeof(x).dtype


def _numbers(x):
    is_key = jax.dtypes.issubdtype(_dtype(x), jax.dtypes.prng_key)
    return np.asarray(jax.random.key_data(x) if is_key else x)


def assert_close(actual, expected, tolerance=1e-5):
    """Compares structure, shapes, dtypes and numbers. A Python number expects no one dtype."""
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for a, e in zip(jax.tree.leaves(actual), jax.tree.leaves(expected)):
        assert np.shape(a) == np.shape(e)
        assert type(e) in (int, float) or _dtype(a) == _dtype(e)
        np.testing.assert_allclose(_numbers(a), _numbers(e), rtol=tolerance, atol=tolerance)


def raises_each_time(error, match, fn, *args):
    for _ in range(2):
        with pytest.raises(error, match=match):
            fn(*args)


def start_python(*args, cwd=ROOT, check_leaks=False):
    leaks = str(int(check_leaks))
    environment = {**os.environ, "PYTHONPATH": str(ROOT), "JAX_CHECK_TRACER_LEAKS": leaks}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen([sys.executable, *map(str, args)], cwd=cwd, env=environment, **pipes)


def finish(process, code=0):
    try:
        stdout, stderr = process.communicate(timeout=300)
    finally:
        process.kill()
    assert process.returncode == code, stderr
    return stdout


def run_python(code, *args):
    """Runs code in a fresh process, and gives what it printed."""
    return finish(start_python("-c", textwrap.dedent(code), *args))
