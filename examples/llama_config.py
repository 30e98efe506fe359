"""What a Hugging Face config.json says about a decoder of the Llama family, and which weights it must then have."""

from __future__ import annotations

import math
import re
from collections.abc import Collection, Mapping
from numbers import Real
from typing import Any

import numpy as np
from numpy.typing import NDArray

MODEL_TYPES = ("llama", "mistral", "mixtral", "qwen2", "qwen3", "qwen3_moe")
# Old checkpoints store the rotary frequencies, and some quantized ones scales for activations, which stay floats here.
NOT_WEIGHTS = re.compile(r".*\.(inv_freq|(input|output|activation|q|k|v|kv|prob)_(scale|global_scale|zero_point))")


class ModelError(Exception):
    """The checkpoint is not one that this decoder computes correctly."""


def positive(settings: Mapping[str, Any], key: str, default: float | None = None, kind: type = Real) -> Any:
    """A setting that is a number. Only one with a default may be absent or null."""
    value = settings[key] if default is None else default if settings.get(key) is None else settings[key]
    if not isinstance(value, kind) or not 0 < value < math.inf:  # type: ignore[operator]
        raise ModelError(f"its {key} is {value!r}, which is no positive {'integer' if kind is int else 'number'}")
    return value


def rope_frequencies(config: Mapping[str, Any], head_size: int) -> NDArray[np.float64]:
    """The angle by which each pair of a head turns from one position to the next."""
    rope = {**config, **(config.get("rope_scaling") or config.get("rope_parameters") or {})}
    kind = rope.get("rope_type", rope.get("type", "default"))
    if kind not in ("default", "linear", "llama3"):
        raise ModelError(f"it scales its rotary embedding as {kind!r}; this example knows linear and llama3")
    if rope.get("partial_rotary_factor") not in (None, 1):
        raise ModelError("it has a partial_rotary_factor, which this example does not")
    base = positive({"rope_theta": 1e6 if config["model_type"] == "mixtral" else 1e4} | rope, "rope_theta")
    frequencies: NDArray[np.float64] = float(base) ** (-np.arange(0, head_size, 2) / head_size)
    if kind == "default":
        return frequencies
    kept = 0.0
    if kind == "llama3":  # a pair that made many turns in training keeps its frequency
        turns = positive(rope, "original_max_position_embeddings") * frequencies / (2 * math.pi)
        low, high = positive(rope, "low_freq_factor"), positive(rope, "high_freq_factor")
        kept = np.clip((turns - low) / (high - low), 0, 1)
    factor = rope["factor"] if isinstance(rope["factor"], np.ndarray) else positive(rope, "factor")
    frequencies *= kept + (1 - kept) / factor
    return frequencies


class Architecture:
    def __init__(self, config: Mapping[str, Any]) -> None:
        self.config, self.kind = config, config.get("model_type")
        if self.kind not in MODEL_TYPES:
            raise ModelError(f"it is a {self.kind} model; this example runs {', '.join(MODEL_TYPES)}")
        if config.get("hidden_act", "silu") != "silu":
            raise ModelError(f"its activation is {config['hidden_act']}; this example has only silu")
        self.layers = positive(config, "num_hidden_layers", kind=int)
        self.heads = positive(config, "num_attention_heads", kind=int)
        self.kv_heads = positive(config, "num_key_value_heads", self.heads, int)
        if config.get("head_dim") is None:
            self.head_size = positive(config, "hidden_size", kind=int) // self.heads
        else:
            self.head_size = positive(config, "head_dim", kind=int)
        self.context = positive(config, "max_position_embeddings", 1 << 30, int)
        self.eps, self.frequencies = positive(config, "rms_norm_eps"), rope_frequencies(config, self.head_size)
        self.interleaved = config.get("interleaved_pairs", False)
        self.head_norms = self.kind in ("qwen3", "qwen3_moe")
        self.experts = config.get("num_experts") or config.get("num_local_experts") or 0
        self.experts_per_token = positive(config, "num_experts_per_tok", kind=int) if self.experts else 0
        self.renormalized = self.kind == "mixtral" or config.get("norm_topk_prob", False)
        #: The names of the MLP, and of its gate, up and down projections.
        self.mlp, self.projections = "mlp", ("gate_proj", "up_proj", "down_proj")
        if self.kind == "mixtral":
            self.mlp, self.projections = "block_sparse_moe", ("w1", "w3", "w2")

    def window(self, layer: int) -> int | None:
        """How many tokens a layer's attention sees, if not all."""
        config = self.config
        size: int | None = config.get("sliding_window", None if self.kind == "mixtral" else 4096)
        if self.kind in ("mistral", "mixtral"):
            return size
        if self.kind == "llama" or not config.get("use_sliding_window"):
            return None
        if config.get("layer_types"):
            return size if config["layer_types"][layer] == "sliding_attention" else None
        return size if self.kind == "qwen3_moe" or layer >= config.get("max_window_layers", 28) else None

    def has_experts(self, layer: int) -> bool:
        dense = layer in (self.config.get("mlp_only_layers") or ())
        return bool(self.experts) and not dense and (layer + 1) % self.config.get("decoder_sparse_step", 1) == 0

    def check_names(self, names: Collection[str]) -> None:
        """Refuses a weight that would go unused, or that is missing."""
        config, known = self.config, set(names)
        needed = ["model.embed_tokens.weight", "model.norm.weight"]
        optional: list[str] = []
        (optional if config.get("tie_word_embeddings", True) else needed).append("lm_head.weight")

        def linear(name: str, has_bias: Any) -> None:
            needed.append(f"{name}.weight")
            (needed if has_bias else optional).append(f"{name}.bias")  # GPTQ adds biases of its own

        for n in range(self.layers):
            layer, mlp = f"model.layers.{n}", f"model.layers.{n}.{self.mlp}"
            needed += [f"{layer}.{each}_layernorm.weight" for each in ("input", "post_attention")]
            needed += [f"{layer}.self_attn.{each}_norm.weight" for each in "qk" if self.head_norms]
            for each in "qkvo":
                biased = each != "o" if self.kind == "qwen2" else config.get("attention_bias")
                linear(f"{layer}.self_attn.{each}_proj", biased)
            for each in self.projections:
                if not self.has_experts(n):
                    linear(f"{mlp}.{each}", config.get("mlp_bias"))
                elif f"{mlp}.experts.{each}.weight" in known:  # all in one tensor, as in GGUF
                    needed.append(f"{mlp}.experts.{each}.weight")
                else:
                    needed += [f"{mlp}.experts.{e}.{each}.weight" for e in range(self.experts)]
            needed += [f"{mlp}.gate.weight"] * self.has_experts(n)
        unused = [name for name in known.difference(needed, optional) if not NOT_WEIGHTS.fullmatch(name)]
        for found, problem in ((unused, "this example would not use its"), (set(needed) - known, "it lacks the")):
            if found:
                more = f", and {len(found) - 1} more" * (len(found) > 1)
                raise ModelError(f"{problem} tensor {min(found)!r}{more}")
