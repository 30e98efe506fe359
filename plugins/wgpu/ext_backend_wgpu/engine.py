"""The engine: a pool and a queue, under one lock."""

from __future__ import annotations

import atexit
import contextlib
import os
import threading
import weakref

import numpy as np
from numpy.typing import NDArray

from ext.backend import Engine, Launch, Pool, Pooled
from ext.backend.work import Cost, budget
from ext.compiler import Kernel
from ext.errors import ExtError
from ext_backend_wgpu.compiler import WgslCompiler
from ext_backend_wgpu.dialect import block_bytes
from ext_backend_wgpu.gpu import Handle, Program
from ext_backend_wgpu.queue import Queue


class WgpuEngine(Engine):
    """A buffer is a `Pooled` handle. Bind groups are cached by handle, so they never keep a `Pooled` alive."""

    compiler: WgslCompiler

    def __init__(self, queue: Queue, compiler: WgslCompiler) -> None:
        super().__init__(compiler)
        self._queue = queue
        self._budget = budget(self.properties, queue.gpu.adapter.discrete)
        self._lock = threading.RLock()
        self._pool: Pool[Handle] = Pool(
            queue.gpu.buffer,
            lambda buffer: queue.forget(),
            max_spare_bytes=(1 if queue.gpu.adapter.info.software else 4) << 30,
            max_buffer_bytes=self.properties.max_buffer_bytes,
        )
        _running[self] = os.getpid()

    def allocate(self, nbytes: int) -> Pooled[Handle]:
        with self._lock:
            return self._pool.allocate(nbytes)

    def write(self, buffer: Pooled[Handle], data: NDArray[np.uint8]) -> None:
        with self._lock:
            self._queue.write(buffer.memory, data)

    def read(self, buffer: Pooled[Handle], offset: int, nbytes: int) -> NDArray[np.uint8]:
        with self._lock:
            return self._queue.read(buffer.memory, offset, nbytes)

    def load(self, kernel: Kernel, code: bytes) -> tuple[Program, Cost]:
        immediates = block_bytes(kernel) if self.compiler.transfer(kernel) == "immediate" else None
        with self._lock:
            return self._queue.gpu.program(kernel.name, code, self.compiler.access(kernel), immediates), Cost.of(kernel)

    def launch(self, launch: Launch) -> None:
        (program, cost), buffers, parameters, grid, group, _ = launch
        with self._lock:
            self._queue.make_room(cost.work(launch), self._budget)
            self._queue.dispatch(program, [buffer.memory for buffer in buffers], parameters, grid, group)

    def synchronize(self) -> None:
        with self._lock:
            self._queue.wait()

    def bytes_in_use(self) -> int:
        with self._lock:
            return self._pool.bytes_in_use()

    def trim(self) -> None:
        with self._lock:
            self._pool.trim()
            self._queue.forget()
            self._queue.wait()

    def close(self) -> None:
        with self._lock:
            if _running.pop(self, None):
                self._pool.trim()
                self._queue.close()


_running: weakref.WeakKeyDictionary[WgpuEngine, int] = weakref.WeakKeyDictionary()  # with the process's id


@atexit.register
def _finish_work() -> None:
    # A software driver's threads crash if their code is unloaded while they run. A forked child has none of them.
    for engine, process in list(_running.items()):
        if process == os.getpid():
            with contextlib.suppress(ExtError):
                engine.synchronize()
