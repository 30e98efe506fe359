"""Sorting, and searching what is sorted. The sort merges runs, so it is always stable. NaN is greater than all else."""

from __future__ import annotations

import math
from numbers import Real
from typing import Any, Literal

import numpy as np

from ext import dtypes
from ext import lang as kl
from ext.dispatch.declare import extension, implements
from ext.dispatch.table import KERNELS
from ext.dispatch.tensor import DenseTensor, DispatchTensor, IntTensor
from ext.errors import DTypeError, InvalidArgument, ShapeError
from ext.lang.recording import replayed
from ext.ops import checks
from ext.ops.arithmetic import minimum, where
from ext.ops.comparisons import exactly_less, stand_in
from ext.ops.conversion import astype
from ext.ops.creation import arange, beside, empty, empty_like, full, zeros_like
from ext.ops.gathering import pick, take
from ext.ops.inspection import finfo
from ext.ops.manipulation import broadcast_to, moveaxis, reshape
from ext.ops.primitives import Primitives

_RUN = 16  # elements that are first sorted by counting, and that one thread merges


@kl.func
def _precedes(a: Any, b: Any, descending: bool) -> Any:
    first, second = (b, a) if descending else (a, b)
    return exactly_less(first, second) | ((second != second) & (first == first))


@kl.elementwise
def _goes_first(key: Any, value: Any, if_equal: Any, descending: kl.Const[bool]) -> Any:
    return ~_precedes(value, key, descending) if if_equal else _precedes(key, value, descending)


def _at(rows: DispatchTensor, index: DispatchTensor) -> DispatchTensor:
    return reshape(pick(reshape(rows, (*rows.shape, 1)), reshape(index, (*index.shape, 1))), index.shape)


def _bisect(
    keys: DispatchTensor, low: Any, high: Any, span: int, values: DispatchTensor, if_equal: Any, descending: bool
) -> DispatchTensor:
    """For each value, where it belongs among its row's keys from `low` to `high`, at most `span` apart."""
    for _ in range(span.bit_length()):
        middle = low + (high - low) // 2
        beyond = (low < high) & _goes_first(_at(keys, minimum(middle, keys.shape[1] - 1)), values, if_equal, descending)
        low, high = where(beyond, middle + 1, low), where(beyond, high, middle)
    found: DispatchTensor = low
    return found


def _real(subject: str, x: DispatchTensor) -> DispatchTensor:
    if x.dtype.is_complex:
        raise DTypeError(f"{subject}: complex numbers have no order; take ext.abs or ext.real first")
    return astype(x, dtypes.uint8) if x.kind == "bool" else x


def _rows(x: DispatchTensor, axis: int) -> tuple[DispatchTensor, tuple[int, ...]]:
    moved = moveaxis(x, axis, -1)
    return reshape(moved, (math.prod(moved.shape[:-1]), moved.shape[-1])), moved.shape


