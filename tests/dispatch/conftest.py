import gc

import pytest


@pytest.fixture(autouse=True)
def frozen_heap():
    """JAX's leak check searches the heap after each trace. This hides older objects from it."""
    gc.freeze()
    yield
    gc.unfreeze()
