"""Index tables in a kernel: they map a subscript's logical coordinates to physical ones."""

from __future__ import annotations

import functools
from collections.abc import Mapping

from ext.compiler import Node
from ext.compiler.build import apply, cast, const, where
from ext.lang.frontend.context import current
from ext.lang.frontend.views import Array
from ext.tiles.projection import within
from ext.tiles.structure import Placing

_FAR = (1 << 31) - (1 << 16)  # beyond any extent that 32-bit indices reach


def place(placing: Placing, table: Array, page: Node | None, at: Mapping[str, Node]) -> dict[str, Node]:
    """The physical coordinates on the indexed axes. An unmapped one is -1, which is outside every buffer."""
    index = [at[key] // each.divisor.factor for key, each in zip(placing.keys, placing.table.projection.dimensions)]
    if placing.kind == "coordinate":
        return {placing.axis: _entry(table, index)}
    if placing.kind == "run":
        end, row = _entry(table, index), at[placing.axis]
        start = _end_before(table, index)
        return {placing.axis: where((row >= 0) & (row < end - start) & (end >= 0), start + row, -1)}
    assert page
    position = at[placing.axis]
    index[1] = position >> page if placing.shifts else position // page
    rest = position - (index[1] << page if placing.shifts else index[1] * page)
    if placing.covering:
        index = [apply("max", apply("min", each, extent - 1), 0) for each, extent in zip(index, table.shape)]
    return {placing.keys[0]: _entry(table, index), placing.axis: rest}


def _entry(table: Array, index: list[Node]) -> Node:
    entry, dtype = table.load(index, 1, 0), current().index
    inside = functools.reduce(Node.__and__, map(within, index, table.shape), entry < _FAR)
    return where(inside, cast(entry, dtype), -1)


def _end_before(table: Array, index: list[Node]) -> Node:
    """The entry before this one in row-major order; 0 before the first."""
    earlier, borrow = [], const(1, current().index)
    for position, extent in reversed(list(zip(index, table.shape))):
        wraps = position < borrow
        earlier.append(where(wraps, extent - 1, position - borrow))
        borrow = cast(wraps, borrow.dtype)
    entry = cast(apply("min", table.load(earlier[::-1], 1, 0), _FAR), borrow.dtype)
    return where(borrow.eq(1), 0, entry)
