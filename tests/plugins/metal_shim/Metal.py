"""A stand-in for PyObjC's `Metal` module. With this folder on PYTHONPATH, `ext check metal` runs anywhere.

Its methods and constants are Apple's, as PyObjC spells them, and any other name is an AttributeError. Where
Metal's validation layer would end the process, it raises `Misuse`. Committed work runs as late as it may,
when somebody waits for it, so a missing wait gives a wrong result. Tests steer it through underscored names.
"""

from __future__ import annotations

import mmap
import sys
import weakref
from collections import deque
from collections.abc import Callable
from typing import NamedTuple

import msl
import numpy as np
import objc

MTLGPUFamilyApple7 = 1007
MTLGPUFamilyMac2 = 2002
MTLLanguageVersion2_3 = 131075
MTLMathModeSafe = 0
MTLMathFloatingPointFunctionsPrecise = 1
MTLResourceStorageModeShared = 0
MTLResourceStorageModePrivate = 32
MTLCommandBufferStatusNotEnqueued = 0
MTLCommandBufferStatusCommitted = 2
MTLCommandBufferStatusCompleted = 4
MTLCommandBufferStatusError = 5
MTLCommandBufferErrorInternal = 1
MTLCommandBufferErrorOutOfMemory = 8


class Misuse(BaseException):
    """A call that Apple's documentation forbids. No `except Exception` can hide it."""


def _require(holds: object, rule: str) -> None:
    if not holds:
        raise Misuse(rule)


def _autoreleased() -> None:
    _require(objc.pools.depth, "an autoreleased object leaks without a pool")


class MTLSize(NamedTuple):
    width: int
    height: int
    depth: int


class NSError:
    def __init__(self, description: str, code: int = MTLCommandBufferErrorInternal) -> None:
        self._description, self._code = description, code

    def localizedDescription(self) -> str:
        return self._description

    def code(self) -> int:
        return self._code


class MTLCompileOptions:
    _has_math_mode = True  # macOS 15

    @classmethod
    def alloc(cls) -> MTLCompileOptions:
        return cls()

    def init(self) -> MTLCompileOptions:
        self._safe = self._precise = False
        self._version: int | None = None
        return self

    def respondsToSelector_(self, selector: str) -> bool:
        return hasattr(self, selector.replace(":", "_")) and (self._has_math_mode or "setMath" not in selector)

    def setLanguageVersion_(self, version: int) -> None:
        self._version = version

    def setFastMathEnabled_(self, enabled: bool) -> None:
        self._safe = self._precise = not enabled

    def setMathMode_(self, mode: int) -> None:
        _require(self._has_math_mode, "setMathMode: needs macOS 15")
        self._safe = mode == MTLMathModeSafe

    def setMathFloatingPointFunctions_(self, functions: int) -> None:
        _require(self._has_math_mode, "setMathFloatingPointFunctions: needs macOS 15")
        self._precise = functions == MTLMathFloatingPointFunctionsPrecise


class MTLLibrary:
    def __init__(self, function: msl.Function) -> None:
        self._function = function

    def newFunctionWithName_(self, name: str) -> msl.Function | None:
        return self._function if name == self._function.name else None


class MTLComputePipelineState:
    def __init__(self, function: msl.Function, device: MTLDevice) -> None:
        self._function = function
        self._limit = min(function.max_threads, device._pipeline_threads)
        self._width = device._width

    def maxTotalThreadsPerThreadgroup(self) -> int:
        return self._limit

    def threadExecutionWidth(self) -> int:
        return self._width


class _VarList:
    """What PyObjC makes of a pointer to memory of unknown length."""

    def __init__(self, memory: mmap.mmap) -> None:
        self._memory = memory

    def as_buffer(self, count: int) -> memoryview:
        _require(count <= len(self._memory), "contents are read beyond the buffer's length")
        return memoryview(self._memory)[:count]


class MTLBuffer:
    def __init__(self, length: int, private: bool) -> None:
        self._memory = mmap.mmap(-1, length, flags=mmap.MAP_PRIVATE)
        self._bytes = np.frombuffer(self._memory, np.uint8)
        self._private = private

    def contents(self) -> _VarList | None:
        return None if self._private else _VarList(self._memory)


