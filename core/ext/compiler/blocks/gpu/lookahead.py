"""Software pipelining through registers: a load's raw reads are made an iteration before its values are needed."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Hashable
from contextlib import AbstractContextManager
from typing import TypeVar

from ext.compiler.blocks.lowering import slot
from ext.compiler.build import assign, get, into, var
from ext.compiler.ir import Block, Node, cursor

T = TypeVar("T")

_MOST_BYTES = 160  # of one load, for each thread


def _reads(block: Block) -> list[Node]:
    """The reads of tensors. An unchecked one looks a code up in a table, and so is part of decoding."""
    return [node for node in block if node.op == "load" and node.args[0].attr and node.args[0].args[0].attr == "read"]


def _types(reads: list[Node]) -> list[Hashable]:
    return [(node.args[0].args[0], node.dtype, node.width) for node in reads]


class Lookahead:
    """Serves code that runs for each iteration in turn, from `first` on. Make it just before that code's loop.

    `visiting(load, position)` is a context in which a load's index is that of another iteration. Reads are made
    `distance` iterations early.
    """

    def __init__(
        self, first: Node, visiting: Callable[[Node, Node], AbstractContextManager[object]], distance: int = 1
    ) -> None:
        self._first, self._visiting, self._start, self._distance = first, visiting, slot(), distance
        #: If set, the next reads go here, and the caller places them.
        self.postponed: Block | None = None
        #: For each read, a register for each iteration ahead.
        self._registers: dict[Hashable, list[list[Node]]] = {}

    def __call__(self, position: Node, load: Node, layout: Hashable, read: Callable[[], T]) -> T:
        """What `read`, which emits a load's accesses, gives at a position."""
        with into([]) as now:
            result = read()
        present, (following, later) = _reads(now), self._emitted(load, position, self._distance, read)
        if (load, layout) not in self._registers:
            starts, earliest = zip(*(self._emitted(load, self._first, k, read) for k in range(self._distance)))
            small = sum(max(node.width * node.dtype.itemsize, 4) for node in present) * self._distance <= _MOST_BYTES
            self._registers[load, layout] = []
            if small and all(_types(each) == _types(present) for each in (*earliest, later)):
                self._start += itertools.chain(*starts)
                with into(self._start):
                    self._registers[load, layout] = [list(map(var, each)) for each in zip(*earliest)]
        if registers := self._registers[load, layout]:
            assert _types(present) == _types(later) and len(later) == len(registers)
            for node, queue in zip(present, registers):
                node.op, node.args, node.attr = "get", (var(get(queue[0])),), None
            with into(cursor.block if self.postponed is None else self.postponed):
                cursor.block += following
                for queue, value in zip(registers, later):
                    for register, moved in zip(queue, [*map(get, queue[1:]), value]):
                        assign(register, moved)
        cursor.block += now
        return result

    def _emitted(self, load: Node, position: Node, ahead: int, read: Callable[[], object]) -> tuple[Block, list[Node]]:
        with into([]) as block, self._visiting(load, position + ahead):
            start = len(block)
            read()
        return block, _reads(block[start:])
