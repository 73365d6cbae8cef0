"""Installs axnt as a new user would, outside the checkout, and beside the quax from PyPI.

Run it with the development environment's Python, for its type checkers. The git install sees only
what is committed.
"""

import re
import subprocess
import sys
import tempfile
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
STEP, EXPORT = re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.S)[:2]

# Installing (+) and removing (-) either package, after the two have arrived in either order.
EVERY_ORDER = "+axnt +quax -quax +quax -axnt +axnt -axnt +axnt -quax -axnt"

UNITS = """
import jax.numpy as jnp, {quax} as q
from {quax}.examples.unitful import Unitful, meters

length = Unitful(jnp.ones(2), meters)
assert q.quaxify(jnp.multiply)(length, length).units == {{meters: 2}}
"""
OURS, TOP_LEVEL = UNITS.format(quax="axnt.quax"), UNITS.format(quax="quax")

OLD_PICKLE = f"""
import pickle, axnt.quax

path = {str(ROOT / "tests/fixtures/values_v1.pickle")!r}
state, _ = pickle.load(open(path, "rb"))
assert isinstance(state.length, axnt.quax.Value) and state.length.array.tolist() == [1, 2, 3]
state, _ = axnt.quax.Unpickler(open(path, "rb")).load()
assert all(isinstance(value, axnt.quax.Value) for value in state)
"""

APART = """
from importlib.metadata import files

assert not set(files("axnt")) & set(files("quax"))
assert q is not axnt.quax and not isinstance(length, axnt.quax.Value)
try:
    axnt.quax.quaxify(jnp.sin)(length)
except TypeError as error:
    assert "Unitful is a Value of the other quax" in str(error)
else:
    raise SystemExit("A Value of the other quax was let through.")
"""

PROGRAMS = {
    frozenset(): "import importlib.util as u; assert not any(map(u.find_spec, ['axnt', 'quax']))",
    frozenset(["quax"]): TOP_LEVEL + "assert q.__name__ == 'quax'",
    frozenset(["axnt"]): OLD_PICKLE + TOP_LEVEL + "assert q is axnt.quax",
    frozenset(["axnt", "quax"]): OLD_PICKLE + OURS + TOP_LEVEL + APART,
}

BESIDE_QUAXED = """
import jax, numpy as np, quaxed.numpy as qnp
from axnt import implicit, restores

@restores(total=0.0)
def add(x):
    global total
    total += qnp.sum(x)

step = jax.jit(implicit(lambda xs: jax.lax.map(add, xs)))
assert step(step(None, np.ones((3, 2)))[0], np.ones((3, 2)))[0].total == 12
"""

TYPED = """
import axnt.quax.examples.unitful as ours
import quax
from quax.examples.unitful import Dimension

same: ours.Dimension = Dimension("m")
base: type[quax.Value] = ours.Unitful
wrong: int = Dimension("m")
"""


class Environment:
    def __init__(self, folder):
        self.folder, self.python = folder, Path(folder, "venv/bin/python")
        venv.create(Path(folder, "venv"), with_pip=True)

    def run(self, *arguments):
        command = [self.python, *arguments]
        subprocess.run(command, cwd=self.folder, check=True, stdout=subprocess.DEVNULL)

    def pip(self, *arguments):
        self.run("-m", "pip", "--quiet", "--disable-pip-version-check", *arguments)

    def check_types(self):
        """Each must follow `import quax` far enough to fault the last line, and no other."""
        Path(self.folder, "typed.py").write_text(TYPED)
        for checker in (["mypy", "--python-executable"], ["pyright", "--pythonpath"]):
            command = [sys.executable, "-m", *checker, self.python, "typed.py"]
            report = subprocess.run(command, cwd=self.folder, capture_output=True, text=True).stdout
            lines = re.findall(r"typed\.py:(\d+):.* error", report)
            assert lines == [str(len(TYPED.splitlines()))], report

    def check_every_order(self, source):
        """The dependencies stay installed, which keeps each move quick."""
        installed, has_checked_types = set(), False
        for move in EVERY_ORDER.split():
            name = move[1:]
            if move.startswith("+"):
                self.pip("install", "--no-deps", *(source if name == "axnt" else [name]))
            else:
                self.pip("uninstall", "--yes", name)
            installed ^= {name}
            self.run("-c", PROGRAMS[frozenset(installed)])
            if move == "-quax" and not has_checked_types:
                self.check_types()
                has_checked_types = True


def passed(title):
    print(f"ok on Python {sys.version.split()[0]}: {title}", flush=True)


def main():
    with tempfile.TemporaryDirectory() as folder:
        environment = Environment(folder)
        environment.pip("wheel", "--no-deps", ROOT)
        (wheel,) = Path(folder).glob("*.whl")
        environment.pip("install", wheel)
        environment.run("-c", STEP)
        environment.pip("install", "quaxed")
        environment.run("-c", OURS + BESIDE_QUAXED)
        environment.pip("uninstall", "--yes", "quax")
        environment.run("-c", BESIDE_QUAXED)
        passed("the README's step, then quaxed on each quax")

        environment.pip("uninstall", "--yes", "axnt")
        # Older versions of pip insist on a host.
        git_url = ROOT.as_uri().replace("file://", "git+file://localhost")
        sources = {"wheel": [wheel], "git URL": [git_url], "editable": ["--editable", ROOT]}
        for name, source in sources.items():
            environment.check_every_order(source)
            passed(f"{name}: every order with PyPI's quax, and the type checkers")

        if sys.version_info < (3, 14):
            environment.pip("install", f"axnt[coreml] @ {git_url}")
            environment.run("-c", STEP + EXPORT)
            environment.run("-c", (ROOT / "examples/demo.py").read_text())
            passed("the README's export and the demo, with [coreml]")


if __name__ == "__main__":
    main()
