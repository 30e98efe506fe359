"""Ops whose result's size depends on the data. Each reads from the device, and so waits for it."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np

from ext import dtypes
from ext.dispatch import memory
from ext.dispatch.declare import extension, implements
from ext.dispatch.table import KERNELS
from ext.dispatch.tensor import BoolTensor, DenseTensor, DispatchTensor, IntTensor
from ext.errors import ShapeError
from ext.kernels import compact, histogram
from ext.kernels.sizing import viewed
from ext.lang.recording import replayed
from ext.ops import checks, reductions
from ext.ops.arithmetic import imag, real, where
from ext.ops.comparisons import equal, not_equal
from ext.ops.conversion import astype
from ext.ops.creation import arange, empty, full
from ext.ops.gathering import take_checked
from ext.ops.inspection import finfo
from ext.ops.manipulation import concat, reshape, stack
from ext.ops.primitives import Primitives
from ext.ops.scans import cumulative_sum
from ext.ops.sorting import argsort, searchsorted, sort

_WORTH_A_WAIT = 1 << 16  # a GPU sorts this many elements in the time that it takes to read their range back


def _placed(target: DispatchTensor, index: DispatchTensor, values: DispatchTensor) -> DispatchTensor:
    """A vector, after `target[index] = values` with indices that are known to be in range."""
    if index.size:
        Primitives.scatter(*(reshape(each, (1, -1, 1)) for each in (target, index, values)))
    return target


def _positions(mask: DispatchTensor) -> DispatchTensor:
    """Where a vector of bools is true."""
    ranks = cumulative_sum(mask, include_initial=True)
    count = int(ranks[mask.size])
    spare = empty(count + 1, dtype=ranks.dtype, device=mask.device)  # the others all write 0 to its last element
    positions = where(mask, arange(mask.size, device=mask.device), 0)
    return _placed(spare, where(mask, ranks[:-1], count), positions)[:count]


def _changes(ordered: DispatchTensor) -> DispatchTensor:
    """Which elements of a vector differ from their predecessor."""
    return concat([full(min(ordered.size, 1), True, device=ordered.device), ordered[1:] != ordered[:-1]])


def _order(flat: DispatchTensor) -> DispatchTensor:
    if not flat.dtype.is_complex:
        return argsort(flat)
    order = argsort(imag(flat))
    return take_checked(order, argsort(take_checked(real(flat), order, 0)), 0)


def _sorted(x: DispatchTensor) -> DispatchTensor:
    flat = reshape(x, -1)
    return take_checked(flat, _order(flat), 0) if x.dtype.is_complex else sort(flat)


def _classes(flat: DispatchTensor) -> tuple[DispatchTensor, DispatchTensor, DispatchTensor]:
    """A vector's stable order, which sorted elements start a new value, and the inverse indices."""
    order = _order(flat)
    new = _changes(take_checked(flat, order, 0))
    return order, new, _placed(empty(flat.size, dtype=order.dtype, device=flat.device), order, cumulative_sum(new) - 1)


def _lengths(starts: DispatchTensor, size: int) -> DispatchTensor:
    """The lengths of the runs that start at these positions of a vector."""
    return concat([starts, full(1, size, device=starts.device)])[1:] - starts


def _runs(x: DispatchTensor, counts: bool) -> tuple[DispatchTensor, ...]:
    """The distinct values, and perhaps their counts, by sorting."""
    ordered = _sorted(x)
    if not counts:
        return (masked(ordered, _changes(ordered)),)
    (starts,) = nonzero(_changes(ordered))
    return take_checked(ordered, starts, 0), _lengths(starts, x.size)


def _among_sorted(a: DispatchTensor, b: DispatchTensor, valid: DispatchTensor | None) -> DispatchTensor:
    """Whether each of `a` equals some valid element of a real vector."""
    if valid is not None:
        stand_in = take_checked(b, reductions.argmax(valid), 0)
        return _among_sorted(a, where(valid, b, stand_in), None) & reductions.any(valid)
    ordered = sort(b)
    return take_checked(ordered, searchsorted(ordered[:-1], a), 0) == a


