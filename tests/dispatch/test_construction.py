"""A Value is built as an Equinox module is. Each test runs on both, so Equinox is the reference."""

import abc
import copy
import dataclasses
import inspect
import weakref
from typing import Generic, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
import pytest
from support import assert_close

import quax

X = jnp.ones(2)


@pytest.fixture(params=[eqx.Module, quax.ArrayValue])
def base(request):
    class Base(request.param):
        def aval(self):
            return jax.typeof(X)

        def materialise(self):
            return X

    return Base


def test_hooks_run_in_order(base):
    log = []

    class Parent(base):
        x: int = eqx.field(converter=lambda x: log.append("convert") or x + 1)
        y: list = eqx.field(default_factory=list, kw_only=True)

        def __post_init__(self):
            log.append("post")
            self.x *= 10

        def __check_init__(self):
            log.append(f"parent sees {self.x}")

    class Child(Parent):
        def __check_init__(self):
            log.append("child")

    assert (Child(1).y, log) == ([], ["post", "convert", "child", "parent sees 11"])
    assert list(inspect.signature(Child).parameters) == ["x", "y"]
    assert dataclasses.replace(Child(1), y=[2]).y == [2]


@pytest.mark.parametrize(
    ("body", "error"),
    [
        (lambda self: None, TypeError),
        (lambda self: setattr(self, "unknown", 1), dataclasses.FrozenInstanceError),
        (lambda self: setattr(self, "x", self.aval), ValueError),
    ],
    ids=["unset field", "unknown field", "own method"],
)
def test_mistakes_in_a_custom_init(base, body, error):
    class Custom(base):
        x: int

        def __init__(self):
            body(self)

    with pytest.raises(error):
        Custom()


def test_frozen_from_its_checks_on(base):
    class Checked(base):
        x: int

        def __check_init__(self):
            self.x = 2

    with pytest.raises(dataclasses.FrozenInstanceError):
        Checked(1)


def test_abstract_classes(base):
    class Method(base):
        @abc.abstractmethod
        def f(self): ...

    class Variable(base):
        x: eqx.AbstractVar[int]

    class ClassVariable(base):
        x: eqx.AbstractClassVar[int]

    class Declared(base, is_abstract=True):
        pass

    class Concrete(Variable, Declared):
        x: int

    for cls in (Method, Variable, ClassVariable, Declared):
        with pytest.raises(TypeError, match="abstract"):
            cls()
    assert Concrete(1).x == 1


def test_array_in_a_static_field(base):
    class Static(base):
        x: tuple = eqx.field(static=True)

    with pytest.warns(UserWarning, match="being set as static"):
        Static((1, X))


def test_function_that_hides_its_arrays(base):
    class Holder(base):
        f: object

    with pytest.warns(UserWarning, match="not receive gradient updates"):
        Holder(jax.vmap(eqx.Partial(jnp.add, X)))
    Holder(jax.vmap(jnp.add))


def test_generic_with_methods_that_are_pytrees(base):
    T = TypeVar("T")

    class Box(base, Generic[T]):
        x: T

    assert_close(jax.tree.leaves(Box[jax.Array](X).aval), [X])


def test_copy_is_frozen_and_freed():
    from quax.examples.zero import Zero

    duplicate = copy.copy(Zero((), float))
    with pytest.raises(dataclasses.FrozenInstanceError):
        duplicate._shape = (1,)
    reference = weakref.ref(duplicate)
    del duplicate
    assert reference() is None
