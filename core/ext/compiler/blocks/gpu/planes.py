"""The planes of a thin matmul's long operand: the matrices of words, scales and offsets that its values are read from.

A view may be any quantized format, so nothing here knows one. It emits a read, and inspects the IR.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ext.compiler.alignment import Multiples
from ext.compiler.blocks.analysis import viewed
from ext.compiler.blocks.gpu.copies import has_aligned_rows
from ext.compiler.blocks.ir import shape_of
from ext.compiler.blocks.linear import Box, Linear, log2
from ext.compiler.blocks.products import Thin, has_pairs
from ext.compiler.blocks.thin import Stream
from ext.compiler.blocks.tiling import Tiling
from ext.compiler.build import const, into
from ext.compiler.ir import Block, Node, walk
from ext.compiler.properties import Properties


class Coordinate(NamedTuple):
    """`(index[source] + added) >> shift`, for the index of a read. With no source, it is the constant `added`."""

    source: int | None
    added: int = 0
    shift: int = 0

    def at(self, index: Sequence[Node]) -> Node:
        """Emit its value."""
        if self.source is None:
            return const(self.added, index[0].dtype)
        return index[self.source] + self.added >> self.shift


class Plane(NamedTuple):
    """A tensor with a row for each of the operand's rows. An element covers a power of two of its values."""

    #: The arguments of its `view`.
    view: tuple[Node, ...]
    #: The index of the element that a read takes.
    place: tuple[Coordinate, ...]

    @property
    def itemsize(self) -> int:
        """The bytes of an element."""
        return self.view[0].dtype.itemsize


def coordinates(block: Block, index: Sequence[Node]) -> dict[Node, Coordinate]:
    """The instructions of a block that are such functions of an index."""
    found = {node: Coordinate(source) for source, node in enumerate(index)}
    for node in (each for each in block if len(each.args) == 2 and each.width == 1):
        swapped = node.op in ("add", "mul") and node.args[0].op == "const"
        value, number = node.args[::-1] if swapped else node.args
        own = Coordinate(None, value.attr) if value.op == "const" and value.dtype.is_integer else found.get(value)
        if own is None or number.op != "const":
            continue
        if node.op == "add":
            found[node] = own._replace(added=own.added + (number.attr << own.shift))
        elif node.op in ("mul", "floordiv") and number.attr == 1:
            found[node] = own
        elif node.op == "floordiv" and own.source is not None and number.attr > 0 and number.attr.bit_count() == 1:
            found[node] = own._replace(shift=own.shift + log2(number.attr))
    return found


class Planes:
    """The planes of a load whose tile has a row axis and a summed axis."""

    def __init__(self, tiling: Tiling, stream: Stream) -> None:
        self._tiling, self.stream = tiling, stream
        slopes = [
            [tiling.analysis.slope(arg, axis) for axis in (1 - stream.axis, stream.axis)] for arg in stream.load.args
        ]
        regular = [1, 0] in slopes and [0, 1] in slopes and slopes.count([0, 0]) == len(slopes) - 2
        #: The items of the load's index that step along its rows, and along k.
        self.down, self.along = (slopes.index([1, 0]), slopes.index([0, 1])) if regular else (-1, -1)
        #: What a tile's first k is a multiple of, up to its size.
        self._first = min(tiling.multiple(stream.load.args[self.along], stream.axis), tiling.size(stream.summed))
        #: Those that TMA can copy.
        self.copyable = list(filter(self._is_aligned, self._sampled())) if regular else []

    def _sampled(self) -> dict[Plane, None]:
        stream, dtype = self.stream, self._tiling.analysis.program.index
        width = min(stream.pattern.width, self._tiling.size(stream.summed))
        index = [
            Node("scalar", dtype, attr=min(self._tiling.multiple(arg, stream.axis), width)) for arg in stream.load.args
        ]
        with into([]) as block:
            stream.run(index, width)
        return dict.fromkeys(plane for _, plane, _ in self.reads(block, index, width))

    def reads(self, block: Block, index: Sequence[Node], width: int) -> Iterator[tuple[Node, Plane, int]]:
        """The reads of planes in a run's code, each with its first element's distance from the run's."""
        known = coordinates(block, index)
        for node in (each for each in block if each.op == "load" and each.args[0].args[0].attr == "read"):
            found = [Coordinate(None, arg.attr) if arg.op == "const" else known.get(arg) for arg in node.args[1:]]
            own = [each for each in found if each]
            moving = [each for each in own if each.source in (self.down, self.along)]
            if len(own) < len(found) or len(moving) != 2 or moving[0].source != self.down or moving[0].shift:
                continue
            *outer, last = own
            first = last.added >> last.shift
            within = 0 <= last.added < width and first + node.width <= max(width >> last.shift, 1)
            aligned = self._first >= min(1 << last.shift, self._tiling.size(self.stream.summed))
            if last.source == self.along and within and aligned:
                yield node, Plane(node.args[0].args, (*outer, last._replace(added=0))), first

    def _is_aligned(self, plane: Plane) -> bool:
        """Whether each row of each tile starts at a multiple of 16 bytes, and has at least that many."""
        multiple, rank = Multiples(), len(plane.place)
        offset, *strides, unit = plane.view[1], *plane.view[2 + rank :]
        least = min(self._first >> plane.place[-1].shift, *map(multiple, (offset, *strides)))
        return (
            rank <= 5 and unit.op == "const" and unit.attr == 1 and plane.itemsize <= 4 and least * plane.itemsize >= 16
        )

    def box(self, plane: Plane) -> Box:
        """The index bits of a plane's part of a tile: its rows, then its elements."""
        across = max(self._tiling.size(self.stream.summed) >> plane.place[-1].shift, 1)
        return Box((self._tiling.size(self.stream.rows), across), (self._tiling.step(self.stream.rows), across))

    def positions(self, plane: Plane) -> Linear:
        """From a value's position in the tile to that of its element in a plane's box."""
        box, bits = self.box(plane), log2(self._tiling.size(self.stream.summed))
        along = ([0] * plane.place[-1].shift + box.bits(1))[:bits]
        return Linear((*along, *box.bits(0)) if self.stream.axis else (*box.bits(0), *along))


