"""Lowers `dot` to `wgmma`, `mma`, cooperative matrices, register-blocked FMAs or a GEMV."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence

from ext.compiler.blocks.analysis import viewed
from ext.compiler.blocks.gpu.cooperative import CooperativeAccumulator
from ext.compiler.blocks.gpu.layouts import by_warpgroups
from ext.compiler.blocks.gpu.operands import DotOperand, Fragments
from ext.compiler.blocks.gpu.registers import RegisterTile
from ext.compiler.blocks.gpu.shared import Buffer, touch
from ext.compiler.blocks.gpu.thin import ThinMatmul, thin_matmul
from ext.compiler.blocks.gpu.tiles import TileValues
from ext.compiler.blocks.gpu.variables import Variables, WgmmaGroup
from ext.compiler.blocks.ir import shape_of
from ext.compiler.blocks.linear import Linear, log2, power_above
from ext.compiler.blocks.products import Thin, by_outer_products, has_fragments, is_held, updated_by
from ext.compiler.build import apply, assign, cast, counting, emit, get
from ext.compiler.ir import Node
from ext.compiler.properties import MatrixInstruction

_DEPTH_AT_ONCE = 4
_SUMMED_APART = 16  # values for each thread
_BATCH = 4  # steps along k
_WIDEST = 256  # columns of one `wgmma`
_UNROLLED = 1024  # of a thread's multiply-adds


def _counted(stop: Node, step: int) -> Iterator[Node]:
    """A run-time loop, as an iterator that yields its counter once."""
    with counting(stop, step) as position:
        yield position


def _copied(word: Node) -> Node:
    return emit("wgmma_word", word, dtype=word.dtype)


class Products:
    """Lowers `dot`."""

    def __init__(self, tiles: TileValues, variables: Variables) -> None:
        self._tiles, self._variables, self._lowering = tiles, variables, tiles.lowering
        self._in_flight = variables.in_flight
        #: The `set`s that need no code, because a matmul has accumulated in place.
        self.done: set[Node] = set()
        #: The accumulators that persist across iterations, by matmul. See `has_own_accumulator`.
        self.running: dict[Node, CooperativeAccumulator | ThinMatmul] = {}

    def is_asynchronous(self, node: Node) -> bool:
        """Whether this is a matmul that uses `wgmma`."""
        tiles = self._tiles
        return node.op == "dot" and by_warpgroups(node, tiles.tiling, tiles.threads.count, self._lowering.properties)

    def has_own_accumulator(self, node: Node) -> bool:
        """Whether this is a matmul whose accumulator can be read only through shared memory."""
        unit = node.attr if node.op == "dot" else None
        opaque = isinstance(unit, MatrixInstruction) and not has_fragments(unit, self._lowering.properties)
        return opaque or isinstance(unit, Thin)

    def apart(self, node: Node) -> CooperativeAccumulator | ThinMatmul:
        """A new accumulator for such a matmul."""
        return (
            thin_matmul(self._tiles, node) if isinstance(node.attr, Thin) else CooperativeAccumulator(self._tiles, node)
        )

    def variable_of(self, dot: Node) -> Node | None:
        """The variable whose registers can serve as a matmul's accumulator."""
        update, homes = updated_by(dot, self._lowering.analysis), self._tiles.layouts.homes
        return update.args[0] if update and homes[update.args[0]] == homes[dot] else None

    def continues(self, dot: Node) -> bool:
        """Whether a matmul only accumulates: `v = a @ b + v`, with no other use of either value."""
        addend, analysis = dot.args[-1], self._lowering.analysis
        own = len(dot.args) == 3 and addend.op == "get" and addend.args[0] is self.variable_of(dot)
        return own and analysis.users[addend] == [dot] and addend not in map(viewed, dot.args[:2])

    def may_stay_in_flight(self, dot: Node, loop: Node, copied: Sequence[Node]) -> bool:
        """Whether a matmul may stay in flight into the next iteration, because nothing overwrites its inputs."""
        analysis, a = self._lowering.analysis, DotOperand(self._tiles, dot, 0)
        bases = [viewed(arg) for arg in dot.args[:2]]
        bases = bases[a.in_registers(a.layout(dot.attr.a_layout)) :]
        return bool(self.variable_of(dot)) and all(
            base in copied or loop not in analysis.around(base) for base in bases
        )

    def dot(self, node: Node) -> None:
        """Lower one `dot`."""
        tiles, unit = self._tiles, node.attr
        for operand in node.args[:2]:
            tiles.ready(operand)
        a, b = DotOperand(tiles, node, 0), DotOperand(tiles, node, 1)
        what = f"{a.node.dtype}{list(shape_of(a.node))} @ {b.node.dtype}{list(shape_of(b.node))}"
        if self.is_asynchronous(node):
            self._lowering.note(f"{what}: {self._by_warpgroups(node, a, b)}")
            return
        if isinstance(unit, str):
            self._lowering.note(f"{what}: register tiles, and no tensor cores: {unit}")
            # A fresh accumulator for each step is more accurate, but doubles the registers.
            in_place = len(tiles.box(node).keys(tiles.layouts.homes[node])) > _SUMMED_APART
            self._finish(node, self._by_threads(node, a, b, self._addend(node) if in_place else {}), added=in_place)
            return
        if not self.has_own_accumulator(node):
            self._lowering.note(f"{what}: mma m{unit.m}n{unit.n}k{unit.k} on fragments in registers")
            self._finish(node, self._by_subgroups(node, a, b), added=True)
            return
        total = self.running.get(node) or self.apart(node)
        self._lowering.note(f"{what}: {total.how}")
        total.add(a, b)
        if node in self.running:
            tiles.deferred.pop(node.args[2], None)
            self.done |= set(self._lowering.analysis.users[node])
        else:
            self._finish(node, total.read(), added=False)

    def _addend(self, node: Node) -> dict[int, Node]:
        if len(node.args) < 3:
            return {}
        self._tiles.ready(node.args[2])
        return self._tiles.held(node.args[2], self._tiles.layouts.homes[node]).values

    def _finish(self, node: Node, values: dict[int, Node], added: bool) -> None:
        if not added and (addend := self._addend(node)):
            values = {key: addend[key] + value for key, value in values.items()}
        self._tiles.define(node, RegisterTile(self._tiles.layouts.homes[node], values))

    def _registers(self, node: Node, start: dict[int, Node]) -> dict[int, Node]:
        keys = self._tiles.box(node).keys(self._tiles.layouts.homes[node])
        registers = {key: emit("var", dtype=node.dtype) for key in keys}
        for key, value in start.items():
            assign(registers[key], value)
        return registers

    def _will_read(self, dot: Node, buffers: Sequence[Buffer]) -> None:
        """Once the operands are stored, start the next iteration's loads, so that the matmul hides their latency."""
        touch(reads=[buffer.region for buffer in buffers])
        if self._lowering.analysis.parent[dot].op == "for":
            self._tiles.catch_up()

    def _by_threads(self, node: Node, a: DotOperand, b: DotOperand, start: dict[int, Node]) -> dict[int, Node]:
        across = by_outer_products(node, self._tiles.tiling)
        box, buffers = self._tiles.box(node), [a.plain(node.dtype, across), b.plain(node.dtype, across)]
        accumulators, length = self._registers(node, start), a.box.sizes[1]
        depth = min(
            power_above(_UNROLLED // len(accumulators) + 1) // 2 or 1
            if len(accumulators) > _SUMMED_APART
            else _DEPTH_AT_ONCE,
            length,
        )
        run = 1 if across else min(_DEPTH_AT_ONCE, depth)
        self._will_read(node, buffers)
        extent = self._lowering.spans[shape_of(a.node)[1]].extent
        for first in [self._lowering.number(0)] if depth == length else _counted(extent, depth):
            for steps in (range(k, min(k + run, a.box.reach[1])) for k in range(0, min(depth, a.box.reach[1]), run)):
                factors = []
                for operand, buffer in zip((a, b), buffers):
                    own, bits = operand.box, operand.box.bits(operand.summed)
                    keys = [key for key in own.keys(operand.following) if own.coordinate(key, operand.summed) in steps]
                    moved = Linear([0] * log2(depth) + bits[log2(depth) :]), first
                    found = buffer.read(operand.following, keys, moved)
                    factors.append({key: cast(value, node.dtype) for key, value in found.items()})
                for key, total in accumulators.items():
                    value, row, column = get(total), box.coordinate(key, 0), box.coordinate(key, 1)
                    for k in steps:
                        left, right = factors[0][a.box.flat(row, k)], factors[1][b.box.flat(k, column)]
                        value = apply("fma", left, right, value) if node.dtype.is_float else left * right + value
                    assign(total, value)
        return {key: get(total) for key, total in accumulators.items()}

    def _corners(self, node: Node, keys: Sequence[int], rows: int, columns: int) -> list[tuple[int, int]]:
        """The first position of each MMA's part of a thread's result."""
        box = self._tiles.box(node)
        places = ((box.coordinate(key, 0), box.coordinate(key, 1)) for key in keys)
        return [(row, column) for row, column in places if not row % rows and not column % columns]

    def _by_subgroups(self, node: Node, a: DotOperand, b: DotOperand) -> dict[int, Node]:
        tiles, unit, box = self._tiles, node.attr, self._tiles.box(node)
        left, right = Fragments(tiles, a, unit.a_layout), Fragments(tiles, b, unit.b_layout)
        accumulators = self._registers(node, self._addend(node))
        self._will_read(node, [each.buffer for each in (left, right) if each.buffer])
        which = self._lowering.properties.matrix.index(unit)
        corners = self._corners(node, list(accumulators), unit.m, unit.n)
        for k, (row, column) in itertools.product(range(0, a.box.reach[1], unit.k), corners):
            own = [accumulators[box.flat(row + i, column + j)] for i, j in unit.c_layout[0]]
            emit("mma", *own, *left.at(a.box.flat(row, k)), *right.at(b.box.flat(k, column)), attr=which)
        return {key: get(total) for key, total in accumulators.items()}

    def _by_warpgroups(self, node: Node, a: DotOperand, b: DotOperand) -> str:
        tiles, unit, box = self._tiles, node.attr, self._tiles.box(node)
        held = a.in_registers(a.layout(unit.a_layout))
        left, right = Fragments(tiles, a, unit.a_layout) if held else a.panels(), b.panels()
        accumulators = self._accumulators(node)
        rows: dict[int, list[int]] = {}
        for row, column in self._corners(node, list(accumulators), 16, 8):
            rows.setdefault(row, []).append(column)
        depths, regions = (
            range(0, a.box.reach[1], unit.k),
            [each.region for each in (left, right) if isinstance(each, Buffer)],
        )
        # A decoded operand goes in batches, so that threads decode one while `wgmma` multiplies the previous one.
        streams = held and is_held(node, tiles.tiling, self._lowering.properties)
        size = min(_BATCH, -(-len(depths) // 2)) if streams else len(depths)
        touch(reads=regions)
        for start in range(0, len(depths), size):
            if start == size:  # this frees a stage. With more waits than that, ptxas runs the batches one by one
                self._in_flight.wait_for(self._in_flight.pending[:-1].__contains__)
            elif held and size == len(depths):  # the previous iteration's `wgmma` may still be reading these registers
                self._in_flight.free(accumulators)
            steps = []
            for k, (row, columns) in itertools.product(depths[start : start + size], rows.items()):
                if isinstance(left, Fragments):
                    words = left.at(a.box.flat(row, k))
                    first = (
                        [each if each.op == "pair" and not streams else _copied(each) for each in words],
                        (0, False, 0, 0),
                    )
                else:
                    first = self._descriptor(a, left, a.box.flat(row, k))
                for part in (columns[each : each + _WIDEST // 8] for each in range(0, len(columns), _WIDEST // 8)):
                    own = [accumulators[box.flat(row + i, column + j)] for column in part for i, j in unit.c_layout[0]]
                    second = self._descriptor(b, right, b.box.flat(k, part[0]))
                    attr = (unit.input.name, k == 0 and len(node.args) < 3, *first[1], *second[1])
                    steps.append(((*second[0], *first[0], *own), attr))
            busy = any(
                next(iter(accumulators.values())) in wgmma_group.registers for wgmma_group in self._in_flight.pending
            )
            words = [word for args, _ in steps for word in args[2:6]] if held else []
            emit(
                "wgmma_fence",
                *dict.fromkeys(words),
                *(accumulators.values() if len(node.args) == 3 and not busy else ()),
            )
            for args, attr in steps:
                emit("wgmma", *args, attr=attr)
            emit("wgmma_commit")
            self._in_flight.pending.append(WgmmaGroup(dict.fromkeys(accumulators.values()), regions))
        width = min(8 * len(next(iter(rows.values()))), _WIDEST)
        return f"wgmma m64n{width}k{unit.k}, with its left operand in {'registers' if held else 'shared memory'}"

    def _accumulators(self, node: Node) -> dict[int, Node]:
        """A `wgmma`'s accumulator registers, initialised with the addend. They are read at the result's first use."""
        tiles, variables, variable = self._tiles, self._variables, self.variable_of(node)
        if variable is None:
            accumulators = self._registers(node, self._addend(node))

            def collect() -> None:
                self._in_flight.free(accumulators)
                tiles.define(
                    node,
                    RegisterTile(tiles.layouts.homes[node], {key: get(total) for key, total in accumulators.items()}),
                )

            tiles.deferred[node] = collect
            return accumulators
        self.done |= set(self._lowering.analysis.users[node])
        if self.continues(node) and node.args[2] in tiles.deferred:
            del tiles.deferred[node.args[2]]
            variables.will_change(variable)
        elif len(node.args) == 3:
            tiles.ready(node.args[2])
            variables.set(variable, node.args[2])
        else:
            variables.will_change(variable)
            self._in_flight.free(variables.registers[variable])
        return variables.registers[variable]

    def _descriptor(
        self, operand: DotOperand, buffer: Buffer, first: int
    ) -> tuple[list[Node], tuple[int, bool, int, int]]:
        """An operand's shared-memory offset and descriptor fields, for the element at `first`."""
        major, size = operand.major(buffer), operand.node.dtype.itemsize
        warpgroups = Linear((*[0] * 7, *operand.following[7:]))
        panel = buffer.swizzle * operand.box.sizes[1 - major]
        described = buffer.swizzle, major != operand.summed, panel, buffer.address(first) * size
        own = Linear(image // buffer.per_word for image in warpgroups.then(buffer.address))
        return [buffer.region.view, buffer.start + own.emit(self._tiles.threads.leader)], described
