"""Chooses register layouts.

A matmul's result has its MMA's accumulator layout, and values computed from it keep that layout. Such a fixed layout is
the node's home. A node with no home is computed in the layout that its user asks for. The default is the layout that
coalesces the loads and stores of that shape best.
"""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Sequence

from ext.compiler import opcodes
from ext.compiler.blocks import ir
from ext.compiler.blocks.analysis import is_view, viewed
from ext.compiler.blocks.ir import Shape, shape_of
from ext.compiler.blocks.linear import Box, Linear, log2
from ext.compiler.blocks.products import Thin, by_outer_products, has_fragments
from ext.compiler.blocks.tiling import Tiling
from ext.compiler.ir import Node
from ext.compiler.properties import MatrixInstruction, Properties

SECTOR_BYTES = 32
_STRIP_VALUES = 4096  # of a cooperative-matrix accumulator that are in shared memory at once
_COALESCED_BITS = 5  # of a thread's index, over which accesses coalesce on every GPU


def spread(box: Box, bits: int, axis: int, run: int, across: int = _COALESCED_BITS) -> Linear:
    """A blocked layout: `run` consecutive elements per thread along an axis, with up to 2**across threads on it.

    The other axes come next, so that a reduction along this one stays within a subgroup where it can.
    """
    own = box.bits(axis)
    kept = max(min(log2(run), len(own), log2(box.count) - bits), 0)
    others = [bit for other in reversed(range(len(box.sizes))) if other != axis for bit in box.bits(other)]
    order = [*own[kept : kept + across], *others, *own[kept + across :]]
    return Linear([*order, *[0] * bits][:bits])


def freeing(layout: Linear, box: Box, bits: Sequence[int]) -> Linear:
    """A layout like this one, in which each thread holds the elements along these bits."""
    spare = [1 << k for k in range(log2(box.count)) if not 1 << k & (layout.span | sum(bits))]
    return Linear((spare.pop(0) if spare else 0) if image in bits else image for image in layout)


def with_runs(layout: Linear, box: Box, axis: int, run: int) -> Linear:
    """A layout like this one, whose threads lie further apart along an axis, so that each holds a run there."""
    inner, spare = box.bits(axis)[: log2(run)], [bit for bit in box.bits(axis)[log2(run) :] if not bit & layout.span]
    return Linear(spare.pop(0) if image in inner and spare else image for image in layout)


def lanes_of(table: Sequence[Sequence[tuple[int, int]]], box: Box) -> list[int]:
    """The lane bits of a layout, from one of a `MatrixInstruction`'s tables."""
    return [box.flat(*table[1 << k][0]) for k in range(log2(len(table)))]


def by_warpgroups(dot: Node, tiling: Tiling, threads: int, properties: Properties) -> bool:
    """Whether a matmul uses `wgmma`, in which a warpgroup of four subgroups computes 64 rows."""
    units = isinstance(dot.attr, MatrixInstruction)
    return units and "wgmma" in properties.intrinsics and threads >= 128 and tiling.size(shape_of(dot)[0]) >= 64


