"""Generates text with GPT-2, whose KV caches axnt holds, and exports it.

python export/gpt2.py "The capital of France is" --out gpt2.mlpackage
"""

import argparse
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pretrained
import running
from jax import lax
from transformer import advance, advance_in_chunk, attend, layer_norm, split_heads

from axnt import implicit, init


class Decoder(eqx.Module):
    weights: pretrained.Weights
    layers: int = eqx.field(static=True)
    heads: int = eqx.field(static=True)
    epsilon: float = eqx.field(static=True)
    context: int = eqx.field(static=True)

    @jax.jit(donate_argnames="state")
    @implicit
    def prefill(self, tokens: jax.Array, length: jax.Array) -> dict[str, jax.Array]:
        """Adds the first `length` of `tokens` to the text. The rest is padding."""
        start, end = advance_in_chunk(length, len(tokens), self.context)
        self.logits(tokens, start)
        return {"position": end}

    @jax.jit(donate_argnames="state")
    @implicit
    def decode(self, token: jax.Array) -> dict[str, jax.Array]:
        """Adds one token to the text."""
        start = advance(1)
        # A compiled step cannot raise, so it marks an overrun in a way that no caller can miss.
        logits = self.logits(token[None], start)[0]
        return {"logits": jnp.where(start < self.context, logits, jnp.nan)}

    def logits(self, tokens: jax.Array, start: jax.Array) -> jax.Array:
        """The network, for `tokens` from position `start`. Call it under a boundary."""
        x = self.weights["wte.weight"][tokens].astype(jnp.float32)
        x += lax.dynamic_slice_in_dim(self.weights["wpe.weight"], start, len(tokens))
        for i in range(self.layers):
            mixed = self._linear(f"h.{i}.attn.c_attn", self._norm(f"h.{i}.ln_1", x))
            query, key, value = jnp.split(split_heads(mixed, 3 * self.heads), 3)
            attended = attend(..., i, query, key, value, start, self.context)
            x += self._linear(f"h.{i}.attn.c_proj", attended)
            inner = self._linear(f"h.{i}.mlp.c_fc", self._norm(f"h.{i}.ln_2", x))
            x += self._linear(f"h.{i}.mlp.c_proj", jax.nn.gelu(inner))
        return jnp.inner(self._norm("ln_f", x), self.weights["wte.weight"])

    def _linear(self, name: str, x: jax.Array) -> jax.Array:
        return x @ self.weights[f"{name}.weight"] + self.weights[f"{name}.bias"]

    def _norm(self, name: str, x: jax.Array) -> jax.Array:
        return layer_norm(self.weights, name, x, self.epsilon)


def load(model: str, context: int) -> Decoder:
    """From a folder, or by name from Hugging Face."""
    config = pretrained.config(model, "gpt2")
    pretrained.require(config, activation_function="gelu_new", tie_word_embeddings=True)
    if not 0 < context <= config["n_positions"]:
        raise ValueError(f"The context must be from 1 to {config['n_positions']}, not {context}.")
    weights = {
        name: weight
        for name, weight in pretrained.weights(model, "transformer.").items()
        if not name.endswith((".attn.bias", ".attn.masked_bias"))  # Stored causal masks.
    }
    sizes = config["n_layer"], config["n_head"], config["layer_norm_epsilon"]
    return Decoder(weights, *sizes, context)


def generate(runner: Any, context: int, prompt: Sequence[int], count: int) -> list[int]:
    """Greedy tokens, from a package or an `InJax` in its fresh state."""

    def likeliest(token: np.int32) -> Any:
        return runner.predict({"token": token}, "decode")["logits"].argmax()

    return list(running.Text(runner, context, likeliest).generate(prompt, count))


def export(decoder: Decoder, path: str, **options: Any) -> Any:
    """One package with both entry points, checked against JAX."""
    functions = {
        "prefill": (decoder.prefill, *running.prefill_inputs([1], decoder.context).values()),
        "decode": (decoder.decode, np.int32(2)),
    }
    return running.target(path).export_functions(functions, path=path, **options)


def export_by_hand(decoder: Decoder, path: str | Path) -> None:
    """The decode step through `cml_state_specs()`, which leaves Core ML's limits to the caller."""
    import coremltools as ct
    import jax.extend.mlir
    import stablehlo_coreml
    from jax.interpreters.mlir import make_ir_context

    from axnt.coreml import pass_pipeline

    @implicit
    def decode(token: jax.Array, start: jax.Array) -> jax.Array:
        # This route has no integer state, so the app counts the position.
        return decoder.logits(token[None], start)[0]

    inputs = np.int32(0), np.int32(0)
    exported = jax.export.export(jax.jit(decode, keep_unused=True))(init(decode, *inputs), *inputs)
    module = jax.extend.mlir.deserialize_portable_artifact(
        exported.mlir_module_serialized, context=make_ir_context()
    )
    target = ct.target.iOS18
    program = stablehlo_coreml.convert(module, target, states=decode.cml_state_specs())
    ct.convert(
        program,
        source="milinternal",
        minimum_deployment_target=target,
        pass_pipeline=pass_pipeline(),
        compute_precision=ct.precision.FLOAT32,  # float16 overflows in the layer norms.
        skip_model_load=True,
    ).save(str(path))


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=running.Help)
    parser.add_argument("prompts", nargs="+", metavar="prompt")
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name or a folder")
    parser.add_argument("--tokens", type=int, default=20, help="how many to generate")
    parser.add_argument("--context", type=int, default=128, help="the length of the cache")
    running.add_export_options(parser)
    parser.add_argument("--by-hand", action="store_true", help="save decode by the low-level route")
    args = parser.parse_args(argv)
    if args.by_hand and (args.precision or args.weights or not args.out):
        parser.error("--by-hand needs --out, and takes no --precision or --weights")
    with running.errors_as_usage(parser):
        decoder, tokenizer = load(args.model, args.context), pretrained.tokenizer(args.model)
        prompts = [tokenizer.encode(text).ids for text in args.prompts]
        expected = []
        for prompt in prompts:
            runner = running.InJax(decoder, np.int32(0))
            expected.append(generate(runner, args.context, prompt, args.tokens))
            print(repr(tokenizer.decode(prompt + expected[-1])))
        if args.by_hand:
            export_by_hand(decoder, args.out)
        if args.by_hand or not args.out:
            return
        print(export(decoder, args.out, precision=args.precision, weights=args.weights))
    package = running.target(args.out).load(args.out)
    for prompt, tokens in zip(prompts, expected):
        package.reset()
        actual = generate(package, args.context, prompt, args.tokens)
        if args.weights:  # Quantised weights are another model, which may choose other words.
            print(f"With {args.weights} weights: {tokenizer.decode(prompt + actual)!r}")
        elif actual != tokens:
            raise SystemExit(f"The package wrote {tokenizer.decode(prompt + actual)!r}.")
    if not args.weights:
        print(f"The package's {args.tokens} tokens equal JAX's for each prompt.")


if __name__ == "__main__":
    main()
