"""Software pipelining of inner loops: early loads, `wgmma` across iterations, and a mask-free copy of the body."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext

from ext.compiler.blocks.analysis import Analysis, repeats, viewed
from ext.compiler.blocks.gpu.copies import ComputedStages, Copy, Stages, is_copyable
from ext.compiler.blocks.gpu.masks import Masks
from ext.compiler.blocks.gpu.packed_stages import PackedStages
from ext.compiler.blocks.gpu.planes import short_operands, streamed_planes
from ext.compiler.blocks.gpu.prefetch import Prefetcher
from ext.compiler.blocks.gpu.products import Products
from ext.compiler.blocks.gpu.shared import touch
from ext.compiler.blocks.gpu.tiles import TileValues
from ext.compiler.blocks.gpu.variables import Variables, WgmmaGroup
from ext.compiler.blocks.ir import shape_of
from ext.compiler.blocks.lowering import is_own_position, quotient, slot
from ext.compiler.blocks.products import Thin, is_held, uses_fragments
from ext.compiler.blocks.tiling import Tiling
from ext.compiler.build import assign, break_if, counting, emit, get, if_, into, loop, var, where
from ext.compiler.ir import Node, cursor, walk
from ext.compiler.properties import MatrixInstruction, Properties


def is_hot(node: Node) -> bool:
    """Whether this is an innermost `for` with a matmul and no early exit."""
    inside = list(walk(node.blocks[0])) if node.op == "for" else []
    return any(each.op == "dot" for each in inside) and not any(repeats(each) or each.op == "break" for each in inside)


def is_double_buffered(dot: Node, base: Node, analysis: Analysis, properties: Properties) -> bool:
    """Whether an operand can be double-buffered, which saves one of an iteration's two barriers."""
    loop = analysis.parent[dot]
    if "async_copy" in properties.intrinsics or not is_hot(loop) or analysis.parent.get(base) is not loop:
        return False
    alone = sum(each.op == "dot" for each in walk(loop.blocks[0])) == 1
    return alone and (isinstance(dot.attr, str) or uses_fragments(dot, properties))


def pipelined(node: Node, tiling: Tiling, properties: Properties) -> list[Node]:
    """The tiles of a hot loop that can be pipelined through shared memory: copies, then computed operands."""
    analysis, body = tiling.analysis, node.blocks[0]
    cones = {each: analysis.ahead(each.args, node) for each in body if is_copyable(each, tiling, properties)}
    indices = {each for cone in cones.values() for each in cone or ()}
    copies = [load for load, cone in cones.items() if cone is not None and load not in indices]
    fills: list[Node] = []
    dots = (each for each in body if each.op == "dot" and isinstance(each.attr, MatrixInstruction))
    shared = (arg for dot in dots for arg in dot.args[is_held(dot, tiling, properties) : 2])
    for base in map(viewed, shared) if "async_copy" in properties.intrinsics else ():
        cone = analysis.ahead([base], node) if base in body and base not in (*copies, *fills) else None
        loads = [each for each in cone or () if each.op == "load" and len(shape_of(each)) > 1]
        own = (each for each in cone or () if each is not base and set(loads) & set(analysis.cone([each], bool)))
        if len(shape_of(base)) == 2 and loads and all(set(analysis.users[each]) <= set(cone or ()) for each in own):
            copies = [load for load in copies if load not in (cone or ())]
            fills.append(base)
    return copies + fills


def across_blocks(tiling: Tiling, properties: Properties) -> list[Node] | None:
    """The code that a persistent block needs to start the next block's copies; None if it cannot.

    A loop with several matmuls is excluded. Such blocks vary in length, and the hardware scheduler balances them
    better.
    """
    analysis, grid = tiling.analysis, tiling.analysis.program.grid
    dot, *others = [node for node in analysis.nodes if node.op == "dot"] or [grid]
    node = analysis.parent.get(dot, grid)
    if others or not grid.attr or not is_hot(node) or analysis.parent[node] is not grid:
        return None
    loads = pipelined(node, tiling, properties)
    if not loads or not all(is_copyable(each, tiling, properties) for each in loads):
        return None
    cone = analysis.ahead([*node.args, *loads], grid)
    return None if cone is None else [each for each in cone if analysis.parent[each] is grid]


