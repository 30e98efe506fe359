"""Sort keys: a map from each real dtype to unsigned integers that keeps the order, with NaN last.

Sorts only ever move bits, so no device can round a value or flush it to zero.
"""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from ext import dtypes
from ext import lang as kl
from ext.dispatch.tensor import DispatchTensor
from ext.dtypes import DType
from ext.kernels.sizing import viewed

#: A dtype's category and bits, and for a float the bits of the greatest value that is not NaN.
Coding = tuple[str, int, int]


@functools.cache
def coding_of(dtype: DType) -> Coding:
    """What the kernels need to know of a real dtype."""
    word, greatest = dtypes.integer(8 * dtype.itemsize, signed=False), 0
    if dtype.is_float:
        top = np.array(448 if dtype is dtypes.float8_e4m3fn else np.inf, dtype.dtype)  # that one has no infinity
        greatest = int(top.view(word.dtype))
    return dtype.category, word.bits, greatest


def as_bits(x: DispatchTensor) -> DispatchTensor:
    """A view of the elements as unsigned integers."""
    return viewed(x, x.shape, x.strides, dtypes.integer(8 * x.dtype.itemsize, signed=False))


@kl.func
def _word(number: int, coding: Any) -> Any:
    return kl.cast(number, dtypes.uint64 if coding[1] == 64 else dtypes.uint32)


@kl.func
def encoded(bits: Any, coding: Any) -> Any:
    """The key of a value's bits, at least 32 bits wide. Floats are rotated so that negative NaNs sort last too."""
    category, size, greatest = coding
    sign, ones = _word(1 << size - 1, coding), _word((1 << size) - 1, coding)
    bits = kl.cast(bits, sign.dtype)
    if category != "float":
        return bits ^ sign if category == "int" else bits
    return (bits ^ kl.where(bits >= sign, ones, sign)) - _word((1 << size - 1) - 1 - greatest, coding) & ones


@kl.func
def decoded(key: Any, coding: Any) -> Any:
    """The inverse of `encoded`."""
    category, size, greatest = coding
    sign, ones = _word(1 << size - 1, coding), _word((1 << size) - 1, coding)
    if category != "float":
        return key ^ sign if category == "int" else key
    turned = key + _word((1 << size - 1) - 1 - greatest, coding) & ones
    return turned ^ kl.where(turned >= sign, sign, ones)


@kl.func
def rank(key: Any, coding: Any, descending: bool) -> Any:
    """The key to compare: both zeros are equal, and so are all NaNs."""
    category, size, greatest = coding
    ones = _word((1 << size) - 1, coding)
    if category == "float":
        tied = kl.where(key == _word(greatest, coding), _word(greatest + 1, coding), key)
        key = kl.where(key > _word(2 * greatest + 1, coding), ones, tied)
    return key ^ ones if descending else key


@kl.func
def last(coding: Any, descending: bool) -> Any:
    """The key that sorts last."""
    return _word(0 if descending else (1 << coding[1]) - 1, coding)
