"""Packs a matmul's operands as BLAS does: one in panels that stream from L2, the other in bands that stay in L1."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import attrs

from ext.compiler.blocks import ir
from ext.compiler.blocks.cpu.arrays import LocalArray
from ext.compiler.blocks.cpu.values import Reader, Values
from ext.compiler.blocks.ir import shape_of
from ext.compiler.blocks.products import uncast
from ext.compiler.build import apply, counting
from ext.compiler.ir import Node

_CACHE_LINE = 64  # bytes


class PackedOperand(NamedTuple):
    """A load that one `dot` alone uses, so that it can be read in the order which that wants."""

    values: Values
    #: The load after its casts, and the axis of that which is not summed.
    tile: Node
    outer: int
    #: Whether the `dot` takes its transpose.
    transposed: bool

    @classmethod
    def of(cls, values: Values, dot: Node, side: int) -> PackedOperand | None:
        """None for an operand that is computed in another way, is used again, or is loaded in an outer loop."""
        analysis, tile, transposed = values.lowering.analysis, dot.args[side], False
        while ir.is_transposition(tile) and tile.attr in ((0, 1), (1, 0)):
            tile, transposed = tile.args[0], transposed ^ (tile.attr == (1, 0))
        node, load = dot.args[side], uncast(tile)
        if load.op != "load" or analysis.depth(load) != analysis.depth(dot) or dot.args[0] is dot.args[1]:
            return None
        while len(analysis.users[node]) == 1 and not values.has_array(node):
            if node is load:
                return cls(values, tile, side ^ transposed, transposed)
            node = node.args[0]
        return None

    @property
    def along_k(self) -> bool:
        """Whether its vectors run along the summed axis."""
        return self.values.axis_of(self.tile) != self.outer

    def _oriented(self, array: LocalArray) -> LocalArray:
        """An array of the tile as one of the operand, or the reverse."""
        return attrs.evolve(array, strides=array.strides[::-1], axis=1 - array.axis) if self.transposed else array

    def _at(self, outer: Node, k: Node) -> list[Node]:
        return [k, outer] if self.outer else [outer, k]

    def prefetch(self, row: Node, k: Node) -> None:
        """Hint at a place that may lie outside the tile. The processor does not follow one short row into the next."""
        load, lowering = uncast(self.tile), self.values.lowering
        if None not in lowering.tiling.pattern(load).axes:
            reader = Reader(self.values, 1)
            lowering.analysis.port(load).view._prefetch([reader(arg, self._at(row, k), None) for arg in load.args])

    @property
    def per_line(self) -> int:
        """The elements in a cache line, if a band only copies them, which is too quick to hide a prefetch; or 0."""
        raw = self.values.lowering.analysis.port(uncast(self.tile)).raw
        return _CACHE_LINE // raw.dtype.itemsize if raw else 0

    def bands(self, rows: int, prefetches: bool = True) -> Callable[[Node], LocalArray]:
        """What reads so many rows from one on, along k, into the same small array each time."""
        values, load, shape = self.values, uncast(self.tile), shape_of(self.tile)
        lowering, axis = values.lowering, 1 - self.outer
        small = tuple(ir.Dim("band", rows) if each == self.outer else dim for each, dim in enumerate(shape))
        array, width = values.loops.array(self.tile.dtype, small, axis)[0], values.width_for(load, axis)

        def read(first: Node) -> LocalArray:
            band = attrs.evolve(array, start=first * -array.strides[self.outer])
            stop = apply("min", first + rows, lowering.spans[shape[self.outer]].extent)
            with counting(stop, start=first) as row, values.loops.along(shape[axis], width) as k:
                if prefetches and width > 1:
                    self.prefetch(row + rows, k)
                band.store(self._at(row, k), Reader(values, width)(self.tile, self._at(row, k), axis), width)
            return self._oriented(band)

        return read

    def panels(self, columns: int) -> Callable[[Node], LocalArray] | None:
        """Reads it whole. The result gives the panel from a multiple of `columns` on, which is contiguous for all k."""
        values, loops, shape = self.values, self.values.loops, shape_of(self.tile)
        across, summed, lanes = shape[self.outer], shape[1 - self.outer], loops.lanes
        depth, width = loops.padded(summed), values.width_for(uncast(self.tile), self.outer)
        if columns % lanes or (depth % lanes if self.along_k else width < lanes):
            return None
        whole = loops.flat(self.tile.dtype, depth * (loops.padded(across) + -loops.padded(across) % columns))

        def panel(column: Node) -> LocalArray:
            strides = (columns, 1) if self.outer else (1, columns)
            return LocalArray(whole, strides, self.outer, column * (depth - 1))

        if self.along_k:
            bands = self.bands(lanes)
            with loops.along(across, lanes) as first:
                band, target = self._oriented(bands(first)), panel(first - first % columns)
                with loops.along(summed, lanes) as k:
                    loops.transpose_square(band, target, self._at(first, k))
        else:
            with loops.along(summed) as k, loops.along(across, lanes) as first:
                at = self._at(first, k)
                panel(first - first % columns).store(at, Reader(values, lanes)(self.tile, at, self.outer), lanes)
        return lambda column: self._oriented(panel(column))