class _Encoder:
    def __init__(self, owner: MTLCommandBuffer) -> None:
        _autoreleased()
        _require(not owner._encoding, "a command buffer has one encoder at a time")
        _require(owner._status == MTLCommandBufferStatusNotEnqueued, "the command buffer is committed")
        self._owner: MTLCommandBuffer | None = owner
        owner._encoding = True

    def _add(self, command: Callable[[], str | None]) -> None:
        assert self._owner, "the encoder has ended"
        self._owner._commands.append(command)

    def endEncoding(self) -> None:
        assert self._owner, "the encoder has ended"
        self._owner._encoding, self._owner = False, None

    def __del__(self, write: Callable[[str], int] = sys.stderr.write) -> None:
        if getattr(self, "_owner", None):
            write("Command encoder released without endEncoding\n")


class MTLBlitCommandEncoder(_Encoder):
    def copyFromBuffer_sourceOffset_toBuffer_destinationOffset_size_(
        self, source: MTLBuffer, start: int, target: MTLBuffer, at: int, size: int
    ) -> None:
        _require(size and not (start | at | size) % 4, "on macOS a blit's offsets and size are multiples of 4")
        _require(start + size <= source._bytes.size and at + size <= target._bytes.size, "a blit is out of range")
        self._add(lambda: np.copyto(target._bytes[at : at + size], source._bytes[start : start + size]))


class MTLComputeCommandEncoder(_Encoder):
    def __init__(self, owner: MTLCommandBuffer) -> None:
        super().__init__(owner)
        self._pipeline: MTLComputePipelineState | None = None
        self._bound: dict[int, tuple[MTLBuffer, int]] = {}

    def setComputePipelineState_(self, pipeline: MTLComputePipelineState) -> None:
        self._pipeline = pipeline

    def setBuffer_offset_atIndex_(self, buffer: MTLBuffer, offset: int, index: int) -> None:
        _require(isinstance(buffer, MTLBuffer) and 0 <= offset < buffer._bytes.size, "no such buffer or offset")
        _require(0 <= index < msl.SLOTS, "there are 31 buffer slots")
        self._bound[index] = buffer, offset

    def setBytes_length_atIndex_(self, data: bytes, length: int, index: int) -> None:
        _require(0 < length <= min(len(data), 4096), "setBytes takes up to 4 KB")
        copy = MTLBuffer(length, private=True)
        copy._memory[:] = data[:length]
        self.setBuffer_offset_atIndex_(copy, 0, index)

    def dispatchThreadgroups_threadsPerThreadgroup_(self, groups: tuple[int, ...], group: tuple[int, ...]) -> None:
        assert self._pipeline, "no pipeline is set"
        function, grid, shape = self._pipeline._function, MTLSize(*groups), MTLSize(*group)
        threads = shape.width * shape.height * shape.depth
        _require(0 < threads <= self._pipeline._limit, "the threadgroup is beyond the pipeline's limit")
        _require(all(0 < count * size < 1 << 32 for count, size in zip(grid, shape)), "the grid is out of range")
        _require(self._bound.keys() >= set(function.slots), "a buffer is not bound")
        bound = {slot: self._bound[slot] for slot in function.slots}
        _require(bound[max(bound)][0]._bytes.size >= function.parameter_bytes, "the parameter block is short")

        def run() -> str | None:
            addresses = [0] * msl.SLOTS
            for slot, (buffer, offset) in bound.items():
                addresses[slot] = buffer._bytes.ctypes.data + offset
            return function.run(addresses, grid, threads)

        self._add(run)


