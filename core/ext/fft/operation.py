"""The one FFT op, with its shape rule and its gradient."""

from __future__ import annotations

from typing import Any

from ext import dtypes, ops
from ext.autodiff.rules import backward
from ext.dispatch.declare import extension, shapes
from ext.dispatch.tensor import DispatchTensor, FloatTensor, Like
from ext.fft.plans import PlanCache
from ext.fft.spec import OPPOSITE, Kind, Norm, validated


@extension(autodiff=True, name="ext.fft")
class _Fourier:
    @staticmethod
    def transform(
        x: FloatTensor,
        kind: Kind,
        inverse: bool,
        norm: Norm,
        axes: tuple[int, ...],
        lengths: tuple[int, ...],
        portable: bool,
        cache: PlanCache | None,
    ) -> FloatTensor:
        """The transform that an `ext.fft.Spec` describes. A backend serves it through `ext.fft.register`."""
        raise NotImplementedError


transform = _Fourier.transform


@shapes(transform)
def _shape(x: Any, kind: Kind, inverse: bool, norm: Norm, axes: Any, lengths: Any, portable: bool, cache: Any) -> Like:
    spec = validated(kind, inverse, norm, tuple(axes), tuple(lengths), x.shape, x.dtype)
    return Like(spec.result_shape, spec.result_dtype)


def _twice(half: DispatchTensor, axis: int, length: int, factor: float) -> DispatchTensor:
    """Half a spectrum, with `factor` applied to the values that also represent their mirror images."""
    k = ops.arange(half.shape[axis], dtype=dtypes.int32, device=half.device)
    k = ops.reshape(k, (-1, *(1,) * (half.ndim - axis - 1)))
    return ops.where((k > 0) & (k < (length + 1) // 2), half * factor, half)


@backward(transform)
def _adjoint(
    grad: DispatchTensor, kind: Kind, inverse: bool, norm: Norm, axes: Any, lengths: Any, portable: bool, cache: Any
) -> dict[str, Any]:
    """The other direction, at the same scale. The real inverse counts mirrored values twice, and the forward once."""
    other: Any = kind[::-1]
    given = _twice(grad, axes[-1], lengths[-1], 0.5) if kind == "r2c" else grad
    share = transform(given, other, not inverse, OPPOSITE[norm], axes, lengths, portable, cache)
    return {"x": _twice(share, axes[-1], lengths[-1], 2.0) if kind == "c2r" else share}
