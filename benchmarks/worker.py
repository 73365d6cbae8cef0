"""Builds and times variants on request, so that two environments can take turns."""

import gc
import json
import sys
import time

import jax
import numpy as np
from cases import CASES, SUBJECTS

BATCH_SECONDS = 0.03

built = {}


def names(case):
    return list(CASES[case]())


def build(case, variant):
    """Gives the result of the second call, for the variants to be compared by."""
    built.clear()
    jax.clear_caches()
    gc.unfreeze()
    run = built[variant] = CASES[case]()[variant]()
    for _ in range(2):
        result = jax.block_until_ready(run())
    gc.collect()
    gc.freeze()
    return [float(np.asarray(x, np.float64).sum()) for x in jax.tree.leaves(result)]


def measure(variant, clock):
    """Warms up first, since the other variants have had the processor and its caches."""
    run, deadline, count = built[variant], time.perf_counter() + BATCH_SECONDS, 0
    while time.perf_counter() < deadline:
        jax.block_until_ready(run())
        count += 1
    now = getattr(time, clock)
    start = now()
    for _ in range(count):
        result = run()
    jax.block_until_ready(result)
    return (now() - start) / count


def about():
    subjects = {name: list(cases) for name, cases in SUBJECTS.items()}
    return {"subjects": subjects, "jax": jax.__version__, "device": jax.devices()[0].device_kind}


if __name__ == "__main__":
    replies, sys.stdout = sys.stdout, sys.stderr
    for line in sys.stdin:
        command, *args = json.loads(line)
        print(json.dumps(globals()[command](*args)), file=replies, flush=True)
