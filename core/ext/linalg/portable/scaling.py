"""Scaling by powers of two, which is exact and keeps squares and long products from overflowing or underflowing."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from ext import dtypes, ops
from ext import lang as kl
from ext.dispatch.declare import implements
from ext.dispatch.table import KERNELS
from ext.dispatch.tensor import DispatchTensor
from ext.linalg.portable.panels import conj, size_of, stacked, unstacked
from ext.linalg.primitives import Cores, Primitives

# The bits of the fraction, the exponent's bias, and the integer dtype that holds both.
_FORMATS = {32: (23, 127, dtypes.int32), 64: (52, 1023, dtypes.int64)}


@kl.func
def _exponent(size: Any) -> Any:
    """floor(log2(size)), clamped so that both it and its negative give normal powers of two."""
    fraction, bias, integer = _FORMATS[size.dtype.bits]
    return min(max(kl.cast(kl.bitcast(size, integer) >> fraction & 2 * bias + 1, dtypes.int32), 1), 2 * bias - 1) - bias


@kl.func
def _power(exponent: Any, dtype: Any) -> Any:
    fraction, bias, integer = _FORMATS[dtype.bits]
    return kl.bitcast(kl.cast(min(max(exponent + bias, 1), 2 * bias), integer) << fraction, dtype)


@kl.elementwise
def _sizes(x: Any) -> Any:
    return size_of(x)


def _greatest(x: DispatchTensor, axis: int | tuple[int, ...]) -> DispatchTensor:
    """The largest magnitude along these axes, which are kept. `_scaled_down` and `_scaled_up` take it."""
    return ops.max(_sizes(x), axis=axis, keepdims=True)


@kl.elementwise
def _scaled_down(x: Any, largest: Any, otherwise: float) -> Any:
    """`x` divided by the power of two below `largest`; `otherwise` if that is not finite."""
    return kl.where(kl.isfinite(largest), x * _power(-_exponent(largest), largest.dtype), otherwise)


@kl.elementwise
def _scaled_up(x: Any, largest: Any) -> Any:
    """Undoes `_scaled_down`."""
    return x * kl.where(kl.isfinite(largest), _power(_exponent(largest), largest.dtype), math.nan)


@kl.elementwise
def _nan_unless_finite(x: Any, largest: Any) -> Any:
    return kl.where(kl.isfinite(largest), x, math.nan)


def _on_scaled(core: Callable[..., Any], a: DispatchTensor, *options: bool) -> tuple[DispatchTensor, ...]:
    """A matrix that is not finite is replaced by zeros, so that no solver can loop forever on it."""
    largest = _greatest(a, (-2, -1))
    values, *vectors = core(_scaled_down(a, largest, 0.0), *options)
    return _scaled_up(values, largest[..., 0]), *(_nan_unless_finite(each, largest) for each in vectors)


@kl.elementwise
def _unit(largest: Any) -> Any:
    """What `_scaled_down` divides by. It is finite, so the zeros of a triangular matrix stay zero."""
    return _power(_exponent(largest), largest.dtype)


@implements(Primitives.qr, KERNELS)
def _qr(a: DispatchTensor, complete: bool) -> tuple[DispatchTensor, DispatchTensor]:
    largest = _greatest(a, -2)
    q, r = Cores.qr(_scaled_down(a, largest, math.nan), complete)
    return q, r * _unit(largest)


@kl.kernel
def _mirror(a: kl.In, out: kl.Out) -> None:
    b, i, j = kl.global_id(0), kl.global_id(1), kl.global_id(2)
    value = a[b, max(i, j), min(i, j)]
    out[b, i, j] = kl.where(i == j, value.real, kl.where(i > j, value, conj(value)))


@implements(Primitives.eigh, KERNELS)
def _eigh(a: DispatchTensor, vectors: bool) -> tuple[DispatchTensor, ...]:
    whole = ops.empty_like(matrices := stacked(a))
    _mirror.launch(matrices, whole, threads=whole.shape)
    return _on_scaled(Cores.eigh, unstacked(whole, a), vectors)


@implements(Primitives.svd, KERNELS)
def _svd(a: DispatchTensor, vectors: bool, full: bool) -> tuple[DispatchTensor, ...]:
    return _on_scaled(Cores.svd, a, vectors, full)


@implements(Primitives.eig, KERNELS)
def _eig(a: DispatchTensor, vectors: bool) -> tuple[DispatchTensor, ...]:
    return _on_scaled(Cores.eig, a, vectors)


@kl.kernel
def _multiply_pivots(pivots: kl.In, det: kl.Out, sign: kl.Out, logarithm: kl.Out) -> None:
    b, real = kl.global_id(), logarithm.dtype
    value, exponent = kl.cast(1, pivots.dtype), 0
    for j in range(pivots.shape[1]):
        own = _exponent(size_of(pivots[b, j]))
        value *= pivots[b, j] * _power(-own, real)
        carried = _exponent(size_of(value))
        value *= _power(-carried, real)
        exponent += own + carried
    size = abs(value)
    unit = value / size if value.dtype.is_complex else kl.where(kl.isnan(value), value, kl.copysign(1.0, value))
    det[b] = kl.where(size == 0, 0, value * _power(exponent // 2, real) * _power(exponent - exponent // 2, real))
    sign[b] = kl.where(size == 0, 0, unit)
    logarithm[b] = kl.log(size) + kl.cast(exponent, real) * math.log(2)


def _determinants(a: DispatchTensor) -> list[DispatchTensor]:
    pivots = ops.reshape(Cores.pivots(a), (-1, a.shape[-1]))
    outputs = [
        ops.empty(len(pivots), dtype, device=a.device) for dtype in (a.dtype, a.dtype, dtypes.component(a.dtype))
    ]
    _multiply_pivots.launch(pivots, *outputs, threads=len(pivots))
    return [ops.reshape(each, a.shape[:-2]) for each in outputs]


@implements(Primitives.det, KERNELS)
def _det(a: DispatchTensor) -> DispatchTensor:
    return _determinants(a)[0]


@implements(Primitives.slogdet, KERNELS)
def _slogdet(a: DispatchTensor) -> tuple[DispatchTensor, ...]:
    return tuple(_determinants(a)[1:])
