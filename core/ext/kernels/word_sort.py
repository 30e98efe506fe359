"""Stable sorts of any real dtype on a CPU: from a sort of unsigned words, which need not be stable."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from ext import lang as kl
from ext.dispatch.tensor import DispatchTensor
from ext.dtypes import uint32, uint64
from ext.kernels import keys
from ext.kernels.sizing import fresh, viewed

#: It sorts each row of a dense matrix in place. So many low bits hold positions, which are in order already.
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
    """Where a word first stands in a sorted row; -1 if nowhere."""
    low, high = 0, words.shape[1]
    while low < high:
        middle = low + (high - low) // 2
        low, high = (middle + 1, high) if words[row, middle] < word else (low, middle)
    return kl.where((low < words.shape[1]) & (kl.load(words, (row, low)) == word), low, -1)


@kl.kernel
def _restore_ties(x: kl.In, words: kl.In, out: kl.Out, coding: kl.Const[Any], descending: kl.Const[bool]) -> None:
    """Zeros share one word, and so do NaNs. Their own bits go back in the order in which they stood."""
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


@kl.kernel
def _pack(x: kl.In, earlier: kl.In | None, words: kl.Out, coding: kl.Const[Any], descending: kl.Const[bool]) -> None:
    """Half of a rank, above a position. The high half comes in the order that sorted the low one."""
    row, i = kl.global_id(0), kl.global_id(1)
    bits = x[row, i] if earlier is None else x[row, kl.cast(earlier[row, i], uint32)]
    rank = kl.cast(_ranked(bits, coding, descending), uint64)
    words[row, i] = (rank if earlier is None else rank >> 32) << 32 | kl.cast(i, uint64)


@kl.kernel
def _unpack(words: kl.InOut, earlier: kl.In | None) -> None:
    row, i = kl.global_id(0), kl.global_id(1)
    position = kl.cast(words[row, i], uint32)
    words[row, i] = position if earlier is None else kl.cast(earlier[row, position], uint32)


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
    """Write the positions that put each row in order to a dense int64 matrix."""
    bits, coding, earlier = keys.as_bits(x), keys.coding_of(x.dtype), None
    final = viewed(order, order.shape, None, uint64)
    for words in (fresh(x, x.shape, uint64), final) if x.dtype.itemsize == 8 else (final,):
        _pack.launch(bits, earlier, words, coding, descending, threads=x.shape)
        sorter(words, 32)
        earlier, before = words, earlier
    _unpack.launch(final, before, threads=x.shape)
