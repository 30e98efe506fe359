"""The grouped matmuls of a mixture of experts. `ends` gives where each group's run of rows ends."""

from __future__ import annotations

from typing import Any

from ext import nn, ops
from ext.aten.lowerings.table import CallInfo, lowers
from ext.dispatch.tensor import DispatchTensor as Tensor
from ext.nn.linear_layers import routed_outer


def _experts(ends: Tensor, rows: int) -> Tensor:
    """Each row's group. A row past the last end gets no valid group, so its product is zero."""
    return ops.searchsorted(ends, ops.arange(rows, dtype=ends.dtype, device=ends.device), "right")


@lowers("_grouped_mm transformers::grouped_mm_fallback", kinds="float", when=lambda call, *args: not any(args[3:4]))
def _grouped_product(call: CallInfo, a: Tensor, b: Tensor, ends: Tensor | None, *_: Any) -> Tensor:
    """The groups divide the rows of `a`, the columns of `b`, or the summed axis if both are matrices."""
    if ends is None:
        return a @ b
    if b.ndim == 3:
        return nn.routed_linear(a, b.mT, _experts(ends, len(a)))
    if a.ndim == 3:
        return _grouped_product(call, b.mT, a.mT, ends).mT
    return routed_outer(a.mT, b, _experts(ends, len(b)), len(ends))


@lowers("transformers::grouped_mm_fallback_backward", kinds="float")
def _grouped_product_backward(call: CallInfo, x: Tensor, w: Tensor, ends: Tensor, grad: Tensor) -> list[Tensor]:
    experts = _experts(ends, len(x))
    return [nn.routed_linear(grad, w, experts), routed_outer(x, grad, experts, len(ends))]
