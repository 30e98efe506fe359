"""Orders writes, dispatches and reads, while dispatches gather in one compute pass."""

from __future__ import annotations

from collections import deque
from time import perf_counter
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ext.backend import uninterrupted
from ext.backend.work import Pace
from ext.errors import DeviceError, ExtError
from ext_backend_wgpu.adapters import ffi, lib
from ext_backend_wgpu.dialect import MAX_PARAMETER_BYTES, ZEROS
from ext_backend_wgpu.gpu import READBACK, UNIFORM, Gpu, Handle, Program

_MAX_DISPATCHES = 128  # in one submission
_MAX_SUBMISSIONS = 16  # in flight; each holds command buffers and staging memory
_WORTH_STARTING = 1 << 17  # threads
_MAX_BIND_GROUPS = 4096
_PARAMETER_BYTES = 1 << 16  # of the blocks that one submission reads from the uniform buffer
_PIECE_BYTES = 1 << 25  # of a transfer, which bounds its staging memory

_mapped: dict[int, bool] = {}  # whether mapping worked, by the queue that asked


def _on_mapped(status: int, _: Any, key: Any, __: Any) -> None:
    _mapped[int(ffi.cast("uintptr_t", key))] = status == lib.WGPUMapAsyncStatus_Success


_ON_MAPPED = ffi.callback("WGPUBufferMapCallback", _on_mapped)


