"""Fourier transforms as in `numpy.fft`, on any device and with gradients, and the contract for their backends."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from ext.cache.imports import imported
from ext.fft.capability import Capability, Portable, register
from ext.fft.plans import PlanCache, Plans
from ext.fft.spec import Spec
from ext.suggestions import MissingName

if TYPE_CHECKING:
    from ext.fft.convolution import convolve
    from ext.fft.executor import Executor, scipy_backend
    from ext.fft.frequencies import fftfreq, fftshift, ifftshift, rfftfreq
    from ext.fft.short_time import istft, stft
    from ext.fft.transforms import (
        fft,
        fft2,
        fftn,
        hfft,
        hfft2,
        hfftn,
        ifft,
        ifft2,
        ifftn,
        ihfft,
        ihfft2,
        ihfftn,
        irfft,
        irfft2,
        irfftn,
        rfft,
        rfft2,
        rfftn,
    )  # fmt: skip

__all__ = [
    "fft", "ifft", "rfft", "irfft", "hfft", "ihfft",
    "fft2", "ifft2", "rfft2", "irfft2", "hfft2", "ihfft2",
    "fftn", "ifftn", "rfftn", "irfftn", "hfftn", "ihfftn",
    "fftfreq", "rfftfreq", "fftshift", "ifftshift",
    "convolve", "stft", "istft",
    "Executor", "PlanCache", "scipy_backend",
    "Capability", "Plans", "Portable", "Spec", "register",
]  # fmt: skip


def _load(name: str) -> Any:
    # Plugins register as a process starts, which should not wait for transforms that it may never use.
    for home in ("transforms", "frequencies", "convolution", "short_time", "executor") if name in __all__ else ():
        if name in vars(module := imported(f"{__name__}.{home}")):
            return globals().setdefault(name, getattr(module, name))
    raise MissingName(__name__, name)


if not TYPE_CHECKING:
    __getattr__ = _load


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