def _has_several_rows(stream: Stream, tiling: Tiling, properties: Properties) -> bool:
    """Whether a dense operand meets several rows on tensor cores. With less to compute, registers serve it as well."""
    return tiling.size(stream.few) > 1 and has_pairs(stream.load.dtype, properties)


def streamed_planes(loop: Node, tiling: Tiling, properties: Properties) -> dict[Node, Planes]:
    """The long operands of a loop of thin matmuls that TMA can stream through shared memory, still packed."""
    analysis, body = tiling.analysis, loop.blocks[0]
    dots, offered = [node for node in walk(body) if node.op == "dot"], {"tma", "dependent_launch"}
    if not offered <= properties.intrinsics or not all(isinstance(dot.attr, Thin) for dot in dots):
        return {}
    found, short = {}, {viewed(dot.args[1 - dot.attr.side]) for dot in dots}
    for stream in (Stream(tiling, dot) for dot in dots if dot in body):
        load = stream.load
        own = load in body and load not in short and stream.rows in shape_of(load)
        fits = tiling.step(stream.summed) == tiling.size(stream.summed) and 8 <= tiling.size(stream.rows) <= 256
        pays = not stream.port.raw or _has_several_rows(stream, tiling, properties)
        if own and fits and pays and analysis.ahead(load.args, loop) is not None:
            found[load] = Planes(tiling, stream)
    return {load: planes for load, planes in found.items() if planes.copyable}


def short_operands(loop: Node, tiling: Tiling, properties: Properties) -> list[Node]:
    """The other operands of such a loop that can be copied too. Otherwise each iteration would wait for their reads."""
    analysis, body = tiling.analysis, loop.blocks[0]
    bases = dict.fromkeys(viewed(dot.args[1 - dot.attr.side]) for dot in body if dot.op == "dot")
    plain = (base for base in bases if base in body and has_aligned_rows(base, tiling, properties))
    alone = (base for base in plain if all(each.op == "dot" for each in analysis.readers(base)))
    return [base for base in alone if analysis.ahead(base.args, loop) is not None]


def stage_bytes(loop: Node, tiling: Tiling, properties: Properties) -> int:
    """The shared memory of one stage of a loop that streams planes; 0 if it does not."""
    long = [
        (planes.box(each), each.itemsize)
        for planes in streamed_planes(loop, tiling, properties).values()
        for each in planes.copyable
    ]
    short = short_operands(loop, tiling, properties) if long else []
    tiles = *long, *((tiling.box(shape_of(each)), each.dtype.itemsize) for each in short)
    return sum(max(box.count * size, 1024) for box, size in tiles)
