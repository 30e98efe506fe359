"""`Region`: the part of a space that a group or a loop's step works on, and what it does with tiles."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

from ext import dtypes
from ext.compiler import Node, build
from ext.compiler.runs import TRUE, both, masked, spread
from ext.dtypes import DType
from ext.lang.frontend import values
from ext.lang.frontend.context import current, error
from ext.lang.frontend.expressions import Range
from ext.lang.frontend.values import Handle, Weak
from ext.lang.frontend.views import is_zero
from ext.lang.threads import groups
from ext.tiles import multiplying
from ext.tiles.box import RegionBox, across, digit, index
from ext.tiles.levels import Cuts
from ext.tiles.projection import names
from ext.tiles.reading import finish
from ext.tiles.refusals import refuse
from ext.tiles.sources import SharedBuffer, Window, WindowCopy, source_in
from ext.tiles.tile import Tile, broadcast_layout


class Region(Handle):
    """A kernel parameter of this type gets the running group's part of a `Partitioning`.

    Axes are named in strings such as "m, n". All the threads of the region must make each call together.

    >>> from ext import tiles
    >>> @kl.kernel
    ... def fill(block: tiles.Region, out: kl.Out):
    ...     block.store(out, block.full("n", block.origin("n")))
    >>> out = ext.zeros(4)
    >>> tiles.Space(n=4).partition(tiles.groups(n=2), tiles.threads(n=1)).launch(fill, tiles.Operand(out, "n"))
    >>> out.tolist()
    [0.0, 0.0, 2.0, 2.0]
    """

    def __init__(self, box: RegionBox) -> None:
        self._box = box

    @classmethod
    def _of_group(cls, plan: Cuts, numbers: Sequence[Node]) -> Region:
        context, given = current(), iter(numbers)
        grouped = bool(plan.levels) and plan.levels[0].kind == "groups"
        cut = plan.levels[0].sizes if grouped else ()
        if context.group != (*(1,) * (len(cut) - 1), plan.thread_count()):
            raise error("a kernel that takes a partitioning runs on that partitioning's grid; use its .launch(...)")
        extents = {
            axis: context.multiple.assume(next(given), multiple) if fixed is None else index(fixed)
            for axis, fixed, multiple in zip(plan.axes, plan.fixed, plan.multiples)
        }
        origin = {axis: index(0) for axis in plan.axes}
        origin |= {axis: values.bare(groups.group_id(k)) * size for k, (axis, size) in enumerate(cut)}
        return cls(RegionBox(plan, extents, origin, int(grouped)))

    def steps(self) -> Any:
        """The regions of the next loop level, for a `for` statement. With no loop left, this region once."""
        box, levels = self._box, self._box.plan.levels
        if not any(level.kind == "loop" for level in levels[box.depth :]):
            return (self,)
        while levels[box.depth].kind != "loop":
            box = box.descend(box.plan.axes)
        counts = [box.cuts(axis)[0].count for axis, _ in levels[box.depth].sizes]
        count = Weak(box.trip_count(box.plan.axes)) if None in counts else math.prod(filter(None, counts))
        return Range(
            0,
            count,
            1,
            item=lambda iteration: Region(box.descend(box.plan.axes, values.convert(iteration, current().index))),
        )

    def origin(self, axis: str) -> Any:
        """The region's first coordinate on an axis."""
        return Weak(self._box.origin[self._axes(axis, known=True)[0]])

    def coordinates(self, axis: str) -> Tile:
        """A tile of the coordinates along an axis."""
        register_layout = self._box.register_layout(self._axes(axis)[:1], "a tile")
        corner = self._box.corner(register_layout.axes[0])
        lanes = build.pack([index(k) for k in range(register_layout.width)])
        return Tile._of(register_layout, lambda position: corner + position[register_layout.axes[0]] + lanes)

    def full(self, axes: str, value: Any) -> Tile:
        """A tile that holds one number."""
        return Tile._of(self._box.register_layout(self._axes(axes), "a tile"), lambda _: value)

    def load(self, source: Any, default: Any = 0, dtype: DType | None = None) -> Tile:
        """The region's tile of an operand or a stage, with `default` beyond the edges, decoded to `dtype`."""
        box, wanted = self._box, None if dtype is None else dtypes.as_dtype(dtype)
        found = source_in(box, source, "Region.load")
        if not (isinstance(found, Window) or is_zero(default)):
            raise error("a stage holds zeros beyond the edges, so it takes no other default; load from the operand")
        register_layout = box.register_layout(found.axes, "a tile")
        corners = {axis: box.corner(axis) for axis in found.axes}

        def vector(position: dict[str, int]) -> Any:
            at, along, width = box.at(corners, position), register_layout.along, register_layout.width
            return finish(found.read(at, along, width, box.inside(at, along, width)), width, default, wanted)

        return Tile._of(register_layout, vector)

    def store(self, target: Any, tile: Any) -> None:
        """Write a tile or a number to the region's part of an operand. What lies beyond the edges is dropped."""
        box = self._box
        window = source_in(box, target, "Region.store")
        if not isinstance(window, Window):
            raise error("a stage cannot be written; store to an operand")
        register_layout = box.register_layout(window.axes, "a tile")
        tile = self._own(tile if isinstance(tile, Tile) else self.full("", tile))
        for axis in tile.axes:
            if axis not in window.axes and box.size(axis, "a tile") > 1:
                raise error(f"the tile has the axis {axis!r}, and the operand only {window.axes}; reduce it first")
        others = [axis for axis in box.plan.axes if axis not in window.axes]
        for axis in box.partial.intersection(others):
            raise refuse("sum_in_parts", axis=axis)
        corners = {axis: box.corner(axis) for axis in window.axes}
        # Threads that differ only on other axes hold the same values, so the first of them writes.
        with build.if_(functools.reduce(both, (digit(cut).eq(0) for cut in box.parallel(others)), TRUE)):
            for position in register_layout.positions():
                at, along, width = box.at(corners, position), register_layout.along, register_layout.width
                value = tile._at({**dict.fromkeys(others, 0), **position}, along, width)
                window.write(at, along, build.splat(value, width), box.inside(at, along, width))

    def reduce(self, tile: Tile, over: str, op: str = "add") -> Tile:
        """Combine a tile along some axes with "add", "min" or "max", leaving out what lies beyond the edges."""
        box, axes = self._box, self._axes(over)
        if not isinstance(tile, Tile) or not set(axes) <= set(tile.axes) or op not in ("add", "min", "max"):
            raise error(f"Region.reduce needs a tile with the axes {axes}, and 'add', 'min' or 'max'")
        dtype = dtypes.widened(tile.dtype) if tile.dtype.is_float or tile.dtype.bits >= 32 else dtypes.int32
        low, high = (-math.inf, math.inf) if dtype.is_float else dtypes.int_range(dtype)
        register_layout = self._own(tile)._register_layout
        box.note_sum(axes)
        kept = register_layout.without(axes, box.parallel(axes))
        gone = register_layout.without([axis for axis in register_layout.axes if axis not in axes])
        corners = {axis: box.corner(axis) for axis in axes}
        sideways = register_layout.along in axes
        along, width = register_layout.along, register_layout.width

        def part(position: dict[str, int]) -> Node:
            pieces = []
            for inner in gone.positions() if sideways else gone.elements():
                mask = box.inside(box.at(corners, inner), along, width)
                value = build.cast(tile._at({**position, **inner}, along, width), dtype)
                pieces.append(spread(masked(mask, value, {"add": 0, "min": high, "max": low}[op]), width))
            total = functools.reduce(functools.partial(build.apply, op), pieces)
            return build.reduce(op, total) if sideways else total

        def vector(position: dict[str, int]) -> Node:
            if not (sideways and kept.along):
                return part(position)
            return build.pack([part({**position, kept.along: position[kept.along] + k}) for k in range(kept.width)])

        partial = [vector(position) for position in kept.positions()]
        return Tile._make((kept, tuple(across(op, partial, box.parallel(axes)))))

    def stage(self, source: Any, dtype: DType | None = None) -> SharedBuffer:
        """Copy the region's part of an operand to shared memory, decoded. `load` and `multiply` read the copy."""
        window = source_in(self._box, source, "Region.stage")
        if not isinstance(window, Window):
            raise error("this is in shared memory already")
        stage = SharedBuffer(self._box, window.axes, window.dtype if dtype is None else dtypes.as_dtype(dtype))
        groups.barrier()  # the previous iteration may still be reading
        WindowCopy(window, stage).whole(self._box)
        groups.barrier()
        return stage

    def multiply(self, a: Any, b: Any, over: str, dtype: DType | None = None) -> Tile:
        """The sum of `a * b` along some axes, through all the loops that cut them, in at least float32.

        `a` and `b` are operands or stages. They may first be rounded to `dtype`, which defaults to their common dtype.
        Tensor cores do the work if they take that dtype, and the levels have `stages` or subgroups.
        """
        factors = [source_in(self._box, each, "Region.multiply") for each in (a, b)]
        common = dtypes.promote(factors[0].dtype, factors[1].dtype) if dtype is None else dtypes.as_dtype(dtype)
        axes = self._axes(over, known=True)
        self._box.note_sum(axes)
        return multiplying.multiply(self._box, factors[0], factors[1], axes, common)

    def _axes(self, text: Any, known: bool = False) -> tuple[str, ...]:
        axes = names(text) if isinstance(text, str) else ("",)
        if len(set(axes)) < len(axes) or not set(axes) <= set(self._box.plan.axes) or (known and not axes):
            raise error(f"expected distinct names among {self._box.plan.axes}, got {values.describe(text)}")
        return axes

    def _own(self, tile: Tile) -> Tile:
        broadcast_layout([tile._register_layout, self._box.register_layout(tile.axes, "a tile")])
        return tile
