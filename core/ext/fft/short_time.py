"""The short-time transform and its inverse, with the conventions of `torch.stft`."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ext import dtypes, ops
from ext import lang as kl
from ext.autodiff.rules import backward
from ext.dispatch import memory, watching
from ext.dispatch.declare import extension, implements
from ext.dispatch.table import KERNELS
from ext.dispatch.tensor import DispatchTensor, FloatTensor, Like
from ext.dtypes import DType
from ext.errors import DTypeError, InvalidArgument, ShapeError
from ext.fft.plans import PlanCache
from ext.fft.requests import as_float, resized, run
from ext.lang.shortcuts import shortcut
from ext.ops import checks
from ext.ops.manipulation import embed


@extension(autodiff=True, name="ext.fft", views=True)
class _Framing:
    @staticmethod
    def framed(x: FloatTensor, size: int, hop: int) -> FloatTensor:
        """A view [..., frames, size] of a signal's overlapping frames."""
        if not (x.ndim and 0 < size <= x.shape[-1] and hop > 0):
            raise ShapeError(f"stft: a signal of shape {x.shape} has no frame of {size} samples")
        *batch, n = x.shape
        count = (n - size) // hop + 1
        return memory.view(x, (*batch, count, size), (*x.strides[:-1], min(hop, n) * x.strides[-1], x.strides[-1]))


@extension(autodiff=True, name="ext.fft")
class _Adding:
    @staticmethod
    def overlap_add(frames: FloatTensor, hop: int, length: int) -> FloatTensor:
        """The sum of frames [..., count, size] that start `hop` apart, cut to `length`: the adjoint of `framed`."""
        raise NotImplementedError


@extension(name="ext.fft")
class _Checking:
    @staticmethod
    def covered(window: FloatTensor, hop: int, count: int, start: int, end: int) -> FloatTensor:
        """Returns 1 if a window on a device passes `_require_coverage`. It is an op, so that replays repeat it."""
        watching.tell("unseen")
        if window.device.backend != "meta":
            with watching.only():
                _require_coverage(window.numpy(), hop, count, start, end)
        return ops.ones((), dtype=window.dtype, device=window.device)


