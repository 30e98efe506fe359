"""Stream compaction: the indices of a mask's true elements, and other vectors' elements at those indices.

Each chunk counts its true elements, a scan gives each chunk's output offset, and the chunks write their results. A GPU
collects them in shared memory first, so that its writes coalesce.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ext import dtypes
from ext import lang as kl
from ext.compiler import Properties
from ext.dispatch.tensor import DispatchTensor
from ext.dtypes import DType
from ext.kernels.scan import group_prefix, scan
from ext.kernels.sizing import fresh, group_threads, viewed
from ext.lang.recording import replayed

_WIDTH = 16  # bools that one thread takes at once
_CPU_PIECE = 8192


@kl.func
def _piece(properties: Properties) -> int:
    return _CPU_PIECE if properties.kind == "cpu" else kl.group_size() * _WIDTH


@kl.func
def _flags(mask: Any, start: Any) -> Any:
    return kl.cast(kl.load(mask, start, width=_WIDTH) != 0, dtypes.int32)


@kl.kernel
def _count(mask: kl.In, counts: kl.Out) -> None:
    size, total = _piece(kl.properties()), kl.vector(kl.cast(0, dtypes.int32), width=_WIDTH)
    for at in range(kl.local_id() * _WIDTH, size, kl.group_size() * _WIDTH):
        total += _flags(mask, kl.group_id() * size + at)
    count = kl.group_sum(sum(total))
    if kl.local_id() == 0:
        counts[kl.group_id()] = count


@kl.func
def _locate(position: Any, place: Any, indices: Any, extents: Any, origin: Any) -> None:
    """Write a position's coordinates. `extents` has those of all axes but the first."""
    rest = kl.cast(position, dtypes.uint64 if position.dtype.bits == 64 else dtypes.uint32)
    for out, extent in zip(indices[:0:-1], extents[::-1]):
        out[place], rest = rest % kl.cast(extent, rest.dtype), rest // kl.cast(extent, rest.dtype)
    indices[0][place] = rest if origin is None else kl.cast(rest, origin.dtype) + origin[0]


@kl.kernel
def _write(
    mask: kl.In,
    ends: kl.In,
    sources: tuple[kl.In, ...],
    targets: tuple[kl.Out, ...],
    indices: tuple[kl.Out, ...],
    extents: tuple[int, ...],
    origin: kl.In | None,
) -> None:
    piece, size = kl.group_id(), _piece(kl.properties())
    start, first = piece * size, kl.cast(kl.load(ends, piece - 1), kl.group_id().dtype)
    count, chosen = kl.cast(ends[piece], first.dtype) - first, kl.shared(size, dtypes.int32)
    if kl.properties().kind == "cpu":  # branchless: write every position, and advance only past a true one
        place, at = 0, 0
        while place < count:
            if any(kl.load(mask, start + at, width=_WIDTH) != 0):
                for lane in kl.unroll(_WIDTH):
                    chosen[place] = at + lane
                    place += int(kl.load(mask, start + at + lane) != 0)
            at += _WIDTH
    else:
        own = kl.local_id() * _WIDTH
        flags = _flags(mask, start + own)
        place = group_prefix(sum(flags))[0]
        for lane in kl.unroll(_WIDTH):
            if flags[lane] != 0:
                chosen[place] = own + lane
            place += flags[lane]
        kl.barrier()
    for k in range(kl.local_id(), count, kl.group_size()):
        position = start + chosen[k]
        for source, target in zip(sources, targets):
            target[first + k] = source[position]
        if len(indices):
            _locate(position, first + k, indices, extents, origin)


def _grid(mask: DispatchTensor) -> dict[str, Any]:
    properties = mask.device.properties
    if properties.kind == "cpu":
        return {"groups": -(-mask.size // _CPU_PIECE), "group": 1}
    threads = group_threads(properties) // (1 if properties.max_shared_bytes > 1 << 14 else 2)
    return {"groups": -(-mask.size // (threads * _WIDTH)), "group": threads}


@replayed
def count_pieces(mask: DispatchTensor) -> DispatchTensor:
    """The inclusive prefix sum of the chunks' counts of true elements. The vector must not be empty."""
    grid, dtype = _grid(mask), dtypes.int32 if mask.size < 1 << 31 else dtypes.int64
    counts, ends = (fresh(mask, (grid["groups"],), dtype) for _ in range(2))
    _count.launch(mask, counts, **grid)
    if counts.size == 1:
        return counts
    scan(viewed(counts, (1, counts.size, 1)), "add", viewed(ends, (1, counts.size, 1)))
    return ends


def selected(mask: DispatchTensor, ends: DispatchTensor, count: int, x: DispatchTensor) -> DispatchTensor:
    """The `count` elements of a vector at which the mask is true."""
    _write.launch(mask, ends, [x], [out := fresh(x, (count,))], (), (), None, **_grid(mask))
    return out


def coordinates(
    mask: DispatchTensor, ends: DispatchTensor, count: int, shape: tuple[int, ...], dtype: DType
) -> tuple[DispatchTensor, ...]:
    """The indices of the true elements, on each axis of the mask's original shape."""
    outputs = tuple(fresh(mask, (count,), dtype) for _ in shape)
    _write.launch(mask, ends, (), (), outputs, shape[1:], None, **_grid(mask))
    return outputs


def entries(
    mask: DispatchTensor,
    ends: DispatchTensor,
    count: int,
    origin: DispatchTensor,
    tables: Sequence[DispatchTensor],
    dtype: DType,
) -> list[DispatchTensor]:
    """The indices of the true elements plus `origin[0]`, then each table's elements at those indices."""
    keys, found = fresh(origin, (count,)), [fresh(mask, (count,), dtype) for _ in tables]
    _write.launch(mask, ends, tables, found, [keys], (), origin, **_grid(mask))
    return [keys, *found]
