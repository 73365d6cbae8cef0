import importlib.metadata

import pytest

if not any(importlib.metadata.distributions(name="coreai-core")):
    collect_ignore_glob = ["test_*.py"]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.aimodel"
