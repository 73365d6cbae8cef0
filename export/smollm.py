"""SmolLM2, a chat model, as one package that reads a prompt in chunks and samples its own tokens.

python export/smollm.py --out smollm.mlpackage --precision float16 --weights int4
python export/smollm.py --chat smollm.mlpackage

With neither --out nor --chat, it chats in JAX.
"""

import argparse
import dataclasses
import sys
from collections.abc import Iterable, Sequence
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pretrained
import running
from jax import lax
from transformer import advance, advance_in_chunk, attend, split_heads

import axnt

SYSTEM = "You are a helpful AI assistant named SmolLM, trained by Hugging Face"
START, END = "<|im_start|>", "<|im_end|>"
EXAMPLE = np.int32(4), np.float32(0.7), np.int32(5)  # A token, a temperature and a seed.


class Llama(eqx.Module):
    weights: pretrained.Weights
    layers: int = eqx.field(static=True)
    heads: int = eqx.field(static=True)
    cache_heads: int = eqx.field(static=True)
    epsilon: float = eqx.field(static=True)
    rope_base: float = eqx.field(static=True)
    context: int = eqx.field(static=True)
    top_k: int = eqx.field(static=True, default=40)

    @jax.jit(donate_argnames="state")
    @axnt.implicit
    def prefill(self, tokens: jax.Array, length: jax.Array) -> dict[str, jax.Array]:
        """Adds the first `length` of `tokens` to the text. The rest is padding."""
        start, end = advance_in_chunk(length, len(tokens), self.context)
        self.logits(tokens, start)
        return {"position": end}

    @jax.jit(donate_argnames="state")
    @axnt.implicit
    def decode(
        self, token: jax.Array, temperature: jax.Array, seed: jax.Array
    ) -> dict[str, jax.Array]:
        """Adds `token`, and samples the next from the `top_k` likeliest. It is -1 on an overrun.

        Give a new `seed` each time. A key in the state would start every chat in an app alike.
        """
        start = advance(1)
        logits, tokens = lax.top_k(self.logits(token[None], start)[0], self.top_k)
        # This samples from softmax(logits / temperature), and is greedy at a temperature of 0.
        noise = jax.random.gumbel(jax.random.key(seed), logits.shape)
        chosen = tokens[jnp.argmax(logits + temperature * noise)]
        return {"next_token": jnp.where(start < self.context, chosen, -1)}

    def logits(self, tokens: jax.Array, start: jax.Array) -> jax.Array:
        """The network, for `tokens` from position `start`. Call it under a boundary."""
        x = self.weights["embed_tokens.weight"][tokens].astype(jnp.float32)
        half = x.shape[1] // self.heads // 2
        frequencies = self.rope_base ** -(np.arange(half) / half)
        angles = (start + jnp.arange(len(tokens)))[:, None] * np.tile(frequencies, 2)
        cos, sin = jnp.cos(angles), jnp.sin(angles)

        def rotate(x: jax.Array) -> jax.Array:
            return x * cos + jnp.concatenate([-x[..., half:], x[..., :half]], axis=-1) * sin

        for i in range(self.layers):
            mixer, mlp = f"layers.{i}.self_attn", f"layers.{i}.mlp"
            h = self._norm(f"layers.{i}.input_layernorm", x)
            query = split_heads(self._linear(f"{mixer}.q_proj", h), self.heads)
            key = split_heads(self._linear(f"{mixer}.k_proj", h), self.cache_heads)
            value = split_heads(self._linear(f"{mixer}.v_proj", h), self.cache_heads)
            attended = attend(..., i, rotate(query), rotate(key), value, start, self.context)
            x += self._linear(f"{mixer}.o_proj", attended)
            h = self._norm(f"layers.{i}.post_attention_layernorm", x)
            gate = jax.nn.silu(self._linear(f"{mlp}.gate_proj", h))
            x += self._linear(f"{mlp}.down_proj", gate * self._linear(f"{mlp}.up_proj", h))
        return self._linear("embed_tokens", self._norm("norm", x))

    def _linear(self, name: str, x: jax.Array) -> jax.Array:
        return jnp.inner(x, self.weights[f"{name}.weight"])

    def _norm(self, name: str, x: jax.Array) -> jax.Array:
        scaled = x * lax.rsqrt(jnp.square(x).mean(-1, keepdims=True) + self.epsilon)
        return scaled * self.weights[f"{name}.weight"]


