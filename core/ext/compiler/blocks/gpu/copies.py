"""Async-copy pipelines: tiles reach shared memory ahead of their use, by TMA, `cp.async` or the threads.

Each stage has two mbarriers. `full` completes a phase when the data has arrived, and `empty` when every subgroup has
finished reading it. So there is no group-wide barrier, and one subgroup can run MMAs while another computes.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import NamedTuple

from ext import dtypes
from ext.compiler.blocks.analysis import Analysis, viewed
from ext.compiler.blocks.gpu.layouts import freeing, spread
from ext.compiler.blocks.gpu.registers import RegisterTile
from ext.compiler.blocks.gpu.shared import Buffer, SharedRegion, touch
from ext.compiler.blocks.gpu.tiles import TileValues
from ext.compiler.blocks.host import Facts
from ext.compiler.blocks.ir import shape_of
from ext.compiler.blocks.linear import Box, Linear, log2, power_above, subsets
from ext.compiler.blocks.lowering import quotient
from ext.compiler.blocks.products import Thin, by_outer_products
from ext.compiler.blocks.tiling import Tiling
from ext.compiler.build import apply, cast, emit, if_, into, where
from ext.compiler.ir import Node
from ext.compiler.properties import Properties
from ext.compiler.runs import TRUE, both

_TALLEST = 256  # rows of one TMA box
_FAR = 1 << 30


def has_aligned_rows(node: Node, tiling: Tiling, properties: Properties) -> bool:
    """Whether this loads a matrix or a vector that can be copied to shared memory unchanged."""
    if node.op != "load" or len(shape_of(node)) not in (1, 2) or "async_copy" not in properties.intrinsics:
        return False
    port, pattern, box = tiling.analysis.port(node), tiling.pattern(node), tiling.box(shape_of(node))
    if not port.raw or port.written or node.attr.detail != 0 or pattern.axis is None or node.dtype.bits > 32:
        return False
    wide = box.sizes[pattern.axis] * node.dtype.itemsize >= 32
    return port.raw.args[0].op == "buffer" and pattern.aligned * node.dtype.itemsize == 16 and wide


def is_copyable(node: Node, tiling: Tiling, properties: Properties) -> bool:
    """Whether such a copy also suits the load's readers."""
    if not has_aligned_rows(node, tiling, properties):
        return False
    axis, box = tiling.pattern(node).axis or 0, tiling.box(shape_of(node))
    if any(isinstance(each.attr, Thin) for each in _readers(node, tiling.analysis)):
        return False
    outer = (each for each in _readers(node, tiling.analysis) if by_outer_products(each, tiling))
    if any(shape_of(each.args[0])[1] is shape_of(node)[axis] for each in outer):  # threads must transpose it
        return False
    return len(box.sizes) == 1 or box.sizes[1 - axis] >= 8


def _readers(load: Node, analysis: Analysis) -> list[Node]:
    """A load's readers, and those of its casts."""
    found = analysis.readers(load)
    return found + [reader for each in found if each.op == "cast" for reader in analysis.readers(each)]


def fits_a_tensor_map(view: Sequence[Node], facts: Facts) -> bool:
    """Whether TMA can take the extents and strides among a view's arguments. An axis of one element has no stride."""
    rank = len(view) // 2 - 1

    def suits(*numbers: int) -> bool:
        return all(0 < n < _FAR and (stride > 0 or n == 1) for n, stride in zip(numbers[:rank], numbers[rank:]))

    return bool(facts.ask(suits, *view[2:]))


def within_reach(corner: Sequence[Node]) -> list[Node]:
    """A box's corner, clamped to TMA's 32 bits."""
    return [apply("max", apply("min", each, _FAR), -_FAR) if each.dtype.bits > 32 else each for each in corner]


class _Boxes(NamedTuple):
    """A tile's TMA boxes: each has `rows` along the raw axis `down`. Several subgroups may issue them."""

    down: int | None
    rows: int
    subgroups: int = 1


