"""Launches at and beyond the device's limits work, or are refused before the driver sees them."""

from __future__ import annotations

import numpy as np

import ext
from ext import Device
from ext import lang as kl
from ext.errors import OutOfMemory, ResourceLimit
from ext.testing.capabilities import LITTLE_MEMORY
from ext.testing.conformance.common import blank, put, raises, require, same
from ext.testing.suite import Skip, case, case_over


@kl.kernel
def _count(counter: kl.InOut, threads_wanted: int) -> None:
    if kl.global_id() < threads_wanted:
        kl.atomic_add(counter, 0, 1)
    if kl.global_id() == kl.global_size() - 1:
        counter[1] = kl.global_id()


@case
def more_groups_than_one_axis_holds_all_run(device: Device) -> None:
    counter = put(device, np.zeros(2, np.int32))
    _count.launch(counter, 65535 * 64 + 1, groups=65536, group=64)
    same(counter, [65535 * 64 + 1, 65536 * 64 - 1])
    threads = 65535 * device.properties.group_size + 1
    _count.launch(counter, 5, threads=threads)
    same(counter, [65535 * 64 + 6, threads - 1])


@kl.kernel
def _fill_shared(out: kl.Out, words: kl.Const[int]) -> None:
    held = kl.shared(words, ext.int32)
    for k in range(kl.local_id(), words, kl.group_size()):
        held[k] = k
    kl.barrier()
    out[kl.local_id()] = held[words - 1 - kl.local_id()]


@case
def the_largest_group_and_all_shared_memory_can_be_used(device: Device) -> None:
    size, words = device.properties.max_group_size, device.properties.max_shared_bytes // 4
    out = blank(device, size, ext.int32)
    _fill_shared.launch(out, words, groups=1, group=size)
    same(out, words - 1 - np.arange(size))


@case
def more_than_that_is_refused_with_both_numbers(device: Device) -> None:
    size, shared, out = (
        device.properties.max_group_size,
        device.properties.max_shared_bytes,
        blank(device, 8, ext.int32),
    )
    with raises(ResourceLimit, size + 1, size):
        _fill_shared.launch(out, 4, groups=1, group=size + 1)
    with raises(ResourceLimit, shared + 16, shared):
        _fill_shared.launch(out, shared // 4 + 4, groups=1, group=8)


@case
def an_impossible_allocation_is_refused_and_the_device_goes_on(device: Device) -> None:
    try:
        ext.empty(1 << 58, device=device)
    except (OutOfMemory, ResourceLimit):
        same(put(device, [1.0]) + 1, [2])
    else:
        require(False, "an exabyte was allocated")


@kl.kernel
def _mark(x: kl.InOut, row: int) -> None:
    x[row, kl.global_id()] = kl.global_id() + row % 100


@case_over((ext.uint8,))
def an_offset_beyond_two_to_the_31_does_not_wrap(device: Device, dtype: ext.DType) -> None:
    try:
        x = ext.empty((320, 7_864_320), dtype=dtype, device=device)
        _mark.launch(x, 319, threads=4)
    except ResourceLimit:
        properties = device.properties
        require(
            properties.max_buffer_bytes < 320 * 7_864_320 or ext.int64 not in properties.dtypes,
            "it was refused",
        )
        return
    except OutOfMemory:
        raise Skip(LITTLE_MEMORY) from None
    same(ext.reshape(x, -1)[2_508_718_080:][:4], [19, 20, 21, 22])
