"""Asynchronous copies of tiles into shared memory, by TMA or by `cp.async`.

Each stage has two mbarriers. A phase of `full` ends when the data has arrived, and a phase of `empty` when every
subgroup has finished with it. So subgroups never wait for each other as such, and one can multiply while another
computes.
"""

from __future__ import annotations

from contextlib import nullcontext

from ext import dtypes
from ext.compiler.blocks.analysis import viewed
from ext.compiler.blocks.gpu.layouts import freeing, spread
from ext.compiler.blocks.gpu.registers import Held
from ext.compiler.blocks.gpu.shared import Buffer, Region, touch
from ext.compiler.blocks.gpu.tiles import Tiles
from ext.compiler.blocks.ir import shape_of
from ext.compiler.blocks.linear import Box, Linear, log2
from ext.compiler.blocks.lowering import quotient
from ext.compiler.blocks.tiling import Tiling
from ext.compiler.build import apply, cast, emit, if_, into, where
from ext.compiler.ir import Node
from ext.compiler.properties import Properties

_TALLEST = 256  # rows of one TMA box
_FAR = 1 << 30


def is_copyable(node: Node, tiling: Tiling, properties: Properties) -> bool:
    """Whether this is a load of a matrix that can go to shared memory as it lies."""
    if node.op != "load" or len(shape_of(node)) != 2 or "async_copy" not in properties.intrinsics:
        return False
    port, pattern, sizes = tiling.analysis.port(node), tiling.pattern(node), tiling.box(shape_of(node)).sizes
    if not port.raw or port.written or node.attr.detail != 0 or pattern.axis is None or node.dtype.bits > 32:
        return False
    size = node.dtype.itemsize
    return pattern.aligned * size == 16 and sizes[pattern.axis] * size >= 32 and sizes[1 - pattern.axis] >= 8


