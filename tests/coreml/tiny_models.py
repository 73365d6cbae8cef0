"""Saves each architecture in export/ at a tiny random size, in Hugging Face's form."""

import json

import jax.numpy as jnp
import numpy as np
from safetensors.numpy import save_file

WIDTH, HEADS, LAYERS, CONTEXT = 32, 4, 2, 48
SPECIAL = ["<|im_start|>", "<|im_end|>"]


def save(folder, config, shapes, words, dtype=np.float32):
    generator = np.random.default_rng(0)
    weights = {
        name: generator.normal("norm.weight" in name, 0.3, shape).astype(dtype)
        for name, shape in shapes.items()
    }
    save_file(weights, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config))
    vocabulary = {f"w{i}": i for i in range(words - 2)} | dict(zip(SPECIAL, [words - 2, words - 1]))
    flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    tokenizer = {
        "version": "1.0",
        "added_tokens": [
            {"id": vocabulary[word], "content": word, "special": True, **flags} for word in SPECIAL
        ],
        "pre_tokenizer": {"type": "Whitespace"},
        "model": {"type": "WordLevel", "unk_token": "w0", "vocab": vocabulary},
    }
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    return str(folder)


def gpt2(folder):
    words = 33000  # More than an int16 can index.
    shapes = {"wte.weight": (words, WIDTH), "wpe.weight": (CONTEXT, WIDTH)}
    layer = {"attn.c_attn": (1, 3), "attn.c_proj": (1, 1), "mlp.c_fc": (1, 4), "mlp.c_proj": (4, 1)}
    layer |= {"ln_1": (1,), "ln_2": (1,)}
    parts = {f"h.{i}.{name}": n for i in range(LAYERS) for name, n in layer.items()}
    for name, sizes in (parts | {"ln_f": (1,)}).items():
        shapes[f"{name}.weight"] = tuple(WIDTH * n for n in sizes)
        shapes[f"{name}.bias"] = (WIDTH * sizes[-1],)
    sizes = {"n_layer": LAYERS, "n_head": HEADS, "n_positions": CONTEXT}
    config = {"model_type": "gpt2", "layer_norm_epsilon": 1e-5, **sizes}
    return save(folder, config, {f"transformer.{n}": s for n, s in shapes.items()}, words)


def llama(folder):
    square, half, up = (WIDTH, WIDTH), (WIDTH // 2, WIDTH), (2 * WIDTH, WIDTH)
    layer = {f"self_attn.{n}_proj": s for n, s in zip("qkvo", [square, half, half, square])}
    layer |= {"mlp.gate_proj": up, "mlp.up_proj": up, "mlp.down_proj": up[::-1]}
    layer |= {"input_layernorm": (WIDTH,), "post_attention_layernorm": (WIDTH,)}
    shapes = {f"layers.{i}.{name}": s for i in range(LAYERS) for name, s in layer.items()}
    shapes |= {"embed_tokens": (100, WIDTH), "norm": (WIDTH,)}
    config = {
        "model_type": "llama",
        "num_hidden_layers": LAYERS,
        "num_attention_heads": HEADS,
        "num_key_value_heads": HEADS // 2,
        "max_position_embeddings": 2048,
        "rms_norm_eps": 1e-5,
        "rope_theta": 1000,
    }
    shapes = {f"model.{name}.weight": shape for name, shape in shapes.items()}
    return save(folder, config, shapes, 100, jnp.bfloat16)


def whisper(folder):
    parts = {"encoder.conv1": (WIDTH, 8, 3), "encoder.conv2": (WIDTH, WIDTH, 3)}
    for side, mixers in {
        "encoder": ["self_attn"],
        "decoder": ["self_attn", "encoder_attn"],
    }.items():
        layer = {"fc1": (2 * WIDTH, WIDTH), "fc2": (WIDTH, 2 * WIDTH), "final_layer_norm": (WIDTH,)}
        for mixer in mixers:
            layer |= {f"{mixer}.{role}_proj": (WIDTH, WIDTH) for role in ["q", "k", "v", "out"]}
            layer[f"{mixer}_layer_norm"] = (WIDTH,)
        parts |= {f"{side}.layers.{i}.{n}": s for i in range(LAYERS) for n, s in layer.items()}
        parts[f"{side}.layer_norm"] = (WIDTH,)
    shapes = {f"{name}.bias": shape[:1] for name, shape in parts.items() if "k_proj" not in name}
    parts |= {"encoder.embed_positions": (10, WIDTH), "decoder.embed_positions": (12, WIDTH)}
    parts["decoder.embed_tokens"] = (100, WIDTH)
    shapes |= {f"{name}.weight": shape for name, shape in parts.items()}
    tokens = {
        "decoder_start_token_id": 90,
        "lang_to_id": {"<|en|>": 91},
        "task_to_id": {"transcribe": 92},
        "no_timestamps_token_id": 93,
        "eos_token_id": 94,
        "suppress_tokens": list(range(0, 94, 2)),
    }
    (folder / "generation_config.json").write_text(json.dumps(tokens))
    sizes = {"encoder_layers": LAYERS, "decoder_layers": LAYERS, "encoder_attention_heads": HEADS}
    shapes = {f"model.{name}": shape for name, shape in shapes.items()}
    return save(folder, {"model_type": "whisper", **sizes}, shapes, 100)
