"""Dispatches each tile instruction to the module that lowers it."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

from ext.compiler.blocks import ir
from ext.compiler.blocks.analysis import is_view, viewed
from ext.compiler.blocks.gpu import epilogues, reductions
from ext.compiler.blocks.gpu.copies import Copy, Stages, is_copyable
from ext.compiler.blocks.gpu.loops import HotLoop, is_hot
from ext.compiler.blocks.gpu.partials import Partial, accumulations
from ext.compiler.blocks.gpu.products import Products
from ext.compiler.blocks.gpu.registers import Pools, RegisterTile, Threads
from ext.compiler.blocks.gpu.shared import touch
from ext.compiler.blocks.gpu.shared_allocation import placed
from ext.compiler.blocks.gpu.tiles import TileValues
from ext.compiler.blocks.gpu.variables import Variables
from ext.compiler.blocks.host import Facts
from ext.compiler.blocks.linear import Linear
from ext.compiler.blocks.lowering import BlockLowering
from ext.compiler.blocks.tiling import Tiling
from ext.compiler.build import assign, get, if_, into, var
from ext.compiler.ir import Block, Node, cursor
from ext.compiler.properties import Properties


class GpuLowering(BlockLowering):
    """Lowers for groups of `threads` threads, with pipelines of `stages` stages."""

    def __init__(
        self,
        tiling: Tiling,
        properties: Properties,
        facts: Facts,
        threads: int,
        stages: int,
        pools: Pools | None = None,
        persistent: bool = False,
    ) -> None:
        super().__init__(tiling, properties, facts)
        self.persistent = persistent
        self.groups_blocks = any(node.op == "dot" for node in self.analysis.nodes)
        self._threads, self._stages = Threads(threads, self.index, properties, pools or Pools()), stages
        self._tiles = TileValues(self, self._threads)
        self._variables = Variables(self._tiles)
        self._products = Products(self._tiles, self._variables)
        self._results: dict[Node, list[RegisterTile]] = {}
        self._copies: list[Stages] = []
        self._partials: dict[Node, Partial] = {}
        self._after_loops: set[Node] = set()
        self._joint = epilogues.joint_stores(self.analysis, self._tiles.layouts.epilogue)
        #: A thread's values of a `yield`, by their offsets from its first.
        self.yielded: dict[tuple[int, int], Node] = {}

    def run(self) -> Block:
        body, start = super().run(), self._threads.prologue
        body = epilogues.sunk(body) if self._joint else body
        apart = bool(self._copies) or any(map(self._products.is_asynchronous, self.analysis.nodes))
        fences = apart and "wgmma" in self.properties.intrinsics
        if self._copies:
            start += [*[Node("fence_async")] * fences, Node("barrier")]
        lasting = [copy.barriers for copy in self._copies] + [
            region for copy in self._copies if self.persistent for region in copy.regions
        ]
        return placed(start + body, lasting, fences, self._threads.pools.arrays)

    def settle(self) -> None:
        for node in list(self._tiles.deferred):
            self._tiles.ready(node)
        self._variables.in_flight.wait_for()

    @contextmanager
    def touching(self, access: Node) -> Iterator[None]:
        written = () if access.op == "report" else self.analysis.port(access).written
        touch(reads=written) if access.op == "load" else touch(writes=written)
        with nullcontext() if access.op == "load" else if_(self._threads.id.eq(0)):
            yield

    def statement(self, node: Node) -> None:
        if node not in self._after_loops:
            super().statement(node)

    def counted(self, node: Node) -> None:
        accumulators = dict(accumulations(node, self.analysis))
        self._partials |= {fold: Partial(self._tiles, fold) for fold in accumulators}
        self._after_loops.update(*accumulators.values())
        if is_hot(node):
            loop = HotLoop(node, self._tiles, self._variables, self._products, self._stages)
            self._copies += loop.copies.values()
            loop.emit()
        else:
            super().counted(node)
        for fold, rest in accumulators.items():
            cursor.trace = fold.trace
            self._results[fold] = self._partials.pop(fold).results()
            self._after_loops.difference_update(rest)
            self.block(rest)

    def tile(self, node: Node) -> None:
        tiles, op = self._tiles, node.op
        if is_view(node):
            return
        if node in self._products.done:
            self._products.done.remove(node)
            return
        for arg in () if op == "dot" else node.args:
            tiles.ready(arg)
        if op == "dot":
            self._products.dot(node)
        elif op == "yield":
            box = tiles.box(node)
            values = tiles.held(node.args[0], Linear(box.flat(*offsets) for offsets in node.attr)).values
            self.yielded = {(box.coordinate(key, 0), box.coordinate(key, 1)): value for key, value in values.items()}
        elif op == "var":
            self._variables.declare(node)
        elif op == "get":
            self._variables.get(node)
        elif op == "set":
            self._variables.set(node.args[0], node.args[1], node)
        elif node in self._joint:
            if node is self._joint[-1]:
                tiles.store_jointly(self._joint)
        elif op in ir.WRITES:
            tiles.store(node)
        elif node in self._partials:
            self._partials[node].add()
        elif op in ir.FOLDS:
            self._results[node] = (reductions.reduce if op == "reduce" else reductions.scan)(tiles, node)
        elif op == "result" and not ir.shape_of(node):
            self.scalars[node] = self._results[node.args[0]][node.attr].values[0]
        elif op in ("result", "sort"):
            tiles.define(node, reductions.sort(tiles, node) if op == "sort" else self._results[node.args[0]][node.attr])
        elif is_copyable(node, self.tiling, self.properties) and self._is_multiplied(node):
            self._copy(node)
        else:
            tiles.define(node)

    def _is_multiplied(self, load: Node) -> bool:
        return any(each.op == "dot" and load in map(viewed, each.args[:2]) for each in self.analysis.readers(load))

    def _copy(self, load: Node) -> None:
        """Start a copy that is not part of a pipeline."""
        self._copies.append(copy := Copy(self._tiles, load, 1))
        with into(self._threads.prologue):
            uses = var(self.number(0))
        assign(uses, (use := get(uses)) ^ 1)
        copy.claim()
        with copy.starters():
            copy.start(use, reused=False)
        self._tiles.deferred[load] = lambda: copy.finish(use)