class Copy:
    """The stages of one load. They are used in turn, and uses are numbered from the start of the kernel."""

    def __init__(self, tiles: Tiles, node: Node, stages: int) -> None:
        self._tiles, self._lowering, self.node, self.stages = tiles, tiles.lowering, node, stages
        threads, self._pattern, self._box = tiles.threads, tiles.tiling.pattern(node), tiles.box(node)
        self._port, self._major = self._lowering.analysis.port(node), self._pattern.axis or 0
        self.buffer = Buffer.panels(threads, node.dtype, self._box, self._major, stages)
        self.barriers = Region(dtypes.uint32, 4 * stages, threads.index)
        #: Whether one subgroup starts a whole copy.
        self.mapped = self._has_tensor_map()
        with into(threads.prologue), if_(threads.id < stages):
            emit("mbarrier_init", *self._barrier(threads.id, False), attr=1 if self.mapped else threads.count)
            emit("mbarrier_init", *self._barrier(threads.id, True), attr=threads.count >> threads.lane_bits)
        how = "TMA" if self.mapped else "cp.async"
        self._lowering.note(
            f"{node.dtype}{list(shape_of(node))} arrives by {how}" + f", in {stages} stages" * (stages > 1)
        )

    def _has_tensor_map(self) -> bool:
        raw, axes = self._port.raw, self._pattern.axes
        assert raw
        if (
            "tma" not in self._lowering.properties.intrinsics
            or None in axes
            or axes[0] == axes[1]
            or len(raw.args) > 12
        ):
            return False
        rank = len(raw.args) // 2 - 1
        shape, strides = raw.args[2 : 2 + rank], raw.args[2 + rank :]

        def suits(*numbers: int) -> bool:
            """An axis of one element has the stride 0."""
            return all(0 < n < _FAR and (stride > 0 or n == 1) for n, stride in zip(numbers[:rank], numbers[rank:]))

        return bool(self._lowering.facts.ask(suits, *shape, *strides))

    def _barrier(self, stage: Node, empty: bool) -> tuple[Node, Node]:
        return self.barriers.view, stage * 4 + 2 * empty

    def _turn(self, use: Node) -> tuple[Node, Node]:
        """A use's stage, and the parity of its phase."""
        lap = quotient(use, self.stages)
        return use - lap * self.stages, cast(lap & 1, dtypes.uint32)

    def start(self, use: Node, reused: bool) -> None:
        """Start copying the load's present tile. If `mapped`, one subgroup alone must run this."""
        stage, parity = self._turn(use)
        if reused:
            emit("mbarrier_wait", *self._barrier(stage, True), parity ^ 1)
        (self._start_boxes if self.mapped else self._start_rows)(self.buffer.at(stage), self._barrier(stage, False))

    def _start_boxes(self, buffer: Buffer, barrier: tuple[Node, Node]) -> None:
        box, major, size = self._box, self._major, self.node.dtype.itemsize
        unit, down = self._pattern.axes[major], self._pattern.axes[1 - major]
        assert unit is not None and down is not None
        view, corner = self._port.locate([self._lowering.corner(arg) for arg in self.node.args], unit)
        if view.args[1].dtype.bits > 32:
            corner = [apply("max", apply("min", each, _FAR), -_FAR) for each in corner]
        down, across, rows = down - (down > unit), buffer.swizzle // size, min(box.sizes[1 - major], _TALLEST)
        extents = [across if axis == len(corner) - 1 else rows if axis == down else 1 for axis in range(len(corner))]
        maps = self._tiles.maps
        number = maps.setdefault((view.args, *extents), len(maps))
        emit("mbarrier_expect", *barrier, attr=box.count * size)
        for column in range(0, box.sizes[major], across):
            for row in range(0, box.sizes[1 - major], rows):
                at = [
                    each + (column if axis == len(corner) - 1 else row * (axis == down))
                    for axis, each in enumerate(corner)
                ]
                target = buffer.offset(Linear(), box.flat(*(row, column)[:: 1 if major else -1]))
                emit(
                    "tma_load", buffer.region.view, target, *barrier, view, *at, attr=(number, buffer.swizzle, *extents)
                )

    def _start_rows(self, buffer: Buffer, barrier: tuple[Node, Node]) -> None:
        tiles, node, box, major = self._tiles, self.node, self._box, self._major
        threads, width, unit = tiles.threads, 16 // node.dtype.itemsize, self._pattern.unit or 0
        layout = freeing(spread(box, threads.bits, major, width, across=3), box, box.bits(major)[: log2(width)])
        masked, real = tiles.unbounded(node), {keys[0]: index for keys, index in tiles.vectors(node, layout, width)}
        extent = self._lowering.spans[shape_of(node)[major]].extent
        with if_(~threads.has(layout.idle)) if layout.idle else nullcontext():
            for key in Box(box.sizes, box.sizes).keys(layout):
                if box.coordinate(key, major) % width:
                    continue
                count = self._lowering.number(width * (key in real))
                if major in masked:
                    left = extent - box.coordinate(key, major) - threads.of(box.along(layout, major))
                    count = apply("min", apply("max", left, 0), count)
                if inside := tiles.real(node, layout, key, [axis for axis in masked if axis != major]):
                    count = where(inside, count, 0)
                view, index = self._port.locate(real.get(key, real[0]), unit)
                emit("cp_async", buffer.region.view, buffer.offset(layout, key), count, view, *index)
        emit("mbarrier_track", *barrier)

    def finish(self, use: Node) -> None:
        """Wait for a use's data, and make it the load's value."""
        stage, parity = self._turn(use)
        buffer, tiles = self.buffer.at(stage), self._tiles
        emit("mbarrier_wait", *self._barrier(stage, False), parity)
        if self.mapped:
            self._clear_padding(buffer)
        elif "wgmma" in self._lowering.properties.intrinsics:
            emit("fence_async")
        tiles.define(self.node, copied=buffer)

    def _clear_padding(self, buffer: Buffer) -> None:
        """TMA stops at a tensor's edge, but a piece may end before that, and a product sums over its padding."""
        tiles, node, box, spans = self._tiles, self.node, self._box, self._lowering.spans
        summed = 0
        for dot in self._lowering.analysis.readers(node):
            for side, operand in enumerate(dot.args[:2] if dot.op == "dot" else ()):
                summed |= tiles.positions(operand)(tiles.box(operand).mask(1 - side)) if viewed(operand) is node else 0
        for axis, dim in enumerate(shape_of(node)):
            if summed & box.mask(axis) and axis in tiles.unbounded(node):
                layout = tiles.layouts.coalesced(node)
                layout = freeing(layout, box, box.bits(self._major)[: log2(buffer.per_word)])
                with if_(spans[dim].extent < box.reach[axis]):
                    held = Held(layout, buffer.read(layout, box.keys(layout)))
                    if layout.idle:
                        emit("barrier")
                    buffer.write(tiles.padded(held, shape_of(node), [axis], 0))
                    emit("fence_async")
                    emit("barrier")

    def release(self, use: Node) -> None:
        """This subgroup has finished with a use's data."""
        emit("mbarrier_arrive", *self._barrier(self._turn(use)[0], True))

    def claim(self) -> None:
        """The stages are about to be written, and must be clear of all earlier accesses."""
        touch(claims=[self.buffer.region])