@extension(name="ext")
class _Sets:
    @staticmethod
    def nonzero(x: DenseTensor, /) -> tuple[IntTensor, ...]:
        """The indices of the elements that are not zero, in row-major order: one vector for each axis.

        >>> [axis.tolist() for axis in ext.nonzero(ext.asarray([[0, 7], [8, 0]]))]
        [[0, 1], [1, 0]]
        """
        if not x.ndim:
            raise ShapeError("nonzero needs a tensor with at least one axis")
        rest, found = _positions(reshape(astype(x, dtypes.bool, copy=False), -1)), []
        for extent in x.shape[:0:-1]:
            found.append(rest % extent)
            rest = rest // extent
        return (rest, *found[::-1])

    @staticmethod
    def unique_places(x: DenseTensor) -> tuple[IntTensor, IntTensor, IntTensor]:
        """Each distinct value's first position in the flattened tensor, the inverse indices, and the counts."""
        order, new, inverse = _classes(reshape(x, -1))
        (starts,) = _Sets.nonzero(new)
        return take_checked(order, starts, 0), reshape(inverse, x.shape), _lengths(starts, x.size)

    @staticmethod
    def unique_integers(x: IntTensor, counts: bool, places: bool) -> tuple[IntTensor, ...]:
        """The distinct values of a vector, followed by what is asked for.

        In order: the inverse indices if `places`, the counts if `counts`, and the first positions if both.
        """
        if not places:
            return _runs(x, counts)
        first, inverse, lengths = _Sets.unique_places(x)
        return (take_checked(x, first, 0), inverse, lengths, first)[: 4 if counts else 2]

    @staticmethod
    def extremes(x: IntTensor) -> IntTensor:
        """The minimum and the maximum of a vector."""
        return stack([reductions.min(x), reductions.max(x)])

    @staticmethod
    def isin(x1: DenseTensor | complex, x2: DenseTensor | complex, /, *, invert: bool = False) -> BoolTensor:
        """Whether each element of `x1` equals some element of `x2`; with `invert`, none.

        >>> ext.isin(ext.asarray([1, 2, 3]), ext.asarray([3, 1])).tolist()
        [True, False, True]
        """
        if not isinstance(x2, DispatchTensor):
            return (not_equal if invert else equal)(x1, _sought(x2, x1))
        if not isinstance(x1, DispatchTensor):
            return reductions.any(equal(x2, _sought(x1, x2))) ^ bool(invert)
        # Promoting both may round integers. So keep the integer dtype, and treat what it cannot hold as absent.
        dtype = next((x.dtype for x in (x1, x2) if x.kind == "int"), None) or checks.result_type(x1, x2)
        a, b = (astype(real(x) if x.dtype.is_complex and dtype.is_integer else x, dtype, copy=False) for x in (x1, x2))
        if b.size and not dtype.is_complex:
            found = _among_sorted(a, reshape(b, -1), None if x2.dtype is dtype else reshape(b == x2, -1))
            found = found if x1.dtype is dtype else found & (a == x1)
            return ~found if invert else found
        classes = _classes(concat([a, b], axis=None))[2]
        marks = full(classes.size + 1, False, device=a.device)
        held = where(reshape(b == x2, -1), classes[a.size :], classes.size)
        _placed(marks, held, full(b.size, True, device=a.device))
        found = reshape(take_checked(marks, classes[: a.size], 0), a.shape) & (a == x1)
        return ~found if invert else found


@extension(autodiff=True, name="ext")
class _Masks:
    @staticmethod
    def masked(x: DenseTensor, mask: BoolTensor) -> DenseTensor:
        """The elements at which a mask of the same shape is true."""
        return take_checked(reshape(x, -1), _Sets.nonzero(reshape(mask, -1))[0], 0)


def _flat(x: DispatchTensor) -> DispatchTensor:
    return viewed(x, (x.size,)) if x._layout.contiguous else reshape(x, -1)


def _last(ends: DispatchTensor) -> int:
    count: int = memory.view(ends, (), (), ends.size - 1).item()
    return count


def _counted(x: DispatchTensor) -> tuple[DispatchTensor, DispatchTensor, int]:
    """A tensor as a vector of bools or integers, the running counts of its pieces, and the last of those."""
    mask = _flat(x if x.kind == "int" else astype(x, dtypes.bool, copy=False))
    ends = compact.count_pieces(mask)
    return mask, ends, _last(ends)


implements(_Sets.extremes, KERNELS)(histogram.extremes)


@implements(_Sets.nonzero, KERNELS)
def _nonzero(x: DispatchTensor) -> Any:
    if not x.ndim or not x.size:
        return NotImplemented
    return compact.coordinates(*_counted(x), x.shape, checks.default_integer(x.device))


@implements(_Masks.masked, KERNELS)
def _masked(x: DispatchTensor, mask: DispatchTensor) -> Any:
    return compact.selected(*_counted(mask), _flat(x)) if x.size else NotImplemented


