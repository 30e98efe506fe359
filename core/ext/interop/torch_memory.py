"""Converts PyTorch's tensors to ours and back, for the duration of one call."""

from __future__ import annotations

import functools
import weakref
from typing import Any

import torch

from ext import dtypes, ops
from ext.backend import lookup
from ext.backend.device import Device
from ext.backend.layout import Layout
from ext.backend.plugins import registry
from ext.dispatch import memory
from ext.dispatch.memory import Borrowed
from ext.dispatch.tensor import DispatchTensor, Storage
from ext.errors import DeviceMismatch, DTypeError, NotShareable
from ext.interop import sharing

TO_TORCH = {dtype: getattr(torch, dtype.name) for dtype in dtypes.ALL}
FROM_TORCH = {theirs: ours for ours, theirs in TO_TORCH.items()}
_POOLED_BYTES = 1 << 20  # on the host, reusing our pool's memory is far faster than faulting in fresh pages


def dtype_of(tensor: torch.Tensor) -> dtypes.DType:
    """A tensor's dtype, as ours."""
    if tensor.dtype not in FROM_TORCH or tensor.layout is not torch.strided:
        raise DTypeError(f"ext takes strided tensors of its own dtypes, not {tensor.layout} ones of {tensor.dtype}")
    return FROM_TORCH[tensor.dtype]


@functools.lru_cache(maxsize=64)
def _name_for(place: torch.device) -> str | None:
    """Our device that can directly use a PyTorch device's memory: "" for the host, and None if there is none."""
    if place.type in ("cpu", "cuda"):
        return "" if place.type == "cpu" else f"{'rocm' if torch.version.hip else 'cuda'}:{place.index}"
    if place.type != "mps":
        return None
    described = [info.description for info in registry.probe("torch")]
    return next((f"torch:{n}" for n, text in enumerate(described) if text.startswith("PyTorch on mps")), None)


class Visit:
    """A context in which an op runs on PyTorch's stream, and allocates from PyTorch."""

    def __init__(self, subject: str, place: torch.device, copy: bool, asked: Device | str | None) -> None:
        self._subject, self._place = subject, place
        name = _name_for(place) if place.type != "mps" or not copy else None
        own = None if name is None else lookup.device(name) if name else sharing.device_for((sharing.HOST, 0))
        device = own if asked is None else lookup.device(asked)
        self.shares = (
            own is not None
            and device is not None
            and (device is own or own.engine.dlpack_device == device.engine.dlpack_device is not None)
        )
        if not self.shares and not copy:
            raise NotShareable(
                f"{subject}: {device or 'ext'} cannot use tensors on {place} as they are; pass copy=True"
            )
        self.device = device or lookup.device()
        self._by_address = self.shares and place.type != "mps"
        self._storages: dict[Any, Storage] = {}
        self._fresh: weakref.WeakSet[Storage] = weakref.WeakSet()  # a temporary must not stay alive for the whole call
        self._stream: Any = None

    def __enter__(self) -> Visit:
        if self._by_address:
            self._allocating_with = memory.allocating_with(self._allocate)
            self._allocating_with.__enter__()
            if self._place.type == "cuda" and (stream := torch._C._cuda_getCurrentRawStream(self._place.index)):
                self._stream = self.device.engine.use_stream(stream)
                self._stream.__enter__()
        return self

    def __exit__(self, kind: Any, *error: Any) -> None:
        try:
            # No later read of ours would report a bad index, so do it now.
            if self.device._check and kind is None and not (self._stream and torch.cuda.is_current_stream_capturing()):
                self.device._check()
        finally:
            if self._by_address:
                self._allocating_with.__exit__(None, None, None)
            if self._stream:
                self._stream.__exit__(None, None, None)

    def _allocate(self, device: Device, layout: Layout) -> Storage | None:
        if (
            device is not self.device
            or not layout.size
            or (self._place.type == "cpu" and layout.nbytes >= _POOLED_BYTES)
        ):
            return None
        try:
            owner = torch.empty(layout.shape, dtype=TO_TORCH[layout.dtype], device=self._place)
        except torch.OutOfMemoryError as error:
            raise MemoryError from error
        start = owner.data_ptr()
        storage = Borrowed(device, range(start, start + layout.nbytes), owner)
        self._fresh.add(storage)
        return storage

    def enter(self, tensor: torch.Tensor, alone: bool = False) -> DispatchTensor:
        """A PyTorch tensor as an untracked one of ours.

        Aliases share a storage, unless they are only read and `alone`.
        """
        if tensor.device != self._place:
            raise DeviceMismatch(f"{self._subject}: its tensors are on {self._place} and {tensor.device}; move one")
        dtype, device = dtype_of(tensor), self.device
        tensor = sharing.resolved(tensor)
        if not self._by_address:
            if not self.shares:
                return ops.asarray(tensor.detach().cpu(), device=device)
            buffer, layout = device.engine.from_native(tensor.detach())
            return DispatchTensor(device, self._storages.setdefault(id(buffer), Storage(buffer)), layout)
        whole = tensor.untyped_storage()
        start, layout = (
            whole.data_ptr(),
            Layout.of(tuple(tensor.shape), dtype, tensor.stride(), tensor.storage_offset()),
        )
        if not layout.size:
            return memory.allocate(device, Layout.of(layout.shape, dtype))
        if start % 16:
            return sharing.borrow(
                sharing.Memory(tensor.data_ptr(), layout.shape, layout.strides, dtype, False, tensor), device
            )
        storage = None if alone else self._storages.get((start, dtype))
        if storage is None:
            storage = self._storages[start, dtype] = Borrowed(device, range(start, start + whole.nbytes()), tensor)
        return DispatchTensor(device, storage, layout)

    def leave(self, x: DispatchTensor) -> Any:
        """A contiguous PyTorch tensor with no aliases, as operators must return.

        A quantized tensor is not converted.
        """
        if x.kind == "quantized":
            return x
        storage, layout = x._storage, x._layout
        if not self.shares:
            return (
                torch.from_dlpack(x.to(sharing.device_for((sharing.HOST, 0)) or x.device)).contiguous().to(self._place)
            )
        if not layout.size:
            return torch.empty(layout.shape, dtype=TO_TORCH[layout.dtype], device=self._place)
        if layout.contiguous and not layout.offset:
            if storage in self._fresh and isinstance(storage, Borrowed):
                owner = storage.owner
                if owner.numel() == layout.size and owner.dtype is TO_TORCH[layout.dtype]:
                    self._fresh.remove(storage)
                    return owner if owner.shape == layout.shape else owner.view(layout.shape).detach()
            elif storage.__class__ is Storage and storage not in self._storages.values():
                self._storages[storage] = storage
                return (
                    torch.from_dlpack(x)
                    if self._by_address
                    else x.device.engine.to_native(storage.buffer, layout, True)
                )
        return self.leave(ops.asarray(x, copy=True))

    def write_back(self, tensor: torch.Tensor, x: DispatchTensor) -> None:
        """Finish a write to a tensor that `enter` converted."""
        if not self.shares or sharing.is_lazy(tensor):
            tensor.copy_(self.leave(x))
