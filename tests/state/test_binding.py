"""Which value a name means, in closures, in cached traces and under other people's wrappers."""

import functools
import pickle
import types

import equinox as eqx
import jax
import jax.numpy as jnp
import pytest
from jax import lax
from state.blocks import XS, cell
from support import assert_close, eager_and_jitted, raises_each_time, run_python

from axnt import implicit, managed, restores


def results(step, *args):
    state, found = None, []
    for _ in range(3):
        state, result = step(state, *args)
        found.append(result)
    return found


def module_of(source, **names):
    module = types.ModuleType("other")
    vars(module).update(names, jax=jax, restores=restores)
    exec(source, vars(module))
    return module


@managed("{name}")
@implicit
@restores(scale=10.0)
def residual(name, fn, x):
    return x + scale * fn(x)


def scaled(x):
    return scale * x


@eager_and_jitted
@pytest.mark.parametrize(
    "body",
    [
        lambda x: residual(..., "a", lambda h: scale * h, x),
        lambda x: residual(..., "a", lambda h: scaled(h), x),
        lambda x: residual(..., "a", lambda h: lax.map(lambda h: scale * h, h[None])[0], x),
    ],
)
def test_a_closure_sees_the_block_that_defined_it(wrap, body):
    assert results(wrap(implicit(restores(scale=2.0)(body))), jnp.ones(())) == [21] * 3


@managed("inner")
@implicit
@restores(scale=1.0)
def recursive(depth, fn):
    global scale
    scale += depth
    return recursive(..., depth - 1, lambda: fn() + 10**depth * scale) if depth else fn() + scale


def test_each_call_of_one_block_has_its_own_closures():
    assert implicit(lambda: recursive(..., 2, lambda: 0))(None)[1] == 321


gain = 1.0


@restores(gain=1.0)
def amplifier(copied):
    global gain
    gain *= 2
    local = gain
    return (lambda x: local * x) if copied else (lambda x: gain * x)


@eager_and_jitted
def test_a_closure_that_outlives_its_block_is_refused_until_it_has_a_copy(wrap):
    step = wrap(implicit(lambda x: amplifier(False)(x)))
    raises_each_time(RuntimeError, "'gain'.*has returned.*copy it to a local", step, None, 1.0)
    assert results(wrap(implicit(lambda x: amplifier(True)(x))), 1.0) == [2, 4, 8]
    assert gain == globals()["gain"] == 1


def test_a_global_that_is_deleted_and_set_again_does_not_hide_the_key():
    module = module_of("own = 7.0\n@restores(own=1.0)\ndef block(): return (lambda: own)()")
    for _ in range(3):
        assert (implicit(module.block)(None)[1], module.own) == (1, 7)
        del module.own
        module.own = 7.0


def identity_with(backward):
    fn = jax.custom_vjp(lambda x: x)
    fn.defvjp(lambda x: (x, None), lambda _, g: (backward(g),))
    return fn


@eager_and_jitted
@pytest.mark.parametrize(
    "body, error, message",
    [
        (lambda x: identity_with(lambda g: g * scale)(x), RuntimeError, "'scale'.*backward rule"),
        (lambda x: identity_with(cell)(x), NameError, "'h'.*custom derivative"),
    ],
)
def test_a_childs_backward_rule_never_reaches_its_parents_state(wrap, body, error, message):
    child = managed("c")(implicit(restores(scale=0.5)(body)))
    step = wrap(implicit(restores(scale=8.0)(lambda x: jax.grad(lambda x: child(..., x))(x))))
    raises_each_time(error, message, step, {"spare": 0.0}, 1.0)


KEEPERS = {
    "jit": jax.jit,
    "filter_jit": eqx.filter_jit,
    "checkpoint": jax.checkpoint,
    "cond": lambda f: lambda x: lax.cond(True, f, f, x),
}


@pytest.mark.parametrize("keep", KEEPERS.values(), ids=KEEPERS)
def test_a_helper_that_is_traced_on_first_use_and_kept_is_never_stale(keep):
    kept = []

    @implicit
    @restores(level=1.0)
    def step(x):
        global level
        level *= 2
        kept.append(kept[0] if kept else keep(lambda x: level * x))
        return kept[0](x)

    state, y = step({"level": jnp.ones(())}, jnp.ones(()))
    assert y == 2
    raises_each_time(RuntimeError, "'level'.*kept", step, state, jnp.ones(()))


@eager_and_jitted
@pytest.mark.parametrize("keep", KEEPERS.values(), ids=KEEPERS)
def test_a_helper_sees_a_write_between_two_of_its_calls(wrap, keep):
    @implicit
    @restores(level=1.0)
    def step(x):
        global level
        helper = keep(lambda x: level * x)
        before = helper(x)
        level *= 2
        return before, helper(x)

    assert results(wrap(step), jnp.ones(())) == [(1, 2), (2, 4), (4, 8)]


