"""Ops that roll or repeat elements."""

from __future__ import annotations

import itertools
import math
from typing import Any

from ext.dispatch.declare import extension, implements
from ext.dispatch.table import KERNELS
from ext.dispatch.tensor import DenseTensor, DispatchTensor, IntTensor
from ext.errors import InvalidArgument, ShapeError
from ext.kernels import positions
from ext.ops import checks, reductions
from ext.ops.conversion import astype
from ext.ops.creation import arange, empty_like
from ext.ops.gathering import take_checked
from ext.ops.manipulation import broadcast_to, concat, reshape, window
from ext.ops.scans import cumulative_sum
from ext.ops.sorting import searchsorted


def _shifts(x: DispatchTensor, shift: Any, axis: Any) -> list[tuple[int, int]]:
    """Each axis that `roll` names, with its shift."""
    shifts = checks.integers("roll", "shift", shift)
    axes = (0,) * len(shifts) if axis is None else checks.integers("roll", "axis", axis)
    if len(shifts) not in (1, len(axes)):
        raise ShapeError(f"roll: shift={shift} and axis={axis} differ in length")
    ndim = 1 if axis is None else x.ndim
    return [(checks.axis_of("roll", given, ndim), own) for given, own in zip(axes, shifts * len(axes))]


@extension(autodiff=True, name="ext")
class _Repeating:
    @staticmethod
    def roll(x: DenseTensor, /, shift: int | tuple[int, ...], axis: int | tuple[int, ...] | None = None) -> DenseTensor:
        """Shift elements along some axes, or the flattened tensor. Those that leave one end come in at the other.

        >>> ext.roll(ext.arange(4), 1).tolist()
        [3, 0, 1, 2]
        """
        rolled = reshape(x, -1) if axis is None else x
        for at, own in _shifts(x, shift, axis):
            n, whole = rolled.shape[at], [range(extent) for extent in rolled.shape]
            cut = n - own % max(n, 1)
            parts = (window(rolled, (*whole[:at], part, *whole[at + 1 :])) for part in (range(cut, n), range(cut)))
            rolled = concat(list(parts), axis=at)
        return reshape(rolled, x.shape)

    @staticmethod
    def tile(x: DenseTensor, repetitions: tuple[int, ...], /) -> DenseTensor:
        """`x` repeated whole along each axis. The shorter of its shape and `repetitions` gets leading ones.

        >>> ext.tile(ext.asarray([1, 2]), (2,)).tolist()
        [1, 2, 1, 2]
        """
        counts = checks.shape_of("tile", repetitions)
        pairs = list(itertools.zip_longest(counts[::-1], x.shape[::-1], fillvalue=1))[::-1]
        spaced = reshape(x, tuple(n for _, extent in pairs for n in (1, extent)))
        spread = broadcast_to(spaced, tuple(itertools.chain(*pairs)))
        return reshape(spread, tuple(map(math.prod, pairs)), copy=True)

    @staticmethod
    def repeat(x: DenseTensor, repeats: int | IntTensor, /, axis: int | None = None) -> DenseTensor:
        """Repeat each element along an axis, or of the flattened tensor. `repeats` is one count, or one for each.

        >>> ext.repeat(ext.asarray([1, 2]), 2).tolist()
        [1, 1, 2, 2]
        """
        flat = reshape(x, -1) if axis is None else x
        at = checks.axis_of("repeat", axis or 0, flat.ndim)
        before, n, after = flat.shape[:at], flat.shape[at], flat.shape[at + 1 :]
        if not isinstance(repeats, DispatchTensor):
            (count,) = checks.shape_of("repeat", [repeats])
            spread = broadcast_to(reshape(flat, (*before, n, 1, *after)), (*before, n, count, *after))
            return reshape(spread, (*before, n * count, *after), copy=True)
        if repeats.shape not in ((), (1,), (n,)):
            raise ShapeError(f"repeat: counts of shape {repeats.shape} do not fit an axis of length {n}")
        counts = astype(broadcast_to(repeats, (n,)), checks.default_integer(x.device))
        ends = cumulative_sum(counts, include_initial=True)
        if reductions.any(counts < 0) or reductions.any(ends < 0):
            raise InvalidArgument("repeat: a count is negative, or their sum too large")
        return take_checked(flat, searchsorted(ends[1:], arange(int(ends[n]), device=x.device), side="right"), at)


roll = _Repeating.roll
tile = _Repeating.tile
repeat = _Repeating.repeat


@implements(roll, KERNELS)
def _roll(x: DispatchTensor, shift: Any, axis: Any) -> Any:
    """On a GPU, several axes take one pass. A CPU is faster with copies of whole blocks."""
    pairs = _shifts(x, shift, axis)
    if axis is None or len(pairs) < 2 or not x.size or x.device.properties.kind == "cpu":
        return NotImplemented
    shifts = [sum(own for at, own in pairs if at == k) % n for k, n in enumerate(x.shape)]
    positions.rolled.launch(x, out := empty_like(x), shifts, threads=x.shape)
    return out
