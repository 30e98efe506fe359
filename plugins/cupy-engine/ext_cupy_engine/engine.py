"""The engine: CuPy's memory pool and arrays, and launches straight through its driver binding."""

from __future__ import annotations

import ctypes
import struct
import threading
import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, TypeVar

import cupy
import numpy as np
from cupy_backends.cuda.api import driver, runtime
from numpy.typing import NDArray

from ext import dtypes
from ext.backend import Engine, Launch, Layout
from ext.compiler import ENTRY_POINT, Compiler, Kernel
from ext.errors import DeviceError, OutOfMemory, ResourceLimit, Unsupported
from ext_cupy_engine.printer import dynamic_shared_bytes

T = TypeVar("T")

_MAX_PARAMETER_BYTES = 4096
_STREAM = 0  # the default stream, which orders our work with that of CuPy and PyTorch
_FAILURES = (driver.CUDADriverError, runtime.CUDARuntimeError)


class _Program:
    """A loaded module, and the layout of its arguments: the buffers' addresses, then the parameter block."""

    def __init__(self, engine: CupyEngine, kernel: Kernel, code: bytes) -> None:
        self.pack_into = struct.Struct(f"{len(kernel.buffers)}Q{kernel.parameters.size}s").pack_into
        self.shared_bytes = dynamic_shared_bytes(kernel)
        module = driver.moduleLoadData(code)
        weakref.finalize(self, engine.retired.append, module)
        self.function = driver.moduleGetFunction(module, ENTRY_POINT)
        if self.shared_bytes and not runtime.is_hip:
            driver.funcSetAttribute(
                self.function, driver.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, self.shared_bytes
            )


class _Thread(threading.local):
    """One thread's place for a launch's arguments, and the array of pointers into it that the driver reads."""

    def __init__(self, index: int) -> None:
        self.arguments = (ctypes.c_uint64 * (_MAX_PARAMETER_BYTES // 8))()
        start = ctypes.addressof(self.arguments)
        self._pointers = (ctypes.c_uint64 * len(self.arguments))(*range(start, start + _MAX_PARAMETER_BYTES, 8))
        self.both = (self.arguments, ctypes.addressof(self._pointers))
        # A new thread has no context until the runtime is told, even of the device that it would assume.
        before = runtime.getDevice()
        runtime.setDevice(index)
        runtime.setDevice(before)


class _Current:
    """Makes an engine's device, stream and pool CuPy's current ones. It skips what is current already."""

    def __init__(self, engine: CupyEngine) -> None:
        self._index = engine.index
        self._parts = [cupy.cuda.using_allocator(engine.pool.malloc)]
        if runtime.getDevice() != engine.index:
            self._parts += [cupy.cuda.Device(engine.index), cupy.cuda.Stream.null]
        elif cupy.cuda.get_current_stream().ptr != _STREAM:
            self._parts.append(cupy.cuda.Stream.null)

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
        self.pool = cupy.cuda.MemoryPool()
        #: Modules that nothing refers to. Queued launches may still use them.
        self.retired: list[int] = []
        self._thread = _Thread(index)

    def allocate(self, nbytes: int) -> Any:
        if runtime.getDevice() != self.index:
            return self._on_device(self.allocate, nbytes)
        try:
            return self.pool.malloc(nbytes or 1).mem
        except _FAILURES as error:
            raise self._failure(error) from error

    def write(self, buffer: Any, data: NDArray[np.uint8]) -> None:
        self._on_device(runtime.memcpy, buffer.ptr, data.ctypes.data, data.size, runtime.memcpyHostToDevice)

    def read(self, buffer: Any, offset: int, nbytes: int) -> NDArray[np.uint8]:
        data = np.empty(nbytes, np.uint8)
        self._on_device(runtime.memcpy, data.ctypes.data, buffer.ptr + offset, nbytes, runtime.memcpyDeviceToHost)
        return data

    def load(self, kernel: Kernel, code: bytes) -> Any:
        needed = 8 * len(kernel.buffers) + kernel.parameters.size
        if needed > _MAX_PARAMETER_BYTES:
            raise ResourceLimit.over(kernel.name, "bytes of parameters", needed, _MAX_PARAMETER_BYTES)
        if len(self.retired) > 64:
            self._unload_retired()
        return self._on_device(_Program, self, kernel, code)

    def launch(self, launch: Launch) -> None:
        arguments, pointers = self._thread.both
        if runtime.getDevice() != self.index:
            return self._on_device(self.launch, launch)
        program, buffers, parameters, (x, y, z), group, _ = launch
        program.pack_into(arguments, 0, *[buffer.ptr for buffer in buffers], parameters)
        try:
            driver.launchKernel(program.function, x, y, z, group, 1, 1, program.shared_bytes, _STREAM, pointers, 0)
        except _FAILURES as error:
            raise self._failure(error) from error

    def synchronize(self) -> None:
        self._on_device(runtime.streamSynchronize, _STREAM)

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
        borrowed = isinstance(memory, cupy.cuda.UnownedMemory)
        if borrowed or memory.ptr % 16 or any(step % size for step in (offset, *array.strides)):
            with self.context():
                return self.from_native(array.copy())
        return memory, Layout.of(array.shape, dtype, tuple(stride // size for stride in array.strides), offset // size)

    def context(self) -> AbstractContextManager[object]:
        return _Current(self)

    def bytes_in_use(self) -> int:
        return int(self._on_device(self.pool.used_bytes))

    def trim(self) -> None:
        self._on_device(self.pool.free_all_blocks)

    def close(self) -> None:
        self._unload_retired()
        self.trim()

    def _unload_retired(self) -> None:
        modules = [self.retired.pop() for _ in range(len(self.retired))]
        self.synchronize()
        for module in modules:
            self._on_device(driver.moduleUnload, module)

    def _on_device(self, function: Callable[..., T], *args: Any) -> T:
        """Call a function with this GPU current, and leave the thread's own choice as it was."""
        try:
            before = runtime.getDevice()
            runtime.setDevice(self.index)
            try:
                return function(*args)
            finally:
                if before != self.index:
                    runtime.setDevice(before)
        except _FAILURES as error:
            raise self._failure(error) from error

    def _failure(self, error: Exception) -> DeviceError:
        return DeviceError(f"GPU {self.index} reported {error}")
