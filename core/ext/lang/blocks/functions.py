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
    """Split `range(stop)` or `range(start, stop)` into pieces. The compiler picks their size, unless it is given.

    A piece has `.start`, `.stop` and `.index`, and can be used in subscripts and shapes. The last may be shorter.

    >>> @kl.block
    ... def fill(out: kl.Out):
    ...     for m in kl.grid(kl.tiles(out.shape[0], size=2)):
    ...         out[m] = m.index * 10 + m.start
    >>> out = ext.zeros(5, ext.int32)
    >>> fill.launch(out)
    >>> out.tolist()
    [0, 10, 22, 32, 44]
    """
    if size is not None:
        size = operator.index(size) if hasattr(size, "__index__") else values.static_int(size, "a piece's size")
        if not 1 <= size <= MAX_PIECE:
            raise error(f"a piece's size must be from 1 to {MAX_PIECE}, got {size}")
    return active().pieces(0, start, size) if stop is None else active().pieces(start, stop, size)


@Builtin
def grid(*axes: Any) -> Any:
    """The Cartesian product of `range`s and `kl.tiles`. Each iteration is one block, and they run in parallel.

    With one axis it yields that axis's items, and not tuples.

    >>> @kl.block
    ... def transpose(x: kl.In, out: kl.Out):
    ...     for m, n in kl.grid(kl.tiles(x.shape[0]), kl.tiles(x.shape[1])):
    ...         out[n, m] = x[m, n].T
    >>> out = ext.empty((3, 1))
    >>> transpose.launch(ext.asarray([[3.0, 1.0, 2.0]]), out)
    >>> out.tolist()
    [[3.0], [1.0], [2.0]]
    """
    if not axes:
        raise error("kl.grid needs at least one range or kl.tiles")
    return active().grid(axes)


@Builtin
def full(shape: Any, value: Any, dtype: DType | None = None) -> Any:
    """A tile filled with one value. Each entry of its shape is a piece, or a length that is known at launch.

    >>> @kl.block
    ... def fill(out: kl.Out):
    ...     for m in kl.grid(kl.tiles(out.shape[0])):
    ...         out[m] = kl.full((m,), 7.0)
    >>> out = ext.empty(3)
    >>> fill.launch(out)
    >>> out.tolist()
    [7.0, 7.0, 7.0]
    """
    level, items = active(), shape if isinstance(shape, tuple | list) else (shape,)
    axes = tuple(item._axis if isinstance(item, Piece) else level.whole(item) for item in items)
    if common_axes(axes_of(value), axes) != axes:
        raise level.mismatch("differ, so the first cannot fill the second", axes_of(value), axes)
    own = value.dtype if isinstance(value, Tile) else values.dtype_of(value)
    return broadcast(values.cast(value, own if dtype is None else dtypes.as_dtype(dtype)), axes)


@Builtin
def zeros(shape: Any, dtype: DType = dtypes.float32) -> Any:
    """A tile of zeros.

    >>> @kl.block
    ... def row_sums(x: kl.In, out: kl.Out):
    ...     for m in kl.grid(kl.tiles(x.shape[0])):
    ...         total = kl.zeros((m,))
    ...         for k in kl.tiles(x.shape[1]):
    ...             total += x[m, k].sum(axis=1)
    ...         out[m] = total
    >>> out = ext.empty(1)
    >>> row_sums.launch(ext.asarray([[3.0, 1.0, 2.0]]), out)
    >>> out.tolist()
    [6.0]
    """
    return full.function(shape, 0, dtype)


@Builtin
def arange(stop: Any) -> Any:
    """The tile 0, 1, 2... up to a length that is known at launch.

    >>> @kl.block
    ... def fill(out: kl.Out):
    ...     out[:] = kl.arange(out.shape[0]) * 10
    >>> out = ext.zeros(3, ext.int32)
    >>> fill.launch(out)
    >>> out.tolist()
    [0, 10, 20]
    """
    return active().positions(active().whole(stop))


def _fold(name: str, function: Any, given: Any, axis: Any) -> tuple[Any, ...]:
    if not isinstance(given, tuple | list) or not any(map(axes_of, given)):
        raise error(f"kl.{name} takes a tuple of tiles, got {values.describe(given)}")
    axes = common_axes(*map(axes_of, given))
    operands = [full.function((), each) if not isinstance(each, Tile) else each for each in given]
    return active().fold(name, function, [broadcast(each, axes) for each in operands], position_of(axis, len(axes)))


@Builtin
def reduce(f: Any, tiles: tuple[Any, ...], axis: int) -> tuple[Any, ...]:
    """Reduce a tuple of tiles together along an axis. `f(left, right)` joins two tuples, and must be associative.

    >>> @kl.block
    ... def products(x: kl.In, out: kl.Out):
    ...     for m in kl.grid(kl.tiles(x.shape[0])):
    ...         (out[m],) = kl.reduce(lambda a, b: (a[0] * b[0],), (x[m, :],), axis=1)
    >>> out = ext.empty(1)
    >>> products.launch(ext.asarray([[3.0, 1.0, 2.0]]), out)
    >>> out.tolist()
    [6.0]
    """
    return _fold("reduce", f, tiles, axis)


@Builtin
def scan(f: Any, tiles: tuple[Any, ...], axis: int) -> tuple[Any, ...]:
    """An inclusive scan of a tuple of tiles along an axis. `f` is as for `kl.reduce`.

    >>> @kl.block
    ... def products(x: kl.In, out: kl.Out):
    ...     for m in kl.grid(kl.tiles(x.shape[0])):
    ...         (out[m, :],) = kl.scan(lambda a, b: (a[0] * b[0],), (x[m, :],), axis=1)
    >>> out = ext.empty((1, 3))
    >>> products.launch(ext.asarray([[3.0, 1.0, 2.0]]), out)
    >>> out.tolist()
    [[3.0, 3.0, 6.0]]
    """
    return _fold("scan", f, tiles, axis)


@Builtin
def sort(tile: Any, axis: int = -1) -> Any:
    """A tile in ascending order along an axis, with NaN last.

    >>> @kl.block
    ... def sort_rows(x: kl.In, out: kl.Out):
    ...     for m in kl.grid(kl.tiles(x.shape[0])):
    ...         out[m, :] = kl.sort(x[m, :], axis=1)
    >>> out = ext.empty((1, 3))
    >>> sort_rows.launch(ext.asarray([[3.0, 1.0, 2.0]]), out)
    >>> out.tolist()
    [[1.0, 2.0, 3.0]]
    """
    if not axes_of(tile):
        raise error(f"kl.sort takes a tile, got {values.describe(tile)}")
    return active().sort(tile, position_of(axis, tile.ndim))
