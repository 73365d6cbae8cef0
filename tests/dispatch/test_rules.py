"""Dispatch order, `register`, `quaxify`, and the errors that users meet."""

import inspect
from typing import Literal

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import plum
import pytest
from dispatch.support import Sticky, Wrapper, bare, both_ways, every_way
from jax import lax
from jax.extend.core import Primitive
from jaxtyping import Array, ArrayLike, Float, jaxtyped
from support import assert_close, run_python

import quax
from quax.examples.unitful import Unitful, meters

X = jnp.array([1.0, 2.0, 3.0])


def new_type(base=Wrapper):
    """Rules are global, so a test that registers one needs a type of its own."""

    class Fresh(base):
        pass

    return Fresh


@every_way
def test_no_rule_materialises(run):
    result = run(jnp.sin)(Wrapper(X))
    assert isinstance(result, jax.Array)
    assert_close(result, jnp.sin(X))


@every_way
def test_rule_comes_before_default(run):
    Fresh = new_type(Sticky)

    @quax.register(lax.sin_p)
    def sin_fresh(x: Fresh, **params):
        return x.array + 100

    sine, cosine = run(lambda x: (jnp.sin(x), jnp.cos(x)))(Fresh(X))
    assert isinstance(cosine, Sticky)
    assert_close(bare((sine, cosine)), (X + 100, jnp.cos(X)))


def test_types_that_inherit_one_default_count_as_one():
    assert_close(quax.quaxify(jnp.add)(Sticky(X), new_type(Sticky)(X)).array, 2 * X)


def test_two_defaults_clash():
    class Rival(Wrapper):
        @staticmethod
        def default(primitive, values, params):
            return X

    with pytest.raises(TypeError, match=r"Multiple array-ish types .* default process rules"):
        quax.quaxify(jnp.add)(Sticky(X), Rival(X))


def test_operand_that_is_no_array():
    with pytest.raises(TypeError, match=r"neither a quax\.Value nor array-like"):
        quax.Value.default(lax.add_p, [Wrapper(X), "one"], {})
    with pytest.raises(TypeError, match="str"):
        quax.quaxify(lambda x: lax.add_p.bind(x, "one"))(Wrapper(X))


def test_precedence_settles_an_ambiguity():
    Fresh = new_type()

    @quax.register(lax.mul_p)
    def mul_fresh_any(x: Fresh, y: ArrayLike | quax.ArrayValue, **params):
        return X

    @quax.register(lax.mul_p)
    def mul_any_fresh(x: ArrayLike | quax.ArrayValue, y: Fresh, **params):
        return -X

    with pytest.raises(plum.AmbiguousLookupError, match="mul_dispatcher"):
        quax.quaxify(jnp.multiply)(Fresh(X), Fresh(X))

    @quax.register(lax.mul_p, precedence=1)
    def mul_fresh_fresh(x: Fresh, y: Fresh, **params):
        return 7 * X

    assert_close(quax.quaxify(jnp.multiply)(Fresh(X), Fresh(X)), 7 * X)


@every_way
def test_rule_redispatches_to_a_type_it_does_not_know(run):
    Doubled = new_type()

    @quax.register(lax.mul_p)
    def mul_doubled_any(x: Doubled, y: ArrayLike | quax.ArrayValue, **params):
        return quax.quaxify(jnp.multiply)(2 * x.array, y)

    result = run(jnp.multiply)(Doubled(X), Unitful(X, meters))
    assert result.units == {meters: 1}
    assert_close(bare(result), 2 * X * X)


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit, jax.checkpoint])
def test_late_registration_reaches_cached_code(wrap):
    Fresh, function = new_type(), quax.quaxify(wrap(lambda x: jnp.sin(x)))
    assert_close(function(Fresh(X)), jnp.sin(X))

    def sin_fresh(x: Fresh, **params):
        return x.array

    assert quax.register(lax.sin_p)(sin_fresh) is sin_fresh
    assert_close(function(Fresh(X)), X)


def test_rule_may_depend_on_values():
    Fresh, tag_p = new_type(), Primitive("tag")
    tag_p.def_impl(lambda x, flag: x)

    @quax.register(tag_p)
    def tag_fresh_true(x: Fresh, flag: Literal[True]):
        return -x.array

    for flag, expected in [(True, -X), (False, X), (True, -X)]:
        assert_close(quax.quaxify(tag_p.bind)(Fresh(X), flag), expected)


