"""The engine: CuPy's memory pool and arrays, and launches straight through its driver binding."""

from __future__ import annotations

import ctypes
import struct
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any, TypeVar

import cupy
import numpy as np
from cupy_backends.cuda.api import driver, runtime
from numpy.typing import NDArray

from ext import dtypes
from ext.backend import Engine, Launch, Layout
from ext.backend.engine import Routine
from ext.compiler import ENTRY_POINT, Compiler, Kernel
from ext.errors import DeviceError, OutOfMemory, ResourceLimit, Unsupported
from ext_cupy_engine.printer import dynamic_shared_bytes

T = TypeVar("T")

_MAX_PARAMETER_BYTES = 4096
_DEFAULT = 0  # the stream that orders our work with that of CuPy and PyTorch
_NO_MEMORY = 2  # in the driver and the runtime, of CUDA and of HIP
FAILURES = (driver.CUDADriverError, runtime.CUDARuntimeError)


class _Program:
    """A loaded module, and the layout of its arguments: the buffers' addresses, then the parameter block."""

    def __init__(self, engine: CupyEngine, kernel: Kernel, code: bytes) -> None:
        self.lay_out(len(kernel.buffers), kernel.parameters.size)
        self.shared_bytes = dynamic_shared_bytes(kernel)
        module = driver.moduleLoadData(code)
        weakref.finalize(self, engine.retired.append, module)
        self.function = driver.moduleGetFunction(module, ENTRY_POINT)
        if self.shared_bytes and not runtime.is_hip:
            driver.funcSetAttribute(
                self.function, driver.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, self.shared_bytes
            )

    def lay_out(self, buffers: int, size: int, complete: Callable[[Any, bytes], bytes] | None = None) -> None:
        """`complete` makes a block of this size from the buffers' addresses and a launch's parameters."""
        layout = struct.Struct(f"{buffers}Q{size}s")
        self.argument_bytes = layout.size

        def completed(target: Any, offset: int, *given: Any) -> None:
            assert complete
            layout.pack_into(target, offset, *given[:-1], complete(given[:-1], given[-1]))

        self.pack_into: Callable[..., None] = completed if complete else layout.pack_into


