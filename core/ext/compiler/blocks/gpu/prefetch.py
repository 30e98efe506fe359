"""Register prefetching: a load's raw reads are issued one iteration before its values are needed."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Hashable
from contextlib import AbstractContextManager
from typing import TypeVar

from ext.compiler.blocks.gpu.registers import Threads
from ext.compiler.blocks.lowering import slot
from ext.compiler.build import assign, get, into, lane, var
from ext.compiler.ir import Block, Node, cursor

T = TypeVar("T")

_MOST_BYTES = 160  # of one load, for each thread


def _reads(block: Block) -> list[Node]:
    """The global loads. An unchecked load is a table look-up, which counts as decoding."""
    return [node for node in block if node.op == "load" and node.args[0].attr and node.args[0].args[0].attr == "read"]


def _is_packed(read: Node) -> bool:
    return read.dtype.itemsize < 4 <= read.width * read.dtype.itemsize


def _types(reads: list[Node]) -> list[Hashable]:
    return [(node.args[0].args[0], node.dtype, node.width) for node in reads]


class Prefetcher:
    """Prefetches for code that runs once per iteration, from `first` on. Create it just before the loop.

    `visiting(load, position)` is a context in which a load's index is computed for another iteration. `ahead()` returns
    the block that receives the next iteration's reads.
    """

    def __init__(
        self,
        threads: Threads,
        first: Node,
        visiting: Callable[[Node, Node], AbstractContextManager[object]],
        ahead: Callable[[], Block],
    ) -> None:
        self._threads, self._first, self._visiting, self._ahead = threads, first, visiting, ahead
        self._start = slot()
        self._registers: dict[Hashable, list[list[Node]]] = {}
        self._calls: Counter[Hashable] = Counter()

    def __call__(self, position: Node, load: Node, layout: Hashable, read: Callable[[], T]) -> T:
        """The result of `read`, which emits a load's accesses, at a loop position."""
        # A call refills its registers at once, so a second use of the load in one iteration needs others.
        self._calls[position, load, layout] += 1
        key = load, layout, self._calls[position, load, layout]
        with into([]) as now:
            result = read()
        present, (following, later) = _reads(now), self._emitted(load, position, 1, read)
        if key not in self._registers:
            start, earliest = self._emitted(load, self._first, 0, read)
            small = sum(max(node.width * node.dtype.itemsize, 4) for node in present) <= _MOST_BYTES
            self._registers[key] = []
            if small and _types(earliest) == _types(present) == _types(later):
                self._start += start
                with into(self._start):
                    self._registers[key] = [list(map(var, self._words(each))) for each in earliest]
        if registers := self._registers[key]:
            assert _types(present) == _types(later) and len(later) == len(registers)
            for node, own in zip(present, registers):
                self._replace(node, list(map(get, own)))
            with into(self._ahead()):
                cursor.block += following
                for own, node in zip(registers, later):
                    for register, value in zip(own, self._words(node)):
                        assign(register, value)
        cursor.block += now
        return result

    def _words(self, read: Node) -> list[Node]:
        """A read's raw words. Unpacking them would stall until they arrive."""
        if not _is_packed(read):
            return [read]
        each, lanes = 4 // read.dtype.itemsize, [lane(read, k) for k in range(read.width)]
        return [self._threads.pack(lanes[k : k + each]) for k in range(0, read.width, each)]

    def _replace(self, read: Node, words: list[Node]) -> None:
        """Replace a read with the prefetched registers."""
        if _is_packed(read):
            places = range(4 // read.dtype.itemsize)
            read.op, read.args = (
                "pack",
                tuple(self._threads.unpack(word, read.dtype, k) for word in words for k in places),
            )
        else:
            read.op, read.args = "get", (var(words[0]),)
        read.attr = None

    def _emitted(self, load: Node, position: Node, ahead: int, read: Callable[[], object]) -> tuple[Block, list[Node]]:
        with into([]) as block, self._visiting(load, position + ahead):
            start = len(block)
            read()
        return block, _reads(block[start:])
