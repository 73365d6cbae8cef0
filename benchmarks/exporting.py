"""Times Core ML export, each run in a process of its own so that peak memory can be compared."""

import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

sys.path.insert(0, str(Path(__file__).parent.parent))


def prepare(job, path):
    from axnt import coreml
    from export import gpt2

    if job.isdigit():
        from cases import X, axnt_step

        step = axnt_step(int(job))
        return lambda: coreml.export(step, X, path=path, verify=False)
    decoder, _ = gpt2.load("distilbert/distilgpt2", 128)
    if job == "by hand":
        return lambda: gpt2.export_by_hand(decoder, path, "float16")
    options = {"path": path, "precision": "float16", "verify": False}
    return lambda: coreml.export(decoder.decode, np.int32(0), **options)


def work(job):
    with tempfile.TemporaryDirectory() as folder:
        run = prepare(job, f"{folder}/model.mlpackage")
        start = time.perf_counter()
        run()
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    print(time.perf_counter() - start, peak * (1 if sys.platform == "darwin" else 1024) / 1e9)


def measure(job):
    done = subprocess.run(
        [sys.executable, __file__, job], capture_output=True, text=True, check=True
    )
    return np.array(done.stdout.split()[-2:], float)


def compare(title, base, other):
    runs = [(measure(base), measure(other)) for _ in range(3)]
    a, b = np.median(runs, axis=0)
    cells = [f"{seconds:.1f} s, {peak:.2f} GB" for seconds, peak in (a, b)]
    print(f"| {title} | {' | '.join(cells)} | {b[0] / a[0]:.2f} | {b[1] / a[1]:.2f} |", flush=True)


if __name__ == "__main__":
    if sys.argv[1:]:
        work(sys.argv[1])
    else:
        print("| Export | First | Second | Time ratio | Memory ratio |\n|---|---|---|---|---|")
        compare("distilgpt2 decode at float16: by hand, then `coreml.export`", "by hand", "ours")
        compare("20 float32 states, then 200", "20", "200")
