"""Sorting, and searching what is sorted. Sorts are always stable, and NaN is greater than all else."""

from __future__ import annotations

import math
from numbers import Real
from typing import Any, Literal

import numpy as np

from ext import dtypes
from ext import lang as kl
from ext.dispatch.declare import extension, implements
from ext.dispatch.table import KERNELS
from ext.dispatch.tensor import DenseTensor, DispatchTensor, IntTensor, Mut
from ext.errors import DTypeError, InvalidArgument, ShapeError
from ext.kernels import radix, word_sort
from ext.kernels.sort import can_sort, sort_rows
from ext.ops import checks, reductions
from ext.ops.arithmetic import minimum, where
from ext.ops.comparisons import exactly_less, stand_in
from ext.ops.conversion import astype, copy
from ext.ops.creation import arange, beside, empty, empty_like, full, zeros_like
from ext.ops.gathering import pick, take
from ext.ops.inspection import finfo
from ext.ops.manipulation import broadcast_to, concat, moveaxis, reshape
from ext.ops.primitives import Primitives

_MAX_CHUNK = 64  # the longest chunk whose maximum `top_k` takes in its first pass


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


def _ordered(subject: str, x: DispatchTensor) -> DispatchTensor:
    if x.dtype.is_complex:
        raise DTypeError(f"{subject}: complex numbers have no order; take ext.abs or ext.real first")
    return x


def _real(subject: str, x: DispatchTensor) -> DispatchTensor:
    return astype(x, dtypes.uint8) if x.kind == "bool" else _ordered(subject, x)


def _rows(x: DispatchTensor, axis: int) -> tuple[DispatchTensor, tuple[int, ...]]:
    """A matrix with contiguous rows along the axis, and the shape from which it was merged."""
    moved = moveaxis(x, axis, -1)
    shape = moved.shape
    return reshape(moved, (math.prod(shape[:-1]), shape[-1]), copy=(abs(moved.strides[-1]) > 1) or None), shape


@kl.elementwise
def _in_chunk(chunk: Any, offset: Any, size: kl.Const[int]) -> Any:
    return chunk * size + offset


