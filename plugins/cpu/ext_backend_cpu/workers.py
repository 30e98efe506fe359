"""Starts and drives the native threads of `workers.ll`.

They are made, and sleep, through CPython's portable thread layer, but never take the GIL. So nothing that
they touch may be freed, not even at exit.
"""

from __future__ import annotations

import ctypes
import sys
import time
from ctypes import c_char_p, c_int, c_int64, c_size_t, c_ulong, c_void_p, py_object
from pathlib import Path
from typing import Any

from ext_backend_cpu import toolchain

# About 200 us, which bridges the Python between two ops. Waking a thread that sleeps takes tens of them.
_SPINS = 8192
_LINE = 128  # processors fetch cache lines in pairs
_PAUSES = {
    "x86_64": ("declare void @llvm.x86.sse2.pause()", "call void @llvm.x86.sse2.pause()"),
    "aarch64": ("declare void @llvm.aarch64.isb(i32)", "call void @llvm.aarch64.isb(i32 15)"),
}


class _Pool(ctypes.Structure):
    _fields_ = (
        ("job", c_int64 * 7),
        ("acquire", c_void_p),
        ("release", c_void_p),
        ("spins", c_int64),
        ("yield_", c_void_p),
    )


class _Worker(ctypes.Structure):
    _fields_ = (("state", c_int64 * 2), ("lock", c_void_p), ("pool", c_void_p), ("number", c_int64))


class Planned(ctypes.Structure):
    """One launch of a sequence."""

    _fields_ = (("kernel", c_void_p), ("buffers", py_object), ("parameters", c_void_p), ("parts", c_int64))


def _python(name: str, result: Any, *parameters: Any) -> Any:
    return ctypes.PYFUNCTYPE(result, *parameters)((name, ctypes.pythonapi))


def _system_yield() -> Any:
    if sys.platform == "win32":
        return ctypes.windll.kernel32.SwitchToThread
    return ctypes.CDLL(None).sched_yield


def source(architecture: str) -> str:
    """The pool's LLVM text for a processor. Arm's pause is an instruction barrier, which x86 has no need of."""
    declaration, call = _PAUSES.get(architecture, ("", ""))
    text = Path(__file__).with_suffix(".ll").read_text().replace("REFETCH", call * (architecture == "aarch64"))
    return text.replace("DECLARE_PAUSE", declaration).replace("PAUSE", call)


class Workers:
    """A team of `threads`, counting the one that launches. Fewer if the system refuses to start some."""

    def __init__(self, threads: int) -> None:
        image = toolchain.resident(source(toolchain.host().architecture))
        signature = ctypes.CFUNCTYPE(None, c_void_p, c_void_p, py_object, c_char_p, c_int64, c_int64)
        self._parallel_for = signature(image.address("ext_parallel_for"))
        self._sequence = ctypes.CFUNCTYPE(None, c_void_p, c_void_p, c_int64, c_int64)(image.address("ext_sequence"))
        self._dismiss = ctypes.CFUNCTYPE(c_int, c_void_p, c_int64)(image.address("ext_dismiss"))

        memory = _python("PyMem_RawCalloc", c_void_p, c_size_t, c_size_t)(threads + 2, _LINE)
        if not memory:
            raise MemoryError("no memory for the cpu backend's threads")
        self._pool = memory + -memory % _LINE
        pool, acquire = (
            _Pool.from_address(self._pool),
            _python("PyThread_acquire_lock", c_int, c_void_p, c_int),
        )
        pool.acquire = ctypes.cast(acquire, c_void_p)
        pool.release = ctypes.cast(_python("PyThread_release_lock", None, c_void_p), c_void_p)
        pool.spins, pool.yield_ = _SPINS, ctypes.cast(_system_yield(), c_void_p)

        new_lock = _python("PyThread_allocate_lock", c_void_p)
        start = _python("PyThread_start_new_thread", c_ulong, c_void_p, c_void_p)
        self.threads = 0
        for number in range(threads):
            worker = _Worker.from_address(self._pool + (number + 1) * _LINE)
            worker.lock, worker.pool, worker.number = new_lock(), self._pool, number
            if not worker.lock:
                raise MemoryError("no memory for the cpu backend's threads")
            acquire(worker.lock, 1)
            if number and start(image.address("ext_serve"), ctypes.addressof(worker)) == c_ulong(-1).value:
                break
            self.threads += 1

    def run(self, kernel: int, buffers: list[Any], parameters: bytes, parts: int) -> None:
        """Run a kernel in about this many parts, without the GIL, and wait for it."""
        team = min(parts, self.threads)
        self._parallel_for(self._pool, kernel, buffers, parameters, team, -(-parts // team))

    def run_all(self, launches: Any) -> None:
        """Run an array of `Planned` launches in turn, without the GIL."""
        self._sequence(self._pool, launches, len(launches), self.threads)

    def dismiss(self) -> None:
        """End the threads, once the present launch is done. Later launches run on their caller's thread."""
        while not self._dismiss(self._pool, self.threads):
            time.sleep(0.001)
