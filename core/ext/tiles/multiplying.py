"""The tile product: the loops over the summed axes, their staging, and the sums in each thread's registers."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import TypeAlias

from ext import dtypes
from ext.compiler import Node, build
from ext.compiler.build import apply, cast, get, pick
from ext.dtypes import DType
from ext.lang import threads
from ext.lang.context import current, error
from ext.tiles import exchange
from ext.tiles.box import Box, counting, index
from ext.tiles.matrix_units import MatrixSums
from ext.tiles.runs import Run, part_of, spread
from ext.tiles.sources import Copy, Stage, Staged, Window
from ext.tiles.tile import Holding, Position, Tile

Source: TypeAlias = Window | Staged


def multiply(box: Box, a: Source, b: Source, over: Sequence[str], dtype: DType) -> Tile:
    """The product of two factors within a box, summed along `over`."""
    for axis in over:
        if axis not in a.axes or axis not in b.axes:
            raise error(f"both factors need the summed axis {axis!r}; they have {a.axes} and {b.axes}")
    if (
        dtype is dtypes.bool
        or dtype.is_complex
        or (dtype.is_integer and not (a.dtype.is_integer and b.dtype.is_integer))
    ):
        raise error(f"{a.dtype} and {b.dtype} cannot be multiplied as {dtype}")
    free = [axis for axis in dict.fromkeys((*a.axes, *b.axes)) if axis not in over]
    result = box.holding(free, "a product")
    levels = box.plan.levels
    staged = next((n for n in range(box.depth, len(levels)) if levels[n].stages > 0), None)
    wide = dtypes.widened(dtype) if dtype.is_float else dtype if dtype.bits >= 32 else dtypes.int32
    if units := staged is not None and MatrixSums.if_possible(box, a, b, over, dtype, staged):
        orders = [factor.axes for factor in (a, b)]
        _walk(box, (a, b), over, _Staging(box, orders, units.dtype, units.add), units.add)
        return units.finish(result)
    # A thread's sums are vectors along the result's last axis, so a stage lies that way too.
    orders = [tuple(sorted(factor.axes, key=lambda axis: axis == result.along)) for factor in (a, b)]
    if current().properties.kind == "cpu":  # the cache serves a factor that already does
        orders = [() if factor.axes[-1] == result.along else order for factor, order in zip((a, b), orders)]
    dots = staged is None and a.axes[-1] == b.axes[-1] and a.axes[-1] in over
    sums = (_DotSums if dots else _OuterSums)(box, result, over, wide)
    _walk(box, (a, b), over, _Staging(box, orders, wide, None), sums.add)
    return Tile._make((result, tuple(exchange.across("add", sums.finish(), box.parallel(over)))))


Step: TypeAlias = Callable[[Box, Sequence[Source]], None]


def _walk(box: Box, factors: Sequence[Source], over: Sequence[str], staging: _Staging | None, add: Step) -> None:
    """Go down the levels on the summed axes alone, and add the product of the finest parts."""
    if box.depth == len(box.plan.levels):
        return add(box, factors)
    level = box.plan.levels[box.depth]
    if level.kind != "loop":
        return _walk(box.descend(over), factors, over, staging, add)
    if level.stages > 0 and staging:
        inner: Step = staging.inner or (lambda step, staged: _walk(step, staged, over, None, add))
        return staging.loop(box, factors, over, level.stages, inner)
    if not any(axis in over for axis, _ in level.sizes):
        return _walk(box.descend(over, index(0)), factors, over, staging, add)
    with counting(box.turns(over)) as turn:
        _walk(box.descend(over, turn), factors, over, staging, add)


class _Staging:
    """A loop whose steps read their factors from shared memory. `orders` holds each stage's axes, or none."""

    def __init__(self, top: Box, orders: Sequence[Sequence[str]], dtype: DType, inner: Step | None) -> None:
        self._top, self._orders, self._dtype, self.inner = top, orders, dtype, inner

    def loop(self, box: Box, factors: Sequence[Source], over: Sequence[str], stages: int, body: Step) -> None:
        first = box.descend(over, index(0))
        for order in self._orders:
            for axis in order:
                if axis not in over and first.size(axis, "staging") != self._top.size(axis, "staging"):
                    raise error(f"a loop with stages must come before any level that cuts {axis!r} again")
        ahead = stages > 1 and current().properties.kind == "gpu"
        copies = {
            position: (stage := Stage(first, order, self._dtype, 1 + ahead), Copy(factor, stage))
            for position, (factor, order) in enumerate(zip(factors, self._orders))
            if order and isinstance(factor, Window)
        }

        def compute(step: Box, copy: Node) -> None:
            body(step, [Staged(copies[n][0]._over(step, copy)) if n in copies else f for n, f in enumerate(factors)])

        movers, count = [mover for _, mover in copies.values()], box.turns(over)
        if not (ahead and all(mover.fits_registers for mover in movers)):
            with counting(count) as turn:
                step = box.descend(over, turn)
                threads.barrier()
                for mover in movers:
                    mover.whole(step, index(0))
                threads.barrier()
                compute(step, index(0))
            return
        # While one copy is multiplied, the next step's reads are under way. What is read after the last is not used.
        threads.barrier()
        for mover in movers:
            mover.whole(first, index(0))
        with counting(count) as turn:
            threads.barrier()
            following = box.descend(over, turn + 1)
            fetched = [mover.fetch(following) for mover in movers]
            compute(box.descend(over, turn), turn & 1)
            for mover, vectors in zip(movers, fetched):
                mover.commit(following, turn + 1 & 1, vectors)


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


