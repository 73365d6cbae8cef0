"""`import quax` gives `axnt.quax`. tests/check_install.py covers installs beside PyPI's quax."""

import importlib
import pickle
import pkgutil
import sys
import types

import equinox as eqx
import jax
import jax.numpy as jnp
import pytest
from dispatch.support import Sticky
from jax import lax
from support import ROOT, assert_close

import axnt.quax
import quax
from axnt.quax import _other_quax
from quax.examples import prng, unitful

MODULES = [found.name for found in pkgutil.walk_packages(axnt.quax.__path__, "quax.")]


def test_each_module_has_both_names():
    assert quax is axnt.quax
    assert "quax.examples.unitful._array" in MODULES
    for name in MODULES:
        module = importlib.import_module(name)
        assert module is importlib.import_module(f"axnt.{name}")
        assert module.__spec__.name == f"axnt.{name}"


def test_each_public_module_has_a_stub():
    stubs = {
        ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")
        for path in (ROOT / "quax").rglob("*.pyi")
    }
    assert stubs == {"quax", *(name for name in MODULES if "._" not in name)}


def test_missing_module():
    with pytest.raises(ModuleNotFoundError, match=r"'quax\.nothing'"):
        importlib.import_module("quax.nothing")


@pytest.mark.parametrize("load", [pickle.load, lambda file: quax.Unpickler(file).load()])
def test_pickle_from_before_quax_was_inside_axnt(load):
    with open(ROOT / "tests/fixtures/values_v1.pickle", "rb") as file:
        state, function = load(file)
    x = jnp.array([1.0, 2.0, 3.0])
    assert_close(state.length, unitful.Unitful(x, {unitful.meters: 1, unitful.seconds: -2}))
    assert_close(state.lora.materialise(), jnp.eye(3) + jnp.outer(x, x))
    assert_close(state.zero.materialise(), jnp.zeros(2))
    assert_close(state.named.enable_materialise().materialise(), x)
    assert_close(state.sparse.materialise(), jnp.array([1.0, 0, 5, 0]))
    assert_close(state.band.materialise(), jnp.array([[1.0, 2, 0], [1, 2, 3], [0, 2, 3]]))
    assert_close(state.key, prng.ThreeFry(7))
    assert_close(state.hi.array, x)
    assert state.hi.units == ((unitful.kilograms, 1),)
    assert_close(function(Sticky(-x)), Sticky(x))


@pytest.fixture
def foreign(monkeypatch):
    """A Value of a stand-in for the other quax."""

    class Value(eqx.Module):
        pass

    class Foreign(Value):
        array: jax.Array

    monkeypatch.setitem(sys.modules, "quax", types.SimpleNamespace(Value=Value))
    return Foreign(jnp.ones(2))


def test_value_of_the_other_quax_is_refused_unless_left_out(foreign):
    with pytest.raises(TypeError, match=r"Foreign is a Value of the other quax.*filter_spec"):
        quax.quaxify(jnp.sin)({"x": foreign})
    ours_only = quax.quaxify(lambda x, y: x + y.array, lambda x: isinstance(x, quax.Value))
    assert_close(ours_only(Sticky(jnp.ones(2)), foreign), Sticky(jnp.full(2, 2.0)))


def test_rule_for_a_type_of_the_other_quax(foreign):
    def add(x: Sticky, y: type(foreign) | int): ...

    with pytest.raises(TypeError, match="could never apply: Foreign is a Value of the other quax"):
        quax.register(lax.add_p)(add)


def test_other_errors_name_the_other_quax(foreign):
    with pytest.raises(TypeError, match=r"needs `axnt\.quax\.quaxify`"):
        lax.sin(Sticky(jnp.ones(2)))
    error = TypeError()
    _other_quax.add_note(error, {"state": [foreign, foreign]})
    assert ["Foreign is a Value of the other quax" in note for note in error.__notes__] == [True]
