"""The `metal` backend. Importing it loads neither PyObjC nor the printer."""

from __future__ import annotations

import sys
from collections.abc import Callable, Mapping, Sequence

import ext
from ext.backend import Backend, DeviceInfo, Engine, hookimpl
from ext.compiler import Compiler
from ext.errors import BackendUnavailable

EXT_CONTRACT = 1


class MetalBackend(Backend):
    """The GPUs of a Mac. It is written against Apple's documentation, and has not run on one."""

    name = "metal"
    language = "msl"
    priority = 80

    def probe(self) -> Sequence[DeviceInfo]:
        try:
            from ext_backend_metal import devices
        except ImportError as error:
            reason = f"PyObjC cannot be imported ({error}); install pyobjc-framework-Metal"
            if sys.platform != "darwin":
                reason = f"Metal exists only on macOS, and this is {sys.platform}; use vulkan, wgpu or opencl"
            raise BackendUnavailable(reason) from error
        return [DeviceInfo(str(device.name()), api="metal") for device in devices.usable()]

    def open(self, index: int) -> Engine:
        from ext_backend_metal import devices
        from ext_backend_metal.engine import MetalEngine

        return MetalEngine(devices.usable()[index])

    def targets(self) -> Mapping[str, Callable[[], Compiler]]:
        from ext_backend_metal.compiler import TARGETS

        return TARGETS


@hookimpl
def ext_backends() -> list[Backend]:
    """The hook through which `ext` finds the backend."""
    return [MetalBackend()]


@hookimpl
def ext_implement(backend: str) -> None:
    if backend == "metal":
        ext.fft.register(backend, ext.fft.Portable())
