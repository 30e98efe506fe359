"""Ops that shift elements round, or repeat them."""

from __future__ import annotations

from ext.dispatch.declare import extension
from ext.dispatch.tensor import DenseTensor
from ext.errors import ShapeError
from ext.ops import checks
from ext.ops.manipulation import concat, reshape, window


@extension(autodiff=True, name="ext")
class _Repeating:
    @staticmethod
    def roll(
        x: DenseTensor, /, shift: int | tuple[int, ...], *, axis: int | tuple[int, ...] | None = None
    ) -> DenseTensor:
        """Shift elements along some axes, or the flattened tensor. Those that leave one end come in at the other."""
        shifts = checks.integers("roll", "shift", shift)
        axes = (0,) * len(shifts) if axis is None else checks.integers("roll", "axis", axis)
        if len(shifts) not in (1, len(axes)):
            raise ShapeError(f"roll: shift={shift} and axis={axis} differ in length")
        rolled = reshape(x, -1) if axis is None else x
        for own, given in zip(shifts * len(axes), axes):
            at = checks.axis_of("roll", given, rolled.ndim)
            n, whole = rolled.shape[at], [range(extent) for extent in rolled.shape]
            cut = n - own % max(n, 1)
            parts = (window(rolled, (*whole[:at], part, *whole[at + 1 :])) for part in (range(cut, n), range(cut)))
            rolled = concat(list(parts), axis=at)
        return reshape(rolled, x.shape)


roll = _Repeating.roll
