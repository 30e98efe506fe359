"""One client's buffers and kernels by handle, within its limits. Bytes that it has not written are zeros."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

import ext
from ext import DispatchTensor
from ext.backend import HostEngine, Layout
from ext.errors import InvalidArgument, OutOfBounds, OutOfMemory, ResourceLimit
from ext.serving import ForeignKernel, Storage, storage_of
from ext_backend_remote.failures import failure_of
from ext_backend_remote.protocol import Failure
from ext_backend_remote.server.policy import MAX_HANDLES, MAX_KERNELS

_MAX_UNREPORTED = 64


class Fault:
    """The failure of one request, shared by everything that depends on it."""

    __slots__ = ("failure", "order")

    def __init__(self, failure: Failure, order: int) -> None:
        self.failure = failure
        self.order = order


class Faulted(Exception):
    """A request needs something that an earlier one failed to make."""

    def __init__(self, fault: Fault) -> None:
        self.fault = fault


class Held:
    """What a handle names. A buffer's memory is taken at its first use, and zeroed only where no upload covers it."""

    __slots__ = ("size", "storage", "filled", "kernel", "fault")

    def __init__(self, size: int, storage: Any = None, kernel: ForeignKernel | None = None) -> None:
        self.size = size
        self.storage: Storage = storage
        #: The bytes from the start that are defined; -1 with no storage.
        self.filled = -1 if storage is None else size
        self.kernel = kernel
        self.fault: Fault | None = None