class MTLCommandBuffer:
    def __init__(self, queue: MTLCommandQueue) -> None:
        self._queue = queue
        self._commands: list[Callable[[], str | None]] = []
        self._encoding = False
        self._status = MTLCommandBufferStatusNotEnqueued
        self._error: NSError | None = None

    def computeCommandEncoder(self) -> MTLComputeCommandEncoder:
        return MTLComputeCommandEncoder(self)

    def blitCommandEncoder(self) -> MTLBlitCommandEncoder:
        return MTLBlitCommandEncoder(self)

    def commit(self) -> None:
        _require(not self._encoding, "commit with an encoder that has not ended")
        _require(self._status == MTLCommandBufferStatusNotEnqueued, "a command buffer is committed once")
        self._status = MTLCommandBufferStatusCommitted
        self._queue._committed.append(self)
        self._queue._device._commits += 1

    def waitUntilCompleted(self) -> None:
        _require(self._status != MTLCommandBufferStatusNotEnqueued, "waiting without commit never ends")
        while self._status == MTLCommandBufferStatusCommitted:
            self._queue._committed.popleft()._execute()

    def _execute(self) -> None:
        device = self._queue._device
        self._error, device._next_error = device._next_error, None
        for command in self._commands:
            if not self._error and (fault := command()):
                self._error = NSError(fault)
        self._commands.clear()
        self._status = MTLCommandBufferStatusError if self._error else MTLCommandBufferStatusCompleted

    def status(self) -> int:
        return self._status

    def error(self) -> NSError | None:
        return self._error


class MTLCommandQueue:
    def __init__(self, device: MTLDevice) -> None:
        self._device = device
        self._committed: deque[MTLCommandBuffer] = deque()

    def commandBuffer(self) -> MTLCommandBuffer:
        _autoreleased()
        _require(len(self._committed) < 64, "a queue blocks at 64 command buffers that have not completed")
        return MTLCommandBuffer(self)


class MTLDevice:
    def __init__(self, name: str, families: set[int], width: int) -> None:
        self._name, self._families, self._width = name, families, width
        self._pipeline_threads = 1024
        self._working_set = 6 << 30
        self._next_error: NSError | None = None
        self._commits = 0
        self._sizes: dict[object, int] = {}

    def name(self) -> str:
        return self._name

    def supportsFamily_(self, family: int) -> bool:
        return family in self._families

    def isLowPower(self) -> bool:
        return False

    def hasUnifiedMemory(self) -> bool:
        return MTLGPUFamilyApple7 in self._families

    def maxThreadsPerThreadgroup(self) -> MTLSize:
        return MTLSize(1024, 1024, 1024)

    def maxThreadgroupMemoryLength(self) -> int:
        return 32768

    def maxBufferLength(self) -> int:
        return 4 << 30

    def recommendedMaxWorkingSetSize(self) -> int:
        return self._working_set

    def currentAllocatedSize(self) -> int:
        return sum(list(self._sizes.values()))

    def newCommandQueue(self) -> MTLCommandQueue:
        return MTLCommandQueue(self)

    def newBufferWithLength_options_(self, length: int, options: int) -> MTLBuffer | None:
        _require(options in (MTLResourceStorageModeShared, MTLResourceStorageModePrivate), "no such storage mode")
        if not 0 < length <= self.maxBufferLength():
            return None
        buffer = MTLBuffer(length, private=options == MTLResourceStorageModePrivate)
        self._sizes[weakref.ref(buffer, self._sizes.pop)] = length
        return buffer

    def newLibraryWithSource_options_error_(
        self, source: str, options: MTLCompileOptions, error: None
    ) -> tuple[MTLLibrary | None, NSError | None]:
        _autoreleased()
        _require(options._safe and options._precise, "fast maths would break NaNs and infinities")
        _require(options._version == MTLLanguageVersion2_3, "64-bit integers in buffers need MSL 2.3")
        try:
            return MTLLibrary(msl.Function(source)), NSError("Compilation succeeded with warnings")
        except msl.InvalidMsl as refusal:
            return None, NSError(str(refusal))

    def newComputePipelineStateWithFunction_error_(
        self, function: msl.Function, error: None
    ) -> tuple[MTLComputePipelineState, None]:
        _autoreleased()
        return MTLComputePipelineState(function, self), None


_devices = [
    MTLDevice("Apple M1 (a stand-in)", {MTLGPUFamilyApple7, MTLGPUFamilyMac2}, 32),
    MTLDevice("stand-in for a discrete GPU", {MTLGPUFamilyMac2}, 64),
]


def MTLCopyAllDevices() -> list[MTLDevice]:
    return list(_devices)
