"""A Llama-style decoder with a paged cache, made of `ext.nn` ops. It reads checkpoints as Hugging Face stores them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

import ext
from ext import DispatchTensor, nn
from ext import lang as kl

PAGE = 16  # tokens


class ModelError(Exception):
    """The checkpoint is not one that this decoder computes correctly."""


@kl.elementwise
def swiglu(gate: Any, up: Any) -> Any:
    return gate / (1 + kl.exp(-gate)) * up


class Layer(NamedTuple):
    attention_norm: DispatchTensor
    qkv: DispatchTensor
    output: DispatchTensor
    mlp_norm: DispatchTensor
    gate_up: DispatchTensor
    down: DispatchTensor


class Cache(NamedTuple):
    """One sequence's page table, and a pool of keys and one of values for each layer."""

    table: DispatchTensor
    pools: list[tuple[DispatchTensor, DispatchTensor]]


def rope_base(config: Mapping[str, Any]) -> float:
    rope = config.get("rope_parameters") or config.get("rope_scaling") or {}
    if (kind := rope.get("rope_type", rope.get("type", "default"))) != "default":
        raise ModelError(f"it scales its rotary embedding as {kind!r}, which this example does not")
    return float(rope.get("rope_theta", config.get("rope_theta", 10000)))


class Llama:
    def __init__(
        self,
        config: Mapping[str, Any],
        weights: Mapping[str, DispatchTensor],
        scheme: str | None = None,
        dtype: ext.DType = ext.float32,
    ) -> None:
        """Activations have `dtype`. The weights stay as the file has them, unless `scheme` quantizes them."""
        kind = (config.get("model_type"), config.get("hidden_act", "silu"))
        if kind != ("llama", "silu") or config.get("attention_bias") or config.get("mlp_bias"):
            raise ModelError(f"it is a {kind[0]} model with {kind[1]}; this example runs llama with silu and no biases")
        self.heads = config["num_attention_heads"]
        self.kv_heads = config.get("num_key_value_heads") or self.heads
        self.head_size = config.get("head_dim") or config["hidden_size"] // self.heads
        self.eps, self.base, self.dtype = config["rms_norm_eps"], rope_base(config), dtype

        def matrix(*names: str, scheme: str | None = scheme) -> DispatchTensor:
            """Matrices that multiply the same input are stacked, so that one launch does them all."""
            found = [weights[f"{name}.weight"] for name in names]
            stacked = ext.concat(found) if len(found) > 1 else found[0]
            if scheme is None:
                return stacked if dtype is ext.float32 else ext.astype(stacked, dtype, copy=False)
            return ext.asarray(ext.quant.quantize(stacked, scheme), dtype=dtype)

        self.layers = [
            Layer(
                weights[f"{layer}.input_layernorm.weight"],
                matrix(*(f"{layer}.self_attn.{name}_proj" for name in "qkv")),
                matrix(f"{layer}.self_attn.o_proj"),
                weights[f"{layer}.post_attention_layernorm.weight"],
                matrix(f"{layer}.mlp.gate_proj", f"{layer}.mlp.up_proj"),
                matrix(f"{layer}.mlp.down_proj"),
            )
            for layer in (f"model.layers.{n}" for n in range(config["num_hidden_layers"]))
        ]
        self.norm = weights["model.norm.weight"]
        # The vocabulary's matrices suffer most from few bits, so they keep eight.
        self.embedding = matrix("model.embed_tokens", scheme=scheme and "int8")
        self.head = matrix("lm_head", scheme=scheme and "int8") if "lm_head.weight" in weights else self.embedding
        self.device = self.norm.device

    def new_cache(self, tokens: int, scheme: str | None = None) -> Cache:
        """Room for one sequence. Its pages lie in no order, as they would in a server that reuses them."""
        pages = -(-tokens // PAGE)

        def pool() -> DispatchTensor:
            dense = ext.zeros((pages, PAGE, self.kv_heads, self.head_size), dtype=self.dtype, device=self.device)
            return dense if scheme is None else ext.quant.quantize(dense, scheme)

        table = ext.asarray(np.random.default_rng(0).permutation(pages)[None], dtype=ext.int32, device=self.device)
        return Cache(table, [(pool(), pool()) for _ in self.layers])

    def hidden(self, tokens: DispatchTensor, positions: DispatchTensor, cache: Cache) -> DispatchTensor:
        """The last layer's normalised output for the next tokens [t] of the sequence, at `positions` [1, t]."""
        (t,), heads, rotated = tokens.shape, self.heads, self.heads + self.kv_heads
        lengths = positions[:, -1] + 1
        x = ext.astype(nn.embedding(tokens, self.embedding), self.dtype, copy=False)
        for layer, (keys, values) in zip(self.layers, cache.pools):
            qkv = nn.linear(nn.rms_norm(x, layer.attention_norm, eps=self.eps), layer.qkv)
            qkv = ext.reshape(qkv, (1, t, -1, self.head_size))
            qk = nn.rope(qkv[:, :, :rotated], positions, base=self.base)
            nn.paged_write(keys, cache.table, positions, qk[:, :, heads:])
            nn.paged_write(values, cache.table, positions, qkv[:, :, rotated:])
            attended = nn.paged_attention(qk[:, :, :heads], keys, values, cache.table, lengths)
            x = x + nn.linear(ext.reshape(attended, (t, -1)), layer.output)
            both = nn.linear(nn.rms_norm(x, layer.mlp_norm, eps=self.eps), layer.gate_up)
            x = x + nn.linear(swiglu(both[:, : both.shape[1] // 2], both[:, both.shape[1] // 2 :]), layer.down)
        return nn.rms_norm(x, self.norm, eps=self.eps)

    def logits(self, tokens: Sequence[int], start: int, cache: Cache, last: int | None = None) -> DispatchTensor:
        """The scores of what follows each of these tokens, the first of which is at `start`; or only the `last` few."""
        ids = ext.asarray(np.array(tokens, np.int32), device=self.device)
        positions = ext.asarray(np.arange(start, start + len(tokens), dtype=np.int32)[None], device=self.device)
        return nn.linear(self.hidden(ids, positions, cache)[-(last or len(tokens)) :], self.head)
