"""The innermost work of a tile product without matrix units: running sums in each thread's registers."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterable, Sequence
from typing import Any

from ext.compiler import Node, build
from ext.compiler.build import apply, cast, get, pick
from ext.dtypes import DType
from ext.lang.frontend.context import current
from ext.tiles.box import Box
from ext.tiles.runs import Run, spread
from ext.tiles.sources import Source, Window
from ext.tiles.tile import Holding, Position, Tile


def _multiply_add(a: Node, b: Node, total: Node | None) -> Node:
    return a * b if total is None else apply("fma", a, b, total) if a.dtype.is_float else a * b + total


class _Sums:
    """A thread's running sums, for the part of the result that it holds."""

    def __init__(self, top: Box, result: Holding, over: Sequence[str], dtype: DType) -> None:
        self.result, self.over, self.dtype = result, over, dtype
        self.corners = {axis: top.corner(axis) for axis in result.axes}

    def holding(self, leaf: Box, axes: Sequence[str]) -> Holding:
        """What this thread takes of a factor in one finest part of the summed axes."""
        own = leaf.holding(self.over, "a product")
        shares = dict(zip((*self.result.axes, *own.axes), (*self.result.shares, *own.shares)))
        return Holding(tuple(axes), tuple(shares[axis] for axis in axes))

    def read(self, leaf: Box, factor: Source, position: Position, width: int) -> Run:
        """A vector of a factor. Only the summed axes need a mask: what else lies beyond the edges is never stored."""
        at = leaf.at({**leaf.origin, **self.corners}, {axis: position[axis] for axis in factor.axes})
        along = factor.axes[-1]
        return factor.read(at, along, width, leaf.inside({axis: at[axis] for axis in self.over}, along, width))


class OuterSums(_Sums):
    """Vectors along the result's last axis, to which each summed coordinate adds an outer product."""

    def __init__(self, top: Box, result: Holding, over: Sequence[str], dtype: DType) -> None:
        super().__init__(top, result, over, dtype)
        self._totals = [build.emit("var", dtype=dtype, width=result.width) for _ in result.numbering]

    def add(self, leaf: Box, factors: Sequence[Source]) -> None:
        def tile(factor: Source) -> Tile:
            own = self.holding(leaf, factor.axes)
            return Tile._of(own, lambda at: spread(self.read(leaf, factor, at, own.width).value(self.dtype), own.width))

        a, b = map(tile, factors)
        along, width, totals = self.result.along, self.result.width, list(map(get, self._totals))
        for inner in self.holding(leaf, self.over).elements():
            for place, position in enumerate(self.result.positions()):
                at = {**position, **inner}
                totals[place] = _multiply_add(a._at(at, along, width), b._at(at, along, width), totals[place])
        for variable, total in zip(self._totals, totals):
            build.assign(variable, total)

    def finish(self) -> list[Node]:
        return list(map(get, self._totals))


class DotSums(_Sums):
    """For factors that both lie along a summed axis: each element is a dot product, in lanes that are added last."""

    def __init__(self, top: Box, result: Holding, over: Sequence[str], dtype: DType) -> None:
        super().__init__(top, result, over, dtype)
        properties = current().properties
        self._lanes = properties.vector_bytes // dtype.itemsize if properties.kind == "cpu" else 1
        self._totals = [build.emit("var", dtype=dtype, width=self._lanes) for _ in result.elements()]

    def add(self, leaf: Box, factors: Sequence[Source]) -> None:
        along = factors[0].axes[-1]
        summed = self.holding(leaf, sorted(self.over, key=lambda axis: axis == along))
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
            dot = _Dot(pairs[0][coded], width, self._lanes, self.dtype, uses=len(pairs) // len(runs[coded]))
            totals = [dot.add(pair[1 - coded], pair[coded], total) for pair, total in zip(pairs, totals)]
        for variable, total in zip(self._totals, totals):
            build.assign(variable, total)

    def _prefetch(self, leaf: Box, factor: Source, position: Position) -> None:
        """A CPU takes groups in order, and its own prefetcher does not follow several short rows into the next."""
        level = leaf.plan.levels[0]
        if self._lanes > 1 and isinstance(factor, Window) and level.kind == "groups" and level.sizes:
            axis, size = level.sizes[-1]
            if axis in factor.axes and axis not in self.over:
                ahead = {name: position[name] + size * (name == axis) for name in factor.axes}
                factor.prefetch(leaf.at({**leaf.origin, **self.corners}, ahead))

    def finish(self) -> list[Node]:
        sums, width = [build.reduce("add", get(total)) for total in self._totals], self.result.width
        return [build.pack(sums[start : start + width]) for start in range(0, len(sums), width)]


class _Dot:
    """Dot products of runs with others like `sample`, each of which meets `uses` of them, in pieces of `lanes`."""

    def __init__(self, sample: Run, width: int, lanes: int, dtype: DType, uses: int) -> None:
        self._width, self._lanes, self._dtype = width, lanes, dtype
        codes, order = sample.codes, list(range(width))
        if codes.op == "pick" and sorted(codes.attr) == order:  # any order will do, so take the decoder's own
            order.sort(key=codes.attr.__getitem__)
        self._pieces = [order[start : start + lanes] for start in range(0, width, lanes)]
        # A scale that many pieces share multiplies their sum once, unless scaled values serve enough other sums.
        self._factored = sample.scale is not None and len(self._pieces) // len(self._blocks(sample.scale)) > uses
        self._values = functools.cache(self._values_of)

    def _take(self, vector: Node, piece: list[int]) -> Node:
        """What stands for a piece's values. One that is too short for the sums is padded with zeros."""
        found = cast(pick(vector, (k * vector.width // self._width for k in piece)), self._dtype)
        if len(piece) == self._lanes:
            return found
        zero = build.const(0, self._dtype)
        return build.pack([build.lane(found, k) if k < len(piece) else zero for k in range(self._lanes)])

    def _blocks(self, level: Node) -> list[list[int]]:
        """The numbers of the pieces, in blocks that have the same part of a scale or an offset in each lane."""
        keys = [[k * level.width // self._width for k in piece] for piece in self._pieces]
        return [list(block) for _, block in itertools.groupby(range(len(keys)), keys.__getitem__)]

    def _values_of(self, run: Run) -> list[Node]:
        def piece(own: list[int]) -> Run:
            scale, offsets = run.scale and self._take(run.scale, own), (self._take(each, own) for each in run.offsets)
            return Run(self._take(run.codes, own), factor=run.factor, scale=scale, offsets=tuple(offsets))

        return [piece(own).value(self._dtype) for own in self._pieces]

    def add(self, x: Run, w: Run, total: Node) -> Node:
        xs, ws = self._values(x), self._values(Run(w.codes) if self._factored else w)

        def summed(block: Iterable[int], start: Node | None) -> Any:
            return functools.reduce(lambda so_far, k: _multiply_add(xs[k], ws[k], so_far), block, start)

        if not (self._factored and w.scale):
            return cast(summed(range(len(xs)), total), self._dtype)
        for block in self._blocks(w.scale):
            total = _multiply_add(summed(block, None) * w.factor, self._take(w.scale, self._pieces[block[0]]), total)
        for offset in w.offsets:
            for block in self._blocks(offset):
                together = functools.reduce(Node.__add__, (xs[k] for k in block))
                total = _multiply_add(together, self._take(offset, self._pieces[block[0]]), total)
        return total
