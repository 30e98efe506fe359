"""The index arithmetic behind a `Region`: which part of a partitioned space a thread has."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence

import attrs

from ext.compiler import Node, build
from ext.compiler.runs import TRUE, both
from ext.lang.frontend import values
from ext.lang.frontend.context import MAX_UNROLL, current, error
from ext.lang.frontend.functions import Builtin
from ext.lang.threads import groups
from ext.lang.threads.all_reduce import all_reduce
from ext.tiles.levels import Cut, Cuts
from ext.tiles.projection import within
from ext.tiles.refusals import refuse

Position = Mapping[str, int]


@attrs.frozen
class AxisLayout:
    """A thread's elements along one axis: runs of `width` at `starts`, relative to its first coordinate."""

    starts: tuple[int, ...]
    width: int
    #: The box that gives that first coordinate, and the axis's extent.
    box: RegionBox = attrs.field(eq=False)

    @property
    def offsets(self) -> list[int]:
        """Every offset that it holds."""
        return [start + k for start in self.starts for k in range(self.width)]


@attrs.frozen(slots=False)
class RegisterLayout:
    """A thread's elements along each axis. Its values are vectors along the last axis."""

    axes: tuple[str, ...]
    shares: tuple[AxisLayout, ...]
    #: Threads that differ only in these cuts hold the same elements.
    copies: tuple[Cut, ...] = ()

    @property
    def along(self) -> str | None:
        """The axis of the vectors."""
        return self.axes[-1] if self.axes else None

    @property
    def width(self) -> int:
        """The lanes of each vector."""
        return self.shares[-1].width if self.axes else 1

    @functools.cached_property
    def numbering(self) -> dict[tuple[int, ...], int]:
        """Maps each vector's starting offsets to its index among the values."""
        spans = [*(share.offsets for share in self.shares[:-1]), *(share.starts for share in self.shares[-1:])]
        corners = list(itertools.islice(itertools.product(*spans), MAX_UNROLL + 1))
        if len(corners) > MAX_UNROLL:
            raise error(f"a thread cannot hold over {MAX_UNROLL} vectors of a tile over {self.axes}; cut it finer")
        return {corner: place for place, corner in enumerate(corners)}

    def positions(self) -> Iterator[dict[str, int]]:
        """Where each vector starts."""
        return (dict(zip(self.axes, corner)) for corner in self.numbering)

    def elements(self) -> list[dict[str, int]]:
        """Where each element lies, in the order of the vectors and their lanes."""
        return [dict(zip(self.axes, each)) for each in itertools.product(*(share.offsets for share in self.shares))]

    def without(self, axes: Sequence[str], copies: Sequence[Cut] = ()) -> RegisterLayout:
        """The layout without some axes. Threads that differ only in these cuts then hold copies."""
        kept = [(axis, share) for axis, share in zip(self.axes, self.shares) if axis not in axes]
        return RegisterLayout(
            tuple(axis for axis, _ in kept), tuple(share for _, share in kept), (*self.copies, *copies)
        )


def index(value: int) -> Node:
    """A constant of the kernel's index dtype."""
    return build.const(value, current().index)


def digit(cut: Cut) -> Node:
    """This thread's part number in a parallel cut."""
    own: Node = values.bare(groups.local_index())
    assert cut.stride and cut.count
    return own // cut.stride % cut.count


def across(op: str, own: Sequence[Node], cuts: Sequence[Cut]) -> list[Node]:
    """Each vector combined over the threads that differ only in these cuts, in all of them."""
    states, width = [(build.lane(each, k),) for each in own for k in range(each.width)], own[0].width
    for cut in cuts:
        states = all_reduce(states, Builtin(lambda a, b: (build.apply(op, *a, *b),)), cut.count, cut.stride)
    return [build.pack([lane for (lane,) in states[start : start + width]]) for start in range(0, len(states), width)]


