"""Exports real models with axnt and through PyTorch, and compares the packages and what they cost.

Each export has a process of its own, for its peak memory. Its time leaves out the imports and
the loading of weights. Counts stand in for time on a device, which this cannot measure.
"""

import argparse
import json
import logging
import math
import os
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

ROOT = Path(__file__).parent.parent
GPT2, SMOLLM = "distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"
CONTEXTS = {GPT2: 1024, SMOLLM: 2048}


def through_pytorch(path, model, weights=None):
    import coremltools  # noqa: F401
    import torch_route

    kind = torch_route.GPT2 if model == GPT2 else torch_route.Llama
    network = kind(model, CONTEXTS[model])
    return lambda: torch_route.export(network, path, int4=weights == "int4")


def decode_step(path, model, **options):
    import gpt2
    import smollm
    from language_model import Scorer

    from axnt import coreml

    if model == GPT2:
        network = gpt2.load(model, CONTEXTS[model])
    else:
        network = Scorer(smollm.load(model, CONTEXTS[model]))
    return lambda: coreml.export(network.decode, np.int32(1), path=path, **options)


def chat_package(path):
    import smollm

    import axnt.coreml  # noqa: F401

    model = smollm.load(SMOLLM, CONTEXTS[SMOLLM])
    return lambda: smollm.export(smollm.quantised(model, "int4"), path, precision="float16")


def many_states(path, count):
    from steps import X, axnt_step, chained

    from axnt import coreml

    step = axnt_step(count, chained)
    return lambda: coreml.export(step, X, path=path, verify=False)


def work(job, path, options):
    report_cost(globals()[job](path, **json.loads(options)))


def report_cost(run):
    """Prints the seconds that `run` takes, and this process's peak memory in GB."""
    start = time.perf_counter()
    run()
    seconds, peak = time.perf_counter() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    print(seconds, peak * (1 if sys.platform == "darwin" else 1024) / 1e9)


def count(path, function=None):
    """A saved function's operations, its float32 ones, and the MB that they write in one call."""
    logging.getLogger("coremltools").setLevel(logging.ERROR)
    from coremltools.proto import MIL_pb2, Model_pb2

    spec = Model_pb2.Model.FromString(next(Path(path).rglob("*.mlmodel")).read_bytes())
    entry = spec.mlProgram.functions[function or spec.description.defaultFunctionName or "main"]

    def results(block):
        for op in block.operations:
            if op.type != "const" and not op.type.startswith("constexpr_"):
                yield [output.type.tensorType for output in op.outputs]
            for inner in op.blocks:
                yield from results(inner)

    def size(tensor):
        if not all(each.HasField("constant") for each in tensor.dimensions):
            raise SystemExit(f"{path} has a flexible shape, so its bytes cannot be counted.")
        bits = "".join(filter(str.isdigit, MIL_pb2.DataType.Name(tensor.dataType))) or 8
        return math.prod(each.constant.size for each in tensor.dimensions) * int(bits) / 8

    ops = list(results(entry.block_specializations[entry.opset]))
    return {
        "operations": len(ops),
        "float32 operations": sum(any(t.dataType == MIL_pb2.FLOAT32 for t in op) for op in ops),
        "MB written a token": sum(size(tensor) for op in ops for tensor in op) / 1e6,
    }


def measure(job, python=sys.executable, function=None, **options):
    paths = [ROOT, ROOT / "export"] if python == sys.executable else []
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(map(str, paths))}
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "model.mlpackage")
        command = [python, __file__, "--work", job.__name__, path, json.dumps(options)]
        done = subprocess.run(command, capture_output=True, text=True, env=environment)
        if done.returncode:
            raise SystemExit(f"{job.__name__} failed with {options}:\n{done.stderr[-4000:]}")
        seconds, peak = map(float, done.stdout.split()[-2:])
        stored = sum(file.stat().st_size for file in path.rglob("*") if file.is_file())
        cost = {"export, s": seconds, "peak memory, GB": peak, "package, MB": stored / 1e6}
        return count(path, function) | cost


def show(title, ours, theirs=None, only=None):
    def cell(value):
        return f"{value:,.0f}" if value >= 100 or isinstance(value, int) else f"{value:.3g}"

    for name in only or ours:
        other = theirs and theirs[name]
        ratio = f"{ours[name] / other:.2f}" if other else ""
        cells = [f"{title}: {name}", cell(ours[name]), "" if other is None else cell(other), ratio]
        print(f"| {' | '.join(cells)} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peers", help="the Python of an environment with torch and coremltools")
    parser.add_argument("--work", nargs=3, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.work:
        return work(*args.work)

    def compare(title, **options):
        theirs = measure(through_pytorch, args.peers, **options) if args.peers else None
        show(title, measure(decode_step, precision="float16", verify=False, **options), theirs)
        verified = measure(decode_step, precision="float16", **options)
        show(f"{title}, with axnt's verification", verified, theirs, ["export, s"])

    print("| | axnt | PyTorch route | Ratio |\n|---|---|---|---|")
    compare("distilgpt2 decode, float16", model=GPT2)
    show("distilgpt2 decode, default precision", measure(decode_step, model=GPT2, verify=False))
    compare("SmolLM2 decode, float16", model=SMOLLM)
    compare("SmolLM2 decode, int4", model=SMOLLM, weights="int4")
    show("SmolLM2 chat package, int4, verified", measure(chat_package, function="decode"))
    for states in (20, 200):
        show(f"{states} float32 states", measure(many_states, count=states), only=["export, s"])


if __name__ == "__main__":
    main()
