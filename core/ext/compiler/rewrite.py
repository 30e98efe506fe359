"""The walk that every pass shares: copy a kernel, letting a rule replace instructions."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TypeAlias

import attrs

from ext.compiler import opcodes
from ext.compiler.build import into
from ext.compiler.ir import Block, Kernel, Node, cursor

# Gets the old node and its rewritten operands. It emits and returns a replacement, or returns None for a copy.
Rule: TypeAlias = Callable[[Node, Sequence[Node]], "Node | None"]

# What a rule returns for a statement that it has replaced or dropped.
DONE = Node("done")


class Rewriter:
    """Copies blocks to the cursor. Subclasses override `rule`, or `block` to keep scoped state."""

    def __init__(self) -> None:
        self.new: dict[Node, Node] = {}

    def rule(self, old: Node, args: Sequence[Node]) -> Node | None:
        """See `Rule`."""
        return None

    def kernel(self, kernel: Kernel) -> Kernel:
        """The rewritten kernel."""
        with into([]) as body:
            self.block(kernel.body)
            buffers, scalars, extents = (
                tuple(map(self.value, nodes)) for nodes in (kernel.buffers, kernel.scalars, kernel.extents)
            )
        return attrs.evolve(kernel, buffers=buffers, scalars=scalars, extents=extents, body=body)

    def block(self, block: Block) -> None:
        """Rewrite a block at the cursor."""
        for old in block:
            cursor.trace = old.trace
            self.new[old] = self._rewritten(old)
            if cursor.block and cursor.block[-1].op == "break":
                break

    def value(self, old: Node) -> Node:
        """The replacement of `old`. A node from outside the rewritten blocks maps to itself."""
        if old not in self.new:
            self.new[old] = self._rewritten(old) if old.op in opcodes.LEAVES else old
        return self.new[old]

    def copy(self, old: Node, args: Sequence[Node]) -> Node:
        """Emit `old` again on new operands."""
        if old.op in opcodes.LEAVES:
            return Node(old.op, args[0].dtype, 1, tuple(args), old.attr) if old.op == "view" else old
        blocks: tuple[Block, ...] = tuple([] for _ in old.blocks)
        node = Node(old.op, old.dtype, old.width, tuple(args), old.attr, blocks, old.trace)
        cursor.block.append(node)
        for source, target in zip(old.blocks, blocks):
            with into(target):
                self.block(source)
        return node

    def _rewritten(self, old: Node) -> Node:
        args = [self.value(arg) for arg in old.args]
        return self.rule(old, args) or self.copy(old, args)


def rewrite(kernel: Kernel, rule: Rule) -> Kernel:
    """Copy `kernel` through `rule`. What the rule emits is not rewritten again."""
    rewriter = Rewriter()
    rewriter.rule = rule  # type: ignore[method-assign, assignment]
    return rewriter.kernel(kernel)
