"""Running sums and products. No block waits for another, and the order of additions follows from the shape alone.

Rows that fill the device take one pass. Fewer are cut into parts, whose totals are reduced and scanned first.
"""

from __future__ import annotations

import functools
from typing import Any

from ext import lang as kl
from ext.dispatch.tensor import DispatchTensor
from ext.dtypes import DType
from ext.kernels.folds import combine
from ext.kernels.reduce import fold
from ext.kernels.sizing import fresh, power_of_two, running_dtype, viewed

_MAX_TILES = 256  # that one carry runs through: rounding error grows with them


@kl.func
def _multiply(left: Any, right: Any) -> Any:
    return (left[0] * right[0],)


@kl.func
def _running(op: str, tile: Any) -> Any:
    """The scan of a tile along its second axis, and its totals."""
    if op == "add":
        return tile.cumsum(axis=1), tile.sum(axis=1)
    return kl.scan(_multiply, (tile,), 1)[0], kl.reduce(_multiply, (tile,), 1)[0]


@kl.block
def _along(x: kl.In, before: kl.In | None, out: kl.Out, span: int, op: kl.Const[str], dtype: kl.Const[DType]) -> None:
    """Along the rows of a matrix. `before` has the total up to the end of each part."""
    rows, n = x.shape
    for m, part in kl.grid(kl.tiles(rows), range(-(-n // span))):
        carry = kl.full((m,), int(op == "mul"), dtype)
        if before is not None:
            carry = kl.load(before, (m, part - 1), int(op == "mul"))
        for k in kl.tiles(part * span, part * span + min(span, n - part * span)):
            running, total = _running(op, x[m, k].astype(dtype))
            out[m, k] = combine(op, carry[:, None], running)
            carry = combine(op, carry, total)


@kl.block
def _across(x: kl.In, before: kl.In | None, out: kl.Out, span: int, op: kl.Const[str], dtype: kl.Const[DType]) -> None:
    """Along the middle one of three axes."""
    outer, n, inner = x.shape
    for m, part, i in kl.grid(kl.tiles(outer), range(-(-n // span)), kl.tiles(inner)):
        carry = kl.full((m, i), int(op == "mul"), dtype)
        if before is not None:
            carry = kl.load(before, (m, part - 1, i), int(op == "mul"))
        for k in kl.tiles(part * span, part * span + min(span, n - part * span)):
            running, total = _running(op, x[m, k, i].astype(dtype))
            out[m, k, i] = combine(op, carry[:, None, :], running)
            carry = combine(op, carry, total)


@functools.lru_cache(maxsize=256)
def _scheduled(along: bool, m: int, k: int, i: int) -> kl.BlockKernel:
    return _along.schedule(m=m, k=k) if along else _across.schedule(m=m, k=k, i=i)


def _tile(x: DispatchTensor, itemsize: int) -> tuple[int, int, int]:
    """A block's lengths on the three axes. Sizes go in factors of four, so that few kernels serve all shapes."""
    (outer, n, inner), properties = x.shape, x.device.properties
    size = 4096 if itemsize <= 4 else 2048

    def fitted(extent: int, most: int) -> int:
        return min(power_of_two(extent) << power_of_two(extent).bit_length() % 2 * (extent > 1), most)

    if properties.kind == "cpu":
        i = fitted(inner, size // 8)
        k = fitted(n, min(size // i, 1024))
    else:
        i = fitted(inner, 128 if outer * inner >= properties.compute_units * 512 else 32)
        # Where blocks are plenty, short steps waste less at the end of a row.
        k = fitted(n, min(size // i, 512 if outer >= properties.compute_units * 32 else size))
    return size // (i * k), k, i


def scan(x: DispatchTensor, op: str, out: DispatchTensor) -> None:
    """Write the running "add" or "mul" along the middle axis of a real [outer, n, inner], which is not empty."""
    (outer, n, inner), properties, dtype = x.shape, x.device.properties, running_dtype(out.dtype)
    m, k, i = _tile(x, dtype.itemsize)
    blocks, tiles, units = -(-outer // m) * -(-inner // i), -(-n // k), properties.compute_units
    wanted = units * 4 if properties.kind == "cpu" else units * 32
    whole = tiles <= (64 if properties.kind == "cpu" else 8) or blocks >= units * (1 if properties.kind == "cpu" else 2)
    span, before = k * min(tiles if whole else max(tiles * blocks // wanted, 2), _MAX_TILES), None
    if span < n:
        parts, (a, b, c) = -(-n // span) - 1, x.strides  # nothing follows the last part
        (totals,) = fold(viewed(x, (outer, parts, span, inner), (a, b * span, b, c)), op, (2,), [dtype])
        scan(totals, op, before := fresh(x, totals.shape, dtype))
    tensors = [x, before, out]
    if inner == 1:
        tensors = [None if each is None else viewed(each, each.shape[:2], each.strides[:2]) for each in tensors]
    _scheduled(inner == 1, m, k, i).launch(*tensors, span, op, dtype)
