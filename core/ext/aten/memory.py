"""A stage's tensors on our device: the same memory where it can reach PyTorch's, and else copies that it keeps."""

from __future__ import annotations

import contextlib
import ctypes
import weakref
from collections.abc import Sequence
from typing import Any

import attrs
import numpy as np
import torch
from numpy.typing import NDArray

from ext import ops
from ext.aten.values import Value, same_strides, span_of
from ext.backend.device import Device
from ext.backend.layout import Layout
from ext.dispatch import memory
from ext.dispatch.tensor import DispatchTensor
from ext.dtypes import DType
from ext.errors import DeviceMismatch, Unsupported
from ext.interop import sharing
from ext.interop.torch_memory import FROM_TORCH, TO_TORCH, Visit

#: Tensors, and whether each is a weight.
Given = Sequence[tuple[torch.Tensor, bool]]
#: Ours, each with whatever must live for as long as it is used.
Held = list[tuple[DispatchTensor, Any]]


def conformed(tensor: torch.Tensor, strides: Sequence[int]) -> torch.Tensor:
    """A tensor, or a copy, with these strides."""
    if tensor.stride() == strides or same_strides(tensor.shape, tensor.stride(), strides):
        return tensor
    return tensor.new_empty_strided(tensor.shape, strides).copy_(tensor)


def _shaped(dense: torch.Tensor, x: DispatchTensor, value: Value | None) -> torch.Tensor:
    """The memory of `x` as a tensor that autograd takes for no view, with the strides of a value if there is one."""
    strides = value.strides if value and value.is_dense else x.strides
    if dense.shape != x.shape or dense.stride() != strides:
        dense = dense.as_strided(x.shape, strides).detach()
    return conformed(dense, value.strides) if value else dense


