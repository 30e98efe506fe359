"""Scans: cumulative sums, products, extremes and logsumexp."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from ext import dtypes, ops
from ext import lang as kl
from ext.aten.lowerings.pointwise import converted
from ext.aten.lowerings.reductions import with_an_axis
from ext.aten.lowerings.table import CallInfo, lowers
from ext.dispatch.tensor import DispatchTensor as Tensor


def _scan(name: str, function: Callable[..., Tensor]) -> None:
    @lowers(name, when=lambda call, *_: call.dtype is not dtypes.bool)
    def scan(call: CallInfo, x: Tensor, axis: int, _: Any) -> Tensor:
        return ops.reshape(function(with_an_axis(converted(x, call.dtype)), axis), call.shape)


_scan("cumsum", ops.cumulative_sum)
_scan("cumprod", ops.cumulative_prod)


@kl.func
def _combined(kind: str, left: Any, right: Any) -> Any:
    """Two (value, position) pairs as one. Of equal extremes PyTorch takes the last, and a NaN beats any number."""
    (a, i), (b, j) = left, right
    if kind == "logsumexp":
        larger = kl.maximum(a, b)
        return kl.where(kl.isinf(larger), larger, larger + kl.log1p(kl.exp(-abs(a - b)))), i
    tied = (a == b) | ((a != a) & (b != b))
    takes_right = kl.where(tied, j > i, (b != b) | ((b > a) if kind == "max" else (b < a)))
    return kl.where(takes_right, b, a), kl.where(takes_right, j, i)


@kl.block
def _cumulative(x: kl.In, out: kl.Out, positions: kl.Out | None, kind: kl.Const[str]) -> None:
    def combine(left: Any, right: Any) -> Any:
        return _combined(kind, left, right)

    for m in kl.grid(kl.tiles(x.shape[0])):
        carried = kl.full((m,), -math.inf, kl.widened(x.dtype)) if kind == "logsumexp" else x[m, 0]
        at = kl.zeros((m,), dtypes.int32)
        for n in kl.tiles(x.shape[1]):
            own = x[m, n], kl.zeros((m, n), dtypes.int32) + kl.cast(n.index, dtypes.int32)
            out[m, n], found = combine((carried[:, None], at[:, None]), kl.scan(combine, own, 1))
            if positions is not None:
                positions[m, n] = found
            carried, at = combine((carried, at), kl.reduce(combine, own, 1))


def _scanning(name: str, kind: str) -> None:
    def serves(call: CallInfo, x: Any, _: int) -> bool:
        return x.size < 1 << 31 and x.dtype is not dtypes.bool and call.device.engine.compiler is not None

    @lowers(name, when=serves)
    def scan(call: CallInfo, x: Tensor, axis: int) -> list[Tensor]:
        moved = ops.moveaxis(with_an_axis(x), axis, -1)
        rows = ops.reshape(moved, (-1, moved.shape[-1]))
        found = [ops.empty(rows.shape, each, device=x.device) for each in (x.dtype, dtypes.int32)[: len(call.results)]]
        _cumulative.launch(rows, found[0], found[1] if found[1:] else None, kind)
        return [ops.reshape(ops.moveaxis(ops.reshape(each, moved.shape), -1, axis), call.shape) for each in found]


_scanning("cummax", "max")
_scanning("cummin", "min")
_scanning("logcumsumexp", "logsumexp")
