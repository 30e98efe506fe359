"""Tracks where each tile's value is, and produces it in the layout that an instruction needs.

A tile is computed lazily, in the requested layout, but its code is inserted at its original place in the program. So a
load stays ahead of the work that hides its latency, and loop-invariant code stays outside the loop.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any, TypeVar

import attrs

from ext.compiler import opcodes
from ext.compiler.alignment import Multiples
from ext.compiler.blocks.analysis import is_view, viewed
from ext.compiler.blocks.gpu.layouts import SECTOR_BYTES, Layouts
from ext.compiler.blocks.gpu.registers import RegisterTile, Threads
from ext.compiler.blocks.gpu.shared import Buffer, SharedRegion, converted, needs_no_exchange, swaps, touch
from ext.compiler.blocks.ir import Shape, shape_of
from ext.compiler.blocks.linear import Box, Linear, subsets
from ext.compiler.blocks.lowering import BlockLowering, slot
from ext.compiler.blocks.products import uncast
from ext.compiler.build import cast, const, emit, if_, into, lane, pack, where
from ext.compiler.ir import Block, Node, cursor
from ext.compiler.runs import OUTSIDE, Run

T = TypeVar("T")


def _unless_padding(real: Node, value: Node, filler: float) -> Node:
    """Mask before a cast, so that one instruction can still round two values."""
    if value.op == "cast" and value.dtype.is_narrow_float and value.args[0].dtype.is_float:
        return cast(where(real, value.args[0], filler), value.dtype)
    return where(real, value, filler)


@attrs.define
class TileForms:
    """The forms in which one node's value exists."""

    slot: Block
    held: dict[Linear, RegisterTile] = attrs.Factory(dict)
    #: Where an asynchronous copy has put it.
    copied: Buffer | None = None
    #: Its shared-memory copies for matmuls, by the form that each asked for.
    staged: dict[object, Buffer] = attrs.Factory(dict)