def _greatest(rows: DispatchTensor, k: int) -> DispatchTensor:
    """The positions of each row's k greatest elements. They all lie in the k chunks with the greatest maxima."""
    count, n = rows.shape
    if k == 1 and count:
        return reductions.argmax(rows, axis=1, keepdims=True)
    size = min(1 << max(math.isqrt(n // max(k, 1)).bit_length() - 1, 0), _MAX_CHUNK)
    if size < 4 or not count * k:
        return copy(_Sorting.sorted_order(rows, True)[:, :k])
    covered = n // size * size
    maxima = reductions.max(reshape(rows[:, :covered], (count, -1, size)), axis=2)
    chunks = _Sorting.sorted_rows(_greatest(maxima, k), False)
    candidates = reshape(_in_chunk(chunks[..., None], arange(size, device=rows.device), size), (count, -1))
    if covered < n:
        candidates = concat([candidates, broadcast_to(arange(covered, n, device=rows.device), (count, n - covered))], 1)
    return _at(candidates, _Sorting.sorted_order(_at(rows, candidates), True)[:, :k])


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
    def sorted_rows(rows: DenseTensor, descending: bool) -> DenseTensor:
        """Each row of a real matrix in order."""
        return _at(rows, _Sorting.sorted_order(_real("sort", rows), descending))

    @staticmethod
    def sort_words(words: Mut[IntTensor], ignored: int) -> None:
        """Sort each row of a dense uint32 or uint64 matrix in place. A CPU's sorts are built on it.

        Words that differ only in their `ignored` low bits are already in order.
        """
        raise NotImplementedError

    @staticmethod
    def sorted_places(keys: DenseTensor, values: DenseTensor, right: bool) -> IntTensor:
        """Where each of some values belongs among ascending keys. Both are vectors of real numbers."""
        high = full((1, values.size), keys.size, device=keys.device)
        return _bisect(keys[None], zeros_like(high), high, keys.size, values[None], right, False)[0]

    @staticmethod
    def argsort(x: DenseTensor, /, axis: int = -1, *, descending: bool = False, stable: bool = True) -> IntTensor:
        """The indices that sort `x` along an axis. Equal elements always keep their order.

        >>> ext.argsort(ext.asarray([30, 10, 20])).tolist()
        [1, 2, 0]
        """
        at = checks.axis_of("argsort", axis, x.ndim)
        rows, shape = _rows(_real("argsort", x), at)
        return moveaxis(reshape(_Sorting.sorted_order(rows, bool(descending)), shape), -1, at)

    @staticmethod
    def sort(x: DenseTensor, /, axis: int = -1, *, descending: bool = False, stable: bool = True) -> DenseTensor:
        """`x` in order along an axis.

        >>> ext.sort(ext.asarray([30, 10, 20])).tolist()
        [10, 20, 30]
        """
        at = checks.axis_of("sort", axis, x.ndim)
        rows, shape = _rows(_ordered("sort", x), at)
        return moveaxis(reshape(_Sorting.sorted_rows(rows, bool(descending)), shape), -1, at)

    @staticmethod
    def top_k(x: DenseTensor, k: int, /, axis: int = -1) -> tuple[DenseTensor, IntTensor]:
        """The `k` greatest elements along an axis, greatest first, and their indices. Ties go to the first.

        >>> values, indices = ext.top_k(ext.asarray([1, 9, 4]), 2)
        >>> values.tolist(), indices.tolist()
        ([9, 4], [1, 2])
        """
        at = checks.axis_of("top_k", axis, x.ndim)
        if not 0 <= k <= x.shape[at]:
            raise ShapeError(f"top_k: k={k} must be from 0 to the length of the axis, which is {x.shape[at]}")
        rows, shape = _rows(x, at)
        order = _greatest(_real("top_k", rows.detach()), int(k))
        values, indices = (moveaxis(reshape(each, (*shape[:-1], k)), -1, at) for each in (_at(rows, order), order))
        return values, indices

    @staticmethod
    def searchsorted(
        x1: DenseTensor,
        x2: DenseTensor | float,
        /,
        side: Literal["left", "right"] = "left",
        sorter: IntTensor | None = None,
    ) -> IntTensor:
        """Where each of `x2` would go in the ascending vector `x1`, or `x1[sorter]`: before or after its equals.

        >>> ext.searchsorted(ext.asarray([10, 20, 30]), ext.asarray([20, 25])).tolist()
        [1, 2]
        """
        if side not in ("left", "right"):
            raise InvalidArgument(f"searchsorted: side={side!r} is unknown; use 'left' or 'right'")
        if x1.ndim != 1 or (sorter is not None and sorter.shape != x1.shape):
            raise ShapeError(f"searchsorted needs a vector, and any sorter in its shape; got shape {x1.shape}")
        values = x2 if isinstance(x2, DispatchTensor) else _sought(x1, x2, side == "right")
        keys = x1 if sorter is None else take(x1, sorter)
        given = (_real("searchsorted", each) for each in (keys, reshape(values, -1)))
        return reshape(_Sorting.sorted_places(next(given), next(given), side == "right"), values.shape)


def _sought(keys: DispatchTensor, number: float, right: bool) -> DispatchTensor:
    """A number as a tensor that sorts to the same place among the keys, even if their dtype cannot hold it."""
    if keys.dtype.is_float and isinstance(number, Real):
        largest = finfo(keys).max
        value = number.item() if isinstance(number, np.generic) else number
        if largest < (value if right else -value) < math.inf:  # as an infinity, it would tie with an infinite key
            number = largest if right else -largest
    return beside(keys, stand_in(number, keys.dtype, "down" if right else "up"))


argsort = _Sorting.argsort
sort = _Sorting.sort
top_k = _Sorting.top_k
searchsorted = _Sorting.searchsorted


def _in_words(rows: DispatchTensor) -> bool:
    return rows.device.properties.kind == "cpu" and dtypes.uint64 in rows.device.properties.dtypes


implements(_Sorting.sort_words, KERNELS)(radix.sort_words)


@implements(_Sorting.sorted_order, KERNELS)
def _order(rows: DispatchTensor, descending: bool) -> Any:
    if not can_sort(rows):
        return NotImplemented
    order = empty_like(rows, dtype=checks.default_integer(rows.device))
    if rows.size and _in_words(rows):
        word_sort.sorted_order(rows, descending, _Sorting.sort_words, order)
    elif rows.size:
        sort_rows(rows, descending, None, order)
    return order


@implements(_Sorting.sorted_rows, KERNELS)
def _values(rows: DispatchTensor, descending: bool) -> Any:
    if not rows.size or not can_sort(rows):
        return NotImplemented
    if _in_words(rows):
        return word_sort.sorted_values(rows, descending, _Sorting.sort_words)
    sort_rows(rows, descending, values := empty_like(rows), None)
    return values


@kl.kernel
def _search(keys: kl.In, values: kl.In, out: kl.Out, right: kl.Const[bool]) -> None:
    """Every thread takes the same number of steps, with no branch."""
    value, low, size = values[kl.global_id()], 0, keys.shape[0]
    while size > 0:
        half = size - size // 2
        low += kl.where(_goes_first(keys[low + half - 1], value, right, False), half, 0)
        size -= half
    out[kl.global_id()] = low


@implements(_Sorting.sorted_places, KERNELS)
def _places(keys: DispatchTensor, values: DispatchTensor, right: bool) -> DispatchTensor:
    out = empty(values.shape, dtype=checks.default_integer(keys.device), device=keys.device)
    _search.launch(keys, values, out, right, threads=values.size)
    return out
