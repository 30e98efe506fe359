"""Runs a launch with NumPy: the oracle that compiled backends are tested against."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from ext.compiler import Kernel, Properties, opcodes, reports, walk
from ext.compiler.evaluate import Array
from ext.reference.races import Races
from ext.reference.threads import InterpretedThreads

_BATCH_THREADS = 1 << 16
_BATCH_BYTES = 1 << 26


def interpret(kernel: Kernel, properties: Properties, buffers: Sequence[Array], parameters: bytes) -> None:
    """Run a launch on the bytes of contiguous NumPy arrays, some groups at a time.

    >>> from ext.compiler import Kernel, Node, Properties
    >>> threads, i = Node("scalar", ext.int32, attr=1), Node("thread_id", ext.int32, attr=0)
    >>> buffer, out = Node("buffer", ext.int32, attr="write"), np.zeros(4, np.int32)
    >>> zero, one = (Node("const", ext.int32, attr=value) for value in (0, 1))
    >>> view = Node("view", ext.int32, args=(buffer, zero, threads, one), attr=True)
    >>> body = [i, Node("store", args=(view, i, i), attr=False)]
    >>> kernel = Kernel("iota", (buffer,), (threads,), (threads,), None, ext.int32, body)
    >>> ext.testing.interpret(kernel, Properties(), [out], kernel.parameters.pack(4))
    >>> out.tolist()
    [0, 1, 2, 3]
    """
    given = dict(zip(kernel.scalars, kernel.parameters.unpack(parameters)))
    extents = [given[extent] for extent in kernel.extents]
    size = kernel.group_size(1)
    footprint = kernel.array_bytes("shared") + size * kernel.array_bytes("local")
    batch = max(min(_BATCH_THREADS // size, _BATCH_BYTES // max(footprint, 1)), 1)
    fixed = {node: np.full((1, 1), value, node.dtype.dtype) for node, value in given.items()}
    for node, buffer in zip(kernel.buffers, buffers):
        data = buffer.reshape(-1, order="A").view(np.uint8)
        fixed[node] = data[: data.size - data.size % node.dtype.itemsize].view(node.dtype.dtype)
    kind: type[InterpretedThreads] = InterpretedThreads
    special = {node.op for node in walk(kernel.body)} & opcodes.FAMILIES.keys()
    if "python" in special:
        from ext.reference.scripts import run_script

        run_script(kernel, properties, fixed)
        return
    if special:
        from ext.reference.tensor_cores import TensorCores

        kind, batch = TensorCores, 1
    races = Races(kernel, extents)
    for first in range(0, math.prod(extents), batch):
        groups = np.arange(first, min(first + batch, math.prod(extents)))
        races.start(first, len(groups))
        threads = kind(kernel, properties, dict(fixed), np.unravel_index(groups, extents), size, races)
        try:
            with np.errstate(all="ignore"):
                threads.block(kernel.body, np.ones((threads.count, 1), bool))
        finally:
            reports.deliver(kernel, threads.printed)
