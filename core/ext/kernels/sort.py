"""Stable sorts of the rows of a matrix, for GPUs.

A short row is sorted by counting the smaller elements. A row that fits in a group's registers takes one launch of a
radix sort. A longer row takes one pass per byte: each tile builds a histogram of its digits, a scan turns those into
offsets, and each tile is sorted by the digit and scattered. Ranking needs shared memory and barriers, so these are
thread kernels.
"""

from __future__ import annotations

from typing import Any

from ext import dtypes
from ext import lang as kl
from ext.backend.layout import Layout
from ext.compiler import Properties, build
from ext.dispatch.tensor import DispatchTensor
from ext.dtypes import uint32
from ext.kernels import keys
from ext.kernels.scan import group_prefix, scan
from ext.kernels.sizing import fresh, power_of_two, viewed
from ext.lang.frontend.functions import Builtin

_COUNTED = 48  # the longest row that is sorted by counting
_ITEMS = 17
_RESIDENT = 512
_BYTE = 256  # the digits of a pass, and the threads of its groups
# A thread's words of counters. The digits d and d + 8 share one, and the spare ninth avoids bank conflicts.
_COUNTERS = 9


@kl.kernel
def _by_counting(
    x: kl.In, values: kl.Out | None, order: kl.Out | None, coding: kl.Const[Any], descending: kl.Const[bool]
) -> None:
    row, i = kl.global_id(0), kl.global_id(1)
    bits, place = x[row, i], 0
    own = keys.rank(keys.encoded(bits, coding), coding, descending)
    for j in range(x.shape[1]):
        other = keys.rank(keys.encoded(x[row, j], coding), coding, descending)
        place += int((other < own) | ((other == own) & (j < i)))
    if values is not None:
        values[row, place] = bits
    if order is not None:
        order[row, place] = i


@kl.func
def _places(digits: Any, counters: Any) -> Any:
    """Each item's stable rank in the group, by the low four bits of `digits`. A thread's items are consecutive."""
    own, threads = kl.local_index(), kl.group_size(None)
    for word in kl.unroll(_COUNTERS):
        counters[word * threads + own] = 0
    cells = [kl.cast(digit & 7, dtypes.int32) * threads + own for digit in digits]
    shifts = [(digit & 8) << 1 for digit in digits]
    for cell, shift in zip(cells, shifts):  # no other thread touches these, but one atomic is quicker than two accesses
        kl.atomic_add(counters, cell, kl.cast(1, uint32) << shift)
    kl.barrier()
    # Replace the counters by their exclusive prefix sum, ordered by digit and then by thread.
    counts = [counters[own * _COUNTERS + word] for word in range(_COUNTERS)]
    before, total = group_prefix(sum(counts[1:], counts[0]))
    before += total << 16
    for word in kl.unroll(_COUNTERS):
        counters[own * _COUNTERS + word] = before
        before += counts[word]
    kl.barrier()
    found = [kl.atomic_add(counters, cell, kl.cast(1, uint32) << shift) >> shift for cell, shift in zip(cells, shifts)]
    return [kl.cast(place & 0xFFFF, dtypes.int32) for place in found]


