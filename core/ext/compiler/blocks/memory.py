"""A tile's access pattern: which of its axes is contiguous, and how many elements one access can move.

A view may be quantized, paged or a third party's, so nothing here tests its type. Instead it emits one access, and
inspects the IR.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from ext import dtypes
from ext.compiler.alignment import Multiples
from ext.compiler.arguments import View
from ext.compiler.blocks.host import Facts
from ext.compiler.build import cast, emit, into
from ext.compiler.ir import Node, cursor, walk
from ext.compiler.runs import Run
from ext.dtypes import DType


def slope_of(node: Node, slopes: Sequence[int | None]) -> int | None:
    """The stride of a lane-wise instruction's result, given those of its operands. None if it is not constant."""
    if all(slope == 0 for slope in slopes):
        return 0
    known = [slope for slope in slopes if slope is not None]
    if len(known) < len(slopes) or not node.dtype.is_integer or node.dtype.bits < 32:
        return None
    factors = [int(arg.attr) for arg in node.args if arg.op == "const"]
    if node.op in ("add", "sub", "neg"):
        return sum(known) if node.op == "add" else sum(known[:-1]) - known[-1]
    if node.op == "mul" and factors:
        return sum(known) * factors[0]
    divides_by_one = node.op == "floordiv" and node.args[1].op == "const" and factors[-1] == 1
    return known[0] if divides_by_one or (node.op == "cast" and node.dtype.bits >= node.args[0].dtype.bits) else None


def _sole_step(moves: list[int | None]) -> int | None:
    return moves.index(1) if 1 in moves and moves.count(0) == len(moves) - 1 else None


