"""Installs axnt as a new user would, outside the checkout, and runs the README's first program.

It uses the Python that runs it. The git install sees only what is committed.
"""

import re
import subprocess
import sys
import tempfile
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
STEP, EXPORT = re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.S)[:2]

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


def check(title, folder, *steps):
    """Each step is a list of arguments for pip, or a program."""
    environment = Path(tempfile.mkdtemp(dir=folder))
    venv.create(environment, with_pip=True)
    for step in steps:
        arguments = ["-c", step] if isinstance(step, str) else ["-m", "pip", "--quiet", *step]
        python = environment / "bin" / "python"
        subprocess.run([python, *arguments], cwd=folder, check=True, stdout=subprocess.DEVNULL)
    print(f"ok on Python {sys.version.split()[0]}: {title}", flush=True)


def main():
    with tempfile.TemporaryDirectory() as folder:
        check("building the wheel", folder, ["wheel", "--no-deps", ROOT])
        (wheel,) = Path(folder).glob("*.whl")
        with_extra = [STEP + EXPORT, (ROOT / "examples/demo.py").read_text()]
        extra = with_extra if sys.version_info < (3, 14) else []
        # Older versions of pip insist on a host.
        git_url = ROOT.as_uri().replace("file://", "git+file://localhost")
        for name, source in {"wheel": wheel.as_uri(), "git URL": git_url}.items():
            quaxed = [["install", "quaxed"], BESIDE_QUAXED]
            plain = [["install", f"axnt @ {source}"], STEP]
            steps = [*plain, *quaxed] if name == "wheel" else [quaxed[0], *plain, quaxed[1]]
            order = "quaxed after it" if name == "wheel" else "quaxed before it"
            steps += [["install", f"axnt[coreml] @ {source}"], *extra]
            check(f"the {name}, with {order}, then with [coreml]", folder, *steps)


if __name__ == "__main__":
    main()
