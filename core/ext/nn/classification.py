"""Softmax and cross-entropy."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Literal

from ext import dtypes, ops
from ext import lang as kl
from ext.autodiff.rules import backward, forward
from ext.dispatch.declare import extension, implements
from ext.dispatch.table import KERNELS
from ext.dispatch.tensor import DispatchTensor, FloatTensor, IntTensor
from ext.errors import InvalidArgument, ShapeError
from ext.kernels import rows
from ext.kernels.reduce import fold
from ext.kernels.sizing import fresh
from ext.kernels.tile_sources import store
from ext.nn.common import as_rows, into, require_real, shaped, widened
from ext.ops import bounds, checks, gathering, reduce_paths

_MAX_HELD = 32768  # the longest row that a thread block keeps in registers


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
        """`exp(x)`, scaled to sum to 1 along an axis. It is computed in at least float32, and never overflows.

        >>> ext.nn.softmax(ext.asarray([0.0, 1.0, 2.0])).tolist()
        [0.09, 0.2447, 0.6652]
        """
        powers = ops.exp(_shifted("softmax", x, axis))
        return ops.astype(powers / ops.sum(powers, axis=axis, keepdims=True), x.dtype, copy=False)

    @staticmethod
    def log_softmax(x: FloatTensor, axis: int = -1) -> FloatTensor:
        """The logarithm of `softmax`, accurate also where that would round to 0.

        >>> ext.nn.log_softmax(ext.asarray([0.0, 1.0, 2.0])).tolist()
        [-2.4076, -1.4076, -0.4076]
        """
        shifted = _shifted("log_softmax", x, axis)
        return ops.astype(shifted - ops.log(ops.sum(ops.exp(shifted), axis=axis, keepdims=True)), x.dtype, copy=False)

    @staticmethod
    def cross_entropy(
        logits: FloatTensor,
        labels: IntTensor,
        *,
        reduction: Literal["mean", "sum", "none"] = "mean",
        ignore_index: int | None = None,
    ) -> FloatTensor:
        """The negative log-likelihood of `labels` ([...]) under the softmax of `logits` ([..., classes]).

        A label that equals `ignore_index` has no loss and no gradient, and does not count in the mean.

        >>> ext.nn.cross_entropy(ext.zeros((2, 4)), ext.asarray([0, 3])).item()  # log(4)
        1.3863
        """
        matrix, flat = _checked_loss(logits, labels, reduction)
        return shaped(
            _Losses.loss(matrix, flat, reduction, ignore_index)[0], labels.shape if reduction == "none" else ()
        )


@extension(autodiff=True, name="ext.nn")
class _Losses:
    @staticmethod
    def loss(x: FloatTensor, labels: IntTensor, reduction: str, ignored: int | None) -> tuple[FloatTensor, ...]:
        """For a matrix: the cross-entropy, and then the values that are saved for `loss_gradient`."""
        counts, index = _counted(labels, x.shape[1], ignored)
        chosen = gathering.pick(log_softmax(widened(x))[..., None], index[:, None, None])[:, 0, 0]
        losses = -chosen if counts is None else ops.where(counts, -chosen, 0)
        total = losses if reduction == "none" else ops.sum(losses)
        return (ops.astype(total / _divisor(labels, counts) if reduction == "mean" else total, x.dtype, copy=False),)

    @staticmethod
    def loss_gradient(
        grad: FloatTensor,
        x: FloatTensor,
        labels: IntTensor,
        reduction: str,
        ignored: int | None,
        kept: Sequence[FloatTensor],
    ) -> FloatTensor:
        """The gradient of `x`."""
        counts, index = _counted(labels, x.shape[1], ignored)
        scale = widened(grad) / _divisor(labels, counts) if reduction == "mean" else widened(grad)
        probabilities, hits = softmax(widened(x)), index[:, None] == ops.arange(x.shape[1], device=x.device)
        share = ops.where(hits, probabilities - 1, probabilities) * scale[..., None]
        return share if counts is None else ops.where(counts[:, None], share, 0)

    @staticmethod
    def softmax_gradient(grad: FloatTensor, y: FloatTensor, axis: int, log: bool) -> FloatTensor:
        """The input's gradient, from the result `y` of `softmax`, or of `log_softmax` if `log`."""
        total = ops.sum(widened(grad) if log else widened(grad) * y, axis=axis, keepdims=True)
        found: DispatchTensor = _softmax_vjp(grad, y, total, log)
        return found


softmax = _Classification.softmax
log_softmax = _Classification.log_softmax
cross_entropy = _Classification.cross_entropy
softmax_gradient = _Losses.softmax_gradient


def _checked_loss(
    logits: DispatchTensor, labels: DispatchTensor, reduction: str
) -> tuple[DispatchTensor, DispatchTensor]:
    """The logits as a matrix, and the labels as a vector."""
    require_real("cross_entropy", logits)
    if reduction not in ("mean", "sum", "none"):
        raise InvalidArgument(f"cross_entropy: reduction={reduction!r} is unknown; use 'mean', 'sum' or 'none'")
    if not logits.shape or labels.shape != logits.shape[:-1]:
        raise ShapeError(f"cross_entropy: logits of shape {logits.shape} do not fit labels of shape {labels.shape}")
    return as_rows(logits), shaped(labels, (labels.size,))


def _counted(labels: DispatchTensor, classes: int, ignored: int | None) -> tuple[DispatchTensor | None, DispatchTensor]:
    """The mask of the labels that count (None if all do), and the checked labels, with 0 for the ignored ones."""
    counts = None if ignored is None else labels != ignored
    return counts, bounds.in_range(
        labels if counts is None else ops.where(counts, labels, 0), classes, "cross_entropy", False
    )


