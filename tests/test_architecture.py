"""The tree is as docs/architecture.md says."""

import re

from support import ROOT

SOURCES = {path.relative_to(ROOT): path.read_text() for path in (ROOT / "axnt").rglob("*.py")}
LEVELS = {"quax": 0, "_export": 2, "coreml": 3, "coreai": 3}
STATE_LAYER = 1


def test_imports_go_one_way():
    wrong = []
    for path, text in SOURCES.items():
        folder = path.parts[1]
        for name in re.findall(r"^\s*(?:from|import) axnt(?:\.| import )(\w+)", text, re.M):
            ours, theirs = (LEVELS.get(each, STATE_LAYER) for each in (folder, name))
            is_other_target = ours == theirs == 3 and name != folder
            if (theirs > ours or is_other_target) and folder != "__init__.py":
                wrong.append(f"{path} imports {name}")
    assert wrong == []


def test_two_files_use_private_jax():
    users = [
        str(path) for path, text in SOURCES.items() if re.search(r"(from|import) jax\._src", text)
    ]
    assert sorted(users) == ["axnt/_tracing/jax_internals.py", "axnt/quax/_jax.py"]


def test_each_file_that_the_page_names_exists():
    names = re.findall(r"`([\w/]+\.py)`", (ROOT / "docs/architecture.md").read_text())
    files = [f"/{path}" for path in SOURCES] + ["/quax.py"]
    assert [name for name in names if not any(file.endswith(f"/{name}") for file in files)] == []
