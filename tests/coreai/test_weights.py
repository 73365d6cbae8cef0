"""How a model holds its weights."""

import hashlib
import re

import jax.numpy as jnp
import numpy as np
import pytest
from coreai_support import generator, normal, program, stateless
from jax import lax
from support import assert_close, finish, start_python

from axnt import coreai, implicit, restores


def test_functions_share_state_and_a_tied_weight(path):
    table = normal(500, 64)

    @implicit
    @restores(mean=np.ones(64))
    def read(tokens):
        global mean
        mean = mean + table[tokens].mean(0)

    @implicit
    @restores(mean=np.ones(64), calls=3)
    def score():
        global calls
        calls += 1
        return table @ mean

    report = coreai.export_functions(
        {"read": (read, np.int32([1, 2])), "score": (score,)}, path=path
    )
    assert table.nbytes < report.size < 1.1 * table.nbytes
    model = coreai.load(path)
    assert_close(model.predict({}, "score")["output"], table.sum(1))
    model.predict({"tokens": [7, 499]}, "read")
    assert_close(model.predict({}, "score")["output"], table @ (1 + (table[7] + table[499]) / 2))
    assert model.state.calls == 5


def test_no_weight_or_cache_is_transposed_in_a_call(path):
    weight = normal(48, 32)

    def step(cache, x):
        cache = lax.dynamic_update_slice(cache, x[:, None], (0, x.argmax(), 0))
        return cache, (jnp.einsum("hd,htd->ht", x, cache), x @ weight.T)

    coreai.export(step, normal(2, 32), path=path, state=jnp.zeros((2, 64, 32)))
    assert "transpose" not in program(path)
    assert "slice_update" in program(path)


@pytest.mark.parametrize(
    ("weights", "kind", "bytes_each"), [("int8", "si8", 1.1), ("int4", "si4", 0.7)]
)
@pytest.mark.parametrize("precision", [None, "float16"])
def test_quantised_weights_stay_compressed(path, weights, kind, bytes_each, precision):
    table = normal(515, 128)
    step = stateless(lambda tokens: jnp.tanh(table[tokens]) @ table.T)
    options = {"path": path, "state": (), "weights": weights, "precision": precision}
    report = coreai.export(step, np.int32([3, 4]), **options)
    assert report.verification and report.size < bytes_each * table.size
    assert re.search(f"blockwise_shift_scale .*tensor<128x515x{kind}>", program(path))


@pytest.mark.parametrize("zero_point", [3.0, 200.0, 7.5])
def test_codes_with_a_zero_point(path, zero_point):
    codes, scales = generator.integers(0, 16, (65, 99), np.uint8), normal(1, 99)
    codes, inputs = jnp.asarray(codes), normal(65)

    def fn(x):
        return x @ ((codes.astype(jnp.float32) - zero_point) * scales)

    report = coreai.export(stateless(fn), inputs, path=path, state=())
    assert report.size < 1.1 * codes.size
    assert_close(coreai.load(path).predict({"x_0": inputs})["output"], fn(inputs), 1e-4)


def test_bfloat16_weights_stay_so(path):
    table, weight = (normal(*shape).astype(jnp.bfloat16) for shape in ((900, 64), (300, 64)))

    def fn(tokens):
        x = table[tokens].astype(jnp.float32)
        return x @ table.T, x @ weight.T

    report = coreai.export(stateless(fn), np.int32([1, 2]), path=path, state=())
    assert report.size < 1.1 * (table.nbytes + weight.nbytes)
    tokens = np.int32([899, -3])
    assert_close(tuple(coreai.load(path).predict({"x_0": tokens}).values()), fn(tokens))


@pytest.mark.parametrize("precision", [None, "float16"])
def test_computed_weights_are_whole_wherever_they_are_used(path, precision):
    # Apple's rewrites add the two shifts, and would do so before their values are written.
    first, second, weight = normal(201, 199), normal(201, 199), normal(203, 201)
    same = jnp.array(weight)

    def fn(x):
        shifted = (x + first.T) + second.T
        return lax.cond(x.sum() > 0, lambda: shifted[:2] @ weight.T, lambda: shifted[2:4] @ same.T)

    report = coreai.export(
        stateless(fn), normal(199, 201), path=path, state=(), precision=precision
    )
    assert report.size < (0.55 if precision else 1.1) * 3 * weight.nbytes
    digest = hashlib.sha256((path / "main.mlirb").read_bytes()).digest()
    assert (path / "main.hash").read_bytes() == digest
    model = coreai.load(path)
    for x in (abs(normal(199, 201)), -abs(normal(199, 201))):
        assert_close(model.predict({"x_0": x})["output"], fn(x), 2e-2 if precision else 1e-5)


def test_weights_that_differ_in_one_number_are_both_kept(path):
    first = normal(200, 200)
    second = first.at[0, 1].add(5)
    fn, x = (lambda x: first @ x - second @ x), normal(200)
    coreai.export(stateless(fn), x, path=path, state=(), verify=False)
    assert_close(coreai.load(path).predict({"x_0": x})["output"], fn(x))


def test_an_export_holds_no_second_copy_of_the_weights(path):
    script = """
import resource, sys, jax.numpy as jnp
from axnt import coreai

def peak():
    return 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss

def step(state, x):
    return state, sum(weight @ x for weight in weights)

weights = [jnp.full((2048, 2048), i, jnp.float32).block_until_ready() for i in range(16)]
before = peak()
coreai.export(step, jnp.ones(2048), path=sys.argv[1], state=(), verify=False)
print((peak() - before) / sum(x.nbytes for x in weights))
"""
    assert float(finish(start_python("-c", script, path))) < 0.3
