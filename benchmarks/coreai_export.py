"""Exports distilgpt2's decode step to Core AI with axnt and with coreai-torch, and runs both.

Each export has a process of its own, for its peak memory. Its time leaves out the imports and
the loading of weights. Both models then run here, in turn, on Core AI's runtime, which on Linux is
a CPU reference and says nothing of a device.
"""

import argparse
import asyncio
import collections
import contextlib
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from exporting import CONTEXTS, GPT2, ROOT, report_cost

EXPORTS, TOKENS = 3, 12


def with_axnt(path, verify=False):
    import gpt2

    from axnt import coreai

    decoder = gpt2.load(GPT2, CONTEXTS[GPT2])
    return lambda: coreai.export(decoder.decode, np.int32(1), path=path, verify=verify)


def with_axnt_verified(path):
    return with_axnt(path, verify=True)


def with_torch(path):
    import coreai_torch
    import torch
    import torch._dynamo  # Or the export would import it.
    import torch_route

    class Network(torch_route.GPT2):
        def cached(self, name, row, position):
            # `torch.export` has to be told that the slice is in range.
            start, cache = position.item(), getattr(self, name)
            torch._check(start >= 0)
            torch._check(start < self.context)
            cache[:, :, start : start + 1] = row
            return cache

    network = Network(GPT2, CONTEXTS[GPT2]).eval()
    example = torch.zeros(1, dtype=torch.int32), torch.zeros(1, dtype=torch.int32)

    def export():
        program = torch.export.export(network, example)
        program = program.run_decompositions(coreai_torch.get_decomp_table())
        converter = coreai_torch.TorchConverter()
        names = {"input_names": ["token", "position"], "output_names": ["logits"]}
        converter.add_exported_program(program, **names).to_coreai().save_asset(path)

    return export


def measure(job, python, path):
    """The seconds and the peak GB of one export."""
    paths = [] if job is with_torch else [ROOT, ROOT / "export"]
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(map(str, paths))}
    command = [python, __file__, "--work", job.__name__, path]
    done = subprocess.run(command, capture_output=True, text=True, env=environment)
    if done.returncode:
        raise SystemExit(f"{job.__name__} failed:\n{done.stderr[-4000:]}")
    return list(map(float, done.stdout.split()[-2:]))


class Decoder:
    def __init__(self, model, profiler=None):
        from coreai.runtime import NDArray

        self.function, self.array = model.load_function("main", profiler=profiler), NDArray
        about = self.function.desc
        kinds = {name: about.state_descriptor(name) for name in about.state_names}
        self.state = {name: NDArray(np.zeros(x.shape, x.dtype)) for name, x in kinds.items()}

    async def logits(self, token, position):
        about, given = self.function.desc, {"token": token, "position": position}
        inputs = {
            name: self.array(np.full(about.input_descriptor(name).shape, given[name], np.int32))
            for name in about.input_names
        }
        return (await self.function(inputs, self.state))["logits"].numpy().ravel()


async def token_times(models):
    """The median seconds of each, over one greedy text on which they have to agree."""
    decoders, times, token = list(map(Decoder, models)), [[] for _ in models], 464
    for position in range(TOKENS):
        results = []
        for decoder, each in zip(decoders, times):
            start = time.perf_counter()
            results.append(await decoder.logits(token, position))
            each.append(time.perf_counter() - start)
        np.testing.assert_allclose(*results, atol=2e-3)
        token = results[0].argmax()
    return list(map(statistics.median, times))


async def kernel_times(model):
    """The seconds that one call spends in each kernel, by the runtime's own profiler."""
    from coreai.runtime import Profiler

    begun, totals = [], collections.Counter()

    def begin(event):
        begun.append(event.timestamp)
        return len(begun) - 1

    def end(event, interval):
        if event.event_id.startswith("call."):
            totals[event.event_id.rpartition(".")[2]] += (event.timestamp - begun[interval]) / 1e9

    decoder = Decoder(model, Profiler(on_log_event_begin=begin, on_log_event_end=end))
    for position in range(2):  # The first call allocates.
        totals.clear()
        await decoder.logits(464, position)
    return totals


async def run(paths):
    from coreai.authoring import AIModelAsset

    async with contextlib.AsyncExitStack() as stack:
        models = [await stack.enter_async_context(AIModelAsset.load(p).executable()) for p in paths]
        return await token_times(models), [await kernel_times(model) for model in models]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peers", help="the Python of an environment with coreai-torch")
    parser.add_argument("--work", nargs=2, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.work:
        return report_cost(globals()[args.work[0]](Path(args.work[1])))
    if not args.peers:
        parser.error("--peers is required")
    with tempfile.TemporaryDirectory() as folder:
        paths = Path(folder, "axnt.aimodel"), Path(folder, "torch.aimodel")
        jobs = list(zip((with_axnt, with_torch), (sys.executable, args.peers), paths))
        seconds, peaks = np.median([[measure(*job) for job in jobs] for _ in range(EXPORTS)], 0).T
        verified, _ = measure(with_axnt_verified, sys.executable, paths[0])
        sizes = [sum(file.stat().st_size for file in path.iterdir()) / 1e6 for path in paths]
        times, kernels = asyncio.run(run(paths))
    rows = {
        "Export, s": seconds,
        "Export with axnt's verification, s": (verified, seconds[1]),
        "Peak memory, GB": peaks,
        "Model, MB": sizes,
        "A token, s": times,
    }
    for name, _ in (kernels[0] + kernels[1]).most_common(4):
        rows[f"Profiled: `{name}`, s"] = [each[name] for each in kernels]
    print("| distilgpt2 decode, float32 | axnt | coreai-torch | Ratio |\n|---|---|---|---|")
    for name, (ours, theirs) in rows.items():
        print(
            f"| {name} | {ours:.3g} | {theirs:.3g} | {f'{ours / theirs:.2f}' if theirs else ''} |"
        )


if __name__ == "__main__":
    main()
