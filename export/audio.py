"""Exports a streaming denoiser, and checks the package against JAX over a long stream.

python export/audio.py --out audio.mlpackage

It takes the quietest recent level in each frequency band as the noise, and applies a Wiener
filter. Each call takes 16 ms of sound at 16 kHz, and returns the 16 ms before those, cleaned.
"""

import argparse
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
import running

from axnt import implicit, init, restores

RATE, HOP = 16_000, 256
BANDS = HOP + 1
MEMORY = 64  # The frames, a second's worth, in which each band should have a moment of no speech.

# It is applied before and after the filter, and overlapping halves of its square add up to 1.
WINDOW = np.sin(np.pi * np.arange(2 * HOP) / (2 * HOP)).astype(np.float32)

previous: jax.Array
smoothed: jax.Array
recent: jax.Array
frames: jax.Array
speech: jax.Array
overlap: jax.Array


@restores(previous=np.zeros(HOP))
def analyse(audio: jax.Array) -> jax.Array:
    global previous
    frame, previous = jnp.concatenate([previous, audio]), audio
    return jnp.fft.rfft(frame * WINDOW)


@restores(smoothed=np.zeros(BANDS), recent=np.zeros((MEMORY, BANDS)), frames=0)
def noise_power(power: jax.Array) -> jax.Array:
    global smoothed, recent, frames
    smoothed = 0.8 * smoothed + 0.2 * power
    recent = recent.at[frames % MEMORY].set(smoothed)
    frames += 1
    # The least of many readings is well under their mean. The floor keeps silence finite.
    return jnp.maximum(2.5 * recent.min(axis=0), 1e-10)


@restores(speech=np.zeros(BANDS))
def wiener_gain(power: jax.Array, noise: jax.Array) -> jax.Array:
    global speech
    # Leaning on the last frame's result keeps chance peaks of noise from sounding as tones.
    expected = 0.9 * speech + 0.1 * jnp.maximum(power - noise, 0)
    gain = jnp.maximum(expected / (expected + noise), 0.1)
    speech = gain**2 * power
    return gain


@restores(overlap=np.zeros(HOP))
def synthesise(spectrum: jax.Array) -> jax.Array:
    global overlap
    frame = jnp.fft.irfft(spectrum) * WINDOW
    finished, overlap = overlap + frame[:HOP], frame[HOP:]
    return finished


@jax.jit
@implicit
def denoise(audio: jax.Array) -> dict[str, jax.Array]:
    spectrum = analyse(audio)
    power = jnp.abs(spectrum) ** 2
    return {"clean": synthesise(spectrum * wiener_gain(power, noise_power(power)))}


def humming(count: int) -> tuple[np.ndarray, np.ndarray]:
    """`count` frames of hummed syllables, alone and in noise. Every tenth second is all zeros."""
    time = np.arange(count * HOP) / RATE
    phase = 2 * np.pi * np.cumsum(160 + 40 * np.sin(1.3 * time)) / RATE
    voice = sum(np.sin(harmonic * phase) / harmonic for harmonic in range(1, 9))
    voice *= 0.2 * np.maximum(np.sin(2 * np.pi * 1.5 * time), 0) ** 2
    noisy = voice + np.random.default_rng(0).normal(0, 0.05, len(time))
    signals = np.where(time % 10 < 9, [voice, noisy], 0).astype(np.float32)
    return signals[0].reshape(count, HOP), signals[1].reshape(count, HOP)


def signal_to_noise(voice: np.ndarray, mixture: np.ndarray) -> float:
    return 10 * np.log10(np.square(voice).sum() / np.square(mixture - voice).sum())


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=running.Help)
    parser.add_argument("--frames", type=int, default=5000, help="how many to compare")
    running.add_export_options(parser, weights=False)
    parser.set_defaults(out="audio.mlpackage")
    args = parser.parse_args(argv)
    if args.frames < 2:
        parser.error("--frames must be at least 2")
    voice, noisy = humming(args.frames)
    _, outputs = jax.lax.scan(denoise, init(denoise, noisy[0]), noisy)
    before, after = signal_to_noise(voice, noisy), signal_to_noise(voice[:-1], outputs["clean"][1:])
    print(f"Signal to noise: {before:.1f} dB before, {after:.1f} dB after.")
    with running.errors_as_usage(parser):
        target = running.target(args.out)
        print(target.export(denoise, noisy[0], path=args.out, precision=args.precision))
    print("On the whole stream:", target.verify(denoise, args.out, noisy))


if __name__ == "__main__":
    main()
