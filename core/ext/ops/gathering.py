"""Ops that read, write or add at tensors of indices."""

from __future__ import annotations

import math
from typing import Any

from ext.autodiff import views
from ext.autodiff.graph import attach
from ext.dispatch import memory
from ext.dispatch.declare import extension, implements
from ext.dispatch.quantized import PackedTensor, cuts_rows
from ext.dispatch.table import KERNELS
from ext.dispatch.tensor import DenseTensor, DispatchTensor, IntTensor, QuantizedTensor
from ext.errors import ShapeError
from ext.kernels.gather import gather
from ext.kernels.scatter import scatter
from ext.lang.pointwise import broadcast_shapes
from ext.ops import checks
from ext.ops.bounds import checking, in_range
from ext.ops.creation import empty, full
from ext.ops.manipulation import broadcast_to, reshape
from ext.ops.primitives import Primitives
from ext.ops.reduce_paths import is_native


@implements(Primitives.gather, KERNELS)
def _gather(x: DispatchTensor, index: DispatchTensor) -> DispatchTensor:
    gather(x, index, out := empty(index.shape, dtype=x.dtype, device=x.device))
    return out


implements(Primitives.scatter, KERNELS)(lambda target, index, values: scatter(target, index, values, False))
implements(Primitives.scatter_add, KERNELS)(lambda target, index, values: scatter(target, index, values, True))


def around(shape: tuple[int, ...], axis: int) -> tuple[int, int, int]:
    """A shape collapsed to [outer, n, inner] around one axis."""
    return math.prod(shape[:axis]), shape[axis], math.prod(shape[axis + 1 :])


@extension(autodiff=True, name="ext")
class _Gathering:
    @staticmethod
    def pick(x: DenseTensor, index: IntTensor) -> DenseTensor:
        """The gather primitive, with a gradient."""
        return Primitives.gather(x, index) if index.size else empty(index.shape, dtype=x.dtype, device=x.device)

    @staticmethod
    def pick_checking(x: DenseTensor, index: IntTensor, subject: str) -> DenseTensor:
        """`pick` at indices that are not checked yet, and that broadcast to `x` on the other axes."""
        valid = in_range(index, x.shape[1], subject, True)
        return _Gathering.pick(x, broadcast_to(valid, (x.shape[0], index.shape[1], x.shape[2])))

    @staticmethod
    def take(
        x: DenseTensor | QuantizedTensor, indices: IntTensor, /, axis: int | None = None
    ) -> DenseTensor | QuantizedTensor:
        """The slices of `x` at `indices` along an axis, which may be left out if there is only one.

        >>> ext.take(ext.asarray([10, 20, 30]), ext.asarray([2, 0])).tolist()
        [30, 10]
        """
        if axis is None and x.ndim != 1:
            raise ShapeError(f"take: a tensor of shape {x.shape} needs an axis")
        at = checks.axis_of("take", axis or 0, x.ndim)
        if not isinstance(x, PackedTensor):
            return _Gathering.slices(x, indices, at, "take")
        if at == x.ndim - 1:
            raise cuts_rows("take")
        return x.rows(lambda part: _Gathering.slices(part, indices, at, "take"))

    @staticmethod
    def slices(x: DenseTensor, indices: IntTensor, axis: int, subject: str) -> DenseTensor:
        """`take`, with errors reported under another op's name."""
        found = _Gathering.pick_checking(
            reshape(x, around(x.shape, axis)), reshape(indices, (1, indices.size, 1)), subject
        )
        return reshape(found, (*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :]))

    @staticmethod
    def take_along_axis(x: DenseTensor, indices: IntTensor, /, axis: int = -1) -> DenseTensor:
        """Gather along an axis: each index replaces that coordinate of its own position, as in NumPy.

        >>> ext.take_along_axis(ext.asarray([[1, 2], [3, 4]]), ext.asarray([[1], [0]]), axis=1).tolist()
        [[2], [3]]
        """
        at = checks.axis_of("take_along_axis", axis, x.ndim)
        if indices.ndim != x.ndim:
            raise ShapeError(f"take_along_axis: shapes {x.shape} and {indices.shape} differ in their number of axes")
        rest = broadcast_shapes("take_along_axis", [(*s[:at], 1, *s[at + 1 :]) for s in (x.shape, indices.shape)])
        wide = [broadcast_to(each, (*rest[:at], each.shape[at], *rest[at + 1 :])) for each in (x, indices)]
        source, index = (reshape(each, around(each.shape, at)) for each in wide)
        return reshape(_Gathering.pick_checking(source, index, "take_along_axis"), wide[1].shape)


pick = _Gathering.pick
slices = _Gathering.slices
take = _Gathering.take
take_along_axis = _Gathering.take_along_axis


@implements(_Gathering.pick_checking, KERNELS)
def _pick_checking(x: DispatchTensor, index: DispatchTensor, subject: str) -> Any:
    """One kernel checks and gathers."""
    shape = (x.shape[0], index.shape[1], x.shape[2])
    if not all(shape) or is_native(Primitives.gather, x):
        return NotImplemented
    out = empty(shape, dtype=x.dtype, device=x.device)
    with checking(subject, index, x.shape[1], True) as check:
        gather(x, broadcast_to(index, shape), out, check)
    return out


def put(
    target: DispatchTensor,
    values: Any,
    index: DispatchTensor | None = None,
    last: DispatchTensor | None = None,
    adds: bool = False,
) -> None:
    """Write or add to an untracked tensor: all of it, or at an index as `scatter` does.

    For each value along the middle axis, `last` gives the last one with the same destination. Each is replaced by that
    one, so the order of the device's writes does not matter.
    """
    if index is None:
        Primitives.assign(target, target + values if adds else values)
    elif index.size and adds:
        for part in range(1 + target.dtype.is_complex):
            into, source = (memory.component(x, part) if target.dtype.is_complex else x for x in (target, values))
            Primitives.scatter_add(into, index, source)
    elif index.size:
        if not isinstance(values, DispatchTensor):
            values = broadcast_to(full((), values, dtype=target.dtype, device=target.device), index.shape)
        Primitives.scatter(target, index, values if last is None else pick(values, last))


def across(index: DispatchTensor, outer: int, inner: int) -> DispatchTensor:
    """The same indices for every [outer, :, inner]."""
    return broadcast_to(reshape(index, (1, index.size, 1)), (outer, index.size, inner))


def take_checked(x: DispatchTensor, index: DispatchTensor, axis: int) -> DispatchTensor:
    """`take`, for indices that are known to be in range."""
    outer, _, inner = folded = around(x.shape, axis)
    return reshape(
        pick(reshape(x, folded), across(index, outer, inner)),
        (*x.shape[:axis], *index.shape, *x.shape[axis + 1 :]),
    )


@implements(pick, KERNELS, autodiff=True)
def _tracked_pick(x: DispatchTensor, index: DispatchTensor) -> DispatchTensor:
    parent, place = views.locate(x)
    out = pick(x._plain, index)
    return attach(out, views.Read(parent, out._layout, place, index))
