"""Padding, with NumPy's arguments."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, Literal

import numpy as np

from ext import lang as kl
from ext import ops
from ext.autodiff.rules import backward
from ext.dispatch.declare import extension, implements
from ext.dispatch.structs import struct
from ext.dispatch.table import KERNELS
from ext.dispatch.tensor import DenseTensor, DispatchTensor
from ext.errors import InvalidArgument, ShapeError
from ext.kernels.sizing import viewed
from ext.kernels.tile_sources import TileSource, box_schedule, positions_of, store
from ext.ops.conversion import copy
from ext.ops.creation import fitted

Widths = tuple[tuple[int, int], ...]
Mode = Literal["constant", "edge", "reflect", "symmetric", "wrap"]


def _widths(given: Any, ndim: int) -> Widths:
    try:
        widths = np.broadcast_to(given, (ndim, 2))
    except ValueError:
        widths = None
    if widths is None or widths.dtype.kind not in "iu" or (widths < 0).any():
        raise ShapeError(
            f"pad: pad_width must be one width, one (before, after) pair, or a pair for each of the {ndim} axes, "
            f"in whole numbers from 0; got {given!r}"
        )
    return tuple((before, after) for before, after in widths.tolist())


def _inside(shape: tuple[int, ...], widths: Widths) -> tuple[slice, ...]:
    return tuple(slice(before, extent - after) for extent, (before, after) in zip(shape, widths))


@kl.func
def _source(place: Any, extent: Any, mode: str) -> Any:
    """The source element of a position on a padded axis. Positions count from the first unpadded element."""
    if mode == "edge":
        return min(max(place, 0), extent - 1)
    if mode == "wrap":
        return place % extent
    mirror = 2 * extent - 1 - (mode == "reflect")
    place %= max(mirror + (mode == "symmetric"), 1)
    return min(place, mirror - place)


@kl.elementwise
def _sources(place: Any, extent: int, mode: kl.Const[str]) -> Any:
    return _source(place, extent, mode)


@extension(autodiff=True, name="ext.nn")
class _Padding:
    @staticmethod
    def bordered(x: DenseTensor, widths: Widths, value: complex) -> DenseTensor:
        """`pad` with a constant, for checked widths."""
        out = ops.full([n + sum(pair) for n, pair in zip(x.shape, widths)], value, dtype=x.dtype, device=x.device)
        out[_inside(out.shape, widths)] = x
        return out

    @staticmethod
    def extended(x: DenseTensor, widths: Widths, mode: str) -> DenseTensor:
        """`pad` in the other modes, for checked widths."""
        out = x
        for axis, (extent, (before, after)) in enumerate(zip(x.shape, widths)):
            if before or after:
                places = ops.arange(-before, extent + after, device=x.device)
                out = ops.take(out, _sources(places, extent, mode), axis=axis)
        return copy(x) if out is x else out

    @staticmethod
    def pad(
        x: DenseTensor,
        /,
        pad_width: int | Sequence[int] | Sequence[Sequence[int]],
        mode: Mode = "constant",
        *,
        constant_values: complex = 0,
    ) -> DenseTensor:
        """`x` with a border, as `numpy.pad` makes it. `pad_width` is a (before, after) for each axis, or for all.

        >>> ext.nn.pad(ext.asarray([1, 2, 3]), (2, 1), "reflect").tolist()
        [3, 2, 1, 2, 3, 2]
        """
        widths = _widths(pad_width, x.ndim)
        if mode == "constant":
            return bordered(x, widths, constant_values)
        if mode not in ("edge", "reflect", "symmetric", "wrap"):
            raise InvalidArgument(f"pad: mode={mode!r} is unknown; use constant, edge, reflect, symmetric or wrap")
        if constant_values != 0:
            raise InvalidArgument(f"pad: constant_values has no meaning with mode={mode!r}")
        for axis, (extent, pair) in enumerate(zip(x.shape, widths)):
            if any(pair) and not extent:
                raise ShapeError(f"pad: axis {axis} of shape {x.shape} is empty, so only a constant can extend it")
        return _Padding.extended(x, widths, mode)


bordered = _Padding.bordered
pad = _Padding.pad


@struct
class _Pad(TileSource):
    x: kl.In
    before: tuple[int, ...]
    #: Which axes have a border.
    padded: kl.Const[tuple[bool, ...]]
    mode: kl.Const[str]
    value: kl.Const[Any]

    @kl.func
    def tile(self, index: Any) -> Any:
        along = zip(positions_of(index), self.before, self.x.shape, self.padded)
        if self.mode == "constant":
            return kl.load(self.x, tuple([at - first if own else at for at, first, _, own in along]), self.value)
        return self.x[tuple([_source(at - first, n, self.mode) if own else at for at, first, n, own in along])]


def _run(x: DispatchTensor, widths: Widths, mode: str, value: Any) -> Any:
    if not (x.ndim and x.size) or x.dtype.is_complex:
        return NotImplemented
    out = ops.empty([n + sum(pair) for n, pair in zip(x.shape, widths)], x.dtype, device=x.device)
    plain = next((axis for axis, pair in enumerate(widths) if any(pair)), x.ndim) if x._layout.contiguous else 0
    source, target = (
        viewed(each, (math.prod(each.shape[:plain]), *each.shape[plain:])) if plain else each for each in (x, out)
    )
    source, target = (each[(None,) * max(3 - each.ndim, 0)] for each in (source, target))
    own = ((0, 0),) * (source.ndim - len(widths) + plain) + widths[plain:]
    store(target, _Pad(source, tuple(a for a, _ in own), tuple(map(any, own)), mode, value), box_schedule(target))
    return out


@implements(bordered, KERNELS)
def _run_bordered(x: DispatchTensor, widths: Widths, value: complex) -> Any:
    return _run(x, widths, "constant", fitted("pad", value, x.dtype))


@implements(_Padding.extended, KERNELS)
def _run_extended(x: DispatchTensor, widths: Widths, mode: str) -> Any:
    return _run(x, widths, mode, None)


@backward(bordered)
def _bordered_backward(grad: DispatchTensor, widths: Widths) -> dict[str, Any]:
    return {"x": grad[_inside(grad.shape, widths)]}