class _Thread(threading.local):
    """One thread's buffer for a launch's arguments, and the array of pointers into it that the driver reads."""

    def __init__(self, index: int) -> None:
        self.stream = _DEFAULT
        #: While its work is captured into one of our graphs, the stream on which that will run.
        self.captured_for: int | None = None
        self.arguments = (ctypes.c_uint64 * (_MAX_PARAMETER_BYTES // 8))()
        start = ctypes.addressof(self.arguments)
        self._pointers = (ctypes.c_uint64 * len(self.arguments))(*range(start, start + _MAX_PARAMETER_BYTES, 8))
        self.both = (self.arguments, ctypes.addressof(self._pointers))
        # A new thread has no context until it sets a device, even the default one.
        before = runtime.getDevice()
        runtime.setDevice(index)
        runtime.setDevice(before)


class _Imported(cupy.cuda.UnownedMemory):  # type: ignore[misc]
    """Another library's memory, as one of our buffers."""


class _Handle:
    def __init__(self, stream: int) -> None:
        self._stream = stream

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self._stream


def _as_cupy(stream: int) -> Any:
    return cupy.cuda.Stream.null if stream == _DEFAULT else cupy.cuda.Stream.from_external(_Handle(stream))


class _Current:
    """Makes an engine's device, stream and pool CuPy's current ones. It skips what is current already."""

    def __init__(self, engine: CupyEngine) -> None:
        self._index = engine.index
        self._parts = [cupy.cuda.using_allocator(engine.pool.malloc)]
        stream, elsewhere = engine.stream(), runtime.getDevice() != engine.index
        self._parts += [cupy.cuda.Device(engine.index)] * elsewhere
        if elsewhere or cupy.cuda.get_current_stream().ptr != stream:
            self._parts.append(_as_cupy(stream))

    def __enter__(self) -> None:
        for part in self._parts:
            part.__enter__()

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        for part in reversed(self._parts):
            part.__exit__(None, None, None)
        if isinstance(error, cupy.cuda.memory.OutOfMemoryError):
            raise OutOfMemory(f"GPU {self._index}: {error}") from error


class CupyEngine(Engine):
    """One GPU. A buffer is a CuPy memory object, and the native arrays are CuPy's."""

    def __init__(self, index: int, compiler: Compiler) -> None:
        super().__init__(compiler)
        self.index = index
        self.dlpack_device = (10 if runtime.is_hip else 2, index)
        self.pool = cupy.cuda.MemoryPool()
        #: Modules that nothing refers to. Queued launches may still use them.
        self.retired: list[int] = []
        self._unloading = threading.Lock()
        self._thread = _Thread(index)

    def allocate(self, nbytes: int) -> Any:
        if runtime.getDevice() != self.index:
            return self._on_device(self.allocate, nbytes)
        if cupy.cuda.get_current_stream().ptr != self._thread.stream:  # the pool reuses memory within CuPy's stream
            with _as_cupy(self._thread.stream):
                return self.allocate(nbytes)
        try:
            return self.pool.malloc(nbytes or 1).mem
        except FAILURES as error:
            raise self._failure(error) from error

    def write(self, buffer: Any, data: NDArray[np.uint8]) -> None:
        self._copy(buffer.ptr, data.ctypes.data, data.size, runtime.memcpyHostToDevice)

    def read(self, buffer: Any, offset: int, nbytes: int) -> NDArray[np.uint8]:
        data = np.empty(nbytes, np.uint8)
        self._copy(data.ctypes.data, buffer.ptr + offset, nbytes, runtime.memcpyDeviceToHost)
        return data

    def _copy(self, *args: int) -> None:
        """Copy between the device and the host, in order on this thread's stream."""
        self._on_device(runtime.memcpyAsync, *args, self._thread.stream)
        self.synchronize()

    def load(self, kernel: Kernel, code: bytes) -> Any:
        needed = 8 * len(kernel.buffers) + kernel.parameters.size
        if needed > _MAX_PARAMETER_BYTES:
            raise ResourceLimit.over(kernel.name, "bytes of parameters", needed, _MAX_PARAMETER_BYTES)
        if len(self.retired) > 64:
            self._unload_retired()
        return self._on_device(_Program, self, kernel, code)

    def launch(self, launch: Launch) -> None:
        thread = self._thread
        arguments, pointers = thread.both
        if runtime.getDevice() != self.index:
            return self._on_device(self.launch, launch)
        program, buffers, parameters, (x, y, z), group, _ = launch
        if program.__class__ is Routine:
            program.call(buffers, parameters)
            return
        program.pack_into(arguments, 0, *[buffer.ptr for buffer in buffers], parameters)
        try:
            driver.launchKernel(
                program.function, x, y, z, group, 1, 1, program.shared_bytes, thread.stream, pointers, 0
            )
        except FAILURES as error:
            raise self._failure(error) from error

    def synchronize(self) -> None:
        self._on_device(runtime.streamSynchronize, self._thread.stream)

    def mark(self) -> Any:
        event = self._on_device(cupy.cuda.Event)
        self._on_device(runtime.eventRecord, event.ptr, self._thread.stream)
        return event

    def seconds(self, first: Any, last: Any) -> float:
        self._on_device(last.synchronize)
        return float(self._on_device(cupy.cuda.get_elapsed_time, first, last)) / 1e3

    def address(self, buffer: Any) -> int:
        return int(buffer.ptr)

    def import_memory(self, address: int, nbytes: int, owner: Any) -> Any:
        return _Imported(address, nbytes, owner, self.index)

    def stream(self) -> int:
        return self._thread.stream

    def streams(self) -> tuple[int, int]:
        """The stream that receives this thread's work, and the one that will run it. They differ during a capture."""
        thread = self._thread
        return thread.stream, thread.stream if thread.captured_for is None else thread.captured_for

    @contextmanager
    def use_stream(self, stream: int) -> Iterator[None]:
        outer = self._thread.stream
        # A stream that is being captured into a graph may not depend on any other.
        joined = stream != outer and (stream == _DEFAULT or not self._on_device(runtime.streamIsCapturing, stream))
        if joined:
            self.order(outer, stream)
        self._thread.stream = stream
        try:
            yield
        finally:
            self._thread.stream = outer
            if joined:
                self.order(stream, outer)

    def order(self, first: int, then: int) -> None:
        def wait() -> None:
            event = runtime.eventCreateWithFlags(runtime.eventDisableTiming)
            runtime.eventRecord(event, first)
            runtime.streamWaitEvent(then, event)
            runtime.eventDestroy(event)

        if first != then and {first, then} != {_DEFAULT, 1}:  # 1 is CUDA's other name for the default stream
            self._on_device(wait)

    def to_native(self, buffer: Any, layout: Layout, writable: bool) -> Any:
        size = layout.dtype.itemsize
        start = cupy.cuda.MemoryPointer(buffer, layout.offset * size)
        try:
            return cupy.ndarray(
                layout.shape, layout.dtype.dtype, start, tuple(stride * size for stride in layout.strides)
            )
        except (TypeError, ValueError) as error:
            raise Unsupported(f"CuPy has no arrays of {layout.dtype}") from error

    def from_native(self, array: Any) -> tuple[Any, Layout]:
        if not isinstance(array, cupy.ndarray) or array.data.device_id != self.index:
            raise TypeError(f"expected a CuPy array on device {self.index}")
        dtype, size = dtypes.as_dtype(array.dtype), array.itemsize
        if not array.size:
            return self.allocate(0), Layout.of(array.shape, dtype)
        memory = array.data.mem
        offset = array.data.ptr - memory.ptr
        # Memory that CuPy only borrows may start anywhere, even in the middle of a reversed view.
        borrowed = isinstance(memory, cupy.cuda.UnownedMemory) and not isinstance(memory, _Imported)
        if borrowed or memory.ptr % 16 or any(step % size for step in (offset, *array.strides)):
            with self.context():
                return self.from_native(array.copy())
        return memory, Layout.of(array.shape, dtype, tuple(stride // size for stride in array.strides), offset // size)

    def context(self) -> AbstractContextManager[object]:
        return _Current(self)

    def is_current(self) -> bool:
        """Whether CuPy already has this device and stream, so that a call that allocates nothing needs no context."""
        return bool(runtime.getDevice() == self.index and cupy.cuda.get_current_stream().ptr == self._thread.stream)

    def bytes_in_use(self) -> int:
        return int(self._on_device(self.pool.used_bytes))

    def trim(self) -> None:
        self._on_device(self.pool.free_all_blocks)

    def close(self) -> None:
        self._unload_retired()
        self.trim()

    def _unload_retired(self) -> None:
        with self._unloading:
            modules = [self.retired.pop() for _ in range(len(self.retired))]
        self._on_device(runtime.deviceSynchronize)
        for module in modules:
            self._on_device(driver.moduleUnload, module)

    def _on_device(self, function: Callable[..., T], *args: Any) -> T:
        """Call a function with this GPU current, and then restore the thread's own device."""
        try:
            before = runtime.getDevice()
            runtime.setDevice(self.index)
            try:
                return function(*args)
            finally:
                if before != self.index:
                    runtime.setDevice(before)
        except FAILURES as error:
            raise self._failure(error) from error

    def _failure(self, error: Exception) -> Exception:
        if getattr(error, "status", None) == _NO_MEMORY:  # outside the pool, as for a module or local arrays
            self.pool.free_all_blocks()
            return OutOfMemory(f"GPU {self.index} reported {error}")
        return DeviceError(f"GPU {self.index} reported {error}")
