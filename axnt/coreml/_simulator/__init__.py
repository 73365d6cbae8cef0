"""Runs a saved ML Program with NumPy, for machines that have no Core ML.

`package` reads the files, `constants` expands the weights, `plan` turns each function into a list
of steps, `run` executes them, and `ops` says what each MIL op computes. `half` is its float16.
"""

from axnt.coreml._simulator.plan import UnsupportedOps
from axnt.coreml._simulator.run import SimulationError, Simulator

__all__ = ["SimulationError", "Simulator", "UnsupportedOps"]
