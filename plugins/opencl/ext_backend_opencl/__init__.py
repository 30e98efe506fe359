"""The `opencl` backend. Importing it loads neither pyopencl nor the printer."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from types import MappingProxyType

import ext
from ext.backend import Backend, DeviceInfo, Engine, hookimpl
from ext.compiler import Compiler
from ext.errors import BackendUnavailable

EXT_CONTRACT = 1


class OpenCLBackend(Backend):
    """The OpenCL 1.2 devices of every installed platform."""

    name = "opencl"
    language = "opencl"
    priority = 50
    verified_on = "NVIDIA H100 and H200"
    emulated_on = "PoCL"
    tested_targets = MappingProxyType({"nvidia": "on hardware", "generic": "under emulation"})

    def probe(self) -> Sequence[DeviceInfo]:
        try:
            from ext_backend_opencl import devices
        except ImportError as error:
            raise BackendUnavailable(f"pyopencl cannot be imported ({error}); install pyopencl") from error
        return [devices.describe(device) for device in devices.usable()]

    def open(self, index: int) -> Engine:
        from ext_backend_opencl import devices
        from ext_backend_opencl.engine import OpenCLEngine

        return OpenCLEngine(devices.usable()[index])

    def is_verified(self, index: int) -> bool:
        from ext_backend_opencl import devices

        return devices.usable()[index].platform.name == "NVIDIA CUDA"

    def targets(self) -> Mapping[str, Callable[[], Compiler]]:
        from ext_backend_opencl.compiler import TARGETS

        return TARGETS


@hookimpl
def ext_backends() -> list[Backend]:
    """The hook through which `ext` finds the backend."""
    return [OpenCLBackend()]


@hookimpl
def ext_implement(backend: str) -> None:
    if backend == "opencl":
        ext.fft.register(backend, ext.fft.Portable())