def test_variadic_rule_with_several_results():
    Fresh = new_type()

    @quax.register(lax.sort_p)
    def sort_fresh(key: Fresh, *others: Fresh, **params) -> int:
        return [Fresh(x) for x in lax.sort_p.bind(key.array, *(x.array for x in others), **params)]

    keys, values = quax.quaxify(lax.sort)((Fresh(-X), Fresh(X)))
    assert type(keys) is type(values) is Fresh
    assert_close(bare((keys, values)), (-X[::-1], X[::-1]))


@every_way
def test_rule_for_plain_arrays_applies_only_beside_a_value(run):
    ones_p = Primitive("ones")
    ones_p.def_impl(jnp.ones_like)
    ones_p.def_abstract_eval(lambda x: x)

    @quax.register(ones_p)
    def ones_plain(x: ArrayLike):
        return Sticky(jnp.ones_like(x))

    assert isinstance(run(lambda x, _: ones_p.bind(x))(X, Wrapper(X)), Sticky)
    assert isinstance(quax.quaxify(ones_p.bind)(X), jax.Array)


def test_rule_that_lacks_a_parameter_in_use():
    Fresh = new_type()

    @quax.register(lax.reduce_sum_p)
    def reduce_sum_fresh(x: Fresh):
        return x

    with pytest.raises(TypeError, match="unexpected keyword argument 'axes'"):
        quax.quaxify(jnp.sum)(Fresh(X))


def test_register_refuses_a_function():
    with pytest.raises(TypeError, match="takes a JAX primitive"):
        quax.register(jnp.add)


@every_way
def test_aval_may_bind_primitives(run):
    class Outer(Sticky):
        def aval(self):
            return jax.typeof(jnp.outer(self.array, self.array))

    assert_close(run(lambda x: jnp.zeros(x.shape))(Outer(X)), jnp.zeros((3, 3)))
    value = Outer(X)
    assert (value.shape, value.dtype, value.ndim, value.size) == ((3, 3), jnp.float32, 2, 9)


def test_values_are_abstract_and_frozen():
    with pytest.raises(TypeError, match="abstract"):
        quax.ArrayValue()
    with pytest.raises(AttributeError):
        Wrapper(X).array = X


def test_values_inside_containers_models_and_keywords():
    linear = eqx.nn.Linear(3, 2, key=jax.random.key(0))
    model = eqx.tree_at(lambda m: m.weight, linear, Sticky(linear.weight))
    assert_close(quax.quaxify(model)(X).array, linear(X))
    result = quax.quaxify(lambda *, tree: (tree["x"][0] + 1, "text", 3))(tree={"x": [Sticky(X)]})
    assert_close(result[0].array, X + 1)
    assert result[1:] == ("text", 3)


@pytest.mark.parametrize(
    "spec", [(False, (True, False), False), lambda x: type(x) is Unitful], ids=["tree", "predicate"]
)
@pytest.mark.parametrize("wrap", [lambda f: f, eqx.filter_jit])
def test_filter_spec_leaves_values_for_an_inner_quaxify(spec, wrap):
    nested = wrap(quax.quaxify(quax.quaxify(jnp.multiply), filter_spec=spec))
    result = nested(Unitful(X, meters), Sticky(X))
    assert isinstance(result, Sticky)
    assert result.array.units == {meters: 1}
    assert_close(bare(result), X * X)


def test_quaxified_function_looks_like_the_original():
    def scale(x, by=2):
        """Scales."""
        return x * by

    wrapped = quax.quaxify(scale)
    assert (wrapped.__name__, wrapped.__doc__, wrapped.__wrapped__) == ("scale", "Scales.", scale)
    assert inspect.signature(wrapped) == inspect.signature(scale)
    assert wrapped(3) == 6
    assert jax.tree.map(lambda leaf: leaf, wrapped).__module__ == scale.__module__


def test_method_decorator():
    class Model(eqx.Module):
        weight: Sticky

        @quax.quaxify
        def apply(self, x):
            return self.weight * x

    assert_close(Model(Sticky(X)).apply(2.0).array, 2 * X)


def test_python_branches_on_plain_arrays_eagerly():
    function = quax.quaxify(lambda x, flag: x * 2 if jnp.sum(flag) > 0 else x * float(flag[0]))
    assert_close(function(Sticky(X), X).array, 2 * X)
    assert_close(function(Sticky(X), -X).array, -X)


def test_outer_jit_runs_a_rule_once():
    Fresh, calls = new_type(), []

    @quax.register(lax.neg_p)
    def neg_fresh(x: Fresh):
        calls.append(x.shape)
        return -x.array

    function = jax.jit(quax.quaxify(jnp.negative))
    assert_close([function(Fresh(X)), function(Fresh(2 * X))], [-X, -2 * X])
    assert calls == [(3,)]


