"""Making tensors from nothing, from host data, and as views."""

from __future__ import annotations

import gc
import threading
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from ext import dtypes
from ext.backend.layout import Layout
from ext.backend.opened import Device
from ext.dispatch.tensor import DispatchTensor, Storage
from ext.errors import InvalidArgument, OutOfMemory, ResourceLimit, Unsupported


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
#: By thread, what allocates from the library that is calling an op. It gives None for another device.
lenders: dict[int, Callable[[Device, Layout], Storage | None]] = {}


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
    lender = lenders.get(threading.get_ident()) if lenders else None
    try:
        storage = (lender and lender(device, layout)) or Storage(device.engine.allocate(nbytes))
    except MemoryError:
        gc.collect()
        device.engine.trim()
        try:
            storage = Storage(device.engine.allocate(nbytes))
        except MemoryError as error:
            raise OutOfMemory(
                f"{device} cannot allocate {nbytes} bytes for a {layout.dtype} tensor of shape {layout.shape}"
            ) from error
    tensor = DispatchTensor(device, storage, layout)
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


class Borrowed(Storage):
    """Memory that another library owns. `span` is its range of addresses."""

    __slots__ = ("span", "owner")

    def __init__(self, device: Device, span: range, owner: Any) -> None:
        self.span, self.owner = span, owner
        self.buffer = device.engine.import_memory(span.start, len(span), owner)
        if not isinstance(self, ReadOnly):
            self.version = 0


class ReadOnly(Borrowed):
    """Every write counts itself before it starts, so that is where one is refused."""

    __slots__ = ()

    @property
    def version(self) -> int:
        return 0

    @version.setter
    def version(self, value: int) -> None:
        raise InvalidArgument("this tensor's memory was lent read-only; write to ext.asarray(x, copy=True)")


def may_overlap(a: DispatchTensor, b: DispatchTensor) -> bool:
    """Whether two tensors have one storage, or reach the same addresses through another library."""
    if a._storage is b._storage:
        return True
    if a.device is not b.device or not (isinstance(a._storage, Borrowed) or isinstance(b._storage, Borrowed)):
        return False
    (a_start, a_end), (b_start, b_end) = (
        [x.device.engine.address(x._storage.buffer) + n * x.dtype.itemsize for n in (x._layout.start, x._layout.end)]
        for x in (a, b)
    )
    return a_start < b_end and b_start < a_end
