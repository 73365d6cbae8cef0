"""The scripts in export/, with GPT-2 at a tiny random size."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from safetensors.numpy import save_file
from support import assert_close

from axnt.coreml._simulator import Simulator
from export import audio, gpt2

WIDTH, HEADS, LAYERS, CONTEXT, WORDS = 8, 2, 2, 24, 33000


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder, generator = tmp_path_factory.mktemp("gpt2"), np.random.default_rng(0)
    shapes = {"wte.weight": (WORDS, WIDTH), "wpe.weight": (CONTEXT, WIDTH)}
    layer = {"attn.c_attn": (1, 3), "attn.c_proj": (1, 1), "mlp.c_fc": (1, 4), "mlp.c_proj": (4, 1)}
    parts = {f"h.{i}.{name}": n for i in range(LAYERS) for name, n in layer.items()}
    parts |= {f"h.{i}.ln_{j}": (1,) for i in range(LAYERS) for j in (1, 2)} | {"ln_f": (1,)}
    for name, sizes in parts.items():
        shapes[f"{name}.weight"] = tuple(WIDTH * n for n in sizes)
        shapes[f"{name}.bias"] = (WIDTH * sizes[-1],)
    weights = {
        f"transformer.{n}": generator.normal(0, 0.5, s).astype("f4") for n, s in shapes.items()
    }
    save_file(weights, folder / "model.safetensors")
    sizes = {"n_layer": LAYERS, "n_head": HEADS, "n_positions": CONTEXT}
    config = {"model_type": "gpt2", "layer_norm_epsilon": 1e-5, **sizes}
    (folder / "config.json").write_text(json.dumps(config))
    vocabulary = {
        "type": "WordLevel",
        "unk_token": "w0",
        "vocab": {f"w{i}": i for i in range(WORDS)},
    }
    tokenizer = {"version": "1.0", "pre_tokenizer": {"type": "Whitespace"}, "model": vocabulary}
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    return str(folder)


@pytest.fixture(scope="module")
def decoder(folder):
    return gpt2.load(folder, CONTEXT)[0]


def uncached(w, tokens):
    def affine(name, x, product=jnp.matmul):
        return product(x, w[f"{name}.weight"]) + w[f"{name}.bias"]

    def norm(name, x):
        return affine(name, jax.nn.standardize(x, epsilon=1e-5), jnp.multiply)

    x = w["wte.weight"][np.array(tokens)] + w["wpe.weight"][: len(tokens)]
    for i in range(LAYERS):
        mixed = affine(f"h.{i}.attn.c_attn", norm(f"h.{i}.ln_1", x))
        heads = [part.reshape(len(x), HEADS, -1) for part in jnp.split(mixed, 3, axis=1)]
        attended = jax.nn.dot_product_attention(*heads, is_causal=True).reshape(x.shape)
        x += affine(f"h.{i}.attn.c_proj", attended)
        x += affine(
            f"h.{i}.mlp.c_proj", jax.nn.gelu(affine(f"h.{i}.mlp.c_fc", norm(f"h.{i}.ln_2", x)))
        )
    return norm("ln_f", x) @ w["wte.weight"].T


def test_cached_logits_match_an_uncached_pass(decoder):
    run = gpt2.jax_runner(decoder)
    for tokens in ([5, 32900, 7, 1, 2, 9], [3, 3, 8, 1, 4]):  # The second reuses a full cache.
        logits = [run("prefill", gpt2.prefill_inputs(tokens[:3], 8))]
        logits += [run("decode", {"token": np.int32(token)}) for token in tokens[3:]]
        assert_close(np.stack(logits), uncached(decoder.weights, tokens)[2:], 1e-3)


def test_an_overrun_is_refused(decoder, folder, capsys):
    with pytest.raises(SystemExit):
        gpt2.main(["w1 " * 20, "--model", folder, "--context", "24", "--tokens", "6"])
    assert "overrun" in capsys.readouterr().err
    with pytest.raises(ValueError, match="overrun"):
        decoder.prefill(None, np.zeros(CONTEXT + 1, np.int32), 1)
    state, _ = decoder.prefill(None, np.zeros(CONTEXT, np.int32), CONTEXT)
    assert np.isnan(decoder.decode(state, np.int32(0))[1]["logits"]).all()


@pytest.mark.parametrize("options", [[], ["--precision", "float16"]])
def test_the_package_writes_the_same_tokens(folder, tmp_path, capsys, options):
    prompts = ["w5 w32900 w7", "w1 " * 18]
    model = ["--model", folder, "--context", "24", "--tokens", "4"]
    gpt2.main([*prompts, *model, "--out", str(tmp_path / "gpt2.mlpackage"), *options])
    assert "tokens equal JAX's" in capsys.readouterr().out


@pytest.mark.filterwarnings("ignore:::coremltools")
def test_the_decode_step_by_hand(decoder, tmp_path):
    gpt2.export_by_hand(decoder, tmp_path / "gpt2.mlpackage")
    simulator = Simulator(tmp_path / "gpt2.mlpackage")
    state, tokens = simulator.make_state(), [5, 32900, 7]
    assert sorted(state) == ["layer0_keys", "layer0_values", "layer1_keys", "layer1_values"]
    for i, token in enumerate(tokens):
        inputs = {"token": np.int32([token]), "start": np.int32([i])}
        (logits,) = simulator.predict(inputs, state).values()
    assert_close(logits, uncached(decoder.weights, tokens)[-1], 2e-2)


def test_audio_matches_after_5000_frames(tmp_path, capsys):
    audio.main(["--out", str(tmp_path / "audio.mlpackage")])
    assert "matches JAX over 5000 steps" in capsys.readouterr().out
