import collections
import dataclasses
import functools
import inspect

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import assert_close, eager_and_jitted, raises_each_time

import quax
from axnt import State, implicit, init, managed, restores, unwrap
from quax.examples import lora
from quax.examples.unitful import Unitful, meters, seconds
from quax.examples.zero import Zero


@restores(total=0.0)
def add(x):
    global total
    total += x
    return total


step = implicit(add)


@pytest.mark.parametrize(
    "fn, signature, args, kwargs",
    [
        (lambda x, /: add(x), "(state, x, /)", (2.0,), {}),
        (lambda *xs: add(sum(xs)), "(state, *xs)", (1.0, 1.0), {}),
        (lambda *, x: add(x), "(state, *, x)", (), {"x": 2.0}),
        (lambda x=2.0: add(x), "(state, x=2.0)", (), {}),
        (lambda **named: add(named["self"]), "(state, **named)", (), {"self": 2.0}),
    ],
)
def test_every_kind_of_parameter_list(fn, signature, args, kwargs):
    assert str(inspect.signature(implicit(fn))) == signature
    assert implicit(fn)({"total": 1.0}, *args, **kwargs)[1] == 3


@pytest.mark.parametrize("decorator", [implicit("carry"), implicit(argname="carry")])
def test_named_state_with_donation_and_static_arguments(decorator):
    @jax.jit(donate_argnames="carry", static_argnames="times")
    @decorator
    def repeat(x, times):
        return add(sum(x for _ in range(times)))

    first, _ = repeat(None, 1.0, times=2)
    second, y = repeat(carry=first, x=1.0, times=3)
    assert (second.total, y, first.total.is_deleted()) == (5, 5, True)


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Model:
    gain: jax.Array

    @jax.jit(donate_argnames=["state"])
    @implicit("state")
    def forward(self, x):
        return add(self.gain * x)

    @staticmethod
    @implicit
    def static(x):
        return add(2 * x)

    @classmethod
    @implicit
    def of_class(cls, x):
        return add(len(cls.__name__) * x - 3 * x)

    @implicit
    @staticmethod
    def static_below(x):
        return add(2 * x)


class Module(eqx.Module):
    gain: jax.Array

    @implicit
    def __call__(self, x):
        return add(self.gain * x)


model, module = Model(jnp.array(2.0)), Module(jnp.array(2.0))


@pytest.mark.parametrize(
    "method",
    [
        *(model.forward, functools.partial(Model.forward, model), model.static, Model.of_class),
        *(model.static_below, module, eqx.filter_jit(module), jax.jit(module.__call__)),
    ],
)
def test_methods(method):
    assert init(method, 1.0).total == 0
    state, _ = method(None, 1.0)
    assert method(state, 3.0)[1] == 8


def test_init_of_an_unbound_method():
    assert init(Model.forward, model, 1.0).total == 0


@eager_and_jitted
@pytest.mark.parametrize("make", [dict, State, collections.namedtuple("Given", "other total")])
def test_any_mapping_is_read_passed_through_and_left_unchanged(wrap, make):
    total = np.array(5.0, np.float32)
    given = make(total=total, other=7)
    for _ in range(3):
        state, y = wrap(step)(given, 1.0)
        assert (state._fields, state.other, state.total, y) == (("other", "total"), 7, 6, 6)
    assert jax.tree.leaves(given) == [7, 5]


@eager_and_jitted
@pytest.mark.parametrize("entry", [jnp.zeros(2), jnp.int32(1), 1j, {"a": 1.0}, None])
def test_a_wrong_entry_names_its_path(wrap, entry):
    child = managed("inner")(step)
    parent = wrap(implicit(lambda x: child(..., x)))
    raises_each_time(TypeError, "'inner/total'", parent, {"inner": {"total": entry}}, 1.0)


@pytest.mark.parametrize(
    "call, message",
    [
        (lambda: step(jnp.ones(2), 1.0), "must be None, a State"),
        (lambda: step(), "missing 'state'"),
        (lambda: step(..., 1.0), "@managed"),
        (lambda: implicit(lambda state: 0), "already has a parameter 'state'"),
        (lambda: unwrap(jax.jit(add)), "no `@implicit`"),
        (lambda: init(lambda state, x: x, 1.0), r"\(state, result\)"),
    ],
)
def test_misuse(call, message):
    with pytest.raises(TypeError, match=message):
        call()


def test_without_jit_values_are_real(capsys):
    @implicit
    def branch(x):
        y = add(x)
        print(y)
        return "high" if y > 2 else "low"

    state, results = None, []
    for _ in range(4):
        state, result = branch(state, 1.0)
        results.append(result)
    assert results == ["low", "low", "high", "high"]
    assert capsys.readouterr().out.split() == ["1.0", "2.0", "3.0", "4.0"]