def _require_coverage(window: NDArray[Any], hop: int, count: int, start: int, end: int) -> None:
    """Refuse a window whose `count` frames give no weight to some sample in [start, end)."""
    rows = -(-window.size // hop)
    # After the first few frames the weights repeat, so the middle frames need no check.
    skipped = max(0, min(count, end // hop) - 2 * rows - 2)
    pieces = np.pad(window.astype(np.float64) ** 2, (0, rows * hop - window.size)).reshape(rows, hop)
    frames = min(count - skipped, end // hop + 1)
    weights = np.zeros((frames + rows, hop))
    for row, piece in enumerate(pieces):
        weights[row : row + frames] += piece
    if (weights.reshape(-1)[start : end - skipped * hop] < 1e-11).any():
        raise InvalidArgument(f"istft: with this window and hop={hop}, some samples are in no frame; use a shorter hop")


def _host_window(window: Any, size: int) -> NDArray[Any]:
    """The window that `_settings` makes of one that is not a tensor."""
    if window is None:
        return np.asarray(np.sin(np.arange(size) * (math.pi / size)) ** 2)
    spare = size - np.size(window)
    return np.pad(np.asarray(window), (spare // 2, spare - spare // 2))


@kl.kernel
def _overlap_add(frames: kl.In, out: kl.Out, hop: int) -> None:
    row, t = kl.global_id(0), kl.global_id(1)
    total = kl.cast(0, frames.dtype)
    for frame in range(max((t - frames.shape[2]) // hop + 1, 0), min(t // hop + 1, frames.shape[1])):
        total += frames[row, frame, t - frame * hop]
    out[row, t] = total


@implements(_Adding.overlap_add, KERNELS)
def _add_frames(frames: DispatchTensor, hop: int, length: int) -> DispatchTensor:
    rows = math.prod(frames.shape[:-2])
    out = ops.empty((rows, length), dtype=frames.dtype, device=frames.device)
    _overlap_add.launch(ops.reshape(frames, (rows, *frames.shape[-2:])), out, hop, threads=out.shape)
    return ops.reshape(out, (*frames.shape[:-2], length))


@backward(_Framing.framed)
def _framed_backward(grad: DispatchTensor, x: Like, hop: int) -> dict[str, Any]:
    return {"x": _Adding.overlap_add(grad, hop, x.shape[-1])}


@backward(_Adding.overlap_add)
def _overlap_add_backward(grad: DispatchTensor, frames: Like, hop: int) -> dict[str, Any]:
    count, size = frames.shape[-2:]
    return {"frames": _Framing.framed(resized(grad, (*grad.shape[:-1], (count - 1) * hop + size)), size, hop)}


def _settings(subject: str, n_fft: Any, hop: Any, window: Any, like: DispatchTensor) -> tuple[int, int, DispatchTensor]:
    """The frame's size, the hop, and the window at that size."""
    (size,) = checks.integers(subject, "n_fft", [n_fft])
    (step,) = checks.integers(subject, "hop", [max(size // 4, 1) if hop is None else hop])
    if min(size, step) < 1:
        raise InvalidArgument(f"{subject}: n_fft={n_fft} and hop={hop} must be at least 1")
    real: DType = dtypes.component(like.dtype)
    if window is None:
        return size, step, ops.square(ops.sin(ops.arange(size, dtype=real, device=like.device) * (math.pi / size)))
    taper = window if isinstance(window, DispatchTensor) else ops.asarray(window, dtype=real, device=like.device)
    if taper.ndim != 1 or not 0 < taper.size <= size or taper.dtype.is_complex:
        raise ShapeError(
            f"{subject}: the window must be at most {size} real numbers, got {taper.dtype}{list(taper.shape)}"
        )
    start = (size - taper.size) // 2
    return size, step, embed(ops.astype(taper, real, copy=False), (size,), (range(start, start + taper.size),))


def stft(
    x: Any, n_fft: int, hop: int | None = None, window: Any = None, center: bool = True, cache: PlanCache | None = None
) -> DispatchTensor:
    """The spectra [..., bins, frames] of a signal [..., samples]; n_fft // 2 + 1 bins for a real one.

    `hop` defaults to n_fft // 4, and `window` to a periodic Hann window; a short one is centred. With `center`, the
    signal is reflected at both ends, so that frame t is centred on sample t * hop.

    >>> ext.fft.stft(ext.ones(64), n_fft=16, hop=8).shape
    (9, 9)
    """
    frames = _tapered_frames(as_float("stft", x), (n_fft, hop, center), window)
    return run("fft" if frames.dtype.is_complex else "rfft", frames, (None,), (-1,), None, cache, None).mT


@shortcut
def _tapered_frames(signal: DispatchTensor, how: tuple[Any, Any, Any], window: Any) -> DispatchTensor:
    n_fft, hop, center = how
    size, step, taper = _settings("stft", n_fft, hop, window, signal)
    if center and (pad := size // 2):
        if not signal.ndim or signal.shape[-1] <= pad:
            raise ShapeError(f"stft: a signal of shape {signal.shape} is too short to reflect {pad} samples")
        signal = ops.concat([signal[..., pad:0:-1], signal, signal[..., -2 : -pad - 2 : -1]], axis=-1)
    return _Framing.framed(signal, size, step) * taper


def istft(
    spectra: Any,
    n_fft: int,
    hop: int | None = None,
    window: Any = None,
    center: bool = True,
    length: int | None = None,
    cache: PlanCache | None = None,
) -> DispatchTensor:
    """The signal whose `stft` is nearest to `spectra`: real for n_fft // 2 + 1 bins, and complex for n_fft.

    It is cut or padded to `length`. A sample that no window reaches cannot be restored, and is refused.

    >>> spectra = ext.fft.stft(ext.arange(8.0), n_fft=4)
    >>> ext.fft.istft(spectra, n_fft=4, length=8).tolist()
    [0.0, 1.0, 2.0, 3.0, 4.0, 5.0, 6.0, 7.0]
    """
    given = as_float("istft", spectra)
    size, step, taper = _settings("istft", n_fft, hop, window, given)
    if not given.dtype.is_complex:
        raise DTypeError(f"istft needs complex spectra, got {given.dtype}; a magnitude alone has no inverse")
    if given.ndim < 2 or given.shape[-2] not in (size, size // 2 + 1) or not given.shape[-1]:
        raise ShapeError(f"istft: expected [..., {size // 2 + 1} or {size} bins, frames], got shape {given.shape}")
    frames = run("irfft" if given.shape[-2] == size // 2 + 1 else "ifft", given.mT, (size,), (-1,), None, cache, None)
    count, pad = given.shape[-1], size // 2 * bool(center)
    whole = (count - 1) * step + size
    (wanted,) = checks.shape_of("istft", [whole - 2 * pad if length is None else length])
    end = min(pad + wanted, whole)
    weights = _Adding.overlap_add(ops.broadcast_to(taper * taper, (count, size)), step, end)[pad:]
    if isinstance(window, DispatchTensor):
        weights = weights * _Checking.covered(taper.detach(), step, count, pad, end)
    else:
        _require_coverage(_host_window(window, size), step, count, pad, end)
    signal = _Adding.overlap_add(frames * taper, step, end)[..., pad:] / weights
    return resized(signal, (*signal.shape[:-1], wanted))
