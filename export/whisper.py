"""Whisper, from samples to tokens, as one package whose encoder fills the decoder's state.

python export/whisper.py speech.wav --out whisper.mlpackage --precision float16
"""

import argparse
import functools
import json
import wave
from collections.abc import Sequence
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pretrained
import running
from jax import lax
from transformer import advance, attend, attention, layer_norm, restart, split_heads

from axnt import implicit, managed, restores

RATE, WINDOW, HOP = 16_000, 400, 160

keys: jax.Array
values: jax.Array

gelu = functools.partial(jax.nn.gelu, approximate=False)


def mel_filters(bands: int) -> np.ndarray:
    """Triangles of equal area, evenly spaced on a scale that is linear up to 1 kHz."""
    mels = np.linspace(0, 15 + 27 * np.log(RATE / 2000) / np.log(6.4), bands + 2)
    corners = np.where(mels < 15, mels * 1000 / 15, 1000 * 6.4 ** ((mels - 15) / 27))
    bins = np.fft.rfftfreq(WINDOW, 1 / RATE)
    triangles = [np.interp(bins, corners[i : i + 3], [0, 1, 0]) for i in range(bands)]
    return (np.array(triangles) * 2 / (corners[2:] - corners[:-2])[:, None]).astype(np.float32)


def log_mel(samples: jax.Array, bands: int) -> jax.Array:
    padded = jnp.pad(samples, WINDOW // 2, mode="reflect")
    frames = padded[jnp.arange(0, len(samples), HOP)[:, None] + jnp.arange(WINDOW)]
    power = jnp.abs(jnp.fft.rfft(frames * np.hanning(WINDOW + 1)[:-1])) ** 2
    levels = jnp.log10(jnp.maximum(mel_filters(bands) @ power.T, 1e-10))
    return (jnp.maximum(levels, levels.max() - 8) + 4) / 4


def _nothing_heard(layer: int, shape: tuple[int, ...], *_: Any) -> jax.Array:
    return jnp.zeros(shape)


@managed("audio{layer}")
@implicit
@restores(keys=_nothing_heard, values=_nothing_heard)
def heard(layer: int, shape: tuple[int, ...], new: Any = None) -> tuple[jax.Array, jax.Array]:
    """A layer's cross-attention cache, which `encode` writes and `decode` only reads."""
    global keys, values
    if new is not None:
        keys, values = new
    return keys, values


class Whisper(eqx.Module):
    weights: pretrained.Weights
    encoder_layers: int = eqx.field(static=True)
    decoder_layers: int = eqx.field(static=True)
    heads: int = eqx.field(static=True)
    suppressed: tuple[int, ...] = eqx.field(static=True)  # Tokens that are not speech.

    @property
    def context(self) -> int:
        return self.weights["decoder.embed_positions.weight"].shape[0]

    @property
    def samples(self) -> int:
        """How many `encode` takes: 30 seconds."""
        return self.weights["encoder.embed_positions.weight"].shape[0] * 2 * HOP

    @jax.jit(donate_argnames="state")
    @implicit
    def encode(self, samples: jax.Array) -> dict[str, jax.Array]:
        """Listens to 16 kHz samples, padded with zeros, and starts a new text."""
        x = log_mel(samples, self.weights["encoder.conv1.weight"].shape[1])
        x = self._convolve("encoder.conv2", self._convolve("encoder.conv1", x, 1), 2).T
        x += self.weights["encoder.embed_positions.weight"]
        for i in range(self.encoder_layers):
            layer = f"encoder.layers.{i}"
            h = self._norm(f"{layer}.self_attn_layer_norm", x)
            attended = attention(*self._project(f"{layer}.self_attn", "qkv", h))
            x = self._feed_forward(layer, x + self._linear(f"{layer}.self_attn.out_proj", attended))
        x = self._norm("encoder.layer_norm", x)
        for i in range(self.decoder_layers):
            key, value = self._project(f"decoder.layers.{i}.encoder_attn", "kv", x)
            heard(..., i, key.shape, (key, value))
        return {"position": restart()}

    @jax.jit(donate_argnames="state")
    @implicit
    def decode(self, token: jax.Array) -> dict[str, jax.Array]:
        """Adds `token` to the text, and gives the likeliest next one. It is -1 on an overrun."""
        start = advance(1)
        x = self.weights["decoder.embed_tokens.weight"][token].astype(jnp.float32)[None]
        x += self.weights["decoder.embed_positions.weight"][start]
        audio_shape = (self.heads, self.samples // (2 * HOP), x.shape[1] // self.heads)
        for i in range(self.decoder_layers):
            layer = f"decoder.layers.{i}"
            h = self._norm(f"{layer}.self_attn_layer_norm", x)
            projected = self._project(f"{layer}.self_attn", "qkv", h)
            attended = attend(..., i, *projected, start, self.context)
            x += self._linear(f"{layer}.self_attn.out_proj", attended)
            h = self._norm(f"{layer}.encoder_attn_layer_norm", x)
            (query,) = self._project(f"{layer}.encoder_attn", "q", h)
            attended = attention(query, *heard(..., i, audio_shape))
            x += self._linear(f"{layer}.encoder_attn.out_proj", attended)
            x = self._feed_forward(layer, x)
        logits = self._linear("decoder.embed_tokens", self._norm("decoder.layer_norm", x))[0]
        allowed = ~np.isin(np.arange(len(logits)), self.suppressed)
        likeliest = jnp.where(allowed, logits, -jnp.inf).argmax()
        return {"next_token": jnp.where(start < self.context, likeliest, -1), "logits": logits}

    def _convolve(self, name: str, x: jax.Array, stride: int) -> jax.Array:
        kernel = self.weights[f"{name}.weight"].astype(x.dtype)
        y = lax.conv_general_dilated(x[None], kernel, [stride], [(1, 1)])[0]
        return gelu(y + self.weights[f"{name}.bias"][:, None])

    def _project(self, name: str, roles: str, x: jax.Array) -> list[jax.Array]:
        return [split_heads(self._linear(f"{name}.{role}_proj", x), self.heads) for role in roles]

    def _feed_forward(self, layer: str, x: jax.Array) -> jax.Array:
        inner = self._linear(f"{layer}.fc1", self._norm(f"{layer}.final_layer_norm", x))
        return x + self._linear(f"{layer}.fc2", gelu(inner))

    def _linear(self, name: str, x: jax.Array) -> jax.Array:
        y = jnp.inner(x, self.weights[f"{name}.weight"])
        return y + self.weights[f"{name}.bias"] if f"{name}.bias" in self.weights else y

    def _norm(self, name: str, x: jax.Array) -> jax.Array:
        return layer_norm(self.weights, name, x, 1e-5)


def load(model: str, language: str) -> tuple[Whisper, list[int], int]:
    """The model, the tokens that ask for a transcript in `language`, and the one that ends it."""
    config = pretrained.config(model, "whisper")
    heads = config["encoder_attention_heads"]
    pretrained.require(config, activation_function="gelu", decoder_attention_heads=heads)
    tokens = json.loads(pretrained.find(model, "generation_config.json").read_bytes())
    task = []
    if f"<|{language}|>" in tokens.get("lang_to_id", {}):
        task = [tokens["lang_to_id"][f"<|{language}|>"], tokens["task_to_id"]["transcribe"]]
    elif language != "en":
        raise ValueError(f"{model} has no language {language!r}. Give a code such as en or de.")
    whisper = Whisper(
        pretrained.weights(model, "model."),
        encoder_layers=config["encoder_layers"],
        decoder_layers=config["decoder_layers"],
        heads=heads,
        suppressed=tuple(tokens["suppress_tokens"]),
    )
    prompt = [tokens["decoder_start_token_id"], *task, tokens["no_timestamps_token_id"]]
    return whisper, prompt, tokens["eos_token_id"]


def read_wav(path: str) -> np.ndarray:
    """A 16-bit WAV file, as one channel at 16 kHz."""
    advice = "Convert it with `ffmpeg -i INPUT -ar 16000 -ac 1 speech.wav`."
    try:
        with wave.open(path) as file:
            if file.getsampwidth() != 2:
                raise wave.Error(f"its samples have {8 * file.getsampwidth()} bits")
            pcm = np.frombuffer(file.readframes(file.getnframes()), np.int16)
            samples = pcm.reshape(-1, file.getnchannels()).mean(1) / 32768
            count = round(len(samples) * RATE / file.getframerate())
    except (wave.Error, EOFError) as error:
        raise ValueError(f"{path} is not a 16-bit WAV file: {error}. {advice}") from error
    if count == 0:
        raise ValueError(f"{path} holds no sound.")
    if count != len(samples):
        samples = np.fft.irfft(np.fft.rfft(samples, norm="forward"), count, norm="forward")
    return samples.astype(np.float32)


def windows(samples: np.ndarray, length: int) -> np.ndarray:
    return np.pad(samples, (0, -len(samples) % length)).reshape(-1, length)


def transcribe(runner: Any, audio: np.ndarray, prompt: list[int], end: int) -> list[int]:
    """The tokens of each window of `audio` in turn."""
    tokens = []
    for window in audio:
        runner.predict({"samples": window}, "encode")
        for token in prompt:
            following = runner.predict({"token": np.int32(token)}, "decode")["next_token"]
        while following not in (end, -1):
            tokens.append(int(following))
            following = runner.predict({"token": np.int32(following)}, "decode")["next_token"]
    return tokens


def export(model: Whisper, samples: np.ndarray, token: int, path: str, **options: Any) -> Any:
    """One package with both entry points, checked against JAX."""
    functions = {"encode": (model.encode, samples), "decode": (model.decode, np.int32(token))}
    return running.target(path).export_functions(functions, path=path, **options)


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=running.Help)
    parser.add_argument("speech", help="a 16-bit WAV file")
    parser.add_argument("--model", default="openai/whisper-tiny", help="or a folder")
    parser.add_argument("--language", default="en")
    running.add_export_options(parser)
    args = parser.parse_args(argv)
    with running.errors_as_usage(parser):
        samples = read_wav(args.speech)
        model, prompt, end = load(args.model, args.language)
        tokenizer, audio = pretrained.tokenizer(args.model), windows(samples, model.samples)
        expected = transcribe(running.InJax(model, np.int32(0)), audio, prompt, end)
        print("JAX:", tokenizer.decode(expected).strip())
        if args.out:
            options = {"precision": args.precision, "weights": args.weights}
            print(export(model, audio[0], prompt[0], args.out, **options))
            actual = transcribe(running.target(args.out).load(args.out), audio, prompt, end)
            print("The package:", tokenizer.decode(actual).strip())


if __name__ == "__main__":
    main()
