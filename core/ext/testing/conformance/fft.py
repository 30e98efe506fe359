"""The backend's FFT against NumPy's in double precision. A backend that registers none skips these."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

import ext
from ext import Device, DType, fft
from ext.testing.capabilities import NO_FFT
from ext.testing.checks import assert_close
from ext.testing.conformance.common import put, require, same, sample
from ext.testing.suite import case_over, needs


def needs_fft(device: Device) -> None:
    """Skip unless the backend has registered one."""
    needs(device, NO_FFT)


def _case_over(items: Any) -> Callable[[Callable[..., None]], Any]:
    def add(check: Callable[..., None]) -> Any:
        @functools.wraps(check)
        def guarded(device: Device, *parts: Any) -> None:
            needs_fft(device)
            check(device, *parts)

        return case_over(items)(guarded)

    return add


def accurate(found: ext.DispatchTensor, expected: Any) -> None:
    """Require a relative error within what the documentation promises."""
    require(found.shape == expected.shape, f"the result has shape {found.shape}, and should have {expected.shape}")
    error = float(np.linalg.norm(found.numpy() - expected) / np.linalg.norm(expected))
    require(error <= (2e-6 if found.dtype in (ext.float32, ext.complex64) else 1e-14), f"the relative error is {error}")


@_case_over([*((ext.complex64, n) for n in (1, 14, 429, 1024, 97, 1 << 15, 20011)), (ext.complex128, 60)])
def any_length_goes_there_and_back(device: Device, dtype: DType, n: int) -> None:
    x = sample((3, n), dtype)
    accurate(fft.fft(put(device, x)), np.fft.fft(x.astype(complex)))
    accurate(fft.ifft(put(device, x), norm="ortho"), np.fft.ifft(x.astype(complex), norm="ortho"))


@_case_over([12, 19])
def a_real_inverse_ignores_what_a_real_signal_cannot_have(device: Device, n: int) -> None:
    x, half = sample((2, n)), sample((2, n // 2 + 1), ext.complex64)
    accurate(fft.rfft(signal := put(device, x)), np.fft.rfft(x.astype(float)))
    same(signal, x, "the input")
    half[:, 0] += 100j
    given = put(device, half)
    accurate(fft.irfft(given, n), np.fft.irfft(half.astype(complex), n))
    same(given, half, "the input")


@_case_over([()])
def several_axes_of_any_strides_leave_the_input_alone(device: Device) -> None:
    x = sample((3, 1, 4, 9))
    view = put(device, x)[::-1, :, :, 1:].mT
    spectrum = fft.rfftn(view, axes=(3, 2))
    expected = np.fft.rfftn(x[::-1, :, :, 1:].mT.astype(float), axes=(3, 2))
    accurate(fft.irfftn(spectrum, axes=(3, 2)), x[::-1, :, :, 1:].mT)
    accurate(spectrum, expected)
    accurate(fft.fft2(spectrum, (4, 4)), np.fft.fft2(expected, (4, 4)))
    require(fft.rfft(put(device, np.zeros((0, 2, 16), "f"))).shape == (0, 2, 9), "an empty batch lost its shape")


@_case_over([()])
def a_convolution_is_numpys(device: Device) -> None:
    x, h = sample((3, 40)), sample(9, seed=1)
    assert_close(fft.convolve(put(device, x), put(device, h)), [np.convolve(row, h) for row in x])
    z, filters = sample((2, 48), ext.complex64), sample((2, 48), ext.complex64, 1)
    circular = fft.convolve(put(device, z), put(device, filters), "circular")
    accurate(circular, np.fft.ifft(np.fft.fft(z.astype(complex)) * np.fft.fft(filters.astype(complex))))
