"""The lowering that every device shares: scalars, control flow, and the bounds of each piece."""

from __future__ import annotations

import functools
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import NamedTuple

from ext.compiler import opcodes
from ext.compiler.blocks.hoisting import hoist_divisions
from ext.compiler.blocks.host import Facts
from ext.compiler.blocks.ir import ACCESSES, FOLDS, Dim, shape_of
from ext.compiler.blocks.tiling import Tiling
from ext.compiler.build import (
    apply,
    assign,
    break_if,
    cast,
    const,
    counting,
    emit,
    get,
    into,
    loop,
    unsigned,
    var,
    where,
)
from ext.compiler.ir import Block, Node, Trace, cursor
from ext.compiler.properties import Properties

_GROUPED_ROWS = 8


class Span(NamedTuple):
    """A dim's current piece. It has at least `least` elements."""

    start: Node
    extent: Node
    least: int


class CurrentPiece(NamedTuple):
    """A group's position in the sequence of blocks that it runs."""

    is_first: Node
    following: Node
    has_following: Node


def quotient(a: Node, b: Node | int) -> Node:
    """`a // b`, where neither is negative."""
    return cast(unsigned(a) // (unsigned(b) if isinstance(b, Node) else b), a.dtype)


def count_pieces(start: Node, stop: Node, step: int) -> Node:
    """How many pieces a range has."""
    return where(start < stop, quotient(stop - start - 1, step) + 1, 0)


def slot() -> Block:
    """A placeholder at the cursor, for code that is emitted later."""
    return emit("slot", blocks=([],)).blocks[0]


def _without_slots(block: Block) -> Iterator[Node]:
    for node in block:
        if node.op == "slot":
            yield from _without_slots(node.blocks[0])
        else:
            node.blocks = tuple(list(_without_slots(inner)) for inner in node.blocks) if node.blocks else ()
            yield node


class BlockLowering(ABC):
    """Walks a program once, and emits thread IR. A subclass decides the layouts of tiles."""

    #: Whether to reorder the grid, so that blocks that read the same memory run at the same time.
    groups_blocks = False
    #: Whether a fixed number of groups loop over all the blocks, even if the host knows the number of blocks.
    persistent = False

    def __init__(self, tiling: Tiling, properties: Properties, facts: Facts) -> None:
        self.tiling, self.analysis, self.properties, self.facts = tiling, tiling.analysis, properties, facts
        self.index = self.analysis.program.index
        self.scalars: dict[Node, Node] = {}
        self.spans: dict[Dim, Span] = {}
        #: The notes for `explain`, each with its source line.
        self.notes: dict[tuple[Trace, str], None] = {}
        #: The launch's size. Where the host cannot know the number of blocks, each group takes several.
        self.groups = Node("scalar", self.index, attr=1)
        self.turn: CurrentPiece | None = None
        self._counts: list[Node] = []

    @abstractmethod
    def tile(self, node: Node) -> None:
        """Lower an instruction that takes or gives a tile."""

    def touching(self, access: Node) -> AbstractContextManager[object]:
        """The context for an access to one element."""
        return nullcontext()

    def settle(self) -> None:
        """Finish asynchronous work, before control flow."""

    def note(self, text: str) -> None:
        """Add a note about the current line, for `explain`."""
        self.notes[cursor.trace, text] = None

    def number(self, value: int) -> Node:
        """A constant of the index dtype."""
        return const(value, self.index)

    def scalar(self, node: Node) -> Node:
        """A scalar's value. If it was removed as dead, it is recomputed here from the launch's parameters."""
        if node in self.scalars or node.op in opcodes.LEAVES:
            return self.scalars.get(node, node)
        return emit(node.op, *map(self.scalar, node.args), dtype=node.dtype)

    def corner(self, node: Node) -> Node:
        """The first element of a tile that depends only on scalars, positions and loads."""
        if not shape_of(node):
            return self.scalar(node)
        args = [self.corner(arg) for arg in node.args]
        if node.op == "load":
            return self.analysis.port(node).load(args, None, 1, node.attr.detail, node.dtype)
        if node.op in ("iota", "arrange"):
            return args[0] if args else const(0, node.dtype)
        return emit(node.op, *args, dtype=node.dtype)

    def run(self) -> Block:
        """The kernel's body."""
        with into([]) as body:
            for dim in self.analysis.program.dims():
                if dim.extent:
                    self.spans[dim] = Span(self.number(0), cast(self.scalar(dim.extent), self.index), dim.least)
            self.block(self.analysis.program.body)
        return hoist_divisions(list(_without_slots(body)))

    def block(self, nodes: Sequence[Node]) -> None:
        """Lower some instructions at the cursor."""
        for node in nodes:
            self.statement(node)
        self.settle()

    def statement(self, node: Node) -> None:
        """Lower one instruction."""
        cursor.trace = node.trace
        if node.op == "for":
            self.counted(node)
        elif node.op == "grid":
            self._grid(node)
        elif node.blocks or node.op == "break":
            self.settle()
            copy = emit(node.op, *map(self.scalar, node.args), blocks=tuple([] for _ in node.blocks))
            for source, target in zip(node.blocks, copy.blocks):
                with into(target):
                    self.block(source)
        elif node.op in ("start", "stop"):
            span = self.spans[node.attr]
            self.scalars[node] = span.start if node.op == "start" else span.start + span.extent
        elif shape_of(node) or node.op in FOLDS or node.op == "result":
            self.tile(node)
        elif node.op in ACCESSES or node.op == "report":
            with self.touching(node):
                self._element(node, [self.scalar(arg) for arg in node.args])
        else:
            self.scalars[node] = emit(node.op, *map(self.scalar, node.args), dtype=node.dtype, attr=node.attr)

    def _element(self, node: Node, args: Sequence[Node]) -> None:
        if node.op == "report":
            emit("report", *args, attr=node.attr)
        elif node.op == "load":
            self.scalars[node] = self.analysis.port(node).load(args, None, 1, node.attr.detail, node.dtype)
        else:
            self.write(node, args[1:], args[0])

    def write(self, node: Node, index: Sequence[Node], value: Node) -> None:
        """Emit a store of a vector, or an atomic on one element."""
        if node.op == "atomic":
            node.attr.view.atomic(node.attr.detail, index, value)
        else:
            self.analysis.port(node).store(index, self.tiling.pattern(node).unit if value.width > 1 else None, value)

    # Pieces

    def count(self, dim: Dim) -> Node:
        """How many pieces a dim's loop has."""
        start, stop = map(self.scalar, self.analysis.bounds[dim])
        return count_pieces(start, stop, self.tiling.step(dim))

    def enter(self, dim: Dim, position: Node, full: bool = False) -> None:
        """Make one of a dim's pieces current. `full` says that it is known not to be short."""
        (start, stop), step = map(self.scalar, self.analysis.bounds[dim]), self.tiling.step(dim)
        first = start + position * step
        if full or step == 1 or self._divides(dim):
            self.spans[dim] = Span(first, self.number(step), step)
        else:
            self.spans[dim] = Span(first, cast(apply("min", unsigned(stop - first), step), self.index), 1)

    def _divides(self, dim: Dim) -> bool:
        start, stop = self.analysis.bounds[dim]
        return start.op == stop.op == "const" and (stop.attr - start.attr) % self.tiling.step(dim) == 0

    def counted(self, node: Node) -> None:
        """Lower a `for`."""
        self.settle()
        with counting(self.count(node.attr)) as position:
            self.enter(node.attr, position)
            self.block(node.blocks[0])

    def ends_with_tensor(self, access: Node, axis: int) -> bool:
        """Whether an access's padding along an axis is out of bounds, and so is neither read nor written."""
        dim, port, unit = shape_of(access)[axis], self.analysis.port(access), self.tiling.pattern(access).axes[axis]
        index = [each for each in access.args[access.op != "load" :] if self.analysis.slope(each, axis) != 0]
        if unit is None or len(index) != 1:
            return False
        position, (start, stop) = index[0], self.analysis.bounds.get(dim) or (self.number(0), dim.extent)
        while position.op == "arrange":
            position = position.args[0]
        relative = position.op == "sub" and position.args[1] is start
        if stop is None or not is_own_position(position.args[0] if relative else position, dim):
            return False
        extent = port.view.shape[access.args.index(index[0], access.op != "load") - (access.op != "load")]
        if dim.extent is None and self.tiling.step(dim) != self.tiling.size(dim):
            return False
        if extent is None or start.op != "scalar":
            return extent is not None and not relative and self.facts.same(stop, extent)
        step = self.tiling.step(dim)  # a range at a parameter's offset, such as a slab, may have no padding at all
        return bool(self.facts.ask(lambda a, b, n: b - a * relative == n or (b - a) % step == 0, start, stop, extent))

    # The grid

    def _grid(self, node: Node) -> None:
        self.settle()
        self._counts = [self.count(dim) for dim in node.attr]
        own = emit("group_id", dtype=self.index, attr=0)
        if not self.persistent and all(self.facts.host(bound) is not None for bound in node.args):
            self.enter_block(own)
            self.block(node.blocks[0])
            return
        counter, blocks = var(own), functools.reduce(Node.__mul__, self._counts)
        with loop():
            break_if((position := get(counter)) >= blocks)
            assign(counter, following := position + self.groups)
            self.turn = CurrentPiece(position.eq(own), following, following < blocks)
            self.enter_block(position)
            self.block(node.blocks[0])

    def enter_block(self, flat: Node) -> None:
        """Make the pieces of the block with this number current."""
        dims, counts, positions = list(self.analysis.program.grid.attr), self._counts, []
        if len(dims) > 1 and self.groups_blocks:
            flat, last = self._grouped(dims, flat, counts)
            positions.append(last)
        for count in reversed(counts[1 : len(dims) - len(positions)]):
            rest = quotient(flat, count)
            positions.append(flat - rest * count)
            flat = rest
        for dim, position in zip(dims, [flat, *reversed(positions)]):
            self.enter(dim, position)

    def _grouped(self, dims: Sequence[Dim], flat: Node, counts: Sequence[Node]) -> tuple[Node, Node]:
        """A row of the grid and a position on its last axis. A few rows run at once, the longest block first."""
        loops = [node for node in self.analysis.nodes if node.op == "for"]

        def decides(end: int) -> bool:
            cone = self.analysis.cone((each.args[end] for each in loops), lambda node: True)
            return any(node.op in ("start", "stop") and node.attr is dims[-1] for node in cone)

        if not (decides(0) or decides(1) or self.tiling.step(dims[-2]) > 1):
            row = quotient(flat, counts[-1])
            return row, flat - row * counts[-1]
        rows = functools.reduce(Node.__mul__, counts[:-1])
        first = quotient(flat, counts[-1] * _GROUPED_ROWS) * _GROUPED_ROWS
        rest, height = flat - first * counts[-1], apply("min", rows - first, _GROUPED_ROWS)
        column = quotient(rest, height)
        return first + (rest - column * height), counts[-1] - 1 - column if decides(1) else column


def is_own_position(index: Node, dim: Dim) -> bool:
    """Whether an index tile is exactly a dim's positions: a piece's `.index`, or those of a whole axis."""
    while index.op == "arrange":
        index = index.args[0]
    if dim.extent is not None:
        return index.op == "iota"
    return index.op == "add" and {(arg.op, arg.attr) for arg in index.args} == {("iota", None), ("start", dim)}
