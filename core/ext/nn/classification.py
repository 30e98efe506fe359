"""Softmax and cross-entropy."""

from __future__ import annotations

from typing import Any, Literal

from ext import ops
from ext.autodiff.rules import backward
from ext.dispatch.declare import extension, implements
from ext.dispatch.table import KERNELS
from ext.dispatch.tensor import DispatchTensor, FloatTensor, IntTensor
from ext.errors import InvalidArgument, ShapeError
from ext.nn.common import as_rows, require_real, widened
from ext.nn.rowwise import softmax_rows
from ext.ops import bounds, checks, gathering


def _checked_axis(subject: str, x: DispatchTensor, axis: int) -> int:
    require_real(subject, x)
    return checks.axis_of(subject, axis, x.ndim)


def _shifted(subject: str, x: DispatchTensor, axis: int) -> DispatchTensor:
    at, wide = _checked_axis(subject, x, axis), widened(x)
    return wide - ops.max(wide, axis=at, keepdims=True) if x.size else wide


@extension(autodiff=True, name="ext.nn")
class _Classification:
    @staticmethod
    def softmax(x: FloatTensor, axis: int = -1) -> FloatTensor:
        """`exp(x)`, scaled to sum to 1 along an axis. It is computed in at least float32, and never overflows."""
        powers = ops.exp(_shifted("softmax", x, axis))
        return ops.astype(powers / ops.sum(powers, axis=axis, keepdims=True), x.dtype, copy=False)

    @staticmethod
    def log_softmax(x: FloatTensor, axis: int = -1) -> FloatTensor:
        """The logarithm of `softmax`, accurate also where that would round to 0."""
        shifted = _shifted("log_softmax", x, axis)
        return ops.astype(shifted - ops.log(ops.sum(ops.exp(shifted), axis=axis, keepdims=True)), x.dtype, copy=False)

    @staticmethod
    def cross_entropy(
        logits: FloatTensor, labels: IntTensor, *, reduction: Literal["mean", "sum", "none"] = "mean"
    ) -> FloatTensor:
        """The negative log-likelihood of `labels` ([...]) under the softmax of `logits` ([..., classes])."""
        if reduction not in ("mean", "sum", "none"):
            raise InvalidArgument(f"cross_entropy: reduction={reduction!r} is unknown; use 'mean', 'sum' or 'none'")
        if not logits.shape or labels.shape != logits.shape[:-1]:
            raise ShapeError(f"cross_entropy: logits of shape {logits.shape} do not fit labels of shape {labels.shape}")
        classes = logits.shape[-1]
        index = ops.reshape(bounds.in_range(labels, classes, "cross_entropy", False), (labels.size, 1, 1))
        chosen = gathering.pick(ops.reshape(log_softmax(logits), (labels.size, classes, 1)), index)
        return -(
            ops.mean(chosen)
            if reduction == "mean"
            else ops.sum(chosen)
            if reduction == "sum"
            else ops.reshape(chosen, labels.shape)
        )


softmax = _Classification.softmax
log_softmax = _Classification.log_softmax
cross_entropy = _Classification.cross_entropy


def _by_rows(subject: str, x: DispatchTensor, axis: int, log: bool) -> DispatchTensor:
    at = _checked_axis(subject, x, axis)
    if x.ndim == 2 and at == 1:
        return softmax_rows(x, log)
    moved = ops.moveaxis(x, at, -1)
    return ops.moveaxis(ops.reshape(softmax_rows(as_rows(moved), log), moved.shape), -1, at)


@implements(softmax, KERNELS)
def _softmax(x: DispatchTensor, axis: int) -> DispatchTensor:
    return _by_rows("softmax", x, axis, log=False)


@implements(log_softmax, KERNELS)
def _log_softmax(x: DispatchTensor, axis: int) -> DispatchTensor:
    return _by_rows("log_softmax", x, axis, log=True)


@backward(softmax)
def _softmax_backward(grad: DispatchTensor, out: DispatchTensor, axis: int) -> dict[str, Any]:
    grad = widened(grad)
    return {"x": out * (grad - ops.sum(grad * out, axis=axis, keepdims=True))}


@backward(log_softmax)
def _log_softmax_backward(grad: DispatchTensor, out: DispatchTensor, axis: int) -> dict[str, Any]:
    return {"x": grad - ops.exp(widened(out)) * ops.sum(widened(grad), axis=axis, keepdims=True)}
