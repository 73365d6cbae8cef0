"""Imports coremltools, without its start-up noise. Import this before any part of it."""

import contextlib
import io
import logging
import threading
import warnings
from collections.abc import Iterator

# coremltools builds programs in global state, so threads take turns.
_lock = threading.RLock()


@contextlib.contextmanager
def quiet() -> Iterator[None]:
    """Hides what coremltools says about Apple-only libraries, and its progress bars."""
    logger = logging.getLogger("coremltools")
    with _lock, warnings.catch_warnings(), contextlib.redirect_stderr(io.StringIO()):
        warnings.simplefilter("ignore")
        level = logger.level
        logger.setLevel(logging.ERROR)
        try:
            yield
        finally:
            logger.setLevel(level)


try:
    with quiet():
        import coremltools as ct
        import stablehlo_coreml
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        f"Core ML export needs {error.name}. Install axnt with its `coreml` extra, on Python "
        '3.13 or older: run `pip install ".[coreml]"` in the axnt checkout.',
        name=error.name,
    ) from error

__all__ = ["ct", "quiet", "stablehlo_coreml"]
