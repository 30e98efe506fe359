"""The kernel language's functions for block kernels."""

from __future__ import annotations

import operator
from typing import Any

from ext import dtypes
from ext.compiler.blocks.ir import MAX_PIECE
from ext.dtypes import DType
from ext.lang.blocks.tiles import Piece, Tile, active, axes_of, broadcast, common_axes, position_of
from ext.lang.frontend import values
from ext.lang.frontend.context import error
from ext.lang.frontend.functions import Builtin


@Builtin
def tiles(start: Any, stop: Any = None, /, *, size: int | None = None) -> Any:
    """`range(stop)` or `range(start, stop)` in pieces, of a size that the compiler picks unless it is given.

    A piece has `.start`, `.stop` and `.index`, and stands in subscripts and shapes. The last may be shorter.
    """
    if size is not None:
        size = operator.index(size) if hasattr(size, "__index__") else values.static_int(size, "a piece's size")
        if not 1 <= size <= MAX_PIECE:
            raise error(f"a piece's size must be from 1 to {MAX_PIECE}, got {size}")
    return active().pieces(0, start, size) if stop is None else active().pieces(start, stop, size)


@Builtin
def grid(*axes: Any) -> Any:
    """The product of some `range`s and `kl.tiles`, whose iterations run in parallel. One axis yields no tuple."""
    if not axes:
        raise error("kl.grid needs at least one range or kl.tiles")
    return active().grid(axes)


@Builtin
def full(shape: Any, value: Any, dtype: DType | None = None) -> Any:
    """A tile of one value. Its shape holds pieces, and lengths that are known at launch."""
    level, items = active(), shape if isinstance(shape, tuple | list) else (shape,)
    axes = tuple(item._axis if isinstance(item, Piece) else level.whole(item) for item in items)
    if common_axes(axes_of(value), axes) != axes:
        raise level.mismatch("differ, so the first cannot fill the second", axes_of(value), axes)
    own = value.dtype if isinstance(value, Tile) else values.dtype_of(value)
    return broadcast(values.cast(value, own if dtype is None else dtypes.as_dtype(dtype)), axes)


@Builtin
def zeros(shape: Any, dtype: DType = dtypes.float32) -> Any:
    """A tile of zeros."""
    return full.function(shape, 0, dtype)


@Builtin
def arange(stop: Any) -> Any:
    """The tile 0, 1, 2... of a length that is known at launch: the positions of a whole axis."""
    return active().positions(active().whole(stop))


def _fold(name: str, function: Any, given: Any, axis: Any) -> tuple[Any, ...]:
    if not isinstance(given, tuple | list) or not any(map(axes_of, given)):
        raise error(f"kl.{name} takes a tuple of tiles, got {values.describe(given)}")
    axes = common_axes(*map(axes_of, given))
    operands = [full.function((), each) if not isinstance(each, Tile) else each for each in given]
    return active().fold(name, function, [broadcast(each, axes) for each in operands], position_of(axis, len(axes)))


@Builtin
def reduce(f: Any, tiles: tuple[Any, ...], axis: int) -> tuple[Any, ...]:
    """Reduce a tuple of tiles together along an axis. `f(left, right)` joins two tuples, and must be associative."""
    return _fold("reduce", f, tiles, axis)


@Builtin
def scan(f: Any, tiles: tuple[Any, ...], axis: int) -> tuple[Any, ...]:
    """As `kl.reduce`, but giving each position the result up to and including itself."""
    return _fold("scan", f, tiles, axis)


@Builtin
def sort(tile: Any, axis: int = -1) -> Any:
    """A tile in ascending order along an axis, with NaN last."""
    if not axes_of(tile):
        raise error(f"kl.sort takes a tile, got {values.describe(tile)}")
    return active().sort(tile, position_of(axis, tile.ndim))
