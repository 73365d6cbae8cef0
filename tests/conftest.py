import os

# JAX_CHECK_TRACER_LEAKS turns some of JAX's caches off, so CI runs the tests with and without it.
os.environ.setdefault("JAX_NUM_CPU_DEVICES", "2")
os.environ.setdefault("JAX_PLATFORMS", "cpu")
