"""The tile product: the loops over the summed axes, and their staging."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TypeAlias

from ext import dtypes
from ext.compiler import Node
from ext.dtypes import DType
from ext.lang.frontend.context import current, error
from ext.lang.threads import groups
from ext.tiles import exchange, rings
from ext.tiles.box import Box, counting, index
from ext.tiles.fragments import StreamedSums
from ext.tiles.matrix_units import MatrixSums
from ext.tiles.sources import Copy, Source, Stage, Staged, Window
from ext.tiles.sums import DotSums, OuterSums
from ext.tiles.tile import Tile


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
    if found := staged is not None and rings.multiply(box, (a, b), over, result, dtype):
        return found
    if streamed := staged is None and StreamedSums.if_possible(box, a, b, over, result, dtype):
        _walk(box, (a, b), over, None, streamed.add)
        return Tile._make((result, tuple(exchange.across("add", streamed.finish(result), box.parallel(over)))))
    if units := staged is not None and MatrixSums.if_possible(box, a, b, over, dtype, staged):
        orders = [factor.axes for factor in (a, b)]
        _walk(box, (a, b), over, _Staging(box, orders, units.dtype, units.add), units.add)
        return units.finish(result)
    # A thread's sums are vectors along the result's last axis, so a stage lies that way too.
    orders = [tuple(sorted(factor.axes, key=lambda axis: axis == result.along)) for factor in (a, b)]
    if current().properties.kind == "cpu":  # the cache serves a factor that already does
        orders = [() if factor.axes[-1] == result.along else order for factor, order in zip((a, b), orders)]
    dots = staged is None and a.axes[-1] == b.axes[-1] and a.axes[-1] in over
    sums = (DotSums if dots else OuterSums)(box, result, over, wide)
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
        ahead = current().properties.kind == "gpu"
        spare = int(ahead and stages > 1)
        copies = {
            position: (stage := Stage(first, order, self._dtype, 1 + spare), Copy(factor, stage))
            for position, (factor, order) in enumerate(zip(factors, self._orders))
            if order and isinstance(factor, Window)
        }

        def compute(step: Box, copy: Node) -> None:
            body(step, [Staged(copies[n][0]._over(step, copy)) if n in copies else f for n, f in enumerate(factors)])

        movers, count = [mover for _, mover in copies.values()], box.turns(over)
        if not (ahead and all(mover.fits_registers for mover in movers)):
            with counting(count) as turn:
                step = box.descend(over, turn)
                groups.barrier()
                for mover in movers:
                    mover.whole(step, index(0))
                groups.barrier()
                compute(step, index(0))
            return
        # While one copy is multiplied, the next step's reads are under way. What is read after the last is not used.
        groups.barrier()
        for mover in movers:
            mover.whole(first, index(0))
        with counting(count) as turn:
            groups.barrier()
            following = box.descend(over, turn + 1)
            fetched = [mover.fetch(following) for mover in movers]
            compute(box.descend(over, turn), turn & spare)
            if not spare:
                groups.barrier()
            for mover, vectors in zip(movers, fetched):
                mover.commit(following, turn + 1 & spare, vectors)
