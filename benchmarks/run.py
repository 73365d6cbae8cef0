"""Times axnt beside hand-threaded JAX and its peers, taking turns, and prints a table of ratios."""

import argparse
import contextlib
import itertools
import json
import os
import re
import statistics
import subprocess
import sys
import time
from pathlib import Path

import numpy as np

HERE = Path(__file__).parent
SLOW_SECONDS = 0.2  # A case with a slower call gets three rounds.


class Worker:
    def __init__(self, peers_python=None):
        python = peers_python or sys.executable
        paths = [] if peers_python else [HERE.parent, HERE.parent / "export"]
        environment = {**os.environ, "PYTHONPATH": os.pathsep.join(map(str, paths))}
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        self.process = subprocess.Popen([python, HERE / "worker.py"], env=environment, **pipes)

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.process.communicate()

    def __call__(self, *request):
        print(json.dumps(request), file=self.process.stdin, flush=True)
        if not (reply := self.process.stdout.readline()):
            raise SystemExit(f"The worker failed on {request}.")
        return json.loads(reply)


def show(seconds):
    scale, unit = next(
        (s, u) for s, u in [(1, "s"), (1e-3, "ms"), (1e-6, "µs"), (0, "")] if seconds >= s
    )
    return f"{seconds / scale:.3g} {unit}"


class Pool:
    """Gives each variant of a case a process of its own. The next case reuses the processes."""

    def __init__(self, stack, peers_python):
        self.stack, self.peers_python, self.workers = stack, peers_python, {}

    def get(self, is_peer, index=0):
        if (is_peer, index) not in self.workers:
            worker = Worker(self.peers_python if is_peer else None)
            self.workers[is_peer, index] = self.stack.enter_context(worker)
        return self.workers[is_peer, index]

    def for_case(self, case):
        counts, workers = {False: itertools.count(), True: itertools.count()}, {}
        for name in self.get(False)("names", case):
            if not (is_peer := name.startswith("peer:")) or self.peers_python:
                workers[name] = self.get(is_peer, next(counts[is_peer]))
        return workers


def compare(case, workers, rounds, clock):
    """Each variant's median time, and its median ratio to the first variant in the same round."""
    names = list(workers)
    results = {name: worker("build", case, name) for name, worker in workers.items()}
    for name, result in results.items():
        np.testing.assert_allclose(result, results[names[0]], rtol=1e-3, err_msg=f"{case}: {name}")
    times = {name: [] for name in names}
    for i in range(rounds):
        for name in names[:: 1 if i % 2 else -1]:
            times[name].append(workers[name]("measure", name, clock))
        if i >= 2 and max(each[-1] for each in times.values()) > SLOW_SECONDS:
            break
    return {
        name.removeprefix("peer:"): (np.median(each), np.median(np.divide(each, times[names[0]])))
        for name, each in times.items()
    }


def time_imports(rounds):
    def seconds(modules):
        start = time.perf_counter()
        subprocess.run([sys.executable, "-c", f"import {modules}"], cwd=HERE.parent, check=True)
        return time.perf_counter() - start

    pairs = [(seconds("jax, equinox, plum"), seconds("axnt")) for _ in range(rounds)]
    base, ours = map(statistics.median, zip(*pairs))
    return {"jax, equinox, plum": (base, 1), "axnt": (ours, ours / base)}


def print_row(case, row):
    (base, (seconds, _)), *others = row.items()
    ratios = ", ".join(
        f"{name} {ratio:.{2 if ratio >= 0.1 else 3}f}" for name, (_, ratio) in others
    )
    print(f"| {case} | {base} {show(seconds)} | {ratios} |", flush=True)


def plot(rows, path):
    import matplotlib.pyplot as plt

    found = {re.fullmatch(r"Chained step, (\d+) keys", case): row for case, row in rows.items()}
    steps = {int(match[1]): row for match, row in found.items() if match}
    figure, axes = plt.subplots(figsize=(9, 4.2), layout="constrained")
    for name in next(iter(steps.values())):
        style = {"marker": "o", "linewidth": 2.5} if name.startswith("axnt") else {"linewidth": 1}
        label = name.replace("hand", "hand-threaded")
        axes.loglog(
            list(steps), [row[name][0] * 1e6 for row in steps.values()], label=label, **style
        )
    axes.set(xlabel="keys, each feeding the next", ylabel="µs per jitted step")
    figure.legend(frameon=False, loc="outside right upper")
    figure.savefig(path, dpi=110)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peers", help="the Python of an environment with the other libraries")
    parser.add_argument(
        "--subject", default="", help="steps, tracing, models or quax; `a|b` for two"
    )
    parser.add_argument("--only", default="", help="a regular expression for the cases to run")
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--cpu-time", action="store_true", help="for a machine that is busy")
    parser.add_argument("--plot", help="where to save step time against leaf count")
    args = parser.parse_args()
    clock, rows = "process_time" if args.cpu_time else "perf_counter", {}
    with contextlib.ExitStack() as stack:
        pool = Pool(stack, args.peers)
        about = pool.get(False)("about")
        if args.peers and pool.get(True)("about")["jax"] != about["jax"]:
            raise SystemExit(
                f"Install jax {about['jax']} for the peers too, or the ratios mislead."
            )
        print(f"jax {about['jax']} on {about['device']}\n")
        print("| Case | Baseline | Time as a ratio of the baseline |\n|---|---|---|")
        for subject, cases in about["subjects"].items():
            for case in cases:
                if re.search(args.subject, subject) and re.search(args.only, case):
                    rows[case] = compare(case, pool.for_case(case), args.rounds, clock)
                    print_row(case, rows[case])
    if re.search(args.subject, "tracing") and re.search(args.only, "Import"):
        print_row("Import", time_imports(3))
    if args.plot:
        plot(rows, args.plot)


if __name__ == "__main__":
    main()
