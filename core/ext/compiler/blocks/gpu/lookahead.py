"""Software pipelining through registers: a load's raw reads are made an iteration before its values are needed."""

from __future__ import annotations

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

    `visiting(load, position)` is a context in which a load's index is that of another iteration.
    """

    def __init__(self, first: Node, visiting: Callable[[Node, Node], AbstractContextManager[object]]) -> None:
        self._first, self._visiting, self._start = first, visiting, slot()
        #: If set, the next reads go here, and the caller places them.
        self.postponed: Block | None = None
        self._registers: dict[Hashable, list[Node]] = {}

    def __call__(self, position: Node, load: Node, layout: Hashable, read: Callable[[], T]) -> T:
        """What `read`, which emits a load's accesses, gives at a position."""
        with into([]) as now:
            result = read()
        present, (following, later) = _reads(now), self._emitted(load, position, 1, read)
        if (load, layout) not in self._registers:
            start, earliest = self._emitted(load, self._first, 0, read)
            small = sum(max(node.width * node.dtype.itemsize, 4) for node in present) <= _MOST_BYTES
            self._registers[load, layout] = []
            if small and _types(earliest) == _types(present) == _types(later):
                self._start += start
                with into(self._start):
                    self._registers[load, layout] = list(map(var, earliest))
        if registers := self._registers[load, layout]:
            assert _types(present) == _types(later) and len(later) == len(registers)
            for node, register in zip(present, registers):
                node.op, node.args, node.attr = "get", (var(get(register)),), None
            with into(cursor.block if self.postponed is None else self.postponed):
                cursor.block += following
                for register, value in zip(registers, later):
                    assign(register, value)
        cursor.block += now
        return result

    def _emitted(self, load: Node, position: Node, ahead: int, read: Callable[[], object]) -> tuple[Block, list[Node]]:
        with into([]) as block, self._visiting(load, position + ahead):
            start = len(block)
            read()
        return block, _reads(block[start:])
