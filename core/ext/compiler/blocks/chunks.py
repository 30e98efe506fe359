"""Splits whole axes that are too long for one tile into chunks.

An axis with no reduction across it becomes another axis of the grid. Otherwise each store, reduction or matmul that
consumes it becomes a loop, which recomputes its operands chunk by chunk. What cannot be recomputed is kept in an array
of tiles.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from ext import dtypes
from ext.compiler.blocks import ir
from ext.compiler.blocks.analysis import Analysis
from ext.compiler.blocks.ir import Dim, Program, Shape, TileRewriter, shape_of
from ext.compiler.blocks.simplify import rewritten, simplify
from ext.compiler.build import const, emit, into, where
from ext.compiler.ir import Block, Node, cursor
from ext.compiler.rewrite import DONE
from ext.dtypes import DType


def cut_axes(program: Program, chunks: Mapping[Dim, int]) -> Program:
    """`chunks` gives the size of each axis's chunks."""
    for dim in chunks:
        if _is_parallel(dim, Analysis(program)):
            program = rewritten(program, _ToGrid(dim, Dim(dim.name, chunks[dim]), program.index))
    return simplify(rewritten(program, _Chunker(Analysis(program), chunks))) if chunks else program


def _same_elements(load: Node, store: Node) -> bool:
    return store.op == "store" and store.attr.view is load.attr.view and store.args[1:] == load.args


def _overwriting(load: Node, analysis: Analysis) -> list[Node]:
    """The writes to the memory that a load reads."""
    writes = (node for node in analysis.nodes if node.op in ir.WRITES)
    return [node for node in writes if set(analysis.port(node).written) & set(analysis.port(load).written)]


def _is_parallel(dim: Dim, analysis: Analysis) -> bool:
    grid = analysis.program.grid
    for node in analysis.nodes:
        count = shape_of(node).count(dim)
        if count > 1 or (node.op in ir.WRITES and not count) or (count and grid not in analysis.around(node)):
            return False
        axis = node.attr.axis if node.op in ir.FOLDS else node.attr if node.op == "sort" else 1
        if node.op in ("reduce", "scan", "sort", "dot") and shape_of(node.args[0])[axis] is dim:
            return False
        if node.op == "load" and not all(_same_elements(node, write) for write in _overwriting(node, analysis)):
            return False
    return True


def _length(dim: Dim, index: DType) -> Node:
    assert dim.extent
    return const(dim.extent.attr, index) if dim.extent.op == "const" else dim.extent


def _positions(chunk: Dim, start: Node) -> Node:
    return ir.lanewise(Node.__add__, ir.emit("iota", dtype=start.dtype, shape=(chunk,)), start)


class _ToGrid(TileRewriter):
    def __init__(self, whole: Dim, piece: Dim, index: DType) -> None:
        super().__init__()
        self._whole, self._piece, self._index = whole, piece, index

    def rule(self, old: Node, args: Sequence[Node]) -> Node | None:
        if old.op == "grid":
            bounds = (*args, const(0, self._index), _length(self._whole, self._index))
            grid = emit("grid", *bounds, attr=(*old.attr, self._piece), blocks=([],))
            with into(grid.blocks[0]):
                self._start = emit("start", dtype=self._index, attr=self._piece)
                self.block(old.blocks[0])
            return grid
        if self._whole not in shape_of(old):
            return None
        if old.op == "iota":
            return _positions(self._piece, self._start)
        shape = [self._piece if dim is self._whole else dim for dim in shape_of(old)]
        return ir.emit(old.op, *args, dtype=old.dtype, shape=shape, attr=old.attr)


