"""DLPack import and export.

NumPy makes and consumes the capsules, because their deleters must be C functions that work at any time. NumPy knows
only host memory and its own dtypes. So it is given the memory as host integers, and the capsule's header is corrected
afterwards.
"""

from __future__ import annotations

import ctypes
from typing import Any

import numpy as np

from ext import dtypes, ops
from ext.backend import lookup
from ext.backend.device import Device
from ext.dispatch.tensor import DispatchTensor
from ext.dtypes import DType
from ext.errors import BackendUnavailable, KindMismatch, NotShareable
from ext.interop import interfaces, sharing
from ext.interop.sharing import CUDA, HOST, Memory

_CODES = {
    "int": 0,
    "uint": 1,
    "float": 2,
    "complex": 5,
    "bool": 6,
    "bfloat16": 4,
    "float8_e4m3fn": 10,
    "float8_e5m2": 12,
}
_READ_ONLY = 1


def _code(dtype: DType) -> int:
    return _CODES.get(dtype.name, _CODES[dtype.category])


_DTYPES = {(_code(dtype), dtype.bits, 1): dtype for dtype in dtypes.ALL}


class _Header(ctypes.Structure):
    """The start of a DLTensor."""

    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
    )


_name_of = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_pointer_in = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def _opened(capsule: Any) -> tuple[_Header, int]:
    """A capsule's writable header, and its flags."""
    name = _name_of(capsule)
    if name not in (b"dltensor", b"dltensor_versioned"):
        raise NotShareable("from_dlpack: this capsule holds no tensor, or has been used already")
    start = _pointer_in(capsule, name)
    if name == b"dltensor":
        return _Header.from_address(start), 0
    if ctypes.c_uint32.from_address(start).value != 1:
        raise NotShareable("from_dlpack: this capsule has a DLPack version later than 1")
    return _Header.from_address(start + 32), ctypes.c_uint64.from_address(start + 24).value


def _stand_in(dtype: DType) -> Any:
    return np.dtype(f"u{dtype.itemsize}") if dtype.is_narrow_float else dtype.dtype


def to_capsule(x: DispatchTensor, stream: int | None, max_version: Any, dl_device: Any, copy: bool | None) -> Any:
    """What `__dlpack__` returns."""
    place = x.__dlpack_device__()
    if dl_device is not None and tuple(dl_device) != place:
        try:
            target = sharing.device_for(dl_device)
        except BackendUnavailable as error:
            raise NotShareable(f"DLPack's device {tuple(dl_device)} cannot be reached: {error}") from error
        if copy is False or target is None:
            raise NotShareable(f"a tensor on {x.device} cannot be given to DLPack's device {tuple(dl_device)} as it is")
        x, place = x.to(target), tuple(map(int, dl_device))  # type: ignore[assignment]
    elif copy:
        x = ops.asarray(x, copy=True)
    lent, engine = sharing.lend(x), x.device.engine
    own = engine.stream()
    if own is not None and stream != -1:
        engine.order(own, stream or 0)
    if lent.read_only and (max_version or (0,))[0] < 1:
        raise NotShareable("this tensor is read-only, which DLPack before version 1 cannot express; pass copy=True")
    capsule = interfaces.as_numpy(lent, _stand_in(x.dtype), lent.read_only).__dlpack__(max_version=max_version)
    header, _ = _opened(capsule)
    (header.device_type, header.device_id), header.code = place, _code(x.dtype)
    return capsule


class _Offer:
    def __init__(self, capsule: Any) -> None:
        self._capsule = capsule

    def __dlpack__(self, **options: Any) -> Any:
        return self._capsule


