"""A CUDA or ROCm GPU of PyTorch's. All work goes on PyTorch's current stream, by which its allocator reuses memory."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

import ext
from ext.backend import Engine, Launch
from ext.errors import BackendUnavailable
from ext_backend_torch.addressed import AddressedEngine

_DEFAULT_STREAMS = (0, 1)  # 1 is CUDA's other name for it


class _Foreign:
    """Exposes bytes at an address to PyTorch. The resulting storage keeps this, and so the owner, alive."""

    def __init__(self, address: int, nbytes: int, owner: Any) -> None:
        self.owner = owner
        self.__cuda_array_interface__ = {"data": (address, False), "shape": (nbytes,), "typestr": "|u1", "version": 2}


class GpuEngine(AddressedEngine):
    """As with PyTorch's own tensors, whoever changes the current stream must order the old one with the new."""

    def __init__(self, device: torch.device, owner: Engine) -> None:
        super().__init__(device, owner)
        self._index = device.index

    @classmethod
    def open(cls, name: str, backend: str) -> GpuEngine:
        """The engine for PyTorch's device `name`, whose kernels run through `backend`."""
        device = torch.device(name)
        if not torch.cuda.is_available() or device.index >= torch.cuda.device_count():
            raise BackendUnavailable(f"PyTorch {torch.__version__} cannot use {name}; install a build for this driver")
        owner = ext.device(f"{backend}:{device.index}").engine
        torch.cuda.init()
        return cls(device, owner)

    def write(self, buffer: torch.UntypedStorage, data: NDArray[np.uint8]) -> None:
        with self._on_our_stream():
            super().write(buffer, data)

    def read(self, buffer: torch.UntypedStorage, offset: int, nbytes: int) -> NDArray[np.uint8]:
        with self._on_our_stream():
            return super().read(buffer, offset, nbytes)

    def launch(self, launch: Launch) -> None:
        with self._on_our_stream():
            super().launch(launch)

    def synchronize(self) -> None:
        with self._on_our_stream():
            self._owner.synchronize()

    @contextmanager
    def context(self) -> Iterator[None]:
        with torch.cuda.device(self._index), self._shortage:
            yield

    def import_memory(self, address: int, nbytes: int, owner: Any) -> torch.UntypedStorage:
        return torch.as_tensor(_Foreign(address, nbytes, owner), device=self.torch_device).untyped_storage()

    def stream(self) -> int:
        # `torch.cuda.current_stream` builds an object, which takes longer than a launch does.
        return int(torch._C._cuda_getCurrentRawStream(self._index))

    @contextmanager
    def use_stream(self, stream: int) -> Iterator[None]:
        outer = self.stream()
        if stream == outer:
            yield
            return
        default = stream in _DEFAULT_STREAMS
        if default:
            theirs = torch.cuda.default_stream(self._index)
        else:
            theirs = torch.cuda.get_stream_from_external(stream, self._index)
        with torch.cuda.stream(theirs):
            # A stream that is being captured into a graph may not depend on any other.
            joined = default or not torch.cuda.is_current_stream_capturing()
            if joined:
                self.order(outer, stream)
            try:
                yield
            finally:
                if joined:
                    self.order(stream, outer)

    def order(self, first: int, then: int) -> None:
        self._owner.order(first, then)

    def bytes_in_use(self) -> int:
        """PyTorch's own tensors on this GPU count too."""
        return int(torch.cuda.memory_allocated(self._index))

    def trim(self) -> None:
        torch.cuda.empty_cache()

    def _on_our_stream(self) -> AbstractContextManager[object]:
        stream = self.stream()
        return nullcontext() if stream == self._owner.stream() else self._owner.use_stream(stream)
