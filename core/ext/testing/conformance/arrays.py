"""The rest of the Array API gives NumPy's results, and `ext.random` the same bits as every other backend."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

import ext
from ext import Device, linalg, random
from ext.testing.checks import assert_close, check_gradients
from ext.testing.conformance.common import put, same, sample
from ext.testing.suite import case, case_over


@case_over(((ext.float32, (3, 70)), (ext.int16, (1, 5000))))
def sorting_is_stable_and_puts_nan_last(device: Device, dtype: ext.DType, shape: tuple[int, int]) -> None:
    data = sample(shape, dtype) // 3
    if dtype.is_float:
        data[0, :4] = [math.nan, math.inf, -0.0, -math.inf]
    x = put(device, data)
    same(ext.argsort(x), np.argsort(data, stable=True))
    same(ext.sort(x.mT, axis=0, descending=True), np.sort(data).T[::-1])
    same(
        ext.searchsorted(ext.sort(x[-1]), x[0, 4:], side="right"),
        np.searchsorted(np.sort(data[-1]), data[0, 4:], "right"),
    )


@case
def many_groups_share_one_long_vector(device: Device) -> None:
    data = sample(50_000, ext.int8).astype(np.int32) % 50
    x = put(device, data)
    same(ext.cumulative_sum(x, dtype=ext.int32), data.cumsum())
    same(ext.bincount(x), np.bincount(data))
    same(ext.index_add(x[:50] * 0, x, x), np.bincount(data, data))
    same(ext.argsort(ext.astype(x[:10_000], ext.uint8)), np.argsort(data[:10_000], stable=True))


@case
def running_totals_match_numpy(device: Device) -> None:
    data = sample((2, 3000), ext.int8).astype(np.int32)
    same(ext.cumulative_sum(put(device, data), axis=1, dtype=ext.int32), data.cumsum(1))
    factors = 1 + sample((40, 3)) / 9
    x = put(device, factors)
    assert_close(ext.cumulative_prod(x, axis=0, include_initial=True)[1:], factors.astype(float).cumprod(0))
    assert_close(ext.prod(x, axis=0), factors.astype(float).prod(0))
    assert_close(ext.var(x + 100, axis=0, correction=1), (factors + 100).astype(float).var(0, ddof=1), rtol=1e-4)


@case
def sets_and_masks_match_numpy(device: Device) -> None:
    data = sample((6, 50), ext.int32) % 23
    x = put(device, data)
    for found, expected in zip(ext.unique_all(x), np.unique(data, True, True, True)):
        same(found, expected)
    same(ext.stack(ext.nonzero(x > 20)), np.nonzero(data > 20))
    same(x[x > 20], data[data > 20])
    same(ext.isin(x, x[0, :3]), np.isin(data, data[0, :3]))
    x[x[:, 0] > 9] = -1
    data[data[:, 0] > 9] = -1
    same(x, data)


@case
def masks_and_mixed_numbers_match_numpy(device: Device) -> None:
    data = np.array([-(2**31), 0, 2, 2**24 + 1, 2**31 - 1], np.int32)
    x, rounded = put(device, data), data.astype(np.float32)
    same((x > 0) * (x < 9) + (x == 0), (data > 0) * (data < 9) + (data == 0))
    same(x < put(device, rounded), data < rounded)
    same(x == put(device, rounded), data == rounded)
    same(ext.clip(x, 0.5, 2.5), np.clip(data, 0.5, 2.5))
    same(ext.searchsorted(x, 2**40), np.searchsorted(data, 2**40))


@case_over(("sqrt", "log", "tanh", "asinh"))
def complex_functions_match_numpy(device: Device, name: str) -> None:
    data = np.append(2 * sample(60, ext.complex64), np.array([-4, 0.5j, 1e-5, 30 + 1j], np.complex64))
    assert_close(getattr(ext, name)(put(device, data)), getattr(np, name)(data.astype(complex)), rtol=1e-5)


@case
def norms_match_numpy(device: Device) -> None:
    data = sample((2, 5, 4))
    x = put(device, data)
    assert_close(linalg.vector_norm(x * 1e30, axis=(0, 2)) / 1e30, np.linalg.vector_norm(data, axis=(0, 2)))
    assert_close(linalg.matrix_norm(x, ord=2), np.linalg.matrix_norm(data, ord=2), rtol=1e-5)
    assert_close(linalg.trace(x, offset=1), np.linalg.trace(data, offset=1))


def _assigned(a: Any, b: Any) -> Any:
    c = a * 2
    c[1:, ::2] = b[0, :2] ** 2
    c += a * b
    return c


@case
def these_ops_have_gradients(device: Device) -> None:
    def function(a: Any, b: Any) -> Any:
        return ext.sort(a) * ext.cumulative_sum(b, axis=1), ext.prod(a, axis=0), a[b > 0], _assigned(a, b)

    check_gradients(function, put(device, sample((3, 4), seed=3)), put(device, sample((3, 4), seed=4)), directions=2)


@case
def random_bits_are_those_of_threefry(device: Device) -> None:
    # The first pair is a known answer that Threefry's authors publish.
    same(random.split(random.key(0, device=device))[0], [0x6B200159, 0x99BA4EFE])
    ours, reference = (random.key(2**40 + 7, device=each) for each in (device, "ndarray"))
    for draw in (random.bits, random.uniform):
        same(draw(ours, (3, 100)), draw(reference, (3, 100)))
    same(random.integers(ours, -5, 90, 50, dtype=ext.int32), random.integers(reference, -5, 90, 50))
    for p in (0.3, 1e-12):
        same(random.bernoulli(ours, ext.full(50, p, device=device)), random.bernoulli(reference, p, 50))
    assert_close(random.normal(ours, 300), random.normal(reference, 300), atol=1e-5)
