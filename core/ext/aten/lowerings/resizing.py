"""Resizing with antialiasing. PyTorch has decompositions for the other modes."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

from ext import dtypes, ops
from ext.aten.lowerings.table import CallInfo, lowers
from ext.aten.lowerings.windows import transposed_layer
from ext.dispatch.tensor import DispatchTensor as Tensor
from ext.nn.common import widened

Filter = Callable[[Tensor], Tensor]


def _triangle(d: Tensor) -> Tensor:
    return ops.maximum(1 - d, 0)


def _cubic(d: Tensor) -> Tensor:
    """Keys' filter, with a = -0.5."""
    return ops.where(d < 1, (1.5 * d - 2.5) * d * d + 1, ops.where(d < 2, ((2.5 - 0.5 * d) * d - 4) * d + 2, 0))


def _resampled(x: Tensor, axis: int, count: int, step: float, weigh: Filter, radius: int) -> Tensor:
    """`count` weighted means along a negative axis, `step` apart. The filter widens with the step."""
    width, length = max(step, 1.0), x.shape[axis]
    centres = (ops.arange(count, dtype=x.dtype, device=x.device)[:, None] + 0.5) * step
    first, end = (ops.astype(centres + side * radius * width + 0.5, dtypes.int32) for side in (-1, 1))
    taps = ops.maximum(first, 0) + ops.arange(2 * math.ceil(radius * width) + 1, dtype=dtypes.int32, device=x.device)
    inside = taps < ops.minimum(end, length)
    weights = ops.where(inside, weigh(ops.abs(ops.astype(taps, x.dtype) + 0.5 - centres) / width), 0)
    weights, key = weights / ops.sum(weights, 1, keepdims=True), (..., *[None] * (-1 - axis))
    return ops.sum(ops.where(inside[key], ops.take(x, ops.minimum(taps, length - 1), axis), 0) * weights[key], axis)


def _antialiased(mode: str, weigh: Filter, radius: int) -> None:
    def is_defined(call: CallInfo, x: Any, *args: Any) -> bool:
        """An axis that keeps its length is not resampled, so it must not be scaled."""
        return all(n != m or by in (None, 1) for n, m, by in zip(x.shape[2:], call.shape[2:], args[-2:]))

    @lowers(f"_upsample_{mode}2d_aa", kinds="float", when=is_defined)
    def resize(call: CallInfo, x: Tensor, counts: Sequence[int], corners: bool, *scales: float | None) -> Tensor:
        out = widened(x)
        # Gathering within rows is the slower pass, so it runs on the image with fewer rows.
        for axis in (-2, -1) if counts[-2] < x.shape[-2] else (-1, -2):
            length, count, scale = x.shape[axis], counts[axis], scales[axis]
            step = (length - 1) / max(count - 1, 1) * (count > 1) if corners else 1 / scale if scale else length / count
            out = out if count == length else _resampled(out, axis, count, step, weigh, radius)
        return out

    @lowers(f"_upsample_{mode}2d_aa_backward", kinds="float", when=is_defined)
    def resize_backward(call: CallInfo, grad: Tensor, counts: Sequence[int], shape: Any, *settings: Any) -> Tensor:
        return transposed_layer(lambda x: resize(call, x, counts, *settings), shape, widened(grad))


_antialiased("bilinear", _triangle, 1)
_antialiased("bicubic", _cubic, 2)
