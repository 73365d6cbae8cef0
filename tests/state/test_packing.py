import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import assert_close, eager_and_jitted

from axnt import PackedState, State, implicit, init, managed, pack, restores, unpack


@managed("layer{i}")
@implicit
@restores(
    gain=np.ones((2, 3), np.float32),
    half=np.ones(2, np.float16),
    count=0,
    odd=False,
    empty=np.zeros(0, np.float32),
    cache=np.zeros(2048, np.float32),
    rng=jax.random.key(0),
)
def layer(i, x):
    global gain, half, count, odd, cache, rng
    rng, key = jax.random.split(rng)
    gain, half = gain * 0.5 + x + jax.random.normal(key), half + i
    cache, count, odd = cache.at[count].set(x), count + 1, ~odd
    return gain.sum()


@implicit
def step(x):
    return sum(layer(..., i, x) for i in range(3))


@eager_and_jitted
def test_packed_steps_match_unpacked_ones(wrap):
    plain = init(step, 1.0)
    packed = pack(plain)
    structure = jax.tree.structure(packed)
    for x in (1.0, 2.0, 3.0):
        (plain, expected), (packed, y) = step(plain, x), wrap(step)(packed, x)
        assert_close((unpack(packed), y), (plain, expected))
        assert jax.tree.structure(packed) == structure
    assert packed.layer1.count == packed["layer2"].count == 3
    assert packed._fields == plain._fields
    assert structure.num_leaves == 4 + 2 * 3  # One per dtype, and each layer's cache and key.


@pytest.mark.parametrize("count", [1, 8, 9, 64, 65])
def test_any_number_of_leaves_round_trips_and_differentiates(count):
    state = State({f"k{i:02}": np.full(i % 3 + 1, i, np.float32) for i in range(count)})
    assert_close(unpack(pack(state)), state)
    gradient = jax.jit(jax.grad(lambda s: sum((x**2).sum() for x in unpack(pack(s)))))(state)
    assert_close(gradient, jax.tree.map(lambda x: 2 * x, state))


def test_a_large_leaf_is_updated_in_place():
    packed = pack(init(step, 1.0))
    address = packed.layer0.cache.unsafe_buffer_pointer()
    packed, _ = jax.jit(step, donate_argnames="state")(packed, 1.0)
    assert packed.layer0.cache.unsafe_buffer_pointer() == address


def test_missing_keys_join_the_packed_state():
    packed, _ = jax.jit(step)(pack({"spare": 2.0}), 1.0)
    assert isinstance(packed, PackedState)
    assert (packed.spare, packed.layer0.count) == (2, 1)


def test_scan_carries_and_stacks_packed_states():
    _, history = jax.lax.scan(lambda s, x: (step(s, x)[0],) * 2, pack(init(step, 1.0)), jnp.ones(3))
    assert history.layer0.count.tolist() == [1, 2, 3]


def test_mapping_over_packed_buffers_is_refused():
    packed = pack(State(a=jnp.zeros(2), b=jnp.zeros(2)))
    with pytest.raises(ValueError, match="Pack outside `vmap`"):
        jax.vmap(unpack)(packed)


def test_pickle_and_repr():
    packed = pack(State(a=jnp.arange(2.0), b=1))
    assert_close(unpack(pickle.loads(pickle.dumps(packed))), unpack(packed))
    assert repr(packed) == "pack(State(a=float32[2], b=int32[]))"


@pytest.mark.parametrize("inner", [lambda f: f, jax.jit])
def test_a_chain_of_layers_is_computed_once(inner):
    @managed("layer{i}")
    @implicit
    @restores(level=np.zeros(8, np.float32))
    def link(i, x):
        global level
        level = 0.9 * level + x
        return x + 0.01 * level

    def chain(x):
        for i in range(24):
            x = link(..., i, x)
        return x

    child, x = managed(inner(implicit(chain))), jnp.ones(8)
    chained = jax.jit(implicit(lambda x: child(..., x)))
    state = init(chained, x)
    plain, packed = (chained.lower(s, x).compile() for s in (state, pack(state)))
    assert packed.as_text().count(" multiply(") <= plain.as_text().count(" multiply(")
    assert_close(unpack(packed(pack(state), x)[0]), plain(state, x)[0])
