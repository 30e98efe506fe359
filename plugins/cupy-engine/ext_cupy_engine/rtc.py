"""NVRTC and hiprtc, whose C interfaces differ only in their names. Neither needs a driver."""

from __future__ import annotations

import ctypes
from collections.abc import Sequence
from typing import Any

from ext.errors import CompileError


class RuntimeCompiler:
    """One loaded library. Its functions start with `prefix`, and `binary` is its word for the compiled code."""

    def __init__(self, library: ctypes.CDLL, prefix: str, binary: str) -> None:
        self._library = library
        self._prefix = prefix
        self._binary = binary
        major, minor = ctypes.c_int(), ctypes.c_int()
        self._call("Version", ctypes.byref(major), ctypes.byref(minor))
        self.version = (major.value, minor.value)

    def compile(self, source: str, options: Sequence[str], name: str) -> bytes:
        """The machine code for one translation unit."""
        program = ctypes.c_void_p()
        self._call("CreateProgram", ctypes.byref(program), source.encode(), b"kernel.cu", 0, None, None)
        try:
            flags = (ctypes.c_char_p * len(options))(*(option.encode() for option in options))
            if self._library[f"{self._prefix}CompileProgram"](program, len(options), flags):
                log = self._fetch(program, "ProgramLog").rstrip(b"\0").decode(errors="replace")
                raise CompileError(f"{self._prefix} could not compile {name}:\n{log}")
            return self._fetch(program, self._binary)
        finally:
            self._call("DestroyProgram", ctypes.byref(program))

    def architectures(self) -> list[int]:
        """The compute capabilities that NVRTC compiles for, such as 90. hiprtc cannot tell."""
        count = ctypes.c_int()
        self._call("GetNumSupportedArchs", ctypes.byref(count))
        found = (ctypes.c_int * count.value)()
        self._call("GetSupportedArchs", found)
        return list(found)

    def _fetch(self, program: ctypes.c_void_p, what: str) -> bytes:
        size = ctypes.c_size_t()
        self._call(f"Get{what}Size", program, ctypes.byref(size))
        data = ctypes.create_string_buffer(size.value + 1)
        self._call(f"Get{what}", program, data)
        return data.raw[: size.value]

    def _call(self, function: str, *args: Any) -> None:
        if status := self._library[self._prefix + function](*args):
            raise CompileError(f"{self._prefix}{function} failed with status {status}")
