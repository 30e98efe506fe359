"""An in-order stream of commands on a Vulkan queue, submitted in batches of bounded length and work."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from time import perf_counter
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ext.backend import uninterrupted
from ext.backend.work import Pace, poll
from ext.errors import DeviceError
from ext_backend_vulkan.driver import NULL, check, create, ffi, lib, vk
from ext_backend_vulkan.memory import ALIGNMENT, Block, Memory

#: Each batch has this much staging memory, so it is the size of a transfer's chunks.
STAGING_BYTES = 4 << 20
_BATCHES = 4
_BATCH_COMMANDS = 128
_PATIENCE_NS = 100_000_000  # a wait returns to Python this often, so that Ctrl-C works

_STAGES = vk.VK_PIPELINE_STAGE_COMPUTE_SHADER_BIT | vk.VK_PIPELINE_STAGE_TRANSFER_BIT
_WRITES = vk.VK_ACCESS_SHADER_WRITE_BIT | vk.VK_ACCESS_TRANSFER_WRITE_BIT
_READS = vk.VK_ACCESS_SHADER_READ_BIT | vk.VK_ACCESS_TRANSFER_READ_BIT
_IN_ORDER = vk.VkMemoryBarrier(srcAccessMask=_WRITES, dstAccessMask=_READS | _WRITES)
_TO_HOST = vk.VkMemoryBarrier(srcAccessMask=_WRITES, dstAccessMask=vk.VK_ACCESS_HOST_READ_BIT)
_TO_UNIFORMS = vk.VkMemoryBarrier(srcAccessMask=_WRITES, dstAccessMask=vk.VK_ACCESS_UNIFORM_READ_BIT)
_ONCE = vk.VkCommandBufferBeginInfo(flags=vk.VK_COMMAND_BUFFER_USAGE_ONE_TIME_SUBMIT_BIT)


class _Batch:
    """A command buffer, the staging memory that its commands use, and what waits for its fence."""

    def __init__(self, pool: Any, commands: Any, fence: Any, staging: tuple[Block, NDArray[np.uint8]]) -> None:
        self.pool = pool
        self.commands = commands
        self.fence = fence
        self.block, self.mapped = staging
        self.submission = vk.VkSubmitInfo(pCommandBuffers=[commands])
        self.count = self.staged = self.work = 0
        self.afterwards: deque[Callable[[], None]] = deque()


class Stream:
    """Each command waits for all earlier ones, as on a CUDA stream. Call it under the engine's lock.

    That order lets memory be reused as soon as it is freed, with no record of which command used it.
    """

    def __init__(self, device: Any, family: int, memory: Memory, budget: int, polls: bool) -> None:
        #: The most estimated work in a batch of more than one launch.
        self.budget = budget
        self._device = device
        self._family = family
        self._memory = memory
        queue = ffi.new("VkQueue*")
        lib.vkGetDeviceQueue(device, family, 0, queue)
        self._queue = queue[0]
        self._batches: list[_Batch] = []
        self._idle: list[_Batch] = []
        self._running: deque[_Batch] = deque()
        self._open: _Batch | None = None
        self._failure: str | None = None
        self._pace, self._polls = Pace(), polls
        self._barrier = lib.vkCmdPipelineBarrier
        self._in_order = ffi.addressof(_IN_ORDER)

    def start(self) -> None:
        """Make the batches. If this fails, `close` frees those that were made."""
        for _ in range(_BATCHES):
            self._batches.append(self._new_batch())
        self._idle += self._batches

    def make_room(self, work: int) -> None:
        """Submit the batch if this would take it over the budget. It must come before the command's `stage`."""
        if self._open and self._open.work and self._open.work + work > self.budget:
            self._submit()

    def next(self, work: int = 0) -> Any:
        """The command buffer in which to record one more command, which the caller must do."""
        batch = self._open
        if batch is None or batch.count >= _BATCH_COMMANDS:
            batch = self._begin()
        batch.count += 1
        batch.work += work
        self._barrier(batch.commands, _STAGES, _STAGES, 0, 1, self._in_order, 0, NULL, 0, NULL)
        return batch.commands

    def separate(self, commands: Any) -> None:
        """Make what comes next in a secondary command buffer wait for all before it, as `next` does."""
        self._barrier(commands, _STAGES, _STAGES, 0, 1, self._in_order, 0, NULL, 0, NULL)

    def execute(self, secondary: Any, count: int, work: int) -> None:
        """Queue a secondary command buffer, which holds this many commands."""
        self.make_room(work)
        lib.vkCmdExecuteCommands(self.next(work), 1, [secondary])
        assert self._open
        self._open.count += count - 1
        if self._open.count >= _BATCH_COMMANDS:
            self._submit()

    def stage(self, nbytes: int) -> tuple[Block, int, NDArray[np.uint8]]:
        """Staging memory for the next command: its block, its offset there, and the host's view of it."""
        batch = self._open
        if batch is None or batch.count >= _BATCH_COMMANDS or batch.staged + nbytes > STAGING_BYTES:
            batch = self._begin()
        offset = batch.staged
        batch.staged += nbytes + -nbytes % ALIGNMENT
        return batch.block, offset, batch.mapped[offset : offset + nbytes]

    def show_host(self) -> None:
        """Make what the last command wrote visible to the host, once its batch is done."""
        assert self._open
        host, barrier = vk.VK_PIPELINE_STAGE_HOST_BIT, ffi.addressof(_TO_HOST)
        self._barrier(self._open.commands, _STAGES, host, 0, 1, barrier, 0, NULL, 0, NULL)

    def show_uniforms(self) -> None:
        """Let all later commands read what has been written so far as uniform buffers."""
        self._barrier(self.next(), _STAGES, _STAGES, 0, 1, ffi.addressof(_TO_UNIFORMS), 0, NULL, 0, NULL)

    def when_done(self, action: Callable[[], None]) -> None:
        """Call `action` once all commands so far have finished, and before their staging memory is reused."""
        last = self._open or (self._running[-1] if self._running else None)
        if last:
            last.afterwards.append(action)
        else:
            action()

    def feed(self) -> None:
        """Submit early if the device is about to run out of work."""
        if not self._open or not self._pace.is_due(self._open.work, self.budget):
            return
        while self._running and lib.vkGetFenceStatus(self._device, self._running[0].fence) == vk.VK_SUCCESS:
            self._retire()
        if len(self._running) < 2:
            self._submit()

    def finish(self) -> None:
        """Submit what is recorded, and wait for everything."""
        self._submit()
        if self._running and self._polls:
            poll(lambda: lib.vkGetFenceStatus(self._device, self._running[-1].fence) != vk.VK_NOT_READY)
        while self._running:
            self._retire()
        self._pace.restart()

    def abandon(self, reason: str) -> None:
        """Wait for what was submitted, drop the rest, and refuse further commands."""
        self._failure, self._open = reason, None
        lib.vkQueueWaitIdle(self._queue)
        self._running.clear()

    def settle(self) -> None:
        """Wait for what was submitted, whatever its outcome."""
        if self._running:
            lib.vkQueueWaitIdle(self._queue)

    def close(self) -> None:
        """Free the batches, except for their staging memory."""
        self.abandon("the device has been closed")
        while self._batches:
            batch = self._batches.pop()
            lib.vkDestroyCommandPool(self._device, batch.pool, NULL)
            lib.vkDestroyFence(self._device, batch.fence, NULL)

    def _new_batch(self) -> _Batch:
        staging = self._memory.staging(STAGING_BYTES)
        pool = create("CommandPool", self._device, vk.VkCommandPoolCreateInfo(queueFamilyIndex=self._family))
        info = vk.VkCommandBufferAllocateInfo(commandPool=pool, commandBufferCount=1)
        commands = ffi.new("VkCommandBuffer*")
        check(lib.vkAllocateCommandBuffers(self._device, ffi.addressof(info), commands), "make a command buffer")
        return _Batch(pool, commands[0], create("Fence", self._device, vk.VkFenceCreateInfo()), staging)

    def _begin(self) -> _Batch:
        self._submit()
        while not self._idle:
            self._retire()
        batch = self._idle[-1]
        batch.count = batch.staged = batch.work = 0
        self._check(lib.vkResetFences(self._device, 1, [batch.fence]), "reset a fence")
        self._check(lib.vkResetCommandPool(self._device, batch.pool, 0), "reset a command pool")
        self._check(lib.vkBeginCommandBuffer(batch.commands, ffi.addressof(_ONCE)), "record commands")
        self._open = batch
        del self._idle[-1]  # not `pop`, after which Ctrl-C could lose the batch
        return batch

    def _submit(self) -> None:
        if self._failure:
            raise DeviceError(self._failure)
        if self._open:
            self._send(self._open)

    @uninterrupted
    def _send(self, batch: _Batch) -> None:
        try:
            self._open, start = None, perf_counter()
            check(lib.vkEndCommandBuffer(batch.commands), "record commands")
            check(lib.vkQueueSubmit(self._queue, 1, ffi.addressof(batch.submission), batch.fence), "submit work")
            self._running.append(batch)
            self._pace.submitted(start)
        except DeviceError as error:
            raise self._lost(error) from None
        except BaseException:
            # A second Ctrl-C leaves it unknown whether the batch ran, and going on could give wrong results.
            self._lost("a submission was interrupted")
            raise

    def _retire(self) -> None:
        batch, result = self._running[0], vk.VK_TIMEOUT
        while result == vk.VK_TIMEOUT:
            result = lib.vkWaitForFences(self._device, 1, [batch.fence], True, _PATIENCE_NS)
        self._check(result, "finish its work")
        while batch.afterwards:
            batch.afterwards.popleft()()
        del self._running[0]  # as in `_begin`
        self._idle.append(batch)

    def _check(self, result: int, action: str) -> None:
        try:
            check(result, action)
        except DeviceError as error:
            raise self._lost(error) from None

    def _lost(self, cause: object) -> DeviceError:
        self.abandon(f"{cause}; queued work is lost, so close the device and open it again")
        return DeviceError(self._failure)
