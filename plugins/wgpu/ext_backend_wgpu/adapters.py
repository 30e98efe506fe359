"""The adapters that wgpu finds, and what each says of itself.

This package calls the C API (webgpu.h) that the `wgpu` package exports. Its Python classes cannot turn off
the counter that wgpu adds to every loop, and cost several times as much a launch.
"""

from __future__ import annotations

from functools import cache
from typing import Any, NamedTuple

from wgpu.backends import wgpu_native  # type: ignore[import-untyped]

from ext.backend import DeviceInfo

ffi: Any = wgpu_native.ffi
lib: Any = wgpu_native.lib

_APIS = {
    lib.WGPUBackendType_Vulkan: "vulkan",
    lib.WGPUBackendType_Metal: "metal",
    lib.WGPUBackendType_D3D12: "dx12",
    lib.WGPUBackendType_OpenGL: "opengl",
    lib.WGPUBackendType_OpenGLES: "opengl",
}
_FEATURES = {
    "immediates": lib.WGPUNativeFeature_Immediates,
    "subgroups": lib.WGPUNativeFeature_Subgroup,
    "int64": lib.WGPUNativeFeature_ShaderInt64,
    "float64": lib.WGPUNativeFeature_ShaderF64,
    "int64 atomics": lib.WGPUNativeFeature_ShaderInt64AtomicAllOps,
    "int64 min and max": lib.WGPUNativeFeature_ShaderInt64AtomicMinMax,
    "float atomics": lib.WGPUNativeFeature_ShaderFloat32Atomic,
}

# wgpu reports no subgroup sizes yet. AMD's and Intel's compilers choose one for each shader; these never do.
_NVIDIA = 0x10DE
_FIXED_SUBGROUPS = ("llvmpipe", "Apple M")


class Adapter(NamedTuple):
    """One GPU through one API. Adapters, like their instance, last as long as the process."""

    handle: Any
    info: DeviceInfo
    discrete: bool
    #: The features that this backend uses and the adapter has, with their codes.
    features: dict[str, int]
    #: A `WGPULimits`.
    limits: Any
    #: Whether every shader gets subgroups of one size.
    fixed_subgroups: bool


def text(view: Any) -> str:
    """The contents of a `WGPUStringView`."""
    return str(ffi.unpack(view.data, view.length).decode(errors="replace")) if view.data else ""


@cache
def instance() -> Any:
    """An instance of this backend's own, so that other users of the package can still configure theirs."""
    return lib.wgpuCreateInstance(ffi.new("WGPUInstanceDescriptor *"))


def all_adapters() -> list[Adapter]:
    """Hardware before software, OpenGL after the other APIs, and then discrete GPUs first."""
    count = lib.wgpuInstanceEnumerateAdapters(instance(), ffi.NULL, ffi.NULL)
    handles = ffi.new("WGPUAdapter[]", count)
    lib.wgpuInstanceEnumerateAdapters(instance(), ffi.NULL, handles)
    adapters = [adapter for adapter in map(_describe, handles) if adapter.info.api]
    return sorted(
        adapters, key=lambda each: (each.info.software, each.info.api == "opengl", not each.discrete)
    )


def _describe(handle: Any) -> Adapter:
    found, limits = ffi.new("WGPUAdapterInfo *"), ffi.new("WGPULimits *")
    lib.wgpuAdapterGetInfo(handle, found)
    lib.wgpuAdapterGetLimits(handle, limits)
    api = _APIS.get(found.backendType)
    description = ", ".join(filter(None, (text(found.device), text(found.description), f"through {api}")))
    adapter = Adapter(
        handle,
        DeviceInfo(description, api, software=found.adapterType == lib.WGPUAdapterType_CPU),
        found.adapterType == lib.WGPUAdapterType_DiscreteGPU,
        {name: code for name, code in _FEATURES.items() if lib.wgpuAdapterHasFeature(handle, code)},
        limits,
        0 < found.subgroupMinSize == found.subgroupMaxSize
        or text(found.device).startswith(_FIXED_SUBGROUPS)
        or found.vendorID == _NVIDIA,
    )
    lib.wgpuAdapterInfoFreeMembers(found[0])
    return adapter