class TileValues:
    """The values of a program that is being lowered."""

    def __init__(self, lowering: BlockLowering, threads: Threads) -> None:
        self.lowering, self.tiling, self.threads = lowering, lowering.tiling, threads
        self.layouts = Layouts(self.tiling, threads.count, lowering.properties)
        self.entries: dict[Node, TileForms] = {}
        #: What must happen before a node's first use: a wait, or the reading of a variable.
        self.deferred: dict[Node, Callable[[], None]] = {}
        #: The `select`s whose condition is known for the whole tile, and the loads that are known to be in bounds.
        self.assumed: dict[Node, bool] = {}
        #: The prefetcher of each load that is read one iteration early. See `fetched`.
        self.early: dict[Node, Callable[..., Any]] = {}
        #: What reads the runs of each load that is staged packed. See `PackedStages.runs`.
        self.packed: dict[Node, Callable[[Linear, int, bool], dict[int, Run]]] = {}
        #: The double-buffered operands, and the regions that hold the current iteration's operands.
        self.alternating: set[Node] = set()
        self.staged: list[SharedRegion] = []
        self._postponed: Block = []
        self._postponing = False

    def box(self, node: Node) -> Box:
        """The index bits of a node's tile."""
        return self.tiling.box(shape_of(node))

    def define(self, node: Node, held: RegisterTile | None = None, copied: Buffer | None = None) -> None:
        """Reserve the cursor's position for a node's code."""
        self.entries[node] = TileForms(slot(), {held.threads: held} if held else {}, copied)

    def ready(self, node: Node) -> None:
        """Do what was deferred until a node's first use."""
        if action := self.deferred.pop(viewed(node), None):
            trace = cursor.trace
            action()
            cursor.trace = trace

    @contextmanager
    def beside(self, node: Node) -> Iterator[TileForms]:
        """A context that emits at a node's place."""
        entry = self.entries[node]
        with into(entry.slot):
            cursor.trace = node.trace
            yield entry

    def positions(self, view: Node) -> Linear:
        """Maps an element's position in a view to its position in the viewed tile."""
        found = self.box(view).onto(self.box(view), range(len(shape_of(view))))
        while is_view(view):
            if view.op == "arrange":
                found = found.then(self.box(view).onto(self.box(view.args[0]), view.attr))
            view = view.args[0]
        return found

    # Registers

    def held(self, node: Node, layout: Linear, box: Box | None = None) -> RegisterTile:
        """A node's value in a layout. A scalar fills `box`."""
        if not shape_of(node):
            assert box
            return RegisterTile(layout, dict.fromkeys(box.keys(layout), self.lowering.scalar(node)))
        if node.op == "arrange":
            source, own = node.args[0], self.box(node)
            positions = own.onto(self.box(source), node.attr)
            values = self.held(source, layout.then(positions), self.box(source)).values
            return RegisterTile(layout, {key: values[positions(key)] for key in own.keys(layout)})
        if is_view(node):
            return RegisterTile(
                layout, {key: cast(v, node.dtype) for key, v in self.held(node.args[0], layout).values.items()}
            )
        pending = [node]  # a chain of operands may be longer than Python's stack is deep
        while layout not in self.entries[node].held:
            top = pending[-1]
            own_layout = top.op in opcodes.LANEWISE and self.layouts.homes.get(top, layout) == layout
            operands = (arg for arg in self._operands(top) if own_layout and arg.op != "arrange" and not is_view(arg))
            if lacking := [arg for arg in operands if shape_of(arg) and layout not in self.entries[arg].held]:
                pending += lacking
                continue
            with self.beside(pending.pop()) as entry:
                if layout not in entry.held:
                    entry.held[layout] = self._computed(top, entry, layout)
        return self.entries[node].held[layout]

    def _operands(self, node: Node) -> Sequence[Node]:
        return (node.args[2 - self.assumed[node]],) if node in self.assumed else node.args

    def _computed(self, node: Node, entry: TileForms, layout: Linear) -> RegisterTile:
        box = self.box(node)
        keys, home = box.keys(layout), self.layouts.homes.get(node, layout)
        if entry.copied:
            touch(reads=[entry.copied.region])
            return RegisterTile(layout, entry.copied.read(layout, keys))
        if node.op == "load" and self.layouts.segment(node, layout) < SECTOR_BYTES // 4 and len(keys) > 8:
            better = self.layouts.coalesced(node)
            home = better if self.layouts.segment(node, better) >= SECTOR_BYTES else home
        if home != layout:
            return self.moved(self.held(node, home), layout, shape_of(node))
        if node.op == "load":
            return self.fetched(node, layout, lambda: self._loaded(node, layout))
        if node.op == "iota":
            first = self.threads.of(layout)
            return RegisterTile(layout, {key: first + key for key in keys})
        operands = [self.held(arg, layout, box).values for arg in self._operands(node)]
        if node in self.assumed:
            return RegisterTile(layout, operands[0])
        made = functools.cache(lambda *args: emit(node.op, *args, dtype=node.dtype))
        return RegisterTile(layout, {key: made(*(values[key] for values in operands)) for key in keys})

    def moved(self, held: RegisterTile, layout: Linear, shape: Shape) -> RegisterTile:
        """A tile in another layout."""
        if not needs_no_exchange(held.threads, layout):
            how = "by shuffles" if swaps(self.threads, held.threads, layout) else "through shared memory"
            self.lowering.note(f"layout change of {held.dtype}{list(shape)}, {how}")
        return converted(self.threads, held, layout, self.tiling.box(shape).keys(layout))

    # Padding

    def inside(self, shape: Shape, layout: Linear, key: int, axis: int) -> Node | None:
        """Whether an element lies within an axis's extent; None if it does in every thread."""
        box, span = self.tiling.box(shape), self.lowering.spans[shape[axis]]
        own, fixed = box.along(layout, axis), box.coordinate(key, axis)
        return None if own.span + fixed < span.least else self.threads.of(own) < span.extent - fixed

    def padded(self, held: RegisterTile, shape: Shape, axes: Sequence[int], filler: float) -> RegisterTile:
        """A tile with a known value in its padding along some axes."""
        box, values = self.tiling.box(shape), held.values
        for axis in axes:
            test = functools.cache(functools.partial(self.inside, shape, held.threads, axis=axis))
            masks = ((key, value, test(key & box.mask(axis))) for key, value in values.items())
            values = {key: _unless_padding(mask, value, filler) if mask else value for key, value, mask in masks}
        return RegisterTile(held.threads, values)

    def unbounded(self, access: Node) -> list[int]:
        """The axes along which an access's padding may lie inside its tensor, and so needs a mask."""
        box, spans = self.box(access), self.lowering.spans
        padded = (axis for axis, dim in enumerate(shape_of(access)) if spans[dim].least < box.sizes[axis])
        return [axis for axis in padded if not self.lowering.ends_with_tensor(access, axis)]

    def unclean(self, node: Node) -> list[int]:
        """The axes along which a tile's padding may not be zero."""
        node = uncast(node)
        if node.op == "load" and node.attr.detail == 0:
            return self.unbounded(node)
        sizes = self.box(node).sizes
        return [axis for axis, dim in enumerate(shape_of(node)) if self.lowering.spans[dim].least < sizes[axis]]

    # Global memory

    def fetched(self, load: Node, layout: Linear, read: Callable[[], T]) -> T:
        """Call a function that emits a load's accesses. A prefetcher may call it for other iterations too."""
        return self.early[load](load, layout, read) if load in self.early else read()

    @contextmanager
    def postponing(self) -> Iterator[None]:
        """A context that holds the next iteration's reads back until `catch_up`, when their registers are free."""
        outer, self._postponing = self._postponing, True
        yield
        self._postponing = outer

    def ahead(self) -> Block:
        """Where reads for the next iteration go."""
        return self._postponed if self._postponing else cursor.block

    def catch_up(self) -> None:
        """Emit the reads that were postponed."""
        cursor.block += self._postponed
        self._postponed.clear()

    def vectors(self, access: Node, layout: Linear, width: int) -> Iterator[tuple[list[int], list[Node]]]:
        """For each vector of a thread's access: its elements' keys, and its first element's index."""
        box, axis = self.box(access), self.tiling.pattern(access).axis or 0
        run = subsets(box.bits(axis)[: width.bit_length() - 1])
        index = [self.held(arg, layout, box).values for arg in access.args[access.op != "load" :]]
        for first in box.keys(layout):
            if not first & run[-1]:
                yield [first | key for key in run], [values[first] for values in index]

    def real(self, access: Node, layout: Linear, key: int, axes: Sequence[int]) -> Node | None:
        """Whether an element of an access is valid, not padding, along these axes; None if it always is."""
        tests = [test for axis in axes if (test := self.inside(shape_of(access), layout, key, axis))]
        return functools.reduce(Node.__and__, tests) if tests else None

    def _width(self, access: Node, layout: Linear, masked: Sequence[int]) -> int:
        pattern = self.tiling.pattern(access)
        if pattern.axis is None or access.op == "atomic":
            return 1
        width = min(pattern.width, self.box(access).run(layout, pattern.axis))
        extent = self.lowering.spans[shape_of(access)[pattern.axis]].extent
        return min(width, Multiples()(extent)) if pattern.axis in masked else width

    def _loaded(self, node: Node, layout: Linear) -> RegisterTile:
        port, unit, values = self.lowering.analysis.port(node), self.tiling.pattern(node).unit, dict[int, Node]()
        masked = self.unbounded(node) if port.written else []  # what lies beyond belongs to other blocks
        width = self._width(node, layout, masked)
        width = 1 if node.attr.detail != 0 and unit != len(node.args) - 1 else width
        if port.written:
            touch(reads=port.written)
        for keys, index in self.vectors(node, layout, width):
            if index and (real := self.real(node, layout, keys[0], masked)):
                index[-1] = where(real, index[-1], OUTSIDE)
            vector = port.load(index, unit if width > 1 else None, width, node.attr.detail, node.dtype)
            values |= {key: lane(vector, k) for k, key in enumerate(keys)}
        return RegisterTile(layout, values)

    def _store_layout(self, node: Node) -> Linear:
        layout = self.layouts.natural(node.args[0])
        poor = self.layouts.is_poor(node, layout) and len(self.box(node).keys(layout)) > 4
        return self.layouts.coalesced(node) if poor else layout

    def _writes(self, node: Node, layout: Linear) -> dict[int, Block]:
        """The code that writes each of a thread's vectors, by its first key."""
        values, masked = self.held(node.args[0], layout, self.box(node)).values, self.unbounded(node)
        vectors = list(self.vectors(node, layout, self._width(node, layout, masked)))
        touch(writes=self.lowering.analysis.port(node).written)
        zero, found = const(0, node.args[0].dtype), dict[int, Block]()
        for keys, index in vectors:
            with into(found.setdefault(keys[0], [])):
                real = self.real(node, layout, keys[0], masked)
                with if_(real) if real else nullcontext():
                    self.lowering.write(node, index, pack([values.get(key, zero) for key in keys]))
        return found

    def store(self, node: Node) -> None:
        """Lower a store or an atomic. Of the threads that hold copies of an element, the first writes it."""
        writes = self._writes(node, layout := self._store_layout(node))
        with if_(~self.threads.has(layout.idle)) if layout.idle else nullcontext():
            cursor.block += itertools.chain(*writes.values())

    def store_jointly(self, nodes: Sequence[Node]) -> None:
        """Lower an epilogue's stores in one layout, taking turns at each vector. See `epilogues.sunk`."""
        layout = self._store_layout(next((node for node in nodes if node.args[0] in self.layouts.homes), nodes[0]))
        if layout.idle:
            for node in nodes:
                self.store(node)
            return
        writes = sorted(
            (each for node in nodes for each in self._writes(node, layout).items()), key=lambda each: each[0]
        )
        emit("epilogue", blocks=([statement for _, code in writes for statement in code],))