@eager_and_jitted
@pytest.mark.parametrize(
    "helper, message",
    [("return model.level * x", "stale"), ("model.level = 5.0", "assigns state 'level'")],
)
def test_a_use_through_the_module_is_checked_too(wrap, helper, message):
    model = module_of("@restores(level=1.0)\ndef block(helper, x): return helper(x)")
    other = module_of(f"@jax.jit\ndef helper(x): {helper}", model=model)
    step = wrap(implicit(lambda x: model.block(other.helper, x)))
    raises_each_time(RuntimeError, message, step, None, 1.0)


def test_the_guard_holds_if_jax_renames_its_tracing_function(monkeypatch):
    monkeypatch.setattr("axnt._tracing.jax_internals.builds_jaxpr", lambda code: False)
    helper = jax.jit(scaled)
    raises_each_time(
        RuntimeError, "stale", implicit(restores(scale=1.0)(lambda: helper(1.0))), None
    )
    assert implicit(restores(scale=3.0)(lambda: jax.jit(lambda x: scale * x)(1.0)))(None)[1] == 3


@eager_and_jitted
@pytest.mark.parametrize(
    "run",
    [
        lambda change: lax.cond(False, change, lambda: None),
        lambda change: lax.fori_loop(0, 0, lambda i, _: change(), None),
        lambda change: jax.jit(change)(),
    ],
)
def test_a_container_cannot_change_through_an_alias_in_a_trace(wrap, run):
    def change(alias):
        run(lambda: alias["rows"].__setitem__(0, 5.0))

    step = wrap(implicit(restores(table={"rows": [1.0]})(lambda: change(table))))
    raises_each_time(RuntimeError, "'table' was changed in place", step, None)


def test_it_can_change_through_an_alias_beside_a_trace():
    @implicit
    @restores(table={"a": 1.0})
    def step():
        alias = table
        alias["a"] += 1
        alias["a"] += lax.cond(True, lambda: alias["a"], lambda: 0.0)
        jax.grad(lambda x: (alias.update(a=alias["a"] + 1), x)[1])(1.0)

    assert step(None)[0].table["a"] == 5


utils = module_of("def timed(fn):\n    def wrapper(*args): return fn(*args)\n    return wrapper")


def remember(x):
    global last
    last = x


@pytest.mark.parametrize("fn", [remember, lambda x: remember(x), utils.timed(remember)])
def test_a_decorator_without_wraps_loses_no_write(fn):
    assert jax.jit(implicit(restores(last=0.0)(utils.timed(fn))))(None, 3.0)[0].last == 3
    with pytest.raises(TypeError, match="transform above"):
        restores(last=0.0)(utils.timed(jax.jit(remember)))


@pytest.mark.parametrize(
    "source",
    [
        "lambda f: (lambda kept: lambda x: kept['f'](x))({'f': f})",
        "lambda f: lambda x, f=f: f(x)",
        "lambda f: (lambda kept: lambda x: kept(x))(functools.partial(f))",
        "lambda f: (lambda kept: lambda x: kept.f(x))(types.SimpleNamespace(f=f))",
    ],
)
def test_wherever_such_a_decorator_keeps_the_function(source):
    decorator = eval(source, {"functools": functools, "types": types})
    assert implicit(restores(last=0.0)(decorator(remember)))(None, 3.0)[0].last == 3


def test_blocks_children_and_boundaries_survive_cloudpickle(tmp_path):
    pytest.importorskip("cloudpickle")
    run_python(
        """
        import sys, cloudpickle, jax.numpy as jnp
        from axnt import implicit, in_order, managed, restores

        @managed("c")
        @implicit
        @restores(total=0.0, last=lambda x: jnp.zeros(()))
        def add(x):
            global total, last
            total, last = total + x, (lambda: total)()

        @implicit
        @in_order
        def step(x):
            add(..., x)

        step(None, 1.0)
        open(sys.argv[1], "wb").write(cloudpickle.dumps(step))
        """,
        tmp_path / "step",
    )
    step = pickle.loads((tmp_path / "step").read_bytes())
    assert tuple(step(step(None, 2.0)[0], 3.0)[0].c) == (2, 5)


@pytest.mark.parametrize(
    "name, message",
    [
        (lambda x: (x, 1), "traced value"),
        (lambda x: f"layer{x}", "traced value"),
        (lambda x: [object()], "address"),
        (lambda x: functools.partial(scaled), "address"),
    ],
)
def test_a_tracer_or_an_address_inside_a_name_is_refused(name, message):
    step = jax.jit(implicit(lambda x: residual(..., name(x), jnp.sin, x)))
    raises_each_time(TypeError, message, step, None, 1.0)


def test_x64_may_be_enabled_after_a_block_is_defined():
    step = implicit(lambda x: cell(x))
    narrow = implicit(restores(total=jnp.zeros(()))(lambda: None))
    step(None, XS[0])
    with jax.enable_x64(True):
        state, _ = step({"h": jnp.float64(1e-9)}, jnp.float64(1))
        assert_close(state.h, jnp.tanh(jnp.float64(1 + 1e-9)), 1e-12)
        raises_each_time(TypeError, "'total'.*float64", narrow, {"total": jnp.float64(1e9 + 1)})
    assert step(None, XS[0])[0].h.dtype == jnp.float32
