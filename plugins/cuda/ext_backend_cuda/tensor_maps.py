"""The descriptors through which TMA reads a launch's tensors."""

from __future__ import annotations

import ctypes
from collections.abc import Sequence

from ext.cache import Memo
from ext.compiler import Kernel, Node
from ext_backend_cuda import driver
from ext_backend_cuda.rings import PANEL, Ring, mapped_rings

MAP_BYTES = 128  # and their alignment
_UINT16, _SWIZZLE_128, _PROMOTE_128 = 1, 3, 2


class TensorMaps:
    """Completes a kernel's parameter block. The maps follow from the block and from the buffers' addresses."""

    def __init__(self, kernel: Kernel) -> None:
        self._rings = [Ring.of(node) for node in mapped_rings(kernel)]
        self._buffers, self._scalars, self._format = kernel.buffers, kernel.scalars, kernel.parameters
        self._known: Memo[tuple[object, ...], bytes] = Memo(256)
        self._start = -(-kernel.parameters.size // MAP_BYTES) * MAP_BYTES
        self._used = [kernel.buffers.index(ring.buffer) for ring in self._rings]
        #: Of the completed block.
        self.size = self._start + MAP_BYTES * len(self._rings)

    def completed(self, addresses: Sequence[int], parameters: bytes) -> bytes:
        """The block with its maps."""
        key = (parameters, *(addresses[position] for position in self._used))
        found = self._known.get(key)
        if found is None:
            values = dict(zip(self._scalars, self._format.unpack(parameters)))
            maps = (_encoded(ring, addresses[position], values) for ring, position in zip(self._rings, self._used))
            found = self._known.put(key, parameters.ljust(self._start, b"\0") + b"".join(maps))
        return found


def _encoded(ring: Ring, address: int, values: dict[Node, int]) -> bytes:
    def number(node: Node) -> int:
        return values.get(node, node.attr)

    shape, rank = list(map(number, ring.shape)), len(ring.shape)
    shape[ring.axis] = max(min(shape[ring.axis], number(ring.limit)), 1)
    strides = [2 * number(stride) or 16 for stride in ring.strides[-2::-1]]  # an axis of one element has none
    room = ctypes.create_string_buffer(2 * MAP_BYTES)
    start = ctypes.addressof(room) + -ctypes.addressof(room) % MAP_BYTES
    long, short = ctypes.c_uint64 * rank, ctypes.c_uint32 * rank
    driver.call(
        "cuTensorMapEncodeTiled",
        *(ctypes.c_void_p(start), _UINT16, rank, ctypes.c_void_p(address + 2 * number(ring.offset))),
        *(long(*shape[::-1]), long(*strides), short(PANEL, ring.rows, *[1] * (rank - 2)), short(*[1] * rank)),
        *(0, _SWIZZLE_128, _PROMOTE_128, 0),
    )
    return ctypes.string_at(start, MAP_BYTES)
