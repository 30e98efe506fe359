"""Rotary position embeddings."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from ext import dtypes, ops
from ext import lang as kl
from ext.autodiff.rules import backward
from ext.dispatch.declare import extension, implements
from ext.dispatch.table import KERNELS
from ext.dispatch.tensor import DispatchTensor, FloatTensor, IntTensor
from ext.errors import InvalidArgument, ShapeError
from ext.lang.recording import replayed
from ext.nn.common import require_real, shaped
from ext.ops import checks

_HEADS = 4  # heads that share one thread's sine and cosine


@extension(autodiff=True, name="ext.nn")
class _Rotary:
    @staticmethod
    def rope(
        x: FloatTensor,
        positions: IntTensor,
        *,
        base: float = 10000.0,
        interleaved: bool = False,
        frequencies: FloatTensor | None = None,
    ) -> FloatTensor:
        """Rotate pair i of each head of x [..., heads, d] by `position * base^(-2i/d)`.

        `positions` broadcasts to [...].

        A pair is (i, i + d/2) as in Llama and GPT-NeoX, or if `interleaved` (2i, 2i + 1) as in GPT-J and GGUF files.
        `frequencies` [r] replaces the powers of `base`, and only the first 2r values are then rotated.

        >>> ext.nn.rope(ext.asarray([[[1.0, 0.0]]]), ext.asarray([1])).tolist()  # cos(1), sin(1)
        [[[0.5403, 0.8415]]]
        """
        raise NotImplementedError


rope = _Rotary.rope


@kl.kernel
def _rotate(x: kl.In, positions: kl.In, frequencies: kl.In, out: kl.Out, interleaved: kl.Const[bool]) -> None:
    token, start, i = kl.global_id(0), kl.global_id(1) * _HEADS, kl.global_id(2)
    pairs = frequencies.shape[0]
    real = kl.widened(x.dtype)
    angle = kl.cast(positions[token], real) * kl.cast(kl.load(frequencies, i), real)
    cos, sin = kl.cos(angle), kl.sin(angle)
    first, second = (2 * i, 2 * i + 1) if interleaved else (i, i + pairs)
    heads = [start + k for k in range(_HEADS)]
    if i < pairs:
        given = [(kl.load(x, (token, head, first)), kl.load(x, (token, head, second))) for head in heads]
        for head, (a, b) in zip(heads, given):
            kl.store(out, (token, head, first), a * cos - b * sin)
            kl.store(out, (token, head, second), b * cos + a * sin)
    else:
        for head in heads:
            kl.store(out, (token, head, i + pairs), kl.load(x, (token, head, i + pairs)))


def _powers(x: DispatchTensor, base: float) -> DispatchTensor:
    size, dtype, cache = x.shape[-1], dtypes.widened(dtypes.component(x.dtype)), x.device.engine.cache
    if size % 2:
        raise ShapeError(f"rope: a head of {size} values cannot be cut into pairs; pass frequencies= to rotate a part")
    if not 0 < checks.real("rope", "base", base) < math.inf:
        raise InvalidArgument(f"rope: base={base} must be positive")
    powers = cache.get("rope", (size, base, dtype), DispatchTensor)
    if powers is None:
        powers = ops.asarray(float(base) ** (-np.arange(0, size, 2) / max(size, 1)), dtype=dtype, device=x.device)
        cache.put("rope", (size, base, dtype), powers, powers.size * dtype.itemsize)
    return powers


@implements(rope, KERNELS)
def _rope(
    x: DispatchTensor, positions: DispatchTensor, base: float, interleaved: bool, frequencies: DispatchTensor | None
) -> DispatchTensor:
    given = _powers(x, base) if frequencies is None and x.ndim > 1 else frequencies
    return _rotated(x, positions, given, bool(interleaved))


@replayed
def _rotated(x: DispatchTensor, positions: DispatchTensor, frequencies: Any, interleaved: bool) -> DispatchTensor:
    require_real("rope", x, frequencies)
    lead = x.shape[:-2]
    fits = positions.ndim <= len(lead) and all(n in (1, m) for n, m in zip(positions.shape[::-1], lead[::-1]))
    if x.ndim < 2 or not fits:
        raise ShapeError(f"rope needs x [..., heads, d] and positions [...], got {x.shape} and {positions.shape}")
    if frequencies.ndim != 1 or 2 * frequencies.size > x.shape[-1]:
        raise ShapeError(f"rope: frequencies of shape {frequencies.shape} do not fit heads of {x.shape[-1]} values")
    shape = (math.prod(lead), *x.shape[-2:])
    out = ops.empty(shape, dtype=x.dtype, device=x.device)
    each = shaped(positions if positions.shape == lead else ops.broadcast_to(positions, lead), shape[:1])
    threads = (shape[0], -(-shape[1] // _HEADS), shape[2] - frequencies.size)
    _rotate.launch(shaped(x, shape), each, frequencies, out, interleaved, threads=threads)
    return shaped(out, x.shape)


@backward(rope)
def _rope_backward(
    grad: DispatchTensor, positions: DispatchTensor, base: float, interleaved: bool, frequencies: DispatchTensor | None
) -> dict[str, Any]:
    backwards = -(_powers(grad, base) if frequencies is None else frequencies)
    return {"x": rope(grad, positions, interleaved=interleaved, frequencies=backwards)}
