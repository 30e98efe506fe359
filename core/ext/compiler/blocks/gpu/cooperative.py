"""Matmuls on cooperative matrices. Their fragment layout is opaque, so values pass through shared memory."""

from __future__ import annotations

from collections.abc import Sequence

from ext import dtypes
from ext.compiler.blocks.gpu.layouts import opaque_blocks
from ext.compiler.blocks.gpu.operands import DotOperand
from ext.compiler.blocks.gpu.shared import PADDING_BYTES, Buffer, Matrix, touch, weights_of
from ext.compiler.blocks.gpu.tiles import TileValues
from ext.compiler.blocks.linear import Box
from ext.compiler.build import cast, const, emit
from ext.compiler.ir import Node


class CooperativeAccumulator:
    """One accumulator, initially zero. Each subgroup owns a block of it, and spare subgroups duplicate the work."""

    def __init__(self, tiles: TileValues, dot: Node) -> None:
        self._tiles, self._dot, threads, unit = tiles, dot, tiles.threads, dot.attr
        self.how = f"matrix instruction m{unit.m}n{unit.n}k{unit.k}, with its accumulator through shared memory"
        subgroups, room = threads.count >> threads.lane_bits, threads.properties.max_shared_bytes
        self._block, self._grid, self._height = opaque_blocks(tiles.box(dot), unit, subgroups, room)
        own = cast(emit("subgroup_id", dtype=dtypes.int32), threads.index)
        self._own = own % (self._grid[0] * self._grid[1])
        self._matrix = emit("matrix", dtype=dtypes.float32, attr=tuple(self._block))

    def _view(self, buffer: Buffer, shape: Sequence[int], strides: Sequence[int]) -> Node:
        sizes = (const(n, self._tiles.threads.index) for n in (0, *shape, *strides))
        return Node("view", buffer.dtype, args=(buffer.region.memory, *sizes), attr=False)

    def add(self, a: DotOperand, b: DotOperand) -> None:
        """Add a product."""
        buffers, args = [self._staged(a), self._staged(b)], []
        for operand, buffer, block in zip((a, b), buffers, (self._own // self._grid[1], self._own % self._grid[1])):
            side, shape = operand.side, list(operand.box.reach)
            strides = [buffer.address(operand.box.flat(1 - axis, axis)) for axis in (0, 1)]
            shape[side] = self._block[side]
            args += [self._view(buffer, (self._grid[side], *shape), (shape[side] * strides[side], *strides)), block]
        touch(reads=[buffer.region for buffer in buffers])
        emit("matrix_add", self._matrix, *args)

    def _staged(self, operand: DotOperand) -> Buffer:
        threads, dtype = self._tiles.threads, operand.node.dtype
        return operand.staged("matrix", lambda major, _: Matrix.padded(threads, dtype, operand.box, major))

    def read(self) -> dict[int, Node]:
        """Read the accumulator into the matmul's layout, one strip of each subgroup's block at a time."""
        tiles, (rows, columns), height = self._tiles, self._block, self._height
        box, layout, pitch = tiles.box(self._dot), tiles.layouts.homes[self._dot], columns + PADDING_BYTES // 4
        parts = Box((self._grid[0], rows // height, height, self._grid[1], columns), ())
        weights = weights_of(parts, (height * pitch * self._grid[1], 0, pitch, height * pitch, 1))
        buffer, found = Matrix(tiles.threads, dtypes.float32, weights), dict[int, Node]()
        view = self._view(buffer, (self._grid[0] * self._grid[1], height, columns), (height * pitch, pitch, 1))
        for first in range(0, rows, height):
            if keys := [key for key in box.keys(layout) if parts.coordinate(key, 1) == first // height]:
                touch(writes=[buffer.region])
                emit("matrix_store", self._matrix, view, self._own, attr=first)
                touch(reads=[buffer.region])
                found |= buffer.read(layout, keys)
        return found
