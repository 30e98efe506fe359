"""Padding, with NumPy's arguments."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Literal

import numpy as np

from ext import ops
from ext.autodiff.rules import backward
from ext.dispatch.declare import extension
from ext.dispatch.tensor import DenseTensor, DispatchTensor
from ext.errors import InvalidArgument, ShapeError
from ext.ops.conversion import copy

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


@extension(autodiff=True, name="ext.nn")
class _Padding:
    @staticmethod
    def bordered(x: DenseTensor, widths: Widths, value: complex) -> DenseTensor:
        """`pad` with a constant, for checked widths."""
        out = ops.full([n + sum(pair) for n, pair in zip(x.shape, widths)], value, dtype=x.dtype, device=x.device)
        out[_inside(out.shape, widths)] = x
        return out

    @staticmethod
    def pad(
        x: DenseTensor,
        /,
        pad_width: int | Sequence[int] | Sequence[Sequence[int]],
        mode: Mode = "constant",
        *,
        constant_values: complex = 0,
    ) -> DenseTensor:
        """`x` with a border, as `numpy.pad` makes it. `pad_width` is a (before, after) for each axis, or for all."""
        widths = _widths(pad_width, x.ndim)
        if mode == "constant":
            return bordered(x, widths, constant_values)
        if mode not in ("edge", "reflect", "symmetric", "wrap"):
            raise InvalidArgument(f"pad: mode={mode!r} is unknown; use constant, edge, reflect, symmetric or wrap")
        if constant_values != 0:
            raise InvalidArgument(f"pad: constant_values has no meaning with mode={mode!r}")
        out = x
        for axis, (extent, pair) in enumerate(zip(x.shape, widths)):
            if any(pair) and not extent:
                raise ShapeError(f"pad: axis {axis} of shape {x.shape} is empty, so only a constant can extend it")
            if any(pair):
                out = ops.take(out, _sources(extent, pair, mode, x), axis=axis)
        return copy(x) if out is x else out


def _sources(extent: int, pair: tuple[int, int], mode: str, like: DispatchTensor) -> DispatchTensor:
    """The element that each place of a padded axis repeats."""
    places = ops.arange(-pair[0], extent + pair[1], device=like.device)
    if mode == "edge" or extent == 1:
        return ops.clip(places, 0, extent - 1)
    if mode == "wrap":
        return places % extent
    mirror = 2 * extent - 1 - (mode == "reflect")
    places = places % (mirror + (mode == "symmetric"))
    return ops.minimum(places, mirror - places)


bordered = _Padding.bordered
pad = _Padding.pad


@backward(bordered)
def _bordered_backward(grad: DispatchTensor, widths: Widths) -> dict[str, Any]:
    return {"x": grad[_inside(grad.shape, widths)]}