def load(model: str, context: int) -> Llama:
    config = pretrained.config(model, "llama")
    rope = config.get("rope_parameters") or config  # Where newer and older files keep them.
    pretrained.require(rope, rope_type="default", rope_scaling=None)
    pretrained.require(
        config, hidden_act="silu", attention_bias=False, mlp_bias=False, tie_word_embeddings=True
    )
    if not 0 < context <= (longest := config["max_position_embeddings"]):
        raise ValueError(f"The context must be from 1 to {longest}, not {context}.")
    return Llama(
        pretrained.weights(model, "model."),
        layers=config["num_hidden_layers"],
        heads=config["num_attention_heads"],
        cache_heads=config["num_key_value_heads"],
        epsilon=config["rms_norm_eps"],
        rope_base=rope["rope_theta"],
        context=context,
    )


def quantised(model: Llama, weights: str | None) -> Llama:
    """Quantises before the export, so that JAX runs the very model that the package holds."""
    if weights is None:
        return model
    bits, block = (4, 32) if weights == "int4" else (8, None)
    return axnt.quantise(model, bits, block, dtype=jnp.float32)


def export(model: Llama, path: str, **options: Any) -> Any:
    """One package with both entry points, checked against JAX."""
    chunk = running.prefill_inputs([1, 2, 3], model.context)
    functions = {
        "prefill": (model.prefill, *chunk.values()),
        "decode": (model.decode, *EXAMPLE),
    }
    return running.target(path).export_functions(functions, path=path, **options)


def text_in(runner: Any, temperature: float, seed: int | None) -> running.Text:
    seeds = np.random.default_rng(seed)

    def next_token(token: np.int32) -> Any:
        inputs = {"token": token, "temperature": np.float32(temperature)}
        inputs["seed"] = seeds.integers(2**31, dtype=np.int32)
        return runner.predict(inputs, "decode")["next_token"]

    return running.Text(runner, runner.state["layer0"]["keys"].shape[1], next_token)


def chat(text: running.Text, tokenizer: Any, messages: Iterable[str], most_tokens: int) -> None:
    """Prints a reply to each message. The cache holds the conversation, so none is read twice."""
    start, end = tokenizer.token_to_id(START), tokenizer.token_to_id(END)
    if start is None or end is None:
        raise ValueError(f"The tokenizer lacks {START} or {END}, so this is no chat model.")

    def plain(words: str) -> list[int]:
        # A message that spells out a special token must not end its own turn.
        return tokenizer.encode(words, add_special_tokens=False, encode_special_tokens=True).ids

    newline = plain("\n")
    opening = [start, *plain(f"system\n{SYSTEM}"), end]
    for message in messages:
        prompt = [*opening, *newline, start, *plain(f"user\n{message}"), end, *newline]
        prompt += [start, *plain("assistant\n")]
        count = max(min(most_tokens, text.room() - len(prompt)), 1)
        reply, shown = [], ""
        for token in text.generate(prompt, count, stop=end):
            reply.append(token)
            # A character may span tokens, so an unfinished one waits.
            words = tokenizer.decode(reply).rstrip("\N{REPLACEMENT CHARACTER}")
            print(words[len(shown) :], end="", flush=True)
            shown = words
        print()
        opening = [] if reply[-1] == end else [end]


def typed_messages() -> Iterable[str]:
    print("Type a message. End with Ctrl-D.", file=sys.stderr)
    return (line.strip() for line in sys.stdin if line.strip())


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=running.Help)
    parser.add_argument(
        "--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="or a folder"
    )
    parser.add_argument("--context", type=int, default=2048, help="the length of the cache")
    parser.add_argument("--top-k", type=int, default=40, help="how many tokens to sample from")
    running.add_export_options(parser)
    parser.add_argument("--chat", metavar="PACKAGE", help="talk to an exported package")
    parser.add_argument("--temperature", type=float, default=0.3, help="0 is greedy")
    parser.add_argument("--seed", type=int, help="for replies that can be repeated")
    parser.add_argument("--tokens", type=int, default=256, help="the most in one reply")
    args = parser.parse_args(argv)
    if args.temperature < 0 or min(args.top_k, args.tokens) < 1:
        parser.error("--temperature cannot be negative, and --top-k and --tokens start at 1")
    with running.errors_as_usage(parser):
        if args.out or not args.chat:
            model = dataclasses.replace(load(args.model, args.context), top_k=args.top_k)
            model = quantised(model, args.weights)
        if args.out:
            print(export(model, args.out, precision=args.precision))
        if args.chat:
            runner = running.target(args.chat).load(args.chat)
        elif not args.out:
            if not args.weights:  # On a CPU, widening bfloat16 takes most of each token's time.
                model = jax.tree.map(lambda weight: weight.astype(jnp.float32), model)
            runner = running.InJax(model, *EXAMPLE)
        else:
            return
        text = text_in(runner, args.temperature, args.seed)
        chat(text, pretrained.tokenizer(args.model), typed_messages(), args.tokens)


if __name__ == "__main__":
    main()
