"""Decides which adapters can be used, and starts an engine with an adapter's own limits."""

from __future__ import annotations

import hashlib
import os
import re

from ext.cache import DiskCache
from ext.compiler import Properties, dtypes_with
from ext.errors import BackendUnavailable, ExtError
from ext_backend_wgpu import software_gl, trials
from ext_backend_wgpu.adapters import Adapter, adapters
from ext_backend_wgpu.compiler import WgslCompiler
from ext_backend_wgpu.dialect import Dialect
from ext_backend_wgpu.engine import WgpuEngine
from ext_backend_wgpu.gpu import Gpu
from ext_backend_wgpu.queue import Queue

# A folded grid is rounded up to whole rows, whose spare groups start and do nothing. Short rows waste few.
_ROW_GROUPS = 4096
# NVIDIA's driver fails to compile a kernel with over 15 KiB of local arrays, and wgpu then treats the device as lost.
_NVIDIA_LOCAL_BYTES = 15360


def usable_adapters() -> list[Adapter]:
    """The adapters that compute correctly, best first."""
    known = software_gl.flaws()
    usable, flaws = examine(opengl=known is None)
    if not usable:
        cause = "; ".join(flaws + (known or [])) or "wgpu found no adapter"
        raise BackendUnavailable(f"{cause}; install a driver for the GPU, or a recent lavapipe (Mesa 26 works)")
    return usable


def examine(*, primary: bool = True, opengl: bool = True) -> tuple[list[Adapter], list[str]]:
    """The usable adapters of some APIs, and what is wrong with each of the others."""
    flaws = []

    def keep(adapter: Adapter) -> bool:
        flaw = _flaw(adapter)
        if flaw:
            flaws.append(f"{adapter.info.description}, {flaw}")
        return not flaw

    return adapters(keep, primary=primary, opengl=opengl), flaws


def _flaw(adapter: Adapter) -> str | None:
    info, limits = adapter.info, adapter.limits
    # On NVIDIA wgpu gets an OpenGL 3.3 context, for which it reports limits and cannot compile.
    old_opengl = info.api == "opengl" and re.search(r", (3\.\d|4\.[012])\b", info.description)
    if old_opengl or limits.maxStorageBuffersPerShaderStage < 8 or limits.maxComputeWorkgroupSizeX < 128:
        return "has too little support for compute shaders"
    if not info.software and info.api != "opengl":
        return None
    # The description names the driver's version. Keeping the verdict spares each process a device's start.
    disk = DiskCache.from_environment()
    key = hashlib.sha256(f"wgpu: long loops on {adapter.info.description}".encode()).hexdigest()
    verdict = disk.get(key)
    if verdict is None:
        try:
            queue = Queue(Gpu(adapter))
            try:
                verdict = b"whole" if trials.finishes_long_loops(queue) else b"cut"
            finally:
                queue.close()
        except ExtError as error:
            return f"failed a trial ({error})"
        disk.put(key, verdict)
    return None if verdict == b"whole" else "silently cuts long loops short"


def start(adapter: Adapter) -> WgpuEngine:
    """An engine on a new device."""
    queue = Queue(Gpu(adapter))
    try:
        return WgpuEngine(queue, WgslCompiler(_properties(queue), _dialect(queue)))
    except ExtError:
        queue.close()
        raise


def _properties(queue: Queue) -> Properties:
    adapter = queue.gpu.adapter
    limits, features, groups = (
        adapter.limits,
        adapter.features,
        adapter.limits.maxComputeWorkgroupsPerDimension,
    )
    return Properties(
        dtypes=dtypes_with(int64="int64" in features, float64="float64" in features),
        subgroup_size=trials.subgroup_size(queue),
        # WebGPU does not say how many units a GPU has.
        compute_units=(os.cpu_count() or 1) if adapter.info.software else 96 if adapter.discrete else 16,
        max_group_size=limits.maxComputeInvocationsPerWorkgroup,
        max_groups=(min(groups, _ROW_GROUPS), groups, groups),
        max_shared_bytes=limits.maxComputeWorkgroupStorageSize & -16,
        max_local_bytes=_NVIDIA_LOCAL_BYTES if adapter.nvidia else Properties().max_local_bytes,
        max_buffers=min(limits.maxStorageBuffersPerShaderStage, limits.maxBindingsPerBindGroup, 256),
        max_buffer_bytes=min(limits.maxStorageBufferBindingSize, limits.maxBufferSize) & -256,
        atomics_64="int64" in features and "int64 atomics" in features,
    )


def _dialect(queue: Queue) -> Dialect:
    adapter = queue.gpu.adapter
    # On OpenGL wgpu imitates immediates with one call for each field.
    immediates = "immediates" in adapter.features and adapter.info.api != "opengl"
    return Dialect(
        max_group_x=adapter.limits.maxComputeWorkgroupSizeX,
        immediate_bytes=adapter.limits.maxImmediateSize if immediates else 0,
        float_atomics="float atomics" in adapter.features,
        component_writes=adapter.info.api == "vulkan",
        exact_rounding=adapter.info.software,
        rounds_doubles=not adapter.info.software,
        accurate=trials.accurate_instructions(queue),
    )