@attrs.frozen(eq=False)
class RegionBox:
    """The subspace that remains after each level before `depth` has chosen one of its parts."""

    plan: Cuts
    extents: Mapping[str, Node]
    origin: Mapping[str, Node]
    depth: int
    parent: RegionBox | None = None
    #: The axes that some box of this kernel has reduced only partly, leaving the rest to other boxes.
    partial: set[str] = attrs.Factory(set)

    def size(self, axis: str, what: str) -> int:
        """Its compile-time length on an axis, which `what` needs."""
        if axis not in self.plan.axes:
            raise refuse("axis_missing", what=what, axis=axis, axes=self.plan.axes)
        size = self.plan.size(axis, self.depth)
        if size is None:
            raise refuse("axis_not_static", what=what, axis=axis)
        return size

    def cuts(self, axis: str) -> list[Cut]:
        """The cuts of an axis that are still to come."""
        return [cut for cut in self.plan.cuts[axis] if cut.level >= self.depth]

    def parallel(self, axes: Sequence[str]) -> list[Cut]:
        """Those that spread these axes over several threads."""
        return [cut for axis in axes for cut in self.cuts(axis) if cut.stride and cut.count != 1]

    def note_sum(self, axes: Sequence[str]) -> None:
        """Record that these axes are summed within this box."""
        for axis in axes:
            above = (cut for cut in self.plan.cuts[axis] if cut.level < self.depth)
            if axis in self.plan.spread or any(cut.stride and cut.count != 1 for cut in above):
                self.partial.add(axis)

    def register_layout(self, axes: Sequence[str], what: str) -> RegisterLayout:
        """The register layout of a tile over these axes: a thread's own part of parallel levels, and all of loops."""
        shares = []
        for axis in axes:
            leaf, starts = self.size(axis, what), [0]
            for cut in self.cuts(axis):
                leaf = cut.size
                if not cut.stride:
                    starts = [start + iteration * cut.size for start in starts for iteration in range(cut.count or 0)]
            width = min(leaf & -leaf, 64)
            shares.append(AxisLayout(tuple(start + k for start in starts for k in range(0, leaf, width)), width, self))
        copies = self.parallel([axis for axis in self.plan.axes if axis not in axes])
        return RegisterLayout(tuple(axes), tuple(shares), tuple(copies))

    def corner(self, axis: str) -> Node:
        """The first coordinate that this thread holds."""
        return sum((digit(cut) * cut.size for cut in self.parallel([axis])), self.origin[axis])

    def at(self, corners: Mapping[str, Node], position: Position) -> dict[str, Node]:
        """The coordinates of a position in a thread's share."""
        return {axis: corners[axis] + offset if offset else corners[axis] for axis, offset in position.items()}

    def inside(self, at: Mapping[str, Node], along: str | None, width: int) -> Node:
        """Which of `width` coordinates along an axis lie in the space."""
        mask = TRUE
        for axis, coordinate in at.items():
            extent = self.extents[axis]
            if extent.op != "const" or extent.attr != self.plan.size(axis, 0):
                mask = both(mask, within(coordinate, extent, width if axis == along else 1))
        return mask

    def trip_count(self, axes: Sequence[str]) -> Node:
        """How many parts the next level, a loop, makes of these axes."""
        return math.prod((count for _, _, count in self._looped(axes)), start=index(1))

    def descend(self, axes: Sequence[str], iteration: Node | None = None) -> RegionBox:
        """Go one level down on these axes: to this thread's part, or to one iteration of a loop."""
        origin = dict(self.origin)
        if iteration is None:
            for axis in axes:
                origin[axis] = sum(
                    (digit(c) * c.size for c in self.cuts(axis)[:1] if c.level == self.depth), origin[axis]
                )
        else:
            looped = self._looped(axes)
            for position, (axis, size, count) in reversed(list(enumerate(looped))):
                origin[axis] += (iteration % count if position else iteration) * size
                iteration = iteration // count
        return RegionBox(self.plan, self.extents, origin, self.depth + 1, self, self.partial)

    def _looped(self, axes: Sequence[str]) -> list[tuple[str, int, Node]]:
        found = []
        for axis, size in self.plan.levels[self.depth].sizes:
            if axis in axes:
                count = self.cuts(axis)[0].count
                found.append((axis, size, (self.extents[axis] + (size - 1)) // size if count is None else index(count)))
        return found