class Port:
    """A view, as a block kernel's loads and writes access it."""

    def __init__(self, view: View, index: DType, writes: bool) -> None:
        self.view, self._index, self._writes = view, index, writes
        given = [Node("scalar", index, attr=1) for _ in view.shape]
        with into([]) as block:
            raw = self._access(given)
        used = (node.args[0].args[0] for node in walk(block) if node.args and node.args[0].op == "view")
        #: The buffers that it touches and that the kernel may write.
        self.written = tuple(dict.fromkeys(buffer for buffer in used if buffer.attr == "write"))
        #: The underlying plain view, if its elements are this view's values unchanged.
        self.raw = raw and raw.args[0]
        self._traced = given, block, self._coordinates(raw) if raw else ()
        self._slopes = [self._moves(axis) for axis in range(len(given))] if raw else []
        if self._slopes and view._contiguous_run:
            self._slopes[-1] = [*(0 for _ in self._slopes[-1][1:]), 1]
        if self._slopes and None in self._slopes[-1]:  # only the view itself knows how to move a vector
            self.raw = None

    def _moves(self, axis: int, run: int = 1, divides: Callable[[Node], bool] = bool) -> list[int | None]:
        """The raw index's strides along an axis of the view, within aligned runs. `divides` tests a divisor."""
        given, block, coordinates = self._traced
        slopes: dict[Node, int | None] = {given[axis]: 1}
        multiple = Multiples()
        multiple.assume(given[axis], run)
        for node in block:
            own = [slopes.get(arg, 0) for arg in node.args]
            slopes[node] = slope_of(node, own)
            if run > 1 and node.op in ("shr", "floordiv") and own == [1, 0] and multiple(node.args[0]) >= run:
                slopes[node] = 0 if divides(node) else slopes[node]
        return [slopes.get(each, 0) for each in coordinates]

    def stepped(self, axis: int, run: int, facts: Facts) -> int | None:
        """The one raw axis that an aligned run along a view's axis steps through, as within a page of a KV cache."""

        def divides(node: Node) -> bool:
            return bool(facts.ask(lambda by: (1 << by % 64 if node.op == "shr" else by) % run == 0, node.args[1]))

        return _sole_step(self._moves(axis, run, divides))

    def _access(self, index: Sequence[Node]) -> Node | None:
        """Emit an access to one element, and return the instruction that moves it unchanged, if one does."""
        if self._writes:
            self.view.store(index, value := Node("scalar", self.view.dtype, attr=1), True)
            last, *others = (node for node in reversed(list(walk(cursor.block))) if node.op == "store")
            return last if last is cursor.block[-1] and last.args[1] is value and not others else None
        value = self.view.load(index, 1, 0)
        if value.op == "cast" and value.dtype is dtypes.widened(self.view.dtype):
            value = value.args[0]
        return value if value.op == "load" and value.dtype is self.view.dtype else None

    def _coordinates(self, access: Node | None) -> Sequence[Node]:
        assert access
        return access.args[1 + self._writes :]

    def locate(self, index: Sequence[Node], unit: int) -> tuple[Node, list[Node]]:
        """The raw view with its vector axis moved to the end, and the element's index in that view."""
        with into([]) as block:
            access = self._access(index)
        cursor.block += block[: block.index(access)] if access else []
        coordinates, raw = list(self._coordinates(access)), self.raw
        assert raw
        parts = [coordinates, list(raw.args[2 : 2 + len(coordinates)]), list(raw.args[2 + len(coordinates) :])]
        for part in parts:
            part.append(part.pop(unit))
        return Node("view", raw.dtype, args=(*raw.args[:2], *parts[1], *parts[2]), attr=True), parts[0]

    def steps(self, slopes: Sequence[int | None]) -> list[int | None]:
        """The raw index's strides, given those of the view's index."""
        if self.raw is None:
            return list(slopes)
        found: list[int | None] = []
        for axis in range(len(self.raw.args) // 2 - 1):
            terms = [(slope, own[axis]) for slope, own in zip(slopes, self._slopes) if slope != 0 and own[axis] != 0]
            regular = [a * b for a, b in terms if a is not None and b is not None]
            found.append(sum(regular) if len(regular) == len(terms) else None)
        return found

    def is_unit(self, axis: int) -> bool:
        """Whether vectors can run along this axis of the raw view, or of the view itself if it has none."""
        if self.raw is None:
            return axis == len(self.view.shape) - 1
        stride = self.raw.args[len(self.raw.args) // 2 + 1 + axis]
        return stride.op == "const" and stride.attr == 1

    def alignment(self, multiples: Sequence[int], unit: int) -> tuple[int, int]:
        """The longest aligned vector, up to 16 bytes, and the longest that also never crosses the tensor's edge."""
        if self.raw is None:
            return 1, math.gcd(self.view._run_length, multiples[-1])
        with into([]):
            view, index = self.locate([Node("scalar", self._index, attr=n) for n in multiples], unit)
        multiple, rank = Multiples(), len(index)
        terms = (multiple(each) * multiple(stride) for each, stride in zip(index, view.args[2 + rank :]))
        aligned = min(16 // view.dtype.itemsize, self.view._contiguous_run or 16, multiple(view.args[1]), *terms)
        return aligned, min(aligned, multiple(view.args[1 + rank]))

    def load(self, index: Sequence[Node], unit: int | None, width: int, default: float, dtype: DType) -> Node:
        """`width` values along the axis `unit`."""
        if self.raw is None or not index or default != 0:
            return cast(self.view.load(index, width, default), dtype)
        view, index = self.locate(index, -1 if unit is None else unit)
        return cast(emit("load", view, *index, dtype=view.dtype, width=width, attr=True), dtype)

    def run(self, index: Sequence[Node], unit: int | None, width: int, dtype: DType) -> Run:
        """As a zero-filled `load`, but with any scales not yet applied."""
        return Run(self.load(index, unit, width, 0, dtype)) if self.raw else self.view._run(index, width)

    def store(self, index: Sequence[Node], unit: int | None, value: Node) -> None:
        """Write a vector along the axis `unit`."""
        if self.raw is None or unit is None:
            self.view.store(index, value, True)
        else:
            view, index = self.locate(index, unit)
            emit("store", view, value, *index, attr=True)


class Pattern(NamedTuple):
    """The pattern of one access to a tile."""

    #: The tile's contiguous axis, and the matching axis of the port; None if it has none.
    axis: int | None
    unit: int | None
    #: See `Port.alignment`.
    aligned: int
    width: int
    #: For each axis of the tile, the one axis of the port that it steps through; None where it does anything else.
    axes: tuple[int | None, ...]

    @classmethod
    def of(
        cls, port: Port, slopes: Sequence[Sequence[int | None]], multiples: Callable[[int], Sequence[int]]
    ) -> Pattern:
        """For a tile's axis, `slopes` gives each index's stride, and `multiples` the alignment of its first value."""
        moves = [port.steps(along) for along in slopes]
        axes = tuple(map(_sole_step, moves))
        for axis, unit in reversed(list(enumerate(axes))):
            if unit is not None and port.is_unit(unit):
                return cls(axis, unit, *port.alignment(multiples(axis), unit), axes)
        return cls(None, None, 1, 1, axes)
