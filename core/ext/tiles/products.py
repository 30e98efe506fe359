"""The one matrix-product kernel, for floats and operands alike, and the partitioning that suits each device."""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping
from typing import Any

from ext import dtypes
from ext import lang as kl
from ext.backend.layout import Layout
from ext.compiler import Properties
from ext.dispatch import memory
from ext.dispatch.quantized import PackedTensor
from ext.dispatch.tensor import DispatchTensor
from ext.dtypes import DType
from ext.tiles.operand import Operand
from ext.tiles.packing import decoding_order
from ext.tiles.region import Region
from ext.tiles.space import Level, Space, groups, loop, subgroups, threads
from ext.tiles.spec import changed

_RUN = 64  # packed values that a CPU decodes at once
_WORTH_SHUFFLING = 128  # rows of packed values


@kl.kernel
def _product(block: Region, a: kl.In, b: kl.In, bias: kl.In | None, out: kl.Out, dtype: kl.Const[Any]) -> None:
    total = block.multiply(a, b, "k", dtype)
    block.store(out, total if bias is None else total + block.load(bias))


@kl.kernel
def _shuffle(a: kl.In, out: kl.Out, order: kl.Const[Any]) -> None:
    *row, run = (kl.global_id(axis) for axis in range(a.ndim))
    at = (*row, run * _RUN)
    values = kl.load(a, at, width=_RUN)
    kl.store(out, at, kl.vector(*[values[k] for k in order]))


# A factor is read once for each tile of the other, so only a small one is worth computing there.
_product._fusing(a=1 << 14, b=1 << 14, out=math.inf)
_shuffle._fusing(a=math.inf)


def _in_decoding_order(a: Operand, b: Operand, extents: Mapping[str, int]) -> Operand:
    """A copy of the few rows of `a`, shuffled once as the packed values of `b` come out of their words."""
    device = a.values.device
    spec: Any = b.values.__kernel_binding__(False).key if isinstance(b.values, PackedTensor) else b.spec
    if spec.packing is None or spec.packing.per_word.bit_count() > 1:
        return a
    order = tuple(decoding_order(spec.packing, _RUN, device.properties.vector_bytes // 4))
    *rows, runs = (*(extents[axis] for axis in a.axes[:-1]), -(-extents["k"] // _RUN))
    copy = memory.allocate(device, Layout.of((*rows, runs * _RUN), dtypes.widened(a.element)))
    _shuffle.launch(a, copy, order, threads=(*rows, runs))
    shuffled = Operand(copy, ", ".join(a.axes), width=_RUN)
    return shuffled._with(changed(shuffled.spec, order=order))


def as_stored(x: DispatchTensor, axes: str) -> Operand:
    """A tensor with these axes, whose last two are swapped if that is how it lies in memory."""
    *batch, rows, columns = axes.split()
    if x.strides[-1] != 1 and x.strides[-2] == 1:
        x = memory.view(x, (*x.shape[:-2], *x.shape[:-3:-1]), (*x.strides[:-2], *x.strides[:-3:-1]))
        rows, columns = columns, rows
    return Operand(x, ", ".join([*batch, rows, columns]))


def multiply_into(out: Operand, a: Operand, b: Operand, bias: Operand | None = None, **extents: int) -> None:
    """`out = a @ b + bias`, on the axes "m", "n" and "k", and a batch axis "t" that any of them may have."""
    m, n, k = extents["m"], extents["n"], extents["k"]
    dtype = a.element if b.spec.encoded else dtypes.promote(a.element, b.element)
    properties = out.values.device.properties
    along_k = a.axes[-1] == b.axes[-1] == "k"
    rows, columns = (1 << max(min(extent, 4096) - 1, 0).bit_length() for extent in (m, n))
    if properties.kind == "cpu":
        if along_k and n >= _WORTH_SHUFFLING:
            a = _in_decoding_order(a, b, extents)
        levels = _for_cpu(properties, along_k, b.spec.encoded, dtype, max(min(m, 6), 1), m * k <= 1 << 18)
    elif along_k and rows <= 8:
        levels = _few_rows(properties, b.spec.encoded, dtype, rows, 1 << max(min(k, 1 << 13) - 1, 0).bit_length())
    else:
        levels = _many_rows(properties, dtype, rows, columns)
    Space(**{"t": 1, **extents}).partition(*levels).launch(_product, a, b, bias, out, dtype)


@functools.lru_cache(maxsize=256)
def _for_cpu(
    properties: Properties, along_k: bool, packed: bool, dtype: DType, rows: int, few: bool
) -> tuple[Level, ...]:
    """One thread a group, with as many running sums as the registers hold."""
    lanes, roomy = properties.vector_bytes // max(dtype.itemsize, 4), properties.vector_bytes == 64
    if not along_k:
        return groups(t=1, n=lanes * (4 if roomy else 2), m=min(rows, 6)), loop(k=64, stages=1), loop(k=1)
    m, n = min(rows, 4), 4 if roomy or rows < 4 else 2
    # Groups that follow each other share whichever factor the cache cannot keep whole.
    cut = groups(t=1, n=n, m=m) if few and rows > 4 else groups(t=1, m=m, n=n)
    return cut, loop(k=_RUN if packed or rows < 4 else lanes)


@functools.lru_cache(maxsize=256)
def _few_rows(properties: Properties, packed: bool, dtype: DType, rows: int, depth: int) -> tuple[Level, ...]:
    """Memory-bound: each team of threads streams a few rows of `b`, 16 bytes a thread."""
    run = 32 if packed else max(16 // dtype.itemsize, 1)
    team = min(max(properties.subgroup_size, 32), max(depth // run, 4))
    m, n = min(rows, 4), 4 if packed else 2
    return groups(t=1, n=n * 128 // team, m=m), subgroups(n=n), loop(k=team * run), threads(k=run)


@functools.lru_cache(maxsize=256)
def _many_rows(properties: Properties, dtype: DType, rows: int, columns: int) -> tuple[Level, ...]:
    """Compute-bound: the factors go through shared memory, to matrix units or to a block of registers a thread."""
    size, room = properties.subgroup_size, properties.max_shared_bytes
    large = min(rows, columns) >= 1024
    inputs = (dtype, dtypes.widened(dtype)) if dtype.is_float else ()
    units = [each for each in properties.matrix if each.input in inputs and each.accumulator is dtypes.float32]
    if units and 8 <= size <= 64:
        depth = 64 // min(each.input.itemsize for each in units)
        m, n = (128, 128) if large and room >= 1 << 16 else (min(max(rows, 32), 64), 64)
        columns_each = 4 if n < 128 else 8
        across = n // 2 // columns_each
        return (
            groups(t=1, m=m, n=n),
            loop(k=depth, stages=2),
            subgroups(m=m // 2, n=n // 2),
            loop(m=max(size // across, 1)),
            threads(m=1, n=columns_each),
        )
    m, n = (128, 128) if large and dtype.itemsize <= 4 else (min(max(rows, 16), 64), 64)
    each = min(m // 16, 4)
    return groups(t=1, m=m, n=n), loop(k=8, stages=2), loop(m=16 * each, n=64), threads(m=each, n=4)
