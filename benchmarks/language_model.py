"""SmolLM2 in JAX: what quantising it loses, beside coremltools' quantiser, and its time a token."""

import dataclasses
import logging
import sys
import time
from pathlib import Path
from unittest import mock

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

HERE = Path(__file__).parent
sys.path[:0] = [str(HERE.parent), str(HERE.parent / "export")]

import pretrained  # noqa: E402
import smollm  # noqa: E402
import transformer  # noqa: E402

import axnt  # noqa: E402

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


class Scorer(eqx.Module):
    """The network without the sampling, as the PyTorch route exports it."""

    network: smollm.Llama

    @jax.jit(donate_argnames="state")
    @axnt.implicit
    def decode(self, token):
        return {"logits": self.network.logits(token[None], transformer.advance(1))[0]}

    @jax.jit
    @axnt.implicit
    def log_probabilities(self, tokens):
        return jax.nn.log_softmax(self.network.logits(tokens, 0))


def by_coremltools(model, **options):
    """`model` with the weights that `linear_quantize_weights` leaves it."""
    logging.getLogger("coremltools").setLevel(logging.ERROR)
    import coremltools as ct

    mil, optimize = ct.converters.mil.mil, ct.optimize.coreml
    matrices = {name: w for name, w in model.weights.items() if w.ndim == 2}
    widths = {matrix.shape[1] for matrix in matrices.values()}
    specs = {f"x{n}": mil.Builder.TensorSpec((1, n), mil.types.fp16) for n in widths}
    with mil.Function(specs, opset_version=ct.target.iOS18) as function:
        products = []
        for i, matrix in enumerate(matrices.values()):
            x, weight = function.inputs[f"x{matrix.shape[1]}"], np.asarray(matrix, np.float16)
            products.append(mil.Builder.linear(x=x, weight=weight, name=f"product{i}"))
        function.set_outputs(products)
    program = mil.Program()
    program.add_function("main", function)
    target = {"minimum_deployment_target": ct.target.iOS18, "skip_model_load": True}
    package = ct.convert(program, pass_pipeline=ct.PassPipeline.EMPTY, **target)
    config = optimize.OptimizationConfig(optimize.OpLinearQuantizerConfig(**options))
    package = optimize.decompress_weights(optimize.linear_quantize_weights(package, config))
    found = optimize.get_weights_metadata(package).values()
    by_product = {w.child_ops[0].name: w.val for w in found if w.val.ndim == 2}
    changed = {name: jnp.asarray(by_product[f"product{i}"]) for i, name in enumerate(matrices)}
    return dataclasses.replace(model, weights=model.weights | changed)


def print_losses():
    text = (HERE / "perplexity.txt").read_text(encoding="utf-8")
    tokens = np.int32(pretrained.tokenizer(MODEL).encode(text).ids)
    model = smollm.load(MODEL, len(tokens))
    blocks = {"granularity": "per_block", "block_size": 32}
    variants = {
        "bfloat16, as published": lambda: model,
        "int8, a scale a row: axnt": lambda: smollm.quantised(model, "int8"),
        "int8, a scale a row: coremltools": lambda: by_coremltools(model, dtype="int8"),
        "int4, blocks of 32: axnt": lambda: smollm.quantised(model, "int4"),
        "int4, blocks of 32: coremltools": lambda: by_coremltools(model, dtype="int4", **blocks),
    }
    print(f"| Weights | Perplexity on {len(tokens):,} tokens | KL divergence from the first |")
    print("|---|---|---|")
    original = None
    for name, build in variants.items():
        scores = Scorer(build()).log_probabilities(None, tokens)[1][:-1]
        original = scores if original is None else original
        perplexity = jnp.exp(-scores[np.arange(len(scores)), tokens[1:]].mean())
        divergence = (jnp.exp(original) * (original - scores)).sum(1).mean()
        print(f"| {name} | {perplexity:.2f} | {divergence:.4f} |", flush=True)


@jax.jit(donate_argnums=0)
def by_hand(state, model, token):
    """The same network, with its caches passed in and out."""
    position, caches = state

    def attend(_, layer, query, key, value, start, context):
        pairs = zip(caches[layer], (key, value))
        caches[layer] = [lax.dynamic_update_slice_in_dim(*pair, start, 1) for pair in pairs]
        return transformer.attention(query, *caches[layer], jnp.arange(context)[None] <= start)

    with mock.patch.object(smollm, "attend", attend):
        logits = model.logits(token[None], position)[0]
    return (position + 1, caches), {"logits": logits}


def print_times():
    model, token = smollm.load(MODEL, 2048), jnp.int32(504)
    wide = jax.tree.map(lambda weight: weight.astype(jnp.float32), model)
    first = axnt.init(Scorer(model).decode, token)
    layers = [first[f"layer{i}"] for i in range(model.layers)]
    caches = [[layer["keys"], layer["values"]] for layer in layers]
    steps = {
        "float32, threaded by hand": lambda state, token: by_hand(state, wide, token),
        "float32, axnt": Scorer(wide).decode,
        "bfloat16, axnt": Scorer(model).decode,
        "int4, axnt": Scorer(smollm.quantised(model, "int4")).decode,
    }
    starts = [(first["position"], caches), first, first, first]
    states = {name: jax.tree.map(jnp.copy, start) for name, start in zip(steps, starts)}

    def call(name):
        start = time.perf_counter()
        states[name], result = jax.block_until_ready(steps[name](states[name], token))
        return time.perf_counter() - start, result["logits"]

    hand, *others = steps
    np.testing.assert_allclose(call(others[0])[1], call(hand)[1], atol=1e-3)
    print("\n| A token in JAX, with a context of 2,048 | ms | Ratio to float32 by hand |")
    print("|---|---|---|")
    # In pairs, since a step that expands its weights slows whichever follows it.
    for name, rounds in zip(others, [61, 9, 9]):
        base, times = np.transpose([(call(hand)[0], call(name)[0]) for _ in range(rounds)])
        print(
            f"| {name} | {np.median(times) * 1e3:.0f} | {np.median(times / base):.2f} |", flush=True
        )


if __name__ == "__main__":
    print_losses()
    print_times()
