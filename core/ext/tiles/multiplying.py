"""`Region.multiply`. A matmul that the block compiler cannot take is accumulated per thread, level by level."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TypeAlias

from ext import dtypes
from ext.compiler.build import counting
from ext.dtypes import DType
from ext.lang.frontend.context import current, error
from ext.lang.threads import groups
from ext.tiles.accumulators import DotProducts, OuterProducts
from ext.tiles.box import RegionBox, across, index
from ext.tiles.sources import SharedBuffer, Source, Staged, Window, WindowCopy
from ext.tiles.tile import Tile


def multiply(box: RegionBox, a: Source, b: Source, over: Sequence[str], dtype: DType) -> Tile:
    """Multiply two operands within a box, reducing along `over`."""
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
    result = box.register_layout(free, "a product")
    staged = any(level.stages > 0 for level in box.plan.levels[box.depth :])
    wide = dtypes.widened(dtype) if dtype.is_float else dtype if dtype.bits >= 32 else dtypes.int32
    if current().properties.kind == "gpu" and isinstance(a, Window) and isinstance(b, Window):
        from ext.tiles import blocks  # importing `ext.tiles` does not load the block compiler

        if found := blocks.multiply(box, (a, b), over, result, dtype, wide):
            return found
    # Accumulators are vectors along the result's last axis, so the shared buffer is contiguous along it too.
    orders = [tuple(sorted(factor.axes, key=lambda axis: axis == result.along)) for factor in (a, b)]
    if current().properties.kind == "cpu":  # an operand with that layout is read through the cache
        orders = [() if factor.axes[-1] == result.along else order for factor, order in zip((a, b), orders)]
    dots = not staged and a.axes[-1] == b.axes[-1] and a.axes[-1] in over
    sums = (DotProducts if dots else OuterProducts)(box, result, over, wide)
    _walk(box, (a, b), over, _Staging(box, orders, wide), sums.add)
    return Tile._make((result, tuple(across("add", sums.finish(), box.parallel(over)))))


Step: TypeAlias = Callable[[RegionBox, Sequence[Source]], None]


def _walk(box: RegionBox, factors: Sequence[Source], over: Sequence[str], staging: _Staging | None, add: Step) -> None:
    """Descend the levels on the reduction axes only, and accumulate the product of the innermost parts."""
    if box.depth == len(box.plan.levels):
        return add(box, factors)
    level = box.plan.levels[box.depth]
    if level.kind != "loop":
        return _walk(box.descend(over), factors, over, staging, add)
    if level.stages > 0 and staging:
        return staging.loop(box, factors, over, lambda step, staged: _walk(step, staged, over, None, add))
    if not any(axis in over for axis, _ in level.sizes):
        return _walk(box.descend(over, index(0)), factors, over, staging, add)
    with counting(box.trip_count(over)) as iteration:
        _walk(box.descend(over, iteration), factors, over, staging, add)


class _Staging:
    """A loop that stages its operands in shared memory. `orders` holds each staged operand's axes."""

    def __init__(self, top: RegionBox, orders: Sequence[Sequence[str]], dtype: DType) -> None:
        self._top, self._orders, self._dtype = top, orders, dtype

    def loop(self, box: RegionBox, factors: Sequence[Source], over: Sequence[str], body: Step) -> None:
        first = box.descend(over, index(0))
        for order in self._orders:
            for axis in order:
                if axis not in over and first.size(axis, "staging") != self._top.size(axis, "staging"):
                    raise error(f"a loop with stages must come before any level that cuts {axis!r} again")
        copies = {
            position: (stage := SharedBuffer(first, order, self._dtype), WindowCopy(factor, stage))
            for position, (factor, order) in enumerate(zip(factors, self._orders))
            if order and isinstance(factor, Window)
        }
        with counting(box.trip_count(over)) as iteration:
            step = box.descend(over, iteration)
            groups.barrier()
            for _, copy in copies.values():
                copy.whole(step)
            groups.barrier()
            body(step, [Staged(copies[n][0]._over(step)) if n in copies else f for n, f in enumerate(factors)])
