"""The models in export/, in JAX."""

import tempfile

import jax
import jax.numpy as jnp
from jax import lax
from steps import start, stepper


def gpt2_case():
    import gpt2

    def decoder():
        return gpt2.load("distilbert/distilgpt2", 1024)

    token = jnp.int32(464)

    def hand():
        @jax.jit(donate_argnums=0)
        def decode(state, model, token):
            position, caches = state
            x = (model.weights["wte.weight"][token] + model.weights["wpe.weight"][position])[None]
            updated = []
            for i, cache in enumerate(caches):
                mixed = model._linear(f"h.{i}.attn.c_attn", model._norm(f"h.{i}.ln_1", x))
                query, *new = mixed.reshape(1, 3, model.heads, -1).transpose(1, 2, 0, 3)
                keys, values = map(
                    lax.dynamic_update_slice_in_dim, cache, new, [position] * 2, [1, 1]
                )
                updated.append((keys, values))
                scores = jnp.einsum("hqd,hkd->hqk", query / 8, keys)
                scores = jnp.where(jnp.arange(1024) <= position, scores, -jnp.inf)
                x += model._linear(
                    f"h.{i}.attn.c_proj", (jax.nn.softmax(scores) @ values).reshape(1, -1)
                )
                inner = model._linear(f"h.{i}.mlp.c_fc", model._norm(f"h.{i}.ln_2", x))
                x += model._linear(f"h.{i}.mlp.c_proj", jax.nn.gelu(inner))
            logits = jnp.inner(model._norm("ln_f", x), model.weights["wte.weight"])[0]
            return (position + 1, updated), {"logits": jnp.where(position < 1024, logits, jnp.nan)}

        caches = [tuple(jnp.zeros((12, 1024, 64)) for _ in "kv") for _ in range(6)]
        return stepper(decode, (jnp.int32(0), caches), decoder(), token)

    def ours():
        decode = decoder().decode
        return stepper(decode, start(decode, token), token)

    return {"hand": hand, "axnt": ours}


def simulator_case():
    import audio

    step, frame = audio.denoise, audio.humming(1)[1][0]

    def simulated():
        from axnt import coreml

        with tempfile.TemporaryDirectory() as folder:
            coreml.export(step, frame, path=f"{folder}/audio.mlpackage")
            model = coreml.load(f"{folder}/audio.mlpackage")
        return lambda: model.predict({"audio": frame})

    return {"jit": lambda: stepper(step, start(step, frame), frame), "simulator": simulated}


CASES = {"distilgpt2, one token": gpt2_case, "Audio model, one frame": simulator_case}
