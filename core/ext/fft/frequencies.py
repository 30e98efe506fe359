"""The frequencies of a transform's values, and shifts that put zero in the middle."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ext import dtypes, ops
from ext import lang as kl
from ext.dispatch.tensor import DispatchTensor
from ext.dtypes import DType
from ext.errors import DTypeError, InvalidArgument
from ext.fft.requests import as_tensor
from ext.ops import checks
from ext.ops.creation import Where


@kl.elementwise
def _frequency(k: Any, last: Any, n: Any, step: float, dtype: kl.Const[DType]) -> Any:
    """The frequencies after position `last` are negative."""
    return kl.cast(kl.where(k <= last, k, k - n), dtype) * step


def _frequencies(subject: str, n: Any, d: float, dtype: DType | None, device: Where) -> DispatchTensor:
    if not hasattr(n, "__index__") or n < 1 or not checks.real(subject, "d", d):
        raise InvalidArgument(f"{subject}: n must be a positive integer and d not 0, got {n!r} and {d!r}")
    n, wanted = int(n), dtypes.as_dtype(dtype or dtypes.float32)
    if not wanted.is_float:
        raise DTypeError(f"{subject}: dtype={wanted} is no real floating-point type")
    count = n // 2 + 1 if subject == "rfftfreq" else n
    k = ops.arange(count, dtype=dtypes.int32 if n < 1 << 31 else None, device=device)
    found = _frequency(k, n if subject == "rfftfreq" else (n - 1) // 2, n, 1 / (n * float(d)), dtypes.widened(wanted))
    return ops.astype(found, wanted, copy=False)


def fftfreq(n: int, d: float = 1.0, device: Where = None, *, dtype: DType | None = None) -> DispatchTensor:
    """The frequency of each value of `fft`, for n samples that are d apart; float32 unless `dtype` says otherwise.

    >>> ext.fft.fftfreq(4, d=0.5).tolist()
    [0.0, 0.5, -1.0, -0.5]
    """
    return _frequencies("fftfreq", n, d, dtype, device)


def rfftfreq(n: int, d: float = 1.0, device: Where = None, *, dtype: DType | None = None) -> DispatchTensor:
    """The frequency of each value of `rfft`, for n samples that are d apart.

    >>> ext.fft.rfftfreq(4, d=0.5).tolist()
    [0.0, 0.5, 1.0]
    """
    return _frequencies("rfftfreq", n, d, dtype, device)


def _shifted(subject: str, x: Any, axes: Any, sign: int) -> DispatchTensor:
    tensor = as_tensor(subject, x)
    given = range(tensor.ndim) if axes is None else checks.integers(subject, "axes", axes)
    found = tuple(checks.axis_of(subject, axis, tensor.ndim) for axis in given)
    return ops.roll(tensor, tuple(sign * (tensor.shape[axis] // 2) for axis in found), axis=found)


def fftshift(x: Any, axes: int | Sequence[int] | None = None) -> DispatchTensor:
    """Move frequency zero to the middle of some axes, or all.

    >>> ext.fft.fftshift(ext.asarray([0, 1, -2, -1])).tolist()
    [-2, -1, 0, 1]
    """
    return _shifted("fftshift", x, axes, 1)


def ifftshift(x: Any, axes: int | Sequence[int] | None = None) -> DispatchTensor:
    """The inverse of `fftshift`.

    >>> ext.fft.ifftshift(ext.asarray([-2, -1, 0, 1])).tolist()
    [0, 1, -2, -1]
    """
    return _shifted("ifftshift", x, axes, -1)
