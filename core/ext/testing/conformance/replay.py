"""`ext.jit` replays what the eager function does, and the device's clock runs."""

from __future__ import annotations

from typing import Any

import numpy as np

import ext
from ext import Device
from ext.errors import OutOfBounds
from ext.testing.checks import assert_close
from ext.testing.conformance.common import put, raises, require, same, sample
from ext.testing.conformance.fft import needs_fft
from ext.testing.suite import case


@case
def each_replay_has_its_own_arguments_and_results(device: Device) -> None:
    data, weights = sample((40, 8)), sample((8, 8), seed=1)
    rows, w = put(device, data), put(device, weights)

    @ext.jit
    def layer(x: Any) -> Any:
        hidden = ext.maximum(x @ w + 1, 0)
        return ext.sum(ext.nn.softmax(ext.nn.softmax(hidden)) * x, axis=1) / 2, hidden, x[1]

    starts = (0, 8, 32, 8, 16, 24)
    for start, found in [(start, layer(rows[start : start + 8])) for start in starts]:  # all are queued before a read
        x = data[start : start + 8].astype(float)
        shares = hidden = np.maximum(x @ weights + 1, 0)
        for _ in range(2):
            shares = np.exp(shares) / np.exp(shares).sum(1, keepdims=True)
        for ours, expected in zip(found, ((shares * x).sum(1) / 2, hidden, x[1])):
            assert_close(ours, expected, atol=1e-5)


@case
def a_replay_keeps_writes_in_place_and_reports_bad_indices(device: Device) -> None:
    counts = put(device, np.zeros(4, np.float32))

    @ext.jit
    def step(state: Any, index: Any) -> Any:
        state *= 2
        state += ext.take(counts, index)
        counts[...] = counts + 1

    state, index = put(device, np.ones(2, np.float32)), put(device, [0, 3], ext.int32)
    for _ in range(4):
        step(state, index)
    same(state, [27, 27])
    same(counts, [4] * 4)
    with raises(OutOfBounds, "take"):
        step(state, put(device, [0, 9], ext.int32))
        device.synchronize()


@case
def a_replay_includes_the_fft_and_gradients(device: Device) -> None:
    needs_fft(device)
    slope = ext.grad(lambda x: ext.sum(ext.real(ext.fft.rfft(x * x)) ** 2))
    jitted = ext.jit(slope)
    for seed in range(3):
        x = put(device, sample(16, seed=seed))
        assert_close(jitted(x), slope(x), atol=1e-3)


@case
def a_replay_includes_istft_and_writes_through_masks(device: Device) -> None:
    needs_fft(device)
    hamming = put(device, np.hamming(8).astype(np.float32))

    @ext.jit(check=True)
    def rectified(x: Any) -> Any:
        x[x < 0] = 0
        return [ext.fft.istft(ext.fft.stft(x, 8, window=window), 8, window=window) for window in (None, hamming)]

    for seed in range(4):
        data = sample(32, seed=seed)
        for found in rectified(put(device, data)):
            assert_close(found, np.maximum(data, 0), atol=1e-5)


@case
def a_fused_product_is_rounded_before_the_next_op(device: Device) -> None:
    difference, x = ext.jit(lambda x, y: x * x - y * y), sample(500)
    for _ in range(2):
        same(difference(put(device, x), put(device, x)), np.zeros(500))


@case
def a_profile_times_the_device(device: Device) -> None:
    x = put(device, sample(1 << 16))
    with ext.profile() as profile:
        for _ in range(3):
            x = x + x
    (row,) = profile.rows
    require(row[:3] == ("add", device.name, 3) and 0 <= row.device_seconds < 60, f"the profile is {row}")
