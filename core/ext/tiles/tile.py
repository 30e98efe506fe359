"""`Tile`: values over named axes, spread over the registers of a group's threads."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from ext.compiler import Node
from ext.compiler.build import pack, pick
from ext.dtypes import DType
from ext.lang.frontend import values
from ext.lang.frontend.context import error
from ext.lang.frontend.values import Aggregate
from ext.tiles.box import AxisLayout, Position, RegisterLayout


class Tile(Aggregate):
    """Operators, `kl` maths functions, `kl.where` and `kl.cast` work on tiles, and broadcast by the axes' names.

    >>> from ext import tiles
    >>> @kl.kernel
    ... def fill(block: tiles.Region, out: kl.Out):
    ...     tile: tiles.Tile = block.coordinates("n")
    ...     block.store(out, kl.where(tile > 1, tile * 10, -1))
    >>> out = ext.zeros(4)
    >>> tiles.Space(n=4).partition(tiles.groups(n=2), tiles.threads(n=1)).launch(fill, tiles.Operand(out, "n"))
    >>> out.tolist()
    [-1.0, -1.0, 20.0, 30.0]
    """

    @classmethod
    def _make(cls, items: Sequence[Any]) -> Tile:
        return tuple.__new__(cls, items)

    @classmethod
    def _of(cls, register_layout: RegisterLayout, vector: Callable[[dict[str, int]], Any]) -> Tile:
        found = [vector(position) for position in register_layout.positions()]
        dtype = values.common(found).dtype
        return cls._make((register_layout, tuple(values.convert(each, dtype, register_layout.width) for each in found)))

    @property
    def _register_layout(self) -> RegisterLayout:
        register_layout: RegisterLayout = self[0]
        return register_layout

    @property
    def axes(self) -> tuple[str, ...]:
        """The names of its axes."""
        return self._register_layout.axes

    @property
    def dtype(self) -> DType:
        """The type of its values."""
        return values.dtype_of(self[1][0])

    def _at(self, position: Position, along: str | None, width: int) -> Node:
        """This thread's values from a position on. It is one value if the tile lacks the axis."""
        register_layout = self._register_layout
        if along in register_layout.axes[:-1] and width > 1:
            return pack([self._at({**position, along: position[along] + k}, None, 1) for k in range(width)])
        corner = [position[axis] for axis in register_layout.axes]
        first = corner[-1] % register_layout.width if corner else 0
        vector = values.node_of(
            self[1][register_layout.numbering[(*corner[:-1], *(last - first for last in corner[-1:]))]]
        )
        return pick(vector, range(first, first + (width if along == register_layout.along else 1)))

    def lift(self, function: Callable[..., Any], operands: Sequence[Any]) -> Any:
        register_layout = broadcast_layout([each._register_layout for each in operands if isinstance(each, Tile)])

        def vector(position: Position) -> Any:
            given = (
                x._at(position, register_layout.along, register_layout.width) if isinstance(x, Tile) else x
                for x in operands
            )
            return function(*given)

        return Tile._of(register_layout, vector)

    @classmethod
    def common_layout(cls, layouts: Sequence[RegisterLayout]) -> RegisterLayout:
        if len({frozenset(each.axes) for each in layouts}) > 1:
            axes = " or ".join(dict.fromkeys(str(each.axes) for each in layouts))
            raise error(f"a tile over {axes}; give it the same axes throughout")
        merged = broadcast_layout(layouts)
        shares = dict(zip(merged.axes, merged.shares))
        return RegisterLayout(layouts[0].axes, tuple(shares[axis] for axis in layouts[0].axes), merged.copies)

    def arranged(self, layout: RegisterLayout) -> Tile:
        if layout.axes == self.axes:
            return self._make((layout, self[1]))
        return self._of(layout, lambda position: self._at(position, layout.along, layout.width))


def broadcast_layout(holdings: Sequence[RegisterLayout]) -> RegisterLayout:
    """The register layout over all their axes. The axes of the tile with the most come last."""
    shares: dict[str, AxisLayout] = {}
    for register_layout in sorted(holdings, key=lambda each: len(each.axes)):
        for axis, share in zip(register_layout.axes, register_layout.shares):
            known = shares.pop(axis, share)
            if known != share:
                raise error(f"these tiles differ in how much of {axis!r} they span; make them at the same level")
            shares[axis] = min(known, share, key=lambda each: each.box.depth)  # the outer one outlives any loop
    copies = tuple(cut for cut in holdings[0].copies if all(cut in each.copies for each in holdings))
    return RegisterLayout(tuple(shares), tuple(shares.values()), copies)
