"""`__array__` and `__cuda_array_interface__`."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from ext import dtypes
from ext.autodiff import saving
from ext.backend.host import Foreign
from ext.dispatch.tensor import DispatchTensor
from ext.errors import KindMismatch, NotShareable
from ext.interop import sharing
from ext.interop.sharing import CUDA, HOST, Memory


def as_numpy(memory: Memory, dtype: Any, read_only: bool) -> NDArray[Any]:
    """A NumPy array at an address, in a dtype of the same size. Nothing is read, so it may be a device address."""
    strides = memory.strides and tuple(stride * memory.dtype.itemsize for stride in memory.strides)
    return np.asarray(Foreign(memory.owner, memory.address, memory.shape, np.dtype(dtype).str, strides, read_only))


def host_array(x: DispatchTensor, dtype: Any, copy: bool | None) -> NDArray[Any]:
    """A host tensor as a NumPy array over the same memory, or a copy of it. A broadcast view is read-only."""
    if x.device.engine.dlpack_device != (HOST, 0) or x.tracked or x.kind == "quantized":
        what = "a tracked tensor" if x.tracked else f"a {x.kind} tensor on {x.device}"
        raise KindMismatch(f"{what} does not become a NumPy array implicitly; call .numpy()")
    stand_in = f"u{x.dtype.itemsize}" if x.dtype.is_narrow_float else x.dtype.dtype
    lent = sharing.lend(x)
    read_only = bool(copy) or lent.read_only or x._layout.overlaps_itself
    if not read_only:
        lent = lent._replace(owner=(lent.owner, saving.expose(x._storage)))
    return np.asarray(as_numpy(lent, stand_in, read_only).view(x.dtype.dtype), dtype, copy=copy)


def cuda_interface(x: DispatchTensor) -> dict[str, Any]:
    """Version 3 of the interface. Other tensors lack the attribute, which is how libraries test for it."""
    if x.__dlpack_device__()[0] != CUDA:
        raise AttributeError(f"a tensor on {x.device} has no __cuda_array_interface__")
    if x.dtype.is_narrow_float and x.dtype is not dtypes.float16:
        raise AttributeError(f"__cuda_array_interface__ has no {x.dtype}; use DLPack")
    memory = sharing.lend(x)
    return {
        "version": 3,
        "data": (memory.address if x.size else 0, memory.read_only),
        "shape": x.shape,
        "strides": None if x._layout.contiguous else tuple(stride * x.dtype.itemsize for stride in x.strides),
        "typestr": x.dtype.dtype.str,
        "stream": x.device.engine.stream() or 1,
    }


def from_cuda_interface(obj: Any, device: Any) -> DispatchTensor:
    """A tensor over an array that has only `__cuda_array_interface__`, which does not say which GPU holds it."""
    facts = obj.__cuda_array_interface__
    dtype, strides = np.dtype(facts["typestr"]), facts.get("strides")
    if facts.get("mask") is not None or not dtype.isnative or any(step % dtype.itemsize for step in strides or ()):
        raise NotShareable("this array has a mask, another byte order, or strides of part of an element")
    if facts.get("stream") is not None:
        device.engine.order(facts["stream"], device.engine.stream())
    steps = strides and tuple(step // dtype.itemsize for step in strides)
    address, read_only = facts["data"]
    return sharing.borrow(Memory(address, tuple(facts["shape"]), steps, dtypes.as_dtype(dtype), read_only, obj), device)
