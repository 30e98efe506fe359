"""Softmax, cross-entropy and normalisation along the rows of a matrix, and their gradients."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ext import lang as kl
from ext.dispatch.structs import struct
from ext.dispatch.tensor import DispatchTensor
from ext.kernels.gather import checked
from ext.kernels.tile_sources import TileSource


@kl.block
def softmax(x: kl.In, out: kl.Out, log: kl.Const[bool]) -> None:
    """The softmax, or its logarithm."""
    for m in kl.grid(kl.tiles(x.shape[0])):
        rows = x[m, :]
        shifted = rows - rows.max(axis=1)[:, None]
        powers = kl.exp(shifted)
        total = powers.sum(axis=1)
        out[m, :] = shifted - kl.log(total)[:, None] if log else powers * (1 / total)[:, None]


@kl.block
def softmax_gradient(grad: kl.In, y: kl.In, out: kl.Out, log: kl.Const[bool]) -> None:
    """From the result `y` of `softmax`."""
    for m in kl.grid(kl.tiles(y.shape[0])):
        g, rows = grad[m, :], y[m, :]
        if log:
            out[m, :] = g - kl.exp(rows) * g.sum(axis=1)[:, None]
        else:
            out[m, :] = rows * (g - (g * rows).sum(axis=1)[:, None])


@kl.kernel
def losses(
    x: kl.In,
    labels: kl.In,
    row_max: kl.In,
    log: kl.In,
    out: kl.Out,
    ignored: int | None,
    report: kl.InOut,
    subject: int,
) -> None:
    """Each row's cross-entropy, from its max and its log-sum-exp.

    If `out` has a second row, it gets 1 for each label that counts.
    """
    row = kl.global_id()
    counts = True if ignored is None else labels[row] != ignored
    label = checked(kl.where(counts, labels[row], 0), x.shape[1], report, subject, False)
    out[0, row] = kl.where(counts, log[row] - (x[row, label] - row_max[row]), 0)
    kl.store(out, (1, row), counts)


@struct
class LossGradient(TileSource):
    """The logits' gradient. The probabilities are computed again, so that none is stored."""

    x: kl.In
    labels: kl.In
    row_max: kl.In
    log: kl.In
    grad: kl.In
    factor: float
    ignored: int | None

    @kl.func
    def tile(self, index: Any) -> Any:
        (m, n), label = index, self.labels[index[0]][:, None]
        probabilities = kl.exp(self.x[m, n] - self.row_max[m][:, None] - self.log[m][:, None])
        share = kl.where(label == n.index, probabilities - 1, probabilities) * (self.grad[m] * self.factor)[:, None]
        return share if self.ignored is None else kl.where(label != self.ignored, share, 0)

    def elementwise_inputs(self) -> Sequence[DispatchTensor]:
        return (self.x,)


@kl.func
def _standardised(rows: Any, eps: float, centre: bool) -> Any:
    """The rows divided by their root mean square, and the reciprocal of that."""
    centred = rows - rows.mean(axis=1)[:, None] if centre else rows
    factor = (1 / kl.sqrt((centred * centred).mean(axis=1) + eps))[:, None]
    return centred * factor, factor


@kl.block
def normalise(
    x: kl.In, weight: kl.In | None, bias: kl.In | None, out: kl.Out, eps: float, centre: kl.Const[bool]
) -> None:
    """Layer normalisation, or without `centre` RMS normalisation."""
    for m in kl.grid(kl.tiles(x.shape[0])):
        rows = _standardised(x[m, :], eps, centre)[0]
        rows = rows if weight is None else rows * weight[:]
        out[m, :] = rows if bias is None else rows + bias[:]


@kl.block
def normalise_gradient(
    grad: kl.In,
    x: kl.In,
    weight: kl.In | None,
    out: kl.Out,
    weight_sums: kl.Out | None,
    bias_sums: kl.Out | None,
    span: int,
    eps: float,
    centre: kl.Const[bool],
) -> None:
    """Each block takes `span` rows, and writes one row of partial gradients for the weight and the bias."""
    count, n = x.shape
    for part in kl.grid(range(-(-count // span))):
        for_weight = for_bias = kl.zeros((n,), kl.widened(x.dtype))
        for m in kl.tiles(part * span, part * span + min(span, count - part * span)):
            g, (rows, factor) = grad[m, :], _standardised(x[m, :], eps, centre)
            if weight_sums is not None:
                for_weight += (g * rows).sum(axis=0)
            if bias_sums is not None:
                for_bias += g.sum(axis=0)
            g = g if weight is None else g * weight[:]
            along = g - rows * (g * rows).mean(axis=1)[:, None]
            out[m, :] = (along - g.mean(axis=1)[:, None] if centre else along) * factor
        if weight_sums is not None:
            weight_sums[part, :] = for_weight
        if bias_sums is not None:
            bias_sums[part, :] = for_bias