@extension(autodiff=True, name="ext")
class _Sorting:
    @staticmethod
    def sorted_order(rows: DenseTensor, descending: bool) -> IntTensor:
        """The stable order of each row of a matrix of integers or real floats."""
        n = rows.shape[1]
        own = broadcast_to(arange(n, device=rows.device), rows.shape)
        order, run = astype(own, own.dtype), 1
        while run < n and rows.size:  # each element finds its place among those of the neighbouring run
            keys, second = _at(rows, order), own // run % 2 == 1
            pair = own // (2 * run) * (2 * run)
            other = minimum(where(second, pair, pair + run), n)
            ahead = _bisect(keys, other, minimum(other + run, n), run, keys, second, descending) - other
            merged, run = empty_like(order), 2 * run
            Primitives.scatter(merged[..., None], (pair + own % (run // 2) + ahead)[..., None], order[..., None])
            order = merged
        return order

    @staticmethod
    def sorted_places(keys: DenseTensor, values: DenseTensor, right: bool) -> IntTensor:
        """Where each of some values belongs among ascending keys. Both are vectors of real numbers."""
        high = full((1, values.size), keys.size, device=keys.device)
        return _bisect(keys[None], zeros_like(high), high, keys.size, values[None], right, False)[0]

    @staticmethod
    def argsort(x: DenseTensor, /, axis: int = -1, *, descending: bool = False, stable: bool = True) -> IntTensor:
        """The indices that sort `x` along an axis. Equal elements always keep their order."""
        at = checks.axis_of("argsort", axis, x.ndim)
        rows, shape = _rows(_real("argsort", x), at)
        return moveaxis(reshape(_Sorting.sorted_order(rows, bool(descending)), shape), -1, at)

    @staticmethod
    def sort(x: DenseTensor, /, axis: int = -1, *, descending: bool = False, stable: bool = True) -> DenseTensor:
        """`x` in order along an axis."""
        at = checks.axis_of("sort", axis, x.ndim)
        rows, shape = _rows(x, at)
        order = _Sorting.sorted_order(_real("sort", rows), bool(descending))
        return moveaxis(reshape(_at(rows, order), shape), -1, at)

    @staticmethod
    def searchsorted(
        x1: DenseTensor,
        x2: DenseTensor | float,
        /,
        side: Literal["left", "right"] = "left",
        sorter: IntTensor | None = None,
    ) -> IntTensor:
        """Where each of `x2` would go in the ascending vector `x1`, or `x1[sorter]`: before or after its equals."""
        if side not in ("left", "right"):
            raise InvalidArgument(f"searchsorted: side={side!r} is unknown; use 'left' or 'right'")
        if x1.ndim != 1 or (sorter is not None and sorter.shape != x1.shape):
            raise ShapeError(f"searchsorted needs a vector, and any sorter in its shape; got shape {x1.shape}")
        values = x2 if isinstance(x2, DispatchTensor) else _sought(x1, x2, side == "right")
        keys = x1 if sorter is None else take(x1, sorter)
        given = (_real("searchsorted", each) for each in (keys, reshape(values, -1)))
        return reshape(_Sorting.sorted_places(next(given), next(given), side == "right"), values.shape)


def _sought(keys: DispatchTensor, number: float, right: bool) -> DispatchTensor:
    """A number as a tensor that has the same place among the keys, although their dtype may not hold the number."""
    if keys.dtype.is_float and isinstance(number, Real):
        largest = finfo(keys).max
        value = number.item() if isinstance(number, np.generic) else number
        if largest < (value if right else -value) < math.inf:  # as an infinity, it would tie with an infinite key
            number = largest if right else -largest
    return beside(keys, stand_in(number, keys.dtype, "down" if right else "up"))


argsort = _Sorting.argsort
sort = _Sorting.sort
searchsorted = _Sorting.searchsorted


@kl.kernel
def _count_runs(x: kl.In, keys: kl.Out, order: kl.Out, descending: kl.Const[bool]) -> None:
    row, i = kl.global_id(0), kl.global_id(1)
    own, first = x[row, i], i // _RUN * _RUN
    place = first
    for j in range(first, min(first + _RUN, x.shape[1])):
        other = x[row, j]
        place += int(~_precedes(own, other, descending) if j < i else _precedes(other, own, descending))
    keys[row, place], order[row, place] = own, i


@kl.kernel
def _merge_runs(
    keys: kl.In, order: kl.In, new_keys: kl.Out, new_order: kl.Out, run: int, descending: kl.Const[bool]
) -> None:
    """Each thread makes a few elements of the result, after one search for where they start in both runs."""
    row, start, n = kl.global_id(0), kl.global_id(1) * _RUN, keys.shape[1]
    left = start // run // 2 * 2 * run
    right = left + min(run, n - left)
    end, done = right + min(run, n - right), start - left
    low, high = max(done - (end - right), 0), min(done, right - left)
    while low < high:
        middle = low + (high - low) // 2
        if _precedes(keys[row, right + done - middle - 1], keys[row, left + middle], descending):
            high = middle
        else:
            low = middle + 1
    a, b = left + low, right + done - low
    for place in range(start, min(start + _RUN, n)):
        x, y = kl.load(keys, (row, a)), kl.load(keys, (row, b))
        second = (a == right) | ((b < end) & _precedes(y, x, descending))
        new_keys[row, place], new_order[row, place] = kl.where(second, y, x), order[row, kl.where(second, b, a)]
        a, b = a + int(~second), b + int(second)


@implements(_Sorting.sorted_order, KERNELS)
@replayed
def _merge_sort(rows: DispatchTensor, descending: bool) -> DispatchTensor:
    (count, n), integer = rows.shape, checks.default_integer(rows.device)
    passes = max(-(-n // _RUN) - 1, 0).bit_length()
    pairs = [(empty_like(rows), empty_like(rows, dtype=integer)) for _ in range(1 + bool(passes))]
    _count_runs.launch(rows, *pairs[0], descending, threads=rows.shape)
    for number in range(passes):
        _merge_runs.launch(*pairs[0], *pairs[1], _RUN << number, descending, threads=(count, -(-n // _RUN)))
        pairs.reverse()
    return pairs[0][1]


@kl.kernel
def _search(keys: kl.In, values: kl.In, out: kl.Out, right: kl.Const[bool]) -> None:
    value, low, high = values[kl.global_id()], 0, keys.shape[0]
    while low < high:
        middle = low + (high - low) // 2
        beyond = _goes_first(keys[middle], value, right, False)
        low, high = kl.where(beyond, middle + 1, low), kl.where(beyond, high, middle)
    out[kl.global_id()] = low


@implements(_Sorting.sorted_places, KERNELS)
def _places(keys: DispatchTensor, values: DispatchTensor, right: bool) -> DispatchTensor:
    out = empty(values.shape, dtype=checks.default_integer(keys.device), device=keys.device)
    _search.launch(keys, values, out, right, threads=values.size)
    return out
