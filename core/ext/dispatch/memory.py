"""Allocation, uploads from the host, and untracked views."""

from __future__ import annotations

import threading
from collections.abc import Callable, Generator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ext import dtypes
from ext.backend import shortage
from ext.backend.device import Device
from ext.backend.layout import Layout
from ext.dispatch import levels
from ext.dispatch.families import family_of
from ext.dispatch.tensor import DispatchTensor, Storage
from ext.dispatch.watching import forget_others_at_fork, tell, watchers
from ext.errors import InvalidArgument, OutOfMemory, ResourceLimit, Unsupported
from ext.scopes import scope

#: By thread, what allocates from the library that is calling an op. It gives None for another device.
allocator_hooks: dict[int, Callable[[Device, Layout], Storage | None]] = {}
forget_others_at_fork(allocator_hooks)


@scope
def allocating_with(hook: Callable[[Device, Layout], Storage | None]) -> Generator[None, None, None]:
    """A context in which this is the thread's allocator hook."""
    thread = threading.get_ident()
    outer, allocator_hooks[thread] = allocator_hooks.get(thread), hook
    try:
        yield
    finally:
        if outer:
            allocator_hooks[thread] = outer
        else:
            del allocator_hooks[thread]


def allocate(device: Device, layout: Layout) -> DispatchTensor:
    """An uninitialised tensor with a dense layout."""
    properties, nbytes = device.properties, layout.nbytes
    if layout.dtype not in properties.dtypes:
        raise Unsupported(f"{device} has no {layout.dtype}; convert the data first, or use another device")
    if nbytes > properties.max_buffer_bytes:
        subject = f"a {layout.dtype} tensor of shape {layout.shape} on {device}"
        raise ResourceLimit.over(subject, "bytes in one buffer", nbytes, properties.max_buffer_bytes)
    if device.level is not None:
        return device.level.allocate(device, layout)  # type: ignore[no-any-return]
    hook = allocator_hooks.get(threading.get_ident()) if allocator_hooks else None
    try:
        storage = (hook and hook(device, layout)) or Storage(device.engine.allocate(nbytes))
    except MemoryError:
        shortage.make_room(device)
        try:
            storage = Storage(device.engine.allocate(nbytes))
        except MemoryError as error:
            raise OutOfMemory(
                f"{device} cannot allocate {nbytes} bytes for a {layout.dtype} tensor of shape {layout.shape}"
            ) from error
    tensor = DispatchTensor(device, storage, layout)
    if watchers:
        tell("allocated", tensor)
    return tensor


def upload(array: NDArray[Any], device: Device) -> DispatchTensor:
    """A copy of a host array on a device."""
    if device.level is not None:
        return device.level.enter(upload(array, device.root), True)  # type: ignore[no-any-return]
    dtype = dtypes.as_dtype(array.dtype)
    tensor = allocate(device, Layout.of(array.shape, dtype))
    if array.size:
        try:
            data = _fill(tensor, array)
        except MemoryError as error:
            data = shortage.recover(device, "an upload", error, _fill, tensor, array)
        if watchers:
            tell("uploaded", tensor, data)
    return tensor


def _fill(tensor: DispatchTensor, array: NDArray[Any]) -> NDArray[np.uint8]:
    data = np.ascontiguousarray(array, tensor._layout.dtype.dtype).reshape(-1).view(np.uint8)
    tensor.device.engine.write(tensor._storage.buffer, data)
    return data


def view(x: DispatchTensor, shape: tuple[int, ...], strides: tuple[int, ...] | None, shift: int = 0) -> DispatchTensor:
    """An untracked view of the same storage, starting `shift` elements on. The caller keeps it in bounds."""
    layout = x._layout
    return view_with(x, Layout.of(shape, layout.dtype, strides, layout.offset + shift))


def view_with(x: DispatchTensor, layout: Layout) -> DispatchTensor:
    """`view`, given its whole layout."""
    made = DispatchTensor(x.device, x._storage, layout)
    if layout.kind == "float" and x._node is None:
        family = made._family = x._family or family_of(x)
        family.relatives.add(made)
    return made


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
        self.span, self.owner, self.rewritten, self.kept = span, owner, 0, None
        self.buffer = device.engine.import_memory(span.start, len(span), owner)
        if not isinstance(self, ReadOnly):
            self.version = 0
        if watchers:
            tell("borrowed")


class ReadOnly(Borrowed):
    """Read-only memory. Every write first increments the version, so that is where it is refused."""

    __slots__ = ()

    @property
    def version(self) -> int:
        return 0

    @version.setter
    def version(self, value: int) -> None:
        raise InvalidArgument("this tensor's memory was lent read-only; write to ext.asarray(x, copy=True)")


class Twin(Storage):
    """An alias of another storage with its own identity, so a trace can tell an argument from a captured tensor."""

    __slots__ = ("original",)

    def __init__(self, original: Storage) -> None:
        self.buffer, self.original, self.rewritten = original.buffer, original, 0

    @property
    def version(self) -> int:
        return self.original.version

    @version.setter
    def version(self, value: int) -> None:
        self.original.version = value

    @property
    def kept(self) -> Any:
        return self.original.kept

    @kept.setter
    def kept(self, value: Any) -> None:
        self.original.kept = value

    def __eq__(self, other: object) -> bool:
        return self.original is getattr(other, "original", other)

    def __hash__(self) -> int:
        return hash(self.original)


class PerThread(Storage):
    """Storage with one buffer per thread, which must be looked up at every launch."""

    __slots__ = ("_own",)

    def __init__(self, own: Callable[[], Any]) -> None:
        self._own, self.version, self.rewritten, self.kept = own, 0, 0, None

    @property
    def buffer(self) -> Any:
        return self._own()


def may_overlap(a: DispatchTensor, b: DispatchTensor) -> bool:
    """Whether two tensors have one storage, or reach the same addresses through another library."""
    if a._storage == b._storage:
        return True
    if level := levels.innermost([a, b]):
        a, b = level.enter(a), level.enter(b)
        return a._storage.used and b._storage.used and may_overlap(level.lower(a), level.lower(b))  # type: ignore[attr-defined]
    borrowed = (isinstance(getattr(x._storage, "original", x._storage), Borrowed) for x in (a, b))
    unborn = any(x._storage.identity == id(x._storage) for x in (a, b))  # it has no memory yet, and will get its own
    if a.device is not b.device or not any(borrowed) or unborn:
        return False
    (a_start, a_end), (b_start, b_end) = (
        [x.device.engine.address(x._storage.buffer) + n * x.dtype.itemsize for n in (x._layout.start, x._layout.end)]
        for x in (a, b)
    )
    return a_start < b_end and b_start < a_end
