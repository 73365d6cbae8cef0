"""Reads a model in Hugging Face's form, from the hub or from a folder."""

import json
import math
from pathlib import Path
from typing import Any

import jax
from huggingface_hub import hf_hub_download
from huggingface_hub.errors import HfHubHTTPError
from safetensors import SafetensorError, safe_open
from tokenizers import Tokenizer

Weights = dict[str, jax.Array]


def find(model: str, name: str) -> Path:
    """The file `name` of a model. Each file is downloaded once, when it is first needed."""
    folder = Path(model).expanduser()
    if not folder.is_dir():
        try:
            return Path(hf_hub_download(model, name))
        except (HfHubHTTPError, OSError, ValueError) as error:
            raise ValueError(
                f"{model} is no folder, and the hub gave no {name}: {error}"
            ) from error
    if not (folder / name).is_file():
        raise ValueError(f"{model} lacks {name}.")
    return folder / name


def config(model: str, model_type: str) -> dict[str, Any]:
    settings = json.loads(find(model, "config.json").read_bytes())
    if (found := settings.get("model_type")) != model_type:
        raise ValueError(f"{model} is a {found} model, and this script runs {model_type} models.")
    return settings


def require(settings: dict[str, Any], **supported: Any) -> None:
    """Refuses a variant of the architecture that a script would run wrongly."""
    for name, value in supported.items():
        if settings.get(name, value) != value:
            raise ValueError(f"This script needs {name} to be {value!r}, not {settings[name]!r}.")


def weights(model: str, prefix: str) -> Weights:
    """The weights in their stored dtypes, by their names without `prefix`."""
    path = find(model, "model.safetensors")
    try:
        # Mapping the file instead would count each weight twice towards peak memory.
        with safe_open(path, "numpy", backend="pread") as file:
            sizes = {n: math.prod(file.get_slice(n).get_shape()) for n in file.keys()}  # noqa: SIM118
            # Each is held twice while JAX copies it, so the largest go first, one at a time.
            return {
                name.removeprefix(prefix): jax.device_put(file.get_tensor(name)).block_until_ready()
                for name in sorted(sizes, key=lambda name: -sizes[name])
            }
    except SafetensorError as error:
        raise ValueError(f"{path} is damaged: {error}") from error


def tokenizer(model: str) -> Any:
    return Tokenizer.from_file(str(find(model, "tokenizer.json"))).compile()
