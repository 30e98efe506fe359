"""Helpers for memory-bound kernels: vector widths, accumulator dtypes, allocation and views."""

from __future__ import annotations

from ext import dtypes
from ext import lang as kl
from ext.backend.layout import Layout
from ext.compiler import Properties
from ext.dispatch import memory
from ext.dispatch.tensor import DispatchTensor
from ext.dtypes import DType
from ext.lang.specialise import classify


def power_of_two(least: int) -> int:
    """The least power of two that is at least this."""
    return 1 << max(least - 1, 0).bit_length()


def tile_size(extent: int, most: int, least: int) -> int:
    """The largest power of two in a range that leaves little padding in an axis's last tile."""
    size = min(power_of_two(extent), most)
    while size > least and -extent % size * 8 > extent:
        size //= 2
    return size


def group_threads(properties: Properties) -> int:
    """The size of a GPU's group: a power of two, and at most 256."""
    return min(power_of_two(properties.max_group_size + 1) // 2, 256)


def vector_width(properties: Properties, dtype: DType) -> int:
    """The vector width for streaming along rows: a full SIMD register on a CPU, and 16 bytes on a GPU."""
    itemsize = max(dtype.itemsize, 4) if properties.kind == "cpu" else dtype.itemsize
    return min(max(properties.vector_bytes // itemsize, 1), 64)


def is_aligned(x: DispatchTensor) -> bool:
    """Whether a GPU can move vectors along the last axis with one instruction each."""
    found = classify(x._layout, 0)[0]
    return found.aligned and found.strides[-1] == 1


def running_dtype(dtype: DType) -> DType:
    """The accumulator dtype of a sum or product."""
    return dtypes.widened(dtype) if dtype.is_float or dtype.bits >= 32 else dtypes.int32


def fresh(beside: DispatchTensor, shape: tuple[int, ...], dtype: DType | None = None) -> DispatchTensor:
    """An uninitialised tensor on another's device, by default of its dtype."""
    return memory.allocate(beside.device, Layout.of(shape, dtype or beside.dtype))


def viewed(
    x: DispatchTensor, shape: tuple[int, ...], strides: tuple[int, ...] | None = None, dtype: DType | None = None
) -> DispatchTensor:
    """A view for a kernel's use, from the same first element. Another dtype must have the same size."""
    return DispatchTensor(x.device, x._storage, Layout.of(shape, dtype or x.dtype, strides, x._layout.offset))


@kl.kernel
def _fill(out: kl.Out, value: int) -> None:
    kl.store(out, kl.global_id() * 4, kl.vector(value, width=4))


def clear(x: DispatchTensor, value: int = 0) -> None:
    """Fill a new tensor with one integer."""
    _fill.launch(viewed(x, (x.size,)), value, threads=-(-x.size // 4))
