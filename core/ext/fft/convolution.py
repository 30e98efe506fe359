"""FFT convolution."""

from __future__ import annotations

import math
from typing import Any, Literal

import numpy as np

from ext import dtypes, ops
from ext.dispatch.declare import extension, implements
from ext.dispatch.table import KERNELS
from ext.dispatch.tensor import DispatchTensor, FloatTensor
from ext.errors import InvalidArgument, ShapeError
from ext.fft import planning
from ext.fft import portable as passes
from ext.fft.capability import plans_for
from ext.fft.plans import PlanCache
from ext.fft.requests import Choices, as_float, choices_of, run
from ext.lang.pointwise import broadcast_shapes
from ext.lang.recording import replayed


@extension(autodiff=True, name="ext.fft")
class _Convolution:
    @staticmethod
    def circular(x: FloatTensor, h: FloatTensor, n: int, portable: bool, cache: PlanCache | None) -> FloatTensor:
        """The circular convolution of signals of one dtype, each padded to n points."""
        forward, inverse = ("fft", "ifft") if x.dtype.is_complex else ("rfft", "irfft")
        rest = ((n,), (-1,), None, Choices(cache, portable), None)
        return run(inverse, run(forward, x, *rest) * run(forward, h, *rest), *rest)


@implements(_Convolution.circular, KERNELS)
def _fused(x: DispatchTensor, h: DispatchTensor, n: int, portable: bool, cache: PlanCache | None) -> Any:
    """One fused kernel does the FFT, the product and the inverse, if a signal fits a group.

    A CPU's library is faster.
    """
    device, dtype = x.device, dtypes.complex_of(x.dtype)
    batch = broadcast_shapes("convolve", [x.shape[:-1], h.shape[:-1]])
    rows, fits = math.prod(batch), 0 < n <= planning.capacity(device.properties, dtype)
    if not (fits and rows) or planning.factors_of(n) is None or (device.properties.kind == "cpu" and not portable):
        return NotImplemented
    _, radices, tables = passes.plan_on(device, n, dtype, False, plans_for(x, cache))
    return _through_spectrum(x, h, n, batch, radices, tables["stages0"])


@replayed
def _through_spectrum(
    x: DispatchTensor, h: DispatchTensor, n: int, batch: tuple[int, ...], radices: Any, table: DispatchTensor
) -> DispatchTensor:
    device, dtype, rows, plan = x.device, table.dtype, math.prod(batch), planning.Plan(n, radices, {"stages0": table})

    def columns(signal: DispatchTensor, count: int) -> DispatchTensor:
        spread = signal if count == 1 else ops.broadcast_to(signal, (*batch, signal.shape[-1]))
        return ops.reshape(spread, (count, signal.shape[-1], 1))

    filters = columns(h, 1 if h.size == h.shape[-1] else rows)
    spectra = ops.empty((filters.shape[0], n, 1), dtype=dtype, device=device)
    passes.launch_passes(filters, spectra, plan, scale=1 / n)
    out = ops.empty((rows, n, 1), dtype=x.dtype, device=device)
    passes.launch_passes(columns(x, rows), out, plan, signs=(1.0, -1.0), between=ops.reshape(spectra, (-1, n)))
    return ops.reshape(out, (*batch, n))


def convolve(
    x: Any, h: Any, mode: Literal["full", "same", "valid", "circular"] = "full", cache: PlanCache | None = None
) -> DispatchTensor:
    """Convolve along the last axis, as `numpy.convolve` does, and broadcast over the others.

    A "circular" result is as long as `x`, and `h` may be no longer.

    >>> ext.fft.convolve(ext.asarray([1.0, 2.0, 3.0]), ext.asarray([1.0, 1.0])).tolist()
    [1.0, 3.0, 5.0, 3.0]
    """
    signal, (cache, portable) = as_float("convolve", x), choices_of(cache)
    if not isinstance(h, DispatchTensor):  # host data takes the signal's precision
        real = dtypes.component(signal.dtype)
        try:
            h = ops.asarray(h, dtype=dtypes.complex_of(real) if np.iscomplexobj(h) else real, device=signal.device)
        except (TypeError, ValueError) as error:
            raise InvalidArgument(f"convolve: cannot read h: {error}") from None
    taps = as_float("convolve", h)
    if mode not in ("full", "same", "valid", "circular"):
        raise InvalidArgument(f"convolve: mode={mode!r} is unknown; use 'full', 'same', 'valid' or 'circular'")
    n, m = (each.shape[-1] if each.ndim else 0 for each in (signal, taps))
    if not (n and m) or (mode == "circular" and m > n):
        raise ShapeError(f"convolve: there is no {mode} convolution of shapes {signal.shape} and {taps.shape}")
    dtype = dtypes.promote(signal.dtype, taps.dtype)
    signal, taps = (ops.astype(each, dtype, copy=False) for each in (signal, taps))
    if mode == "circular":
        return _Convolution.circular(signal, taps, n, portable, cache)
    short, long = sorted((n, m))
    start, count = {"full": (0, n + m - 1), "same": ((short - 1) // 2, long), "valid": (short - 1, long - short + 1)}[
        mode
    ]
    # Wrap-around may corrupt only the values before `start`.
    length = planning.good_length(max(n + m - 1 - start, start + count))
    return _Convolution.circular(signal, taps, length, portable, cache)[..., start : start + count]