class HotLoop:
    """Lowers one hot loop. Full, unmasked iterations run a copy of the body that has no masks."""

    def __init__(self, node: Node, tiles: TileValues, variables: Variables, products: Products, stages: int) -> None:
        self._node, self._tiles, self._variables, self._products = node, tiles, variables, products
        self._lowering = lowering = tiles.lowering
        self._analysis, self._body, self._in_flight = lowering.analysis, node.blocks[0], variables.in_flight
        loads = pipelined(node, tiles.tiling, lowering.properties) if stages > 1 else []
        self.copies: dict[Node, Stages] = {}
        for load in loads:
            cursor.trace = load.trace
            self.copies[load] = (Copy if is_copyable(load, tiles.tiling, lowering.properties) else ComputedStages)(
                tiles, load, stages
            )
        streamed = streamed_planes(node, tiles.tiling, lowering.properties) if stages > 1 else {}
        self._packed = [
            PackedStages(tiles, each, stages) for each in streamed.values() if PackedStages.serves(tiles, each)
        ]
        self.copies |= {each.node: each for each in self._packed}
        for load in short_operands(node, tiles.tiling, lowering.properties) if self._packed else ():
            self.copies[load] = Copy(tiles, load, stages)
        #: The loads whose index is known for any iteration, with what computes it.
        steady = (
            each for each in self._body if each.op == "load" and shape_of(each) and self._analysis.is_steady(each)
        )
        cones = {each: self._analysis.ahead(each.args, node) for each in steady}
        self._cones = {load: cone for load, cone in cones.items() if cone is not None}
        short = [viewed(each.args[1 - each.attr.side]) for each in self._body if isinstance(each.attr, Thin)]
        if not self._packed:  # the long operand needs the registers more
            self._cones = {load: cone for load, cone in self._cones.items() if load not in short}
        operands = ((dot, viewed(arg)) for dot in self._body if dot.op == "dot" for arg in dot.args[:2])
        tiles.alternating |= {
            base
            for dot, base in operands
            if stages > 1 and is_double_buffered(dot, base, self._analysis, lowering.properties)
        }
        cursor.trace = node.trace
        self._stages, self._masks = stages, Masks(lowering, node)
        #: How many iterations ahead the copies are. A stream refills a stage as soon as it is free.
        self._lead = stages if self._packed else stages - 1
        #: The packed operands that are in bounds throughout if they are in the first and the last iteration.
        self._bounded = [each for each in self._packed if self._moves_evenly(each.node)]
        last = next(filter(products.is_asynchronous, reversed(self._body)), None)
        self._outlasting = last if last and products.may_stay_in_flight(last, node, loads) else None
        self._count = lowering.count(node.attr)
        with into(tiles.threads.prologue):
            self._uses = var(lowering.number(0))
        self._base = get(self._uses)

    def emit(self) -> None:
        """Emit the loop."""
        lowering, counter = self._lowering, var(self._lowering.number(0))
        self._for_fills = {copy: self._prefetcher(get(counter)) for copy in self.copies.values()}
        turn = lowering.turn if lowering.persistent else None
        for copy in () if turn else self.copies.values():
            copy.claim()
        with if_(turn.is_first) if turn else nullcontext():
            self._fill(reused=False)
        lowering.settle()
        running = {dot: self._products.apart(dot) for dot in self._body if self._keeps_accumulator(dot)}
        self._products.running |= running
        if self._masks.tests or self._bounded or self._pads():
            with loop():
                self._repeat(counter, plain=True)
                break_if((position := get(counter)) >= self._count)
                self._iteration(position, plain=False, first=None)
                assign(counter, position + 1)
        else:
            self._repeat(counter, plain=False)
        assign(self._uses, (self._base + self._count) % (2 * self._stages))
        if turn:  # the next block's first tiles arrive during this one's epilogue
            before = across_blocks(self._tiles.tiling, lowering.properties) or ()
            with if_(turn.has_following), self._elsewhere(lambda: lowering.enter_block(turn.following), before):
                self._base, self._count = get(self._uses), lowering.count(self._node.attr)
                self._fill(reused=True)
        for dot, total in running.items():
            registers = self._variables.registers[dot.args[2].args[0]]
            for key, value in total.read().items():
                assign(registers[key], get(registers[key]) + value)

    def _fill(self, reused: bool) -> None:
        """The pipeline's prologue: start the first iterations' copies."""
        others = [each for each in self.copies.values() if each not in self._packed]
        for copies in filter(None, list[Sequence[Stages]]((self._packed, others))):
            with counting(self._lowering.number(self._lead)) as early:
                for copy in copies:
                    self._start(copy, early, reused)
            if copies is self._packed:
                emit("streams_started")

    def _moves_evenly(self, load: Node) -> bool:
        """Whether each item of a load's index is the loop's own position, or does not change in the loop."""
        dim = self._node.attr
        cones = ((arg, self._analysis.ahead([arg], self._node) or ()) for arg in load.args)
        moving = (arg for arg, cone in cones if any(each.op in ("start", "stop") for each in cone if each.attr is dim))
        return all(is_own_position(arg, dim) for arg in moving)

    def _are_inside(self, position: Node) -> Iterator[Node]:
        for each in self._bounded:
            with self._visiting(position, self._cones[each.node]):
                test = each.is_inside()
            yield test

    def _keeps_accumulator(self, dot: Node) -> bool:
        """Whether a matmul can keep its own accumulator for the whole loop, because nothing else reads the variable."""
        if not (self._products.has_own_accumulator(dot) and self._products.continues(dot)):
            return False
        variable = dot.args[2].args[0]
        uses = [each for each in self._analysis.users[variable] if self._node in self._analysis.around(each)]
        return len(uses) == 2 and dot.args[2] in uses and variable not in self._body

    def _pads(self) -> bool:
        """Whether the last piece's padding would cost every iteration something."""
        dim, tiling = self._node.attr, self._tiles.tiling
        if tiling.step(dim) == 1:
            return False
        for node in walk(self._body):
            if node.op in ("reduce", "sort") and dim in shape_of(node.args[0]):
                return True
            operands = node.args[:2] if node.op == "dot" and shape_of(node.args[0])[1] is dim else ()
            with self._visiting(self._count, ()):
                masked = (base for base in map(viewed, operands) if base not in self.copies)
                if any(shape_of(base)[axis] is dim for base in masked for axis in self._tiles.unclean(base)):
                    return True
        return False

    def _visiting(self, position: Node, nodes: Sequence[Node]) -> AbstractContextManager[None]:
        """A context in which some of the body's values are computed for another iteration."""
        return self._elsewhere(lambda: self._lowering.enter(self._node.attr, position), nodes)

    @contextmanager
    def _elsewhere(self, enter: Callable[[], None], nodes: Sequence[Node]) -> Iterator[None]:
        """A context in which some values are recomputed, for the pieces that `enter` makes current."""
        lowering, tiles = self._lowering, self._tiles
        saved = dict(lowering.scalars), dict(lowering.spans), dict(tiles.entries), tiles.assumed, cursor.trace
        early, tiles.assumed, tiles.early = tiles.early, {}, {}
        enter()
        for node in nodes:
            if shape_of(node):
                tiles.define(node)
            else:
                lowering.statement(node)
        yield
        lowering.scalars, lowering.spans, tiles.entries, tiles.assumed, cursor.trace = saved
        tiles.early = early

    def _prefetcher(self, first: Node) -> Prefetcher:
        return Prefetcher(
            self._tiles.threads,
            first,
            lambda load, position: self._visiting(position, self._cones[load]),
            self._tiles.ahead,
        )

    def _read_early(self, lookahead: Prefetcher, position: Node) -> None:
        self._tiles.early = dict.fromkeys(self._cones, functools.partial(lookahead, position))

    def _start(self, copy: Stages, position: Node, reused: bool) -> None:
        wanted, cone = position < self._count, self._analysis.ahead([copy.node], self._node) or []
        # Issuing delays a subgroup. So each copy has its own, in alternate warpgroups, and a GEMV's take turns.
        subgroup = position if self._packed else 5 * list(self.copies.values()).index(copy)
        with copy.starters(wanted, subgroup), self._visiting(position, cone):
            if isinstance(copy, ComputedStages):
                self._read_early(self._for_fills[copy], position)
            with self._tiles.postponing():  # its fence would wait for the next reads
                copy.start(self._base + position, reused)
            self._tiles.catch_up()

    def _repeat(self, counter: Node, plain: bool) -> None:
        """Emit a loop from the counter's value: to the end, or for as long as the iterations need no masks."""
        first, end = get(counter), self._count
        if plain:
            start, stop = map(self._lowering.scalar, self._node.args)
            end = where(end > 0, quotient(stop - start, self._tiles.tiling.step(self._node.attr)), 0)
        if plain and self._bounded:
            end = where(functools.reduce(Node.__and__, (*self._are_inside(first), *self._are_inside(end - 1))), end, 0)
        lookahead = self._prefetcher(first)
        with loop():
            break_if((position := get(counter)) >= end)
            if plain and self._masks.tests:
                with self._visiting(position, sorted(set(self._masks.needs), key=self._analysis.position.__getitem__)):
                    break_if(~functools.reduce(Node.__and__, (test() for test in self._masks.tests)))
            self._read_early(lookahead, position)
            self._iteration(position, plain, first)
            self._tiles.early = {}
            assign(counter, position + 1)
        self._resume(get(counter), first)
        self._in_flight.wait_for()

    def _still_read(self) -> list[Stages]:
        """The copies that a `wgmma` is still reading after its iteration ends."""
        bases = [viewed(arg) for arg in self._outlasting.args[:2]] if self._outlasting else []
        return [copy for load, copy in self.copies.items() if load in bases]

    def _resume(self, position: Node, first: Node) -> None:
        """Adopt the `wgmma` that the previous iteration left in flight, if any."""
        if not self._outlasting:
            return

        def release() -> None:
            with if_(position > first):
                for copy in self._still_read():
                    copy.release(self._base + position - 1)

        variable = self._products.variable_of(self._outlasting)
        assert variable
        self._in_flight.pending = [
            WgmmaGroup(dict.fromkeys(self._variables.registers[variable].values()), (), [release])
        ]

    def _iteration(self, position: Node, plain: bool, first: Node | None) -> None:
        """Emit the body. If the loop's `first` position is given, a `wgmma` may stay in flight at its end."""
        lowering, tiles, in_flight, use = self._lowering, self._tiles, self._in_flight, self._base + position
        lowering.enter(self._node.attr, position, full=plain)
        tiles.assumed = self._masks.assumed | {each.node: True for each in self._bounded} if plain else {}
        if first:
            self._resume(position, first)
        inherited, kept = list(in_flight.pending), self._still_read() if first else []
        spans = {copy: self._span(load) for load, copy in self.copies.items()}
        by_threads = [copy for load, copy in self.copies.items() if copy.overtakes and self._threads_read(load)]
        opening, tiles.staged = slot(), []
        if self._packed:  # the next kernel's first copies then follow our last
            with if_(position + self._lead + 1 >= self._count):
                emit("let_next_start")
        for node in self._body:
            if node in self.copies:
                tiles.deferred[node] = functools.partial(self.copies[node].finish, use)
            else:
                lowering.statement(node)
                tiles.catch_up()
            for copy, (earliest, latest) in spans.items():
                if self._lead < self._stages and node is (latest if self._stages > 2 else earliest):
                    if copy in kept:
                        in_flight.wait_for(inherited.__contains__)
                    self._start(copy, position + (self._stages - 1), reused=True)
                if node is latest and copy not in (*kept, *by_threads):
                    self._release(copy, use)
        if by_threads:
            emit("fence_async")
        for copy in (each for each in by_threads if each not in kept):
            self._release(copy, use)
        for copy in self.copies.values() if self._lead == self._stages else ():
            self._start(copy, position + self._lead, reused=True)
        if first and self._outlasting:
            final = in_flight.pending[-1:] if in_flight.pending and in_flight.pending[-1] not in inherited else []
            in_flight.wait_for(lambda wgmma_group: wgmma_group not in final)
            for node in list(tiles.deferred):
                tiles.ready(node)
            in_flight.pending = []
        lowering.settle()
        tiles.assumed = {}
        for block in (opening, cursor.block) if "async_copy" not in lowering.properties.intrinsics else ():
            with into(block):  # operands that reused the same memory would need more barriers
                touch(holds=tiles.staged)

    def _threads_read(self, load: Node) -> bool:
        """Whether anything but `wgmma` reads a stage."""
        return not all(
            self._products.is_asynchronous(each) and load not in map(viewed, each.args[2:])
            for each in self._analysis.readers(load)
        )

    def _span(self, load: Node) -> tuple[Node, Node]:
        """The body's first and last instruction that read a load from shared memory."""
        readers = self._analysis.readers(load)
        last = next((each for each in reversed(readers) if each.op == "dot"), readers[0])
        return self._analysis.statement_of(readers[0], self._node), self._analysis.statement_of(last, self._node)

    def _release(self, copy: Stages, use: Node) -> None:
        reading = [wgmma_group for wgmma_group in self._in_flight.pending if copy.regions[0] in wgmma_group.reads]
        if reading:
            reading[-1].then.append(functools.partial(copy.release, use))
        else:
            copy.release(use)
