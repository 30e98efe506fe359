"""Activations, softmax, norms, pooling and the other layers."""

from __future__ import annotations

from functools import partial
from typing import Any

import ext
from ext.cli.benchmark.inputs import LAYERS, SINGLE, Draw
from ext.cli.benchmark.workloads.common import (
    along,
    key_for,
    one,
)
from ext.cli.benchmark.workloads.table import Arguments, work


def _numpy_log_softmax(np: Any, x: Any, axis: int = -1) -> Any:
    shifted = x - x.max(axis, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(axis, keepdims=True))


def _numpy_softmax(np: Any, x: Any, axis: int) -> Any:
    powers = np.exp(x - x.max(axis, keepdims=True))
    return powers / powers.sum(axis, keepdims=True)


def _scores(d: Draw) -> tuple[Any, ...]:
    return d.choice([(d.rows(8, 4096), -1), (d.rows(4096, 260_000), -1), tuple(along(LAYERS)(d))])


def _labelled(d: Draw) -> tuple[Any, ...]:
    x = d.choice([d.rows(10, 4096), d.rows(4096, 260_000)])
    return x, d.indices(x.shape[:1], x.shape[1])


def _normed(count: int) -> Arguments:
    return lambda d: (x := d.rows(64, 16384), *[d.like(x.shape[1:], x.dtype)] * count)


def _numpy_rms_norm(np: Any, x: Any, weight: Any) -> Any:
    return x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-6) * weight


def _rotated(d: Draw) -> tuple[Any, ...]:
    dtype, heads, width = d.dtype(LAYERS), d.extent(2, 32), d.choice([64, 128])
    tokens = max(d.size(dtype) // (heads * width), 1)
    return d.like((tokens, heads, width), dtype), d.indices((tokens,), 512)


def _torch_rope(t: Any, x: Any, positions: Any) -> Any:
    half = x.shape[-1] // 2
    angles = positions[:, None, None] * 1e4 ** (-t.arange(half, device=x.device) / half)
    cos, sin, a, b = angles.cos().to(x.dtype), angles.sin().to(x.dtype), x[..., :half], x[..., half:]
    return t.cat([a * cos - b * sin, b * cos + a * sin], -1)


family = partial(work, "softmax", gradient=True)
family("nn.softmax", _scores, torch="softmax", numpy=_numpy_softmax)
family("nn.log_softmax", _scores, torch="log_softmax", numpy=_numpy_log_softmax)
family(
    "nn.cross_entropy",
    _labelled,
    torch="nn.functional.cross_entropy",
    numpy=lambda np, x, labels: -np.take_along_axis(_numpy_log_softmax(np, x), labels[:, None], 1).mean(),
)

family = partial(work, "layers", gradient=True)
family(
    "nn.rms_norm",
    _normed(1),
    torch=lambda t, x, w: t.nn.functional.rms_norm(x, w.shape, w, 1e-6),
    numpy=_numpy_rms_norm,
)
family(
    "nn.layer_norm",
    _normed(2),
    torch=lambda t, x, w, b: t.layer_norm(x, w.shape, w, b),
    numpy=lambda np, x, w, b: _numpy_rms_norm(np, x - x.mean(-1, keepdims=True), w) + b,
)
family("nn.rope", _rotated, torch=_torch_rope, numpy=None)


def _images(axes: int, *options: Any) -> Arguments:
    """[batch, channels, *space]."""

    def draw(d: Draw) -> tuple[Any, ...]:
        dtype, channels = d.dtype(LAYERS if axes < 3 else SINGLE), 4 * d.extent(1, 64)
        side = max(d.extent(4, min((d.size(dtype) / channels) ** (1 / axes), 5e4 ** (1 / axes))), 4)
        return d.like((max(d.size(dtype) // (channels * side**axes), 2), channels, *[side] * axes), dtype), *options

    return draw


def _functional(name: str) -> str:
    return f"nn.functional.{name}"


def _torch_adamw(t: Any, x: Any, grad: Any) -> Any:
    x, steps = x.clone(), t.ones((), device=x.device)
    options = {"lr": 1e-3, "beta1": 0.9, "beta2": 0.999, "weight_decay": 0.01, "eps": 1e-8}
    t._fused_adamw_(
        [x], [grad], [t.zeros_like(x)], [t.zeros_like(x)], [], [steps], amsgrad=False, maximize=False, **options
    )
    return x


for name in ("relu", "sigmoid", "silu", "gelu"):
    work("elementwise", f"nn.{name}", one(LAYERS), torch=_functional(name), numpy=None, gradient=True)
work("elementwise", "nn.erf", one(), torch="erf", numpy=None)
family = partial(work, "layers", numpy=None, gradient=True)
for axes in (1, 2, 3):
    family(f"nn.avg_pool{axes}d", _images(axes, 2), torch=_functional(f"avg_pool{axes}d"))
    family(f"nn.max_pool{axes}d", _images(axes, 3, 2, 1), torch=_functional(f"max_pool{axes}d"))
family(
    "nn.batch_norm",
    _images(2),
    lambda xp, x: xp.nn.batch_norm(x, training=True),
    torch=lambda t, x: t.nn.functional.batch_norm(x, None, None, training=True),
)
family("nn.group_norm", _images(2, 4), torch=_functional("group_norm"))
family(
    "nn.pad",
    _images(2),
    lambda xp, x: xp.nn.pad(x, ((0, 0), (0, 0), (1, 2), (1, 2))),
    torch=lambda t, x: t.nn.functional.pad(x, (1, 2, 1, 2)),
)
family(
    "nn.dropout",
    one(LAYERS),
    lambda xp, x: xp.nn.dropout(x, 0.25, key_for(x)),
    torch=lambda t, x: t.dropout(x, 0.25, True),
    check="moments",
)
family(
    "nn.adamw",
    lambda d: (x := d.rows(64, 8192, SINGLE), x),
    lambda xp, x, grad: xp.nn.adamw(x, grad)[0],
    torch=_torch_adamw,
    gradient=False,
)


def _torch_round_trip(t: Any, w: Any) -> Any:
    blocks = w.reshape(len(w), -1, 32)
    scales = blocks.abs().amax(-1, keepdim=True) / 127
    return ((blocks / scales).round().to(t.int8) * scales).reshape(w.shape)


for name in ("quant.quantize", "quant.dequantize"):
    work(
        "layers",
        f"{name} and back",
        lambda d: (d.like((max(d.size(ext.float32) // 1024, 1), 1024), ext.float32),),
        lambda xp, w: xp.quant.dequantize(xp.quant.quantize(w, "int8", block=32)),
        torch=_torch_round_trip,
        numpy=None,
        check="moments",
    )
