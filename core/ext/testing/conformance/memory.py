"""Indexing: strides, bounds, vectors, aliasing and atomics."""

from __future__ import annotations

import numpy as np

import ext
from ext import Device, dtypes
from ext import lang as kl
from ext.testing.capabilities import NO_ATOMICS_64
from ext.testing.conformance.common import blank, put, require, same, sample
from ext.testing.suite import case, case_over, needs


@kl.kernel
def _copy(x: kl.In, out: kl.Out) -> None:
    i, j = kl.global_id(0), kl.global_id(1)
    out[i, j] = x[i, j]


@case_over(dtypes.ALL)
def strided_views_are_read_and_written_in_place(device: Device, dtype: ext.DType) -> None:
    data, expected = sample((12, 45), dtype), np.full((45, 13), 7).astype(dtype.dtype)
    out = put(device, expected)
    _copy.launch(put(device, data)[10:0:-2, 1::2], out[3:25, 1:11:2].mT, threads=(5, 22))
    expected[3:25, 1:11:2] = data[10:0:-2, 1::2].T
    same(out, expected)


@case
def a_broadcast_view_is_read_without_a_copy(device: Device) -> None:
    for data in (sample((1, 40)), sample((3, 1))):
        out = blank(device, (3, 40))
        _copy.launch(ext.broadcast_to(put(device, data), (3, 40)), out, threads=(3, 40))
        same(out, np.broadcast_to(data, (3, 40)))


@kl.kernel
def _shifted(x: kl.In, reads: kl.Out, writes: kl.InOut) -> None:
    i, j = kl.global_id(0), kl.global_id(1)
    reads[0, i, j] = kl.load(x, (i - 2, j - 2))
    reads[1, i, j] = kl.load(x, (i - 2, j - 2), -1.5)
    kl.store(writes, (i - 2, j - 2), 1)


@kl.kernel
def _subscripts(x: kl.In, index: kl.In, reads: kl.Out, writes: kl.InOut) -> None:
    i = kl.global_id()
    reads[i] = x[index[i]]
    writes[index[i]] = 1


@case
def each_axis_has_its_own_bounds(device: Device) -> None:
    data, reads, around = sample((9, 30)), blank(device, (2, 7, 24)), blank(device, (9, 30))
    _shifted.launch(put(device, data)[3:6, 4:24], reads, around[3:6, 4:24], threads=(7, 24))
    same(reads, [np.pad(data[3:6, 4:24], 2, constant_values=fill) for fill in (0, -1.5)])
    same(around, np.pad(np.ones((3, 20)), ((3, 3), (4, 6)), constant_values=7))


@case_over((ext.int8, ext.int32, ext.uint32, ext.int64, ext.uint64))
def no_index_wraps_back_inside(device: Device, dtype: ext.DType) -> None:
    low, high = dtypes.int_range(dtype)
    indices = [
        1,
        *(v for v in (-1, 4, low, high, 1 << 30, 1 << 32, (1 << 32) + 2, -(1 << 32)) if low <= v <= high and v),
    ]
    reads, writes = blank(device, len(indices)), blank(device, 4)
    _subscripts.launch(
        put(device, [5.0, 6.0, 7.0, 8.0]), put(device, indices, dtype), reads, writes, threads=len(indices)
    )
    same(reads, [6] + [0] * (len(indices) - 1))
    same(writes, [7, 1, 7, 7])


@case
def an_empty_tensor_can_be_bound(device: Device) -> None:
    reads = blank(device, 2)
    _subscripts.launch(blank(device, 0), put(device, [0, 1], ext.int32), reads, blank(device, 0), threads=2)
    same(reads, [0, 0])


@kl.kernel
def _add(a: kl.In, b: kl.In, out: kl.Out) -> None:
    i = kl.global_id()
    out[i] = a[i] + b[i]


@kl.kernel
def _write_then_read(a: kl.In, b: kl.InOut) -> None:
    i = kl.global_id()
    before = a[i]
    b[i] = before + 1
    b[i] = a[i] * 10 + before


@case
def one_buffer_can_be_passed_twice(device: Device) -> None:
    x = put(device, [1.0, 2.0, 3.0, 4.0])
    _add.launch(x, x, x, threads=4)
    same(x, [2, 4, 6, 8])
    _add.launch(x[:2], x[:2], x[2:], threads=2)
    _write_then_read.launch(x, x, threads=4)
    same(x, [32, 54, 54, 98])


@kl.kernel
def _vectors(x: kl.In, out: kl.InOut, width: kl.Const[int], shift: kl.Const[int]) -> None:
    row, start = kl.global_id(0), kl.global_id(1) * width + shift
    kl.store(out, (row, start), kl.load(x, (row, start + width), 1, width=width))


