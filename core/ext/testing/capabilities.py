"""What a device can lack, and what each of the project's backends is allowed to lack.

A capability is named by the skip reason of the cases that need it.
"""

from __future__ import annotations

import re
from collections.abc import Callable

from ext import Device, DType, dtypes
from ext.backend import Engine
from ext.dispatch import declare, table

NO_COMPILER = "the backend has no compiler"
NO_FFT = "the backend registers no FFT"
NO_SUBGROUPS = "the device has no subgroups"
NO_ATOMICS_64 = "the device has no 64-bit atomics"
NO_MATRIX = "the device has no matrix instructions"
NO_FRAGMENTS = "the device has no matrix fragments"
NO_ASYNC_COPIES = "the device has no asynchronous copies"
NO_TENSOR_MAPS = "the device has no tensor maps"
NO_EVENTS = "the engine has no timing events"
NO_RECORDINGS = "the engine has no recordings"
NO_DLPACK = "the engine cannot share its memory"
NO_MEMORY_COUNT = "the engine does not count its memory"
SMALL_GROUPS = "the device's groups hold fewer than 1024 threads"
SMALL_SHARED = "the device has less than 32 KiB of shared memory"
SMALL_BUFFERS = "the device's buffers hold less than 4 GiB"
FEW_BUFFERS = "the device binds fewer than 25 buffers"

# Skip reasons that are not capabilities.
INTERPRETER = "this is the interpreter"
LITTLE_MEMORY = "the device has too little memory"
UNPINNED = "the backend's capabilities are not pinned"


def no_dtype(dtype: DType) -> str:
    """The reason for a skip where a dtype is missing."""
    return f"the device has no {dtype}"


def _has_fft(device: Device) -> bool:
    from ext.fft.operation import transform

    return bool(table.routes(declare.op_of(transform), device.backend, False))


#: The reason for a skip -> whether a device has that capability.
HAS: dict[str, Callable[[Device], bool]] = {
    NO_COMPILER: lambda device: device.engine.compiler is not None,
    NO_FFT: _has_fft,
    NO_SUBGROUPS: lambda device: device.properties.subgroup_size > 1,
    NO_ATOMICS_64: lambda device: device.properties.atomics_64,
    NO_MATRIX: lambda device: bool(device.properties.matrix),
    NO_FRAGMENTS: lambda device: "pair" in device.properties.intrinsics,
    NO_ASYNC_COPIES: lambda device: "async_copy" in device.properties.intrinsics,
    NO_TENSOR_MAPS: lambda device: "tensor_map" in device.properties.intrinsics,
    NO_EVENTS: lambda device: type(device.engine).mark is not Engine.mark,
    NO_RECORDINGS: lambda device: type(device.engine).record is not Engine.record,
    NO_DLPACK: lambda device: device.engine.dlpack_device is not None,
    NO_MEMORY_COUNT: lambda device: device.engine.bytes_in_use() is not None,
    SMALL_GROUPS: lambda device: device.properties.max_group_size >= 1024,
    SMALL_SHARED: lambda device: device.properties.max_shared_bytes >= 32 << 10,
    SMALL_BUFFERS: lambda device: device.properties.max_buffer_bytes >= 1 << 32,
    FEW_BUFFERS: lambda device: device.properties.max_buffers >= 25,
}

_INTRINSICS = {NO_FRAGMENTS, NO_ASYNC_COPIES, NO_TENSOR_MAPS}
_PORTABLE = {*_INTRINSICS, NO_EVENTS, NO_DLPACK, SMALL_BUFFERS}
_DOUBLES = {no_dtype(dtypes.float64), no_dtype(dtypes.complex128)}
_OPTIONAL = {*_DOUBLES, NO_SUBGROUPS, NO_ATOMICS_64, NO_MATRIX, SMALL_GROUPS, SMALL_SHARED, FEW_BUFFERS}
_LONGS = {no_dtype(dtypes.int64), no_dtype(dtypes.uint64)}
_LAVAPIPE = r"llvmpipe .*256 bits.*Mesa (2[6-9]|[3-9]\d)\."

# A backend, a pattern for the device's description, and what such a device may lack. The first match counts.
# `torch` and `remote` are absent, since they have what the device behind them has.
_PINS: list[tuple[str, str, set[str]]] = [
    ("ndarray", "", {*_INTRINSICS, NO_EVENTS, NO_RECORDINGS, NO_MEMORY_COUNT, INTERPRETER}),
    ("cpu", "", {*_INTRINSICS, NO_EVENTS, NO_MATRIX}),
    ("cuda", r"\bG?H[12]00\b", set()),
    ("cuda", r"\bA100\b", {NO_TENSOR_MAPS}),
    ("cuda", r"\bT4\b", _INTRINSICS),
    ("cuda", "", {*_INTRINSICS, NO_MATRIX}),
    ("rocm", r"gfx(90a|942|1100)\b", {*_INTRINSICS, NO_RECORDINGS}),
    ("rocm", "", {*_INTRINSICS, NO_RECORDINGS, NO_MATRIX}),
    ("vulkan", _LAVAPIPE, _PORTABLE),
    ("vulkan", "", _PORTABLE | _OPTIONAL | _LONGS),
    ("wgpu", f"{_LAVAPIPE}.*through vulkan", {*_PORTABLE, NO_RECORDINGS, NO_MATRIX}),
    ("wgpu", "", {*_PORTABLE, *_OPTIONAL, *_LONGS, NO_RECORDINGS}),
    ("opencl", r"^(pthread|cpu)-.*Portable Computing", {*_PORTABLE, NO_RECORDINGS, NO_MATRIX, NO_SUBGROUPS}),
    ("opencl", "", {*_PORTABLE, *_OPTIONAL, NO_RECORDINGS}),
    ("metal", r"^Apple M\d", {*_PORTABLE, *_DOUBLES, NO_RECORDINGS, NO_ATOMICS_64}),
    ("metal", "", {*_PORTABLE, *_OPTIONAL, NO_RECORDINGS}),
]


def lacking(device: Device) -> set[str]:
    """Every capability that a device lacks."""
    missing = {no_dtype(dtype) for dtype in dtypes.ALL if dtype not in device.properties.dtypes}
    return missing | {reason for reason, has in HAS.items() if not has(device)}


def expected_skips(device: Device) -> set[str] | None:
    """The reasons for which a case may be skipped on a device; None if its backend is not pinned."""
    for backend, pattern, reasons in _PINS:
        if backend == device.backend and re.search(pattern, device.description):
            return {*reasons, LITTLE_MEMORY}
    return None
