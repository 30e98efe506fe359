"""Opens a model in a folder, on the hub or in a GGUF file, as a config and weights in Hugging Face's terms."""

from __future__ import annotations

import contextlib
import json
import re
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import vocabulary
from llama_config import Architecture, ModelError

import ext
from ext import DispatchTensor


class Checkpoint(NamedTuple):
    config: dict[str, Any]
    weights: Mapping[str, DispatchTensor]
    load_vocabulary: Callable[[], vocabulary.Vocabulary]


def read_json(folder: Path, name: str, required: bool = False) -> dict[str, Any]:
    path = folder / f"{name}.json"
    try:
        found = json.loads(path.read_bytes()) if required or path.exists() else {}
    except ValueError as error:
        raise ModelError(f"its {path.name} is not JSON: {error}") from error
    if not isinstance(found, dict):
        raise ModelError(f"its {path.name} holds no settings by name")
    return found


def download(name: str) -> Path:
    """The small files come first, so that a model that cannot run is refused before its weights are fetched."""
    import huggingface_hub as hub

    def fetch(*patterns: str) -> Path:
        try:
            return Path(hub.snapshot_download(name, allow_patterns=list(patterns)))
        except Exception as error:  # the hub's client has many error trees
            raise ModelError(f"it is no file or folder, and the hub does not offer it: {error}") from error

    folder = fetch("*.json", "*.jinja")
    if not (folder / "config.json").exists():
        raise ModelError("it has no config.json; for a GGUF model, download one of its files and name that")
    config, files = read_json(folder, "config"), read_json(folder, "model.safetensors.index").get("weight_map", {})
    architecture = Architecture(config)
    ext.quant.weight_names(config)
    if not files and not any(folder.glob("*.safetensors")):
        with contextlib.suppress(Exception):  # a mirror need not serve a file's header alone
            files = hub.get_safetensors_metadata(name).weight_map
    if files:
        architecture.check_names(ext.quant.weight_names(config, files))
    return fetch(*set(files.values()) or ["*.safetensors"])


def gguf_config(weights: ext.quant.Weights) -> dict[str, Any]:
    family = weights.metadata.get("general.architecture")
    if family not in ("llama", "qwen2", "qwen3", "qwen3moe"):
        raise ModelError(f"it is a {family} model; from GGUF this example runs llama, qwen2, qwen3 and qwen3moe")

    def setting(key: str, *default: Any) -> Any:
        return weights.metadata.get(f"{family}.{key}", *default) if default else weights.metadata[f"{family}.{key}"]

    experts, heads, scaling = (
        setting("expert_count", 0),
        setting("attention.head_count"),
        setting("rope.scaling.type", ""),
    )
    head_size = setting("attention.key_length", setting("embedding_length") // heads)
    factor = 1 if scaling == "none" else setting("rope.scaling.factor", setting("rope.scale_linear", 1)) or 1
    if "rope_freqs.weight" in weights:  # Llama 3's scaling, as a factor for each pair
        factor = factor * weights["rope_freqs.weight"].numpy().astype(float)
    return {
        "model_type": "mixtral" if family == "llama" and experts else family.replace("moe", "_moe"),
        "num_hidden_layers": setting("block_count"),
        "num_attention_heads": heads,
        "num_key_value_heads": setting("attention.head_count_kv", heads),
        "head_dim": head_size,
        "rms_norm_eps": setting("attention.layer_norm_rms_epsilon"),
        "max_position_embeddings": setting("context_length"),
        "rope_theta": setting("rope.freq_base", 1e4),
        "rope_scaling": {"rope_type": "linear" if scaling in ("", "none") else scaling, "factor": factor},
        "partial_rotary_factor": setting("rope.dimension_count", head_size) / head_size,
        "interleaved_pairs": family == "llama",  # its converter reorders the rows of the queries and keys
        "num_experts": experts,
        "num_experts_per_tok": setting("expert_used_count", 0),
        "norm_topk_prob": True,
    }


class GgufWeights(Mapping[str, DispatchTensor]):
    """A GGUF file's tensors under Hugging Face's names. One that has no such name keeps its own."""

    def __init__(self, weights: ext.quant.Weights, architecture: Architecture) -> None:
        mlp, roles = architecture.mlp, list(zip(("gate", "up", "down"), architecture.projections))
        in_layer = {
            "attn_norm": "input_layernorm",
            "attn_output": "self_attn.o_proj",
            "ffn_norm": "post_attention_layernorm",
            "ffn_gate_inp": f"{mlp}.gate",
            **{f"attn_{each}": f"self_attn.{each}_proj" for each in "qkv"},
            **{f"attn_{each}_norm": f"self_attn.{each}_norm" for each in "qk"},
            **{f"ffn_{role}": f"{mlp}.{name}" for role, name in roles},
            **{f"ffn_{role}_exps": f"{mlp}.experts.{name}" for role, name in roles},
        }
        outside = {"token_embd": "model.embed_tokens", "output_norm": "model.norm", "output": "lm_head"}

        def renamed(name: str) -> str:
            module, dot, role = name.rpartition(".")
            if (match := re.fullmatch(r"blk\.(\d+)\.(\w+)", module)) and match[2] in in_layer:
                return f"model.layers.{match[1]}.{in_layer[match[2]]}.{role}"
            return outside.get(module, module) + dot + role

        self.weights, self.names = weights, {renamed(name): name for name in weights if name != "rope_freqs.weight"}

    def __getitem__(self, name: str) -> DispatchTensor:
        return self.weights[self.names[name]]

    def __contains__(self, name: object) -> bool:
        return name in self.names

    def __iter__(self) -> Iterator[str]:
        return iter(self.names)

    def __len__(self) -> int:
        return len(self.names)


def open_model(model: str, device: str | None = None) -> Checkpoint:
    path = Path(model).expanduser()
    if not path.exists() and path.suffix.lower() != ".gguf":
        path = download(model)
    if path.is_dir() and (any(path.glob("*.safetensors")) or not any(path.glob("*.gguf"))):
        config = read_json(path, "config", required=True)
        settings = read_json(path, "tokenizer_config"), config | read_json(path, "generation_config")
        return Checkpoint(config, ext.quant.load(path, device=device), partial(vocabulary.of_folder, path, *settings))
    weights = ext.quant.load(path, device=device, dequantize=True)
    if "general.architecture" not in weights.metadata:
        raise ModelError("it is no GGUF model; for safetensors, name the folder that has the config.json")
    config = gguf_config(weights)
    return Checkpoint(config, GgufWeights(weights, Architecture(config)), partial(vocabulary.of_gguf, weights.metadata))
