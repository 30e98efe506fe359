"""Builds OpenCL C with a device's driver, into binaries that the core's disk cache keeps."""

from __future__ import annotations

import sqlite3

import pyopencl as cl

# The public `Program` keeps an unbounded cache of its own, and turns build logs into warnings.
from pyopencl._cl import _Program

from ext.compiler import ENTRY_POINT, Kernel
from ext.errors import CompileError, ResourceLimit
from ext_backend_opencl import devices, pocl
from ext_backend_opencl.compiler import OpenCLCompiler

# A CPU runs a whole group on one thread's stack, and overflowing that ends the process.
_STACK_BYTES = 2 << 20


class DeviceCompiler(OpenCLCompiler):
    """The compiler of one device."""

    def __init__(self, context: cl.Context, device: cl.Device) -> None:
        super().__init__(devices.properties_of(device), devices.dialect_of(device))
        self._context = context
        self._device = device
        self._pocl = device.platform.name == pocl.PLATFORM
        self._flags = "-cl-std=CL1.2 -w"
        if device.single_fp_config & cl.device_fp_config.CORRECTLY_ROUNDED_DIVIDE_SQRT:
            self._flags += " -cl-fp32-correctly-rounded-divide-sqrt"
        # Loading follows compiling, and need not build the same program again.
        self._latest: tuple[bytes, _Program] | None = None

    def version(self) -> str:
        device = self._device
        driver = (device.platform.version, device.name, device.version, device.driver_version)
        return repr((self.dialect, self._flags, driver))

    def check(self, kernel: Kernel) -> None:
        super().check(kernel)
        needed = kernel.array_bytes("local") * kernel.group_size(self.properties.group_size)
        if needed > _STACK_BYTES and devices.is_processor(self._device):
            raise ResourceLimit.over(kernel.name, "bytes of local arrays in a group", needed, _STACK_BYTES)

    def compile(self, kernel: Kernel) -> bytes:
        source = self.source(kernel)
        if self._pocl:
            # PoCL compiles at the first launch, into a cache of its own, even when it is given a binary.
            return source.encode()
        program = self._from_source(kernel.name, source)
        binaries: list[bytes] = program.get_info(cl.program_info.BINARIES)  # type: ignore[assignment]
        self._latest = binaries[0], program
        return binaries[0]

    def entry_point(self, kernel: Kernel, code: bytes) -> cl.Kernel:
        """The kernel function in code that `compile` made, in this process or another."""
        if self._pocl:
            return _function(self._from_source(kernel.name, code.decode()))
        latest = self._latest
        if latest and latest[0] is code:
            return _function(latest[1])
        try:
            program = _Program(self._context, [self._device], [code])
            program._build(self._flags.encode())
            return _function(program)
        except cl.Error:
            # A driver may refuse its own binary after an update that did not change its version.
            return _function(self._from_source(kernel.name, self.source(kernel)))

    def _from_source(self, name: str, source: str) -> _Program:
        attempts = pocl.builds(source, self._device.driver_version) if self._pocl else [(source, "")]
        for text, flags in attempts:
            program = _Program(self._context, text)
            try:
                program._build((self._flags + flags).encode())
            except cl.Error as error:
                reason = f"{error}\n{program.get_build_info(self._device, cl.program_build_info.LOG)}"
            else:
                return program
        raise CompileError(f"the OpenCL driver could not compile {name}: {reason}")


def _function(program: _Program) -> cl.Kernel:
    try:
        return cl.Kernel(program, ENTRY_POINT)
    except (OSError, sqlite3.Error):
        # pyopencl caches an invoker on disk for each argument count, and fails if the home folder is read-only.
        cl._PYOPENCL_NO_CACHE = True
        return cl.Kernel(program, ENTRY_POINT)
