"""Recorded launches, which one native call runs in turn."""

from __future__ import annotations

import ctypes
import math
from collections.abc import Sequence
from time import perf_counter
from typing import Any

from ext.backend import Launch
from ext_backend_cpu.workers import Planned, Workers

_PART_SECONDS = 1e-6  # the least work that is worth handing to another thread
_TIMED_RUNS = 2  # the first meets cold caches


class Recording:
    """Its first runs time each launch, to learn how many parts that is worth."""

    def __init__(self, launches: Sequence[Launch], varying: Sequence[int], scratch: Any, most_parts: int) -> None:
        self._programs, self._scratch = [launch.program for launch in launches], scratch
        self._buffers = [[*launch.buffers, scratch] for launch in launches]
        self._parameters = [ctypes.create_string_buffer(launch.parameters) for launch in launches]
        self._table = (Planned * len(launches))(
            *(
                Planned(
                    launch.program.entry, buffers, ctypes.addressof(block), min(math.prod(launch.extents), most_parts)
                )
                for launch, buffers, block in zip(launches, self._buffers, self._parameters)
            )
        )
        self._varying = [(self._buffers[position], self._parameters[position]) for position in varying]
        self._seconds, self._runs = [math.inf] * len(launches), 0
        for buffers, _ in self._varying:
            buffers.clear()

    def run(self, workers: Workers, varied: Sequence[Launch]) -> None:
        """Run it with these launches in the varying places."""
        try:
            for (buffers, block), launch in zip(self._varying, varied):
                buffers[:] = launch.buffers
                buffers.append(self._scratch)
                block.raw = launch.parameters
            if self._runs < _TIMED_RUNS:
                self._time(workers)
            else:
                workers.run_all(self._table)
        finally:
            for buffers, _ in self._varying:
                buffers.clear()

    def _time(self, workers: Workers) -> None:
        def seconds(count: int, position: int) -> float:
            launches = (Planned * count).from_buffer(self._table, position * ctypes.sizeof(Planned))
            start = perf_counter()
            workers.run_all(launches)
            return perf_counter() - start

        idle = min(seconds(0, 0) for _ in range(3))
        self._seconds = [min(least, seconds(1, position) - idle) for position, least in enumerate(self._seconds)]
        self._runs += 1
        for planned, taken in zip(self._table, self._seconds) if self._runs == _TIMED_RUNS else ():
            planned.parts = max(min(planned.parts, int(taken / _PART_SECONDS) // 2), 1)
