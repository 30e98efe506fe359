"""Launches that are recorded once, in secondary command buffers, for the stream to execute many times."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from ext.backend import Launch
from ext_backend_vulkan.driver import NULL, check, create, ffi, lib, vk

_INHERITS_NOTHING = vk.VkCommandBufferInheritanceInfo()
_MANY_AT_ONCE = vk.VkCommandBufferBeginInfo(
    flags=vk.VK_COMMAND_BUFFER_USAGE_SIMULTANEOUS_USE_BIT, pInheritanceInfo=_INHERITS_NOTHING
)


class Recorded(NamedTuple):
    """Launches in a row, in one command buffer."""

    commands: Any
    launches: int
    work: int
    #: Whether it takes longer than a submission.
    large: bool


class Recording:
    """What a replay queues, in order. None marks a launch that is supplied again on each replay."""

    __slots__ = ("parts", "held", "_dropped")

    def __init__(self, dropped: Callable[[Any], None]) -> None:
        self.parts: list[Recorded | Launch | None] = []
        #: The programs and buffers that its command buffers name.
        self.held: list[Any] = []
        self._dropped = dropped

    def __del__(self) -> None:
        for part in self.parts:
            if isinstance(part, Recorded):
                self._dropped(part.commands)


class Secondaries:
    """Owns a device's secondary command buffers. Call it under the engine's lock.

    A recording can be freed in any thread, so its finalizer only appends to `dropped`.
    """

    def __init__(self, device: Any, family: int) -> None:
        self._device = device
        self._family = family
        self._pool: Any = None
        self.dropped: deque[Any] = deque()

    @contextmanager
    def new(self) -> Iterator[Any]:
        """A command buffer that takes commands inside the context, and can be executed after it."""
        if self._pool is None:
            self._pool = create("CommandPool", self._device, vk.VkCommandPoolCreateInfo(queueFamilyIndex=self._family))
        info = vk.VkCommandBufferAllocateInfo(
            commandPool=self._pool, level=vk.VK_COMMAND_BUFFER_LEVEL_SECONDARY, commandBufferCount=1
        )
        made = ffi.new("VkCommandBuffer*")
        check(lib.vkAllocateCommandBuffers(self._device, ffi.addressof(info), made), "make a command buffer")
        try:
            check(lib.vkBeginCommandBuffer(made[0], ffi.addressof(_MANY_AT_ONCE)), "record commands")
            yield made[0]
            check(lib.vkEndCommandBuffer(made[0]), "record commands")
        except BaseException:
            self.destroy(made[0])
            raise

    def destroy(self, commands: Any) -> None:
        """Free a command buffer that no queued work uses."""
        lib.vkFreeCommandBuffers(self._device, self._pool, 1, [commands])

    def close(self) -> None:
        """Free everything. No work may be running."""
        if self._pool is not None:
            lib.vkDestroyCommandPool(self._device, self._pool, NULL)
            self._pool = None
