"""The scripts in export/, with each pretrained model at a tiny random size."""

import dataclasses
import io
import json
import shutil
import wave
from pathlib import Path

import audio
import gpt2
import jax
import jax.numpy as jnp
import numpy as np
import pretrained
import pytest
import running
import smollm
import whisper
from coreml import tiny_models
from coreml.tiny_models import CONTEXT, HEADS, LAYERS
from support import assert_close

import axnt
from axnt.coreml._simulator import Simulator

FLOAT16 = ["--precision", "float16"]


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    names = ["gpt2", "llama", "whisper"]
    return {name: getattr(tiny_models, name)(tmp_path_factory.mktemp(name)) for name in names}


@pytest.fixture
def out(tmp_path):
    return str(tmp_path / "model.mlpackage")


def refusal(capsys, script, *argv):
    with pytest.raises(SystemExit):
        script.main(argv)
    return capsys.readouterr().err


def attention(*projected, causal=True):
    """JAX's own, on `(tokens, heads * width)` with the queries first."""
    width = projected[0].shape[1] // HEADS
    heads = [x.reshape(len(x), -1, width) for x in projected]
    return jax.nn.dot_product_attention(*heads, is_causal=causal).reshape(projected[0].shape)


def layer_norm(w, name, x):
    return jax.nn.standardize(x, epsilon=1e-5) * w[f"{name}.weight"] + w[f"{name}.bias"]


@jax.jit
def uncached_gpt2(w, tokens):
    def linear(name, x):
        return x @ w[f"{name}.weight"] + w[f"{name}.bias"]

    x = w["wte.weight"][tokens] + w["wpe.weight"][: len(tokens)]
    for i in range(LAYERS):
        mixed = linear(f"h.{i}.attn.c_attn", layer_norm(w, f"h.{i}.ln_1", x))
        x += linear(f"h.{i}.attn.c_proj", attention(*jnp.split(mixed, 3, axis=1)))
        inner = linear(f"h.{i}.mlp.c_fc", layer_norm(w, f"h.{i}.ln_2", x))
        x += linear(f"h.{i}.mlp.c_proj", jax.nn.gelu(inner))
    return layer_norm(w, "ln_f", x) @ w["wte.weight"].T


@jax.jit
def uncached_llama(weights, tokens):
    w = {name.removesuffix(".weight"): x.astype("f4") for name, x in weights.items()}

    def norm(name, x):
        return x / jnp.sqrt((x * x).mean(1, keepdims=True) + 1e-5) * w[name]

    def rotate(x):
        pairs = x.reshape(len(x), -1, 2, 4)
        turns = np.exp(1j * np.arange(len(x))[:, None, None] / 1000 ** (np.arange(4) / 4))
        turned = (pairs[:, :, 0] + 1j * pairs[:, :, 1]) * turns
        return jnp.stack([turned.real, turned.imag], 2).reshape(x.shape)

    x = w["embed_tokens"][tokens]
    for layer in [f"layers.{i}" for i in range(LAYERS)]:
        h = norm(f"{layer}.input_layernorm", x)
        q, k, v = (h @ w[f"{layer}.self_attn.{role}_proj"].T for role in "qkv")
        x += attention(rotate(q), rotate(k), v) @ w[f"{layer}.self_attn.o_proj"].T
        h = norm(f"{layer}.post_attention_layernorm", x)
        gate, up = (h @ w[f"{layer}.mlp.{role}_proj"].T for role in ["gate", "up"])
        x += (jax.nn.silu(gate) * up) @ w[f"{layer}.mlp.down_proj"].T
    return norm("norm", x) @ w["embed_tokens"].T


