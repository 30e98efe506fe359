"""The `wgpu` backend: WGSL kernels on Vulkan, Metal, Direct3D 12 and OpenGL."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property, partial
from types import MappingProxyType
from typing import TYPE_CHECKING

import ext
from ext.backend import Backend, DeviceInfo, Engine, hookimpl
from ext.compiler import Compiler
from ext.errors import BackendUnavailable

if TYPE_CHECKING:
    from ext_backend_wgpu.adapters import Adapter

EXT_CONTRACT = 1


def _compiler(name: str) -> Compiler:
    from ext_backend_wgpu.compiler import WgslCompiler

    return WgslCompiler.named(name)


class WgpuBackend(Backend):
    """One device for each adapter, so a GPU that two APIs reach is listed twice."""

    name = "wgpu"
    language = "wgsl"
    priority = 60
    verified_on = "NVIDIA H100 and H200"
    emulated_on = "lavapipe"
    tested_targets = MappingProxyType({"vulkan": "on hardware", "webgpu": "under emulation"})

    @cached_property
    def _adapters(self) -> list[Adapter]:
        try:
            from ext_backend_wgpu.discovery import usable_adapters
        except (ImportError, OSError, RuntimeError) as error:
            raise BackendUnavailable(
                f"the wgpu package cannot be loaded ({error}); run `pip install 'wgpu==0.33.*'`"
            ) from error
        return usable_adapters()

    def probe(self) -> Sequence[DeviceInfo]:
        return [adapter.info for adapter in self._adapters]

    def open(self, index: int) -> Engine:
        adapter = self._adapters[index]
        from ext_backend_wgpu.discovery import start

        return start(adapter)

    def is_verified(self, index: int) -> bool:
        return self._adapters[index].nvidia

    def targets(self) -> Mapping[str, Callable[[], Compiler]]:
        return {name: partial(_compiler, name) for name in ("vulkan", "webgpu")}


@hookimpl
def ext_backends() -> list[Backend]:
    """The hook through which `ext` finds the backend."""
    return [WgpuBackend()]


@hookimpl
def ext_implement(backend: str) -> None:
    if backend == "wgpu":
        ext.fft.register(backend, ext.fft.Portable())
