import dataclasses
import functools
import zlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import assert_close, eager_and_jitted, raises_each_time

from axnt import implicit, init, managed, restores, unwrap

any_child = pytest.mark.parametrize("inner", [lambda f: f, jax.jit], ids=["bare", "jitted"])


@restores(total=0.0)
def add(x):
    global total
    total += x
    return total


@restores(calls=0)
def tick():
    global calls
    calls += 1


@restores(rng=jax.random.key(0))
def draw():
    global rng
    rng, key = jax.random.split(rng)
    return jax.random.uniform(key)


@eager_and_jitted
@any_child
def test_branches_nest_and_flat_children_share(wrap, inner):
    leaf = managed("leaf")(inner(implicit(add)))
    middle = managed("a.b")(inner(implicit(lambda x: leaf(..., x) + add(2 * x))))
    flat = managed(inner(implicit(tick)))
    step = wrap(implicit(lambda x: (flat(state=...), middle(..., x=x))[1]))
    state = {"a.b": {"spare": 9.0}}
    for _ in range(3):
        state, y = step(state, 1.0)
    branch = state["a.b"]
    assert (state.calls, branch.leaf.total, branch.total, branch.spare, y) == (3, 3, 6, 9, 9)
    assert leaf({"total": 1.0}, 1.0)[0].total == 2


@eager_and_jitted
@any_child
def test_four_layers_get_four_caches_or_an_error(wrap, inner):
    layer = inner(implicit(lambda i, x: add(x)))

    def model(child):
        return wrap(implicit(lambda x: [child(..., i, x * i) for i in range(4)]))

    state, _ = model(managed("attn{i}")(layer))(None, 1.0)
    assert [state[f"attn{i}"].total for i in range(4)] == [0, 1, 2, 3]
    shared = model(managed("attn")(layer))
    raises_each_time(RuntimeError, "'attn' was already restored", shared, None, 1.0)


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Layer:
    gain: float
    name: str = dataclasses.field(metadata={"static": True})

    @managed("{self.name}")
    @jax.jit
    @implicit
    def __call__(self, x):
        return add(self.gain * x)


@eager_and_jitted
def test_each_instance_has_its_own_branch(wrap):
    step = wrap(implicit(lambda x: Layer(3.0, "b")(..., Layer(2.0, "a")(..., x))))
    state, _ = step(step(None, 1.0)[0], 1.0)
    assert (state.a.total, state.b.total) == (4, 18)


@eager_and_jitted
@any_child
def test_collisions_in_either_order(wrap, inner):
    flat = managed(inner(implicit(add)))
    one, other = managed("b")(inner(implicit(add))), managed("b")(inner(implicit(tick)))
    named_as_key = managed("total")(inner(implicit(tick)))
    for pair in [
        (lambda: flat(..., 1.0), lambda: add(1.0)),
        (lambda: one(..., 1.0), lambda: other(...)),
        (lambda: named_as_key(...), lambda: add(1.0)),
    ]:
        for order in (pair, pair[::-1]):
            step = wrap(implicit(lambda order=order: [call() for call in order]))
            raises_each_time(RuntimeError, "already restored", step, None)


def nest(fn, *branches):
    """`fn`, called through one bare child for each branch. None makes a flat one."""
    for branch in reversed(branches):
        child = managed(branch)(implicit(lambda x, fn=fn: fn(x)))
        fn = functools.partial(child, ...)
    return fn


def looped(fn):
    return lambda x: jax.lax.map(fn, jnp.stack([x, x]))[-1]


@eager_and_jitted
@pytest.mark.parametrize("between, times", [(lambda f: f, 1), (looped, 2), (jax.checkpoint, 1)])
def test_children_nest_on_both_sides_of_a_transform(wrap, between, times):
    below = between(nest(lambda x: add(x) + 0 * draw(), "c", None, "d"))
    step = wrap(implicit(nest(lambda x: below(add(x)), "a", None, "b")))
    state, y = step(step(None, 1.0)[0], 1.0)
    assert (state.a.b.total, state.a.b.c.d.total, y) == (2, 3 * times, 3 * times)
    key = jax.random.key(0)
    for name in "dcba":
        key = jax.random.fold_in(key, zlib.crc32(name.encode()))
    assert init(step, 1.0).a.b.c.d.rng == key


@eager_and_jitted
@pytest.mark.parametrize(
    "first, second, name",
    [
        ((), (None, None), "total"),
        ((None,), (None, None), "total"),
        (("a",), (None, "a", "b"), "a"),
        ((None, "a", "b"), ("a", "c"), "a"),
    ],
)
@pytest.mark.parametrize("above", [(), ("top", None)])
def test_a_collision_is_refused_before_the_second_block_runs(wrap, first, second, name, above):
    never = restores(total=jnp.zeros(3))(lambda x: pytest.fail("The block ran."))
    for one, other in [(first, second), (second, first)]:
        both = nest(lambda x, a=one, b=other: nest(never, *b)(nest(add, *a)(x)), *above)
        raises_each_time(RuntimeError, f"'{name}' was already", wrap(implicit(both)), None, 1.0)


@eager_and_jitted
def test_a_child_that_raises_saves_nothing_from_any_depth(wrap):
    def fail(x):
        raise KeyError(nest(add, "inner")(x))

    def body(x):
        with pytest.raises(KeyError):
            nest(fail, "a", "b")(100 * x)
        return nest(add, "a", "b", "inner")(x)

    step = wrap(implicit(body))
    assert step(step(None, 1.0)[0], 1.0)[0].a.b.inner.total == 2