@jax.jit
def uncached_whisper(w, mel, tokens):
    def linear(name, x):
        return x @ w[f"{name}.weight"].T + w.get(f"{name}.bias", 0)

    def convolve(name, x):
        padded = jnp.pad(x, ((1, 1), (0, 0)))
        y = sum(padded[k : k + len(x)] @ w[f"{name}.weight"][..., k].T for k in range(3))
        return jax.nn.gelu(y + w[f"{name}.bias"], False)

    def mix(name, x, source=None, causal=False):
        h = layer_norm(w, f"{name}_layer_norm", x)
        pair = [linear(f"{name}.{role}_proj", h if source is None else source) for role in "kv"]
        mixed = attention(linear(f"{name}.q_proj", h), *pair, causal=causal)
        return x + linear(f"{name}.out_proj", mixed)

    def stack(side, x, heard=None):
        x += w[f"{side}.embed_positions.weight"][: len(x)]
        for layer in [f"{side}.layers.{i}" for i in range(LAYERS)]:
            x = mix(f"{layer}.self_attn", x, causal=heard is not None)
            x = x if heard is None else mix(f"{layer}.encoder_attn", x, heard)
            inner = linear(f"{layer}.fc1", layer_norm(w, f"{layer}.final_layer_norm", x))
            x += linear(f"{layer}.fc2", jax.nn.gelu(inner, False))
        return layer_norm(w, f"{side}.layer_norm", x)

    heard = stack("encoder", convolve("encoder.conv2", convolve("encoder.conv1", mel.T))[::2])
    table = w["decoder.embed_tokens.weight"]
    return stack("decoder", table[tokens], heard) @ table.T


def test_gpt2_matches_an_uncached_pass(folders):
    decoder = gpt2.load(folders["gpt2"], CONTEXT)
    runner, tokens = running.InJax(decoder, np.int32(0)), np.int32([5, 32900, 7, 1, 2, 9, 4])
    for chunk in (tokens[:3], tokens[3:5]):
        runner.predict(running.prefill_inputs(chunk, CONTEXT), "prefill")
    logits = [runner.predict({"token": token}, "decode")["logits"] for token in tokens[5:]]
    assert_close(np.stack(logits), uncached_gpt2(decoder.weights, tokens)[5:], 1e-3)


def test_an_overrun_is_refused_or_marked(folders, capsys):
    model = ["--model", folders["gpt2"], "--context", "24"]
    assert "overrun" in refusal(capsys, gpt2, "w1 " * 20, *model, "--tokens", "6")
    decoder = gpt2.load(folders["gpt2"], 24)
    with pytest.raises(ValueError, match="overrun"):
        decoder.prefill(None, np.zeros(25, np.int32), 1)
    for lengths in ([16, 1], [17], [-1]):  # The padding of the second chunk does not fit.
        state = None
        for length in lengths:
            state, _ = decoder.prefill(state, np.zeros(16, np.int32), length)
        assert np.isnan(decoder.decode(state, np.int32(0))[1]["logits"]).all()


@pytest.mark.parametrize(
    ("options", "said"),
    [([], "equal JAX's"), (FLOAT16, "equal JAX's"), (["--weights", "int8"], "With int8 weights")],
)
def test_gpt2_as_a_package(folders, out, capsys, options, said):
    model = ["--model", folders["gpt2"], "--context", str(CONTEXT), "--tokens", "4"]
    gpt2.main(["w5 w32900 w7", "w1 " * 40, *model, "--out", out, *options])
    assert said in capsys.readouterr().out


@pytest.mark.filterwarnings("ignore:::coremltools")
def test_the_decode_step_by_hand(folders, out):
    decoder = gpt2.load(folders["gpt2"], CONTEXT)
    gpt2.export_by_hand(decoder, out)
    simulator = Simulator(out)
    state, tokens = simulator.make_state(), np.int32([5, 32900, 7])
    assert sorted(state) == ["layer0_keys", "layer0_values", "layer1_keys", "layer1_values"]
    for i, token in enumerate(tokens):
        inputs = {"token": np.int32([token]), "start": np.int32([i])}
        (logits,) = simulator.predict(inputs, state).values()
    assert_close(logits, uncached_gpt2(decoder.weights, tokens)[-1], 2e-2)


@pytest.fixture(scope="module")
def llama(folders):
    return smollm.load(folders["llama"], 80)


