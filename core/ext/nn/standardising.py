"""Normalisation of [outer, groups, inner] over the first and last axes, which may be of any length."""

from __future__ import annotations

from typing import Any

from ext import dtypes, ops
from ext import lang as kl
from ext.autodiff.rules import backward
from ext.dispatch.declare import extension, implements
from ext.dispatch.table import KERNELS
from ext.dispatch.tensor import DispatchTensor, FloatTensor
from ext.kernels.reduce import fold
from ext.nn.common import into, widened
from ext.ops.reduce_paths import alike

Optional = DispatchTensor | None
_OVER = (0, 2)


def _column(vector: Optional, default: float = 0.0) -> Any:
    return default if vector is None else vector[:, None]


def _scaled(x: DispatchTensor, eps: float) -> tuple[DispatchTensor, DispatchTensor]:
    """x standardised, and the reciprocal of its standard deviation."""
    centred = widened(x) - ops.mean(widened(x), axis=_OVER, keepdims=True)
    factor = 1 / ops.sqrt(ops.mean(centred * centred, axis=_OVER, keepdims=True) + eps)
    return centred * factor, factor


@extension(autodiff=True, name="ext.nn")
class _Standardising:
    @staticmethod
    def standardised(x: FloatTensor, weight: FloatTensor | None, bias: FloatTensor | None, eps: float) -> FloatTensor:
        """`(x - mean) / sqrt(variance + eps) * weight + bias`, with a weight and a bias for each group."""
        return ops.astype(_scaled(x, eps)[0] * _column(weight, 1.0) + _column(bias), x.dtype, copy=False)

    @staticmethod
    def standardised_gradients(
        grad: FloatTensor, x: FloatTensor, weight: FloatTensor | None, eps: float
    ) -> tuple[FloatTensor, FloatTensor, FloatTensor]:
        """The gradients of `x`, the weight and the bias."""
        g, (scaled, factor), count = widened(grad), _scaled(x, eps), float(x.shape[0] * x.shape[2])
        along, total = ops.sum(g * scaled, axis=_OVER), ops.sum(g, axis=_OVER)
        return (g - (_column(total) + scaled * _column(along)) / count) * (factor * _column(weight, 1.0)), along, total


standardised = _Standardising.standardised
standardised_gradients = _Standardising.standardised_gradients


@kl.elementwise
def _standardise(x: Any, first: Any, offset: Any, variance: Any, weight: Any, bias: Any, eps: float) -> Any:
    return (x - first - offset) * (kl.rsqrt(variance + eps) * weight) + bias


@kl.elementwise
def _coefficients(offset: Any, variance: Any, products: Any, total: Any, weight: Any, count: float, eps: float) -> Any:
    """The weight's gradient; and the coefficients in x's gradient of `grad`, of x minus its first, and of 1."""
    factor = kl.rsqrt(variance + eps)
    along = (products - offset * total) * factor
    slope = -along * factor * factor * weight / count
    return along, factor * weight, slope, -total * factor * weight / count - slope * offset


@kl.elementwise
def _input_gradient(grad: Any, x: Any, first: Any, scale: Any, slope: Any, shift: Any) -> Any:
    return grad * scale + ((x - first) * slope + shift)


def _moments(x: DispatchTensor) -> list[DispatchTensor]:
    """Each group's mean, relative to its first element, and its variance."""
    return fold(x, "moments", _OVER, [dtypes.widened(x.dtype)] * 2, float(x.shape[0] * x.shape[2]))


@implements(standardised, KERNELS)
def _standardised(x: DispatchTensor, weight: Optional, bias: Optional, eps: float) -> DispatchTensor:
    out = ops.empty_like(x)
    if x.size:
        into(_standardise, out, x, x[0, :, :1], *map(_column, _moments(x)), _column(weight, 1.0), _column(bias), eps)
    return out


@implements(standardised_gradients, KERNELS)
def _gradients(grad: DispatchTensor, x: DispatchTensor, weight: Optional, eps: float) -> Any:
    if not x.size:
        return NotImplemented
    x, grad = alike(x, grad)
    sums = fold(x, "covariance", _OVER, [dtypes.widened(x.dtype)] * 2, other=grad)
    count = float(x.shape[0] * x.shape[2])
    along, *factors = _coefficients(*_moments(x), *sums, 1.0 if weight is None else weight, count, eps)
    into(_input_gradient, out := ops.empty_like(x), grad, x, x[0, :, :1], *map(_column, factors))
    return out, along, sums[1]


@backward(standardised)
def _standardised_backward(grad: DispatchTensor, x: DispatchTensor, weight: Optional, eps: float) -> dict[str, Any]:
    return dict(zip(("x", "weight", "bias"), standardised_gradients(grad, x, weight, eps)))
