"""A decoder of the Llama family with a paged KV cache, made of `ext.nn` ops and two small kernels.

Its weights have Hugging Face's names.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from llama_config import Architecture, ModelError

import ext
from ext import DispatchTensor, nn
from ext import lang as kl

PAGE = 16  # tokens


@kl.elementwise
def swiglu(gate: Any, up: Any) -> Any:
    return gate / (1 + kl.exp(-gate)) * up


def gated(both: DispatchTensor) -> DispatchTensor:
    half = both.shape[1] // 2
    product: DispatchTensor = swiglu(both[:, :half], both[:, half:])
    return product


@kl.block
def rotate_and_cache(
    qk: kl.In,
    v: kl.In,
    positions: kl.In,
    frequencies: kl.In,
    table: kl.In,
    q: kl.Out,
    keys: kl.InOut,
    values: kl.InOut,
    interleaved: kl.Const[bool],
) -> None:
    """`nn.rope` and both `nn.paged_write`s in one launch, for one token of each sequence."""
    heads, pairs = q.shape[2], frequencies.shape[0]
    for b, h, i in kl.grid(range(qk.shape[0]), range(qk.shape[2]), kl.tiles(pairs, size=64)):
        position = positions[b, 0]
        first, second = (2 * i.index, 2 * i.index + 1) if interleaved else (i.index, i.index + pairs)
        angle, x, y = position * frequencies[i], qk[b, 0, h, first], qk[b, 0, h, second]
        turned = x * kl.cos(angle) - y * kl.sin(angle), y * kl.cos(angle) + x * kl.sin(angle)
        if h < heads:
            q[b, 0, h, first], q[b, 0, h, second] = turned
        else:
            page, slot, kv = table[b, position // PAGE], position % PAGE, h - heads
            plain = v[b, 0, kv, first], v[b, 0, kv, second]
            keys[page, slot, kv, first], keys[page, slot, kv, second] = turned
            values[page, slot, kv, first], values[page, slot, kv, second] = plain


class Matrix(NamedTuple):
    """Weights [out, in] or [experts, out, in], and the order of their inputs if GPTQ has changed it."""

    w: DispatchTensor
    columns: DispatchTensor | None = None
    #: The scheme to which inputs are quantized on the fly, if any.
    activations: str | None = None

    @classmethod
    def of(cls, w: DispatchTensor, activations: str | None) -> Matrix:
        if w.kind != "quantized":
            return cls(w)
        w, columns = ext.quant.sort_columns(w) if "groups" in w.parts else (w, None)
        return cls(w, columns, activations)

    def __call__(self, x: DispatchTensor, experts: DispatchTensor | None = None) -> DispatchTensor:
        x = x if self.columns is None else ext.take(x, self.columns, axis=1)
        if experts is not None:
            return nn.routed_linear(x, self.w, experts)
        return nn.linear(ext.quant.quantize(x, self.activations) if self.activations else x, self.w)


class Linear(NamedTuple):
    """Projections of one input, side by side."""

    matrices: list[Matrix]
    bias: DispatchTensor | None = None

    def __call__(self, x: DispatchTensor, experts: DispatchTensor | None = None) -> DispatchTensor:
        found = [matrix(x, experts) for matrix in self.matrices]
        y = ext.concat(found, axis=1) if len(found) > 1 else found[0]
        return y if self.bias is None else y + self.bias


class Layer(NamedTuple):
    attention_norm: DispatchTensor
    qkv: Linear
    #: A row for each head of the queries and the keys.
    head_norms: DispatchTensor | None
    window: int | None
    output: Linear
    mlp_norm: DispatchTensor
    router: Linear | None
    gate_up: Linear
    down: Linear


class Cache(NamedTuple):
    """A page table with a row for each sequence, and a pool of keys and one of values for each layer."""

    table: DispatchTensor
    pools: list[tuple[DispatchTensor, DispatchTensor]]

    def of_sequence(self, row: int) -> Cache:
        return Cache(self.table[row : row + 1], self.pools)


class Loader(NamedTuple):
    """Reads weights in the form in which the decoder uses them."""

    architecture: Architecture
    weights: Mapping[str, DispatchTensor]
    scheme: str | None
    dtype: ext.DType
    search: bool
    activations: str | None

    def matrix(self, name: str) -> DispatchTensor:
        if f"{name}.weight" in self.weights:
            return self.weights[f"{name}.weight"]
        stack, _, projection = name.rpartition(".")
        each = [self.weights[f"{stack}.{e}.{projection}.weight"][None] for e in range(self.architecture.experts)]
        return ext.concat(each)

    def converted(self, w: DispatchTensor) -> DispatchTensor:
        if w.kind != "quantized" and self.scheme:
            w = ext.quant.quantize(w, self.scheme, search=self.search)
        return w if w.kind != "quantized" and self.dtype is ext.float32 else ext.asarray(w, dtype=self.dtype)

    def linear(self, *names: str, widths: Sequence[int] = ()) -> Linear:
        """Neighbouring matrices are stacked, so that one launch does them all, unless their schemes differ."""
        found = [self.matrix(name) for name in names]
        for name, w, width in zip(names, found, widths):
            if w.shape[0] != width:
                raise ModelError(f"its {name} has {w.shape[0]} outputs, and its heads need {width}")
        matrices, bias = found[:1], None
        for w in found[1:]:
            try:
                matrices[-1] = ext.concat([matrices[-1], w], axis=-2)
            except ext.errors.KindMismatch:
                matrices.append(w)
        if any(f"{name}.bias" in self.weights for name in names):
            zeros = [ext.zeros(w.shape[0], device=w.device) for w in found]
            bias = ext.concat([self.weights.get(f"{name}.bias", zero) for name, zero in zip(names, zeros)])
            bias = ext.astype(bias, self.dtype)
        return Linear([Matrix.of(self.converted(w), self.activations) for w in matrices], bias)

    def layer(self, n: int) -> Layer:
        of, weights, layer = self.architecture, self.weights, f"model.layers.{n}"
        heads, attention, mlp = (of.heads, of.kv_heads, of.kv_heads), f"{layer}.self_attn", f"{layer}.{of.mlp}"
        head_norms = router = None
        if of.head_norms:
            q, k = (weights[f"{attention}.{each}_norm.weight"] for each in "qk")
            head_norms = ext.astype(ext.stack([q] * of.heads + [k] * of.kv_heads), self.dtype)
        if of.has_experts(n):
            router, mlp = self._replace(scheme=None).linear(f"{mlp}.gate"), f"{mlp}.experts"
        gate, up, down = (f"{mlp}.{each}" for each in of.projections)
        return Layer(
            weights[f"{layer}.input_layernorm.weight"],
            self.linear(*(f"{attention}.{each}_proj" for each in "qkv"), widths=[h * of.head_size for h in heads]),
            head_norms,
            of.window(n),
            self.linear(f"{attention}.o_proj"),
            weights[f"{layer}.post_attention_layernorm.weight"],
            router,
            self.linear(gate, up),
            self.linear(down),
        )


class Llama:
    def __init__(
        self,
        config: Mapping[str, Any],
        weights: Mapping[str, DispatchTensor],
        scheme: str | None = None,
        dtype: ext.DType = ext.float32,
        search: bool = False,
        activations: str | None = None,
    ) -> None:
        """Activations have `dtype`. The weights stay as the file has them, but `scheme` quantizes the dense ones.

        `activations` quantizes the inputs of quantized matrices too. The KV cache then has 16 bits at most.
        """
        self.architecture, self.dtype = Architecture(config), dtype
        self.cache_dtype = ext.float16 if activations and dtype is ext.float32 else dtype
        self.architecture.check_names(weights)
        loader = Loader(self.architecture, weights, scheme, dtype, search, activations)
        # The vocabulary's matrices suffer most from few bits, so they keep eight.
        wide = loader._replace(scheme=scheme and ("Q8_0" if scheme.isupper() else "int8"), search=False)
        self.embedding = wide.converted(wide.matrix("model.embed_tokens"))
        head = wide.converted(wide.matrix("lm_head")) if "lm_head.weight" in weights else self.embedding
        self.head = Matrix.of(head, activations)
        self.layers = [loader.layer(n) for n in range(self.architecture.layers)]
        self.norm = weights["model.norm.weight"]
        self.device = self.norm.device
        self.frequencies = ext.asarray(self.architecture.frequencies, dtype=ext.float32, device=self.device)

    def new_cache(self, tokens: int | Sequence[int], scheme: str | None = None) -> Cache:
        """One pool with room for sequences of these lengths. Their pages lie in no order, as in a server."""
        pages = -(-np.atleast_1d(tokens) // PAGE)
        shape = (int(pages.sum()), PAGE, self.architecture.kv_heads, self.architecture.head_size)

        def pool() -> DispatchTensor:
            dense = ext.zeros(shape, dtype=self.cache_dtype, device=self.device)
            return dense if scheme is None else ext.quant.quantize(dense, scheme)

        table = np.full((len(pages), pages.max()), -1, np.int32)
        table[np.arange(pages.max()) < pages[:, None]] = np.random.default_rng(0).permutation(shape[0])
        return Cache(ext.asarray(table, device=self.device), [(pool(), pool()) for _ in self.layers])

    def hidden(self, tokens: DispatchTensor, positions: DispatchTensor, cache: Cache) -> DispatchTensor:
        """The last layer's normalised output [b * t, size], for the next t tokens of b sequences at `positions`."""
        of, lengths = self.architecture, positions[:, -1] + 1
        rotated = of.heads + of.kv_heads
        x = ext.astype(nn.embedding(ext.reshape(tokens, (-1,)), self.embedding), self.dtype, copy=False)
        for layer, (keys, values) in zip(self.layers, cache.pools):
            qkv = layer.qkv(nn.rms_norm(x, layer.attention_norm, eps=of.eps))
            qkv = ext.reshape(qkv, (*positions.shape, -1, of.head_size))
            qk = qkv[:, :, :rotated]
            if layer.head_norms is not None:
                qk = nn.rms_norm(qk, eps=of.eps) * layer.head_norms
            q = self.queries(qk, qkv[:, :, rotated:], positions, cache.table, keys, values)
            attended = nn.paged_attention(q, keys, values, cache.table, lengths, window=layer.window)
            x = x + layer.output(ext.reshape(attended, (x.shape[0], -1)))
            x = x + self.mlp(layer, nn.rms_norm(x, layer.mlp_norm, eps=of.eps))
        return nn.rms_norm(x, self.norm, eps=of.eps)

    def queries(
        self,
        qk: DispatchTensor,
        v: DispatchTensor,
        positions: DispatchTensor,
        table: DispatchTensor,
        keys: DispatchTensor,
        values: DispatchTensor,
    ) -> DispatchTensor:
        """The rotated queries. The rotated keys go to the cache, with the values."""
        heads, interleaved = self.architecture.heads, self.architecture.interleaved
        if positions.shape[1] == 1 and keys.kind != "quantized":  # a launch then costs more than its work
            q = ext.empty((*positions.shape, heads, qk.shape[3]), dtype=qk.dtype, device=qk.device)
            rotate_and_cache.launch(qk, v, positions, self.frequencies, table, q, keys, values, interleaved)
            return q
        qk = nn.rope(qk, positions, frequencies=self.frequencies, interleaved=interleaved)
        nn.paged_write(keys, table, positions, qk[:, :, heads:])
        nn.paged_write(values, table, positions, v)
        return qk[:, :, :heads]

    def mlp(self, layer: Layer, x: DispatchTensor) -> DispatchTensor:
        if layer.router is None:
            return layer.down(gated(layer.gate_up(x)))
        (rows, size), k = x.shape, self.architecture.experts_per_token
        gates, experts = ext.top_k(nn.softmax(ext.astype(layer.router(x), ext.float32, copy=False)), k)
        if self.architecture.renormalized:
            gates = gates / ext.sum(gates, axis=1, keepdims=True)
        experts = ext.reshape(experts, (-1,))
        copies = ext.reshape(ext.broadcast_to(x[:, None], (rows, k, size)), (-1, size))
        y = ext.reshape(layer.down(gated(layer.gate_up(copies, experts)), experts), (rows, k, size))
        return ext.astype(ext.sum(y * gates[:, :, None], axis=1), x.dtype, copy=False)

    def logits(self, tokens: Sequence[int], start: int, cache: Cache, last: int | None = None) -> DispatchTensor:
        """The scores of what follows each of these tokens, the first of which is at `start`; or only the `last` few."""
        ids = ext.asarray(np.array(tokens, np.int32), device=self.device)
        positions = ext.asarray(np.arange(start, start + len(tokens), dtype=np.int32)[None], device=self.device)
        return self.head(self.hidden(ids, positions, cache)[-(last or len(tokens)) :])
