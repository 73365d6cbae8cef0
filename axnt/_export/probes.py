"""The inputs that an export tries: the example, and others that tend to show a fault."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from axnt._export.reading.sizes import size_limits
from axnt._export.signature import KEY, Tensor, held

# How far above its least value a symbolic size is.
_EXTRA_SIZES = {"given": 3, "near": 0, "signs": 6, "zeros": 3, "large": 0}
_LARGE_INTEGERS = (-1, -3, 2001, 2049, 40_001)  # Out of range, or past what float16 can count.


class Call(NamedTuple):
    function: str
    inputs: list[Any]
    is_made_up: bool = False


def _varied(x: np.ndarray, style: str, generator: np.random.Generator) -> np.ndarray:
    if style == "zeros":
        return np.zeros_like(x)
    if x.dtype == bool:
        return generator.random(x.shape) < 0.5
    if x.dtype.kind != "f":
        if style == "large":
            return generator.choice(_LARGE_INTEGERS, x.shape).astype(x.dtype)
        return x + generator.integers(*((1, 4) if style == "near" else (-3, 4)), x.shape).astype(
            x.dtype
        )
    if not x.any():
        return generator.normal(size=x.shape)
    signs = generator.choice([-1, 1], x.shape) if style == "signs" else 1
    return x * generator.uniform(0.5, 1, x.shape) * signs


def _input(
    tensor: Tensor,
    example: Any,
    style: str,
    sizes: Mapping[str, int],
    generator: np.random.Generator,
) -> Any:
    if isinstance(example, jax.ShapeDtypeStruct):
        tensor = Tensor(tensor.name, [sizes.get(str(n), n) for n in tensor.shape], tensor.dtype)
        x = np.zeros(tensor.held_shape, tensor.held_dtype)
    else:
        x = held(example if tensor.dtype == KEY else np.asarray(example, tensor.dtype))
    with np.errstate(over="ignore"):
        return tensor.from_held(x if style == "given" else _varied(x, style, generator))


def example_runs(entries: Mapping[str, Any]) -> list[list[Call]]:
    """Sequences of calls, each of which starts from a fresh state."""
    generator = np.random.default_rng(0)

    def call(name: str, style: str) -> Call:
        pairs = zip(entries[name].inputs, entries[name].examples)
        limits = size_limits(entries[name].inputs).items()
        extra = _EXTRA_SIZES[style]
        sizes = {
            n: min(least + extra * (i + 1), most) for i, (n, (least, most)) in enumerate(limits)
        }
        inputs = [_input(tensor, example, style, sizes, generator) for tensor, example in pairs]
        return Call(name, inputs, style != "given")

    runs = [("given", "near", "signs"), ("zeros", "large")]
    rounds = [[call(name, style) for style in styles for name in entries] for styles in runs]
    return [*rounds, *([call(name, "given")] for name in list(entries)[1:])]
