"""Finds masks, such as a causal one, that are uniform over the tile in most iterations, and builds a test for that."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeAlias

from ext.compiler import opcodes
from ext.compiler.blocks.ir import shape_of
from ext.compiler.blocks.lowering import BlockLowering
from ext.compiler.build import emit
from ext.compiler.ir import Node

#: Emits a scalar condition, once the scalars that it needs are lowered.
Test: TypeAlias = Callable[[], Node]


class Masks:
    """While all of `tests` hold, `assumed` gives the value of each mask."""

    def __init__(self, lowering: BlockLowering, loop: Node) -> None:
        self._lowering, self._analysis, self._loop = lowering, lowering.analysis, loop
        self.assumed: dict[Node, bool] = {}
        self.tests: list[Test] = []
        #: The nodes of the loop's body that the tests depend on.
        self.needs: list[Node] = []
        for node in loop.blocks[0]:
            plain = [self._analysis.is_uniform(arg) for arg in node.args[1:]]
            if node.op == "select" and shape_of(node) and plain[0] != plain[1]:
                varies = any(each.op in ("start", "stop") for each in self._analysis.cone(node.args[:1], self._inside))
                if varies and (test := self._sure(node.args[0], plain[1])):
                    self.assumed[node] = plain[1]
                    self.tests.append(test)

    def _inside(self, node: Node) -> bool:
        return self._loop in self._analysis.around(node)

    def _known_ahead(self, *nodes: Node) -> bool:
        cone = self._analysis.ahead(nodes, self._loop)
        self.needs += (node for node in cone or () if not shape_of(node))
        return cone is not None

    def _sure(self, node: Node, wanted: bool) -> Test | None:
        """Tests that guarantee that every element of a condition has this value."""
        if not shape_of(node):
            scalar = self._lowering.scalar
            return (lambda: scalar(node) if wanted else ~scalar(node)) if self._known_ahead(node) else None
        if node.op in ("arrange", "not"):
            return self._sure(node.args[0], wanted == (node.op == "arrange"))
        if node.op in ("and", "or"):
            a, b = (self._sure(arg, wanted) for arg in node.args)
            if (node.op == "and") == wanted:
                return (lambda: a() & b()) if a and b else None
            return (lambda: a() | b()) if a and b else a or b
        if (
            node.op not in ("lt", "le")
            or node.args[0].dtype.category != "int"
            or not all(map(self._is_affine, node.args))
        ):
            return None

        def test() -> Node:
            (a_low, a_high), (b_low, b_high) = map(self._ends, node.args)
            holds = emit(node.op, *((a_high, b_low) if wanted else (a_low, b_high)), dtype=node.dtype)
            return (holds if wanted else ~holds) & (a_low <= a_high) & (b_low <= b_high)  # neither has overflowed

        return test if self._known_ahead(*node.args) else None

    def _is_affine(self, node: Node) -> bool:
        slopes = [self._analysis.slope(node, axis) for axis in range(len(shape_of(node)))]
        tiles = self._analysis.cone([node], lambda each: bool(shape_of(each)))
        simple = all(each.op in opcodes.LANEWISE or each.op in ("iota", "arrange") for each in tiles)
        return simple and all(slope is not None and abs(slope) < 1 << 12 for slope in slopes)

    def _ends(self, node: Node) -> tuple[Node, Node]:
        """The least and the greatest element of an affine tile."""
        steps = map(self._lowering.tiling.step, shape_of(node))
        reach = [(self._analysis.slope(node, axis) or 0) * (step - 1) for axis, step in enumerate(steps)]
        first = self._lowering.corner(node)
        return first + sum(min(each, 0) for each in reach), first + sum(max(each, 0) for each in reach)
