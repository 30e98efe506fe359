"""A tensor as a block kernel sees it: a subscript becomes one index tile for each axis, by NumPy's rules."""

from __future__ import annotations

import functools
import math
from typing import Any

from ext import dtypes
from ext.compiler.arguments import View
from ext.lang.blocks import tiles
from ext.lang.blocks.tiles import Axis, Piece, Tile, TileOps, axes_of
from ext.lang.frontend import expressions, operators, values, views
from ext.lang.frontend.context import error
from ext.lang.frontend.operators import operate
from ext.lang.frontend.values import Indexed


class Tensor(Indexed):
    """One of a block kernel's tensor arguments."""

    def __init__(self, level: TileOps, view: View, name: str) -> None:
        if view.dtype.is_complex:
            raise error(f"{name} is {view.dtype}, and a block kernel takes real numbers; pass ext.real and ext.imag")
        self._level, self._view, self._name = level, view, name
        self.dtype, self.ndim = view.dtype, len(view.shape)

    def _describe(self) -> str:
        return f"the tensor {self._name}"

    @property
    def shape(self) -> tuple[Any, ...]:
        """Its extents."""
        return expressions.extents(self._view)

    @property
    def size(self) -> Any:
        """The number of its elements."""
        return functools.reduce(functools.partial(operate, "mul"), self.shape, 1)

    def _subscript(self, key: Any, default: Any = None) -> Any:
        index, _ = self._index(key, intended=default is not None)
        # The passes take a default that equals 0 for the hardware's zero fill, which has no sign.
        if default is None or (values.is_literal(default) and (default != 0 or math.copysign(1, default) > 0)):
            return self._level.load(self._view, index, default)
        ends = [(each, extent) for each, extent in zip(index, self.shape) if extent is not None]
        tests = (operate("and", operate("le", 0, each), operate("lt", each, extent)) for each, extent in ends)
        inside = functools.reduce(functools.partial(operate, "and"), tests, True)
        return operators.select(inside, self._level.load(self._view, index, 0), default)

    def _assign(self, key: Any, value: Any, how: str = "store") -> None:
        index, axes = self._index(key, intended=how == "intended")
        if not (isinstance(value, Tile) or values.is_real(value)):
            raise error(f"cannot write {values.describe(value)} to {self._name}")
        own = axes_of(value)
        while len(own) > len(axes) and own[0] == self._level.unit:
            value, own = self._level.arrange(value, range(1, len(own)), own[1:]), own[1:]
        if own and tiles.common_axes(own, axes) != axes:
            raise self._level.mismatch(f"differ, so the first cannot be written to {self._name}", own, axes)
        self._level.write(self._view, index, tiles.broadcast(values.cast(value, self.dtype), axes), how)

    def _index(self, key: Any, intended: bool) -> tuple[list[Any], tuple[Axis, ...]]:
        """An integer or an index tile for each of the tensor's axes, and the axes of the result."""
        items = tiles.expanded(key if type(key) in (tuple, list) else (key,), self.ndim, self._name)
        fancy = [k for k, item in enumerate(items) if not (item is None or isinstance(item, slice | Piece))]
        gathered = tiles.common_axes(*map(axes_of, items)) if any(map(axes_of, items)) else ()
        # As in NumPy, the gathered axes replace their indices if those are adjacent, and otherwise come first.
        first = fancy[0] if fancy and fancy[-1] - fancy[0] < len(fancy) else 0
        axes: list[Axis] = []
        parts: list[tuple[Any, int | None]] = []
        for k, item in enumerate(items):
            if k == first:
                start = len(axes)
                axes += gathered
            if k in fancy:
                parts.append((self._coordinate(item), None))
                continue
            positions = None if item is None else self._positions(item, len(parts), intended)
            if positions is not None:
                parts.append((positions, len(axes)))
            axes.append(self._level.unit if positions is None else axes_of(positions)[0])
        places = ((part, start + len(gathered) - len(axes_of(part)) if at is None else at) for part, at in parts)
        return [tiles.placed(part, at, axes) if axes_of(part) else part for part, at in places], tuple(axes)

    def _coordinate(self, item: Any) -> Any:
        if isinstance(item, Tile) and not item.dtype.is_integer:
            hint = "; choose by a mask with kl.where" * (item.dtype is dtypes.bool)
            raise error(f"an index must be an integer, got {values.describe(item)}{hint}")
        return self._level.lift(lambda each: views.coordinate(values.adopt(each)), [item])

    def _positions(self, item: Piece | slice, axis: int, intended: bool) -> Any:
        level, extent = self._level, self.shape[axis]
        if isinstance(item, Piece):
            if not intended and self._view.shape[axis]:
                level.fit(item, self._view.shape[axis], f"axis {axis} of {self._name}")
            return item.index
        if extent is None:
            raise error(f"axis {axis} of {self._name} has no end, so `:` cannot take it")
        if tiles.is_whole(item):
            return level.positions(level.whole(extent))
        step = 1 if item.step is None else values.static_int(item.step, "a slice's step")
        if step < 1:
            raise error(f"a slice's step must be positive, got {step}; index with an integer tile to go backward")
        start, stop = (_clipped(bound, end, extent) for bound, end in ((item.start, 0), (item.stop, extent)))
        count = operate("floordiv", operate("max", operate("add", operate("sub", stop, start), step - 1), 0), step)
        return self._coordinate(
            operate("add", operate("mul", level.positions(level.whole(count)), step), level.aligned(start))
        )


def _clipped(bound: Any, end: Any, extent: Any) -> Any:
    if bound is None:
        return end
    return operators.select(
        operate("lt", bound, 0), operate("max", operate("add", bound, extent), 0), operate("min", bound, extent)
    )


def wrapped(value: Any, name: str, make: Any) -> Any:
    """An argument with each view replaced by `make(view, name)`."""
    return tiles.mapped(lambda each: make(each, name) if isinstance(each, View) else each, value)
