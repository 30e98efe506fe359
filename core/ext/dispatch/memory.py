"""Making tensors from nothing, from host data, and as views."""

from __future__ import annotations

import gc
import threading
from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from ext import dtypes
from ext.backend.layout import Layout
from ext.backend.opened import Device
from ext.dispatch.tensor import DispatchTensor, Storage
from ext.errors import OutOfMemory, ResourceLimit, Unsupported


class Watcher(Protocol):
    """Is told what a thread does to devices."""

    def allocated(self, tensor: DispatchTensor) -> None:
        """A new tensor."""

    def launched(self, plan: Any, storages: Sequence[Storage], numbers: Sequence[Any]) -> None:
        """A kernel's launch."""

    def unseen(self) -> None:
        """Any other write, such as an upload or a call into a library."""


#: By thread. It is usually empty, which is quick to test.
watchers: dict[int, tuple[Watcher, ...]] = {}


def watching_this_thread() -> tuple[Watcher, ...]:
    """This thread's watchers."""
    return watchers.get(threading.get_ident(), ())


def report_unseen() -> None:
    """Tell this thread's watchers of a write that is no launch."""
    for watcher in watching_this_thread():
        watcher.unseen()


def allocate(device: Device, layout: Layout) -> DispatchTensor:
    """An uninitialised tensor with a dense layout."""
    properties, nbytes = device.properties, layout.nbytes
    if layout.dtype not in properties.dtypes:
        raise Unsupported(f"{device} has no {layout.dtype}; convert the data first, or use another device")
    if nbytes > properties.max_buffer_bytes:
        subject = f"a {layout.dtype} tensor of shape {layout.shape} on {device}"
        raise ResourceLimit.over(subject, "bytes in one buffer", nbytes, properties.max_buffer_bytes)
    try:
        buffer = device.engine.allocate(nbytes)
    except MemoryError:
        gc.collect()
        device.engine.trim()
        try:
            buffer = device.engine.allocate(nbytes)
        except MemoryError as error:
            raise OutOfMemory(
                f"{device} cannot allocate {nbytes} bytes for a {layout.dtype} tensor of shape {layout.shape}"
            ) from error
    tensor = DispatchTensor(device, Storage(buffer), layout)
    if watchers:
        for watcher in watching_this_thread():
            watcher.allocated(tensor)
    return tensor


def upload(array: NDArray[Any], device: Device) -> DispatchTensor:
    """A copy of a host array on a device."""
    dtype = dtypes.as_dtype(array.dtype)
    tensor = allocate(device, Layout.of(array.shape, dtype))
    if array.size:
        report_unseen()
        data = np.ascontiguousarray(array, dtype.dtype).reshape(-1).view(np.uint8)
        device.engine.write(tensor._storage.buffer, data)
    return tensor


def view(x: DispatchTensor, shape: tuple[int, ...], strides: tuple[int, ...] | None, shift: int = 0) -> DispatchTensor:
    """An untracked view of the same storage, starting `shift` elements on. The caller keeps it in bounds."""
    return DispatchTensor(x.device, x._storage, Layout.of(shape, x._layout.dtype, strides, x._layout.offset + shift))


def component(x: DispatchTensor, part: int) -> DispatchTensor:
    """An untracked view of a complex tensor's real (0) or imaginary (1) parts."""
    layout = x._layout
    strides = tuple(2 * stride for stride in layout.strides)
    halves = Layout.of(layout.shape, dtypes.component(layout.dtype), strides, 2 * layout.offset + part)
    return DispatchTensor(x.device, x._storage, halves)
