"""A tile's value at some coordinates, and the arrays that hold whole tiles."""

from __future__ import annotations

from collections.abc import Sequence

import attrs

from ext.compiler.blocks import ir
from ext.compiler.blocks.cpu.arrays import LocalArray, Loops, lane_positions, lanewise
from ext.compiler.blocks.cpu.plan import ArrayPlan
from ext.compiler.blocks.ir import shape_of
from ext.compiler.blocks.lowering import BlockLowering, slot
from ext.compiler.build import into
from ext.compiler.ir import Block, Node, cursor

_DECODED_WIDTH = 32  # the most values that are read at once through a view that computes them


class Values:
    """An array is filled only when asked for, but at its node's own place in the program."""

    def __init__(self, lowering: BlockLowering) -> None:
        self.lowering, self.loops = lowering, Loops(lowering)
        self.plan = ArrayPlan(lowering.tiling, self.loops.lanes)
        self._slots: dict[Node, Block] = {}
        self._arrays: dict[Node, dict[int, LocalArray]] = {}

    def define(self, node: Node, array: LocalArray | None = None) -> None:
        """Make the cursor the place of a node's code."""
        self._slots[node], self._arrays[node] = slot(), {array.axis: array} if array else {}

    def axis_of(self, node: Node) -> int:
        """The axis along which to compute a tile where nothing else decides."""
        axis, sizes = self.plan.axis(node), [self.loops.padded(dim) for dim in shape_of(node)]
        if axis is None or sizes[axis] == 1:
            axis = max(reversed(range(len(sizes))), key=lambda k: min(sizes[k], self.loops.lanes))
        return axis

    def array(self, node: Node, axis: int | None) -> LocalArray:
        """An array of a tile, with this vector axis; with any, for None."""
        if ir.is_transposition(node) and (axis is None or node.attr[axis] is not None):
            inner = self.array(node.args[0], None if axis is None else node.attr[axis])
            strides = tuple(0 if each is None else inner.strides[each] for each in node.attr)
            return attrs.evolve(
                inner, strides=strides, axis=node.attr.index(inner.axis) if inner.axis in node.attr else 0
            )
        known, shape = self._arrays[node], shape_of(node)
        with into(self._slots[node]):
            cursor.trace = node.trace
            if not known:
                own = axis if axis is not None and self.plan.axis(node) is None else self.axis_of(node)
                self.fill(filled := self.loops.array(node.dtype, shape, own)[0], node, computed=True)
                known[own] = filled
            if axis is not None and axis not in known:
                self.lowering.note(f"layout change of {node.dtype}{list(shape)}: a transposition")
                known[axis] = self.loops.transposed(next(iter(known.values())), shape, axis)
        return next(iter(known.values())) if axis is None else known[axis]

    def fill(self, array: LocalArray, node: Node, computed: bool = False) -> None:
        """Write a tile to an array. `computed`: this is the tile's own array, so nothing holds it yet."""
        shape = shape_of(node)
        width = (
            self.width_for(node, array.axis) if node.op == "load" and computed else self.loops.width(shape[array.axis])
        )
        with self.loops.over(shape, array.axis, width) as at:
            reader = Reader(self, width)
            array.store(
                at, (reader.computed if computed else reader)(node, at, array.axis if width > 1 else None), width
            )

    def width_for(self, access: Node, axis: int, wanted: int | None = None) -> int:
        """How many elements along an axis one access to a tensor can move. By default, up to a loop's usual width."""
        width, lowering = wanted or self.loops.width(shape_of(access)[axis]), self.lowering
        pattern, port = lowering.tiling.pattern(access), lowering.analysis.port(access)
        special = access.op == "load" and access.attr.detail != 0 and pattern.unit != len(access.args) - 1
        if pattern.axis != axis or access.op == "atomic" or special:
            return 1
        return min(width, port.view._contiguous_run or width) if port.raw else min(width, _DECODED_WIDTH)

    def has_array(self, node: Node) -> bool:
        """Whether a tile is read from an array, rather than computed."""
        return node in self.plan.stored or bool(self._arrays.get(node))


class Reader:
    """Emits values within one loop body, each once."""

    def __init__(self, values: Values, width: int) -> None:
        self._values, self._width, self._lowering = values, width, values.lowering
        self._known: dict[tuple[object, ...], Node] = {}

    def __call__(self, node: Node, at: Sequence[Node], axis: int | None) -> Node:
        """The vector along an axis that starts at some coordinates; a scalar, where all its lanes would be equal."""
        if not shape_of(node):
            return self._lowering.scalar(node)
        if self._width == 1 or (axis is not None and self._lowering.analysis.slope(node, axis) == 0):
            axis = None
        if (key := (node, axis, *at)) not in self._known:
            values = self._values
            unfit = node.op == "load" and axis is not None and values.width_for(node, axis, self._width) < self._width
            if node.op != "arrange" and (unfit or values.has_array(node)):
                self._known[key] = values.array(node, axis).load(at, 1 if axis is None else self._width)
            else:
                self._known[key] = self.computed(node, at, axis)
        return self._known[key]

    def computed(self, node: Node, at: Sequence[Node], axis: int | None) -> Node:
        """The same, from the node's operands."""
        width = 1 if axis is None else self._width
        if node.op == "iota":
            return lane_positions(at[0], width)
        if node.op == "arrange":
            zero, rank = self._lowering.number(0), len(shape_of(node.args[0]))
            inner = [at[node.attr.index(k)] if k in node.attr else zero for k in range(rank)]
            return self(node.args[0], inner, None if axis is None else node.attr[axis])
        if node.op == "load":
            unit = self._lowering.tiling.pattern(node).unit if width > 1 else None
            index = [self(arg, at, None) for arg in node.args]
            return self._lowering.analysis.port(node).load(index, unit, width, node.attr.detail, node.dtype)
        return lanewise(node, [self(arg, at, axis) for arg in node.args])
