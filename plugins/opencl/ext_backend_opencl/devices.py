"""Finds the OpenCL devices, and reads what each can do."""

from __future__ import annotations

import re

import pyopencl as cl

from ext import dtypes
from ext.backend import DeviceInfo
from ext.compiler import Properties
from ext.errors import BackendUnavailable
from ext_backend_opencl import pocl
from ext_backend_opencl.dialect import Dialect

_REMEDY = "install your GPU's OpenCL driver, or PoCL (pocl-opencl-icd) to run on the processor"
_ATOMICS_64 = {"cl_khr_int64_base_atomics", "cl_khr_int64_extended_atomics"}
_INTEL_SUBGROUPS = {"cl_intel_subgroups", "cl_intel_required_subgroup_size"}


def usable() -> list[cl.Device]:
    """The devices that can run kernels: discrete GPUs, then integrated ones, then CPUs."""
    try:
        platforms = cl.get_platforms()
    except cl.Error as error:
        raise BackendUnavailable(f"there is no OpenCL platform ({error}); {_REMEDY}") from error
    found, reasons = [], []
    for platform in platforms:
        try:
            for device in platform.get_devices():
                if lack := _lack(device):
                    reasons.append(f"{device.name.strip()} {lack}")
                else:
                    found.append(device)
        except cl.Error as error:
            reasons.append(f"{platform.name} failed ({error})")
    if not found:
        raise BackendUnavailable(f"{', '.join(reasons) or 'no OpenCL platform has a device'}; {_REMEDY}")
    return sorted(found, key=lambda device: (is_processor(device), bool(device.host_unified_memory)))


def _lack(device: cl.Device) -> str | None:
    if tuple(map(int, re.findall(r"\d+", device.version)[:2])) < (1, 2):
        return "is older than OpenCL 1.2"
    if not (device.available and device.compiler_available):
        return "is offline or has no compiler"
    if device.profile != "FULL_PROFILE":
        return "has only the embedded profile, whose maths is too inexact"
    return None if device.endian_little else "is big-endian"


def is_processor(device: cl.Device) -> bool:
    """Whether the device is the host's CPU, or a simulator on it."""
    return bool(device.type & cl.device_type.CPU)


def describe(device: cl.Device) -> DeviceInfo:
    """The device, as listings show it."""
    return DeviceInfo(f"{device.name.strip()} ({device.platform.name.strip()})", software=is_processor(device))


def dialect_of(device: cl.Device) -> Dialect:
    """What the device's compiler accepts."""
    capability = 0
    # PoCL's CUDA driver answers the same queries, and only NVIDIA's own is known to take this PTX.
    if device.platform.name == "NVIDIA CUDA" and device.address_bits == 64:
        capability = device.compute_capability_major_nv * 10 + device.compute_capability_minor_nv
    return Dialect(
        ptx=capability if capability >= 60 else 0,
        argument_bytes=min(device.max_parameter_size, 4096),
        nested=device.platform.name == pocl.PLATFORM,
    )


def properties_of(device: cl.Device) -> Properties:
    """The device's limits."""
    extensions, processor = set(device.extensions.split()), is_processor(device)
    missing = () if "cl_khr_fp64" in extensions else (dtypes.float64, dtypes.complex128)
    largest = min(device.max_work_group_size, device.max_work_item_sizes[0], 1024)
    subgroup = 1
    if dialect_of(device).ptx:
        subgroup = 32
    elif extensions >= _INTEL_SUBGROUPS and not processor:
        subgroup = 16  # pyopencl cannot list the sizes, and every Intel GPU has this one
    # NVIDIA's compiler adds a few bytes of shared memory to a kernel's own.
    reserved = 64 if device.platform.name == "NVIDIA CUDA" else 0
    return Properties(
        kind="cpu" if processor else "gpu",
        dtypes=frozenset(dtypes.ALL).difference(missing),
        subgroup_size=subgroup,
        group_size=min(64 if processor else 256, 1 << largest.bit_length() - 1),
        compute_units=device.max_compute_units,
        max_group_size=largest,
        # A launch counts threads, which some drivers hold in 32 bits an axis.
        max_groups=(((1 << 32) - 1) // max(largest, 2), 65535, 65535),
        max_shared_bytes=(device.local_mem_size - reserved) // 16 * 16,
        max_local_bytes=16384 if processor else 65536,
        max_buffer_bytes=device.max_mem_alloc_size,
        atomics_64=extensions >= _ATOMICS_64,
    )
