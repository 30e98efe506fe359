"""Prints IR as indented text, one instruction a line."""

from __future__ import annotations

from collections.abc import Iterator

from ext import dtypes
from ext.compiler import opcodes
from ext.compiler.ir import Block, Node


class Listing:
    """Numbers values in order of first use. `leaves` collects the declarations of those that no block defines."""

    def __init__(self) -> None:
        self.names: dict[Node, str] = {}
        self.leaves: list[str] = []

    def name(self, node: Node) -> str:
        if node.op == "const":
            return repr(node.attr)
        if node not in self.names:
            self.names[node] = f"%{len(self.names)}"
            if node.op in opcodes.LEAVES:
                self.leaves.append("  " + self.instruction(node))
        return self.names[node]

    def type_of(self, node: Node) -> str:
        return str(node.dtype) if node.width == 1 else f"{node.dtype}x{node.width}"

    def attribute(self, node: Node) -> str:
        return "" if node.attr is None else f"[{node.attr}]"

    def instruction(self, node: Node) -> str:
        text = " ".join([node.op + self.attribute(node), *map(self.name, node.args)])
        return text if node.dtype is dtypes.void else f"{self.name(node)}: {self.type_of(node)} = {text}"

    def lines(self, block: Block, indent: str = "  ") -> Iterator[str]:
        for node in block:
            yield indent + self.instruction(node)
            for position, inner in enumerate(node.blocks):
                if position and inner:
                    yield indent + "else"
                yield from self.lines(inner, indent + "  ")

    def text(self, head: str, body: Block) -> str:
        lines = list(self.lines(body))
        return "\n".join([head, *self.leaves, *lines])
