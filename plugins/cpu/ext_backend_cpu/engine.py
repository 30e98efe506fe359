"""The engine: pooled host memory, loaded programs, and whether a launch is worth other threads."""

from __future__ import annotations

import ctypes
import itertools
import math
import os
import threading
import weakref
from collections.abc import Sequence
from time import perf_counter
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ext.backend import HostEngine, Launch, Pool, uninterrupted
from ext.backend.engine import Routine
from ext.cache import Memo
from ext.compiler import ENTRY_POINT, Kernel
from ext.errors import BackendUnavailable, InvalidArgument, OutOfMemory, Unsupported
from ext_backend_cpu import abi, toolchain
from ext_backend_cpu.compiler import LlvmCompiler
from ext_backend_cpu.sequences import Recording
from ext_backend_cpu.targets import NAMED
from ext_backend_cpu.workers import Workers

#: From here up, malloc may hand out fresh pages, whose faults cost more than most kernels do.
POOLED_BYTES = 1 << 16
# A launch that is this short, by its instruction count or by the clock, gains nothing from other threads.
_BRIEF_INSTRUCTIONS = 1 << 17
_BRIEF_SECONDS = 8e-6
# Enough that a thread which starts late or is interrupted holds nobody up for long.
_PARTS_PER_THREAD = 16

_WHOLE = ctypes.CFUNCTYPE(None, ctypes.py_object, ctypes.c_char_p)


class Program:
    """A loaded kernel."""

    __slots__ = ("image", "entry", "whole", "scratch_bytes", "uses_amx", "brief_groups", "brief", "__weakref__")

    def __init__(self, code: bytes, group: int) -> None:
        self.image = toolchain.Image(code)
        self.entry = self.image.address(ENTRY_POINT)
        self.whole = _WHOLE(self.image.address(abi.WHOLE))
        facts = abi.Facts.from_address(self.image.address(abi.FACTS))
        self.scratch_bytes: int = facts.scratch_bytes
        self.uses_amx = bool(facts.uses_amx)
        #: Launches of up to this many groups are brief, whatever their data.
        self.brief_groups = _BRIEF_INSTRUCTIONS // (facts.instructions * group) if facts.instructions else 0
        #: For larger ones, by their parameters: whether the clock has found them brief.
        self.brief: Memo[bytes, bool] = Memo(256)


class _Block(NamedTuple):
    owner: NDArray[np.uint8]
    address: int


def _new_block(nbytes: int) -> _Block:
    owner = np.empty(nbytes + abi.ALIGNMENT, np.uint8)  # NumPy asks for huge pages where they help
    address = owner.ctypes.data
    return _Block(owner, address + -address % abi.ALIGNMENT)