class Shared:
    """Nothing is copied. Work goes on PyTorch's current stream, and results come from its allocator."""

    shares = True

    def __init__(self, device: Device, place: torch.device) -> None:
        self.device, self.place = device, place

    def visit(self) -> Visit:
        """The context of a call."""
        return Visit("torch.compile", self.place, False, self.device)

    def enter(self, given: Given, earlier: dict[int, Any]) -> Held:
        """A stage never writes to its inputs, so the tensor that it made for an address is good for later calls."""
        held = []
        for position, (tensor, _) in enumerate(given):
            if tensor.is_neg() or tensor.is_conj() or tensor._is_zerotensor():
                tensor = sharing.resolved(tensor)
            found = earlier.get(position)
            if found is None or found[0] != tensor.data_ptr() or found[1]._layout.strides != tensor.stride():
                tensor = tensor if tensor.device == self.place else tensor.to(self.place)
                found = earlier[position] = tensor.data_ptr(), self._borrowed(tensor)
            held.append((found[1], tensor))
        return held

    def _borrowed(self, tensor: torch.Tensor) -> DispatchTensor:
        address, dtype = tensor.data_ptr(), FROM_TORCH[tensor.dtype]
        if not tensor.numel():
            return ops.empty(tuple(tensor.shape), dtype, device=self.device)
        layout = Layout.of(tuple(tensor.shape), dtype, tensor.stride(), address % 16 // dtype.itemsize)
        start = address - layout.offset * dtype.itemsize
        storage = memory.Borrowed(self.device, range(start, start + layout.end * dtype.itemsize), None)
        return DispatchTensor(self.device, storage, layout)

    def leave(self, x: DispatchTensor, value: Value | None, public: bool) -> torch.Tensor:
        """A dense result that starts its own storage."""
        if not x.size:
            return _shaped(torch.empty(0, dtype=TO_TORCH[x.dtype], device=self.place), x, value)
        owner = getattr(x._storage, "owner", None)
        lent = isinstance(owner, torch.Tensor) and owner.dtype is TO_TORCH[x.dtype]
        return _shaped(owner if lent else torch.from_dlpack(x), x, value)

    def readable(self, tensor: torch.Tensor) -> torch.Tensor:
        """A tensor that PyTorch is about to use."""
        return tensor


@attrs.define
class _Mirror:
    """What devices hold of one of PyTorch's storages, by (device, dtype, first element, end).

    Version counters miss writes through `.data`. So the storage is marked copy-on-write, with no other owner: PyTorch
    then clears the mark before any write, and copies nothing. Memory that NumPy or a file shares can change without
    PyTorch, so there each part is compared with a snapshot.
    """

    parts: dict[tuple[Device, DType, int, int], tuple[DispatchTensor, NDArray[Any] | None]] = attrs.Factory(dict)
    marked: bool = False
    #: A result for the backward pass, which has not been copied to the storage.
    pending: DispatchTensor | None = None


_mirrors: weakref.WeakKeyDictionary[Any, _Mirror] = weakref.WeakKeyDictionary()


def _bytes(tensor: torch.Tensor, start: int, end: int) -> NDArray[np.uint8]:
    """Some elements of a tensor's storage. Asking for their address clears its mark."""
    size = tensor.element_size()
    address = tensor.data_ptr() + (start - tensor.storage_offset()) * size
    return np.frombuffer((ctypes.c_char * ((end - start) * size)).from_address(address), np.uint8)


def _equal(a: NDArray[np.uint8], b: NDArray[np.uint8]) -> bool:
    word = np.uint8 if a.size % 8 else np.uint64
    return bool(np.array_equal(a.view(word), b.view(word)))


def _mark(tensor: torch.Tensor) -> bool:
    storage = tensor.untyped_storage()
    if storage.resizable() and not storage.is_shared():
        with contextlib.suppress(RuntimeError):  # memory that PyTorch's own allocator did not give
            torch._lazy_clone(tensor.detach())
            return True
    return False


class Copied:
    """Inputs are uploaded and results read back. Weights, and what the backward pass needs, stay on the device."""

    shares = False

    def __init__(self, device: Device, place: torch.device) -> None:
        self.device, self.place = device, place

    def visit(self) -> contextlib.nullcontext[None]:
        """The context of a call."""
        return contextlib.nullcontext()

    def enter(self, given: Given, earlier: dict[int, Any]) -> Held:
        """Each input on the device."""
        return [(self._entered(tensor, weight), None) for tensor, weight in given]

    def _entered(self, tensor: torch.Tensor, weight: bool) -> DispatchTensor:
        shape, dtype = tuple(tensor.shape), FROM_TORCH[tensor.dtype]
        if not all(shape):
            return ops.empty(shape, dtype, device=self.device)
        if sharing.is_lazy(tensor):
            tensor, weight = sharing.resolved(self.readable(tensor)), False
        start = tensor.storage_offset()
        end = start + span_of(shape, tensor.stride())
        found = self._kept(tensor, dtype, start, end)
        if found is None:
            if not weight and end - start > 2 * tensor.numel():
                return self._entered(self.readable(tensor).contiguous(), False)
            found = self._uploaded(self.readable(tensor), dtype, start, end, weight), 0
        return DispatchTensor(self.device, found[0]._storage, Layout.of(shape, dtype, tensor.stride(), found[1]))

    def _kept(self, tensor: torch.Tensor, dtype: DType, start: int, end: int) -> tuple[DispatchTensor, int] | None:
        """An unchanged copy that holds these elements, and where they start in it."""
        mirror = _mirrors.get(tensor.untyped_storage())
        if mirror is None:
            return None
        if (x := mirror.pending) is not None:
            return (x, start) if x.device is self.device and x.dtype is dtype else None
        if mirror.marked and not torch._C._is_cow_tensor(tensor):
            mirror.parts.clear()
            mirror.marked = False
        for key, (x, snapshot) in list(mirror.parts.items()):
            device, held, first, last = key
            if device is self.device and held is dtype and first <= start and end <= last:
                if snapshot is None or _equal(snapshot, _bytes(tensor, first, last)):
                    return x, start - first
                del mirror.parts[key]
        return None

    def _uploaded(self, tensor: torch.Tensor, dtype: DType, start: int, end: int, weight: bool) -> DispatchTensor:
        storage = tensor.untyped_storage()
        data = _bytes(tensor, start, end)
        x = memory.upload(data.view(dtype.dtype), self.device)
        if mirror := (_mirrors.setdefault(storage, _Mirror()) if weight else _mirrors.get(storage)):
            marked = _mark(tensor)
            if mirror.marked != marked:
                mirror.parts.clear()
            mirror.marked = marked
            if weight:
                mirror.parts[self.device, dtype, start, end] = x, None if marked else data.copy()
        return x

    def leave(self, x: DispatchTensor, value: Value | None, public: bool) -> torch.Tensor:
        """A result that is not `public` is left unwritten, unless a hook on saved tensors might read it."""
        dense = torch.empty(x.size, dtype=TO_TORCH[x.dtype], device=self.place)
        if x.size:
            _mirrors[dense.untyped_storage()] = _Mirror(pending=x)
        if public or torch._C._autograd._top_saved_tensors_default_hooks(True):
            self.readable(dense)
        return _shaped(dense, x, value)

    def readable(self, tensor: torch.Tensor) -> torch.Tensor:
        """A tensor that PyTorch is about to use, with its elements read back if they have not been."""
        mirror = _mirrors.get(storage := tensor.untyped_storage()) if tensor.layout is torch.strided else None
        if mirror is not None and (x := mirror.pending) is not None:
            data = memory.view(x, (x.size,), (1,)).numpy()
            ctypes.memmove(storage.data_ptr(), data.ctypes.data, data.nbytes)
            del _mirrors[storage]
        return tensor


def memory_for(place: torch.device, asked: Device | None) -> Shared | Copied:
    """How a device, by default the one that shares it, reaches PyTorch's memory at some place."""
    if place.type not in ("cpu", "cuda"):
        raise Unsupported(f"torch.compile: ext takes tensors on cpu or cuda, not {place}; see the option 'device'")
    visit = Visit("torch.compile", place, True, asked)
    if not visit.shares and place.type != "cpu":
        raise DeviceMismatch(f"torch.compile: {asked} cannot use tensors on {place}; keep the model on the CPU")
    return (Shared if visit.shares else Copied)(visit.device, place)
