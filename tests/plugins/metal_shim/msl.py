"""Checks MSL for what C++ would wrongly accept, builds it with clang++, and runs it."""

from __future__ import annotations

import ctypes
import re
import subprocess
import tempfile
import threading
from collections.abc import Sequence
from functools import cache
from pathlib import Path

HERE = Path(__file__).parent
CLANG = (
    "clang++-19",
    "-std=c++17",
    "-shared",
    "-fPIC",
    "-fno-exceptions",
    "-U_FORTIFY_SOURCE",
    "-x",
    "c++",
    "-",
)
STRICT = (
    "-O0",
    "-nostdinc",
    "-nostdlib",
    "-lgcc",
    "-Werror",
    "-Wno-tautological-compare",
    f"-I{HERE / 'include'}",
)
SLOTS = 31

_TYPE = r"(?:void|bool|half|float|Params|(?:any_|atomic_)?u?(?:char|short|int|long)[234]?)"
_FORBIDDEN = {
    r"\bdouble\b": "there is no double",
    r"\blong\s+long\b|\b\d+u?ll\b|\b\d+U?LL\b": "there is no long long",
    r"(?<![\w.])\d+(?:\.\d*(?:e[-+]?\d+)?|e[-+]?\d+)(?![\w.])": "a float literal needs its suffix",
    r"\b(?:goto|new|delete|throw|try|virtual|static|extern|register|asm)\b": "MSL lacks this keyword",
    r"\b__builtin_\w+|\bshim_\w+": "this is no MSL function",
    rf"(?<!device )(?<!constant )(?<!threadgroup )\b{_TYPE}\s*[*&]": "a pointer needs an address space",
    rf"\([\w ]*\b{_TYPE}\s*\*\)": "a C cast could hide a change of address space; use reinterpret_cast",
}
_KERNEL = re.compile(
    r"(?:\[\[max_total_threads_per_threadgroup\((\d+)\)\]\]\s*)?kernel void (\w+)\((.*?\]\])\)\s*\{",
    re.DOTALL,
)
_ARGUMENT = re.compile(r"\s*(.+?)\s*\w+ \[\[(\w+)(?:\((\d+)\))?\]\]\s*")
_BUILT_IN = {
    ("uint3", "threadgroup_position_in_grid"): "uint3{group[0], group[1], group[2]}",
    ("uint", "thread_index_in_threadgroup"): "own",
}
_FAULTS = (
    None,
    "only some threads reached a barrier",
    "simd_shuffle read a lane that is not active",
    "only some lanes reached a matrix product",
)
_running = threading.Lock()


class InvalidMsl(Exception):
    """Source that Metal's compiler would refuse."""


class Function:
    """The one kernel of a library."""

    def __init__(self, source: str) -> None:
        for pattern, reason in _FORBIDDEN.items():
            if found := re.search(pattern, source):
                raise InvalidMsl(f"{found[0]!r}: {reason}")
        header = _KERNEL.search(source)
        if not header:
            raise InvalidMsl("there is no kernel")
        self.max_threads = int(header[1] or 1024)
        self.name = header[2]
        self.slots: list[int] = []
        values = ", ".join(map(self._argument, header[3].split(",")))
        self._cooperates = any(word in source for word in ("threadgroup_barrier", "simd_shuffle", "simdgroup_"))
        # One group runs at a time, so static storage serves as its memory.
        text = re.sub(r"(?m)^(\s*)(threadgroup \w+ \w+\[)", r"\1static \2", source)
        text = text.replace(header[0], re.sub(r"\[\[.*?\]\]", "", header[0]))
        text += f"""
            extern "C" void run_thread(void** buffers, const uint* group, uint own) {{
              {self.name}({values});
            }}
            extern "C" int parameter_bytes() {{ return {"sizeof(Params)" if "Params" in source else 0}; }}
        """
        with _running:  # kernels compile in parallel, and all must link to the one scheduler
            _scheduler()
        self._library = _build(text, STRICT, ctypes.RTLD_LOCAL)
        self.parameter_bytes = int(self._library.parameter_bytes())

    def _argument(self, text: str) -> str:
        match = _ARGUMENT.fullmatch(text)
        if match and (match[1], match[2]) in _BUILT_IN:
            return _BUILT_IN[match[1], match[2]]
        if not match or match[2] != "buffer" or not re.match("(const )?device |constant ", match[1]):
            raise InvalidMsl(f"{text.strip()!r} is not an argument of a kernel")
        slot = int(match[3])
        if slot >= SLOTS or slot in self.slots:
            raise InvalidMsl(f"buffer({slot}) is taken or out of bounds")
        self.slots.append(slot)
        return f"{'*' * match[1].endswith('&')}({match[1][:-1]}*)buffers[{slot}]"

    def run(self, addresses: Sequence[int], grid: Sequence[int], threads: int) -> str | None:
        """Run a grid on the memory bound at each slot, and say what undefined thing it did, if any."""
        buffers, groups = (ctypes.c_void_p * SLOTS)(*addresses), (ctypes.c_uint * 3)(*grid)
        with _running:
            outcome = _scheduler().shim_dispatch(self._library.run_thread, buffers, groups, threads, self._cooperates)
        return _FAULTS[int(outcome)]


@cache
def _scheduler() -> ctypes.CDLL:
    return _build((HERE / "scheduler.cpp").read_text(), ("-O1",), ctypes.RTLD_GLOBAL)


def _build(text: str, flags: Sequence[str], mode: int) -> ctypes.CDLL:
    with tempfile.TemporaryDirectory() as folder:
        path = f"{folder}/library.so"
        done = subprocess.run([*CLANG, *flags, "-o", path], input=text, capture_output=True, text=True, check=False)
        if done.returncode:
            raise InvalidMsl(done.stderr)
        return ctypes.CDLL(path, mode)
