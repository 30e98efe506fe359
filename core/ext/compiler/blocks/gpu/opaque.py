"""Products on matrix instructions whose fragments are private to the target, and so pass through shared memory."""

from __future__ import annotations

from collections.abc import Sequence

from ext import dtypes
from ext.compiler.blocks.gpu.operands import Operand
from ext.compiler.blocks.gpu.shared import Buffer, Matrix, touch
from ext.compiler.blocks.gpu.tiles import Tiles
from ext.compiler.blocks.linear import Box, Linear, log2
from ext.compiler.build import cast, const, emit
from ext.compiler.ir import Node

_PADDING_BYTES = 16  # after each row, against bank conflicts


def _weights(box: Box, strides: Sequence[int]) -> Linear:
    return Linear(stride << k for size, stride in zip(box.sizes[::-1], strides[::-1]) for k in range(log2(size)))


class Opaque:
    """One accumulator, zero at first. Each subgroup has a block of it; those left over repeat the others' work."""

    def __init__(self, tiles: Tiles, dot: Node) -> None:
        self._tiles, self._dot, threads, unit = tiles, dot, tiles.threads, dot.attr
        self.how = f"matrix instruction m{unit.m}n{unit.n}k{unit.k}, with its accumulator through shared memory"
        self._block, self._grid = list(tiles.box(dot).sizes), [1, 1]
        for _ in range(threads.bits - threads.lane_bits):
            axes = [axis for axis, least in enumerate((dot.attr.m, dot.attr.n)) if self._block[axis] > least]
            if axes:
                axis = max(axes, key=self._block.__getitem__)
                self._block[axis] //= 2
                self._grid[axis] *= 2
        own = cast(emit("subgroup_id", dtype=dtypes.int32), threads.index)
        self._own = own % (self._grid[0] * self._grid[1])
        self._matrix = emit("matrix", dtype=dtypes.float32, attr=tuple(self._block))

    def _view(self, buffer: Buffer, shape: Sequence[int], strides: Sequence[int]) -> Node:
        sizes = (const(n, self._tiles.threads.index) for n in (0, *shape, *strides))
        return Node("view", buffer.dtype, args=(buffer.region.memory, *sizes), attr=False)

    def add(self, a: Operand, b: Operand) -> None:
        """Add a product."""
        buffers, args = [self._staged(a), self._staged(b)], []
        for operand, buffer, block in zip((a, b), buffers, (self._own // self._grid[1], self._own % self._grid[1])):
            side, shape = operand.side, list(operand.box.reach)
            strides = [buffer.address(operand.box.flat(1 - axis, axis)) for axis in (0, 1)]
            shape[side] = self._block[side]
            args += [self._view(buffer, (self._grid[side], *shape), (shape[side] * strides[side], *strides)), block]
        touch(reads=[buffer.region for buffer in buffers])
        emit("matrix_add", self._matrix, *args)

    def _staged(self, operand: Operand) -> Buffer:
        def make(major: int, layout: Linear) -> Buffer:
            pitch = operand.box.sizes[major] + _PADDING_BYTES // operand.node.dtype.itemsize
            strides = (pitch, 1) if major else (1, pitch)
            return Matrix(self._tiles.threads, operand.node.dtype, _weights(operand.box, strides))

        return operand.staged("matrix", make)

    def read(self) -> dict[int, Node]:
        """The accumulator, in the product's layout."""
        tiles, (rows, columns) = self._tiles, self._block
        pitch = columns + _PADDING_BYTES // 4
        parts = Box((self._grid[0], rows, self._grid[1], columns), ())
        weights = _weights(parts, (rows * pitch * self._grid[1], pitch, rows * pitch, 1))
        buffer, layout = Matrix(tiles.threads, dtypes.float32, weights), tiles.layouts.homes[self._dot]
        view = self._view(buffer, (self._grid[0] * self._grid[1], rows, columns), (rows * pitch, pitch, 1))
        touch(writes=[buffer.region])
        emit("matrix_store", self._matrix, view, self._own, attr=0)
        touch(reads=[buffer.region])
        return buffer.read(layout, tiles.box(self._dot).keys(layout))