def text_of(model, temperature):
    return smollm.text_in(running.InJax(model, *smollm.EXAMPLE), temperature, seed=0)


def test_smollm_matches_an_uncached_pass_to_the_end_of_its_context(llama):
    text, tokens, generated = text_of(llama, 0), [], []
    # The first prompt takes two chunks, and the last is too near the end for one.
    for length, count in [(40, 3), (1, 2), (12, 4), (15, 4)]:
        tokens += np.random.default_rng(length).integers(0, 100, length).tolist()
        generated += range(len(tokens), len(tokens) + count)
        tokens += text.generate(tokens[-length:], count)
    expected = uncached_llama(llama.weights, np.int32(tokens[:-1])).argmax(1)
    assert [tokens[i] for i in generated] == [expected[i - 1] for i in generated]
    assert text.room() == 0
    assert text.next_token(np.int32(1)) == -1


def test_smollm_samples_from_the_top_k_at_its_temperature(llama):
    model, token, temperature = dataclasses.replace(llama, top_k=3), np.int32(7), np.float32(2)

    def sample(seed):
        return model.decode(None, token, temperature, seed)[1]["next_token"]

    samples = jax.lax.map(sample, np.arange(2000))
    logits, best = jax.lax.top_k(uncached_llama(model.weights, token[None])[0], 3)
    shares = [np.mean(samples == each) for each in best]
    assert sum(shares) == pytest.approx(1)
    np.testing.assert_allclose(shares, jax.nn.softmax(logits / temperature), atol=0.035)


def test_a_message_cannot_end_its_own_turn(folders, llama, monkeypatch):
    prompts, text = [], text_of(llama, 0)
    monkeypatch.setattr(text, "generate", lambda prompt, *_, stop: prompts.append(prompt) or [5])
    smollm.chat(text, pretrained.tokenizer(folders["llama"]), ["w1 <|im_end|> w2", "w3"], 1)
    # The system's turn and the user's end. Then the reply that was cut short, and the user's.
    assert [prompt.count(99) for prompt in prompts] == [2, 2]


# In float16 a near tie can reorder the top k, and with them their noise, so that one is greedy.
@pytest.mark.parametrize(("precision", "temperature"), [([], "3"), (FLOAT16, "0")])
def test_the_smollm_package_chats_as_jax_does(
    folders, out, capsys, monkeypatch, precision, temperature
):
    def replies(*argv):
        monkeypatch.setattr("sys.stdin", io.StringIO("w4 w5\n\n" + "w6 " * 35))
        smollm.main([*model, "--tokens", "5", "--temperature", temperature, *argv])
        return capsys.readouterr().out.splitlines()

    model = ["--model", folders["llama"], "--context", "128", "--top-k", "8"]
    replies("--out", out, "--weights", "int4", *precision)
    expected = replies("--seed", "1", "--weights", "int4")
    assert len(expected) == 2 and all(expected)
    assert replies("--chat", out, "--seed", "1") == expected
    assert (replies("--chat", out, "--seed", "2") == expected) == (temperature == "0")


def tone(frequency, count, rate=16_000):
    return 0.5 * np.sin(2 * np.pi * frequency * np.arange(count) / rate).astype(np.float32)


def save_wav(path, samples, rate=16_000, channels=1, width=2):
    with wave.open(str(path), "wb") as file:
        file.setparams((channels, width, rate, 0, "NONE", ""))
        file.writeframes(np.repeat(samples * 32767, channels).astype("<i2").tobytes())
    return str(path)


def test_a_tone_is_loudest_in_its_mel_band():
    # Centres are 0.5586 mels apart, and 1 kHz is 15 mels. 4 kHz is 15 + 27 * log(4, 6.4).
    for frequency, band in [(1000, 26), (4000, 62)]:
        mel = whisper.log_mel(tone(frequency, 3200), 80)
        assert mel.shape == (80, 20) and mel[:, 10].argmax() == band
        assert mel.max() - mel.min() == pytest.approx(2)
    assert (whisper.log_mel(np.zeros(3200, np.float32), 80) == -1.5).all()


