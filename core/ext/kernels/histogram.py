"""Histograms of integers: how often each occurs in a vector, or where it first occurs."""

from __future__ import annotations

from typing import Any

from ext import dtypes
from ext import lang as kl
from ext.dispatch import memory
from ext.dispatch.tensor import DispatchTensor
from ext.kernels.reduce import fold, fold_into
from ext.kernels.sizing import clear, fresh, group_threads, viewed

_SHARED_BINS = 4096
_LOADS = 8  # loads that a thread has in flight
_NOWHERE = (1 << 31) - 1


@kl.func
def _bin(value: Any, least: Any) -> Any:
    wide = dtypes.int64 if value.dtype.bits == 64 else dtypes.int32
    return kl.cast(kl.cast(value, wide) - kl.cast(least, wide), dtypes.int32)


@kl.func
def _update(table: Any, place: Any, value: Any, op: str) -> None:
    (kl.atomic_add if op == "add" else kl.atomic_min)(table, place, value)


@kl.kernel
def _with_atomics(x: kl.In, least: kl.In, table: kl.InOut, op: kl.Const[str], shared: kl.Const[bool]) -> None:
    """A small table is built in shared memory first, since global atomics on a few addresses would contend."""
    blank, own, threads = 0 if op == "add" else _NOWHERE, kl.local_id(), kl.group_size()
    target = kl.shared(_SHARED_BINS, dtypes.int32) if shared else table
    if shared:
        for place in range(own, table.shape[0], threads):
            target[place] = blank
        kl.barrier()
    for start in range(kl.group_id() * (threads * _LOADS) + own, x.shape[0], kl.global_size() * _LOADS):
        places = [start + k * threads for k in range(_LOADS)]
        for at, value in zip(places, [kl.load(x, at) for at in places]):
            if at < x.shape[0]:
                _update(target, _bin(value, least[0]), 1 if op == "add" else at, op)
    if shared:
        kl.barrier()
        for place in range(own, table.shape[0], threads):
            if target[place] != blank:
                _update(table, place, target[place], op)


@kl.kernel(unchecked=True)
def _in_parts(x: kl.In, least: kl.In, tables: kl.InOut, op: kl.Const[str]) -> None:
    """Each CPU thread fills a private table."""
    part, size = kl.group_id(), -(-x.shape[0] // kl.group_count())
    for at in range(part * size, part * size + min(size, x.shape[0] - part * size)):
        place = part, _bin(x[at], least[0])
        tables[place] = tables[place] + 1 if op == "add" else min(tables[place], at)


def extremes(x: DispatchTensor) -> DispatchTensor:
    """The least and the greatest of a vector of integers, as a vector."""
    both = fresh(x, (2,))
    fold_into([memory.view(both, (), (), k) for k in range(2)], x, "extremes", (0,), 1.0)
    return both


def roomy(length: int) -> int:
    """A table's length, rounded up so that data with a similar range can replay the same launches."""
    unit = 1 << max(length.bit_length() - 4, 0)
    return -(-length // unit) * unit


def can_tabulate(x: DispatchTensor, length: int) -> bool:
    """Whether counts and positions fit in 32 bits."""
    return x.size > 0 and max(x.size, length) < 1 << 30


def tabulated(x: DispatchTensor, least: DispatchTensor, length: int, op: str) -> DispatchTensor:
    """`length` entries from `least[0]` on, which must cover x. "add" gives counts, and "min" first positions."""
    properties, blank = x.device.properties, 0 if op == "add" else _NOWHERE
    if properties.kind == "cpu":
        parts = max(min(properties.compute_units, x.size // max(2 * length, 1 << 15)), 1)
        clear(tables := fresh(x, (parts, length), dtypes.int32), blank)
        _in_parts.launch(x, least, tables, op, groups=parts, group=1)
        return fold(tables, op, (0,), [dtypes.int32])[0] if parts > 1 else viewed(tables, (length,))
    clear(table := fresh(x, (length,), dtypes.int32), blank)
    threads, shared = group_threads(properties), length <= _SHARED_BINS <= properties.max_shared_bytes // 4
    groups = min(-(-x.size // (threads * _LOADS)), max(8 * properties.compute_units, 64))
    _with_atomics.launch(x, least, table, op, shared, groups=groups, group=threads)
    return table


@kl.kernel
def _look_up(table: kl.In, x: kl.In, least: kl.In, out: kl.Out) -> None:
    out[kl.global_id()] = table[_bin(x[kl.global_id()], least[0])]


def looked_up(table: DispatchTensor, x: DispatchTensor, least: DispatchTensor) -> DispatchTensor:
    """Each element's entry in a table that starts at `least[0]`."""
    _look_up.launch(table, x, least, out := fresh(table, x.shape), threads=x.size)
    return out
