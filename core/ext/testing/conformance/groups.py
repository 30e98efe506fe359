"""Threads that cooperate: ids, shared memory, barriers, subgroups and group reductions."""

from __future__ import annotations

import numpy as np

import ext
from ext import Device
from ext import lang as kl
from ext.errors import CompileError
from ext.testing.capabilities import SMALL_GROUPS
from ext.testing.conformance.common import blank, put, raises, same, sample
from ext.testing.suite import Skip, case, case_over


def _fit(device: Device, threads: int) -> None:
    if threads > device.properties.max_group_size:
        raise Skip(SMALL_GROUPS)


@kl.kernel
def _ids(out: kl.Out) -> None:
    for axis in kl.unroll(2):
        facts = (kl.group_id(axis), kl.local_id(axis), kl.group_count(axis) * 100 + kl.group_size(axis))
        for k, fact in enumerate(facts):
            out[axis, k, kl.global_id(0), kl.global_id(1)] = fact


@case_over(((1, 1), (3, 5), (4, 16)))
def ids_place_each_thread_in_its_group(device: Device, *group: int) -> None:
    out = blank(device, (2, 3, 2 * group[0], 3 * group[1]), ext.int32)
    _ids.launch(out, groups=(2, 3), group=group)
    places = zip(np.indices(out.shape[2:]), group, (2, 3))
    same(out, [[i // n, i % n, i * 0 + count * 100 + n] for i, n, count in places])


@kl.kernel
def _rotate(x: kl.In, out: kl.Out, iterations: int) -> None:
    own, size = kl.local_id(), kl.group_size()
    ring, value = kl.shared(size, x.dtype), x[kl.global_id()]
    for iteration in range(iterations + kl.group_id()):
        ring[own] = value
        kl.barrier()
        value = ring[(own + 37) % size]
        if iteration == 4:
            break
        kl.barrier()
    out[kl.global_id()] = value


@case_over(
    [
        (ext.float32, 256),
        (ext.float32, 50),
        (ext.int8, 64),
        (ext.float16, 64),
        (ext.bool, 64),
        (ext.float64, 64),
        (ext.complex64, 64),
    ]
)
def a_barrier_orders_shared_memory_in_a_loop(device: Device, dtype: ext.DType, size: int) -> None:
    _fit(device, size)
    data, out = sample((6, size), dtype), blank(device, 6 * size, dtype)
    _rotate.launch(put(device, data.ravel()), out, 2, groups=6, group=size)
    same(out, np.concatenate([np.roll(row, -37 * min(2 + g, 5)) for g, row in enumerate(data)]))


@kl.kernel
def _through_buffer(scratch: kl.InOut, out: kl.Out) -> None:
    i, base = kl.global_id(), kl.group_id() * kl.group_size()
    if kl.group_id() == 1:
        return
    scratch[i] = i
    kl.barrier()
    out[i] = scratch[base + kl.group_size() - 1 - kl.local_id()]


@case
def a_barrier_orders_buffers_and_a_whole_group_may_return(device: Device) -> None:
    out, expected = blank(device, 3 * 128, ext.int32), np.arange(3 * 128).reshape(3, 128)[:, ::-1].copy()
    _through_buffer.launch(blank(device, 3 * 128, ext.int32), out, groups=3, group=128)
    expected[1] = 7
    same(out, expected.ravel())


@kl.kernel
def _tiled_product(a: kl.In, b: kl.In, out: kl.Out) -> None:
    size, y, x = kl.group_size(0), kl.local_id(0), kl.local_id(1)
    left, right = kl.shared((size, size), ext.float32), kl.shared((size, size), ext.float32)
    total = 0.0
    for start in range(0, a.shape[1], size):
        left[y, x] = kl.load(a, (kl.global_id(0), start + x))
        right[y, x] = kl.load(b, (start + y, kl.global_id(1)))
        kl.barrier()
        for k in range(size):
            total += left[y, k] * right[k, x]
        kl.barrier()
    kl.store(out, (kl.global_id(0), kl.global_id(1)), total)


@case
def a_tiled_matrix_product_is_exact(device: Device) -> None:
    a, b = ((sample(shape, ext.int32) % 9).astype(np.float32) for shape in ((21, 30), (30, 19)))
    out = blank(device, (21, 19))
    _tiled_product.launch(put(device, a), put(device, b), out, groups=(3, 3), group=(8, 8))
    same(out, a @ b)


@kl.kernel
def _histogram(x: kl.In, out: kl.InOut) -> None:
    own, bins = kl.local_id(), kl.shared(16, out.dtype)
    kl.store(bins, own, 0)
    kl.barrier()
    kl.atomic_add(bins, x[kl.global_id()] & 15, 1)
    kl.barrier()
    if own < 16:
        kl.atomic_add(out, own, bins[own])


@case_over((ext.int32, ext.float32))
def atomics_work_on_shared_memory(device: Device, dtype: ext.DType) -> None:
    data, out = sample(5 * 128, ext.int32), put(device, np.zeros(16, dtype.dtype))
    _histogram.launch(put(device, data), out, groups=5, group=128)
    same(out, np.bincount(data & 15))


@kl.kernel
def _subgroups(x: kl.In, out: kl.Out) -> None:
    i, lane = kl.global_id(), kl.subgroup_lane()
    v = x[i]
    moved = (kl.subgroup_shuffle(v, 0), kl.subgroup_shuffle(v, lane + 1), kl.subgroup_shuffle(v, lane - 2))
    for k, value in enumerate((kl.subgroup_sum(v), kl.subgroup_min(v), kl.subgroup_max(v), *moved, kl.subgroup_id())):
        out[k, i] = value
    if kl.subgroup_id() % 2:
        out[6, i] = kl.subgroup_sum(1)


@case_over(
    [
        (ext.int32, 128),
        (ext.float32, 128),
        (ext.float32, 77),
        (ext.int32, 3),
        (ext.int64, 64),
        (ext.float64, 64),
    ]
)
def subgroup_operations_cover_the_lanes_that_exist(device: Device, dtype: ext.DType, size: int) -> None:
    data = ((sample((2, size), ext.int32) % 2000 - 1000) * np.int64(1 << 33 if dtype.bits == 64 else 1)).astype(
        dtype.dtype
    )
    out, lanes, expected = blank(device, (7, 2 * size), dtype), device.properties.subgroup_size, []
    _subgroups.launch(put(device, data.ravel()), out, groups=2, group=size)
    for row in data:
        for number, start in enumerate(range(0, size, lanes)):
            v = row[start : start + lanes]
            padded = np.pad(v, 2)
            columns = (
                v.sum(),
                v.min(),
                v.max(),
                v[0],
                padded[3:-1],
                padded[:-4],
                len(v) if number % 2 else number,
            )
            expected.append(np.broadcast_arrays(*columns))
    same(out, np.concatenate(expected, axis=1))


@kl.kernel
def _collectives(x: kl.In, out: kl.Out) -> None:
    for row in range(x.shape[0]):
        v = x[row, kl.global_id()]
        for k, value in enumerate(
            (kl.group_sum(v), kl.group_min(v), kl.group_max(v), kl.group_scan(v), kl.group_scan(v, True))
        ):
            out[k, row, kl.global_id()] = value


@case_over([(ext.int32, 1), (ext.int32, 5), (ext.float32, 64), (ext.float32, 200), (ext.int32, 1024)])
def group_reductions_and_scans_work_at_any_size(device: Device, dtype: ext.DType, size: int) -> None:
    _fit(device, size)
    data, out = (
        (sample((3, 2, size), ext.int32) % 200 - 100).astype(dtype.dtype),
        blank(device, (5, 3, 2 * size), dtype),
    )
    if dtype.is_float:
        data[1, 1, size // 2] = np.nan
    _collectives.launch(put(device, data.reshape(3, -1)), out, groups=2, group=size)
    running = data.cumsum(axis=2)
    whole = (reduce(data, axis=2, keepdims=True) for reduce in (np.sum, np.min, np.max))
    same(
        out,
        np.reshape(
            np.broadcast_arrays(*whole, running, np.pad(running, ((0, 0), (0, 0), (1, 0)))[..., :-1]),
            out.shape,
        ),
    )


@kl.kernel
def _divergent(out: kl.Out) -> None:
    if kl.local_id() > 3:
        return
    kl.barrier()
    out[kl.local_id()] = 1


@case
def a_barrier_that_only_some_threads_reach_is_refused(device: Device) -> None:
    with raises(CompileError, "barrier", "kl.barrier()"):
        _divergent.launch(blank(device, 8), groups=1, group=8)
