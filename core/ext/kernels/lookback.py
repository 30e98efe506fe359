"""Single-pass scan of long rows on a GPU, by decoupled look-back.

Each group scans a tile, and publishes its total. The totals form a tree whose fan-out is the subgroup size, and a
node's last tile publishes the node's total. A tile's prefix is the sum of the earlier siblings of the tile and of its
ancestors. So the order of additions depends only on the shape.

No group relies on another's progress, which Apple's GPUs do not promise. One that has waited too long for a total
computes it from the input, by the same additions. This is the decoupled fallback of Smith, Levien and Owens.
"""

from __future__ import annotations

from typing import Any

from ext import dtypes
from ext import lang as kl
from ext.compiler import Properties
from ext.dispatch.tensor import DispatchTensor
from ext.dtypes import DType, uint32
from ext.kernels.reducers import combine
from ext.kernels.sizing import clear, fresh, group_threads, is_aligned

_PATIENCE = 512  # polls of a total, before the fallback computes it
_VECTORS = 8  # for each thread
_PIECE = 22  # payload bits in a word. The bits above them are all zero until the word is published.


@kl.func
def _over_lanes(op: str, value: Any) -> Any:
    """The exclusive and the inclusive scan over the subgroup's lanes."""
    lane = kl.subgroup_lane()
    for step in kl.unroll(kl.subgroup_size().bit_length() - 1):
        earlier = kl.subgroup_shuffle(value, lane - (1 << step))
        value = kl.where(lane >= 1 << step, combine(op, earlier, value), value)
    return kl.where(lane > 0, kl.subgroup_shuffle(value, lane - 1), int(op == "mul")), value


@kl.func
def _of_last_lane(value: Any) -> Any:
    return kl.subgroup_shuffle(value, kl.subgroup_size() - 1)


@kl.func
def _scanned(x: Any, tile: Any, part: Any, way: Any) -> Any:
    """Scan a subgroup's part of a tile. Returns this thread's positions and prefix sums, and the part's total."""
    op, dtype, width, count = way
    apart = kl.subgroup_size() * width
    first = tile * (kl.group_size(None) * width * count) + part * (apart * count) + kl.subgroup_lane() * width
    places = [first + k * apart for k in range(count)]
    given = [kl.load(x, (kl.group_id(0), at), int(op == "mul"), width=width) for at in places]
    total = kl.cast(int(op == "mul"), dtype)
    found: Any = ()
    for vector in given:
        lanes: Any = (kl.cast(vector[0] if width > 1 else vector, dtype),)
        for k in kl.unroll(1, width):
            lanes += (combine(op, lanes[-1], kl.cast(vector[k], dtype)),)
        before, upto = _over_lanes(op, lanes[-1])
        found += (combine(op, combine(op, total, before), kl.vector(*lanes)),)
        total = combine(op, total, _of_last_lane(upto))
    return places, found, total


@kl.func
def _publish(totals: Any, node: Any, value: Any) -> None:
    bits = kl.bitcast(value, dtypes.uint64 if value.dtype.bits == 64 else uint32)
    for k, shift in enumerate(kl.unroll(0, bits.dtype.bits, _PIECE)):
        kl.atomic_or(totals, (kl.group_id(0), k, node), kl.cast(bits >> shift, uint32) | 1 << _PIECE)


@kl.func
def _published(totals: Any, node: Any, dtype: DType) -> Any:
    """A node's total, and whether it is complete. Each word has its own flag, so no fence is needed."""
    bits, there = kl.cast(0, dtypes.uint64 if dtype.bits == 64 else uint32), True
    for k, shift in enumerate(kl.unroll(0, dtype.bits, _PIECE)):
        word = kl.atomic_or(totals, (kl.group_id(0), k, node), 0)
        bits, there = bits | kl.cast(word & (1 << _PIECE) - 1, bits.dtype) << shift, there & (word != 0)
    return kl.bitcast(bits, dtype), there


