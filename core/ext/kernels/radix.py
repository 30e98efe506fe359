"""Stable radix sort of unsigned words on a CPU.

An MSD pass, on all threads, splits a long row into segments that fit in the cache. One thread then sorts each segment
with LSD passes of one byte, until few ties remain. Insertion sort finishes it.
"""

from __future__ import annotations

from typing import Any

from ext import dtypes
from ext import lang as kl
from ext.dispatch import memory
from ext.dispatch.tensor import DispatchTensor
from ext.kernels.reduce import fold
from ext.kernels.scan import scan
from ext.kernels.sizing import fresh, viewed

_SEGMENT = 1 << 12  # words, on average
_LONG = 1 << 15
_MAX_BITS = 11  # of the MSD digit. With more, a core would write more streams than its cache can combine.
_SHORT = 24  # words that insertion alone sorts


@kl.func
def bit_length(word: Any) -> Any:
    """The position after the highest bit that is set."""
    return word.dtype.bits - kl.cast(kl.clz(word), dtypes.int32)


@kl.func
def _digit(word: Any, shift: Any, mask: Any) -> Any:
    return kl.cast(word >> kl.cast(shift, word.dtype), dtypes.uint32) & kl.cast(mask, dtypes.uint32)


@kl.kernel(unchecked=True)
def _split(x: kl.In, least: kl.In, most: kl.In, table: kl.InOut, out: kl.Out | None, bits: int, ignored: int) -> None:
    """Count the digits into `table`, [rows, segments, parts]. With `out`, scatter by its prefix sums instead."""
    row, part, size = kl.group_id(0), kl.group_id(1), -(-x.shape[1] // kl.group_count(1))
    places, low = kl.shared(1 << _MAX_BITS, dtypes.int32), least[row] >> ignored << ignored
    shift, parts = max(bit_length(most[row] - low) - bits, ignored), table.shape[2]
    for segment in range(1 << bits):
        before = segment * parts + part - 1
        places[segment] = 0 if out is None or before < 0 else table[row, before // parts, before % parts]
    for i in range(part * size, min(part * size + size, x.shape[1])):
        segment = kl.cast(_digit(x[row, i] - low, shift, (1 << _MAX_BITS) - 1), dtypes.int32)
        place = places[segment]
        places[segment] = place + 1
        if out is not None:
            out[row, place] = x[row, i]
    if out is None:
        for segment in range(1 << bits):
            table[row, segment, part] = places[segment]


@kl.func
def _by_byte(source: Any, target: Any, row: Any, start: Any, stop: Any, shift: Any, places: Any) -> None:
    for digit in range(256):
        places[digit] = 0
    for i in range(start, stop):
        places[kl.cast(_digit(source[row, i], shift, 255), dtypes.int32)] += 1
    total = start
    for digit in range(256):
        places[digit], total = total, total + places[digit]
    for i in range(start, stop):
        word = source[row, i]
        digit = kl.cast(_digit(word, shift, 255), dtypes.int32)
        place = places[digit]
        places[digit] = place + 1
        target[row, place] = word


@kl.func
def _by_insertion(words: Any, row: Any, start: Any, stop: Any, moves: Any) -> Any:
    """Insertion sort with a budget of moves. Returns whether it finished."""
    i = start + 1
    while i < stop and moves >= 0:
        word = words[row, i]
        if words[row, i - 1] > word:
            j = i
            while j > start and words[row, j - 1] > word:
                words[row, j], j = words[row, j - 1], j - 1
            words[row, j], moves = word, moves - (i - j)
        i += 1
    return i >= stop


@kl.func
def sort_range(words: Any, spare: Any, row: Any, start: Any, stop: Any, ignored: Any, from_spare: bool) -> None:
    """Sort a range of a row of `words` in place. The kernel must be unchecked, with one thread per group."""
    places, source, varying = kl.shared(256, dtypes.int32), spare if from_spare else words, kl.cast(0, words.dtype)
    for i in range(start, stop):
        varying |= source[row, i] ^ source[row, start]
    top, in_spare = bit_length(varying), from_spare
    wanted = 0 if stop - start <= _SHORT else (bit_length(kl.cast(stop - start, dtypes.uint32)) + 9) // 8 * 8
    while True:
        low = max(top - wanted, ignored)
        for shift in range(low, top, 8):
            if _digit(varying, shift, 255) != 0:
                if in_spare:
                    _by_byte(spare, words, row, start, stop, shift, places)
                else:
                    _by_byte(words, spare, row, start, stop, shift, places)
                in_spare = not in_spare
        if in_spare:
            for i in range(start, stop):
                words[row, i] = spare[row, i]
        if low == ignored or _by_insertion(words, row, start, stop, 2 * (stop - start) + _SHORT**2):
            break
        wanted, in_spare = 64, False


@kl.kernel(unchecked=True)
def _sort_segments(words: kl.InOut, spare: kl.InOut, ends: kl.In | None, ignored: int) -> None:
    """With `ends`, [rows, segments], the words come from `spare`."""
    row, segment = kl.group_id(0), kl.group_id(1)
    start, stop = (0, words.shape[1]) if ends is None else (kl.load(ends, (row, segment - 1)), ends[row, segment])
    sort_range(words, spare, row, start, stop, ignored, ends is not None)


def sort_words(words: DispatchTensor, ignored: int) -> None:
    """Sort each row of a dense matrix in place. The `ignored` low bits must already be in order among ties."""
    (rows, n), units = words.shape, words.device.properties.compute_units
    spare, ends, bits = fresh(words, words.shape), None, 0
    if n > _LONG:
        bits, parts = min((n // _SEGMENT).bit_length() + 2, _MAX_BITS), min(-(-2 * units // rows), n // _LONG)
        extremes = [fold(words, name, (1,), [words.dtype])[0] for name in ("min", "max")]
        counts, totals = (fresh(words, (rows, 1 << bits, parts), dtypes.int32) for _ in range(2))
        _split.launch(words, *extremes, counts, None, bits, ignored, groups=(rows, parts), group=1)
        scan(viewed(counts, (rows, parts << bits, 1)), "add", viewed(totals, (rows, parts << bits, 1)))
        _split.launch(words, *extremes, totals, spare, bits, ignored, groups=(rows, parts), group=1)
        ends = memory.view(totals, (rows, 1 << bits), (parts << bits, parts), parts - 1)
    _sort_segments.launch(words, spare, ends, ignored, groups=(rows, 1 << bits), group=1)
