import copy
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import assert_close

from axnt import State


def test_equal_key_sets_are_one_sorted_pytree_type():
    a, b = State(z=1, a=State(y=2, b=3)), State({"a": State(b=6, y=5)}, z=4)
    assert jax.tree.structure(a) == jax.tree.structure(b)
    assert jax.tree.leaves(a) == [3, 2, 1]
    assert jax.tree.structure(State(a=1)) != jax.tree.structure(State(b=1))
    assert State(a=1) == State(a=1) != State(b=1)


@pytest.mark.parametrize("key", ["count", "index", "keys", "_hidden", "self", "cls", "é"])
def test_any_identifier_is_an_attribute(key):
    state = jax.tree.map(lambda x: x + 1, State({key: 1}))
    assert getattr(state._replace(**{key: 5}), key) == state[key] + 3


@pytest.mark.parametrize("key", ["layer.0", "", "a b", "_fields", "_asdict", "__class__"])
def test_any_string_is_an_item(key):
    state = jax.jit(lambda x: x)(State({key: 1, "other": 2}))
    assert state._asdict() == {key: 1, "other": 2}
    assert pickle.loads(pickle.dumps(state))[key] == 1


def test_immutable_and_loud_about_missing_keys():
    state = State(a=1)
    for action, error in [
        (lambda: setattr(state, "a", 2), AttributeError),
        (lambda: state.count, AttributeError),
        (lambda: state["b"], KeyError),
        (lambda: state._replace(b=1), ValueError),
        (lambda: State({1: 2}), TypeError),
    ]:
        with pytest.raises(error):
            action()
    assert "a" in state and 1 not in state


def test_copies_keep_typed_keys():
    state = State(rng=jax.random.key(3), inner=State(x=jnp.ones(2)))
    assert_close(copy.deepcopy(state), state)


def test_repr_reads_well_at_any_size():
    assert repr(State({"a.0": State(x=jnp.ones((2, 3)))}, n=jnp.int32(0))) == (
        "State('a.0'=State(x=float32[2,3]), n=int32[])"
    )
    lines = repr(State({f"k{i:04}": np.zeros(4, "float32") for i in range(1000)})).splitlines()
    assert len(lines) == 15
    assert lines[1] == "  k0000=float32[4],"
    assert "988 more" in lines[-2]


def test_a_mappings_reading_methods_work_unless_a_key_hides_them():
    state = State(b=2, a=1)
    assert dict(state) == {**state} == dict(state.items()) == {"a": 1, "b": 2}
    assert (list(state.keys()), list(state.values())) == (["a", "b"], [1, 2])
    assert (state.get("a"), state.get("c"), state.get("c", 3)) == (1, None, 3)
    cache = State(keys=1, values=2)
    assert (cache.keys, cache.values, cache.get("keys"), State(cache, n=3).keys) == (1, 2, 1, 1)
