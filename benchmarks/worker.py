"""Builds and times variants on request, so that two environments can take turns."""

import gc
import json
import sys
import time

import jax
import numpy as np
from cases import CASES

BATCH_SECONDS = 0.03

built = {}


def names(case):
    return list(CASES[case]())


def build(case, variant):
    """Gives the result of the third call, for the variants to be compared by."""
    run = built[variant] = CASES[case]()[variant]()
    for _ in range(3):
        result = jax.block_until_ready(run())
    gc.collect()
    gc.freeze()
    return [float(np.asarray(x, np.float64).sum()) for x in jax.tree.leaves(result)]


def measure(case, variant):
    """Warms up first, since the other variants have had the processor and its caches."""
    run, deadline, count = built[variant], time.perf_counter() + BATCH_SECONDS, 0
    while time.perf_counter() < deadline:
        jax.block_until_ready(run())
        count += 1
    start = time.perf_counter()
    for _ in range(count):
        result = run()
    jax.block_until_ready(result)
    return (time.perf_counter() - start) / count


def about():
    return {"cases": list(CASES), "jax": jax.__version__, "device": jax.devices()[0].device_kind}


if __name__ == "__main__":
    replies, sys.stdout = sys.stdout, sys.stderr
    for line in sys.stdin:
        command, *args = json.loads(line)
        print(json.dumps(globals()[command](*args)), file=replies, flush=True)
