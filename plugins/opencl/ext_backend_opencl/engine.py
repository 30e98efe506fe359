"""One OpenCL device's memory and in-order queue."""

from __future__ import annotations

import contextlib
import os
import threading
import weakref
from collections import deque
from collections.abc import Iterator

import numpy as np
import pyopencl as cl
from numpy.typing import NDArray

from ext.backend import Engine, Launch, Pool, Pooled, uninterrupted
from ext.compiler import Kernel
from ext.errors import DeviceError, ExtError, OutOfMemory, ResourceLimit
from ext_backend_opencl.building import DeviceCompiler

_BATCH = 64  # launches between flushes
_MAX_BATCHES = 64  # in flight; some drivers would let the queue grow without bound
_STAGED_BYTES = 1 << 20  # an upload up to this size is copied aside, and does not wait for the queue
_MAX_STAGED = 64
_EXHAUSTED = (cl.status_code.MEM_OBJECT_ALLOCATION_FAILURE, cl.status_code.OUT_OF_HOST_MEMORY)


class Program:
    """A built kernel, which remembers its arguments from one launch to the next."""

    __slots__ = ("name", "function", "immediate", "parameters")

    def __init__(self, name: str, function: cl.Kernel, immediate: bool) -> None:
        self.name = name
        self.function = function
        self.immediate = immediate
        self.parameters: bytes | None = None


class _Memory:
    """Allocates buffers eagerly. Drivers otherwise wait until first use, and overcommit."""

    def __init__(self, queue: cl.CommandQueue) -> None:
        self._queue = queue
        self._context = queue.context
        self._free_bytes = queue.device.global_mem_size
        # PoCL ends the process if it cannot allocate at first use. This way it allocates, or refuses, at once.
        on_host = queue.device.type & cl.device_type.CPU
        self._flags = cl.mem_flags.READ_WRITE | (cl.mem_flags.ALLOC_HOST_PTR if on_host else 0)

    def create(self, nbytes: int) -> cl.Buffer:
        if nbytes > self._free_bytes:
            raise MemoryError(f"{nbytes} bytes are needed, and {self._free_bytes} are free")
        try:
            memory = cl.Buffer(self._context, self._flags, nbytes)
            cl.enqueue_migrate_mem_objects(self._queue, [memory], cl.mem_migration_flags.CONTENT_UNDEFINED)
        except cl.Error as error:
            if error.code in (*_EXHAUSTED, cl.status_code.OUT_OF_RESOURCES):
                raise MemoryError(str(error)) from None
            raise _typed("allocating", error) from None
        self._free_bytes -= nbytes
        return memory

    def destroy(self, memory: cl.Buffer) -> None:
        # The driver keeps a released buffer until the commands that use it are done.
        self._free_bytes += memory.size
        memory.release()


