"""One Metal device's memory and queue.

Python's threads have no autorelease pool that ever drains, so every call into Metal gets one of its own.
"""

from __future__ import annotations

import contextlib
import os
import threading
import weakref
from functools import partial
from typing import Any, NamedTuple

import Metal  # type: ignore[import-not-found]
import numpy as np
import objc  # type: ignore[import-not-found]
from numpy.typing import NDArray

from ext.backend import Engine, Launch, Pool, Pooled
from ext.compiler import Kernel
from ext.errors import DeviceError, ExtError, OutOfMemory
from ext_backend_metal import devices, pipelines
from ext_backend_metal.compiler import MetalCompiler
from ext_backend_metal.stream import Stream

_STAGED_BYTES = 4 << 20  # a larger upload to unified memory waits for the queue instead, which saves a copy


class Program(NamedTuple):
    """A pipeline state, and whether its parameter block is small enough for `setBytes`."""

    pipeline: Any
    immediate: bool


class MetalEngine(Engine):
    """Buffers are shared with the host where memory is unified, and private to the GPU where it is not."""

    def __init__(self, device: Any) -> None:
        with objc.autorelease_pool():
            self._compiler = MetalCompiler(devices.properties_of(device))
            queue = device.newCommandQueue()
        if queue is None:
            raise DeviceError(f"metal: {device.name()} could not make a command queue")
        super().__init__(self._compiler)
        self._device = device
        self._unified = bool(device.hasUnifiedMemory())
        self._stream = Stream(queue)
        self._lock = threading.RLock()
        storage = Metal.MTLResourceStorageModeShared if self._unified else Metal.MTLResourceStorageModePrivate
        self._pool: Pool[Any] = Pool(
            partial(_new_buffer, device, storage),
            lambda memory: None,  # a buffer is freed with its last reference, which a command buffer may hold
            max_spare_bytes=int(device.recommendedMaxWorkingSetSize()) // 8,
            max_buffer_bytes=self.properties.max_buffer_bytes,
        )
        self._drain = weakref.finalize(self, _drain, self._stream, self._lock, os.getpid())

    def allocate(self, nbytes: int) -> Pooled[Any]:
        with self._lock:
            return self._pool.allocate(nbytes)

    def write(self, buffer: Pooled[Any], data: NDArray[np.uint8]) -> None:
        spare = -data.size % 4
        with self._lock, objc.autorelease_pool():
            if self._unified and (self._stream.idle or spare or data.size > _STAGED_BYTES):
                self._stream.finish()
                _contents(buffer.memory, data.size)[:] = data
                return
            staging = self._staging(data.size + spare)
            contents = _contents(staging, data.size + spare)
            contents[: data.size] = data
            if spare:  # a blit moves whole words
                contents[data.size :] = self.read(buffer, data.size, spare)
            self._stream.copy(staging, 0, buffer.memory, contents.size)

    def read(self, buffer: Pooled[Any], offset: int, nbytes: int) -> NDArray[np.uint8]:
        with self._lock, objc.autorelease_pool():
            memory = buffer.memory
            if not self._unified:
                start, offset = offset - offset % 4, offset % 4
                size = -(-(offset + nbytes) // 4) * 4
                memory = self._staging(size)
                self._stream.copy(buffer.memory, start, memory, size)
            self._stream.finish()
            return _contents(memory, offset + nbytes)[offset:].copy()

    def _staging(self, nbytes: int) -> Any:
        staging = self._device.newBufferWithLength_options_(nbytes, Metal.MTLResourceStorageModeShared)
        if staging is None:
            raise OutOfMemory(f"metal: there is no room for a staging buffer of {nbytes} bytes")
        return staging

    def load(self, kernel: Kernel, code: bytes) -> Program:
        with objc.autorelease_pool():
            pipeline = pipelines.build(self._device, kernel, code.decode(), self.properties)
        return Program(pipeline, self._compiler.transfer(kernel) == "immediate")

    def launch(self, launch: Launch) -> None:
        program, buffers, parameters, grid, group, _ = launch
        with self._lock, objc.autorelease_pool():
            encoder = self._stream.compute_encoder()
            encoder.setComputePipelineState_(program.pipeline)
            for slot, buffer in enumerate(buffers):
                encoder.setBuffer_offset_atIndex_(buffer.memory, 0, slot)
            if program.immediate:
                encoder.setBytes_length_atIndex_(parameters, len(parameters), len(buffers))
            else:
                block = self._staging(len(parameters))
                _contents(block, len(parameters))[:] = np.frombuffer(parameters, np.uint8)
                encoder.setBuffer_offset_atIndex_(block, 0, len(buffers))
            encoder.dispatchThreadgroups_threadsPerThreadgroup_(grid, (group, 1, 1))
            self._stream.count()

    def synchronize(self) -> None:
        with self._lock, objc.autorelease_pool():
            self._stream.finish()

    def bytes_in_use(self) -> int:
        with self._lock:
            return self._pool.bytes_in_use()

    def trim(self) -> None:
        with self._lock, objc.autorelease_pool():
            self._stream.finish()
            self._pool.trim()

    def close(self) -> None:
        self._drain()
        self.trim()


def _new_buffer(device: Any, storage: int, nbytes: int) -> Any:
    # Metal commits pages only on use, so beyond the working set it would fail later, in a command buffer.
    free = int(device.recommendedMaxWorkingSetSize()) - int(device.currentAllocatedSize())
    with objc.autorelease_pool():
        memory = device.newBufferWithLength_options_(nbytes, storage) if nbytes <= free else None
    if memory is None:
        raise MemoryError(f"{nbytes} bytes are needed, and the working set has room for {max(free, 0)}")
    return memory


def _contents(memory: Any, nbytes: int) -> NDArray[np.uint8]:
    """The start of a shared buffer. The array does not keep the buffer alive."""
    return np.frombuffer(memory.contents().as_buffer(nbytes), np.uint8)


def _drain(stream: Stream, lock: threading.RLock, owner: int) -> None:
    """Runs at exit too: releasing an encoder that has not ended aborts the process."""
    if os.getpid() == owner:
        with lock, objc.autorelease_pool(), contextlib.suppress(ExtError):
            stream.finish()