class Stages(ABC):
    """One tile's pipeline stages, used round-robin. Uses are numbered from the start of the kernel."""

    #: Whether its writes can overtake the threads' earlier reads, unless a fence follows those.
    overtakes = False
    #: How many subgroups start it; 0 for all of them.
    _issuers = 0

    def __init__(
        self, tiles: TileValues, node: Node, buffers: Sequence[Buffer], stages: int, arrivals: int, how: str
    ) -> None:
        self._tiles, self._lowering, self.node, self.stages = tiles, tiles.lowering, node, stages
        threads, self.regions = tiles.threads, [buffer.region for buffer in buffers]
        self.barriers = SharedRegion(dtypes.uint32, 4 * stages, threads.index)
        with into(threads.prologue), if_(threads.id < stages):
            emit("mbarrier_init", *self._barrier(threads.id, False), attr=arrivals)
            emit("mbarrier_init", *self._barrier(threads.id, True), attr=threads.count >> threads.lane_bits)
        self._lowering.note(f"{node.dtype}{list(shape_of(node))} {how}" + f", in {stages} stages" * (stages > 1))

    def starters(self, wanted: Node = TRUE, subgroup: Node | int = 0) -> AbstractContextManager[object]:
        """A context for `start`, which selects the issuing threads if a condition holds. One alone is `subgroup`."""
        threads = self._tiles.threads
        if self._issuers == 1:
            wanted = both(wanted, threads.leader.eq(subgroup << threads.lane_bits & threads.count - 1))
        elif 0 < self._issuers << threads.lane_bits < threads.count:
            wanted = both(wanted, threads.leader < self._issuers << threads.lane_bits)
        return nullcontext() if wanted is TRUE else if_(wanted)

    @abstractmethod
    def start(self, use: Node, reused: bool) -> None:
        """Start copying the current tile."""

    def _barrier(self, stage: Node, empty: bool) -> tuple[Node, Node]:
        return self.barriers.view, stage * 4 + 2 * empty

    def _stage_and_phase(self, use: Node) -> tuple[Node, Node]:
        """A use's stage, and the parity of its phase."""
        lap = quotient(use, self.stages)
        return use - lap * self.stages, cast(lap & 1, dtypes.uint32)

    def _wait_empty(self, use: Node, reused: bool) -> tuple[Node, tuple[Node, Node]]:
        """Wait until a use's stage is empty. Returns that stage and its `full` mbarrier."""
        stage, parity = self._stage_and_phase(use)
        if reused:
            emit("mbarrier_wait", *self._barrier(stage, True), parity ^ 1)
        return stage, self._barrier(stage, False)

    def finish(self, use: Node) -> None:
        """Wait for a use's data, and make it the tile's value."""
        stage, parity = self._stage_and_phase(use)
        emit("mbarrier_wait", *self._barrier(stage, False), parity)
        self._arrived(stage)

    @abstractmethod
    def _arrived(self, stage: Node) -> None: ...

    def release(self, use: Node) -> None:
        """Signal that this subgroup has finished reading a use's data."""
        emit("mbarrier_arrive", *self._barrier(self._stage_and_phase(use)[0], True))

    def claim(self) -> None:
        """Order the coming writes to the stages after all earlier accesses to that memory."""
        touch(claims=self.regions)


