"""Running sums and products. No block waits for another, and the order of additions follows from the shape alone.

Rows that fill the device take one pass. Fewer are cut into parts, whose totals are reduced and scanned first.
"""

from __future__ import annotations

from typing import Any

from ext import lang as kl
from ext.dispatch.tensor import DispatchTensor
from ext.dtypes import DType
from ext.kernels.folds import combine
from ext.kernels.reduce import fold
from ext.kernels.sizing import fresh, is_aligned, power_of_two, running_dtype, vector_width, viewed

_TILE = 2048  # elements that a block holds
_MAX_STEPS = 256  # of one running value: rounding error grows with them


@kl.func
def _multiply(left: Any, right: Any) -> Any:
    return (left[0] * right[0],)


@kl.block
def _along(
    x: kl.In,
    before: kl.In | None,
    out: kl.Out,
    tiles: int,
    size: kl.Const[int],
    op: kl.Const[str],
    dtype: kl.Const[DType],
) -> None:
    """Along the rows of a matrix, in parts of so many tiles. `before` has the total up to the end of each part."""
    (rows, n), span = x.shape, tiles * size
    for m, part in kl.grid(kl.tiles(rows, size=_TILE // size), range(-(-n // span))):
        carry = kl.full((m,), int(op == "mul"), dtype)
        if before is not None:
            carry = kl.load(before, (m, part - 1), int(op == "mul"))
        for k in kl.tiles(part * span, part * span + min(span, n - part * span), size=size):
            tile = x[m, k].astype(dtype)
            if op == "add":
                running, total = tile.cumsum(axis=1), tile.sum(axis=1)
            else:
                running, total = kl.scan(_multiply, (tile,), 1)[0], kl.reduce(_multiply, (tile,), 1)[0]
            out[m, k] = combine(op, carry[:, None], running)
            carry = combine(op, carry, total)


@kl.kernel
def _down(
    x: kl.In,
    before: kl.In | None,
    out: kl.Out,
    span: int,
    op: kl.Const[str],
    dtype: kl.Const[DType],
    way: kl.Const[Any],
) -> None:
    """Each thread goes down a part of some columns by itself, with several loads in flight."""
    (width, loads), neutral = way, int(op == "mul")
    o, part, i = kl.global_id(0), kl.global_id(1), kl.global_id(2) * width
    total = kl.vector(kl.cast(neutral, dtype), width=width)
    carry = total if before is None else kl.load(before, (o, part - 1, i), neutral, width=width)
    for k in range(part * span, part * span + min(span, x.shape[1] - part * span), loads):
        for step, value in enumerate([kl.load(x, (o, k + step, i), width=width) for step in range(loads)]):
            total = combine(op, total, kl.cast(value, dtype))
            kl.store(out, (o, k + step, i), total if before is None else combine(op, carry, total))


def _totals_before(x: DispatchTensor, op: str, span: int, dtype: DType) -> DispatchTensor | None:
    """The total up to the end of each part but the last."""
    (outer, n, inner), (a, b, c) = x.shape, x.strides
    if span >= n:
        return None
    (totals,) = fold(viewed(x, (outer, (n - 1) // span, span, inner), (a, b * span, b, c)), op, (2,), [dtype])
    scan(totals, op, before := fresh(x, totals.shape, dtype))
    return before


def _in_rows(x: DispatchTensor, op: str, out: DispatchTensor, dtype: DType) -> None:
    (rows, n, _), properties = x.shape, x.device.properties
    units, on_cpu = properties.compute_units, properties.kind == "cpu"
    # Where rows are plenty, short tiles waste less at their ends.
    size = min(
        next(each for each in (32, 128, 512, _TILE) if each >= min(n, _TILE)), 512 if rows >= 16 * units else _TILE
    )
    size = 512 if on_cpu else size
    blocks, tiles = -(-rows // (_TILE // size)), -(-n // size)
    whole = tiles <= (128 if on_cpu else 8) or blocks >= units * (1 if on_cpu else 2)
    tiles = min(tiles if whole else max(tiles * blocks // (units * (4 if on_cpu else 32)), 2), _MAX_STEPS)
    given = (x, _totals_before(x, op, tiles * size, dtype), out)
    matrices = [None if each is None else viewed(each, each.shape[:2], each.strides[:2]) for each in given]
    _along.launch(*matrices, tiles, size, op, dtype)


def _in_columns(x: DispatchTensor, op: str, out: DispatchTensor, dtype: DType) -> None:
    (outer, n, inner), properties = x.shape, x.device.properties
    width = min(vector_width(properties, dtype if properties.kind == "cpu" else out.dtype), power_of_two(inner))
    if properties.kind == "cpu":
        width, loads, span = min(4 * width, 64, power_of_two(inner)) if x.strides[2] == 1 else 1, 1, _MAX_STEPS
    else:
        width, loads = (width, 4) if is_aligned(x) and is_aligned(out) else (1, 8)
        plenty = outer * inner >= width * properties.compute_units * 256
        span = _MAX_STEPS if plenty else 64 if n <= 64 else 32
    before = _totals_before(x, op, span, dtype)
    _down.launch(x, before, out, span, op, dtype, (width, loads), threads=(outer, -(-n // span), -(-inner // width)))


def scan(x: DispatchTensor, op: str, out: DispatchTensor) -> None:
    """Write the running "add" or "mul" along the middle axis of [outer, n, inner], which is not empty."""
    rows = x.shape[2] == 1 and x.shape[1] > 8 and not x.dtype.is_complex and abs(x.strides[1]) <= 1
    (_in_rows if rows else _in_columns)(x, op, out, running_dtype(out.dtype))


@kl.func
def group_prefix(value: Any) -> Any:
    """The sum over the group's threads before this one, and over all. A barrier must come before it runs again."""
    count, running = kl.group_size(None) // kl.subgroup_size(), value
    if count > 32 or count == 0:
        return kl.group_scan(value, exclusive=True), kl.group_sum(value)
    for step in kl.unroll(kl.subgroup_size().bit_length() - 1):
        running += kl.subgroup_shuffle(running, kl.subgroup_lane() - (1 << step))
    totals = kl.shared(count, value.dtype)
    if kl.subgroup_lane() == kl.subgroup_size() - 1:
        totals[kl.subgroup_id()] = running
    kl.barrier()
    before, total = running - value, kl.cast(0, value.dtype)
    for other in kl.unroll(count):
        before, total = before + kl.where(other < kl.subgroup_id(), totals[other], 0), total + totals[other]
    return before, total