class _Chunker(TileRewriter):
    """A value with a long axis stays in the program only so that loops can copy it. It is dead afterwards."""

    def __init__(self, analysis: Analysis, chunks: Mapping[Dim, int]) -> None:
        super().__init__()
        self._analysis, self._chunks, self.index = analysis, chunks, analysis.program.index
        self.results: dict[Node, Sequence[Node]] = {}
        #: For an array of tiles, the stride of its chunks on each axis.
        self.strides: dict[Node, list[int]] = {}

    def rule(self, old: Node, args: Sequence[Node]) -> Node | None:
        if old.blocks or old.op == "break":
            return None
        made = self.make(old.op, args, old.dtype, shape_of(old), old.attr)
        if self._long_axis(shape_of(old)) is None or not self._changes_later(old):
            return made
        kept = self.make("var", (), old.dtype, shape_of(old))
        self.make("set", (kept, made), dtypes.void, shape_of(old))
        return self.make("get", (kept,), old.dtype, shape_of(old))

    def _changes_later(self, node: Node) -> bool:
        analysis, here = self._analysis, self._analysis.position[node]
        if node.op == "get":
            return any(user.op == "set" and analysis.position[user] > here for user in analysis.users[node.args[0]])
        if node.op != "load":
            return False
        later = [write for write in _overwriting(node, analysis) if analysis.position[write] > here]
        if (
            len(later) != 1
            or not _same_elements(node, later[0])
            or analysis.loop_of(later[0]) is not analysis.loop_of(node)
        ):
            return bool(later)
        # An update in place reads each chunk just before it writes it, unless it is needed later or elsewhere.
        pending, seen = [node], set[Node]()
        while pending:
            for user in set(analysis.users[pending.pop()]) - seen:
                moved = user.op in ("arrange", "dot") and self._long_axis(shape_of(user)) is not None
                if moved or analysis.position[user] > analysis.position[later[0]]:
                    return True
                seen.add(user)
                pending += [user] * (self._long_axis(shape_of(user)) is not None)
        return False

    def _long_axis(self, shape: Shape) -> int | None:
        return next((axis for axis, dim in enumerate(shape) if dim in self._chunks), None)

    def make(self, op: str, args: Sequence[Node], dtype: DType, shape: Shape, attr: Any = None) -> Node:
        """Emit an instruction; as a loop, if it consumes a long axis."""
        axis = self._long_axis(shape)
        if op == "result" and args[0] in self.results:
            return self.results[args[0]][int(attr)]
        if op == "var" and axis is not None:
            counts = [-(-(dim.size or 1) // self._chunks[dim]) if dim in self._chunks else 1 for dim in shape]
            own = [Dim(dim.name, self._chunks[dim]) if dim in self._chunks else dim for dim in shape]
            counts.append(attr or 1)  # it may be an array of tiles already, whose own index keeps the stride 1
            variable = ir.emit(op, dtype=dtype, shape=own, attr=math.prod(counts))
            self.strides[variable] = [math.prod(counts[k + 1 :]) for k in range(len(shape))]
            return variable
        if op in ("get", "set") and args[0] in self.strides and len(args) == 1 + (op == "set"):
            args = (*args, const(0, self.index))
        if axis is not None and (op in ir.WRITES or op == "set"):
            with into([]):
                whole = ir.emit(op, *args, shape=shape, attr=attr)
            self._loop(shape[axis], lambda chunk: chunk.of(whole, axis))
            return DONE
        if axis is None and op == "reduce" and shape_of(args[0])[attr.axis] in self._chunks:
            return self._reduction(args, shape, attr)
        if axis is None and op == "dot" and shape_of(args[0])[1] in self._chunks:
            return self._product(args, dtype, shape, attr)
        return ir.emit(op, *args, dtype=dtype, shape=shape, attr=attr)

    def _loop(self, dim: Dim, body: Callable[[_Chunk], object]) -> None:
        piece, outer = Dim(dim.name, self._chunks[dim]), cursor.block
        with into([]) as inner:
            chunk = _Chunk(self, piece, outer)
            body(chunk)
            for variable, value in chunk.carried:
                self.make("set", (variable, value), dtypes.void, shape_of(value))
        emit("for", const(0, self.index), _length(dim, self.index), attr=piece, blocks=(inner,))

    def _reduction(self, args: Sequence[Node], shape: Shape, fold: ir.Fold) -> Node:
        tiles, scalars = fold.split(args)
        totals = [ir.emit("var", dtype=tile.dtype, shape=shape) for tile in tiles]
        self._loop(
            shape_of(tiles[0])[fold.axis],
            lambda chunk: chunk.accumulate(fold, [chunk.of(tile, fold.axis) for tile in tiles], scalars, totals),
        )
        marker = Node("reduce")
        self.results[marker] = [ir.emit("get", total, dtype=total.dtype, shape=shape) for total in totals]
        return marker

    def _product(self, args: Sequence[Node], dtype: DType, shape: Shape, attr: Any) -> Node:
        total = ir.emit("var", dtype=dtype, shape=shape)
        ir.emit("set", total, args[2] if len(args) > 2 else ir.filled(const(0, dtype), shape), shape=shape)

        def step(chunk: _Chunk) -> None:
            operands = chunk.of(args[0], 1), chunk.of(args[1], 0), ir.emit("get", total, dtype=dtype, shape=shape)
            ir.emit("set", total, ir.emit("dot", *operands, dtype=dtype, shape=shape, attr=attr), shape=shape)

        self._loop(shape_of(args[0])[1], step)
        return ir.emit("get", total, dtype=dtype, shape=shape)


class _Chunk:
    """The body of one loop over chunks. The loop will be appended to the block `outer`."""

    def __init__(self, chunker: _Chunker, piece: Dim, outer: Block) -> None:
        self._chunker, self._piece, self._outer = chunker, piece, outer
        self._start = emit("start", dtype=chunker.index, attr=piece)
        self._known: dict[tuple[Node, int], Node] = {}
        #: The assignments that end the body.
        self.carried: list[tuple[Node, Node]] = []

    def of(self, node: Node, axis: int) -> Node:
        """The current chunk of a value or a write, along an axis."""
        if not shape_of(node):
            return node
        if (node, axis) not in self._known:
            outer, cursor.trace = cursor.trace, node.trace
            self._known[node, axis] = self._made(node, axis)
            cursor.trace = outer
        return self._known[node, axis]

    def _made(self, node: Node, axis: int) -> Node:
        op, args, chunker = node.op, list(node.args), self._chunker
        shape = (*shape_of(node)[:axis], self._piece, *shape_of(node)[axis + 1 :])
        if op == "iota":
            return _positions(self._piece, self._start)
        if op == "arrange":
            args = args if node.attr[axis] is None else [self.of(args[0], node.attr[axis])]
        elif op == "dot":
            args = [arg if position == 1 - axis else self.of(arg, axis) for position, arg in enumerate(args)]
        elif op in ("get", "set"):
            position = args[-1] + self._start // (self._piece.size or 1) * chunker.strides[args[0]][axis]
            args = [args[0], *(self.of(arg, axis) for arg in args[1:-1]), position]
        else:
            args = [self.of(arg, axis + (op == "reduce" and axis >= node.attr.axis)) for arg in args]
        made = chunker.make(op, args, node.dtype, shape, node.attr)
        return self._continued(made) if op == "scan" and axis == node.attr.axis else made

    def _continued(self, scan: Node) -> Node:
        """A scan of this chunk, combined with the total of those before it."""
        fold, shape = scan.attr, shape_of(scan)
        tiles, scalars = fold.split(scan.args)
        rest = (*shape[: fold.axis], *shape[fold.axis + 1 :])
        with into(self._outer):
            totals = [self._chunker.make("var", (), tile.dtype, rest) for tile in tiles]
        axes = [None if axis == fold.axis else axis - (axis > fold.axis) for axis in range(len(shape))]
        before = [ir.arrange(each, axes, shape) for each in self.accumulate(fold, tiles, scalars, totals, rest)]
        marker = ir.emit("scan", *scan.args, shape=shape, attr=fold)
        self._chunker.results[marker] = self._joined(fold, before, ir.results_of(scan), scalars)
        return marker

    def accumulate(
        self,
        fold: ir.Fold,
        tiles: Sequence[Node],
        scalars: Sequence[Node],
        totals: Sequence[Node],
        rest: Shape | None = None,
    ) -> list[Node]:
        """Reduce this chunk into some variables, and return their previous values."""
        shape = shape_of(totals[0]) if rest is None else rest
        before = [self._chunker.make("get", (total,), total.dtype, shape) for total in totals]
        own = ir.results_of(ir.emit("reduce", *tiles, *scalars, shape=shape, attr=fold))
        self.carried += zip(totals, self._joined(fold, before, own, scalars))
        return before

    def _joined(
        self, fold: ir.Fold, before: Sequence[Node], own: Sequence[Node], scalars: Sequence[Node]
    ) -> list[Node]:
        first = self._start.eq(0)
        return [ir.lanewise(where, first, *pair) for pair in zip(own, fold.combine(before, own, scalars))]
