"""Prefix sums and products. The order of additions depends only on the shape and the device.

One pass suffices if there are enough rows or columns to fill the device, and for long rows on a GPU (`lookback`).
Otherwise the axis is split, and the splits' totals are reduced and scanned first.
"""

from __future__ import annotations

from typing import Any

from ext import lang as kl
from ext.dispatch.tensor import DispatchTensor
from ext.dtypes import DType
from ext.kernels.lanes import moved_up, picked
from ext.kernels.lookback import can_look_back, scan_rows
from ext.kernels.reduce import fold
from ext.kernels.reducers import combine
from ext.kernels.sizing import fresh, is_aligned, power_of_two, running_dtype, vector_width, viewed

_TILE = 2048  # elements that a block holds
_MAX_STEPS = 256  # terms in one accumulator: rounding error grows with their number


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
    """Scan a matrix's rows, in splits of some tiles. `before` holds the inclusive scan of the splits' totals."""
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
def _in_vectors(
    x: kl.In,
    before: kl.In | None,
    out: kl.Out,
    span: int,
    op: kl.Const[str],
    dtype: kl.Const[DType],
    width: kl.Const[int],
) -> None:
    """A CPU thread scans one split of a row. Each vector is scanned in its register, in log2(width) steps."""
    row, part, neutral, run = kl.group_id(0), kl.group_id(1), int(op == "mul"), width * _MAX_STEPS
    carry = kl.cast(neutral, dtype) if before is None else kl.load(before, (row, part - 1), neutral)
    stop = part * span + min(span, x.shape[1] - part * span)
    for start in range(part * span, stop, run):
        total = kl.vector(kl.cast(neutral, dtype), width=width)
        for k in range(start, start + min(run, stop - start), width):
            running = kl.cast(kl.load(x, (row, k), neutral, width=width), dtype)
            for step in kl.unroll(width.bit_length() - 1):
                running = combine(op, moved_up(running, 1 << step, neutral), running)
            kl.store(out, (row, k), combine(op, carry, combine(op, total, running)))
            total = combine(op, total, picked(running, width - 1, width, 1))
        carry = combine(op, carry, total[0])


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
    """Each thread scans one split of some columns, with several loads in flight."""
    (width, loads), neutral = way, int(op == "mul")
    o, part, i = kl.global_id(0), kl.global_id(1), kl.global_id(2) * width
    total = kl.vector(kl.cast(neutral, dtype), width=width)
    carry = total if before is None else kl.load(before, (o, part - 1, i), neutral, width=width)
    for k in range(part * span, part * span + min(span, x.shape[1] - part * span), loads):
        for step, value in enumerate([kl.load(x, (o, k + step, i), width=width) for step in range(loads)]):
            total = combine(op, total, kl.cast(value, dtype))
            kl.store(out, (o, k + step, i), total if before is None else combine(op, carry, total))


def _totals_before(x: DispatchTensor, op: str, span: int, dtype: DType) -> DispatchTensor | None:
    """The inclusive scan of the splits' totals, without the last."""
    (outer, n, inner), (a, b, c) = x.shape, x.strides
    if span >= n:
        return None
    (totals,) = fold(viewed(x, (outer, (n - 1) // span, span, inner), (a, b * span, b, c)), op, (2,), [dtype])
    scan(totals, op, before := fresh(x, totals.shape, dtype))
    return before


def _matrices(*given: DispatchTensor | None) -> list[Any]:
    return [None if each is None else viewed(each, each.shape[:2], each.strides[:2]) for each in given]


def _in_rows_on_cpu(x: DispatchTensor, op: str, out: DispatchTensor, dtype: DType) -> None:
    (rows, n, _), properties = x.shape, x.device.properties
    width = max(min(vector_width(properties, dtype), power_of_two(n)), 4)
    # Splitting reads the input twice, which pays only if it puts several more threads to work.
    parts = properties.compute_units // rows if 2 * rows < properties.compute_units else 1
    span = min(max(-(-n // (parts * width)), _MAX_STEPS * 16), _MAX_STEPS**2) * width
    given = _matrices(x, _totals_before(x, op, span, dtype), out)
    _in_vectors.launch(*given, span, op, dtype, width, groups=(rows, -(-n // span)), group=1)


def _in_rows(x: DispatchTensor, op: str, out: DispatchTensor, dtype: DType) -> None:
    (rows, n, _), units = x.shape, x.device.properties.compute_units
    # With many rows, short tiles waste less on padding.
    size = next(each for each in (32, 128, 512, _TILE) if each >= min(n, 512 if rows >= 16 * units else _TILE))
    blocks, tiles = -(-rows // (_TILE // size)), -(-n // size)
    if n > 8 * _TILE and can_look_back(x.device.properties):
        source, target = _matrices(x, out)
        scan_rows(source, op, target, dtype)
        return
    whole = n <= 8 * _TILE or (blocks >= 2 * units and tiles <= _MAX_STEPS)
    tiles = tiles if whole else min(max(tiles * blocks // (units * 32), 2), _MAX_STEPS)
    _along.launch(*_matrices(x, _totals_before(x, op, tiles * size, dtype), out), tiles, size, op, dtype)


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
    """Scan the middle axis of [outer, n, inner] with "add" or "mul". The tensor must not be empty."""
    on_cpu = x.device.properties.kind == "cpu"
    rows = x.shape[2] == 1 and x.shape[1] > (2 if on_cpu else 8) and not x.dtype.is_complex and abs(x.strides[1]) <= 1
    (_in_columns if not rows else _in_rows_on_cpu if on_cpu else _in_rows)(x, op, out, running_dtype(out.dtype))


@kl.func
def group_prefix(value: Any) -> Any:
    """The exclusive prefix sum over the group, and the total. Call `barrier` before calling this again."""
    count, running = kl.group_size(None) // kl.subgroup_size(), value
    if count > 32 or count == 0:
        # One word for each thread, which is half of what `group_scan` and `group_sum` would take together.
        own, threads = kl.local_index(), kl.group_size(None)
        sums = kl.shared(threads, value.dtype)
        for step in kl.unroll((threads - 1).bit_length()):
            sums[own] = running
            kl.barrier()
            running += kl.load(sums, own - (1 << step))
            kl.barrier()
        sums[own] = running
        kl.barrier()
        return running - value, sums[threads - 1]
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