def opaque_blocks(box: Box, unit: MatrixInstruction, subgroups: int, room: int) -> tuple[list[int], list[int], int]:
    """For a cooperative-matrix accumulator: each subgroup's block, the grid of blocks, and the rows read at once.

    Those rows take about a third of the `room` in shared memory at most. The operands and the epilogue need the rest.
    """
    block, grid, values = list(box.sizes), [1, 1], _STRIP_VALUES // (2 if room < 12 * _STRIP_VALUES else 1)
    for _ in range(log2(subgroups)):
        if axes := [axis for axis, least in enumerate((unit.m, unit.n)) if block[axis] > least]:
            axis = max(axes, key=block.__getitem__)
            block[axis] //= 2
            grid[axis] *= 2
    return block, grid, max(min(block[0], values // (box.count // block[0])), unit.m)


class Layouts:
    """`homes` holds the nodes that have a fixed layout. For a reduction, that is the layout of its operands."""

    def __init__(self, tiling: Tiling, threads: int, properties: Properties) -> None:
        self._tiling, self._threads, self._properties = tiling, threads, properties
        self._nodes = [node for node in tiling.analysis.nodes if shape_of(node) or node.op in ir.FOLDS]
        self._defaults: dict[Shape, Linear] = {}
        self._fixed = {node: self._accumulator(node) for node in self._nodes if node.op == "dot"}
        self.homes: dict[Node, Linear] = {}
        #: The lane-wise nodes after a kernel's last matmul whose values are only stored.
        self.epilogue: set[Node] = set()
        for node in itertools.takewhile(lambda each: each.op != "dot", reversed(self._nodes if self._fixed else [])):
            users = tiling.analysis.users[node]
            if node.op in opcodes.LANEWISE and all(each.op == "store" or each in self.epilogue for each in users):
                self.epilogue.add(node)
        users_of = tiling.analysis.users
        self._after_epilogue = [user for node in self._nodes if node in self.epilogue for user in users_of[node]]
        self._settle()
        anchors = [node for node in self._nodes if node.op in ("var", "reduce", "scan", "sort")]
        for node in sorted(anchors, key=lambda node: -tiling.box(shape_of((*node.args, node)[0])).count):
            if node not in self.homes:
                self._fixed[node] = self.natural(self._model(node))
                self._settle()

    def _model(self, node: Node) -> Node:
        """A computed node with an anchor's shape. A variable does not qualify, since it may hold several chunks."""
        uses = (user for user in self._tiling.analysis.users[node] if user.op in ("get", "set"))
        return next(uses, node) if node.op == "var" else node.args[0]

    def natural(self, node: Node) -> Linear:
        """The layout in which a node is cheapest to have."""
        if node in self.homes:
            return self.homes[node]
        return self._moved(node, self.natural(node.args[0])) if is_view(node) else self.default(shape_of(node))

    def default(self, shape: Shape) -> Linear:
        """The layout that suits most of the accesses of this shape."""
        if shape not in self._defaults:
            accesses = [node for node in self._nodes if node.op in ir.ACCESSES and shape_of(node) == shape]
            patterns = [pattern for pattern in map(self._tiling.pattern, accesses) if pattern.axis is not None]
            votes = Counter(pattern.axis for pattern in patterns).most_common(1)
            axis = votes[0][0] if votes else len(shape) - 1
            run = max((pattern.width for pattern in patterns if pattern.axis == axis), default=1 if accesses else 4)
            self._defaults[shape] = spread(self._tiling.box(shape), log2(self._threads), axis or 0, run)
        return self._defaults[shape]

    def coalesced(self, access: Node) -> Linear:
        """The layout that suits one access."""
        pattern, shape = self._tiling.pattern(access), shape_of(access)
        axis = len(shape) - 1 if pattern.axis is None else pattern.axis
        box, across = self._tiling.box(shape), _COALESCED_BITS
        if len(shape) > 1 and box.reach[axis] < box.sizes[axis]:  # so that no lane holds only padding
            across = max(log2(max((box.reach[axis] & -box.reach[axis]) // pattern.width, 1)), 2)
        return spread(box, log2(self._threads), axis, pattern.width, min(across, _COALESCED_BITS))

    def segment(self, access: Node, layout: Linear) -> int:
        """How many consecutive bytes neighbouring threads move in one instruction of an access."""
        pattern, box = self._tiling.pattern(access), self._tiling.box(shape_of(access))
        if pattern.axis is None:
            return 0
        count = min(box.run(layout, pattern.axis), pattern.width)
        while count < box.sizes[pattern.axis] and count << box.shifts[pattern.axis] in layout[:_COALESCED_BITS]:
            count *= 2
        return count * int(access.attr.view.dtype.itemsize)

    def _moved(self, view: Node, layout: Linear) -> Linear:
        if view.op != "arrange":
            return layout
        source = shape_of(view.args[0])
        axes = [view.attr.index(axis) if axis in view.attr else None for axis in range(len(source))]
        return layout.then(self._tiling.box(source).onto(self._tiling.box(shape_of(view)), axes))

    def _settle(self) -> None:
        """Propagate homes forward, and around loops through their variables."""
        known = -1
        while known < len(self._fixed):
            known, self.homes = len(self._fixed), {}
            for node in self._nodes:
                home = self._fixed[node] if node in self._fixed else self._inherited(node)
                if home is not None:
                    self.homes[node] = home
                if node.op == "set" and node.args[1] in self.homes:
                    self._fixed.setdefault(node.args[0], self.homes[node.args[1]])

    def _inherited(self, node: Node) -> Linear | None:
        given = [self.homes[arg] for arg in node.args if arg in self.homes]
        if not given:
            return None
        if ir.is_transposition(node):
            return self._moved(node, given[0])
        if node.op == "result" and node.args[0].op == "reduce":
            fold = node.args[0]
            axis, source = fold.attr.axis, shape_of(fold.args[0])
            axes = [None if k == axis else k - (k > axis) for k in range(len(source))]
            return given[0].then(self._tiling.box(source).onto(self._tiling.box(shape_of(node)), axes))
        if node in self.epilogue and not is_view(node):
            return self._for_epilogue(node, given)
        followers = ("get", "set", "result", "reduce", "scan", "sort")
        return given[0] if node.op in opcodes.LANEWISE or node.op in followers else None

    def is_poor(self, access: Node, layout: Linear) -> bool:
        """Whether an access in a layout would move only parts of sectors, where another layout would move more."""
        return self.segment(access, layout) < min(SECTOR_BYTES, self.segment(access, self.coalesced(access)))

    def _for_epilogue(self, node: Node, given: Sequence[Linear]) -> Linear:
        """An epilogue leaves a poor layout once: after a rounding to 16 bits, or else where it first meets memory."""
        analysis = self._tiling.analysis
        layout = next((each for each in given if each not in self._fixed.values()), given[0])
        homed = [viewed(arg) for arg in node.args if arg in self.homes]
        near = analysis.cone([arg for arg in node.args if arg not in self.homes], lambda each: each.op != "arrange")
        near += (user for each in homed for user in analysis.users[each])
        if any(each.dtype.is_narrow_float for each in homed):
            near += self._after_epilogue
        accesses = (each for each in near if each.op in ir.ACCESSES and shape_of(each) == shape_of(node))
        return next((self.coalesced(each) for each in accesses if self.is_poor(each, layout)), layout)

    def _accumulator(self, dot: Node) -> Linear:
        box, bits, unit = self._tiling.box(shape_of(dot)), log2(self._threads), dot.attr
        if isinstance(unit, Thin):
            return spread(box, bits, unit.side, 1)
        if not isinstance(unit, MatrixInstruction):
            return _register_tile(box, bits, self._axes_with_runs(dot))
        if not has_fragments(unit, self._properties):
            subgroups = max(self._threads // self._properties.subgroup_size, 1)
            (tall, _), _, height = opaque_blocks(box, unit, subgroups, self._properties.max_shared_bytes)
            return freeing(spread(box, bits, 1, 4, across=4), box, box.bits(0)[log2(height) : log2(tall)])
        assert unit.c_layout
        images = lanes_of(unit.c_layout, box)
        rows, columns = box.bits(0)[log2(unit.m) :], box.bits(1)[log2(max(unit.n, 16)) :]
        # With whole rows in one subgroup, reductions need no shared memory, and one matmul's result feeds the next.
        whole_rows = sum(node.op in ("dot", "reduce") for node in self._nodes) > 1
        whole_rows |= by_warpgroups(dot, self._tiling, self._threads, self._properties)
        while len(images) < bits:
            down = rows and (whole_rows or len(rows) >= len(columns))
            images.append(rows.pop(0) if down else columns.pop() if columns else 0)
        return Linear(images)

    def _axes_with_runs(self, dot: Node) -> list[int]:
        """The axes of a register tile along which a thread's elements may be consecutive.

        An operand that is copied with k contiguous is swizzled by the low bits of its row. Neighbouring lanes must
        then read neighbouring rows, or their banks conflict. All of a kernel's matmuls follow, so that layouts agree.
        """
        tiling, rows = self._tiling, set[ir.Dim]()
        if "async_copy" not in self._properties.intrinsics or by_outer_products(dot, tiling):
            return [0, 1]
        for each in (node for node in self._nodes if node.op == "dot"):
            for dim, load in zip(shape_of(each), map(viewed, each.args[:2])):
                axis = tiling.pattern(load).axis if load.op == "load" else None
                if axis is not None and shape_of(load)[axis] is shape_of(each.args[0])[1]:
                    rows.add(dim)
        return [axis for axis, dim in enumerate(shape_of(dot)) if dim not in rows]


def _register_tile(box: Box, bits: int, vectorised: Sequence[int]) -> Linear:
    """A register-blocked layout: each thread's block is as square as possible, in vectors of up to 4 on some axes."""
    free, spare = [box.bits(0), box.bits(1)], log2(box.count) - bits
    for axis in (1, 0, 1, 0):
        if spare > 0 and free[axis] and axis in vectorised:
            del free[axis][0]
            spare -= 1
    images: list[int] = []
    while len(images) < bits:
        axis = int(len(images) < 3 if len(images) < _COALESCED_BITS else len(free[1]) > len(free[0]))
        own = free[axis] or free[1 - axis]
        images.append(own.pop(0) if own else 0)
    return Linear(images)
