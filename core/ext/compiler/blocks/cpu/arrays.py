"""Tiles in arrays, and the loops that go over them a vector at a time."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager

import attrs

from ext.compiler import shuffles
from ext.compiler.blocks.ir import Dim, Shape
from ext.compiler.blocks.linear import power_above
from ext.compiler.blocks.lowering import BlockLowering, quotient
from ext.compiler.build import const, counting, emit, pack, splat
from ext.compiler.ir import Node
from ext.dtypes import DType

_CROWDED_ROW_BYTES = 512  # rows that are a multiple of this apart fall in few of a cache's sets
_LONG = 32  # vectors


@attrs.frozen
class LocalArray:
    """A tile whose elements are consecutive along `axis`."""

    view: Node
    strides: tuple[int, ...]
    axis: int
    start: Node

    def _offset(self, at: Sequence[Node]) -> Node:
        return sum((coordinate * stride for coordinate, stride in zip(at, self.strides)), self.start)

    def load(self, at: Sequence[Node], width: int = 1) -> Node:
        """The vector that starts at some coordinates."""
        return emit("load", self.view, self._offset(at), dtype=self.view.dtype, width=width)

    def store(self, at: Sequence[Node], value: Node, width: int = 1) -> None:
        """Write a vector there. A scalar fills it."""
        emit("store", self.view, splat(value, width), self._offset(at))


class Loops:
    """Sizes and loops for one processor."""

    def __init__(self, lowering: BlockLowering) -> None:
        self._lowering = lowering
        self.lanes = max(lowering.properties.vector_bytes // 4, 1)
        self.registers = 32 if self.lanes >= 16 else 16

    def padded(self, dim: Dim) -> int:
        """The elements that an array has along a dim."""
        step = self._lowering.tiling.step(dim)
        return step + -step % self.lanes if step > self.lanes else power_above(step)

    def width(self, dim: Dim) -> int:
        """The vector width of a loop along a dim: a few registers, which hide each other's latency."""
        return math.gcd(self.padded(dim), self.lanes * self.registers // 8, 64)

    def streaming_width(self, dim: Dim) -> int:
        """As `width`, but four registers along a long dim, for a loop that keeps few values."""
        return (
            math.gcd(self.padded(dim), 4 * self.lanes, 64)
            if self.padded(dim) >= _LONG * self.lanes
            else self.width(dim)
        )

    def array(self, dtype: DType, shape: Shape, axis: int, copies: int = 1) -> tuple[LocalArray, int]:
        """A new array, and the elements of one of its copies."""
        strides, size = [1] * len(shape), self.padded(shape[axis])
        if len(shape) > 1 and size * dtype.itemsize % _CROWDED_ROW_BYTES == 0:
            size += self.lanes
        for other in reversed(range(len(shape))):
            if other != axis:
                strides[other], size = size, size * self.padded(shape[other])
        return LocalArray(self.flat(dtype, size * copies), tuple(strides), axis, self._lowering.number(0)), size

    def flat(self, dtype: DType, size: int) -> Node:
        """A view of so many new elements."""
        bounds = map(self._lowering.number, (0, size, 1))
        return Node("view", dtype, args=(Node("shared", dtype, attr=size), *bounds), attr=False)

    @contextmanager
    def along(self, dim: Dim, step: int = 1) -> Iterator[Node]:
        """A context that repeats over a dim's present extent."""
        span = self._lowering.spans[dim]
        if step >= self._lowering.tiling.step(dim) and span.least:
            yield self._lowering.number(0)
            return
        with counting(quotient(span.extent + (step - 1), step)) as iteration:
            yield iteration * step  # visibly aligned, so that a view can decode whole words

    @contextmanager
    def over(self, shape: Shape, axis: int | None, width: int, skipped: int | None = None) -> Iterator[list[Node]]:
        """A context that repeats for each vector along an axis, at coordinate 0 of the axis `skipped`."""
        at = [self._lowering.number(0)] * len(shape)
        with ExitStack() as loops:
            for each in sorted(range(len(shape)), key=lambda k: k == axis):
                if each != skipped:
                    at[each] = loops.enter_context(self.along(shape[each], width if each == axis else 1))
            yield at

    def transposed(self, source: LocalArray, shape: Shape, axis: int) -> LocalArray:
        """A copy with another vector axis."""
        target, side = self.array(source.view.dtype, shape, axis)[0], self.lanes
        if self.padded(shape[axis]) % side or self.padded(shape[source.axis]) % side:
            with self.over(shape, axis, 1) as at:
                target.store(at, source.load(at))
            return target
        with self.over(shape, source.axis, side, skipped=axis) as at, self.along(shape[axis], side) as first:
            at[axis] = first
            self.transpose_square(source, target, at)
        return target

    def transpose_square(self, source: LocalArray, target: LocalArray, at: Sequence[Node]) -> None:
        """Copy `lanes` vectors from some coordinates on, between arrays whose vector axes differ."""
        side = self.lanes
        rows = [source.load(moved(at, target.axis, k), side) for k in range(side)]
        for k, row in enumerate(shuffles.transposed(rows)):
            target.store(moved(at, source.axis, k), row, side)


def moved(at: Sequence[Node], axis: int, by: Node | int) -> list[Node]:
    """Coordinates further along an axis."""
    return [each + by if k == axis else each for k, each in enumerate(at)]


def lane_positions(first: Node, width: int) -> Node:
    """The coordinates of a vector's lanes."""
    return first + pack([const(k, first.dtype) for k in range(width)])


def lanewise(node: Node, args: Sequence[Node]) -> Node:
    """A lane-wise instruction again, on vectors and scalars."""
    width = max(arg.width for arg in args)
    return emit(node.op, *(splat(arg, width) for arg in args), dtype=node.dtype, width=width)
