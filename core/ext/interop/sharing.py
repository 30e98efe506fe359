"""Sharing memory by address, for DLPack and the array interfaces."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from ext.backend import lookup
from ext.backend.device import Device
from ext.backend.layout import Layout
from ext.dispatch import watching
from ext.dispatch.memory import Borrowed, ReadOnly
from ext.dispatch.tensor import DispatchTensor
from ext.dtypes import DType
from ext.errors import BackendUnavailable, NotShareable, Unsupported

HOST, CUDA, ROCM = 1, 2, 10  # DLPack's device types
_ON_HOST = (HOST, 3, 11)  # and its pinned memory
_BACKENDS = {CUDA: "cuda", 13: "cuda", ROCM: "rocm"}


class Memory(NamedTuple):
    """Another library's array. Its strides count elements."""

    address: int
    shape: tuple[int, ...]
    strides: tuple[int, ...] | None
    dtype: DType
    read_only: bool
    owner: Any


def device_for(place: Sequence[int]) -> Device | None:
    """The device that can use memory of DLPack's (type, index); None if there is no backend for that type."""
    kind, index = map(int, place)
    if kind in _BACKENDS:
        return lookup.device(f"{_BACKENDS[kind]}:{index}")
    if kind not in _ON_HOST:
        return None
    if os.environ.get("EXT_DEVICE", "").partition(":")[0] == "ndarray":
        return lookup.device("ndarray")
    try:
        return lookup.device("cpu")
    except BackendUnavailable:
        return lookup.device("ndarray")


def reaches(device: Device, place: Sequence[int]) -> bool:
    """Whether a device can directly use memory of DLPack's (type, index)."""
    return device.engine.dlpack_device == ((HOST, 0) if place[0] in _ON_HOST else tuple(place))


def is_lazy(array: Any) -> bool:
    """Whether this is a PyTorch tensor with a flag that its memory does not show: conjugated, negated or all zeros."""
    return hasattr(array, "resolve_neg") and bool(array.is_neg() or array.is_conj() or array._is_zerotensor())


def resolved(array: Any) -> Any:
    """Another library's array; or a copy of it, if its memory does not hold its values."""
    return array.clone() if is_lazy(array) else array


class _Lease:
    """Holds another library's array until the work that was queued on it is done."""

    def __init__(self, device: Device, owner: Any) -> None:
        self._engine, self._device, self._owner = device.engine, device, owner

    def __del__(self, exiting: Callable[[], bool] = sys.is_finalizing) -> None:
        if not exiting() and self._device.engine is self._engine:  # at exit, the engine's modules may be gone
            self._engine.synchronize()


def borrow(memory: Memory, device: Device) -> DispatchTensor:
    """A tensor over memory that the device can reach."""
    size, layout = memory.dtype.itemsize, Layout.of(memory.shape, memory.dtype, memory.strides)
    if memory.dtype not in device.properties.dtypes:
        raise Unsupported(f"{device} has no {memory.dtype}; convert the data first, or use another device")
    if memory.address % size:
        raise NotShareable(f"this {memory.dtype} array does not start at a multiple of {size} bytes; copy it first")
    start = (memory.address + layout.start * size) // 16 * 16
    span = range(start, max(memory.address + layout.end * size, start + 1))
    owner = memory.owner if device.engine.stream() is None else _Lease(device, memory.owner)
    storage = (ReadOnly if memory.read_only else Borrowed)(device, span, owner)
    return DispatchTensor(
        device, storage, Layout.of(memory.shape, memory.dtype, layout.strides, (memory.address - start) // size)
    )


def lend(x: DispatchTensor) -> Memory:
    """A tensor's address and layout, for another library."""
    if x.kind == "quantized":
        raise NotShareable("a quantized tensor has several parts; share its .parts, or call ext.quant.dequantize")
    if x.tracked:
        raise NotShareable("a tracked tensor would lose its gradient in another library; share x.detach()")
    engine = x.device.engine
    if engine.dlpack_device is None:
        raise NotShareable(f"no other library can reach the memory of {x.device}; copy it with .numpy() or .to(...)")
    watching.tell("reading", x)
    if x.device._check:
        x.device._check()
    address = engine.address(x._storage.buffer) + x._layout.offset * x.dtype.itemsize
    return Memory(address, x.shape, x.strides, x.dtype, isinstance(x._storage, ReadOnly), x._storage)
