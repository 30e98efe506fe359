"""Lowers each instruction on tiles."""

from __future__ import annotations

import attrs

from ext.compiler.blocks import ir
from ext.compiler.blocks.cpu import folds, products, thin
from ext.compiler.blocks.cpu.arrays import LocalArray, moved
from ext.compiler.blocks.cpu.values import Reader, Values
from ext.compiler.blocks.host import Facts
from ext.compiler.blocks.ir import shape_of
from ext.compiler.blocks.lowering import BlockLowering
from ext.compiler.blocks.products import Thin, updated_by
from ext.compiler.blocks.tiling import Tiling
from ext.compiler.build import counting, if_else, splat
from ext.compiler.ir import Node
from ext.compiler.properties import Properties


class CpuLowering(BlockLowering):
    """For groups of one thread."""

    def __init__(self, tiling: Tiling, properties: Properties, facts: Facts) -> None:
        super().__init__(tiling, properties, facts)
        self._values = Values(self)
        #: Each variable's array, and the elements of one tile in it.
        self._variables: dict[Node, tuple[LocalArray, int]] = {}
        self._results: dict[Node, list[LocalArray] | list[Node]] = {}
        self._done: set[Node] = set()

    def tile(self, node: Node) -> None:
        values, op = self._values, node.op
        if op == "var":
            self._variables[node] = values.loops.array(node.dtype, shape_of(node), values.axis_of(node), node.attr or 1)
        elif op == "get":
            self._get(node)
        elif op == "set":
            if node not in self._done:
                values.fill(self._variable(node), node.args[1])
        elif op == "dot":
            self._dot(node)
        elif op in ir.FOLDS:
            self._results[node] = folds.fold(values, node)
        elif op == "result":
            result = self._results[node.args[0]][node.attr]
            if isinstance(result, Node):
                self.scalars[node] = result
            else:
                values.define(node, result)
        elif op in ir.WRITES:
            self._store(node)
        else:
            values.define(node, folds.sort(values, node) if op == "sort" else None)

    def _variable(self, use: Node) -> LocalArray:
        array, size = self._variables[use.args[0]]
        return array if use.args[0].attr is None else attrs.evolve(array, start=self.scalar(use.args[-1]) * size)

    def _get(self, node: Node) -> None:
        loops, shape, array = self._values.loops, shape_of(node), self._variable(node)
        if node in self._values.plan.copied:
            source, array, width = array, loops.array(node.dtype, shape, array.axis)[0], loops.width(shape[array.axis])
            with loops.over(shape, array.axis, width) as at:
                array.store(at, source.load(at, width), width)
        self._values.define(node, array)

    def _dot(self, node: Node) -> None:
        update, axis = updated_by(node, self.analysis), self._values.plan.axis(node) or 0
        multiply = thin.multiply if isinstance(node.attr, Thin) else products.multiply
        if update and self._variable(update).axis == axis:
            self._done.add(update)
            multiply(self._values, node, self._variable(update))
        else:
            multiply(self._values, node, array := self._values.loops.array(node.dtype, shape_of(node), axis)[0])
            self._values.define(node, array)

    def _store(self, node: Node) -> None:
        values, shape, axis = self._values, shape_of(node), self.tiling.pattern(node).axis
        width = 1 if axis is None else values.width_for(node, axis, values.loops.streaming_width(shape[axis]))
        with values.loops.over(shape, axis, width) as at:
            reader = Reader(values, width)
            value = splat(reader(node.args[0], at, axis), width)
            if axis is None or width == 1 or self.ends_with_tensor(node, axis):
                self.write(node, [reader(arg, at, None) for arg in node.args[1:]], value)
                return
            left = self.spans[shape[axis]].extent - at[axis]
            whole, edge = if_else(left >= width)
            with whole:
                self.write(node, [Reader(values, 1)(arg, at, None) for arg in node.args[1:]], value)
            with edge:
                lanes = values.loops.array(value.dtype, (ir.Dim("lanes", width),), 0)[0]
                lanes.store([self.number(0)], value, width)
                with counting(left) as k:
                    index = [Reader(values, 1)(arg, moved(at, axis, k), None) for arg in node.args[1:]]
                    self.write(node, index, lanes.load([k]))