@replayed
def _tabulated(x: DispatchTensor, least: DispatchTensor, length: int, firsts: bool, classes: bool) -> Any:
    """The integers' counts and their `count_pieces`; if wanted, the inverse indices and the first positions."""
    table = histogram.tabulated(x, least, length, "add")
    found = [table, compact.count_pieces(table)]
    if classes:
        found.append(histogram.looked_up(cumulative_sum(table != 0, include_initial=True), x, least))
    return (*found, histogram.tabulated(x, least, length, "min")) if firsts else tuple(found)


@implements(_Sets.unique_integers, KERNELS)
def _by_table(x: DispatchTensor, counts: bool, places: bool) -> Any:
    """Integers whose range is no larger than their number are counted in a table, with no sort."""
    if x.size < (1 if x.device.properties.kind == "cpu" else _WORTH_A_WAIT):
        return NotImplemented
    low, high = (ends := extremes(x)).tolist()
    length = histogram.roomy(high - low + 1)
    if high - low >= x.size or not histogram.can_tabulate(x, length):
        return NotImplemented
    table, pieces, *more = _tabulated(x, ends, length, counts and places, places)
    tables = [table] * counts + more[1:]
    values, *found = compact.entries(table, pieces, _last(pieces), ends, tables, checks.default_integer(x.device))
    return values, *more[:1], *found


def _sought(number: Any, among: Any) -> Any:
    """A finite number that would overflow the float dtype is replaced by NaN, which equals nothing."""
    size = abs(number.item() if isinstance(number, np.generic) else number)
    return math.nan if among.dtype.is_float and finfo(among).max < size < math.inf else number


extremes = _Sets.extremes
masked = _Masks.masked
nonzero = _Sets.nonzero
isin = _Sets.isin


class UniqueAll(NamedTuple):
    """What `unique_all` returns."""

    values: DispatchTensor
    indices: DispatchTensor
    inverse_indices: DispatchTensor
    counts: DispatchTensor


class UniqueCounts(NamedTuple):
    """What `unique_counts` returns."""

    values: DispatchTensor
    counts: DispatchTensor


class UniqueInverse(NamedTuple):
    """What `unique_inverse` returns."""

    values: DispatchTensor
    inverse_indices: DispatchTensor


def unique_all(x: DenseTensor, /) -> UniqueAll:
    """The sorted distinct values, the index of each one's first occurrence, the inverse indices and the counts.

    Every NaN is distinct. A value's gradient goes to its first occurrence.

    >>> found = ext.unique_all(ext.asarray([7, 5, 7]))
    >>> found.values.tolist(), found.indices.tolist(), found.inverse_indices.tolist(), found.counts.tolist()
    ([5, 7], [1, 0], [1, 0, 1], [1, 2])
    """
    return _unique("unique_all", x)


def _unique(subject: str, x: DispatchTensor) -> UniqueAll:
    if (x := checks.tensor(subject, x)).kind == "int":
        values, inverse, counts, indices = _Sets.unique_integers(reshape(x, -1), True, True)
        return UniqueAll(values, indices, reshape(inverse, x.shape), counts)
    indices, inverse, counts = _Sets.unique_places(x)
    return UniqueAll(take_checked(reshape(x, -1), indices, 0), indices, inverse, counts)


def _distinct(subject: str, x: DispatchTensor, counts: bool) -> tuple[DispatchTensor, ...]:
    x = checks.tensor(subject, x)
    return _Sets.unique_integers(reshape(x, -1), counts, False) if x.kind == "int" else _runs(x, counts)


def unique_counts(x: DenseTensor, /) -> UniqueCounts:
    """The distinct values in order, and how often each occurs.

    >>> values, counts = ext.unique_counts(ext.asarray([7, 5, 7]))
    >>> values.tolist(), counts.tolist()
    ([5, 7], [1, 2])
    """
    return UniqueCounts(*_distinct("unique_counts", x, True))


def unique_inverse(x: DenseTensor, /) -> UniqueInverse:
    """The sorted distinct values, and each element's index among them.

    >>> values, inverse = ext.unique_inverse(ext.asarray([7, 5, 7]))
    >>> values.tolist(), inverse.tolist()
    ([5, 7], [1, 0, 1])
    """
    if (x := checks.tensor("unique_inverse", x)).kind == "int":
        values, inverse = _Sets.unique_integers(reshape(x, -1), False, True)
        return UniqueInverse(values, reshape(inverse, x.shape))
    found = _unique("unique_inverse", x)
    return UniqueInverse(found.values, found.inverse_indices)


def unique_values(x: DenseTensor, /) -> DispatchTensor:
    """The distinct values, in order.

    >>> ext.unique_values(ext.asarray([7, 5, 7])).tolist()
    [5, 7]
    """
    return _distinct("unique_values", x, False)[0]
