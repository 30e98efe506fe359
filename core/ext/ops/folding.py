"""The kernels of the `reduce` primitive. A long axis is cut into pieces, whose results are reduced in turn."""

from __future__ import annotations

import math
from typing import Any

from ext import dtypes
from ext import lang as kl
from ext.compiler import Properties
from ext.dispatch import memory
from ext.dispatch.declare import implements
from ext.dispatch.table import KERNELS
from ext.dispatch.tensor import DispatchTensor
from ext.dtypes import DType
from ext.lang.recording import replayed
from ext.ops.creation import empty
from ext.ops.primitives import Primitives

_MAX_TURNS = 256  # of one running sum: rounding error grows with it


@kl.func
def combine(op: str, a: Any, b: Any) -> Any:
    """One step of a reduction or a scan."""
    return a + b if op == "add" else a * b if op == "mul" else kl.minimum(a, b) if op == "min" else kl.maximum(a, b)


@kl.kernel
def _along_rows(
    x: kl.In,
    out: kl.Out,
    piece: int,
    op: kl.Const[str],
    dtype: kl.Const[DType],
    neutral: kl.Const[Any],
    width: kl.Const[int],
) -> None:
    """One group for each piece of each row. `piece` counts turns."""
    o, i, part = kl.group_id(0), kl.group_id(1), kl.group_id(2)
    step = kl.group_size(2) * width
    start = part * piece * step
    total = kl.vector(kl.cast(neutral, dtype), width=width)
    for k in range(start + kl.local_id(2) * width, start + min(piece * step, x.shape[2] - start), step):
        total = combine(op, total, kl.cast(kl.load(x, (o, i, k), 0 if op == "add" else x[o, i, 0], width=width), dtype))
    if op != "add":
        result = kl.group_min(min(total)) if op == "min" else kl.group_max(max(total))
    elif dtype.is_complex:
        result = kl.group_sum(complex(sum(total.real), sum(total.imag)))
    else:
        result = kl.group_sum(sum(total))
    if kl.local_id(2) == 0:
        out[o, part, i] = result


@kl.kernel
def _across_rows(x: kl.In, out: kl.Out, piece: int, op: kl.Const[str], dtype: kl.Const[DType]) -> None:
    """One thread for each piece of each column."""
    o, part, i = kl.global_id(0), kl.global_id(1), kl.global_id(2)
    start = part * piece
    total = kl.cast(x[o, start, i], dtype)
    for k in range(start + 1, start + min(piece, x.shape[1] - start)):
        total = combine(op, total, kl.cast(x[o, k, i], dtype))
    out[o, part, i] = total


for _kernel in (_along_rows, _across_rows):
    _kernel._fusing(x=math.inf, out=math.inf)


def vector_width(properties: Properties, dtype: DType) -> int:
    """Lanes for a kernel that streams along rows: a CPU fills its registers, and a GPU moves 16 bytes at once."""
    itemsize = max(dtype.itemsize, 4) if properties.kind == "cpu" else dtype.itemsize
    return min(max(properties.vector_bytes // itemsize, 1), 64)


def running_dtype(dtype: DType) -> DType:
    """The dtype of a running sum or product."""
    return dtypes.widened(dtype) if dtype.is_float or dtype.bits >= 32 else dtypes.int32


def power_of_two(least: int) -> int:
    """The least power of two that is at least this."""
    return 1 << max(least - 1, 0).bit_length()


@implements(Primitives.reduce, KERNELS)
@replayed
def _reduce(x: DispatchTensor, op: str, dtype: DType) -> DispatchTensor:
    device, properties = x.device, x.device.properties
    running = running_dtype(dtype)
    low, high = dtypes.int_range(running) if running.is_integer else (-math.inf, math.inf)
    on_cpu = properties.kind == "cpu"
    while True:
        outer, n, inner = x.shape
        width = vector_width(properties, x.dtype)
        along = n >= (width if on_cpu else 32) and (inner == 1 or abs(x.strides[1]) < abs(x.strides[2]))
        along &= op != "mul"  # groups have no product
        group = 1 if on_cpu or not along else min(max(power_of_two(n // (4 * width)), 32), properties.group_size)
        step = group * width if along else 1
        # A GPU needs far more threads than it has units to hide its latency, so there few rows get short pieces.
        turns = (
            _MAX_TURNS
            if on_cpu
            else min(max(x.size * group // (step * properties.compute_units * 2048), 16), _MAX_TURNS)
        )
        parts = -(-n // (step * turns))
        out = empty((outer, parts, inner), dtype=dtype if parts == 1 else running, device=device)
        if along:
            neutral = {"add": 0, "min": high, "max": low}[op]
            _along_rows.launch(
                x.mT,
                out,
                turns,
                op,
                running,
                neutral,
                width,
                groups=(outer, inner, parts),
                group=(1, 1, group),
            )
        elif inner == 1 and parts == 1:  # so that neighbouring threads take neighbouring rows
            _across_rows.launch(_swap_ends(x), _swap_ends(out), turns, op, running, threads=(1, 1, outer))
        else:
            _across_rows.launch(x, out, turns, op, running, threads=out.shape)
        if parts == 1:
            return memory.view(out, (outer, inner), None)
        x = out


def _swap_ends(x: DispatchTensor) -> DispatchTensor:
    return memory.view(x, x.shape[::-1], x.strides[::-1])