def _divisor(labels: DispatchTensor, counts: DispatchTensor | None) -> Any:
    return float(labels.size) if counts is None else ops.count_nonzero(counts)


@kl.elementwise
def _softmax_vjp(grad: Any, y: Any, total: Any, log: kl.Const[bool]) -> Any:
    return grad - kl.exp(y) * total if log else y * (grad - total)


@kl.elementwise
def _softmax_from_statistics(x: Any, row_max: Any, total: Any, log: kl.Const[bool]) -> Any:
    return x - row_max - total if log else kl.exp(x - row_max) * total


def _in_rows(x: DispatchTensor, axis: int) -> bool:
    """Whether one block should take a whole row: it is contiguous and fits, or a CPU has rows for all its cores."""
    n, properties = x.shape[axis], x.device.properties
    fits = n <= _MAX_HELD or (properties.kind == "cpu" and x.size >= n * properties.compute_units)
    return fits and axis == x.ndim - 1 and x.strides[-1] in (0, 1)


def _softmax(name: str, x: DispatchTensor, axis: int) -> DispatchTensor:
    at, log = _checked_axis(name, x, axis), name == "log_softmax"
    out = ops.empty_like(x)
    if x.size and _in_rows(x, at):
        rows.softmax.launch(as_rows(x), as_rows(out), log)
    elif x.size:
        row_max, total = (
            reduce_paths.kept(each, x.shape, (at,)) for each in fold(x, name, (at,), [dtypes.widened(x.dtype)] * 2)
        )
        into(_softmax_from_statistics, out, x, row_max, total, log)
    return out


implements(softmax, KERNELS)(lambda x, axis: _softmax("softmax", x, axis))
implements(log_softmax, KERNELS)(lambda x, axis: _softmax("log_softmax", x, axis))


@implements(_Losses.softmax_gradient, KERNELS)
def _softmax_gradient(grad: DispatchTensor, y: DispatchTensor, axis: int, log: bool) -> DispatchTensor:
    at, out = axis % y.ndim, ops.empty_like(y)
    if y.size and _in_rows(y, at):
        rows.softmax_gradient.launch(as_rows(grad), as_rows(y), as_rows(out), log)
    elif y.size:
        terms, other = (grad, None) if log else reduce_paths.alike(grad, y)
        (total,) = fold(terms, "add" if log else "dot", (at,), [dtypes.widened(y.dtype)], other=other)
        total = reduce_paths.kept(total, y.shape, (at,))
        into(_softmax_vjp, out, grad, y, total, log)
    return out


@implements(_Losses.loss, KERNELS)
def _loss(x: DispatchTensor, labels: DispatchTensor, reduction: str, ignored: int | None) -> Any:
    """It saves each row's maximum and log of the sum of exponentials, and the count of a mean that ignores labels."""
    if not x.size:
        return NotImplemented
    wide, counting = dtypes.widened(x.dtype), reduction == "mean" and ignored is not None
    row_max, log = fold(x, "log_softmax", (1,), [wide] * 2)
    table = fresh(x, (1 + counting, labels.size), x.dtype if reduction == "none" else wide)
    with bounds.checking("cross_entropy", labels, x.shape[1], False) as check:
        rows.losses.launch(x, labels, row_max, log, table, _ignored(labels, ignored), *check[:2], threads=labels.size)
    if reduction == "none":
        return table[0], row_max, log
    if not counting:
        return (
            fold(table, "add" if reduction == "sum" else "mean", (0, 1), [x.dtype], float(labels.size))[0],
            row_max,
            log,
        )
    total, count = fold(table, "add", (1,), [wide])[0]
    return ops.astype(total / count, x.dtype, copy=False), row_max, log, count


def _ignored(labels: DispatchTensor, ignored: int | None) -> int | None:
    """The ignored label; None if no label can equal it."""
    return int(ignored) if ignored is not None and dtypes.fits(ignored, labels.dtype) else None


@implements(_Losses.loss_gradient, KERNELS)
def _loss_gradient(
    grad: DispatchTensor,
    x: DispatchTensor,
    labels: DispatchTensor,
    reduction: str,
    ignored: int | None,
    kept: Sequence[DispatchTensor],
) -> Any:
    if not kept:
        return NotImplemented
    row_max, log, *count = kept
    scale = ops.broadcast_to(grad / count[0] if count else grad, labels.shape)
    factor = 1 / labels.size if reduction == "mean" and not count else 1.0
    source = rows.LossGradient(x, labels, row_max, log, scale, factor, _ignored(labels, ignored))
    store(out := ops.empty_like(x), source)
    return out


@forward(cross_entropy)
def _cross_entropy_forward(
    logits: DispatchTensor, labels: DispatchTensor, reduction: str, ignore_index: int | None
) -> Any:
    loss, *kept = _Losses.loss(*_checked_loss(logits, labels, reduction), reduction, ignore_index)
    return shaped(loss, labels.shape if reduction == "none" else ()), kept


@backward(cross_entropy)
def _cross_entropy_backward(
    grad: DispatchTensor,
    logits: DispatchTensor,
    labels: DispatchTensor,
    reduction: str,
    ignore_index: int | None,
    saved: Any,
) -> dict[str, Any]:
    matrix, flat = as_rows(logits), shaped(labels, (labels.size,))
    grad, kept = shaped(grad, flat.shape if reduction == "none" else ()), [each._untracked() for each in saved]
    return {"logits": shaped(_Losses.loss_gradient(grad, matrix, flat, reduction, ignore_index, kept), logits.shape)}


backward(softmax)(lambda grad, out, axis: {"x": _Losses.softmax_gradient(grad, out, axis, False)})
backward(log_softmax)(lambda grad, out, axis: {"x": _Losses.softmax_gradient(grad, out, axis, True)})