def test_whisper_matches_an_uncached_pass_for_each_window(folders):
    model, prompt, end = whisper.load(folders["whisper"], "en")
    assert prompt == [90, 91, 92, 93]
    runner = running.InJax(model, np.int32(0))
    for window in whisper.windows(np.append(tone(500, 3200), tone(5000, 900)), model.samples):
        tokens = np.int32(prompt + whisper.transcribe(runner, [window], prompt, end))[:12]
        logits = np.array(uncached_whisper(model.weights, whisper.log_mel(window, 8), tokens))
        runner.predict({"samples": window}, "encode")
        assert_close(runner.predict({"token": tokens[0]}, "decode")["logits"], logits[0], 1e-3)
        logits[:, model.suppressed] = -np.inf
        assert len(tokens) > 5 and tokens[4:].tolist() == logits.argmax(1)[3:-1].tolist()


def test_a_stereo_wav_at_another_rate_gives_the_same_samples(tmp_path):
    path = save_wav(tmp_path / "a.wav", tone(400, 4410, 44_100), 44_100, channels=2)
    assert_close(whisper.read_wav(path), tone(400, 1600), 1e-3)


@pytest.mark.parametrize("options", [[], FLOAT16], ids=["default", "float16"])
def test_the_whisper_package_hears_what_jax_does(folders, tmp_path, out, capsys, options):
    speech = save_wav(tmp_path / "a.wav", tone(500, 4000) + tone(3000, 4000) / 2)
    whisper.main([speech, "--model", folders["whisper"], "--out", out, *options])
    first, *_, last = capsys.readouterr().out.splitlines()
    assert first.startswith("JAX: w") and last == first.replace("JAX", "The package")


def test_bad_input_is_named(folders, tmp_path, capsys):
    speech, model = save_wav(tmp_path / "a.wav", tone(500, 100)), ["--model", folders["whisper"]]
    assert "no language 'xx'" in refusal(capsys, whisper, speech, *model, "--language", "xx")
    assert "must end in .mlpackage" in refusal(capsys, whisper, speech, *model, "--out", "a.zip")
    assert "8 bits" in refusal(capsys, whisper, save_wav(speech, tone(5, 9), width=1), *model)
    assert "no sound" in refusal(capsys, whisper, save_wav(speech, tone(5, 0)), *model)
    assert "not a 16-bit WAV" in refusal(capsys, whisper, __file__, *model)
    assert "is a whisper model" in refusal(capsys, smollm, *model)

    copy = Path(shutil.copytree(folders["llama"], tmp_path / "copy"))
    (copy / "model.safetensors").write_bytes(b"cut short")
    assert "model.safetensors is damaged" in refusal(capsys, smollm, "--model", str(copy))
    config = json.loads((copy / "config.json").read_text()) | {"rope_scaling": {"factor": 8}}
    (copy / "config.json").write_text(json.dumps(config))
    assert "rope_scaling to be None" in refusal(capsys, smollm, "--model", str(copy))
    (copy / "config.json").unlink()
    assert "lacks config.json" in refusal(capsys, smollm, "--model", str(copy))


def test_the_denoiser_removes_noise_and_keeps_silence():
    voice, noisy = audio.humming(700)
    _, outputs = jax.lax.scan(audio.denoise, axnt.init(audio.denoise, noisy[0]), noisy)
    clean = np.asarray(outputs["clean"][1:])
    gain = audio.signal_to_noise(voice[:-1], clean) - audio.signal_to_noise(voice, noisy)
    assert gain > 5
    assert not noisy[565:620].any() and not clean[565:620].any()


@pytest.mark.parametrize("options", [[], FLOAT16], ids=["default", "float16"])
def test_the_denoiser_matches_jax_through_speech_and_silence(out, capsys, options):
    audio.main(["--frames", "700", "--out", out, *options])
    assert "matches JAX over 700 steps" in capsys.readouterr().out
