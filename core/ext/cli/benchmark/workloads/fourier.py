"""Fourier transforms, on lengths whose only factors are 2, 3 and 5."""

from __future__ import annotations

import math
from functools import partial
from typing import Any

import ext
from ext import DType
from ext.cli.benchmark.inputs import SINGLE, Draw
from ext.cli.benchmark.workloads.table import Arguments, work


def _signals(dtype: DType, axes: int = 1, halved: bool = False) -> Arguments:
    def draw(d: Draw) -> tuple[Any, ...]:
        most = min(d.size(dtype) ** (1 / axes), 16384)
        smooth = [n for n in range(8, max(int(most), 16) + 1, 2) if 30**14 % n == 0]
        lengths = [d.choice(smooth) for _ in range(axes)]
        lengths[-1] = lengths[-1] // 2 + 1 if halved else lengths[-1]
        return (
            d.like(
                (max(d.size(dtype) // math.prod(lengths), 1), *lengths), dtype, form="hollow" if halved else "dense"
            ),
        )

    return draw


def _window(t: Any, x: Any) -> Any:
    return t.hann_window(256, device=x.device)


def _torch_convolve(t: Any, x: Any, h: Any) -> Any:
    n = x.shape[-1] + h.shape[-1] - 1
    padded = 1 << (n - 1).bit_length()
    return t.fft.irfft(t.fft.rfft(x, padded) * t.fft.rfft(h, padded), padded)[..., :n]


family = partial(work, "fft")
family("fft.fft, fft.ifft", _signals(ext.complex64))
family("fft.rfft, fft.ihfft", _signals(ext.float32))
family("fft.fft2, fft.ifft2, fft.fftn, fft.ifftn", _signals(ext.complex64, 2))
family("fft.rfft2, fft.rfftn", _signals(ext.float32, 2))
family("fft.ihfft2, fft.ihfftn", _signals(ext.float32, 2), numpy=None)
family("fft.irfft, fft.hfft", _signals(ext.complex64, halved=True))
family("fft.irfft2, fft.irfftn", _signals(ext.complex64, 2, halved=True))
family("fft.hfft2, fft.hfftn", _signals(ext.complex64, 2, halved=True), numpy=None)
family(
    "fft.convolve",
    lambda d: (d.rows(256, 16384, SINGLE), d.like((d.extent(16, 256),), ext.float32)),
    torch=_torch_convolve,
    numpy=_torch_convolve,
)
family(
    "fft.stft",
    lambda d: (d.like((4, max(d.size(ext.float32) // 16, 512)), ext.float32),),
    lambda xp, x: xp.fft.stft(x, 256, 64),
    torch=lambda t, x: t.stft(x, 256, 64, window=_window(t, x), return_complex=True),
    numpy=None,
)
family(
    "fft.istft",
    lambda d: (d.like((4, max(d.size(ext.complex64) // 512, 8), 129), ext.complex64, form="hollow"),),
    lambda xp, x: xp.fft.istft(x.mT, 256, 64),
    torch=lambda t, x: t.istft(x.mT, 256, 64, window=_window(t, x)),
    numpy=None,
)