@Builtin
def _resident(threads: int) -> None:
    """Limit registers so that a multiprocessor holds this many threads. The compiler would use twice as many."""
    if "resident" in kl.properties().intrinsics:
        build.emit("resident", attr=max(threads // kl.group_size(None), 1))


@kl.func
def _moved(items: Any, targets: Any, sources: Any, buffer: Any) -> Any:
    """Permute the group's items through a shared buffer of words."""
    if items[0].dtype.bits == 64:
        low, high = [
            _moved([kl.cast(item >> shift, uint32) for item in items], targets, sources, buffer) for shift in (0, 32)
        ]
        return [kl.cast(b, dtypes.uint64) << 32 | kl.cast(a, dtypes.uint64) for a, b in zip(low, high)]
    for item, target in zip(items, targets):
        buffer[target] = item
    kl.barrier()
    found = [buffer[source] for source in sources]
    kl.barrier()
    return found


@kl.func
def _arrangements(count: int) -> Any:
    """A thread's positions in a tile: blocked for ranking, and striped for coalescing."""
    own = kl.local_index()
    return [own * count + k for k in range(count)], [own + k * kl.group_size(None) for k in range(count)]


@kl.func
def _digit(key: Any, shift: Any, mask: int, coding: Any, descending: bool) -> Any:
    return kl.cast(keys.rank(key, coding, descending) >> shift, uint32) & mask


@kl.func
def _quotient(position: Any, inverse: Any) -> Any:
    """A position in a tile, divided by a row's length. float32 is exact enough for that, and far quicker."""
    return int((kl.cast(position, dtypes.float32) + 0.5) * inverse)


@kl.kernel(unchecked=True)
def _in_one_group(
    x: kl.In,
    values: kl.Out | None,
    order: kl.Out | None,
    rows: int,
    row_digits: int,
    coding: kl.Const[Any],
    descending: kl.Const[bool],
    count: kl.Const[int],
    several: kl.Const[bool],
) -> None:
    """Each group sorts some rows together: by key, and then by row if there are `several`."""
    _resident(_RESIDENT)
    threads, n, first = kl.group_size(), x.shape[1], kl.group_id() * rows
    buffer, counters = kl.shared(threads * count, uint32), kl.shared(threads * _COUNTERS, uint32)
    consecutive, strided = _arrangements(count)
    inverse, size = 1 / kl.cast(n, dtypes.float32), min(rows, x.shape[0] - first) * n
    lines = [_quotient(at, inverse) if several else 0 for at in strided]
    items = [
        kl.where(
            at < size, keys.encoded(kl.load(x, (first + line, at - line * n)), coding), keys.last(coding, descending)
        )
        for at, line in zip(strided, lines)
    ]
    items, origins = _moved(items, strided, consecutive, buffer), [kl.cast(at, uint32) for at in consecutive]
    carried = order is not None or several
    for turn in range(coding[1] // 4 + row_digits):
        if several and turn >= coding[1] // 4:
            digits = [kl.cast(_quotient(at, inverse) >> 4 * turn - coding[1], uint32) & 15 for at in origins]
        else:
            digits = [_digit(item, 4 * turn, 15, coding, descending) for item in items]
        places = _places(digits, counters)
        if carried and coding[1] <= 16:  # the other half of a key's word holds its original position
            both = _moved([item | at << 16 for item, at in zip(items, origins)], places, consecutive, buffer)
            items, origins = [each & 0xFFFF for each in both], [each >> 16 for each in both]
        else:
            items = _moved(items, places, consecutive, buffer)
            origins = _moved(origins, places, consecutive, buffer) if carried else origins
    items = items if values is None else _moved(items, consecutive, strided, buffer)
    origins = origins if order is None else _moved(origins, consecutive, strided, buffer)
    for at, item, origin in zip(strided, items, origins):
        line = _quotient(at, inverse) if several else 0
        if at < size:
            if values is not None:
                values[first + line, at - line * n] = keys.decoded(item, coding)
            if order is not None:
                order[first + line, at - line * n] = kl.cast(origin, dtypes.int32) - line * n


@kl.kernel(unchecked=True)
def _count_digits(
    x: kl.In, counts: kl.Out, shift: int, coding: kl.Const[Any], descending: kl.Const[bool], count: kl.Const[int]
) -> None:
    """`counts` is [rows, digits, tiles]."""
    row, tile, own = kl.group_id(0), kl.group_id(1), kl.local_index()
    histogram, start = kl.shared(_BYTE, dtypes.int32), tile * (_BYTE * count)
    histogram[own] = 0
    strided = _arrangements(count)[1]
    given = [kl.load(x, (row, start + at)) for at in strided]
    kl.barrier()
    for at, bits in zip(strided, given):
        if at < x.shape[1] - start:
            kl.atomic_add(histogram, _digit(keys.encoded(bits, coding), shift, 255, coding, descending), 1)
    kl.barrier()
    counts[row, own, tile] = histogram[own]


@kl.kernel(unchecked=True)
def _distribute(
    x: kl.In,
    origins: kl.In | None,
    ends: kl.In,
    values: kl.Out | None,
    order: kl.Out | None,
    shift: int,
    coding: kl.Const[Any],
    descending: kl.Const[bool],
    count: kl.Const[int],
) -> None:
    """One pass. `ends` has the running sums of the digits' counts over the tiles. With no `origins` it is the first."""
    _resident(_RESIDENT)
    row, tile, own = kl.group_id(0), kl.group_id(1), kl.local_index()
    buffer, counters = kl.shared(_BYTE * count, uint32), kl.shared(_BYTE * _COUNTERS, uint32)
    offsets, start = kl.shared(_BYTE, dtypes.int32), tile * (_BYTE * count)
    (consecutive, strided), size = _arrangements(count), x.shape[1] - start
    given = [kl.load(x, (row, start + at)) for at in strided]
    # Thread d computes the global offset of the tile's items with digit d.
    earlier = kl.load(ends, (row, own, tile - 1))
    offsets[own] = group_prefix(ends[row, own, ends.shape[2] - 1] - ends[row, own, tile] + earlier)[0] + earlier

    # Each item is sorted as one word: its digit, above its position in the tile.
    digits = [_digit(keys.encoded(bits, coding), shift, 255, coding, descending) for bits in given]
    words = [kl.where(at < size, digit, 255) << 16 | kl.cast(at, uint32) for at, digit in zip(strided, digits)]
    words = _moved(words, strided, consecutive, buffer)
    words = _moved(words, _places([word >> 16 for word in words], counters), consecutive, buffer)
    words = _moved(words, _places([word >> 20 for word in words], counters), strided, buffer)
    sources = [kl.cast(word & 0xFFFF, dtypes.int32) for word in words]
    targets = [offsets[word >> 16] + at for word, at in zip(words, strided)]
    if values is not None:
        wide = [kl.cast(bits, keys.last(coding, False).dtype) for bits in given]
        for at, target, bits in zip(strided, targets, _moved(wide, strided, sources, buffer)):
            if at < size:
                values[row, target] = bits
    if order is not None:
        if origins is None:
            carried = [start + source for source in sources]
        else:
            carried = _moved([kl.load(origins, (row, start + at)) for at in strided], strided, sources, buffer)
        for at, target, origin in zip(strided, targets, carried):
            if at < size:
                order[row, target] = origin


def _items(properties: Properties) -> int:
    """Items per thread. An odd count avoids bank conflicts, and a tile holds 4,096 where shared memory allows."""
    if properties.max_shared_bytes >= 1 << 15:
        return _ITEMS
    return 5 if properties.subgroup_size >= 8 else 3  # with no subgroups, each prefix sum takes a word for each thread


def can_sort(x: DispatchTensor) -> bool:
    """Whether the device's groups are large enough, and a position in a row fits in 32 bits."""
    return x.device.properties.max_group_size >= _BYTE and x.shape[1] < (1 << 31) - (1 << 24)


def sort_rows(x: DispatchTensor, descending: bool, values: DispatchTensor | None, order: DispatchTensor | None) -> None:
    """Sort or argsort each row of a real matrix, into a new dense tensor."""
    (rows, n), properties, coding = x.shape, x.device.properties, keys.coding_of(x.dtype)
    source, target, count = keys.as_bits(x), None if values is None else keys.as_bits(values), _items(properties)
    threads = max(power_of_two(-(-n // count)), 32 if n > 16 * count else 128)
    if n <= _COUNTED:
        _by_counting.launch(source, target, order, coding, descending, threads=x.shape)
    elif threads <= min(properties.max_group_size, 512, properties.max_shared_bytes // (4 * (count + _COUNTERS + 1))):
        each = min(threads * count // n, rows)
        # The padding counts as later rows, so it must not wrap round to the first.
        digits = -(-((threads * count - 1) // n).bit_length() // 4) if each > 1 else 0
        arguments = (source, target, order, each, digits, coding, descending, count, each > 1)
        _in_one_group.launch(*arguments, groups=-(-rows // each), group=threads)
    else:
        _in_passes(source, target, order, coding, descending)


def _in_passes(
    x: DispatchTensor,
    values: DispatchTensor | None,
    order: DispatchTensor | None,
    coding: keys.Coding,
    descending: bool,
) -> None:
    (rows, n), count, passes = x.shape, _items(x.device.properties), x.dtype.itemsize
    tiles = -(-n // (_BYTE * count))
    counts, ends = (fresh(x, (rows, _BYTE, tiles), dtypes.int32) for _ in range(2))
    grid: dict[str, Any] = {"groups": (rows, tiles), "group": (1, _BYTE)}
    # Passes alternate between two pairs of keys and origins. The last but one uses scratch memory, and the one before
    # that the memory of the results.
    scratch = (
        fresh(x, x.shape) if passes > 1 else None,
        fresh(x, x.shape, uint32) if passes > 1 and order is not None else None,
    )
    reused: tuple[DispatchTensor | None, ...] = (values, None)
    if order is not None and passes > 2:
        halves = [
            DispatchTensor(x.device, order._storage, Layout.of(x.shape, uint32, None, k * x.size)) for k in (0, 1)
        ]
        roomy = values is None and order.dtype.bits == 64 and passes == 4
        reused = halves[1] if roomy else fresh(x, x.shape) if values is None else values, halves[0]
    source: Any = (x, None)
    for left in reversed(range(passes)):
        shift, target = 8 * (passes - 1 - left), scratch if left % 2 else reused if left else (values, order)
        _count_digits.launch(source[0], counts, shift, coding, descending, count, **grid)
        scan(viewed(counts, (rows * _BYTE, tiles, 1)), "add", viewed(ends, (rows * _BYTE, tiles, 1)))
        _distribute.launch(*source, ends, *target, shift, coding, descending, count, **grid)
        source = target
