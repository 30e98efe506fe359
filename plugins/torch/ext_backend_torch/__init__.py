"""The `torch` backend. PyTorch takes seconds to import, so that waits until a device is opened."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import ext
from ext.backend import Backend, DeviceInfo, Engine, hookimpl
from ext.backend.plugins import registry
from ext_backend_torch import discovery, flipped

EXT_CONTRACT = 1


class TorchBackend(Backend):
    """PyTorch's devices: the CPU, then each CUDA or ROCm GPU, then mps, which is not verified on hardware."""

    name = "torch"
    language = "torch"  # each device has the compiler of the backend that owns its kind of memory
    priority = None
    verified_on = "x86-64 and NVIDIA H100 (never on ROCm or mps)"
    survives_fork = True

    @cached_property
    def _places(self) -> list[discovery.Place]:
        return discovery.places()

    def probe(self) -> Sequence[DeviceInfo]:
        return [DeviceInfo(f"PyTorch on {place.name}") for place in self._places]

    def open(self, index: int) -> Engine:
        place = self._places[index]
        registry.check_fork(place.owner)
        # PyTorch's OpenMP threads do not survive a fork, and a child would wait for them forever.
        self.survives_fork = False
        if place.owner == "metal":
            from ext_backend_torch.mps import MpsEngine

            return MpsEngine.open(place.name)
        if place.owner == "cpu":
            from ext_backend_torch.host import CpuEngine

            return CpuEngine.open()
        from ext_backend_torch.gpu import GpuEngine

        return GpuEngine.open(place.name, place.owner)

    def catch_all(self, op: Any) -> Callable[..., Any] | None:
        return flipped.through_copies(op, self.name)


@hookimpl
def ext_backends() -> list[Backend]:
    return [TorchBackend()]


@hookimpl
def ext_implement(backend: str) -> None:
    if backend == "torch":
        from ext_backend_torch import blas, fft

        ext.implements(blas.OP, backend)(blas.matrix_product)
        ext.fft.register(backend, fft.TorchFft())
