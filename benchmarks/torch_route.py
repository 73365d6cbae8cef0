"""The decode steps of export/, through PyTorch and coremltools. It runs in the peers' Python.

As in Apple's guide to stateful models, each cache is a registered buffer that the step assigns a
slice of, and the app keeps the position. The model is traced with `torch.jit.trace`.
It is float32 until coremltools narrows it, since the norms of a float16 model fail to convert.
"""

import json
from pathlib import Path

import numpy as np
import torch
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file
from torch.nn import functional


class Decoder(torch.nn.Module):
    def __init__(self, name, context):
        super().__init__()
        self.config = json.loads(Path(hf_hub_download(name, "config.json")).read_bytes())
        self.context = context
        stored = load_file(hf_hub_download(name, "model.safetensors"))
        self.weights = torch.nn.ParameterDict()
        for key in list(stored):
            if not key.endswith(".attn.bias"):
                short = key.split(".", 1)[1].replace(".", "_")
                self.weights[short] = torch.nn.Parameter(stored.pop(key).float(), False)

    def add_caches(self, layers, heads, width):
        for i in range(layers):
            for kind in ("keys", "values"):
                empty = torch.zeros(1, heads, self.context, width)
                self.register_buffer(f"{kind}{i}", empty)

    def cached(self, name, row, position):
        cache = getattr(self, name)
        cache[:, :, position : position + 1] = row
        return cache

    def mask(self, position):
        hidden = torch.arange(self.context)[None] > position
        return torch.where(hidden, -torch.inf, 0.0)


class GPT2(Decoder):
    """Its attention is fused, as the guide has it."""

    def __init__(self, *args):
        super().__init__(*args)
        self.heads, self.width = self.config["n_head"], self.config["n_embd"]
        self.add_caches(self.config["n_layer"], self.heads, self.width // self.heads)

    def linear(self, name, x):
        return x @ self.weights[f"{name}_weight"] + self.weights[f"{name}_bias"]

    def norm(self, name, x):
        affine = self.weights[f"{name}_weight"], self.weights[f"{name}_bias"]
        return functional.layer_norm(x, [self.width], *affine, self.config["layer_norm_epsilon"])

    def forward(self, token, position):
        x = functional.embedding(token, self.weights["wte_weight"])
        x = x + functional.embedding(position, self.weights["wpe_weight"])
        mask, at = self.mask(position), position[0]
        for i in range(self.config["n_layer"]):
            mixed = self.linear(f"h_{i}_attn_c_attn", self.norm(f"h_{i}_ln_1", x))
            query, key, value = mixed.view(1, 3 * self.heads, 1, -1).split(self.heads, 1)
            keys, values = self.cached(f"keys{i}", key, at), self.cached(f"values{i}", value, at)
            attended = functional.scaled_dot_product_attention(query, keys, values, mask)
            x = x + self.linear(f"h_{i}_attn_c_proj", attended.reshape(1, -1))
            inner = self.linear(f"h_{i}_mlp_c_fc", self.norm(f"h_{i}_ln_2", x))
            x = x + self.linear(f"h_{i}_mlp_c_proj", functional.gelu(inner, approximate="tanh"))
        return functional.linear(self.norm("ln_f", x), self.weights["wte_weight"])


class Llama(Decoder):
    """Its attention is unfused, and the heads that share a cache go through it together."""

    def __init__(self, *args):
        super().__init__(*args)
        self.heads = self.config["num_key_value_heads"]
        self.width = self.config["hidden_size"] // self.config["num_attention_heads"]
        self.add_caches(self.config["num_hidden_layers"], self.heads, self.width)
        steps = torch.arange(0, self.width, 2) / self.width
        self.frequencies = (self.config["rope_theta"] ** -steps).repeat(2)

    def linear(self, name, x):
        return functional.linear(x, self.weights[f"{name}_weight"])

    def norm(self, name, x):
        # PyTorch's own, which coremltools lowers to a form that cannot overflow in float16.
        gain = self.weights[f"{name}_weight"]
        size = [self.config["hidden_size"]]
        return functional.rms_norm(x, size, gain, self.config["rms_norm_eps"])

    def forward(self, token, position):
        x = functional.embedding(token, self.weights["embed_tokens_weight"])
        mask, at, angles = self.mask(position), position[0], position * self.frequencies
        cos, sin = angles.cos(), angles.sin()

        def heads(name, h):
            return self.linear(name, h).view(1, self.heads, -1, self.width)

        def rotate(x):
            first, second = x.split(self.width // 2, -1)
            return x * cos + torch.cat([-second, first], -1) * sin

        for i in range(self.config["num_hidden_layers"]):
            mixer, mlp = f"layers_{i}_self_attn", f"layers_{i}_mlp"
            h = self.norm(f"layers_{i}_input_layernorm", x)
            keys = self.cached(f"keys{i}", rotate(heads(f"{mixer}_k_proj", h)), at)
            values = self.cached(f"values{i}", heads(f"{mixer}_v_proj", h), at)
            query = rotate(heads(f"{mixer}_q_proj", h)) * self.width**-0.5
            attended = (query @ keys.transpose(2, 3) + mask).softmax(-1) @ values
            x = x + self.linear(f"{mixer}_o_proj", attended.reshape(1, -1))
            h = self.norm(f"layers_{i}_post_attention_layernorm", x)
            gate = functional.silu(self.linear(f"{mlp}_gate_proj", h))
            x = x + self.linear(f"{mlp}_down_proj", gate * self.linear(f"{mlp}_up_proj", h))
        return self.linear("embed_tokens", self.norm("norm", x))


def export(model, path, int4):
    import coremltools as ct  # Not at the top: the route to Core AI has no use for it.

    example = torch.zeros(1, dtype=torch.int32), torch.zeros(1, dtype=torch.int32)
    with torch.no_grad():
        traced = torch.jit.trace(model.eval(), example, check_trace=False)
    converted = ct.convert(
        traced,
        inputs=[ct.TensorType(name, (1,), np.int32) for name in ("token", "position")],
        outputs=[ct.TensorType("logits", dtype=np.float16)],
        states=[
            ct.StateType(ct.TensorType(shape=cache.shape, dtype=np.float16), name)
            for name, cache in model.named_buffers()
        ],
        minimum_deployment_target=ct.target.iOS18,
        skip_model_load=True,
    )
    if int4:
        optimize = ct.optimize.coreml
        blocks = optimize.OpLinearQuantizerConfig(
            dtype="int4", granularity="per_block", block_size=32
        )
        converted = optimize.linear_quantize_weights(converted, optimize.OptimizationConfig(blocks))
    converted.save(path)
