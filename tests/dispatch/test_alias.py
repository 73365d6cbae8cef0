"""`import quax` gives `axnt.quax`. tests/check_install.py covers installs beside PyPI's quax."""

import importlib
import pkgutil

import pytest
from support import ROOT

import axnt.quax
import quax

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
