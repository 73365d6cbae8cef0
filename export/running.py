"""Exports a model from the command line, and runs it in JAX or as a package by the same calls."""

import argparse
import contextlib
import importlib
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

import jax
import numpy as np

import axnt

CHUNK = 32  # How many tokens one call of `prefill` takes.

Help = argparse.RawDescriptionHelpFormatter


def target(path: str | Path) -> ModuleType:
    """The module that writes and loads files of this kind."""
    modules = {".mlpackage": "axnt.coreml", ".aimodel": "axnt.coreai"}
    if Path(path).suffix not in modules:
        raise ValueError(f"{path} must end in .mlpackage or .aimodel.")
    return importlib.import_module(modules[Path(path).suffix])


def add_export_options(parser: argparse.ArgumentParser, weights: bool = True) -> None:
    parser.add_argument("--out", help="save the model as this .mlpackage or .aimodel")
    parser.add_argument("--precision", choices=["float16"], help="the default is JAX's own")
    if weights:
        parser.add_argument("--weights", choices=["int8", "int4"], help="quantise the weights")


@contextlib.contextmanager
def errors_as_usage(parser: argparse.ArgumentParser) -> Iterator[None]:
    try:
        yield
    except (ValueError, OSError) as error:
        parser.error(str(error))


class InJax:
    """Runs a model's boundaries as a loaded package runs its functions, and keeps their state."""

    def __init__(self, model: Any, *decode_inputs: Any) -> None:
        self.model, self.state = model, axnt.init(model.decode, *decode_inputs)

    def predict(self, inputs: dict[str, Any], function: str) -> dict[str, jax.Array]:
        self.state, outputs = getattr(self.model, function)(self.state, **inputs)
        return outputs


def prefill_inputs(tokens: Sequence[int], context: int) -> dict[str, Any]:
    padded = np.zeros(min(CHUNK, context), np.int32)
    padded[: len(tokens)] = tokens
    return {"tokens": padded, "length": np.int32(len(tokens))}


class Text:
    """A text that grows in the fresh state of `runner`, which is a package or an `InJax`.

    `next_token(token)` runs the runner's `decode`, and gives the token that follows.
    """

    def __init__(self, runner: Any, context: int, next_token: Callable[[np.int32], Any]) -> None:
        self.runner, self.context, self.next_token = runner, context, next_token
        self.cached = 0
        self.waiting: list[int] = []  # The end of the text, which the model has not read yet.

    def room(self) -> int:
        """How many more tokens can be added or generated."""
        return self.context + 1 - self.cached - len(self.waiting)

    def generate(self, prompt: Sequence[int], count: int, stop: int | None = None) -> Iterator[int]:
        """Adds `prompt`, and yields up to `count` new tokens. The last may be `stop`."""
        if not prompt:
            raise ValueError("The prompt is empty. Give at least one token.")
        if len(prompt) + count > self.room():
            raise ValueError(
                f"A prompt of {len(prompt)} tokens and {count} new ones overrun the cache, which "
                f"has room for {self.room()}. Shorten them, or raise --context."
            )
        self.waiting += prompt
        chunk = min(CHUNK, self.context)
        while len(self.waiting) > 1 and self.cached + chunk <= self.context:
            tokens = self._take(min(chunk, len(self.waiting) - 1))
            self.runner.predict(prefill_inputs(tokens, self.context), "prefill")
        for token in self._take(len(self.waiting) - 1):  # Too near the end for a whole chunk.
            self.next_token(np.int32(token))
        for _ in range(count):
            self.waiting = [int(self.next_token(np.int32(*self._take(1))))]
            yield self.waiting[0]
            if self.waiting == [stop]:
                return

    def _take(self, count: int) -> list[int]:
        taken, self.waiting = self.waiting[:count], self.waiting[count:]
        self.cached += count
        return taken
