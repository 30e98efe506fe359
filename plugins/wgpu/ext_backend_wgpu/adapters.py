"""The adapters that wgpu finds, and what each says of itself.

This package calls the C API (webgpu.h) that the `wgpu` package exports. Its Python classes cannot turn off
the counter that wgpu adds to every loop, and cost several times as much a launch.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from wgpu.backends import wgpu_native  # type: ignore[import-untyped]

from ext.backend import DeviceInfo

ffi: Any = wgpu_native.ffi
lib: Any = wgpu_native.lib

# Constants of wgpu.h that cffi cannot evaluate.
_PRIMARY_APIS, _OPENGL, _FLAGS_FROM_ENVIRONMENT = 0b1101, 0b10, 1 << 27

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
    """One GPU through one API. Adapters last as long as the process."""

    handle: Any
    info: DeviceInfo
    discrete: bool
    #: The features that this backend uses and the adapter has, with their codes.
    features: dict[str, int]
    #: A `WGPULimits`.
    limits: Any
    #: Whether every shader gets subgroups of one size.
    fixed_subgroups: bool
    #: Whether this is NVIDIA's own Vulkan driver.
    nvidia: bool = False


def text(view: Any) -> str:
    """The contents of a `WGPUStringView`."""
    return str(ffi.unpack(view.data, view.length).decode(errors="replace")) if view.data else ""


def adapters(keep: Callable[[Adapter], bool], *, primary: bool = True, opengl: bool = True) -> list[Adapter]:
    """Those that `keep` accepts: hardware before software, OpenGL after the other APIs, discrete GPUs first."""
    found = (_search(_PRIMARY_APIS, keep) if primary else []) + (_search(_OPENGL, keep) if opengl else [])
    return sorted(found, key=lambda each: (each.info.software, each.info.api == "opengl", not each.discrete))


def _search(apis: int, keep: Callable[[Adapter], bool]) -> list[Adapter]:
    # An instance of this backend's own lets other users of the package configure theirs.
    fields = {
        "chain": (ffi.NULL, lib.WGPUSType_InstanceExtras),
        "backends": apis,
        "flags": _FLAGS_FROM_ENVIRONMENT,
    }
    extras = ffi.new("WGPUInstanceExtras *", fields)
    instance = lib.wgpuCreateInstance(ffi.new("WGPUInstanceDescriptor *", [ffi.addressof(extras, "chain")]))
    handles = ffi.new("WGPUAdapter[]", lib.wgpuInstanceEnumerateAdapters(instance, ffi.NULL, ffi.NULL))
    lib.wgpuInstanceEnumerateAdapters(instance, ffi.NULL, handles)
    kept = []
    for adapter in map(_describe, handles):
        if adapter.info.api and keep(adapter):
            kept.append(adapter)
        else:
            lib.wgpuAdapterRelease(adapter.handle)
    # Each adapter keeps its instance. One that has none must go: Mesa's idle threads crash a forked child's exit.
    lib.wgpuInstanceRelease(instance)
    return kept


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
        found.vendorID == _NVIDIA and api == "vulkan" and "Mesa" not in description,
    )
    lib.wgpuAdapterInfoFreeMembers(found[0])
    return adapter
