"""`Tile`: values over named axes, spread over the registers of a group's threads."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import attrs

from ext.compiler import Node
from ext.compiler.build import pack, pick
from ext.dtypes import DType
from ext.lang.frontend import values
from ext.lang.frontend.context import MAX_UNROLL, error
from ext.lang.frontend.values import Aggregate
from ext.tiles.space import Cut

if TYPE_CHECKING:
    from ext.tiles.box import Box

Position = Mapping[str, int]


@attrs.frozen
class Share:
    """What each thread holds of one axis: runs of `width` that start at `starts`, counted from its own corner."""

    starts: tuple[int, ...]
    width: int
    #: Where that corner and the axis's edge are known.
    box: Box = attrs.field(eq=False)

    @property
    def offsets(self) -> list[int]:
        """Every offset that it holds."""
        return [start + k for start in self.starts for k in range(self.width)]


@attrs.frozen(slots=False)
class Holding:
    """A thread's share of each axis. Its values are vectors along the last one."""

    axes: tuple[str, ...]
    shares: tuple[Share, ...]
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
        """For the offsets at which each vector starts, its place among the values."""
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

    def without(self, axes: Sequence[str], copies: Sequence[Cut] = ()) -> Holding:
        """The holding of the other axes, which the threads of these further cuts share."""
        kept = [(axis, share) for axis, share in zip(self.axes, self.shares) if axis not in axes]
        return Holding(tuple(axis for axis, _ in kept), tuple(share for _, share in kept), (*self.copies, *copies))


class Tile(Aggregate):
    """Operators, `kl` maths functions, `kl.where` and `kl.cast` work on tiles, and broadcast by the axes' names."""

    @classmethod
    def _make(cls, items: Sequence[Any]) -> Tile:
        return tuple.__new__(cls, items)

    @classmethod
    def _of(cls, holding: Holding, vector: Callable[[dict[str, int]], Any]) -> Tile:
        found = [vector(position) for position in holding.positions()]
        dtype = values.common(found).dtype
        return cls._make((holding, tuple(values.convert(each, dtype, holding.width) for each in found)))

    @property
    def _holding(self) -> Holding:
        holding: Holding = self[0]
        return holding

    @property
    def axes(self) -> tuple[str, ...]:
        """The names of its axes."""
        return self._holding.axes

    @property
    def dtype(self) -> DType:
        """The type of its values."""
        return values.dtype_of(self[1][0])

    def _at(self, position: Position, along: str | None, width: int) -> Node:
        """This thread's values from a position on. It is one value if the tile lacks the axis."""
        holding = self._holding
        if along in holding.axes[:-1] and width > 1:
            return pack([self._at({**position, along: position[along] + k}, None, 1) for k in range(width)])
        corner = [position[axis] for axis in holding.axes]
        first = corner[-1] % holding.width if corner else 0
        vector = values.node_of(self[1][holding.numbering[(*corner[:-1], *(last - first for last in corner[-1:]))]])
        return pick(vector, range(first, first + (width if along == holding.along else 1)))

    def lift(self, function: Callable[..., Any], operands: Sequence[Any]) -> Any:
        holding = common_holding([each._holding for each in operands if isinstance(each, Tile)])

        def vector(position: Position) -> Any:
            given = (x._at(position, holding.along, holding.width) if isinstance(x, Tile) else x for x in operands)
            return function(*given)

        return Tile._of(holding, vector)

    @classmethod
    def common_layout(cls, layouts: Sequence[Holding]) -> Holding:
        if len({frozenset(each.axes) for each in layouts}) > 1:
            axes = " or ".join(dict.fromkeys(str(each.axes) for each in layouts))
            raise error(f"a tile over {axes}; give it the same axes throughout")
        merged = common_holding(layouts)
        shares = dict(zip(merged.axes, merged.shares))
        return Holding(layouts[0].axes, tuple(shares[axis] for axis in layouts[0].axes), merged.copies)

    def arranged(self, layout: Holding) -> Tile:
        if layout.axes == self.axes:
            return self._make((layout, self[1]))
        return self._of(layout, lambda position: self._at(position, layout.along, layout.width))


def common_holding(holdings: Sequence[Holding]) -> Holding:
    """The holding of all their axes, with those of the one that has most coming last."""
    shares: dict[str, Share] = {}
    for holding in sorted(holdings, key=lambda each: len(each.axes)):
        for axis, share in zip(holding.axes, holding.shares):
            known = shares.pop(axis, share)
            if known != share:
                raise error(f"these tiles differ in how much of {axis!r} they span; make them at the same level")
            shares[axis] = min(known, share, key=lambda each: each.box.depth)  # the outer one outlives any loop
    copies = tuple(cut for cut in holdings[0].copies if all(cut in each.copies for each in holdings))
    return Holding(tuple(shares), tuple(shares.values()), copies)
