"""A few generated programs. `make sweep` runs hundreds."""

from axnt import coreml
from export import generated


def test_against_hand_threading(path):
    assert len(generated.run(10, coreml, path)) >= 8
