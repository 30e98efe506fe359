"""Streams a thin matmul's long operand through shared memory, still packed. Threads decode it as they read it.

Loads into registers cannot run far enough ahead to keep the memory busy while the threads decode.
"""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

from ext.compiler.blocks.gpu.copies import Stages, fits_a_tensor_map, within_reach
from ext.compiler.blocks.gpu.planes import Plane, Planes, coordinates
from ext.compiler.blocks.gpu.shared import Buffer, touch
from ext.compiler.blocks.gpu.tiles import TileValues
from ext.compiler.blocks.linear import Linear, bits_of, subsets
from ext.compiler.build import const, emit, into, lane
from ext.compiler.ir import Block, Node, cursor
from ext.compiler.runs import TRUE, Run
from ext.dtypes import uint32


def _bounds_tests(block: Block, index: Sequence[Node]) -> Iterator[Node]:
    """The comparisons of a coordinate with an extent. Each holds throughout a tile if it does at both ends."""
    known, made = coordinates(block, index), {*block, *index}

    def uncast(node: Node) -> Node:
        return node.args[0] if node.op == "cast" and node.dtype.bits == node.args[0].dtype.bits else node

    def is_fixed(node: Node) -> bool:
        return node not in made or (node not in index and node.op in ("cast", "mul") and all(map(is_fixed, node.args)))

    return (node for node in block if node.op == "lt" and uncast(node.args[0]) in known and is_fixed(node.args[1]))


def _distinct(index: Iterable[Node]) -> list[Node]:
    """An index of new nodes, so that what a read computes from each can be traced."""
    return [each + 0 for each in index]


def _replace(node: Node, parts: Sequence[Node]) -> None:
    """Make an instruction yield another value, or a vector of several."""
    node.attr = None
    if len(parts) > 1:
        node.op, node.args = "pack", tuple(parts)
    else:
        node.op, node.args = "select", (const(True, TRUE.dtype, node.width), parts[0], parts[0])


class PackedStages(Stages):
    """A stage holds a box of each plane, and one mbarrier covers them all."""

    overtakes, _issuers = True, 1

    def __init__(self, tiles: TileValues, planes: Planes, stages: int) -> None:
        self._planes, self._stream = planes, planes.stream
        self._buffers = {
            plane: Buffer.panels(tiles.threads, plane.view[0].dtype, planes.box(plane), 1, stages)
            for plane in planes.copyable
        }
        super().__init__(tiles, planes.stream.load, list(self._buffers.values()), stages, 1, "arrives packed, by TMA")
        tiles.packed[self.node] = self.runs

    @staticmethod
    def serves(tiles: TileValues, planes: Planes) -> bool:
        """Whether this launch's tensors have tensor maps."""
        return all(fits_a_tensor_map(plane.view, tiles.lowering.facts) for plane in planes.copyable)

    def _boxes(self) -> Iterator[tuple[Plane, int, list[Node], tuple[int, ...]]]:
        """For each TMA box of the current tile: its plane, its offset in a stage, its view and corner, and its attr."""
        index, maps = [self._lowering.corner(arg) for arg in self.node.args], self._tiles.threads.pools.maps
        for plane, buffer in self._buffers.items():
            box, across = self._planes.box(plane), buffer.swizzle // plane.itemsize
            view = Node("view", buffer.dtype, args=plane.view, attr=True)
            *outer, last = within_reach([each.at(index) for each in plane.place])
            extents = *(box.reach[0] if each.source == self._planes.down else 1 for each in plane.place[:-1]), across
            attr = maps.setdefault((plane.view, *extents), len(maps)), buffer.swizzle * (buffer.swizzle > 16), *extents
            for column in range(0, box.sizes[1], across):
                yield plane, buffer.address(column) // buffer.per_word, [view, *outer, last + column], attr

    def start(self, use: Node, reused: bool) -> None:
        stage, barrier = self._wait_empty(use, reused)
        boxes = {plane: self._planes.box(plane) for plane in self._buffers}
        size = sum(box.reach[0] * box.reach[1] * plane.itemsize for plane, box in boxes.items())
        emit("mbarrier_expect", *barrier, attr=size)
        for plane, offset, source, attr in self._boxes():
            buffer = self._buffers[plane].at(stage)
            emit("tma_load", buffer.region.view, buffer.start + offset, *barrier, *source, attr=attr)

    def _arrived(self, stage: Node) -> None:
        self._current = {plane: buffer.at(stage) for plane, buffer in self._buffers.items()}
        self._tiles.define(self.node)
        touch(reads=self.regions)

    def is_inside(self) -> Node:
        """Whether every value of the current tile lies inside the operand."""
        lowering, stream, planes = self._lowering, self._stream, self._planes
        first = _distinct(map(lowering.corner, self.node.args))
        last = _distinct(first)
        last[planes.down] += lowering.spans[stream.rows].extent - 1
        last[planes.along] += lowering.tiling.step(stream.summed) - 1
        tests = [first[planes.down] <= last[planes.down], first[planes.along] <= last[planes.along]]
        for index in (first, last):
            with into([]) as block:
                stream.run(index, 1)
            cursor.block += block
            tests += _bounds_tests(block, index)
        return functools.reduce(Node.__and__, tests)

    def runs(self, layout: Linear, width: int, rounded: bool) -> dict[int, Run]:
        """The current tile's runs, by the position of each one's first value."""
        tiles, found, code = self._tiles, dict[int, Run](), list[Node]()
        positions = functools.cache(self._planes.positions)
        reads: dict[Plane, dict[Node, range]] = defaultdict(dict)
        for keys, given in tiles.vectors(self.node, layout, width):
            index = _distinct(given)
            with into([]) as block:
                found[keys[0]] = self._stream.run(index, width, rounded)
            for node, plane, distance in self._planes.reads(block, index, width):
                reads[plane][node] = range(first := positions(plane)(keys[0]) + distance, first + node.width)
            for test in list(_bounds_tests(block, index)) if self.node in tiles.assumed else ():
                _replace(test, [TRUE])
            code += block
        for plane, own in reads.items():
            if plane in self._current:
                keys = list(dict.fromkeys(key for each in own.values() for key in each))
                values = self._read(self._current[plane], layout.then(positions(plane)), keys)
                for node, each in own.items():
                    _replace(node, [values[key] for key in each])
            else:  # it stays in global memory, where each element is read once
                earliest: dict[range, Node] = {}
                for node, each in own.items():
                    if earliest.setdefault(each, node) is not node:
                        _replace(node, [earliest[each]])
        cursor.block += code
        return found

    def _read(self, buffer: Buffer, layout: Linear, keys: Sequence[int]) -> dict[int, Node]:
        """Where four lanes hold consecutive words, `ldmatrix` reads four words for each lane at once."""
        choosing, wanted = bits_of(functools.reduce(int.__or__, keys))[:2], set(keys)
        whole = len(choosing) == 2 and all(key ^ bit in wanted for key in keys for bit in choosing)
        if buffer.dtype is not uint32 or layout[:2] != (1, 2) or not whole:
            return buffer.read(layout, keys)
        rows, found = Linear((*layout[2:5], *choosing, *layout[5:])), dict[int, Node]()
        for first in (key for key in keys if not key & sum(choosing)):
            words = emit("ldmatrix", buffer.region.view, buffer.offset(rows, first), dtype=uint32, width=4, attr=False)
            found |= {first | more: lane(words, k) for k, more in enumerate(subsets(choosing))}
        return found
