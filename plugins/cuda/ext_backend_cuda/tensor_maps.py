"""The descriptors through which TMA reads a launch's tensors."""

from __future__ import annotations

import ctypes
from collections.abc import Sequence
from typing import NamedTuple

from ext.cache import Memo
from ext.compiler import Kernel, Node, walk
from ext_backend_cuda import driver

MAP_BYTES = 128  # also their alignment
_ELEMENTS = {1: 0, 2: 1, 4: 2}  # the driver's unsigned type of each size
_SWIZZLES = {0: 0, 32: 1, 64: 2, 128: 3}
_PROMOTE_128 = 2


class TensorMap(NamedTuple):
    """A view, whose last stride is 1, and the box in which it is read."""

    buffer: Node
    offset: Node
    shape: Sequence[Node]
    strides: Sequence[Node]
    box: Sequence[int]
    swizzle: int


def tensor_maps(kernel: Kernel) -> dict[int, TensorMap]:
    """A kernel's tensor maps, by their position after its parameters."""
    found = {}
    for node in walk(kernel.body):
        if node.op == "tma_load":
            (number, swizzle, *shape), (buffer, offset, *sizes) = node.attr, node.args[4].args
            found[number] = TensorMap(buffer, offset, sizes[: len(shape)], sizes[len(shape) :], shape, swizzle)
    return found


class TensorMaps:
    """Appends the tensor maps to a parameter block. They are computed from the block and the buffers' addresses."""

    def __init__(self, kernel: Kernel) -> None:
        self._maps, self._scalars, self._format = tensor_maps(kernel), kernel.scalars, kernel.parameters
        self._known: Memo[tuple[object, ...], bytes] = Memo(256)
        self._start = -(-kernel.parameters.size // MAP_BYTES) * MAP_BYTES
        self._used = [kernel.buffers.index(each.buffer) for each in self._maps.values()]
        #: The size of the completed block.
        self.size = self._start + MAP_BYTES * (max(self._maps) + 1)

    def completed(self, addresses: Sequence[int], parameters: bytes) -> bytes:
        """The block with its maps."""
        key = (parameters, *[addresses[position] for position in self._used])
        found = self._known.get(key)
        if found is None:
            values = dict(zip(self._scalars, self._format.unpack(parameters)))
            block = bytearray(parameters.ljust(self.size, b"\0"))
            for (number, each), position in zip(self._maps.items(), self._used):
                start = self._start + MAP_BYTES * number
                block[start : start + MAP_BYTES] = _encoded(each, addresses[position], values)
            found = self._known.put(key, bytes(block))
        return found


def _encoded(described: TensorMap, address: int, values: dict[Node, int]) -> bytes:
    def number(node: Node) -> int:
        return values.get(node, node.attr)

    shape, rank, size = list(map(number, described.shape)), len(described.shape), described.buffer.dtype.itemsize
    strides = [size * number(stride) or 16 for stride in described.strides[-2::-1]]  # an axis of length 1 has no stride
    room = ctypes.create_string_buffer(2 * MAP_BYTES)
    start = ctypes.addressof(room) + -ctypes.addressof(room) % MAP_BYTES
    long, short = ctypes.c_uint64 * rank, ctypes.c_uint32 * rank
    driver.call(
        "cuTensorMapEncodeTiled",
        *(ctypes.c_void_p(start), _ELEMENTS[size], rank, ctypes.c_void_p(address + size * number(described.offset))),
        *(long(*shape[::-1]), long(*strides), short(*described.box[::-1]), short(*[1] * rank)),
        *(0, _SWIZZLES[described.swizzle], _PROMOTE_128, 0),
    )
    return ctypes.string_at(start, MAP_BYTES)
