"""Uniformity analysis: which values and which control flow are the same across a group or a subgroup."""

from __future__ import annotations

from enum import IntEnum
from typing import NamedTuple

from ext.compiler import opcodes
from ext.compiler.ir import Block, Kernel, Node, runs_once, walk
from ext.errors import CompileError


class ValueScope(IntEnum):
    """How widely a value is shared among the threads that compute it."""

    GROUP = 0
    SUBGROUP = 1
    THREAD = 2


class _Split(NamedTuple):
    """The program positions at which subgroups, and lanes, last diverged. -1 means never."""

    subgroups: int = -1
    lanes: int = -1

    def at(self, position: int, level: ValueScope) -> _Split:
        return _Split(
            position if level >= ValueScope.SUBGROUP else self.subgroups,
            position if level == ValueScope.THREAD else self.lanes,
        )

    def since(self, position: int) -> ValueScope:
        return ValueScope((self.subgroups > position) + (self.lanes > position))


class Uniformity:
    """`of(node)` is a value's uniformity among the threads that reach it. `control[node]` is that of reaching it.

    A variable that is declared inside a divergent branch can still be uniform there.
    """

    def __init__(self, kernel: Kernel) -> None:
        alone = kernel.group is not None and kernel.group_size(0) == 1
        self._ceiling = ValueScope.GROUP if alone else ValueScope.THREAD
        self._position = {node: position for position, node in enumerate(walk(kernel.body))}
        self._levels: dict[Node, ValueScope] = {}
        self.control: dict[Node, ValueScope] = {}
        self._changed = True
        while self._changed:
            self._changed = False
            self._block(kernel.body, _Split(), None)

    def of(self, node: Node) -> ValueScope:
        """A value's uniformity. For a loop, that of its exit condition."""
        return self._levels.get(node, ValueScope.GROUP)

    def _lift(self, node: Node, level: ValueScope) -> None:
        level = min(level, self._ceiling)
        if level > self.of(node):
            self._levels[node] = level
            self._changed = True

    def _block(self, block: Block, split: _Split, loop: Node | None) -> ValueScope:
        """Visit a block, and return the uniformity of the breaks in it that leave `loop`."""
        leaving = ValueScope.GROUP
        for node in block:
            here = self._position[node]
            self.control[node] = split.since(-1)
            if node.op == "if":
                inner = split.at(here, self.of(node.args[0]))
                left = max(self._block(side, inner, loop) for side in node.blocks)
                split, leaving = split.at(here, left), max(leaving, left)
            elif node.op == "loop":
                inner = split if runs_once(node) else split.at(here, self.of(node))
                self._lift(node, self._block(node.blocks[0], inner, node))
            elif node.op == "break" and loop is not None:
                leaving = max(leaving, split.since(self._position[loop]))
            elif node.op == "set":
                variable, value = node.args
                self._lift(variable, max(self.of(value), split.since(self._position[variable])))
            else:
                self._lift(node, self._value(node))
        return leaving

    def _value(self, node: Node) -> ValueScope:
        if node.op in ("thread_id", "local_index", "atomic", "fragments", *opcodes.FRAGMENT_LOADS):
            return ValueScope.THREAD
        if node.op in ("subgroup_id", "subgroup_reduce"):
            return ValueScope.SUBGROUP
        if node.op == "shuffle":
            return max(ValueScope.SUBGROUP, self.of(node.args[1]))
        if node.op in ("load", "read", "read_words"):
            memory = node.args[0].args[0] if node.op == "load" else node.args[0]
            if memory.op == "local":
                return ValueScope.THREAD
        return max(map(self.of, node.args), default=ValueScope.GROUP)


def check_convergence(kernel: Kernel) -> None:
    """Refuse a barrier or a subgroup operation that only some of its threads might reach."""
    cooperative = [node for node in walk(kernel.body) if node.op == "barrier" or node.op in opcodes.SUBGROUP]
    if not cooperative:
        return
    control = Uniformity(kernel).control
    for node in cooperative:
        if node.op == "barrier" and control[node] > ValueScope.GROUP:
            raise CompileError(
                "a group barrier is under thread-dependent control flow, so some threads might never reach it; "
                "move it out of the branch or loop, and do not return before it",
                node.trace,
            )
        if control[node] > ValueScope.SUBGROUP:
            raise CompileError(
                "a subgroup operation is under control flow that differs between the lanes of a subgroup; "
                "move it out of the branch or loop, or branch on kl.subgroup_id()",
                node.trace,
            )