class Queue:
    """One thread at a time may call it. wgpu puts the barriers between dispatches."""

    def __init__(self, gpu: Gpu) -> None:
        self.gpu = gpu
        self._encoder: Any = None
        self._pass: Any = None
        self._program: Program | None = None
        self._dispatches = self._threads = self._work = self._budget = self._staged_bytes = 0
        self._pace = Pace()
        #: The layouts and buffers of the open pass's dispatches.
        self._bound: set[Handle] = set()
        self._bind_groups: dict[tuple[Handle, ...], Handle] = {}
        self._in_flight: deque[int] = deque()
        self._parameters = bytearray()
        self._uniforms = gpu.buffer(_PARAMETER_BYTES + 2 * MAX_PARAMETER_BYTES, UNIFORM)
        self._uniform_group = gpu.bind_parameters(self._uniforms)
        self._alignment: int = gpu.adapter.limits.minUniformBufferOffsetAlignment
        self._readback: tuple[Handle, int] | None = None
        self._unsubmitted_writes = False

    def make_room(self, work: int, budget: int) -> None:
        """Count the next dispatch's estimated work, after a submission if it would go over the budget."""
        if self._dispatches and self._work + work > budget:
            self.submit()
        self._work, self._budget = work + (self._work if self._dispatches else 0), budget

    def dispatch(
        self,
        program: Program,
        buffers: list[Handle],
        parameters: bytes,
        grid: tuple[int, int, int],
        group: int,
    ) -> None:
        """Queue one run of a program."""
        key = (program.layout, *buffers)
        bindings = self._bind_groups.get(key) or self._bind(key)
        commands = self._pass or self._begin()
        self._bound.update(key)
        if program is not self._program:
            self._program = None  # Ctrl-C may strike after the call
            lib.wgpuComputePassEncoderSetPipeline(commands, program.pipeline.raw)
            self._program = program
        lib.wgpuComputePassEncoderSetBindGroup(commands, 0, bindings.raw, 0, ffi.NULL)
        block = parameters + ZEROS
        if program.immediate:
            lib.wgpuComputePassEncoderSetImmediates(commands, 0, block, len(block))
        else:
            lib.wgpuComputePassEncoderSetBindGroup(commands, 1, self._uniform_group.raw, 1, [len(self._parameters)])
            self._parameters += block + bytes(-len(block) % self._alignment)
        x, y, z = grid
        lib.wgpuComputePassEncoderDispatchWorkgroups(commands, x, y, z)
        self._dispatches += 1
        self._threads += x * y * z * group
        if (
            self._dispatches >= _MAX_DISPATCHES
            or len(self._parameters) >= _PARAMETER_BYTES
            or (self._threads >= _WORTH_STARTING and self._pace.is_due(self._work, self._budget))
        ):
            self.submit()

    def write(self, buffer: Handle, data: NDArray[np.uint8]) -> None:
        """Copy bytes to the start of a buffer, and zeros to the rest of their last word."""
        # wgpu runs a write ahead of the next submission's commands.
        if buffer in self._bound:
            self.submit()
        for start in range(0, data.size, _PIECE_BYTES):
            piece = data[start : start + _PIECE_BYTES]
            whole = piece.size & -4
            if self._staged_bytes + whole > 2 * _PIECE_BYTES:
                self.wait()
            if whole:
                self._stage(buffer, start, piece[:whole])
            if whole < piece.size:
                self._stage(buffer, start + whole, piece[whole:].tobytes().ljust(4, b"\0"))

    def read(self, buffer: Handle, offset: int, nbytes: int) -> NDArray[np.uint8]:
        """Wait for queued work, and copy a range of bytes into a new array."""
        result = np.empty(nbytes, np.uint8)
        for start in range(0, nbytes, _PIECE_BYTES):
            self._read_piece(buffer, offset + start, result[start : start + _PIECE_BYTES])
        return result

    def submit(self) -> None:
        """Start the queued work."""
        if self._encoder or self._unsubmitted_writes:
            self._send()

    @uninterrupted
    def _send(self) -> None:
        gpu, start = self.gpu, perf_counter()
        try:
            if self._parameters:
                self._stage(self._uniforms, 0, bytes(self._parameters))
            commands = self._finish()
        except ExtError as error:
            # Later work would read what the dropped dispatches should have written.
            gpu.failure = gpu.failure or f"queued work was dropped ({error})"
            raise
        self._in_flight.append(lib.wgpuQueueSubmitForIndex(gpu.queue, 1, [commands]))
        lib.wgpuCommandBufferRelease(commands)
        gpu.check("submit work")
        gpu.collect()
        self._pace.submitted(start)
        if len(self._in_flight) > _MAX_SUBMISSIONS:
            lib.wgpuDevicePoll(gpu.device, True, [self._in_flight.popleft()])

    def wait(self) -> None:
        """Finish the queued work, and free what only it was keeping."""
        self.submit()
        self.gpu.check("wait for the device")
        self.gpu.collect()
        while not lib.wgpuDevicePoll(self.gpu.device, True, ffi.NULL):
            self.gpu.check("wait for the device")
        self._in_flight.clear()
        self._staged_bytes = 0
        self._pace.restart()
        self.gpu.check("finish its work")

    def forget(self) -> None:
        """Drop what is cached. A bind group keeps the memory of its buffers."""
        self._bind_groups.clear()
        self._readback = None

    def close(self) -> None:
        """Release everything, and the device."""
        self.forget()
        self._bound.clear()
        del self._uniforms, self._uniform_group
        self._program = None
        self.gpu.close()

    def _bind(self, key: tuple[Handle, ...]) -> Handle:
        if len(self._bind_groups) >= _MAX_BIND_GROUPS:
            self._bind_groups.clear()
        bindings = self._bind_groups[key] = self.gpu.bind(key[0], key[1:])
        return bindings

    def _stage(self, buffer: Handle, offset: int, data: NDArray[np.uint8] | bytes) -> None:
        self.gpu.check("write to a buffer")
        lib.wgpuQueueWriteBuffer(self.gpu.queue, buffer.raw, offset, ffi.from_buffer(data), len(data))
        self.gpu.check("write to a buffer")
        # Each write gets a staging buffer of its own, however small it is.
        self._staged_bytes += max(len(data), 1 << 14)
        self._unsubmitted_writes = True

    def _recorder(self) -> Any:
        """The encoder of the next submission, with no pass open."""
        self.gpu.check("queue work")
        if self._pass:
            commands, self._pass, self._program = self._pass, None, None
            lib.wgpuComputePassEncoderEnd(commands)
            lib.wgpuComputePassEncoderRelease(commands)
        if not self._encoder:
            self._encoder = lib.wgpuDeviceCreateCommandEncoder(self.gpu.device, ffi.NULL)
        return self._encoder

    @uninterrupted
    def _begin(self) -> Any:
        self._pass = lib.wgpuCommandEncoderBeginComputePass(self._recorder(), ffi.NULL)
        return self._pass

    def _finish(self) -> Any:
        """The recorded commands. wgpu validates them here, and submitting invalid ones would end the process."""
        encoder, self._encoder = self._recorder(), None
        self._dispatches = self._threads = 0
        self._unsubmitted_writes = False
        self._bound.clear()
        self._parameters.clear()
        commands = lib.wgpuCommandEncoderFinish(encoder, ffi.NULL)
        lib.wgpuCommandEncoderRelease(encoder)
        self.gpu.check("record its commands")
        return commands

    @uninterrupted
    def _read_piece(self, buffer: Handle, offset: int, into: NDArray[np.uint8]) -> None:
        skip = offset % 4
        size = skip + into.size + 3 & -4
        if not self._readback or self._readback[1] < size:
            room = min(1 << size.bit_length(), _PIECE_BYTES + 4)
            self._readback = self.gpu.buffer(room, READBACK), room
        # It is put back only once it is unmapped: an interrupted read must not leave a mapped buffer in use.
        kept, self._readback = self._readback, None
        staging = kept[0].raw
        lib.wgpuCommandEncoderCopyBufferToBuffer(self._recorder(), buffer.raw, offset - skip, staging, 0, size)
        self.submit()
        _mapped.pop(id(self), None)
        mode, key = lib.WGPUCallbackMode_AllowSpontaneous, ffi.cast("void *", id(self))
        lib.wgpuBufferMapAsync(staging, lib.WGPUMapMode_Read, 0, size, (ffi.NULL, mode, _ON_MAPPED, key, ffi.NULL))
        self.wait()
        if not _mapped.pop(id(self), False):
            raise DeviceError(f"wgpu could not map {size} bytes to read them")
        ffi.memmove(into, ffi.cast("char *", lib.wgpuBufferGetMappedRange(staging, 0, size)) + skip, into.size)
        lib.wgpuBufferUnmap(staging)
        self._readback = kept
