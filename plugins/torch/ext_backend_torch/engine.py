"""What all of PyTorch's devices share: its allocator, and its tensors as the native arrays."""

from __future__ import annotations

from contextlib import AbstractContextManager
from typing import Any

import torch

from ext import dtypes
from ext.backend import Engine, Layout
from ext.compiler import Compiler, Properties
from ext.errors import OutOfMemory, Unsupported
from ext_backend_torch.flipped import is_flipped

_THEIRS: dict[dtypes.DType, torch.dtype] = {dtype: getattr(torch, dtype.name) for dtype in dtypes.ALL}
_OURS = {theirs: ours for ours, theirs in _THEIRS.items()}
# Only CUDA's allocator has an exception of its own.
_NO_ROOM = ("DefaultCPUAllocator", "MPS backend out of memory", "Invalid buffer size")


class Shortage:
    """A context that turns PyTorch's out-of-memory errors into ours."""

    def __init__(self, device: torch.device) -> None:
        self._device = device

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        if isinstance(error, RuntimeError) and (
            isinstance(error, torch.OutOfMemoryError) or any(words in str(error) for words in _NO_ROOM)
        ):
            raise OutOfMemory(f"PyTorch on {self._device}: {error}") from error


class TorchEngine(Engine):
    """A buffer is a `torch.UntypedStorage`. PyTorch keeps one Python object for each, which all its views give."""

    def __init__(self, device: torch.device, target: Compiler | Properties) -> None:
        super().__init__(target)
        #: Equal to the `.device` of this engine's native tensors.
        self.torch_device = device
        self._shortage = Shortage(device)

    def allocate(self, nbytes: int) -> torch.UntypedStorage:
        with self._shortage:
            return torch.empty(nbytes or 1, dtype=torch.uint8, device=self.torch_device).untyped_storage()

    def to_native(self, buffer: torch.UntypedStorage, layout: Layout, writable: bool) -> torch.Tensor:
        if is_flipped(layout.shape, layout.strides):
            raise Unsupported(f"PyTorch has no tensors with negative strides, such as {layout.strides}; copy it first")
        try:
            tensor = torch.empty(0, dtype=_THEIRS[layout.dtype], device=self.torch_device)
        except (TypeError, RuntimeError) as error:
            raise Unsupported(f"PyTorch has no {layout.dtype} tensors on {self.torch_device}: {error}") from error
        # A remaining negative stride belongs to an axis of length 1 or 0.
        return tensor.set_(buffer, layout.offset, layout.shape, tuple(map(abs, layout.strides)))

    def from_native(self, array: Any) -> tuple[torch.UntypedStorage, Layout]:
        if not isinstance(array, torch.Tensor) or array.device != self.torch_device:
            raise TypeError(f"expected a PyTorch tensor on {self.torch_device}")
        dtype = _OURS.get(array.dtype)
        if dtype is None or dtype not in self.properties.dtypes:
            raise TypeError(f"ext has no {array.dtype} on {self.torch_device}")
        if array.layout is not torch.strided or array.is_nested:
            raise TypeError("expected a dense tensor, not a sparse or a nested one")
        if not array.numel():
            return self.allocate(0), Layout.of(tuple(array.shape), dtype)
        # PyTorch conjugates and negates lazily, by a flag that the memory does not show.
        if array.is_conj() or array.is_neg() or not self._is_aligned(array.untyped_storage()):
            with self._shortage:
                array = array.detach().clone()
        return array.untyped_storage(), Layout.of(tuple(array.shape), dtype, array.stride(), array.storage_offset())

    def context(self) -> AbstractContextManager[object]:
        return self._shortage

    def _is_aligned(self, buffer: torch.UntypedStorage) -> bool:
        """Memory that PyTorch only borrows may start anywhere."""
        return not buffer.data_ptr() % 16
