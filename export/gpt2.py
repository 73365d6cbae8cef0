"""Generates text with GPT-2, whose KV caches axnt holds, and exports it to Core ML.

python export/gpt2.py "The capital of France is" --out gpt2.mlpackage
"""

import argparse
import dataclasses
import functools
import json
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from axnt import implicit, init, managed, restores

Weights = dict[str, jax.Array]

keys: jax.Array
values: jax.Array
position: jax.Array


def _empty_cache(query: Any, key: Any, value: Any, start: Any, context: int) -> jax.Array:
    heads, _, width = key.shape
    return jnp.zeros((heads, context, width), key.dtype)


@managed("layer{layer}")
@implicit
def attend(layer: int, *args: Any) -> jax.Array:
    """One function for all layers. The branch name gives each its own cache."""
    return cached_attention(*args)


@restores(keys=_empty_cache, values=_empty_cache)
def cached_attention(
    query: jax.Array, key: jax.Array, value: jax.Array, start: jax.Array, context: int
) -> jax.Array:
    global keys, values
    keys = lax.dynamic_update_slice_in_dim(keys, key, start, axis=1)
    values = lax.dynamic_update_slice_in_dim(values, value, start, axis=1)
    visible = jnp.arange(context) <= start + jnp.arange(query.shape[1])[:, None]
    scores = jnp.einsum("hqd,hkd->hqk", query * query.shape[-1] ** -0.5, keys)
    return jax.nn.softmax(jnp.where(visible, scores, -jnp.inf)) @ values


@restores(position=0)
def advance(count: jax.Array | int, restart: bool) -> jax.Array:
    """Where the next `count` tokens go."""
    global position
    start = jnp.zeros_like(position) if restart else position
    position = start + count
    return start


@functools.partial(
    jax.tree_util.register_dataclass,
    data_fields=["weights"],
    meta_fields=["layers", "heads", "epsilon", "context"],
)
@dataclasses.dataclass(frozen=True)
class Decoder:
    weights: Weights
    layers: int
    heads: int
    epsilon: float
    context: int

    @jax.jit(donate_argnames="state")
    @implicit
    def prefill(self, tokens: jax.Array, length: jax.Array) -> dict[str, jax.Array]:
        """Starts a text from the first `length` of `tokens`. The rest is padding."""
        if len(tokens) > self.context:
            raise ValueError(f"{len(tokens)} tokens overrun the cache of {self.context}.")
        hidden = self._transform(tokens, advance(length, restart=True))
        return self._predict(hidden[length - 1], fits=(length > 0) & (length <= len(tokens)))

    @jax.jit(donate_argnames="state")
    @implicit
    def decode(self, token: jax.Array) -> dict[str, jax.Array]:
        """Adds one token to the text."""
        start = advance(1, restart=False)
        return self._predict(self._transform(token[None], start)[0], fits=start < self.context)

    def _transform(self, tokens: jax.Array, start: jax.Array) -> jax.Array:
        x = self.weights["wte.weight"][tokens]
        x += lax.dynamic_slice_in_dim(self.weights["wpe.weight"], start, len(tokens))
        for i in range(self.layers):
            mixed = self._linear(f"h.{i}.attn.c_attn", self._norm(f"h.{i}.ln_1", x))
            query, key, value = mixed.reshape(len(x), 3, self.heads, -1).transpose(1, 2, 0, 3)
            attended = attend(..., i, query, key, value, start, self.context)
            x += self._linear(f"h.{i}.attn.c_proj", attended.transpose(1, 0, 2).reshape(x.shape))
            inner = self._linear(f"h.{i}.mlp.c_fc", self._norm(f"h.{i}.ln_2", x))
            x += self._linear(f"h.{i}.mlp.c_proj", jax.nn.gelu(inner))
        return x

    def _predict(self, hidden: jax.Array, fits: jax.Array) -> dict[str, jax.Array]:
        logits = jnp.einsum("d,vd->v", self._norm("ln_f", hidden), self.weights["wte.weight"])
        # A compiled step cannot raise, so it marks an overrun in a way that no caller can miss.
        return {"logits": jnp.where(fits, logits, jnp.nan)}

    def _linear(self, name: str, x: jax.Array) -> jax.Array:
        return x @ self.weights[f"{name}.weight"] + self.weights[f"{name}.bias"]

    def _norm(self, name: str, x: jax.Array) -> jax.Array:
        centred = x - x.mean(-1, keepdims=True)
        scaled = centred * lax.rsqrt(jnp.square(centred).mean(-1, keepdims=True) + self.epsilon)
        return scaled * self.weights[f"{name}.weight"] + self.weights[f"{name}.bias"]


