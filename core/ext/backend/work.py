"""Estimates a launch's work, so that an engine can end a submission before a driver's watchdog does.

Windows resets a GPU whose submission runs for 2 seconds, and Linux does much the same to AMD's.
"""

from __future__ import annotations

from collections.abc import Callable
from time import perf_counter
from typing import NamedTuple

from ext.backend.engine import Launch
from ext.compiler import Kernel, Properties, walk
from ext.compiler.ir import Block, runs_once

# Some 20 ms of a compute unit at its peak, which leaves room for an estimate that is far too low.
_UNIT_BUDGET = 1 << 31
_LONGEST_PAUSE = 16  # in submissions
_LONGEST_SUBMISSION, _POLLING = 3e-4, 2e-3  # in seconds


class Cost(NamedTuple):
    """A kernel's instructions, outside its loops and inside them."""

    straight: int
    looped: int

    @classmethod
    def of(cls, kernel: Kernel) -> Cost:
        """Count them."""
        looped = _looped(kernel.body)
        return cls(sum(1 for _ in walk(kernel.body)) - looped, looped)

    def work(self, launch: Launch) -> int:
        """The instructions that all threads run, if loops make one iteration for each word of the `Pooled` buffers."""
        x, y, z = launch.grid
        threads = x * y * z * launch.group
        if not self.looped:
            return threads * self.straight
        words = sum([buffer.nbytes for buffer in launch.buffers]) >> 2
        return threads * self.straight + max(words, threads) * self.looped


def budget(properties: Properties, discrete: bool) -> int:
    """The most work for one submission. An integrated GPU waits longer for memory, and may not tell its size."""
    return properties.compute_units * _UNIT_BUDGET // (1 if discrete else 4)


def _looped(block: Block) -> int:
    return sum(
        sum(1 for _ in walk(inner)) if node.op == "loop" and not runs_once(node) else _looped(inner)
        for node in block
        for inner in node.blocks
    )


class Pace:
    """Rate-limits submissions that only start the GPU early. Each costs the host as much as many launches.

    The first after a wait is made at once, and each pause is twice as long as the one before.
    """

    def __init__(self) -> None:
        self.restart()

    def restart(self) -> None:
        """Note that the GPU is idle."""
        self._due, self._pause = 0.0, 1

    def is_due(self, work: int, budget: int) -> bool:
        """Whether the pause is over, or the waiting work will outlast a submission by far."""
        return work >= budget >> 5 or perf_counter() >= self._due

    def submitted(self, start: float) -> None:
        """Note a submission that began at this `perf_counter`, and has just ended."""
        end = perf_counter()
        self._due = end + self._pause * min(end - start, _LONGEST_SUBMISSION)
        self._pause = min(2 * self._pause, _LONGEST_PAUSE)


def poll(is_done: Callable[[], object]) -> None:
    """Spin for a while before a blocking wait, since waking up can take longer than the work."""
    end = perf_counter() + _POLLING
    while not is_done() and perf_counter() < end:
        pass