class _OuterSums(_Sums):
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


class _DotSums(_Sums):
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
                pairs.append([found[key] for found, key in zip(runs, keys)])
            coded = int(pairs[0][0].scale is None)
            pieces = functools.cache(functools.partial(self._pieces, width))
            for place, pair in enumerate(pairs):
                uses = len(pairs) // len(runs[coded])
                totals[place] = self._dot(pieces, pair[1 - coded], pair[coded], width, uses, totals[place])
        for variable, total in zip(self._totals, totals):
            build.assign(variable, total)

    def _pieces(self, width: int, run: Run) -> list[Node]:
        """A run's values, in vectors as wide as the sums. A run that is too short for one is padded with zeros."""
        value = spread(run.value(self.dtype), width)
        if width < self._lanes:
            zeros = [build.const(0, self.dtype)] * (self._lanes - width)
            return [build.pack([*(build.lane(value, k) for k in range(width)), *zeros])]
        return [pick(value, range(start, start + self._lanes)) for start in range(0, width, self._lanes)]

    def _dot(self, pieces: Callable[[Run], list[Node]], x: Run, w: Run, width: int, uses: int, total: Node) -> Node:
        """A scale that many values share multiplies their sum once, unless scaled values serve enough other sums."""
        xs = pieces(x)
        block = width // w.scale.width // self._lanes if w.scale else 0
        if not w.scale or block <= uses:
            return functools.reduce(lambda so_far, pair: _multiply_add(*pair, so_far), zip(xs, pieces(w)), total)
        codes = pieces(Run(w.codes))
        for start in range(0, len(xs), block):
            part: Node | None = None
            for k in range(start, start + block):
                part = _multiply_add(xs[k], codes[k], part)
            assert part
            scale = cast(build.lane(w.scale, start // block), self.dtype)
            total = _multiply_add(part * w.factor, scale, total)
        if w.offset:
            block = max(width // w.offset.width // self._lanes, 1)
            for start in range(0, len(xs), block):
                offset = part_of(w.offset, start * self._lanes, self._lanes, width)
                together = functools.reduce(Node.__add__, xs[start : start + block])
                total = _multiply_add(together, spread(cast(offset, self.dtype), self._lanes), total)
        return total

    def finish(self) -> list[Node]:
        sums, width = [build.reduce("add", get(total)) for total in self._totals], self.result.width
        return [build.pack(sums[start : start + width]) for start in range(0, len(sums), width)]
