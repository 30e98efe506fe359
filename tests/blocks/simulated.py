"""Devices that are the interpreter with another target's properties, so that it runs what only that target would."""

import functools

import attrs

import ext
from ext.backend import DeviceInfo
from ext.compiler import MatrixInstruction, Properties
from ext.reference.ndarray import ListingCompiler, NdarrayEngine


def _cuda(capability):
    from ext_backend_cuda.compiler import SHARED_KIB, CudaCompiler

    return attrs.evolve(CudaCompiler(capability, SHARED_KIB[capability] << 10).properties, compute_units=1)


def _opaque(**changes):
    units = (
        MatrixInstruction(m=16, n=16, k=16, input=dtype, accumulator=ext.float32)
        for dtype in (ext.float16, ext.bfloat16)
    )
    return Properties(subgroup_size=32, matrix=tuple(units), **changes)


TARGETS = {
    "hopper": lambda: _cuda(90),
    "ampere": lambda: _cuda(86),
    "fragments": lambda: attrs.evolve(_cuda(86), intrinsics=frozenset({"mma", "mma_load"}), max_shared_bytes=48 << 10),
    "opaque": _opaque,
    "webgpu": lambda: Properties(max_group_size=256, max_shared_bytes=16384, max_local_bytes=8192),
    "turing": lambda: _cuda(75),
    "lavapipe": lambda: Properties(
        subgroup_size=8, matrix=(MatrixInstruction(m=8, n=8, k=8, input=ext.float16, accumulator=ext.float32),)
    ),
}


def gpus():
    """The backends that reach a real GPU here, if `cuda` does."""
    available = {status.name for status in ext.backends() if status.available}
    return sorted(available & {"cuda", "vulkan", "wgpu"}) if "cuda" in available else []


def device(name):
    """One of `TARGETS`, or a real device."""
    if name not in TARGETS:
        from support import required_device

        return required_device(name)
    return _simulated(name)


@functools.cache
def _simulated(name):
    return ext.Device(
        "ndarray", 1 + list(TARGETS).index(name), DeviceInfo(name), NdarrayEngine(ListingCompiler(TARGETS[name]()))
    )
