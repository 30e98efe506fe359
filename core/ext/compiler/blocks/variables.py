"""Coalesces an inner loop's variable with the outer loop's variable that it continues."""

from __future__ import annotations

from collections.abc import Sequence

from ext.compiler.blocks.analysis import Analysis
from ext.compiler.blocks.ir import Program, TileRewriter, shape_of
from ext.compiler.blocks.simplify import rewritten
from ext.compiler.ir import Node
from ext.compiler.rewrite import DONE


def merge_variables(program: Program) -> Program:
    """Each loop has its own variables. Without this pass, an accumulator would take registers once for each loop."""
    while True:
        analysis = Analysis(program)
        pairs = (_continued(node, analysis) for node in analysis.nodes if node.op == "var" and shape_of(node))
        found = next(filter(None, pairs), None)
        if found is None:
            return program
        program = rewritten(program, _Merger(*found, analysis))


def _continued(inner: Node, analysis: Analysis) -> tuple[Node, Node] | None:
    """A variable, and the one that initialises it, if that one is not read again before its next assignment."""
    position, uses = analysis.position, analysis.users[inner]
    if not uses or uses[0].op != "set" or uses[0].args[1].op != "get":
        return None
    first, source, owner = uses[0], uses[0].args[1], analysis.parent.get(inner)
    outer = source.args[0]
    if inner.attr or outer.attr:  # an array of tiles
        return None
    later = [use for use in analysis.users[outer] if position[use] > position[source]]
    if not later or later[0].op != "set" or position[later[0]] < position[uses[-1]]:
        return None
    if any(analysis.parent.get(each) is not owner for each in (first, source, later[0])):
        return None
    between = analysis.nodes[position[first] : position[later[0]]]
    loops = [node for node in between if node.op in ("loop", "for")]
    leaves = any(node.op == "break" and not set(analysis.around(node)) & set(loops) for node in between)
    return None if leaves else (inner, outer)


class _Merger(TileRewriter):
    def __init__(self, inner: Node, outer: Node, analysis: Analysis) -> None:
        super().__init__()
        self._inner, self._outer = inner, outer
        first, last = analysis.users[inner][0], analysis.users[inner][-1]
        back = next(use for use in analysis.users[outer] if analysis.position[use] > analysis.position[last])
        self._copies = {first, back} if back.args[1] is last else {first}

    def rule(self, old: Node, args: Sequence[Node]) -> Node | None:
        return self.value(self._outer) if old is self._inner else DONE if old in self._copies else None
