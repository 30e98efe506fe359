"""The engine: pooled device-local memory, staged transfers and launches on one stream."""

from __future__ import annotations

import atexit
import itertools
import os
import threading
from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ext.backend import Engine, Launch, Pool, Pooled, uninterrupted
from ext.backend.work import budget
from ext.compiler import Kernel
from ext.errors import BackendUnavailable
from ext_backend_vulkan.adapter import Adapter
from ext_backend_vulkan.compiler import SpirvCompiler
from ext_backend_vulkan.driver import NULL, ffi, lib
from ext_backend_vulkan.memory import ALIGNMENT, DESCRIPTOR, Memory, Range
from ext_backend_vulkan.pipelines import COMPUTE_POINT, COMPUTE_STAGE, Pipelines, Program
from ext_backend_vulkan.recordings import Recorded, Recording, Secondaries
from ext_backend_vulkan.stream import STAGING_BYTES, Stream

# A launch of this many threads takes longer than a submission, so it does not wait for its batch to fill.
_LARGE_LAUNCH = 1 << 17
_MIN_RECORDED = 3  # launches in a row


class VulkanEngine(Engine):
    """One logical device. Its buffers are pooled ranges of its memory."""

    compiler: SpirvCompiler

    def __init__(self, adapter: Adapter) -> None:
        super().__init__(SpirvCompiler(adapter.properties, adapter.features))
        assert adapter.queue_family is not None
        self._lock = threading.Lock()
        self._loading = threading.Lock()  # drivers compile slowly, and launches need not wait for that
        self._process = os.getpid()
        self._device = device = adapter.open()
        self._memory = Memory(adapter, device)
        self._pipelines = Pipelines(adapter, device)
        self._secondaries = Secondaries(device, adapter.queue_family)
        most = budget(self.properties, adapter.discrete)
        self._stream = Stream(device, adapter.queue_family, self._memory, most, polls=adapter.discrete)
        self._pool: Pool[Range] = Pool(
            self._take,
            partial(self._memory.give_back, when_idle=self._stream.when_done),
            max_buffer_bytes=self.properties.max_buffer_bytes,
        )
        self._bind = self._command("vkCmdBindPipeline")
        self._push_descriptors = self._command("vkCmdPushDescriptorSetWithTemplateKHR")
        self._push_constants = self._command("vkCmdPushConstants")
        self._dispatch = self._command("vkCmdDispatch")
        self._copy = self._command("vkCmdCopyBuffer")
        atexit.register(self._settle)
        try:
            self._stream.start()
        except BaseException:
            self.close()
            raise

    def allocate(self, nbytes: int) -> Pooled[Range]:
        with self._lock:
            return self._pool.allocate(nbytes)

    def write(self, buffer: Pooled[Range], data: NDArray[np.uint8]) -> None:
        target = buffer.memory
        with self._lock:
            for start in range(0, data.size, STAGING_BYTES):
                chunk = data[start : start + STAGING_BYTES]
                staging, offset, mapped = self._stream.stage(chunk.size)
                mapped[:] = chunk
                region = (offset, target.offset + start, chunk.size)
                self._copy(self._stream.next(), staging.buffer, target.block.buffer, 1, [region])

    def read(self, buffer: Pooled[Range], offset: int, nbytes: int) -> NDArray[np.uint8]:
        source, data = buffer.memory, np.empty(nbytes, np.uint8)
        with self._lock:
            for start in range(0, nbytes, STAGING_BYTES):
                chunk = data[start : start + STAGING_BYTES]
                staging, place, mapped = self._stream.stage(chunk.size)
                region = (source.offset + offset + start, place, chunk.size)
                self._copy(self._stream.next(), source.block.buffer, staging.buffer, 1, [region])
                self._stream.show_host()
                self._stream.when_done(partial(np.copyto, chunk, mapped))
            self._finish()
        return data

    @uninterrupted
    def load(self, kernel: Kernel, code: bytes) -> Program:
        with self._lock:
            self._collect()
        with self._loading:
            self._require_open()
            return self._pipelines.load(kernel, code, self.compiler.transfer(kernel) == "uniform")

    def launch(self, launch: Launch) -> None:
        program, _, parameters, (x, y, _), group, _ = launch
        work = program.cost.work(launch)
        with self._lock:
            self._stream.make_room(work)
            uniform = b""
            if program.uniform:
                staging, offset, mapped = self._stream.stage(len(parameters) + -len(parameters) % 16)
                mapped.data[: len(parameters)] = parameters
                uniform = DESCRIPTOR.pack(staging.handle, offset, mapped.size)
            self._encode(self._stream.next(work), launch, uniform)
            if x * y * group >= _LARGE_LAUNCH:
                self._stream.feed()

    @uninterrupted
    def record(self, launches: Sequence[Launch], varying: Sequence[int]) -> Recording:
        recording = Recording(self._secondaries.dropped.append)
        for fixed, group in itertools.groupby(super().record(launches, varying), bool):
            for run in self._within_budget(group) if fixed else [list(group)]:
                if fixed and len(run) >= _MIN_RECORDED:
                    self._record(run, recording)
                else:
                    recording.parts += run
        return recording

    def replay(self, recording: Recording, varied: Sequence[Launch]) -> None:
        given = iter(varied)
        for part in recording.parts:
            if isinstance(part, Recorded):
                with self._lock:
                    self._stream.execute(part.commands, part.launches, part.work)
                    if part.large:
                        self._stream.feed()
            else:
                self.launch(part or next(given))

    def synchronize(self) -> None:
        with self._lock:
            self._finish()

    def bytes_in_use(self) -> int:
        with self._lock:
            return self._pool.bytes_in_use()

    def trim(self) -> None:
        with self._lock:
            self._finish()
            self._pool.trim()

    @uninterrupted
    def close(self) -> None:
        atexit.unregister(self._settle)
        with self._loading, self._lock:
            if self._device is None:
                return
            self._stream.close()
            self._secondaries.close()
            self._pipelines.close()
            self._memory.close()
            lib.vkDestroyDevice(self._device, NULL)
            self._device = None

    def _command(self, name: str) -> Any:
        return ffi.cast(f"PFN_{name}", lib.vkGetDeviceProcAddr(self._device, name.encode()))

    def _encode(self, commands: Any, launch: Launch, uniform: bytes) -> None:
        """`uniform` is the descriptor of its parameters, or empty if they are pushed."""
        program, buffers, parameters, (x, y, z), _, _ = launch
        descriptors = b"".join([buffer.memory.descriptor for buffer in buffers]) + uniform
        self._bind(commands, COMPUTE_POINT, program.pipeline)
        if descriptors:
            self._push_descriptors(commands, program.template, program.layout, 0, descriptors)
        if parameters and not uniform:
            self._push_constants(commands, program.layout, COMPUTE_STAGE, 0, len(parameters), parameters)
        self._dispatch(commands, x, y, z)

    def _within_budget(self, launches: Iterable[Launch]) -> list[list[Launch]]:
        """The launches, in runs that each fit one submission."""
        runs: list[list[Launch]] = []
        total = 0
        for launch in launches:
            work = launch.program.cost.work(launch)
            if not runs or total + work > self._stream.budget:
                runs.append([])
                total = 0
            runs[-1].append(launch)
            total += work
        return runs

    def _record(self, run: Sequence[Launch], recording: Recording) -> None:
        recording.held += run
        uniforms = self._uniforms(run, recording)
        large = sum(launch.grid[0] * launch.grid[1] * launch.group for launch in run) >= _LARGE_LAUNCH
        with self._lock:
            self._collect()
            with self._secondaries.new() as commands:
                for position, (launch, uniform) in enumerate(zip(run, uniforms)):
                    if position:
                        self._stream.separate(commands)
                    self._encode(commands, launch, uniform)
        work = sum(launch.program.cost.work(launch) for launch in run)
        recording.parts.append(Recorded(commands, len(run), work, large))

    def _uniforms(self, run: Sequence[Launch], recording: Recording) -> list[bytes]:
        """For each launch, what `_encode` needs, over a buffer that the recording holds."""
        blocks = [launch.parameters if launch.program.uniform else b"" for launch in run]
        if not any(blocks):
            return blocks
        padded = [block + bytes(-len(block) % ALIGNMENT) for block in blocks]
        data = np.frombuffer(b"".join(padded), np.uint8)
        recording.held.append(buffer := self.allocate(data.size))
        self.write(buffer, data)
        with self._lock:
            self._stream.show_uniforms()
        handle, offsets = (
            buffer.memory.block.handle,
            itertools.accumulate(map(len, padded), initial=buffer.memory.offset),
        )
        return [
            block and DESCRIPTOR.pack(handle, offset, len(block) + -len(block) % 16)
            for block, offset in zip(blocks, offsets)
        ]

    def _require_open(self) -> None:
        if self._device is None:
            raise BackendUnavailable("the Vulkan device has been closed; call ext.device(...) for a new one")

    @uninterrupted
    def _take(self, size: int) -> Range:
        self._require_open()
        return self._memory.take(size)

    def _finish(self) -> None:
        self._collect()
        self._stream.finish()

    def _collect(self) -> None:
        self._require_open()
        while self._secondaries.dropped:
            self._stream.when_done(partial(self._secondaries.destroy, self._secondaries.dropped.popleft()))
        while self._pipelines.dropped:
            self._stream.when_done(partial(self._pipelines.destroy, self._pipelines.dropped.popleft()))

    def _settle(self) -> None:
        """Wait for the device at exit, since unloading a busy driver can crash. A forked child must not touch it."""
        if os.getpid() == self._process and self._lock.acquire(timeout=1):
            try:
                self._stream.settle()
            finally:
                self._lock.release()
