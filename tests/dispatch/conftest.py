import jax
import pytest


@pytest.fixture
def no_leak_check():
    """The check bypasses JAX's caches, which makes eager code slow and hides cache hits."""
    with jax.check_tracer_leaks(False):
        yield
