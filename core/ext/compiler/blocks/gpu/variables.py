"""Tile variables, and the `wgmma` instructions in flight that write them."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Collection

import attrs

from ext.compiler.blocks.gpu.registers import RegisterTile
from ext.compiler.blocks.gpu.shared import SharedRegion, touch
from ext.compiler.blocks.gpu.tiles import TileValues
from ext.compiler.build import assign, const, emit, get
from ext.compiler.ir import Node


@attrs.define(eq=False)
class WgmmaGroup:
    """One committed group of `wgmma` instructions that has not been waited for."""

    registers: Collection[Node]
    reads: Collection[SharedRegion]
    #: What to do once it has completed.
    then: list[Callable[[], None]] = attrs.Factory(list)


class WgmmaGroups:
    """The groups in flight. They complete in the order in which they were committed."""

    def __init__(self) -> None:
        self.pending: list[WgmmaGroup] = []

    def wait_for(self, wanted: Callable[[WgmmaGroup], bool] = lambda wgmma_group: True) -> None:
        """Wait for the last group that passes a test, and so for all before it."""
        count = max((k + 1 for k, wgmma_group in enumerate(self.pending) if wanted(wgmma_group)), default=0)
        landed, self.pending = self.pending[:count], self.pending[count:]
        if not landed:
            return
        busy = {register for wgmma_group in self.pending for register in wgmma_group.registers}
        registers = dict.fromkeys(each for wgmma_group in landed for each in wgmma_group.registers if each not in busy)
        emit("wgmma_wait", *registers, attr=len(self.pending))
        touch(reads=[region for wgmma_group in landed for region in wgmma_group.reads])
        for wgmma_group in landed:
            for action in wgmma_group.then:
                action()

    def free(self, registers: dict[int, Node]) -> None:
        """Wait until no `wgmma` is writing these."""
        first = next(iter(registers.values()))
        self.wait_for(lambda wgmma_group: first in wgmma_group.registers)


class Variables:
    """A tile variable becomes one thread variable per register of its home. An array of tiles becomes a local array."""

    def __init__(self, tiles: TileValues) -> None:
        self._tiles, self.in_flight = tiles, WgmmaGroups()
        self.registers: dict[Node, dict[int, Node]] = {}
        self._arrays: dict[Node, Node] = {}
        self._unread: dict[Node, list[Node]] = defaultdict(list)

    def _keys(self, variable: Node) -> list[int]:
        return self._tiles.box(variable).keys(self._tiles.layouts.homes[variable])

    def declare(self, node: Node) -> None:
        """Lower a `var`."""
        keys, index = self._keys(node), self._tiles.threads.index
        if node.attr is None:
            self.registers[node] = {key: emit("var", dtype=node.dtype) for key in keys}
        else:
            memory = Node("local", node.dtype, attr=node.attr * len(keys))
            sizes = (const(n, index) for n in (0, node.attr, len(keys), len(keys), 1))
            self._arrays[node] = Node("view", node.dtype, args=(memory, *sizes), attr=False)

    def _places(self, node: Node) -> dict[int, tuple[Node, Node]]:
        position = self._tiles.lowering.scalar(node.args[-1])
        return {key: (position, const(k, position.dtype)) for k, key in enumerate(self._keys(node.args[0]))}

    def get(self, node: Node) -> None:
        """Lower a `get`. The read is deferred to its first use, so that a `wgmma` can stay in flight until then."""
        variable, tiles = node.args[0], self._tiles

        def read() -> None:
            if variable in self._arrays:
                view = self._arrays[variable]
                values = {key: emit("load", view, *at, dtype=node.dtype) for key, at in self._places(node).items()}
            else:
                self.in_flight.free(self.registers[variable])
                values = {key: get(register) for key, register in self.registers[variable].items()}
            tiles.define(node, RegisterTile(tiles.layouts.homes[variable], values))

        tiles.deferred[node] = read
        self._unread[variable].append(node)

    def will_change(self, variable: Node) -> None:
        """Before a write, do the deferred reads of the variable."""
        for node in self._unread.pop(variable, ()):
            self._tiles.ready(node)

    def set(self, variable: Node, value: Node, node: Node | None = None) -> None:
        """Assign to a variable. For an array, `node` is the `set`, which holds the index."""
        self.will_change(variable)
        values = self._tiles.held(value, self._tiles.layouts.homes[variable]).values
        if node and variable in self._arrays:
            for key, at in self._places(node).items():
                emit("store", self._arrays[variable], values[key], *at)
            return
        self.in_flight.free(self.registers[variable])
        for key, register in self.registers[variable].items():
            assign(register, values[key])
