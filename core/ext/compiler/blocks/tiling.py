"""A program with its tile sizes chosen, and the facts that depend on them."""

from __future__ import annotations

import math
from collections.abc import Mapping

from ext.compiler.alignment import Multiples
from ext.compiler.blocks.analysis import Analysis
from ext.compiler.blocks.ir import Dim, Shape, shape_of
from ext.compiler.blocks.linear import Box, power_above
from ext.compiler.blocks.memory import Pattern
from ext.compiler.build import into
from ext.compiler.ir import Node
from ext.compiler.properties import MatrixInstruction
from ext.compiler.runs import Run

_ANY = 1 << 16


class Tiling:
    """`steps` gives the tile size of each dim that the program leaves open, or that must shrink."""

    def __init__(self, analysis: Analysis, steps: Mapping[Dim, int]) -> None:
        self.analysis, self._steps = analysis, steps
        self._least: dict[Dim, int] = {}
        self._boxes: dict[Shape, Box] = {}
        self._patterns: dict[Node, Pattern] = {}
        self._scalars = Multiples()
        for node in analysis.nodes:
            if node.op == "dot" and isinstance(unit := node.attr, MatrixInstruction):
                for dim, least in zip((*shape_of(node), shape_of(node.args[0])[1]), (unit.m, unit.n, unit.k)):
                    self._least[dim] = max(self._least.get(dim, 16), least)
            elif node.op in ("start", "stop"):
                ends = map(self._scalars, analysis.bounds[node.attr][: 1 + (node.op == "stop")])
                self._scalars.assume(node, math.gcd(self.step(node.attr), *ends))

    def step(self, dim: Dim) -> int:
        """A dim's tile size."""
        return self._steps.get(dim) or dim.size or 1

    def size(self, dim: Dim) -> int:
        """The tile size, padded to a power of two, and to the shape of the MMA instructions that use the dim."""
        return max(power_above(self.step(dim)), self._least.get(dim, 1))

    def box(self, shape: Shape) -> Box:
        """The index bits of a tile."""
        if shape not in self._boxes:
            reach = [self.step(dim) + -self.step(dim) % self._least.get(dim, 1) for dim in shape]
            self._boxes[shape] = Box([self.size(dim) for dim in shape], reach)
        return self._boxes[shape]

    def pattern(self, access: Node) -> Pattern:
        """The access pattern of a load or a write."""
        if access not in self._patterns:
            analysis, index = self.analysis, access.args[access.op != "load" :]
            slopes = [[analysis.slope(each, axis) for each in index] for axis in range(len(shape_of(access)))]
            self._patterns[access] = Pattern.of(
                analysis.port(access), slopes, lambda axis: [self.multiple(each, axis) for each in index]
            )
        return self._patterns[access]

    def sample(self, load: Node, axis: int, width: int) -> Run:
        """What a load gives for any aligned run of `width` along an axis, to inspect. Its code goes nowhere."""
        dtype, unit = self.analysis.program.index, self.pattern(load).unit if width > 1 else None
        index = [Node("scalar", dtype, attr=min(self.multiple(arg, axis), width)) for arg in load.args]
        with into([]):
            return self.analysis.port(load).run(index, unit, width, load.dtype)

    def multiple(self, node: Node, axis: int | None) -> int:
        """The alignment of an index, wherever its coordinate on an axis is 0."""
        if not shape_of(node):
            return self._scalars(node)
        if node.op == "iota":
            return 1 if axis is None else _ANY
        if node.op == "arrange":
            return self.multiple(node.args[0], None if axis is None else node.attr[axis])
        if node.op not in ("add", "sub", "neg", "mul", "cast") or not node.args[0].dtype.is_integer:
            return 1
        known = [self.multiple(arg, axis) for arg in node.args]
        return min(math.prod(known), _ANY) if node.op == "mul" else min(known)