class CpuEngine(HostEngine):
    """A launch returns when it is done, so there is never queued work."""

    def __init__(self, compiler: LlvmCompiler) -> None:
        abi.check()
        super().__init__(compiler)
        self._target = compiler.target
        self._threads = compiler.properties.compute_units
        self._pool = Pool(_new_block, lambda block: None)
        self._workers: Workers | None = None
        _engines.add(self)

    @classmethod
    def from_environment(cls) -> CpuEngine:
        """The engine that `EXT_CPU_TARGET` and `EXT_NUM_THREADS` describe."""
        name = os.environ.get("EXT_CPU_TARGET") or "native"
        if name != "native":
            if name not in NAMED:
                raise InvalidArgument(f"EXT_CPU_TARGET is {name!r}; use one of native, {', '.join(NAMED)}")
            host, target = toolchain.host(), NAMED[name]
            features = (feature[1:] for feature in target.features.split(","))
            if target.architecture != host.architecture or not all(map(host.has, features)):
                raise BackendUnavailable(f"this processor cannot run code for EXT_CPU_TARGET={name}; unset it")
        return cls(LlvmCompiler.named(name))

    def allocate(self, nbytes: int) -> Any:
        if nbytes < POOLED_BYTES:
            return np.empty(nbytes, np.uint8)
        with _lock:
            pooled = self._pool.allocate(nbytes)
        return self.import_memory(pooled.memory.address, nbytes, pooled)

    def load(self, kernel: Kernel, code: bytes) -> Program:
        program = Program(code, kernel.group_size(self.properties.group_size))
        if program.uses_amx and not self._enable("amx"):
            raise Unsupported(f"{kernel.name} was compiled for AMX, which this process cannot use")
        return program

    def _enable(self, family: str) -> bool:
        from ext_backend_cpu import amx

        return family == "amx" and family in self.properties.intrinsics and amx.enable(self._target)

    def launch(self, launch: Launch) -> None:
        program, buffers, parameters, grid, _, extents = launch
        if program.__class__ is Routine:
            program.call(buffers, parameters)
            return
        if program.scratch_bytes:
            buffers = [*buffers, self._scratch(program.scratch_bytes)]
        if grid[0] <= program.brief_groups or self._threads == 1:
            program.whole(buffers, parameters)
            return
        parts = min(math.prod(extents), self._threads * _PARTS_PER_THREAD)
        brief = parts == 1 or program.brief.get(parameters)
        start = perf_counter()
        if brief:
            program.whole(buffers, parameters)
            if perf_counter() - start > _BRIEF_SECONDS:
                program.brief.put(parameters, False)
            return
        self.workers().run(program.entry, buffers, parameters, parts)
        if brief is None and perf_counter() - start < _BRIEF_SECONDS:
            program.brief.put(parameters, True)

    def record(self, launches: Sequence[Launch], varying: Sequence[int]) -> list[tuple[Any, int]]:
        """Each run of kernels is one native call. A part comes with the number of its launches that vary."""
        parts, varies = list[tuple[Any, int]](), set(varying)
        runs = itertools.groupby(enumerate(launches), lambda each: each[1].program.__class__ is Routine)
        scratch = self._scratch(max(getattr(launch.program, "scratch_bytes", 0) for launch in launches))
        for are_routines, run in runs:
            positions, own = zip(*run)
            given = [n for n, position in enumerate(positions) if position in varies]
            if are_routines:
                parts.append((super().record(own, given), len(given)))
            else:
                parts.append((Recording(own, given, scratch, self._threads * _PARTS_PER_THREAD), len(given)))
        return parts

    def replay(self, recording: list[tuple[Any, int]], varied: Sequence[Launch]) -> None:
        start = 0
        for part, count in recording:
            own = varied[start : (start := start + count)]
            part.run(self.workers(), own) if part.__class__ is Recording else super().replay(part, own)

    def workers(self) -> Workers:
        """The thread pool, which starts when it is first needed."""
        return self._workers or self._start_workers()

    @uninterrupted
    def _start_workers(self) -> Workers:
        # Starting takes the toolchain's lock, which a fork takes too, so it must not happen under ours.
        started = Workers(self._threads)
        with _lock:
            workers = self._workers = self._workers or started
        if workers is not started:
            started.dismiss()
        return workers

    def bytes_in_use(self) -> int:
        """Only pooled buffers are counted."""
        with _lock:
            return self._pool.bytes_in_use()

    def trim(self) -> None:
        with _lock:
            self._pool.trim()

    def close(self) -> None:
        with _lock:
            workers, self._workers, self._threads = self._workers, None, 1
        if workers:
            workers.dismiss()
        self.trim()

    def _scratch(self, each: int) -> Any:
        nbytes = each * self.properties.compute_units + abi.ALIGNMENT
        try:
            return self.allocate(nbytes)
        except MemoryError:
            self.trim()
        try:
            return self.allocate(nbytes)
        except MemoryError as error:
            raise OutOfMemory(f"cpu cannot allocate {nbytes} bytes for local and shared arrays") from error


_lock = threading.RLock()
_engines: weakref.WeakSet[CpuEngine] = weakref.WeakSet()


def _after_fork() -> None:
    _lock.release()
    for engine in _engines:
        engine._workers = None  # a child has none of its parent's threads


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_after_fork)