class _TileStages(Stages):
    """Stages that hold the tile's own values."""

    def __init__(self, tiles: TileValues, node: Node, stages: int, major: int, arrivals: int, how: str) -> None:
        self._box, self._major = tiles.box(node), major
        self._buffer = Buffer.panels(tiles.threads, node.dtype, self._box, major, stages)
        super().__init__(tiles, node, [self._buffer], stages, arrivals, how)

    def _arrived(self, stage: Node) -> None:
        self._clean(buffer := self._buffer.at(stage))
        self._tiles.define(self.node, copied=buffer)

    def _clean(self, buffer: Buffer) -> None:
        """Zero the padding along k. TMA clips at the tensor's edge, but a piece may end before that."""
        tiles, node, box, spans = self._tiles, self.node, self._box, self._lowering.spans
        summed = 0
        for dot in self._lowering.analysis.readers(node):
            for side, operand in enumerate(dot.args[:2] if dot.op == "dot" else ()):
                summed |= tiles.positions(operand)(tiles.box(operand).mask(1 - side)) if viewed(operand) is node else 0
        for axis, dim in enumerate(shape_of(node)):
            if summed & box.mask(axis) and axis in tiles.unclean(node):
                layout = spread(box, tiles.threads.bits, self._major, 16 // node.dtype.itemsize)
                layout = freeing(layout, box, box.bits(self._major)[: log2(buffer.per_word)])
                with if_(spans[dim].extent < box.reach[axis]):
                    held = RegisterTile(layout, buffer.read(layout, box.keys(layout)))
                    if layout.idle:
                        emit("barrier")
                    buffer.write(tiles.padded(held, shape_of(node), [axis], 0))
                    self._fence()
                    emit("barrier")

    def _fence(self) -> None:
        if "wgmma" in self._lowering.properties.intrinsics:
            emit("fence_async")


class ComputedStages(_TileStages):
    """An operand that threads must compute, such as dequantized weights. The group computes each element once."""

    def __init__(self, tiles: TileValues, node: Node, stages: int) -> None:
        box, layout = tiles.box(node), tiles.layouts.natural(node)
        major = int(bool(box.run(layout, 1) > box.run(layout, 0) or next(filter(None, layout)) & box.mask(1)))
        self._layout = freeing(layout, box, box.bits(major)[: log2(4 // node.dtype.itemsize)])
        subgroups = tiles.threads.count >> tiles.threads.lane_bits
        super().__init__(tiles, node, stages, major, subgroups, "is computed into shared memory")

    def start(self, use: Node, reused: bool) -> None:
        held = self._tiles.held(self.node, self._layout)
        stage, barrier = self._wait_empty(use, reused)
        self._buffer.at(stage).write(held)
        self._fence()
        emit("mbarrier_arrive", *barrier)


class Copy(_TileStages):
    """A load that the hardware copies unchanged."""

    def __init__(self, tiles: TileValues, node: Node, stages: int) -> None:
        self._tiles, self._lowering, self.node = tiles, tiles.lowering, node
        self._pattern, self._box = tiles.tiling.pattern(node), tiles.box(node)
        self._port, self._major = self._lowering.analysis.port(node), self._pattern.axis or 0
        self._boxes = self._as_boxes() if self._has_tensor_map() else None
        self.overtakes = self._boxes is not None
        self._issuers = self._boxes.subgroups if self._boxes else 0
        arrivals = self._issuers or tiles.threads.count
        super().__init__(
            tiles, node, stages, self._major, arrivals, f"arrives by {'TMA' if self._boxes else 'cp.async'}"
        )

    def _has_tensor_map(self) -> bool:
        raw, view = self._port.raw, self._port.view
        assert raw
        rank = len(raw.args) // 2 - 1
        offered = "tma" in self._lowering.properties.intrinsics and rank <= 5 and not view._contiguous_run
        return offered and (view._is_tensor_map or fits_a_tensor_map(raw.args, self._lowering.facts))

    def _needed(self, axis: int, unit: int) -> int:
        """How much of an axis to copy, in whole units. A whole axis needs its padding too, which TMA zeroes."""
        reach, is_piece = self._box.reach[axis], shape_of(self.node)[axis].extent is None
        return reach + -reach % unit if is_piece else self._box.sizes[axis]

    def _as_boxes(self) -> _Boxes | None:
        """Rows that are evenly spaced make one box. Those of a paged tensor make a box for each page."""
        if len(self._box.sizes) == 1:
            return _Boxes(None, 1)
        axis, analysis, threads = 1 - self._major, self._lowering.analysis, self._tiles.threads
        down, height = self._pattern.axes[axis], self._box.sizes[axis]
        if down is not None:
            return None if down == self._pattern.unit else _Boxes(down, min(self._needed(axis, 8), height, _TALLEST))
        slopes = [analysis.slope(arg, axis) for arg in self.node.args]
        if 1 not in slopes or slopes.count(0) < len(slopes) - 1:
            return None
        run = min(self._tiles.tiling.multiple(self.node.args[slopes.index(1)], axis), height, _TALLEST)
        while run >= 8:
            down = self._port.stepped(slopes.index(1), run, self._lowering.facts)
            if down not in (None, self._pattern.unit):
                return _Boxes(down, run, min(height // run, threads.count >> threads.lane_bits))
            run //= 2
        return None

    def start(self, use: Node, reused: bool) -> None:
        stage, barrier = self._wait_empty(use, reused)
        if self._boxes:
            self._start_boxes(self._boxes, self._buffer.at(stage), barrier)
        else:
            self._start_rows(self._buffer.at(stage), barrier)

    def _start_boxes(self, boxes: _Boxes, buffer: Buffer, barrier: tuple[Node, Node]) -> None:
        box, major, size, threads = self._box, self._major, self.node.dtype.itemsize, self._tiles.threads
        unit, lowering, maps = self._pattern.unit or 0, self._lowering, self._tiles.threads.pools.maps
        across = buffer.swizzle // size or min(box.sizes[major], _TALLEST)
        rows = box.bits(1 - major)[log2(power_above(boxes.rows)) :] if len(box.sizes) > 1 else []
        shared = Linear([0] * threads.lane_bits + rows[: log2(boxes.subgroups)])
        own = Linear(image // buffer.per_word for image in shared.then(buffer.address)).emit(threads.leader)
        width = self._needed(major, across)
        emit("mbarrier_expect", *barrier, attr=(width * size * boxes.rows << len(rows)) // boxes.subgroups)
        for row in subsets(rows[log2(boxes.subgroups) :]):
            index = [lowering.corner(arg) for arg in self.node.args]
            if rows:
                first = box.along(shared, 1 - major).emit(threads.leader) + box.coordinate(row, 1 - major)
                index = [
                    at + first * (lowering.analysis.slope(arg, 1 - major) or 0)
                    for at, arg in zip(index, self.node.args)
                ]
            view, corner = self._port.locate(index, unit)
            corner = within_reach(corner)
            extents = [
                *(boxes.rows if axis == boxes.down else 1 for axis in range(len(corner)) if axis != unit),
                across,
            ]
            attr = maps.setdefault((view.args, *extents), len(maps)), buffer.swizzle, *extents
            for column in range(0, width, across):
                target = buffer.start + own + buffer.address(row | column << box.shifts[major]) // buffer.per_word
                emit(
                    "tma_load", buffer.region.view, target, *barrier, view, *corner[:-1], corner[-1] + column, attr=attr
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

    def _clean(self, buffer: Buffer) -> None:
        if self._boxes:
            super()._clean(buffer)
        else:  # `cp.async` has written zeros in the padding
            self._fence()
