"""Prepares half a spectrum for a library whose real inverse expects it to be Hermitian."""

from __future__ import annotations

import math

from ext import lang as kl
from ext.dispatch.tensor import DispatchTensor
from ext.kernels.sizing import fresh, viewed
from ext.lang.recording import replayed


@kl.kernel
def _symmetrise(x: kl.In, out: kl.Out, n: int, scale: float) -> None:
    b, i, j, k = [kl.global_id(axis) for axis in range(4)]
    point = x[b, i, j, k]
    if k == 0 or 2 * k == n:
        mirrored = x[b, -i % x.shape[1], -j % x.shape[2], k]
        own = (2 * i % x.shape[1] == 0) & (2 * j % x.shape[2] == 0)
        point = complex(point.real / 2 + mirrored.real / 2, kl.where(own, 0, point.imag / 2 - mirrored.imag / 2))
    out[b, i, j, k] = point * scale


@replayed
def hermitian(x: DispatchTensor, lengths: tuple[int, ...], scale: float) -> DispatchTensor:
    """A scaled copy of a contiguous tensor, made Hermitian for real signals of these (up to three) last lengths."""
    shape = (math.prod(x.shape[: -len(lengths)]), *[1] * (3 - len(lengths)), *x.shape[-len(lengths) :])
    out = fresh(x, x.shape)
    _symmetrise.launch(viewed(x, shape), viewed(out, shape), lengths[-1], scale, threads=shape)
    return out
