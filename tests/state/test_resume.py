import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from state.blocks import cell, update
from support import assert_close, eager_and_jitted, raises_each_time

from axnt import State, implicit, init, managed, pack, resume
from axnt.quax.examples.unitful import Unitful, meters, seconds

MOMENTS = optax.scale_by_adam().init({"w": jnp.ones(2)})
LIKE = State(layer=State(h=jnp.zeros(2), rng=jax.random.key(0)), moments=MOMENTS, n=jnp.int32(0))
SAVED = State(
    layer=State(h=jnp.ones(2), rng=jax.random.key(5)),
    moments=jax.tree.map(lambda x: x + 3, MOMENTS),
    n=jnp.int32(9),
)


def as_plain_data():
    return {
        "layer": {"h": np.ones(2, np.float32), "rng": np.asarray(jax.random.PRNGKey(5))},
        "moments": SAVED.moments._asdict(),
        "n": 9,
    }


@pytest.mark.parametrize("saved", [SAVED, pack(SAVED), as_plain_data()])
def test_it_has_the_structure_of_like_and_the_saved_values(saved):
    assert_close(resume(saved, LIKE), SAVED)


def test_paths_that_only_one_has():
    saved = {**as_plain_data(), "epoch": 3}
    del saved["n"]
    raises_each_time(ValueError, "only saved: 'epoch'\n  only in `like`: 'n'", resume, saved, LIKE)
    assert_close(resume(saved, LIKE, partial=True), SAVED._replace(n=LIKE.n))


@pytest.mark.parametrize("partial", [False, True])
def test_another_shape_or_kind_is_always_an_error(partial):
    with pytest.raises(ValueError, match=r"'n' was saved with shape \(2,\)"):
        resume(SAVED._replace(n=jnp.zeros(2, int)), LIKE, partial)
    with pytest.raises(TypeError, match="'n' is declared as int32"):
        resume(SAVED._replace(n=jnp.float32(1.5)), LIKE, partial)


def test_a_value_keeps_its_meaning():
    like = State(x=Unitful(jnp.zeros(()), meters))
    assert resume(State(x=Unitful(jnp.ones(()), meters)), like).x.array == 1
    saved = State(x=Unitful(jnp.ones(()), seconds))
    raises_each_time(TypeError, "'x' was saved as", resume, saved, like)


def test_it_keeps_the_placement_of_like():
    like = jax.device_put(LIKE, jax.devices()[1])
    assert resume(SAVED, like).layer.h.devices() == {jax.devices()[1]}


flat = implicit(cell)
child = managed("seqs")(flat)
nested = implicit(lambda x: child(..., x))


@eager_and_jitted
@pytest.mark.parametrize(
    "step, given, both",
    [
        (flat, {"state": {"h": 5.0}, "epoch": 3}, "'h'.*'state/h'"),
        (flat, State(seqs=State(h=5.0)), "'h'.*'seqs/h'"),
        (nested, {"h": 5.0}, "'seqs/h'.*'h'"),
        (nested, {"run": {"seqs": {"h": 5.0}}}, "'seqs/h'.*'run/seqs/h'"),
    ],
)
def test_a_key_at_another_depth_is_not_passed_over(wrap, step, given, both):
    raises_each_time(ValueError, both, wrap(step), given, 1.0)
    complete = resume(given, init(step, 1.0), partial=True)  # As the message advises.
    assert_close(wrap(step)(complete, 1.0)[1], update(0.25, 1.0))


def test_a_sibling_or_a_key_that_is_used_is_no_mistake():
    assert nested({"other": {"h": 5.0}}, 1.0)[0].other["h"] == 5
    both = implicit(lambda x: (cell(x), child(..., x)))
    assert_close(both({"h": 5.0}, 1.0)[1], (update(5.0, 1.0), update(0.25, 1.0)))