@kl.func
def _siblings(x: Any, totals: Any, starts: Any, level: int, first: Any, count: Any, patience: Any, way: Any) -> Any:
    """The totals of `count` nodes of one tree level, one per lane."""
    (op, dtype, _, _), lane, size = way, kl.subgroup_lane(), kl.subgroup_size()
    value, known, tries = kl.cast(int(op == "mul"), dtype), lane >= count, 0
    while True:
        if tries < patience and not known:
            found, known = _published(totals, starts[level] + first + lane, dtype)
            value = kl.where(known, found, value)
        missing, tries = kl.subgroup_min(kl.where(known, size, lane)), tries + 1
        if missing == size:
            break
        if tries >= patience:
            if level:
                child = (first + missing) * size
                children = _siblings(x, totals, starts, level - 1, child, size, min(patience, 1), way)
                total = _of_last_lane(_over_lanes(op, children)[1])
            else:
                total = kl.cast(int(op == "mul"), dtype)
                for part in range(kl.group_size(None) // size):
                    total = combine(op, total, _scanned(x, first + missing, part, way)[2])
            value, known = kl.where(lane == missing, total, value), known | (lane == missing)
    return value


@kl.kernel
def _scan(x: kl.In, out: kl.Out, totals: kl.InOut, starts: tuple[int, ...], patience: int, way: kl.Const[Any]) -> None:
    """`totals` is [rows, words, nodes], and starts as zeros. `starts` has the first node of each level."""
    (op, dtype, _, _), size, lane = way, kl.subgroup_size(), kl.subgroup_lane()
    parts, own = kl.group_size(None) // size, kl.subgroup_id()
    places, running, total = _scanned(x, kl.group_id(1), own, way)
    cells = kl.shared(parts + 1, dtype)
    if lane == 0:
        cells[own] = total
    kl.barrier()
    before = total = kl.cast(int(op == "mul"), dtype)
    for part in kl.unroll(parts):
        total = combine(op, total, cells[part])
        before = kl.where(part < own, total, before)
    if own == 0:
        node, closes, earlier = kl.group_id(1), True, kl.cast(int(op == "mul"), dtype)
        for level in kl.unroll(len(starts)):
            if closes and lane == 0:
                _publish(totals, starts[level] + node, total)
            digit = node % size
            others = _siblings(x, totals, starts, level, node - digit, digit, patience, way)
            below, upto = _over_lanes(op, kl.where(lane == digit, total, others))
            earlier, total = combine(op, kl.subgroup_shuffle(below, digit), earlier), _of_last_lane(upto)
            node, closes = node // size, closes & (digit == size - 1)
        if lane == 0:
            cells[parts] = earlier
    kl.barrier()
    before = combine(op, cells[parts], before)
    for at, vector in zip(places, running):
        kl.store(out, (kl.group_id(0), at), combine(op, before, vector))


def can_look_back(properties: Properties) -> bool:
    """Whether the device is a GPU with subgroups wide enough to keep the tree low."""
    return properties.kind == "gpu" and 8 <= properties.subgroup_size <= group_threads(properties)


def scan_rows(x: DispatchTensor, op: str, out: DispatchTensor, dtype: DType) -> None:
    """Scan a matrix's rows with "add" or "mul", accumulating in a real dtype of 32 or 64 bits."""
    (rows, n), properties = x.shape, x.device.properties
    width = min(16 // out.dtype.itemsize, 8) if is_aligned(x) and is_aligned(out) else 1
    count, threads = _VECTORS * (2 if width == 1 else 1), group_threads(properties)
    tiles = nodes = -(-n // (threads * width * count))
    starts = [0, tiles]
    while (nodes := -(-nodes // properties.subgroup_size)) > 1:
        starts.append(starts[-1] + nodes)
    clear(totals := fresh(x, (rows, -(-dtype.bits // _PIECE), -(-starts.pop() // 32) * 32), uint32))
    way = (op, dtype, width, count)
    _scan.launch(x, out, totals, starts, _PATIENCE, way, groups=(rows, tiles), group=(1, threads))
