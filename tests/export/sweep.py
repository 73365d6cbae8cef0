"""Exports each case of the sweep, and runs the package on inputs unlike its example.

    python -m export.sweep [--target coreml] [--part 1/2] [names...]

The comparison is this file's own, so that it does not lean on the export's verification.
"""

import argparse
import collections
import importlib
import tempfile
import zlib
from pathlib import Path

import jax
import numpy as np
from export.sweep_cases import CASES, STYLES, draw

SUFFIXES = {"coreml": ".mlpackage", "coreai": ".aimodel"}


def mismatch(actual, expected, is_coarse):
    """What is wrong with one output, if anything."""
    expected = np.asarray(expected)
    if (actual.shape, actual.dtype) != (expected.shape, expected.dtype):
        return f"{actual.dtype}{actual.shape} for {expected.dtype}{expected.shape}"
    if expected.dtype.kind in "iub":
        wrong = actual != expected
    else:
        is_coarse = is_coarse or expected.itemsize == 2
        actual, expected = actual.astype(np.float64), expected.astype(np.float64)
        scale = np.abs(expected).max(initial=0, where=np.abs(expected) < 1e9)
        relative, absolute = (4e-2, 2e-3) if is_coarse else (1e-4, 1e-6)
        wrong = ~np.isclose(actual, expected, relative, relative * scale + absolute, equal_nan=True)
    return f"{actual[wrong][:3]} for {expected[wrong][:3]}" if wrong.any() else None


def check(fn, inputs, path, precision, target, seed=0, verify=True):
    """Gives each style of input on which the package is wrong, and how."""
    generator = np.random.default_rng(seed)
    example = [draw(each, generator, "normal") for each in inputs]
    options = {"path": path, "precision": precision, "verify": verify, "state": ()}
    target.export(lambda state, *xs: (state, jax.tree.leaves(fn(*xs))), *example, **options)
    if path.suffix == ".mlpackage":
        assert importlib.import_module("coreml.device_patterns").faults(path) == []
    model, reference, wrong = target.load(path), jax.jit(fn), {}
    if "F16_F16_F32" in str(jax.make_jaxpr(fn)(*example)):
        reference = fn  # jax 0.10 has this product on the CPU only outside `jit`.
    is_coarse = precision is not None or model._layout.uses_float16
    for style in STYLES:
        arrays = [draw(each, generator, style) for each in inputs]
        outputs = model.predict({f"xs_{i}": x for i, x in enumerate(arrays)}).values()
        pairs = zip(outputs, jax.tree.leaves(reference(*arrays)), strict=True)
        if problems := [p for pair in pairs if (p := mismatch(*pair, is_coarse))]:
            wrong[style] = problems[0]
    return wrong


def check_case(name, path, precision, target):
    return check(*CASES[name], path, precision, target, zlib.crc32(name.encode()))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(CASES))
    parser.add_argument("--target", choices=SUFFIXES, default="coreml")
    parser.add_argument("--part", default="1/1", help="every n-th case, from the k-th")
    args = parser.parse_args()
    target = importlib.import_module(f"axnt.{args.target}")
    part, parts = map(int, args.part.split("/"))
    counts = {precision: collections.Counter() for precision in (None, "float16")}
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "case" + SUFFIXES[args.target])
        for name in args.names[part - 1 :: parts]:
            for precision, count in counts.items():
                try:
                    detail = check_case(name, path, precision, target)
                    outcome = "wrong" if detail else "right"
                    if precision and list(detail) == ["wild"]:
                        outcome = "beyond float16"  # Inputs of 1e-7 to 1e4, and their products.
                except target.UnsupportedError as error:
                    outcome, detail = "refused", error
                except Exception as error:
                    outcome, detail = "failed", repr(error)
                count[outcome] += 1
                if detail:
                    print(
                        f"{name}, {precision or 'default'}: {outcome}: {detail}"[:420], flush=True
                    )
            jax.clear_caches()
    for precision, count in counts.items():
        print(f"{precision or 'default'} precision, jax {jax.__version__}: {dict(count)}")
    raise SystemExit(any(count["wrong"] or count["failed"] for count in counts.values()))


if __name__ == "__main__":
    main()
