"""Stable sorts of any real dtype on a CPU, built on a sort of unsigned words that need not be stable."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from ext import lang as kl
from ext.dispatch.tensor import DispatchTensor
from ext.dtypes import uint32, uint64
from ext.kernels import keys
from ext.kernels.radix import bit_length, sort_range
from ext.kernels.reduce import fold
from ext.kernels.sizing import fresh, viewed

_PART = 1 << 14
_POSITION = (1 << 32) - 1

#: Sorts each row of a dense matrix in place. The integer counts the low bits, which hold sorted positions.
Sorter = Callable[[DispatchTensor, int], None]


@kl.func
def _ranked(bits: Any, coding: Any, descending: bool) -> Any:
    return keys.rank(keys.encoded(bits, coding), coding, descending)


@kl.kernel
def _to_words(x: kl.In, words: kl.Out, coding: kl.Const[Any], descending: kl.Const[bool]) -> None:
    at = kl.global_id(0), kl.global_id(1)
    words[at] = _ranked(x[at], coding, descending)


@kl.kernel
def _from_words(words: kl.In, out: kl.Out, coding: kl.Const[Any], descending: kl.Const[bool]) -> None:
    at = kl.global_id(0), kl.global_id(1)
    out[at] = keys.decoded(words[at] ^ keys.last(coding, not descending), coding)


@kl.func
def _first_place(words: Any, row: Any, word: Any) -> Any:
    """The first position of a word in a sorted row, or -1."""
    low, high = 0, words.shape[1]
    while low < high:
        middle = low + (high - low) // 2
        low, high = (middle + 1, high) if words[row, middle] < word else (low, middle)
    return kl.where((low < words.shape[1]) & (kl.load(words, (row, low)) == word), low, -1)


@kl.kernel
def _restore_ties(x: kl.In, words: kl.In, out: kl.Out, coding: kl.Const[Any], descending: kl.Const[bool]) -> None:
    """Both zeros have one key, and so do all NaNs. This restores their original bits, in their original order."""
    row = kl.group_id()
    zero, nan = [_ranked(bits, coding, descending) for bits in (0, coding[2] + 1)]
    next_zero, next_nan = _first_place(words, row, zero), _first_place(words, row, nan)
    if next_zero >= 0 or next_nan >= 0:
        magnitude = kl.cast((1 << coding[1] - 1) - 1, x.dtype)
        for i in range(x.shape[1]):
            size = x[row, i] & magnitude
            if size == 0:
                out[row, next_zero], next_zero = x[row, i], next_zero + 1
            elif size > kl.cast(coding[2], x.dtype):
                out[row, next_nan], next_nan = x[row, i], next_nan + 1


@kl.func
def _dropped(extremes: Any, row: Any) -> Any:
    """How many low bits to drop from a 64-bit key, less the row's minimum, to make room for a position."""
    return kl.cast(max(bit_length(extremes[1][row] - extremes[0][row]) - 32, 0), uint64)


@kl.kernel
def _pack(
    x: kl.In, extremes: tuple[kl.In, ...], words: kl.Out, coding: kl.Const[Any], descending: kl.Const[bool]
) -> None:
    """Up to 32 bits of a rank, above a position."""
    row, i = kl.global_id(0), kl.global_id(1)
    rank = kl.cast(_ranked(x[row, i], coding, descending), uint64)
    rank = rank - extremes[0][row] >> _dropped(extremes, row) if extremes else rank
    words[row, i] = rank << 32 | kl.cast(i, uint64)


@kl.kernel
def _unpack(words: kl.InOut) -> None:
    words[kl.global_id()] = kl.cast(words[kl.global_id()], uint32)


@kl.kernel(unchecked=True)
def _break_ties(
    x: kl.In,
    extremes: tuple[kl.In, ...],
    words: kl.In,
    spare: kl.InOut,
    out: kl.InOut,
    coding: kl.Const[Any],
    descending: kl.Const[bool],
) -> None:
    """Unpack, and sort each run of ties by the dropped bits. A thread takes the runs that start in its part."""
    row, i, n = kl.group_id(0), kl.group_id(1) * _PART, x.shape[1]
    stop, dropped = min(i + _PART, n), _dropped(extremes, row)
    while 0 < i < stop and words[row, i] >> 32 == words[row, i - 1] >> 32:
        i += 1
    while i < stop:
        end = i + 1
        while end < n and words[row, end] >> 32 == words[row, i] >> 32:
            end += 1
        tied = end - i > 1 and dropped > 0
        if tied:
            for k in range(i, end):
                position = words[row, k] & _POSITION
                rank = _ranked(x[row, position], coding, descending) - extremes[0][row]
                out[row, k] = rank << 64 - dropped >> 32 << 32 | position
            sort_range(out, spare, row, i, end, 32, False)
        for k in range(i, end):
            out[row, k] = (out[row, k] if tied else words[row, k]) & _POSITION
        i = end


def sorted_values(x: DispatchTensor, descending: bool, sorter: Sorter) -> DispatchTensor:
    """Each row of a matrix in order."""
    bits, coding, out = keys.as_bits(x), keys.coding_of(x.dtype), fresh(x, x.shape)
    words = fresh(x, x.shape, uint64 if x.dtype.itemsize == 8 else uint32)
    _to_words.launch(bits, words, coding, descending, threads=x.shape)
    sorter(words, 0)
    _from_words.launch(words, keys.as_bits(out), coding, descending, threads=x.shape)
    if x.dtype.is_float:
        _restore_ties.launch(bits, words, keys.as_bits(out), coding, descending, groups=x.shape[0], group=1)
    return out


def sorted_order(x: DispatchTensor, descending: bool, sorter: Sorter, order: DispatchTensor) -> None:
    """Argsort each row, into a dense int64 matrix."""
    bits, coding, out = keys.as_bits(x), keys.coding_of(x.dtype), viewed(order, order.shape, None, uint64)
    if x.dtype.itemsize < 8:
        _pack.launch(bits, (), out, coding, descending, threads=x.shape)
        sorter(out, 32)
        _unpack.launch(viewed(out, (x.size,)), threads=x.size)
        return
    _to_words.launch(bits, words := fresh(x, x.shape, uint64), coding, descending, threads=x.shape)
    extremes = [fold(words, name, (1,), [uint64])[0] for name in ("min", "max")]
    _pack.launch(bits, extremes, words, coding, descending, threads=x.shape)
    sorter(words, 32)
    groups = (x.shape[0], -(-x.shape[1] // _PART))
    _break_ties.launch(bits, extremes, words, fresh(words, x.shape), out, coding, descending, groups=groups, group=1)
