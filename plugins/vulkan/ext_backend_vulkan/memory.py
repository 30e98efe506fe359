"""Device memory: a few large allocations, each with one VkBuffer, cut into the ranges that tensors get."""

from __future__ import annotations

import bisect
import struct
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ext_backend_vulkan.adapter import Adapter
from ext_backend_vulkan.driver import NULL, Exhausted, check, create, ffi, lib, vk

#: Every offset is a multiple of this, the most that a device may ask of a binding.
ALIGNMENT = 256
#: A VkDescriptorBufferInfo.
DESCRIPTOR = struct.Struct("=QQQ")
# A device may allow only 4,096 allocations. Ranges of up to half this size share one.
_BLOCK_BYTES = 64 << 20

_COPIES = vk.VK_BUFFER_USAGE_TRANSFER_SRC_BIT | vk.VK_BUFFER_USAGE_TRANSFER_DST_BIT
_LOCAL = vk.VK_MEMORY_PROPERTY_DEVICE_LOCAL_BIT
_MAPPABLE = vk.VK_MEMORY_PROPERTY_HOST_VISIBLE_BIT | vk.VK_MEMORY_PROPERTY_HOST_COHERENT_BIT


class Block:
    """One allocation, and the buffer that covers it."""

    def __init__(self, buffer: Any, memory: Any, size: int, heap: int) -> None:
        self.buffer = buffer
        self.memory = memory
        self.size = size
        self.heap = heap
        self.handle = int(ffi.cast("uint64_t", buffer))
        #: The (start, end) of each free range, in order. No two are adjacent.
        self.gaps = [(0, size)]

    def take(self, size: int) -> int | None:
        """Take the first free range of this size, and return its offset."""
        for position, (start, end) in enumerate(self.gaps):
            if end - start >= size:
                self.gaps[position : position + 1] = [(start + size, end)] if end - start > size else []
                return start
        return None

    def give_back(self, start: int, end: int) -> None:
        """Free a range, and merge it with free neighbours."""
        first = last = bisect.bisect(self.gaps, (start, end))
        if first and self.gaps[first - 1][1] == start:
            first -= 1
            start = self.gaps[first][0]
        if last < len(self.gaps) and self.gaps[last][0] == end:
            end = self.gaps[last][1]
            last += 1
        self.gaps[first:last] = [(start, end)]


class Range(NamedTuple):
    """A part of a block, and the descriptor that binds it."""

    block: Block
    offset: int
    size: int
    descriptor: bytes


class Memory:
    """Owns all of a device's allocations. Call it under the engine's lock."""

    def __init__(self, adapter: Adapter, device: Any) -> None:
        self._device = device
        self._max_blocks = adapter.limits.maxMemoryAllocationCount
        self._layout = ffi.new("VkPhysicalDeviceMemoryProperties*")
        lib.vkGetPhysicalDeviceMemoryProperties(adapter.handle, self._layout)
        self.blocks: set[Block] = set()
        self._shared: list[Block] = []

    def take(self, size: int) -> Range:
        """A range of device-local memory. `size` is a multiple of `ALIGNMENT`."""
        small = size <= _BLOCK_BYTES // 2
        for block in reversed(self._shared) if small else ():
            if (offset := block.take(size)) is not None:
                break
        else:
            usage = _COPIES | vk.VK_BUFFER_USAGE_STORAGE_BUFFER_BIT | vk.VK_BUFFER_USAGE_UNIFORM_BUFFER_BIT
            block, offset = self._allocate(_BLOCK_BYTES if small else size, usage, _LOCAL), 0
            block.take(size)
            if small:
                self._shared.append(block)
        return Range(block, offset, size, DESCRIPTOR.pack(block.handle, offset, size))

    def give_back(self, part: Range, when_idle: Callable[[Callable[[], None]], None]) -> None:
        """Free a range. Later work may reuse it at once, but an empty block is destroyed through `when_idle`."""
        block = part.block
        block.give_back(part.offset, part.offset + part.size)
        if block.gaps == [(0, block.size)]:
            if block in self._shared:
                self._shared.remove(block)
            when_idle(lambda: self._free(block))

    def staging(self, size: int) -> tuple[Block, NDArray[np.uint8]]:
        """A block that the host and the device both access, and the host's view of it.

        Uncached memory is slow to read.
        """
        usage = _COPIES | vk.VK_BUFFER_USAGE_UNIFORM_BUFFER_BIT
        block = self._allocate(size, usage, _MAPPABLE | vk.VK_MEMORY_PROPERTY_HOST_CACHED_BIT, _MAPPABLE)
        address = ffi.new("void**")
        check(lib.vkMapMemory(self._device, block.memory, 0, size, 0, address), "map memory")
        return block, np.frombuffer(ffi.buffer(address[0], size), np.uint8)

    def close(self) -> None:
        """Free everything. No work may be running."""
        for block in list(self.blocks):
            self._free(block)

    def _allocate(self, size: int, usage: int, *choices: int) -> Block:
        buffer = create("Buffer", self._device, vk.VkBufferCreateInfo(size=size, usage=usage))
        needs, memory = ffi.new("VkMemoryRequirements*"), ffi.new("VkDeviceMemory*")
        try:
            lib.vkGetBufferMemoryRequirements(self._device, buffer, needs)
            kind = self._memory_type(needs.memoryTypeBits, choices)
            heap = self._layout.memoryTypes[kind].heapIndex
            # Asking for more than these limits is undefined, and some drivers do not refuse it.
            held = sum(block.size for block in self.blocks if block.heap == heap)
            if len(self.blocks) >= self._max_blocks or held + needs.size > self._layout.memoryHeaps[heap].size:
                raise Exhausted(f"{size} more bytes do not fit beside {held} in {len(self.blocks)} allocations")
            info = vk.VkMemoryAllocateInfo(allocationSize=needs.size, memoryTypeIndex=kind)
            check(
                lib.vkAllocateMemory(self._device, ffi.addressof(info), NULL, memory),
                f"allocate {size} bytes",
            )
            check(lib.vkBindBufferMemory(self._device, buffer, memory[0], 0), "bind memory")
        except BaseException:
            lib.vkDestroyBuffer(self._device, buffer, NULL)
            lib.vkFreeMemory(self._device, memory[0], NULL)
            raise
        block = Block(buffer, memory[0], size, heap)
        self.blocks.add(block)
        return block

    def _memory_type(self, allowed: int, choices: tuple[int, ...]) -> int:
        """Drivers list the best type first, and must have a device-local and a mappable one for any buffer."""
        return next(
            kind
            for flags in choices
            for kind in range(self._layout.memoryTypeCount)
            if allowed >> kind & 1 and self._layout.memoryTypes[kind].propertyFlags & flags == flags
        )

    def _free(self, block: Block) -> None:
        self.blocks.remove(block)
        lib.vkDestroyBuffer(self._device, block.buffer, NULL)
        lib.vkFreeMemory(self._device, block.memory, NULL)