def test_from_init_a_step_compiles_once_and_init_runs_nothing(capfd):
    traces = []

    @jax.jit
    @implicit
    def noisy(x):
        traces.append(x.shape)
        jax.debug.print("ran")
        return add(1)

    state = init(noisy, jax.ShapeDtypeStruct((3,), jnp.float32))
    jax.effects_barrier()
    assert capfd.readouterr().out == ""
    traces.clear()
    for _ in range(3):
        state, _ = noisy(state, jnp.ones(3))
    assert (state.total, len(traces)) == (3, 1)


def test_init_through_vmap_and_through_two_calls():
    assert_close(init(jax.jit(jax.vmap(step)), jnp.ones(3)).total, np.zeros(3))
    assert init(lambda state, x: step(step(state, x)[0], x), 1.0).total == 0
    with pytest.raises(TypeError, match="outside its `@implicit`"):
        init(lambda s, x: (step(s, x)[0]._replace(total=x), None), jnp.ones(()))


@restores(position=Unitful(jnp.zeros(2), meters))
def move(velocity, dt):
    global position
    position += velocity * dt


velocity = Unitful(jnp.ones(2), {meters: 1, seconds: -1})
dt = Unitful(jnp.array(0.5), seconds)
mover, jitted_mover = managed(implicit(move)), managed(jax.jit(implicit(move)))


@eager_and_jitted
@pytest.mark.parametrize(
    "fn",
    [
        move,
        lambda v, dt: jax.lax.fori_loop(0, 1, lambda i, _: move(v, dt), None),
        lambda v, dt: jax.lax.cond(True, move, lambda *_: None, v, dt),
        lambda v, dt: mover(..., v, dt),
        lambda v, dt: jitted_mover(..., v, dt),
        lambda v, dt: mover(..., velocity, dt),
    ],
)
def test_values_as_state_keep_their_units(wrap, fn):
    step, state = wrap(implicit(fn)), None
    for _ in range(3):
        state, _ = step(state, velocity, dt)
    assert state.position.units == {meters: 1}
    assert_close(state.position.array, np.full(2, 1.5))
    assert init(step, velocity, dt).position.units == {meters: 1}
    raises_each_time(ValueError, "unit", step, state, velocity, Unitful(jnp.array(1.0), meters))


@eager_and_jitted
def test_a_value_must_stay_what_it_was(wrap):
    @implicit
    @restores(length=Unitful(jnp.ones(()), meters))
    def overwrite(x):
        global length
        length = x

    length = Unitful(jnp.ones(()), meters)
    for state, x in [
        (None, dt),
        (None, jnp.ones(())),
        ({"length": dt}, length),
        ({"length": 1.0}, 1.0),
    ]:
        raises_each_time(TypeError, "'length'", wrap(overwrite), state, x)


def test_a_jitted_step_with_values_runs_under_quaxify():
    jitted = jax.jit(implicit(move))
    state, _ = quax.quaxify(jitted)(init(jitted, velocity, dt), velocity, dt)
    assert state.position.units == {meters: 1}
    assert_close(state.position.array, np.full(2, 0.5))


@eager_and_jitted
def test_a_value_can_stand_in_for_a_plain_entry(wrap):
    assert wrap(step)({"total": Zero((), jnp.float32)}, 2.0)[0].total == 2
    assert wrap(step)(None, Zero((), jnp.float32))[0].total == 0


@eager_and_jitted
def test_a_lora_weight_in_self_acts_as_an_array(wrap):
    class Layer(eqx.Module):
        weight: jax.Array

        @implicit
        def __call__(self, x):
            return add((self.weight @ x).sum())

    weight = lora.LoraArray(jnp.eye(3), rank=1, key=jax.random.key(0))
    weight = eqx.tree_at(lambda w: w.b, weight, jnp.ones((1, 3)))
    state, _ = wrap(Layer.__call__)(Layer(weight), None, jnp.arange(3.0))
    assert_close(state.total, ((jnp.eye(3) + weight.a @ weight.b) @ jnp.arange(3.0)).sum())


def test_transforms_around_a_boundary():
    xs = jnp.arange(4.0)
    state, ys = jax.lax.scan(step, init(step, 0.0), xs)
    assert_close((state, ys), (State(total=6), np.cumsum(xs)))
    gradient = jax.grad(lambda s, x: jax.jit(step)(s, x * x)[0].total ** 2, (0, 1))(state, 2.0)
    assert_close(gradient, (State(total=20), 80))
    assert_close(jax.vmap(jax.jit(step), (None, 0))(state, xs)[0], State(total=6 + xs))
