"""Exports a streaming audio model, and checks the package against JAX over a long stream.

    python export/audio.py --out audio.mlpackage

The weights are random. What it shows is the state: causal convolution buffers, a recurrent state
that does not start at zero, and an integer frame counter.
"""

import argparse
import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from axnt import coreml, implicit, managed, restores

FRAME, CHANNELS, KERNEL = 32, 32, 3

history: jax.Array
hidden: jax.Array
frames: jax.Array


def _silence(kernel: Any, dilation: int, x: Any) -> jax.Array:
    return jnp.zeros((x.shape[0], (KERNEL - 1) * dilation))


@managed("conv{dilation}")
@implicit
@restores(history=_silence)
def causal_conv(kernel: jax.Array, dilation: int, x: jax.Array) -> jax.Array:
    global history
    window = jnp.concatenate([history, x], axis=1)
    history = window[:, x.shape[1] :]
    y = lax.conv_general_dilated(window[None], kernel, (1,), "VALID", rhs_dilation=(dilation,))
    return jax.nn.relu(y[0])


@restores(hidden=np.full(CHANNELS, 0.5))
def gru(weights: jax.Array, x: jax.Array) -> jax.Array:
    global hidden
    update, reset = jax.nn.sigmoid(weights[:2] @ jnp.concatenate([x, hidden]))
    candidate = jnp.tanh(weights[2] @ jnp.concatenate([x, reset * hidden]))
    hidden += update * (candidate - hidden)
    return hidden


@restores(frames=0)
def count() -> jax.Array:
    global frames
    frames += 1
    return frames


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Denoiser:
    kernels: list[jax.Array]
    recurrent: jax.Array
    readout: jax.Array

    @classmethod
    def random(cls) -> "Denoiser":
        generator = np.random.default_rng(0)

        def weight(*shape: int, fan_in: int) -> jax.Array:
            return jnp.asarray(generator.normal(0, fan_in**-0.5, shape), jnp.float32)

        return cls(
            [weight(CHANNELS, n, KERNEL, fan_in=n * KERNEL) for n in (1, CHANNELS, CHANNELS)],
            weight(3, CHANNELS, 2 * CHANNELS, fan_in=2 * CHANNELS),
            weight(FRAME, CHANNELS, fan_in=CHANNELS),
        )

    @jax.jit
    @implicit
    def __call__(self, audio: jax.Array) -> dict[str, jax.Array]:
        x = audio[None]
        for i, kernel in enumerate(self.kernels):
            x = causal_conv(..., kernel, 2**i, x)
        gain = jax.nn.sigmoid(self.readout @ gru(self.recurrent, x.mean(axis=1)))
        return {"clean": gain * audio, "frame": count()}


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", default="audio.mlpackage")
    parser.add_argument("--frames", type=int, default=5000, help="how many to compare")
    parser.add_argument("--precision", choices=["float16"])
    args = parser.parse_args(argv)
    if args.frames < 1:
        parser.error("--frames must be at least 1")
    step = Denoiser.random().__call__
    stream = np.random.default_rng(1).normal(size=(args.frames, FRAME)).astype(np.float32)
    print(coreml.export(step, stream[0], path=args.out, precision=args.precision))
    print("On the whole stream:", coreml.verify(step, args.out, stream))


if __name__ == "__main__":
    main()