def load(model: str, context: int) -> tuple[Decoder, Any]:
    """A decoder and its tokenizer, from a folder or by name from Hugging Face."""
    from huggingface_hub import snapshot_download
    from safetensors import safe_open
    from tokenizers import Tokenizer

    files = ["config.json", "model.safetensors", "tokenizer.json"]
    folder = Path(model if Path(model).is_dir() else snapshot_download(model, allow_patterns=files))
    if missing := [name for name in files if not (folder / name).is_file()]:
        raise ValueError(f"{model} lacks {', '.join(missing)}. Give a GPT-2 in safetensors form.")
    config = json.loads((folder / "config.json").read_bytes())
    if config.get("model_type") != "gpt2":
        raise ValueError(f"{model} is a {config.get('model_type')} model, not a GPT-2.")
    if not 0 < context <= config["n_positions"]:
        raise ValueError(f"The context must be from 1 to {config['n_positions']}, not {context}.")
    with safe_open(folder / "model.safetensors", "numpy", backend="pread") as file:
        weights = {
            name.removeprefix("transformer."): jnp.asarray(file.get_tensor(name), jnp.float32)
            for name in file.keys()  # noqa: SIM118
            if not name.endswith((".attn.bias", ".attn.masked_bias"))  # Stored causal masks.
        }
    sizes = config["n_layer"], config["n_head"], config["layer_norm_epsilon"]
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json")).compile()
    return Decoder(weights, *sizes, context), tokenizer


# Runs an entry point, by name, on its inputs, and gives the logits.
Runner = Callable[[str, dict[str, Any]], Any]


def jax_runner(decoder: Decoder) -> Runner:
    state = init(decoder.decode, np.int32(0))

    def run(function: str, inputs: dict[str, Any]) -> Any:
        nonlocal state
        state, outputs = getattr(decoder, function)(state, **inputs)
        return outputs["logits"]

    return run


def package_runner(path: str | Path) -> Runner:
    from axnt import coreml

    model = coreml.load(path)
    return lambda function, inputs: model.predict(inputs, function)["logits"]


def prefill_inputs(prompt: Sequence[int], width: int) -> dict[str, Any]:
    head = np.asarray(prompt[:width], np.int32)
    return {"tokens": np.pad(head, (0, width - len(head))), "length": np.int32(len(head))}


def generate(run: Runner, prompt: Sequence[int], count: int, context: int, width: int) -> list[int]:
    """Greedy tokens. `prefill` takes `width` tokens of the prompt, and `decode` any others."""
    if not prompt:
        raise ValueError("The prompt is empty. Give at least one token.")
    if len(prompt) + max(count - 1, 0) > context:
        raise ValueError(
            f"A prompt of {len(prompt)} tokens and {count} new ones overrun the cache of "
            f"{context}. Shorten them, or raise --context."
        )
    logits = run("prefill", prefill_inputs(prompt, width))
    for token in prompt[width:]:
        logits = run("decode", {"token": np.int32(token)})
    tokens: list[int] = []
    for _ in range(count):
        if tokens:
            logits = run("decode", {"token": np.int32(tokens[-1])})
        tokens.append(int(np.argmax(logits)))
    return tokens


def export(decoder: Decoder, prompt: Sequence[int], width: int, **options: Any) -> Any:
    """One package with both entry points, checked against JAX."""
    from axnt import coreml

    functions = {
        "prefill": (decoder.prefill, *prefill_inputs(prompt, width).values()),
        "decode": (decoder.decode, np.int32(prompt[-1])),
    }
    return coreml.export_functions(functions, **options)


def export_by_hand(decoder: Decoder, path: str | Path, precision: str = "float32") -> None:
    """The decode step through `cml_state_specs()`, which leaves Core ML's limits to the caller."""
    import jax.extend.mlir
    from jax.interpreters.mlir import make_ir_context

    from axnt.coreml._tools import ct, stablehlo_coreml

    @implicit
    def decode(token: jax.Array, start: jax.Array) -> jax.Array:
        # This route has no integer state, so the app counts the position.
        hidden = decoder._transform(token[None], start)[0]
        return decoder._predict(hidden, fits=start < decoder.context)["logits"]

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
        pass_pipeline=stablehlo_coreml.build_pass_pipeline(),
        compute_precision=ct.precision(precision),  # float16 overflows in the layer norms.
        skip_model_load=True,
    ).save(str(path))


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompts", nargs="+", metavar="prompt")
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name or a folder")
    parser.add_argument("--tokens", type=int, default=20, help="how many to generate")
    parser.add_argument("--context", type=int, default=128, help="the length of the cache")
    parser.add_argument("--out", help="save prefill and decode as this .mlpackage")
    parser.add_argument("--precision", choices=["float16"])
    parser.add_argument("--by-hand", action="store_true", help="save decode by the low-level route")
    args = parser.parse_args(argv)
    if args.by_hand and (args.precision or not args.out):
        parser.error("--by-hand needs --out, and takes no --precision")
    try:
        decoder, tokenizer = load(args.model, args.context)
        prompts = [tokenizer.encode(text).ids for text in args.prompts]
        sizes = args.tokens, args.context, min(16, args.context)
        expected = [generate(jax_runner(decoder), prompt, *sizes) for prompt in prompts]
    except ValueError as error:
        parser.error(str(error))
    for prompt, tokens in zip(prompts, expected):
        print(repr(tokenizer.decode(prompt + tokens)))
    if args.by_hand:
        export_by_hand(decoder, args.out)
    elif args.out:
        print(export(decoder, prompts[0], sizes[-1], path=args.out, precision=args.precision))
        run = package_runner(args.out)
        for prompt, tokens in zip(prompts, expected):
            if (actual := generate(run, prompt, *sizes)) != tokens:
                raise SystemExit(f"The package wrote {tokenizer.decode(prompt + actual)!r}.")
        print(f"The package's {args.tokens} tokens equal JAX's for each prompt.")


if __name__ == "__main__":
    main()
