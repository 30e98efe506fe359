"""The inner loop of a matmul without tensor cores: accumulators in each thread's registers."""

from __future__ import annotations

from collections.abc import Sequence

from ext.compiler import Node, build
from ext.compiler.build import get
from ext.compiler.runs import Dots, Run, multiply_add, spread
from ext.dtypes import DType
from ext.lang.frontend.context import current
from ext.tiles.box import Position, RegionBox, RegisterLayout
from ext.tiles.sources import Source, Window
from ext.tiles.tile import Tile


class _Accumulators:
    """A thread's accumulators, for its part of the result."""

    def __init__(self, top: RegionBox, result: RegisterLayout, over: Sequence[str], dtype: DType) -> None:
        self.result, self.over, self.dtype = result, over, dtype
        self.corners = {axis: top.corner(axis) for axis in result.axes}

    def register_layout(self, leaf: RegionBox, axes: Sequence[str]) -> RegisterLayout:
        """The register layout of an operand, within one innermost part of the reduction axes."""
        own = leaf.register_layout(self.over, "a product")
        shares = dict(zip((*self.result.axes, *own.axes), (*self.result.shares, *own.shares)))
        return RegisterLayout(tuple(axes), tuple(shares[axis] for axis in axes))

    def read(self, leaf: RegionBox, factor: Source, position: Position, width: int) -> Run:
        """Load a vector of an operand. Only the reduction axes need a mask, since other padding is never stored."""
        at = leaf.at({**leaf.origin, **self.corners}, {axis: position[axis] for axis in factor.axes})
        along = factor.axes[-1]
        return factor.read(at, along, width, leaf.inside({axis: at[axis] for axis in self.over}, along, width))


class OuterProducts(_Accumulators):
    """Accumulates one outer product for each k, in vectors along the result's last axis."""

    def __init__(self, top: RegionBox, result: RegisterLayout, over: Sequence[str], dtype: DType) -> None:
        super().__init__(top, result, over, dtype)
        self._totals = [build.emit("var", dtype=dtype, width=result.width) for _ in result.numbering]

    def add(self, leaf: RegionBox, factors: Sequence[Source]) -> None:
        def tile(factor: Source) -> Tile:
            own = self.register_layout(leaf, factor.axes)
            return Tile._of(own, lambda at: spread(self.read(leaf, factor, at, own.width).value(self.dtype), own.width))

        a, b = map(tile, factors)
        along, width, totals = self.result.along, self.result.width, list(map(get, self._totals))
        for inner in self.register_layout(leaf, self.over).elements():
            for place, position in enumerate(self.result.positions()):
                at = {**position, **inner}
                totals[place] = multiply_add(a._at(at, along, width), b._at(at, along, width), totals[place])
        for variable, total in zip(self._totals, totals):
            build.assign(variable, total)

    def finish(self) -> list[Node]:
        return list(map(get, self._totals))


class DotProducts(_Accumulators):
    """For operands that are both contiguous along k. Each element is a dot product, whose lanes are added last."""

    def __init__(self, top: RegionBox, result: RegisterLayout, over: Sequence[str], dtype: DType) -> None:
        super().__init__(top, result, over, dtype)
        properties = current().properties
        self._lanes = properties.vector_bytes // dtype.itemsize if properties.kind == "cpu" else 1
        self._totals = [build.emit("var", dtype=dtype, width=self._lanes) for _ in result.elements()]

    def add(self, leaf: RegionBox, factors: Sequence[Source]) -> None:
        along = factors[0].axes[-1]
        summed = self.register_layout(leaf, sorted(self.over, key=lambda axis: axis == along))
        totals, width = list(map(get, self._totals)), summed.width
        for inner in summed.positions():
            runs: list[dict[tuple[int, ...], Run]] = [{}, {}]
            pairs = []
            for position in self.result.elements():
                at = {**position, **inner}
                keys = [tuple(at[axis] for axis in factor.axes) for factor in factors]
                for factor, found, key in zip(factors, runs, keys):
                    if key not in found:
                        found[key] = self.read(leaf, factor, at, width)
                        self._prefetch(leaf, factor, at)
                pairs.append([found[key] for found, key in zip(runs, keys)])
            coded = int(pairs[0][0].scale is None)
            dot = Dots(pairs[0][coded], width, self._lanes, self.dtype, uses=len(pairs) // len(runs[coded]))
            totals = [dot.add(pair[1 - coded], pair[coded], total) for pair, total in zip(pairs, totals)]
        for variable, total in zip(self._totals, totals):
            build.assign(variable, total)

    def _prefetch(self, leaf: RegionBox, factor: Source, position: Position) -> None:
        """A CPU runs groups in order, but its hardware prefetcher does not follow short rows into the next group."""
        level = leaf.plan.levels[0]
        if self._lanes > 1 and isinstance(factor, Window) and level.kind == "groups" and level.sizes:
            axis, size = level.sizes[-1]
            if axis in factor.axes and axis not in self.over:
                ahead = {name: position[name] + size * (name == axis) for name in factor.axes}
                factor.prefetch(leaf.at({**leaf.origin, **self.corners}, ahead))

    def finish(self) -> list[Node]:
        sums, width = [build.reduce("add", get(total)) for total in self._totals], self.result.width
        return [build.pack(sums[start : start + width]) for start in range(0, len(sums), width)]
