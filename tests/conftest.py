import os
import sys

import pytest

# JAX_CHECK_TRACER_LEAKS turns some of JAX's caches off, so CI runs the tests with and without it.
os.environ.setdefault("JAX_NUM_CPU_DEVICES", "2")
os.environ.setdefault("JAX_PLATFORMS", "cpu")
# Most tests spend their time compiling small programs, and this saves a third of it.
os.environ.setdefault("XLA_FLAGS", "--xla_backend_optimization_level=0")


@pytest.fixture(autouse=True)
def no_package_holds_a_device_fault(monkeypatch):
    """Checks every Core ML package that a test exports."""
    if package := sys.modules.get("axnt.coreml._package"):
        from coreml.device_patterns import faults

        def save(*args, original=package.save):
            original(*args)
            assert faults(args[-1]) == []

        monkeypatch.setattr(package, "save", save)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.mlpackage"
