"""A few generated programs. `make sweep` runs hundreds."""

from export import generated

from axnt import coreml


def test_against_hand_threading(path):
    assert len(generated.run(10, coreml, path)) >= 8
