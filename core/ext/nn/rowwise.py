"""The softmax kernels. One group takes one row, so each element crosses the memory bus once each way."""

from __future__ import annotations

import math

from ext import lang as kl
from ext.dispatch.tensor import DispatchTensor
from ext.ops.creation import empty
from ext.ops.folding import power_of_two, vector_width

_MAX_HELD = 64  # elements in one thread's registers


@kl.kernel
def _in_registers(x: kl.In, out: kl.Out, log: kl.Const[bool], width: kl.Const[int], turns: kl.Const[int]) -> None:
    row = kl.group_id()
    starts = [(turn * kl.group_size() + kl.local_id()) * width for turn in range(turns)]
    pieces = [kl.load(x, (row, start), -math.inf, width=width) for start in starts]
    top = kl.group_max(max(max(pieces)))
    powers = [kl.exp(piece - top) for piece in pieces]
    total = kl.group_sum(sum(sum(powers[1:], powers[0])))
    finish = kl.log(total) if log else 1 / total
    for start, piece, power in zip(starts, pieces, powers):
        kl.store(out, (row, start), piece - top - finish if log else power * finish)


@kl.kernel
def _through_cache(x: kl.In, out: kl.InOut, log: kl.Const[bool], width: kl.Const[int]) -> None:
    row = kl.group_id()
    starts = range(kl.local_id() * width, x.shape[1], kl.group_size() * width)
    tops = kl.vector(-math.inf, width=width)
    for start in starts:
        tops = kl.maximum(tops, kl.load(x, (row, start), -math.inf, width=width))
    top = kl.group_max(max(tops))
    # On a CPU exp costs more than the cache does, so the powers wait in `out`, unless that would round them.
    parked = kl.properties().kind == "cpu" and not log and out.dtype.bits >= 32
    totals = kl.vector(0.0, width=width)
    for start in starts:
        power = kl.exp(kl.load(x, (row, start), -math.inf, width=width) - top)
        totals += power
        if parked:
            kl.store(out, (row, start), power)
    total = kl.group_sum(sum(totals))
    finish = kl.log(total) if log else 1 / total
    for start in starts:
        piece = kl.load(out if parked else x, (row, start), width=width)
        kl.store(
            out,
            (row, start),
            piece - top - finish if log else (piece if parked else kl.exp(piece - top)) * finish,
        )


def softmax_rows(x: DispatchTensor, log: bool) -> DispatchTensor:
    """The softmax, or its logarithm, of each row of a matrix."""
    rows, n = x.shape
    properties = x.device.properties
    out = empty((rows, n), dtype=x.dtype, device=x.device)
    width = vector_width(properties, x.dtype)
    if properties.kind == "cpu":
        _through_cache.launch(x, out, log, min(4 * width, 64) if n >= 512 else width, groups=rows, group=1)
        return out
    vectors = power_of_two(-(-n // width))
    group = min(max(vectors // 4, 32), 1 << properties.max_group_size.bit_length() - 1, 512)
    turns = max(vectors // group, 1)
    if turns * width <= _MAX_HELD:
        _in_registers.launch(x, out, log, width, turns, groups=rows, group=group)
    else:
        _through_cache.launch(x, out, log, width, groups=rows, group=group)
    return out
