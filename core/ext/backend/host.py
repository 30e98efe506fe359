"""An engine whose buffers are NumPy arrays: the base of every backend that computes in host memory."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from ext import dtypes
from ext.backend.engine import Engine
from ext.backend.layout import Layout
from ext.cache import Memo

_layouts: Memo[tuple[object, ...], Layout] = Memo(4096)


class Foreign:
    """Exposes memory at an address to NumPy, and keeps its owner alive."""

    __slots__ = ("owner", "__array_interface__")

    def __init__(
        self, owner: Any, address: int, shape: Any, typestr: str, strides: Any = None, fixed: bool = False
    ) -> None:
        self.owner = owner
        self.__array_interface__ = {
            "data": (address, fixed),
            "shape": shape,
            "typestr": typestr,
            "strides": strides,
            "version": 3,
        }


class HostEngine(Engine):
    """A buffer is a contiguous NumPy array of any dtype and shape, and the native arrays are NumPy's.

    >>> engine = ext.backend.HostEngine(ext.compiler.Properties())
    >>> buffer = engine.allocate(4)
    >>> engine.write(buffer, np.arange(4, dtype=np.uint8))
    >>> engine.read(buffer, 1, 2).tolist()
    [1, 2]
    """

    dlpack_device = (1, 0)

    def allocate(self, nbytes: int) -> Any:
        return np.empty(nbytes, np.uint8)

    def write(self, buffer: Any, data: NDArray[np.uint8]) -> None:
        np.ndarray(data.shape, np.uint8, _flat(buffer))[:] = data

    def read(self, buffer: Any, offset: int, nbytes: int) -> NDArray[np.uint8]:
        return np.ndarray((nbytes,), np.uint8, _flat(buffer), offset).copy()

    def address(self, buffer: Any) -> int:
        return int(buffer.__array_interface__["data"][0])

    def import_memory(self, address: int, nbytes: int, owner: Any) -> Any:
        return np.asarray(Foreign(owner, address, (nbytes,), "|u1"))

    def to_native(self, buffer: Any, layout: Layout, writable: bool) -> Any:
        size = layout.dtype.itemsize
        strides = [stride * size for stride in layout.strides]
        array: NDArray[Any] = np.ndarray(layout.shape, layout.dtype.dtype, _flat(buffer), layout.offset * size, strides)
        if not writable:
            array.setflags(write=False)
        return array

    def from_native(self, array: Any) -> tuple[Any, Layout]:
        if array.__class__ is np.ndarray and array.base is None:
            layout = _layouts.get((array.shape, array.strides, array.dtype))
            if layout is not None:
                return array, layout
        if not isinstance(array, np.ndarray | np.generic) or hasattr(array, "mask"):
            raise TypeError("expected a NumPy array with no mask")
        array = np.asarray(array)
        root = array
        while isinstance(root.base, np.ndarray):
            root = root.base
        size = array.itemsize
        offset = 0 if root is array else array.ctypes.data - root.ctypes.data
        whole = not any(step % size for step in (offset, *array.strides))
        if not (whole and root.flags.forc and root.flags.writeable and root.flags.aligned and array.dtype.isnative):
            root = array = np.array(array, array.dtype.newbyteorder("="), order="C")
            offset = 0
        strides = tuple(stride // size for stride in array.strides)
        layout = Layout.of(array.shape, dtypes.as_dtype(array.dtype), strides, offset // size)
        if root is array:
            _layouts.put((array.shape, array.strides, array.dtype), layout)
        return root, layout


def _flat(buffer: NDArray[Any]) -> NDArray[Any]:
    return buffer if buffer.dtype.kind != "V" else buffer.reshape(-1, order="A").view(np.uint8)
