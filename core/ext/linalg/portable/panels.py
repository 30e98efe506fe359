"""What the blocked factorisations share.

Each factors a panel of columns with one group for each matrix, then updates the rest with matrix products. A matrix
that fits one panel takes one launch.
"""

from __future__ import annotations

import math
from typing import Any

from ext import lang as kl
from ext import ops
from ext.dispatch import memory
from ext.dispatch.tensor import DispatchTensor


def panel_width(a: DispatchTensor) -> int:
    """The columns of a panel: few enough that two square blocks and a few rows fit in shared memory."""
    properties, width = a.device.properties, 32
    while width > 8 and (
        width >= 2 * min(a.shape[-2:])
        or (2 * width + 24) * width * a.dtype.itemsize > properties.max_shared_bytes
        or width * width > 4 * properties.max_group_size
    ):
        width //= 2
    return width


def largest_group(a: DispatchTensor) -> int:
    """The threads for a tall panel, a power of two."""
    properties = a.device.properties
    most = properties.group_size if properties.kind == "cpu" else min(properties.max_group_size, 1024)
    return 1 << most.bit_length() - 1


def first_half(n: int, width: int) -> int:
    """Where to cut n columns in two, between panels."""
    return -(-n // (2 * width)) * width


def stacked(x: DispatchTensor) -> DispatchTensor:
    """`x` with one batch axis."""
    return x if x.ndim == 3 else ops.reshape(x, (math.prod(x.shape[:-2]), *x.shape[-2:]))


def unstacked(x: DispatchTensor, like: DispatchTensor) -> DispatchTensor:
    """`x` with the batch axes of `like` in place of its first."""
    return x if like.ndim == 3 else ops.reshape(x, (*like.shape[:-2], *x.shape[1:]))


def workspace(*parts: DispatchTensor) -> DispatchTensor:
    """Matrices side by side in new memory. Rows that are long enough for matmuls start at multiples of 16 bytes."""
    (count, rows, _), columns, start = parts[0].shape, sum(part.shape[2] for part in parts), 0
    padded = columns + -columns % 4 * (rows > 32)
    work = ops.empty((count, rows, padded), dtype=parts[0].dtype, device=parts[0].device)
    for part in parts:
        work[:, :, start : start + part.shape[2]] = part
        start += part.shape[2]
    return work[:, :, :columns]


@kl.func
def conj(x: Any) -> Any:
    """The conjugate of a real or complex number."""
    return x.conjugate() if x.dtype.is_complex else x


@kl.func
def size_of(x: Any) -> Any:
    """The larger magnitude of a number's parts. Unlike `abs`, it cannot overflow."""
    return max(abs(x.real), abs(x.imag)) if x.dtype.is_complex else abs(x)


@kl.func
def load_row(x: Any, start: Any, count: int) -> Any:
    """`count` elements along the last axis, with the widest loads. Out of bounds is 0."""
    wide = 1 if x.dtype.is_complex or count < 4 else 16 // x.dtype.itemsize
    parts = [kl.load(x, (*start[:-1], start[-1] + k), width=wide) for k in range(0, count, wide)]
    return tuple([part[k] if wide > 1 else part for part in parts for k in range(wide)])


@kl.func
def store_row(x: Any, start: Any, row: Any) -> None:
    """The reverse of `load_row`."""
    wide = 1 if x.dtype.is_complex or len(row) < 4 else 16 // x.dtype.itemsize
    for k in kl.unroll(0, len(row), wide):
        kl.store(x, (*start[:-1], start[-1] + k), kl.vector(*row[k : k + wide]) if wide > 1 else row[k])


@kl.block
def _add_product(c: kl.InOut, a: kl.In, b: kl.In, sign: float, lower: bool) -> None:
    for t, m, n in kl.grid(range(c.shape[0]), kl.tiles(c.shape[1]), kl.tiles(c.shape[2])):
        if not lower or n.start < m.stop:
            acc = kl.zeros((m, n), c.dtype)
            for k in kl.tiles(a.shape[2]):
                acc += a[t, m, k] @ b[t, k, n]
            c[t, m, n] += acc * sign


def subtract_product(c: DispatchTensor, a: DispatchTensor, b: DispatchTensor, lower: bool = False) -> None:
    """`c -= a @ b` in place. With `lower`, it may skip what lies above the diagonal."""
    if not c.size:
        return
    if not c.dtype.is_complex:
        _add_product.launch(c, a, b, -1.0, lower)
        return
    for i, j, sign in ((0, 0, -1.0), (1, 1, 1.0), (0, 1, -1.0), (1, 0, -1.0)):
        _add_product.launch(memory.component(c, i ^ j), memory.component(a, i), memory.component(b, j), sign, lower)
