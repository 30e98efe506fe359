"""Adding slices at indices."""

from __future__ import annotations

from typing import Any

from ext.autodiff.rules import backward
from ext.dispatch.declare import extension
from ext.dispatch.tensor import DenseTensor, DispatchTensor, IntTensor, Like
from ext.errors import DTypeError, ShapeError
from ext.kernels.sizing import running_dtype
from ext.lang.pointwise import broadcast_shapes
from ext.ops import checks
from ext.ops.bounds import in_range
from ext.ops.conversion import astype
from ext.ops.creation import arange
from ext.ops.gathering import across, around, put, slices, take_checked
from ext.ops.manipulation import broadcast_to, reshape
from ext.ops.primitives import Primitives
from ext.ops.reduce_paths import is_native
from ext.ops.scans import cumulative_sum
from ext.ops.sorting import argsort, searchsorted


def _by_sorting(index: DispatchTensor, values: DispatchTensor, extent: int) -> DispatchTensor:
    """The sums for each index, as differences of running sums. That is exact for integers, which wrap."""
    order = argsort(index)
    totals = cumulative_sum(take_checked(values, order, 1), axis=1, dtype=values.dtype, include_initial=True)
    ends = take_checked(totals, searchsorted(take_checked(index, order, 0), arange(extent + 1, device=index.device)), 1)
    return ends[:, 1:] - ends[:, :-1]


@extension(autodiff=True, name="ext")
class _Scattering:
    @staticmethod
    def index_add(x: DenseTensor, indices: IntTensor, values: DenseTensor, /, axis: int = 0) -> DenseTensor:
        """A copy of `x`, with `values` added to the slices at `indices` along an axis. Repeated indices add up.

        `values` broadcasts to the shape of `take(x, indices, axis)`. A GPU adds floats in no fixed order.

        >>> ext.index_add(ext.zeros(3), ext.asarray([2, 0, 2]), ext.ones(3)).tolist()
        [1.0, 0.0, 2.0]
        """
        at = checks.axis_of("index_add", axis, x.ndim)
        shape = (*x.shape[:at], *indices.shape, *x.shape[at + 1 :])
        if broadcast_shapes("index_add", [values.shape, shape]) != shape:
            raise ShapeError(f"index_add: values of shape {values.shape} do not fit slices of shape {shape}")
        if (
            x.kind == "bool"
            or (values.kind == "float" and x.kind == "int")
            or values.dtype.is_complex > x.dtype.is_complex
        ):
            raise DTypeError(f"index_add: {values.dtype} cannot be added to {x.dtype}; convert one with ext.astype")
        (outer, extent, inner), wide = around(x.shape, at), x.dtype if x.dtype.is_complex else running_dtype(x.dtype)
        index = reshape(in_range(indices, extent, "index_add", True), -1)
        added = reshape(broadcast_to(astype(values, wide, copy=False), shape), (outer, index.size, inner))
        total = reshape(astype(x, wide), (outer, extent, inner))
        atomic = not is_native(Primitives.scatter_add, x) and (wide.bits == 32 or x.device.properties.atomics_64)
        if x.kind == "float" or atomic:
            put(total, added, across(index, outer, inner), adds=True)
        else:
            total = total + _by_sorting(index, added, extent)
        return astype(reshape(total, x.shape), x.dtype, copy=False)


index_add = _Scattering.index_add


@backward(index_add)
def _index_add_backward(
    grad: DispatchTensor, x: Like, indices: DispatchTensor, axis: int, needs: frozenset[str]
) -> dict[str, Any]:
    return {"x": grad, "values": slices(grad, indices, axis % x.ndim, "index_add") if "values" in needs else None}
