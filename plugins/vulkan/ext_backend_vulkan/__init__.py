"""The `vulkan` backend: kernels are emitted as SPIR-V, and run on any Vulkan 1.2 device."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from types import MappingProxyType

import ext
from ext.backend import Backend, DeviceInfo, Engine, hookimpl
from ext.compiler import Compiler

EXT_CONTRACT = 1


class VulkanBackend(Backend):
    """Every device that the system's Vulkan loader lists, and that can run kernels correctly."""

    name = "vulkan"
    language = "spirv"
    priority = 70
    verified_on = "NVIDIA H100 and H200"
    emulated_on = "lavapipe"
    tested_targets = MappingProxyType({"nvidia": "on hardware", "baseline": "under emulation"})

    def probe(self) -> Sequence[DeviceInfo]:
        from ext_backend_vulkan.discovery import usable_adapters

        return [DeviceInfo(each.description, "vulkan", each.software) for each in usable_adapters()]

    def open(self, index: int) -> Engine:
        from ext_backend_vulkan.discovery import start

        return start(index)

    def is_verified(self, index: int) -> bool:
        from ext_backend_vulkan.discovery import usable_adapters

        return usable_adapters()[index].verified

    def targets(self) -> Mapping[str, Callable[[], Compiler]]:
        from ext_backend_vulkan.compiler import SpirvCompiler
        from ext_backend_vulkan.features import TARGETS

        return {name: partial(SpirvCompiler, *target) for name, target in TARGETS.items()}


@hookimpl
def ext_backends() -> list[Backend]:
    """The hook through which `ext` finds the backend."""
    return [VulkanBackend()]


@hookimpl
def ext_implement(backend: str) -> None:
    if backend == "vulkan":
        ext.fft.register(backend, ext.fft.Portable())