@pytest.mark.parametrize("given", [None, {"pair": {"total": 1.0}}])
def test_two_arms_cannot_use_one_name_for_a_key_and_a_branch(given):
    as_key = restores(pair={"total": 0.0})(lambda x: x)
    step = implicit(lambda x: jax.lax.cond(x > 0, as_key, nest(add, "pair"), x))
    raises_each_time(RuntimeError, "both a key and a branch", step, given, jnp.ones(()))


def test_a_stateless_child_may_be_called_twice():
    double = nest(lambda x: 2 * x, "a", "b")
    assert implicit(lambda x: double(double(x)))(None, 1.0) == (init(implicit(lambda: 0)), 4)


def test_a_nested_child_describes_its_own_state():
    child = managed("b")(implicit(nest(lambda x: draw(), "c")))
    implicit(nest(functools.partial(child, ...), "a"))(None, 1.0)
    assert unwrap(child).initial_state.c.rng == init(child, 1.0).c.rng


@pytest.mark.parametrize(
    "args, kwargs, name",
    [((7, 3), {}, "n007"), ((7,), {}, "n07"), ((), {"i": 7, "width": 1}, "n7")],
)
def test_a_branch_is_named_from_positions_keywords_and_defaults(args, kwargs, name):
    child = managed("n{i:0{width}}")(implicit(lambda i, width=2: tick()))
    assert implicit(lambda: child(..., *args, **kwargs))(None)[0]._fields == (name,)


@any_child
def test_every_write_only_key_stays_an_input(inner):
    @restores(a=0.0, b=(0.0, 0.0), empty=())
    def overwrite(x):
        global a, b
        a, b = x, (x, 1.0)

    child = managed("c")(inner(implicit(overwrite)))
    step = jax.jit(implicit(lambda x: (child(..., x), overwrite(x))))
    exported = jax.export.export(step)(init(step, 1.0), 1.0)
    assert exported.module_kept_var_idx == tuple(range(7))


@any_child
def test_a_flat_child_does_not_make_its_parent_retrace(inner):
    child, traces = managed(inner(implicit(add))), []

    @jax.jit
    @implicit
    def parent(x):
        traces.append(tick())
        return child(..., x)

    state = init(parent, 1.0)
    traces.clear()
    for _ in range(4):
        state, y = parent(state, 1.0)
    assert (len(traces), y) == (1, 4)


def test_a_jitted_child_of_100_layers_is_traced_twice():
    traces = []

    @managed("layer{i}")
    @jax.jit
    @implicit
    def layer(i, x):
        traces.append(None)
        return add(x)

    jax.eval_shape(implicit(lambda x: [layer(..., i, x) for i in range(100)]), None, jnp.ones(()))
    assert len(traces) == 2


@eager_and_jitted
@pytest.mark.parametrize("axis", [0, 1])
def test_streams_under_vmap(wrap, axis):
    @implicit
    @restores(sums=np.zeros(2, np.float32))
    def child(x):
        global sums
        sums += x

    streams = managed("streams")(jax.vmap(child, axis, axis))
    step, xs = wrap(implicit(lambda xs: streams(..., xs))), jnp.arange(6.0).reshape(3, 2)
    xs = jnp.moveaxis(xs, 0, axis)
    assert_close(step(step(None, xs)[0], xs)[0].streams.sums, 2 * xs)


@eager_and_jitted
@any_child
def test_keys_are_folded_with_the_branch_names(wrap, inner):
    child = managed("drop{i}")(inner(implicit(lambda i: draw())))
    outer = managed("outer")(inner(implicit(lambda: [child(..., 0), child(..., 1)])))
    step = wrap(implicit(lambda: outer(...)))
    expected = []
    for i in range(2):
        key = jax.random.fold_in(jax.random.key(0), zlib.crc32(f"drop{i}".encode()))
        key = jax.random.fold_in(key, zlib.crc32(b"outer"))
        expected.append(jax.random.uniform(jax.random.split(key)[1]))
    assert expected[0] != expected[1]
    assert step(None)[1] == step(init(step))[1] == expected


def test_a_donating_child_leaves_the_callers_state_alone():
    child = managed("c")(jax.jit(implicit(add), donate_argnames="state"))
    step = implicit(lambda x: child(..., x))
    state = init(step, 1.0)
    assert [step(state, 1.0)[1] for _ in range(3)] == [1, 1, 1]


def test_a_wrapper_that_loops_over_the_state_is_told_what_to_do():
    child = managed("c")(lambda state, xs: jax.lax.scan(implicit(add), state, xs))
    step = implicit(lambda xs: child(..., xs))
    raises_each_time(TypeError, r"managed\(name, init=", step, None, jnp.ones(2))


def test_a_bare_child_runs_eagerly():
    child = managed("c")(implicit(lambda x: "high" if add(x) > 1 else "low"))
    assert implicit(lambda x: child(..., x))(None, 2.0)[1] == "high"


def test_bad_branch_names():
    child = implicit(lambda i: tick())
    with pytest.raises(ValueError, match="'j'"):
        managed("layer{j}")(child)
    step = implicit(lambda i: managed("layer{i}")(child)(..., i))
    raises_each_time(TypeError, "traced value", jax.jit(step), None, 0)
    raises_each_time(TypeError, "address", step, None, object())


@any_child
def test_a_child_needs_a_boundary_above_it(inner):
    child = managed("c")(inner(implicit(add)))
    raises_each_time(NameError, "'c/total'.*@implicit", child, ..., 1.0)
    hidden = jax.jit(lambda x: child(..., x))
    raises_each_time(NameError, "missing 'state'", implicit(lambda x: hidden(x)), None, 1.0)