def _taken(capsule: Any) -> Memory:
    header, flags = _opened(capsule)
    dtype = _DTYPES.get((header.code, header.bits, header.lanes))
    if dtype is None:
        raise NotShareable(f"from_dlpack: ext has no dtype with DLPack's code {header.code} and {header.bits} bits")
    before = header.device_type, header.code
    header.device_type, header.code = HOST, _CODES["uint"] if dtype.is_narrow_float else header.code
    try:
        array = np.from_dlpack(_Offer(capsule))
    finally:
        header.device_type, header.code = before
    strides = tuple(stride // dtype.itemsize for stride in array.strides)
    return Memory(array.ctypes.data, array.shape, strides, dtype, bool(flags & _READ_ONLY), array)


def _capsule_of(x: Any, device: Device, place: Any) -> Any:
    own = device.engine.stream()
    # CUDA's default stream is called 1 here.
    options: dict[str, Any] = {} if own is None else {"stream": own or int(place[0] == CUDA)}
    try:
        return x.__dlpack__(**options, max_version=(1, 0))
    except TypeError:
        return x.__dlpack__(**options)


def _shared(x: Any, target: Device | None, copy: bool | None) -> DispatchTensor:
    """A tensor over the array's own memory, on `target` if that can access it.

    The last resort is a copy on the host.
    """
    if isinstance(x, DispatchTensor):
        if x.tracked or x.kind == "quantized":
            sharing.lend(x)
        return x.detach()
    if copy is False and sharing.is_lazy(x):
        raise NotShareable(
            "from_dlpack: this PyTorch tensor is conjugated or negated by a flag that its memory does not show, "
            "so copy=False is impossible; pass x.resolve_conj().resolve_neg()"
        )
    if getattr(x, "requires_grad", False) is True:
        raise NotShareable("from_dlpack: this tensor requires grad, and would lose its gradient; pass x.detach()")
    x = sharing.resolved(x)
    if not hasattr(x, "__dlpack__"):
        on_gpu = target and (target.engine.dlpack_device or (0,))[0] == CUDA
        return interfaces.from_cuda_interface(x, target if on_gpu else lookup.device("cuda"))
    place = tuple(x.__dlpack_device__())
    device = target if target and sharing.reaches(target, place) else sharing.device_for(place)
    if isinstance(x, np.ndarray) and x.dtype.kind in "Vf" and dtypes.as_dtype(x.dtype).is_narrow_float:
        found = _taken(x.view(f"u{x.itemsize}").__dlpack__(max_version=(1, 0)))._replace(dtype=dtypes.as_dtype(x.dtype))
    elif device:
        found = _taken(_capsule_of(x, device, place))
    elif target and copy is not False:
        device, found = (
            sharing.device_for((HOST, 0)),
            _taken(x.__dlpack__(max_version=(1, 0), dl_device=(HOST, 0), copy=True)),
        )
    else:
        raise NotShareable(f"from_dlpack: no backend shares the memory of DLPack's device {place}; name a device=")
    assert device
    if not np.prod(found.shape):
        return ops.empty(found.shape, dtype=found.dtype, device=device)
    if found.address % found.dtype.itemsize and copy is not False and sharing.reaches(device, (HOST, 0)):
        array = interfaces.as_numpy(found, _stand_in(found.dtype), True).view(found.dtype.dtype)
        return ops.asarray(array, device=device)
    return sharing.borrow(found, device)


def from_foreign(x: Any, device: Device | str | None, copy: bool | None) -> DispatchTensor:
    """A tensor of an array that has DLPack or the CUDA interface."""
    target = None if device is None else lookup.device(device)
    shared = _shared(x, target, copy)
    if target in (None, shared.device):
        return ops.asarray(shared, copy=True) if copy else shared
    if copy is False:
        raise NotShareable(f"from_dlpack: {target} cannot use memory of {shared.device} with copy=False")
    return ops.asarray(shared, device=target)


def from_dlpack(x: Any, /, *, device: Device | str | None = None, copy: bool | None = None) -> DispatchTensor:
    """A tensor that shares the memory of another library's array; or a copy, on another `device` or if `copy`.

    A read-only array gives a tensor that refuses writes. Its work is ordered after the producer's.

    >>> data = np.zeros(2)
    >>> x = ext.from_dlpack(data)
    >>> data[0] = 5
    >>> x.tolist()
    [5.0, 0.0]
    """
    if not hasattr(x, "__dlpack__"):
        raise KindMismatch(f"from_dlpack needs an array with __dlpack__, got {type(x).__name__}; use ext.asarray")
    return from_foreign(x, device, copy)