@case_over(
    [
        (ext.bool, 16),
        (ext.int8, 4),
        (ext.float16, 8),
        (ext.int16, 2),
        (ext.float32, 4),
        (ext.float32, 16),
        (ext.float64, 2),
        (ext.int64, 4),
        (ext.complex64, 2),
    ]
)
def vectors_are_checked_lane_by_lane_at_any_alignment(device: Device, dtype: ext.DType, width: int) -> None:
    for columns, shift in ((np.s_[:48], 0), (np.s_[:43], 0), (np.s_[3:50], -1), (np.s_[::2], 0)):
        data, expected = sample((3, 64), dtype), np.full((3, 64), 7).astype(dtype.dtype)
        out = put(device, expected)
        _vectors.launch(put(device, data)[:, columns], out[:, columns], width, shift, threads=(3, 64 // width + 1))
        expected[:, columns] = np.pad(data[:, columns][:, width:], ((0, 0), (0, width)), constant_values=1)
        same(out, expected, f"columns {columns}")


@kl.kernel
def _lanes(x: kl.In, out: kl.Out) -> None:
    row = kl.global_id()
    total = kl.vector(0, width=8)
    for k in range(0, x.shape[1], 8):
        piece = kl.load(x, (row, k), width=8)
        if k != row * 8:
            total += kl.where(piece > 0, piece // 3, -piece) * kl.vector(*range(8))
    for k, value in enumerate((sum(total), max(total), total[2], total[row], any(total > 60), all(total > 0))):
        out[row, k] = value


@case
def vectors_compute_and_reduce(device: Device) -> None:
    data, out = sample((5, 24), ext.int32) % 41 - 20, blank(device, (5, 6), ext.int32)
    _lanes.launch(put(device, data), out, threads=5)
    terms = (np.where(data > 0, data // 3, -data).reshape(5, 3, 8) * np.arange(8)) * (1 - np.eye(5, 3, dtype=int))[
        ..., None
    ]
    total = terms.sum(axis=1)
    same(
        out,
        np.stack(
            [
                total.sum(1),
                total.max(1),
                total[:, 2],
                total.diagonal(),
                (total > 60).any(1),
                (total > 0).all(1),
            ],
            1,
        ),
    )


@kl.kernel
def _atomics(x: kl.In, cells: kl.InOut, tickets: kl.Out) -> None:
    i = kl.global_id()
    tickets[i] = kl.atomic_add(cells, (0, i % 3), 1)
    kl.atomic_add(cells, (1, i % 3), x[i])
    kl.atomic_min(cells, (2, i % 3), x[i])
    kl.atomic_max(cells, (3, i % 3), x[i])
    kl.atomic_add(cells, (4, i % 3), kl.atomic_exchange(cells, (5, i % 3), x[i]))
    if kl.atomic_compare_exchange(cells, (6, i % 3), 0, 9) == 0:
        kl.atomic_add(cells, (7, i % 3), 1)
    if cells.dtype.is_integer:
        kl.atomic_or(cells, (8, i % 3), x[i])
        kl.atomic_xor(cells, (9, i % 3), x[i])
        kl.atomic_and(cells, (10, i % 3), x[i] | 64)


@case_over((ext.int32, ext.uint32, ext.float32, ext.int64, ext.uint64, ext.float64))
def atomics_lose_no_update(device: Device, dtype: ext.DType) -> None:
    if dtype.bits == 64:
        needs(device, NO_ATOMICS_64)
    data = (sample((2000, 3), ext.int32) % 100 - (0 if dtype.category == "uint" else 50)).astype(dtype.dtype)
    cells, tickets = (
        put(device, np.array([[0] * 3] * 10 + [[127] * 3], dtype.dtype)),
        blank(device, 6000, dtype),
    )
    _atomics.launch(put(device, data.ravel()), cells, tickets, threads=6000)
    found = cells.numpy()
    same(np.sort(tickets.numpy().reshape(2000, 3), axis=0), np.indices((2000, 3))[0], "the old values")
    same(found[:4], [[2000] * 3, data.sum(0), data.min(0, initial=0), data.max(0)])
    same([found[4] + found[5], found[6], found[7]], [data.sum(0), [9] * 3, [1] * 3], "exchanges")
    if dtype.is_integer:
        same(
            found[8:],
            [np.bitwise_or.reduce(data), np.bitwise_xor.reduce(data), np.bitwise_and.reduce(data | 64) & 127],
        )


@kl.kernel
def _many(xs: tuple[kl.In, ...], out: kl.Out, weights: tuple[float, ...]) -> None:
    i, j, k = kl.global_id(0), kl.global_id(1), kl.global_id(2)
    out[i, j, k] = sum(x[i, j, k] * weight for x, weight in zip(xs, weights))


@case
def a_kernel_takes_many_arguments(device: Device) -> None:
    count = min(device.properties.max_buffers - 1, 24)
    require(count >= 7, f"a device must bind at least 8 buffers, not {count + 1}")
    data = (sample((count, 2, 3, 4), ext.int32) % 100).astype(np.float32)
    out = blank(device, (2, 3, 4))
    _many.launch([put(device, each) for each in data], out, list(range(count)), threads=(2, 3, 4))
    same(out, np.tensordot(np.arange(count), data, 1))
