"""Data reaches the device and comes back unchanged."""

from __future__ import annotations

import threading

import numpy as np

import ext
from ext import Device, dtypes
from ext.errors import Unsupported
from ext.testing.conformance.common import put, raises, require, same, sample
from ext.testing.suite import case, case_over


@case_over(dtypes.ALL)
def every_dtype_survives_a_round_trip(device: Device, dtype: ext.DType) -> None:
    for shape in ((), (0,), (1,), (3, 5), (2, 0, 3), (1021,)):
        data = sample(shape, dtype)
        back = put(device, data).numpy()
        require(back.dtype == data.dtype and back.tobytes() == data.tobytes(), f"{dtype}{shape} came back changed")


@case_over((ext.uint8, ext.float16, ext.float32))
def views_read_back_at_any_offset_and_stride(device: Device, dtype: ext.DType) -> None:
    data = sample((7, 9), dtype)
    x = put(device, data)
    for key in (np.s_[1], np.s_[3, 2], np.s_[1:, 3:8], np.s_[::-2, ::3], np.s_[:, None, 5]):
        same(x[key], data[key], f"x[{key}]")


@case
def an_upload_is_a_copy_taken_at_the_call(device: Device) -> None:
    data = np.zeros(1 << 16, np.float32)
    tensors = []
    for value in range(20):
        data[:] = value
        tensors.append(put(device, data))
    for value, tensor in enumerate(tensors):
        tensor.numpy()[:] = -1
        same(tensor, np.full(data.shape, value))


@case
def a_large_tensor_survives_a_round_trip(device: Device) -> None:
    data = np.arange(20_000_003, dtype=np.int32)
    same(put(device, data), data)


@case
def work_runs_in_order_while_buffers_are_reused(device: Device) -> None:
    total = put(device, np.zeros(1000, np.int32))
    for step in range(300):
        total = total + put(device, np.full(1000, step, np.int32)) * 2
    same(total, np.full(1000, 299 * 300))


@case
def threads_share_a_device(device: Device) -> None:
    results: dict[int, float] = {}

    def work(number: int) -> None:
        x = put(device, np.full(5000, number, np.float32))
        for _ in range(25):
            x = x + 1
        results[number] = float(ext.sum(x))

    threads = [threading.Thread(target=work, args=(number,)) for number in range(8)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    require(results == {number: 5000.0 * (number + 25) for number in range(8)}, f"the threads got {results}")


@case
def a_dtype_that_the_device_lacks_is_refused(device: Device) -> None:
    for dtype in dtypes.ALL:
        if dtype in device.properties.dtypes:
            require(ext.empty(3, dtype=dtype, device=device).dtype is dtype, f"{dtype} was changed")
        else:
            with raises(Unsupported, dtype):
                put(device, sample(3, dtype))