def test_grad_belongs_inside_the_function():
    with pytest.raises(TypeError):
        quax.quaxify(jax.grad)(lambda x: x)(Sticky(X))
    assert_close(bare(quax.quaxify(jax.grad(lambda x: jnp.sum(x * x)))(Sticky(X))), 2 * X)


def test_type_checkers_see_arrays_inside():
    from beartype import beartype

    @jaxtyped(typechecker=beartype)
    def as_array(x: Float[Array, "3"]):
        return x

    @jaxtyped(typechecker=beartype)
    def as_value(x: Sticky):
        return x

    assert isinstance(quax.quaxify(as_array)(Sticky(X)), Sticky)
    with pytest.raises(TypeError):
        quax.quaxify(as_value)(Sticky(X))


def test_value_made_inside_is_no_tracer():
    with pytest.raises(TypeError, match=r"for \+: '_QuaxTracer' and 'Sticky'"):
        quax.quaxify(lambda x: x + Sticky(X))(Sticky(X))


@pytest.mark.parametrize("use", [lax.sin, jax.typeof, lambda x: lax.add(X, x)])
def test_value_with_no_boundary(use):
    with pytest.raises(TypeError, match=r"Pass it across a `quax\.quaxify` boundary"):
        use(Sticky(X))


def test_numpy_cannot_strip_a_value():
    with pytest.raises(jax.errors.TracerArrayConversionError):
        quax.quaxify(np.asarray)(Sticky(X))


@both_ways
def test_zeros_like_is_plain(run):
    assert isinstance(run(jnp.zeros_like)(Sticky(X)), jax.Array)


def test_shapes_that_depend_on_values_need_a_size():
    with pytest.raises(jax.errors.ConcretizationTypeError):
        quax.quaxify(lambda x: jnp.compress(x > 1, x))(Sticky(X))
    assert_close(bare(quax.quaxify(lambda x: jnp.compress(x > 1, x, size=2))(Sticky(X))), X[1:])


def test_primitive_of_your_own_falls_back():
    triple_p = Primitive("triple")
    triple_p.def_impl(lambda x: 3 * x)
    assert_close(quax.quaxify(triple_p.bind)(Wrapper(X)), 3 * X)


def test_value_written_to_a_ref_materialises():
    ref = jax.new_ref(jnp.zeros(3))
    quax.quaxify(lambda x: jax.ref.set(ref, ..., x))(Wrapper(X))
    assert_close(ref[...], X)


def test_tracer_that_escapes_is_refused():
    escaped = []
    quax.quaxify(escaped.append)(Sticky(X))
    with pytest.raises(jax.errors.UnexpectedTracerError):
        jnp.sin(escaped[0])


def test_imports_change_nothing_for_plain_arrays():
    code = """
import sys, quax
from quax import _registry
before = _registry.version()
print(sum(".examples." in name for name in sys.modules))
for name in [*quax.examples.__all__, "hijax"]:
    getattr(quax.examples, name)
print(_registry.version() > before, len(_registry.primitives_with_plain_rules()))
"""
    assert run_python(code).split() == ["0", "True", "0"]


@pytest.mark.parametrize("wrap", [Wrapper, jnp.asarray])
def test_rule_that_forgets_its_list(wrap):
    Fresh = new_type()

    @quax.register(lax.sort_p)
    def sort_fresh(x: Fresh, **params):
        return wrap(x.array)

    with pytest.raises(TypeError, match=r"`sort` has a list of results.*Return `\[result\]`"):
        quax.quaxify(lax.sort)(Fresh(X[None]))


@pytest.mark.parametrize("literal", [2, 2.0, 2j, np.float32([2])])
def test_plum_converts_a_literal_operand_to_an_array(literal):
    Fresh, seen = new_type(), []

    @quax.register(lax.add_p)
    def add_fresh_literal(x: Fresh, y: ArrayLike):
        seen.append(plum.convert(y, jax.Array))
        return x

    quax.quaxify(lambda x: lax.add_p.bind(x, literal))(Fresh(X))
    assert isinstance(seen[0], jax.Array)
    assert_close(seen, [jnp.asarray(literal)])


def test_plum_may_cache_on_arrays():
    assert plum.is_faithful(jax.Array | Wrapper)


def test_version_is_that_of_the_api():
    assert quax.__version__ == "0.4.6"
