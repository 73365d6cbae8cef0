"""A package's constants. Each is read and expanded once, and only if a step needs it.

So functions share their weights, and the codes of a compressed weight are not kept.
"""

from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import numpy as np

from axnt.coreml._simulator.half import HALF, SINGLE, rounded
from axnt.coreml._simulator.ops import OPS, as_argument
from axnt.coreml._simulator.package import Package, TensorType


class Constant(NamedTuple):
    key: Hashable  # Equal for constants that are stored in the same place, in the same way.
    read: Callable[[], np.ndarray]


class Constants:
    def __init__(self, package: Package, round_results: bool) -> None:
        self._package, self._round_results = package, round_results
        self._arrays: dict[Hashable, np.ndarray] = {}

    def array(self, constant: Constant) -> np.ndarray:
        """The constant's value, read-only and with float16 widened."""
        if constant.key not in self._arrays:
            self._arrays[constant.key] = constant.read()
            self._arrays[constant.key].flags.writeable = False
        return self._arrays[constant.key]

    def stored(self, value: Any) -> Constant:
        return Constant(value.SerializeToString(), lambda: self._package.read(value))

    def expanded(
        self, op_type: str, operands: dict[str, Constant], position: int, declared: TensorType
    ) -> Constant:
        """The result at `position` of a `constexpr_*` op."""

        def read() -> np.ndarray:
            arguments = {
                name: as_argument(op_type, name, operand.read())
                for name, operand in operands.items()
            }
            results = OPS[op_type](**arguments)
            result = results[position] if isinstance(results, tuple) else results
            if not declared.allows(result.shape):
                raise ValueError(f"{op_type} gave shape {result.shape}, not {declared.shape}")
            if declared.dtype != HALF:
                return result.astype(declared.dtype, copy=False)
            return rounded(result) if self._round_results else result.astype(SINGLE, copy=False)

        sources = frozenset((name, operand.key) for name, operand in operands.items())
        return Constant((op_type, sources, position, declared), read)
