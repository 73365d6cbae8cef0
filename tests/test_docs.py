"""The manual's programs run, type-check and work in IPython, and its error messages exist."""

import ast
import importlib.util
import json
import re
import sys
import types

import pytest
from support import ROOT, finish, run_python, start_python

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.S | re.M)


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page)], ids=lambda p: p.name)
def test_python_blocks_run(page, tmp_path, monkeypatch):
    module = types.ModuleType("manual")
    monkeypatch.setitem(sys.modules, "manual", module)
    monkeypatch.chdir(tmp_path)
    if page.name == "coreai.md":
        pytest.importorskip("coreai.authoring")
    for block in blocks(page):
        # Flax does not import on the newest JAX, so these libraries are only beside the oldest.
        libraries = re.findall(r"^(?:from|import) (flax|haiku)", block, re.M)
        if not all(map(importlib.util.find_spec, libraries)):
            continue
        exec(compile(block, page.name, "exec"), vars(module))


def test_each_documented_message_is_in_the_source():
    nodes = (n for p in (ROOT / "axnt").rglob("*.py") for n in ast.walk(ast.parse(p.read_text())))
    text = "\n".join(str(node.value) for node in nodes if isinstance(node, ast.Constant))
    quotes = [
        quote
        for page in [*ROOT.glob("docs/*errors.md"), ROOT / "docs/coreai.md"]
        for quote in re.findall(r"^> .*", page.read_text(), re.M)
    ]
    fragments = re.findall(r"`(.+?)`", "".join(quotes))
    assert len(fragments) > 50
    assert [fragment for fragment in fragments if fragment not in text] == []


TYPED = """
from typing import assert_type

from axnt import State


@implicit
def plain(x: int, *, name: str) -> float:
    return x / len(name)


class Model:
    @implicit("carry")
    def forward(self, x: int) -> str:
        return str(x)


assert_type(plain(None, 1, name="a"), tuple[State, float])
assert_type(Model().forward(None, 1), tuple[State, str])
plain(None, "wrong", name="a")
"""


@pytest.fixture
def typed_program(tmp_path):
    """Gives the file, and its one line that a type checker must reject."""
    source = "\n".join([*blocks(ROOT / "README.md"), TYPED])
    (tmp_path / "program.py").write_text(source)
    return tmp_path / "program.py", len(source.splitlines())


def test_mypy_knows_the_steps_types(typed_program):
    from mypy import api

    path, line = typed_program
    options = ["--config-file", str(ROOT / "pyproject.toml"), "--follow-imports", "silent"]
    report, _, _ = api.run([*options, str(path), str(ROOT / "axnt/__init__.py")])
    assert re.findall(r":(\d+): error", report) == [str(line)], report


def test_pyright_knows_the_steps_types(typed_program):
    path, line = typed_program
    (path.parent / "pyrightconfig.json").write_text(json.dumps({"extraPaths": [str(ROOT)]}))
    options = ["--outputjson", "--pythonpath", sys.executable]
    report = json.loads(finish(start_python("-m", "pyright", *options, cwd=path.parent), code=1))
    errors = [each for each in report["generalDiagnostics"] if each["severity"] == "error"]
    assert [each["range"]["start"]["line"] + 1 for each in errors] == [line], errors


def test_rerunning_a_cell_in_ipython(tmp_path):
    printed = run_python(
        '''
        import os, sys
        os.environ["IPYTHONDIR"] = sys.argv[1]
        from IPython.core.interactiveshell import InteractiveShell

        shell = InteractiveShell.instance()
        cell = """
        import jax, axnt
        @axnt.restores(total=0.0)
        def add(x):
            global total
            total += {gain} * x
        step = axnt.implicit(lambda xs: jax.lax.map(add, xs))
        """
        shell.run_cell("total, state = 'mine', None").raise_error()
        for gain in (1, 10):
            shell.run_cell(cell.format(gain=gain)).raise_error()
            shell.run_cell("state, _ = jax.jit(step)(state, jax.numpy.ones(2))").raise_error()
        shell.run_cell("print(state.total, total, step.initial_state)").raise_error()
        shell.run_cell("state")
        ''',
        tmp_path,
    )
    assert "22.0 mine State(total=float32[])" in printed
    assert printed.rstrip().endswith(": State(total=float32[])")
