"""A GPT made of `ext.nn` ops, and a step of AdamW, for `train_gpt.py`."""

from __future__ import annotations

import math
import typing
from typing import Any, NamedTuple

import numpy as np

import ext
from ext import DispatchTensor, nn
from ext import lang as kl

Weights = dict[str, DispatchTensor]

BETAS, EPS, WEIGHT_DECAY = (0.9, 0.99), 1e-8, 0.1


class Config(NamedTuple):
    vocabulary: int
    context: int
    width: int
    layers: int
    heads: int
    #: Of the matmuls and of attention. The weights, the residual stream and the loss stay in float32.
    dtype: ext.DType = ext.float32


def initial_weights(config: Config, rng: np.random.Generator, device: ext.Device) -> Weights:
    """They are drawn on the host, so a seed gives the same model on every device."""
    width = config.width

    def normal(rows: int, columns: int, deviation: float = 0.02) -> Any:
        return rng.normal(0, deviation, (rows, columns))

    arrays = {"embedding": normal(config.vocabulary, width), "norm": np.ones(width)}
    for n in range(config.layers):
        residual = 0.02 / math.sqrt(2 * config.layers)  # so that the sum over all layers keeps its scale
        arrays |= {
            f"{n}.attention_norm": np.ones(width),
            f"{n}.qkv": normal(3 * width, width),
            f"{n}.output": normal(width, width, residual),
            f"{n}.mlp_norm": np.ones(width),
            f"{n}.up": normal(4 * width, width),
            f"{n}.down": normal(width, 4 * width, residual),
        }
    arrays["positions"] = normal(config.context, width)
    return {name: ext.asarray(array, dtype=ext.float32, device=device) for name, array in arrays.items()}


@kl.elementwise
def gelu(x: Any) -> Any:
    """The usual tanh approximation."""
    return x * (1 + kl.tanh(0.7978845608028654 * (x + 0.044715 * x * x * x))) / 2


def logits(weights: Weights, tokens: DispatchTensor, config: Config) -> DispatchTensor:
    """The scores [b, t, vocabulary] of the token that follows each of `tokens` [b, t]."""
    b, t = tokens.shape

    def linear(x: DispatchTensor, name: str) -> DispatchTensor:
        return nn.linear(*(ext.astype(each, config.dtype, copy=False) for each in (x, weights[name])))

    x = ext.reshape(nn.embedding(tokens, weights["embedding"]) + weights["positions"][:t], (b * t, -1))
    for n in range(config.layers):
        qkv = linear(nn.layer_norm(x, weights[f"{n}.attention_norm"]), f"{n}.qkv")
        q, k, v = ext.unstack(ext.reshape(qkv, (b, t, 3, config.heads, -1)), axis=2)
        x = x + linear(ext.reshape(nn.attention(q, k, v, causal=True), x.shape), f"{n}.output")
        x = x + linear(gelu(linear(nn.layer_norm(x, weights[f"{n}.mlp_norm"]), f"{n}.up")), f"{n}.down")
    scores = linear(nn.layer_norm(x, weights["norm"]), "embedding")
    return ext.reshape(ext.astype(scores, ext.float32, copy=False), (b, t, -1))


def loss(weights: Weights, windows: DispatchTensor, config: Config) -> DispatchTensor:
    """The mean cross-entropy of each token of `windows` [b, t + 1], given those before it."""
    return nn.cross_entropy(logits(weights, windows[:, :-1], config), windows[:, 1:])


@kl.elementwise
def adamw(
    weight: float, mean: float, square: float, gradient: float, rate: float, step: float, decay: float
) -> tuple[float, float, float]:
    mean = BETAS[0] * mean + (1 - BETAS[0]) * gradient
    square = BETAS[1] * square + (1 - BETAS[1]) * gradient * gradient
    change = mean / (1 - BETAS[0] ** step) / (kl.sqrt(square / (1 - BETAS[1] ** step)) + EPS)
    return weight - rate * (change + decay * weight), mean, square


class Trainer:
    """Weights, and AdamW's state for them."""

    def __init__(self, weights: Weights, config: Config) -> None:
        self.weights, self.config = weights, config
        self.moments = {name: (ext.zeros_like(each), ext.zeros_like(each)) for name, each in weights.items()}
        self.count = ext.zeros((), device=weights["norm"].device)

    @ext.jit
    def step(self, windows: DispatchTensor, rate: DispatchTensor) -> DispatchTensor:
        """Train in place, and give the loss. The rate and the count are tensors, so one trace serves every step."""
        value, gradients = ext.value_and_grad(loss)(self.weights, windows, self.config)
        self.count[...] += 1
        for name, weight in self.weights.items():
            (mean, square), decay = self.moments[name], WEIGHT_DECAY if weight.ndim == 2 else 0.0
            weight[...], mean[...], square[...] = adamw(weight, mean, square, gradients[name], rate, self.count, decay)
        return typing.cast(DispatchTensor, value)