class OpenCLEngine(Engine):
    """Everything goes through one in-order queue, so pooled memory can be reused at once.

    Every wait is for an event. PoCL's `finish` and blocking copies wait for an empty queue, which other threads can
    delay forever.
    """

    def __init__(self, device: cl.Device) -> None:
        context = cl.Context([device])
        self._compiler = DeviceCompiler(context, device)
        super().__init__(self._compiler)
        self._queue = cl.CommandQueue(context, device)
        memory = _Memory(self._queue)
        self._pool = Pool(
            memory.create,
            memory.destroy,
            max_spare_bytes=device.global_mem_size // 4,
            max_buffer_bytes=self.properties.max_buffer_bytes,
        )
        self._lock = threading.RLock()
        self._unflushed = 0
        self._batches: deque[cl.Event] = deque()
        self._staged: deque[cl.Event] = deque()  # each holds its host copy, and waits when it is dropped
        self._drain = weakref.finalize(self, _drain, self._queue, os.getpid())

    def allocate(self, nbytes: int) -> Pooled[cl.Buffer]:
        with self._lock:
            return self._pool.allocate(nbytes)

    def write(self, buffer: Pooled[cl.Buffer], data: NDArray[np.uint8]) -> None:
        with _reporting("an upload"):
            if data.nbytes > _STAGED_BYTES:
                cl.enqueue_copy(self._queue, buffer.memory, data, is_blocking=False).wait()
                return
            with self._lock:
                self._staged.append(cl.enqueue_copy(self._queue, buffer.memory, data.copy(), is_blocking=False))
                if len(self._staged) > _MAX_STAGED:
                    self._staged.popleft().wait()

    def read(self, buffer: Pooled[cl.Buffer], offset: int, nbytes: int) -> NDArray[np.uint8]:
        data = np.empty(nbytes, np.uint8)
        with _reporting("a read, or the work before it"):
            cl.enqueue_copy(self._queue, data, buffer.memory, src_offset=offset, is_blocking=False).wait()
        return data

    @uninterrupted
    def load(self, kernel: Kernel, code: bytes) -> Program:
        with _reporting(f"loading {kernel.name}"):
            function = self._compiler.entry_point(kernel, code)
        return Program(kernel.name, function, self._compiler.transfer(kernel) == "immediate")

    def launch(self, launch: Launch) -> None:
        program, buffers, parameters, (x, y, z), group, _ = launch
        function = program.function
        try:
            with self._lock:
                for slot, buffer in enumerate(buffers):
                    function.set_arg(slot, buffer.memory)
                if not program.immediate:
                    block = self.allocate(len(parameters))
                    self.write(block, np.frombuffer(parameters, np.uint8))
                    function.set_arg(len(buffers), block.memory)
                elif parameters != program.parameters:
                    program.parameters = None  # Ctrl-C may strike after the call
                    # `set_arg` learns that bytes are not a buffer by catching C++ exceptions, which is slow.
                    function._set_arg_buf(len(buffers), parameters)
                    program.parameters = parameters
                event = cl.enqueue_nd_range_kernel(self._queue, function, (x * group, y, z), (group, 1, 1))
                self._unflushed += 1
                if self._unflushed >= _BATCH:
                    self._flush(event)
        except cl.Error as error:
            raise self._launch_error(program, group, error) from None

    def _flush(self, last: cl.Event) -> None:
        self._unflushed = 0
        self._queue.flush()
        self._batches.append(last)
        if len(self._batches) > _MAX_BATCHES:
            self._batches.popleft().wait()

    def _launch_error(self, program: Program, group: int, error: cl.Error) -> ExtError:
        # Query a kernel's own limit only after a failure, because NVIDIA's driver reports less than it can run.
        if error.code == cl.status_code.INVALID_WORK_GROUP_SIZE:
            device = self._queue.device
            limit = program.function.get_work_group_info(cl.kernel_work_group_info.WORK_GROUP_SIZE, device)
            return ResourceLimit.over(program.name, "threads in a group", group, limit)
        return _typed(f"launching {program.name}", error)

    def synchronize(self) -> None:
        with self._lock:
            done = [*self._staged, *self._batches]
            self._staged.clear()
            self._batches.clear()
        with _reporting("queued work"):
            cl.enqueue_marker(self._queue).wait()
        del done  # only now, when dropping an upload no longer blocks

    def bytes_in_use(self) -> int:
        with self._lock:
            return self._pool.bytes_in_use()

    def trim(self) -> None:
        self.synchronize()
        with self._lock:
            self._pool.trim()

    def close(self) -> None:
        self._drain()
        with self._lock:
            self._pool.trim()


def _drain(queue: cl.CommandQueue, owner: int) -> None:
    """Finish before the process exits: PoCL's threads crash if they are still at work then."""
    if os.getpid() == owner:
        with contextlib.suppress(cl.Error):
            queue.finish()


def _typed(action: str, error: cl.Error) -> ExtError:
    kind = OutOfMemory if error.code in _EXHAUSTED else DeviceError
    return kind(f"opencl: {action} failed: {error}")


@contextlib.contextmanager
def _reporting(action: str) -> Iterator[None]:
    try:
        yield
    except cl.Error as error:
        raise _typed(action, error) from None