class Holdings:
    """A session's handles. No other session can name them."""

    def __init__(self, device: ext.Device, max_memory: int) -> None:
        self.device = device
        self.max_memory = max_memory
        self.used = 0
        self._held: dict[int, Held] = {}
        self._kernels = 0
        self._unreported: list[Fault] = []
        self._faults = itertools.count()
        self.new_handle = itertools.count(-1, -1).__next__

    def require_room(self, nbytes: int) -> None:
        """Refuse this many more bytes, if they are over the client's limit."""
        if self.used + nbytes > self.max_memory:
            raise OutOfMemory(
                f"this client holds {self.used} bytes on the server and needs {nbytes} more, and it may have "
                f"{self.max_memory}; drop tensors, or raise the server's --max-memory"
            )

    def require_new(self, handles: Sequence[int]) -> None:
        """Refuse handles that could not all be added."""
        if len(self._held) + len(handles) > MAX_HANDLES or not self._held.keys().isdisjoint(handles):
            raise InvalidArgument("a handle is in use, or there are too many")

    def add(self, handle: int, held: Held) -> None:
        """Register a new handle."""
        if handle in self._held:
            raise InvalidArgument(f"handle {handle} is in use")
        if self.used + held.size > self.max_memory:
            self.require_room(held.size)
        if len(self._held) >= MAX_HANDLES or (held.kernel and self._kernels >= MAX_KERNELS):
            raise ResourceLimit(f"a client may hold {MAX_HANDLES} handles on a server, {MAX_KERNELS} of them kernels")
        self._held[handle] = held
        self.used += held.size
        if held.kernel:
            self._kernels += 1

    def free(self, handle: int) -> None:
        """Forget a handle. It is not an error if a refused request never made it."""
        held = self._held.pop(handle, None)
        if held is not None:
            self.used -= held.size
            if held.kernel:
                self._kernels -= 1

    def clear(self) -> None:
        """Forget everything."""
        self._held.clear()
        self.used = self._kernels = 0

    def storage(self, handle: int, reach: int) -> Storage:
        """A buffer of which the first `reach` bytes will be used."""
        held = self._held.get(handle)
        if held is None or not reach <= held.filled == held.size:
            held = self._buffer(handle, reach)
            self._fill(held, held.size)
        return held.storage

    def size(self, handle: int) -> int:
        """A buffer's bytes."""
        return self._buffer(handle, 0).size

    def kernel(self, handle: int) -> ForeignKernel:
        """A kernel."""
        kernel = self._find(handle).kernel
        if kernel is None:
            raise InvalidArgument(f"handle {handle} is a buffer, not a kernel")
        return kernel

    def write(self, handle: int, offset: int, data: memoryview) -> None:
        """Copy bytes into a buffer."""
        held, engine = self._buffer(handle, offset + len(data)), self.device.engine
        self._fill(held, offset)
        if not data:
            return
        source = np.frombuffer(data, np.uint8)
        if not offset and source.size == held.size:
            engine.write(held.storage.buffer, source)
        elif isinstance(engine, HostEngine):
            self._on_host(held.storage, offset, source.size)[:] = source
        else:
            self._window(held.storage, offset, source.size)[...] = ext.asarray(source, device=self.device)
        held.filled = max(held.filled, offset + source.size)

    def read(self, handle: int, offset: int, nbytes: int) -> memoryview:
        """A buffer's bytes, good until the next request. The range is not empty."""
        storage, engine = self.storage(handle, offset + nbytes), self.device.engine
        if isinstance(engine, HostEngine):
            engine.synchronize()
            return memoryview(self._on_host(storage, offset, nbytes))
        return engine.read(storage.buffer, offset, nbytes).data

    def revive(self, handle: int, nbytes: int) -> None:
        """Note that this many bytes are about to be overwritten.

        If that is the whole buffer, its failure is cleared.
        """
        held = self._held.get(handle)
        if held is not None and held.size == nbytes > 0:
            held.fault = None

    def fault_of(self, error: Exception, origin: str, inputs: Iterable[int] = ()) -> Fault:
        """The earliest fault that a request's inputs hold, if that is what stopped it; else a new one."""
        if not isinstance(error, Faulted):
            return Fault(failure_of(error, origin), next(self._faults))
        faults = [held.fault for handle in inputs if (held := self._held.get(handle)) and held.fault]
        return min([error.fault, *faults], key=lambda fault: fault.order)

    def poison(self, error: Exception, origin: str, inputs: Iterable[int], targets: Iterable[int]) -> None:
        """A request with no answer has failed. Mark everything that it would have made or written with the fault."""
        fault = self.fault_of(error, origin, inputs)
        if not isinstance(error, Faulted) and len(self._unreported) < _MAX_UNREPORTED:
            self._unreported.append(fault)
        for handle in targets:
            if handle not in self._held and len(self._held) < 2 * MAX_HANDLES:
                self._held[handle] = Held(0)
            if held := self._held.get(handle):
                held.fault, held.filled = held.fault or fault, -1
                held.storage = None  # type: ignore[assignment]

    def report(self, fault: Fault) -> Failure:
        """A fault's failure, which is now marked as reported."""
        if fault in self._unreported:
            self._unreported.remove(fault)
        return fault.failure

    def take_unreported(self) -> Failure | None:
        """The first unreported failure. Later ones surface when their buffers are read."""
        first, self._unreported = next(iter(self._unreported), None), []
        return first.failure if first else None

    def _find(self, handle: int) -> Held:
        held = self._held.get(handle)
        if held is None:
            raise InvalidArgument(f"handle {handle} has been freed, or was never this client's")
        if held.fault:
            raise Faulted(held.fault)
        return held

    def _buffer(self, handle: int, reach: int) -> Held:
        held = self._find(handle)
        if held.kernel:
            raise InvalidArgument(f"handle {handle} is a kernel, not a buffer")
        if reach > held.size:
            raise OutOfBounds(f"handle {handle} has {held.size} bytes, and the request reaches byte {reach}")
        return held

    def _fill(self, held: Held, end: int) -> None:
        if held.filled < 0:
            held.storage, held.filled = storage_of(ext.empty((held.size,), dtype=ext.uint8, device=self.device)), 0
        if held.filled < end:
            self._window(held.storage, held.filled, end - held.filled)[...] = 0
            held.filled = end

    def _window(self, storage: Storage, offset: int, nbytes: int) -> DispatchTensor:
        return DispatchTensor(self.device, storage, Layout.of((nbytes,), ext.uint8, None, offset))

    def _on_host(self, storage: Storage, offset: int, nbytes: int) -> Any:
        layout = Layout((nbytes,), ext.uint8, (1,), offset)
        return HostEngine.to_native(self.device.engine, storage.buffer, layout, True)  # type: ignore[arg-type]
