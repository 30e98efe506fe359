"""The built-in ops give NumPy's results."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

import ext
from ext import Device
from ext import lang as kl
from ext.errors import OutOfBounds
from ext.testing.checks import assert_close
from ext.testing.conformance.common import FLOATS, blank, put, raises, require, same, sample
from ext.testing.suite import case, case_over, needs_own_ops

_UNARY = "abs negative square sign sqrt exp expm1 log log1p log2 sin cos tan tanh floor ceil trunc round isnan isinf"
_BINARY = "add subtract multiply maximum minimum floor_divide remainder equal not_equal less less_equal greater"


def _wide(data: Any) -> Any:
    return data.astype(
        np.complex128 if data.dtype.kind == "c" else np.int64 if data.dtype.kind in "iub" else np.float64
    )


@case_over(_UNARY.split())
def unary_ops_match_numpy(device: Device, name: str) -> None:
    data = np.append(3 * sample(131), np.array([0, 44, 89, 1000, -1000, math.inf, math.nan], np.float32))
    with np.errstate(all="ignore"):
        expected = getattr(np, name)(data)
    assert_close(getattr(ext, name)(put(device, data)), expected, rtol=2e-6, atol=1e-37)


@case_over([(name, dtype) for name in _BINARY.split() for dtype in (ext.float32, ext.int16)])
def binary_ops_broadcast_and_match_numpy(device: Device, name: str, dtype: ext.DType) -> None:
    a, b = sample((3, 1, 40), dtype), sample((5, 40), dtype, 1)
    b[0] = a[0, 0]
    found, expected = getattr(ext, name)(put(device, a), put(device, b)), getattr(np, name)(a, b)
    require(found.dtype == expected.dtype, f"the result is {found.dtype}, not {expected.dtype}")
    assert_close(found, expected)


@case_over((*FLOATS, ext.int8, ext.uint32, ext.int64, ext.complex64))
def python_numbers_keep_the_tensors_dtype(device: Device, dtype: ext.DType) -> None:
    data = sample((4, 67), dtype)
    x = put(device, data)
    found = ext.where(put(device, data.real > 0), 3 * x - 1, 2)[:, ::-1] + x
    require(found.dtype is dtype, f"the result is {found.dtype}")
    exact = data if dtype.is_integer else _wide(data)
    assert_close(found, np.where(data.real > 0, 3 * exact - 1, 2)[:, ::-1] + exact)


@case
def bitwise_and_logical_ops_match_numpy(device: Device) -> None:
    a, b = sample(70, ext.int32), sample(70, ext.int32, 1) % 31
    x, y = put(device, a), put(device, b)
    same((x & y | ~x) ^ (x << y) ^ (x >> y), (a & b | ~a) ^ (a << b) ^ (a >> b))
    same(ext.logical_xor(~(x > 0) & (y > 9), ext.logical_not(y)), (~(a > 0) & (b > 9)) ^ (b == 0))


@kl.elementwise
def _soft_threshold(x: Any, limit: Any) -> Any:
    if abs(x) < limit:
        return 0.0, False
    shrunk = x - limit if x > 0 else x + limit
    return shrunk / (1 + kl.exp(-x)), True


@case_over(FLOATS)
def an_elementwise_function_with_branches_runs(device: Device, dtype: ext.DType) -> None:
    needs_own_ops(device)
    data = sample((3, 50), dtype)
    value, kept = _soft_threshold(put(device, data), 0.5)
    x = _wide(data)
    require(value.dtype is dtype, f"the result is {value.dtype}")
    assert_close(value, np.sign(x) * np.maximum(abs(x) - 0.5, 0) / (1 + np.exp(-x)))
    same(kept, abs(x) >= 0.5)


@case_over(
    [
        ((5,), None),
        ((7, 300), 1),
        ((300, 7), 0),
        ((700, 3), 1),
        ((3, 40, 50), 1),
        ((4, 5, 6), (0, 2)),
        ((300_001,), 0),
        ((), None),
    ]
)
def reductions_match_numpy_on_any_axes(device: Device, shape: tuple[int, ...], axis: Any) -> None:
    data = sample(shape)
    x = put(device, data)
    assert_close(ext.sum(abs(x), axis=axis), abs(_wide(data)).sum(axis), what="sum")
    same(ext.max(x, axis=axis, keepdims=True), data.max(axis, keepdims=True), "max")
    if not isinstance(axis, tuple):
        same(ext.argmin(x, axis=axis), data.argmin(axis), "argmin")


@case_over((ext.bool, ext.int8, ext.uint16, ext.float16, ext.bfloat16, ext.float64, ext.complex64))
def sums_accumulate_in_a_wide_dtype(device: Device, dtype: ext.DType) -> None:
    data = sample((3, 5000), dtype)
    data = abs(data) if dtype.is_float else data
    x = put(device, data)
    assert_close(ext.sum(x, axis=1), _wide(data).sum(1))
    assert_close(ext.mean(x.mT, axis=1), _wide(data).mean(0))
    if not dtype.is_complex:
        same(ext.min(x, axis=1), _wide(data).min(1))


@case
def nan_is_the_extreme_and_the_first_tie_wins(device: Device) -> None:
    x = put(device, [3, math.nan, 1, 5])
    same(
        [ext.max(x).item(), ext.min(x).item(), ext.argmax(x).item(), ext.argmin(x).item()],
        [math.nan, math.nan, 1, 1],
    )
    same(ext.argmax(put(device, [[1.0, 4.0, 4.0], [-math.inf] * 3]), axis=1), [1, 0])
    same([ext.any(x > 4).item(), ext.all(x > 0).item()], [True, False])


@case
def empty_tensors_pass_through_ops(device: Device) -> None:
    x = blank(device, 0)
    same(x + x, np.zeros(0))
    same(ext.sum(x), 0)
    same(blank(device, (2, 0)) @ blank(device, (0, 3)), np.zeros((2, 3)))
    same(ext.nn.softmax(blank(device, (0, 4))), np.zeros((0, 4)))


@case_over((*FLOATS, ext.int32, ext.complex64))
def matmul_matches_numpy(device: Device, dtype: ext.DType) -> None:
    shapes: Any = [
        ((19, 600), (600, 35)),
        ((2, 1, 5, 7), (3, 7, 4)),
        ((7,), (2, 7, 3)),
        ((2, 5, 7), (7,)),
        ((7,), (7,)),
        ((50, 1), (1, 70)),
    ]
    for left, right in shapes:
        a, b = sample(left, dtype), sample(right, dtype, 1)
        expected = a @ b if dtype.is_integer else _wide(a) @ _wide(b)
        assert_close(put(device, a) @ put(device, b), expected, what=f"{left} @ {right}")
    a = sample((12, 20), dtype)
    exact, x = a if dtype.is_integer else _wide(a), put(device, a)
    assert_close(x.mT[::-2] @ x[:, 3:11], exact.T[::-2] @ exact[:, 3:11], what="views")
    assert_close(x @ x.mT, exact @ exact.T, what="a transpose")


@case_over(
    [
        (ext.float32, 10),
        (ext.float32, 1001),
        (ext.float16, 4096),
        (ext.bfloat16, 100),
        (ext.float64, 33),
        (ext.float32, 70_000),
    ]
)
def softmax_is_stable_at_any_length(device: Device, dtype: ext.DType, n: int) -> None:
    data = (sample((3, n)) * 3 + np.array([[0], [500], [-500]])).astype(dtype.dtype)
    data[0, 1] = -math.inf
    shifted = _wide(data) - _wide(data).max(1, keepdims=True)
    expected = shifted - np.log(np.exp(shifted).sum(1, keepdims=True))
    assert_close(ext.nn.softmax(put(device, data)), np.exp(expected))
    assert_close(ext.nn.log_softmax(put(device, data).mT, axis=0), expected.T)


@case
def indexing_reads_and_writes_as_numpy_does(device: Device) -> None:
    rows, columns = np.array([3, 0, -1], np.int32), np.array([[1], [4]], np.int32)
    keys: Any = [
        np.s_[1:3, ::-2],
        (rows,),
        (..., rows),
        (rows, columns),
        (rows, slice(None), columns),
        (1, slice(1, 3), rows),
    ]
    for key in keys:
        data = sample((5, 6, 7))
        x = put(device, data)
        same(x[key], data[key], f"x[{key}]")
        data[key] = fresh = sample(data[key].shape, seed=1)
        x[key] = put(device, fresh)
        same(x, data, f"x after x[{key}] = y")
    order = np.argsort(data, axis=1).astype(np.int32)
    same(ext.take_along_axis(x, put(device, order), axis=1), np.sort(data, axis=1))


@case_over((ext.float32, ext.int8))
def the_last_write_at_a_repeated_index_wins(device: Device, dtype: ext.DType) -> None:
    many = np.arange(600, dtype=np.int32)
    writes: Any = [
        ((3, 4099), many % 3),
        ((70, 5), (slice(None), many % 7 - 5)),
        ((4, 9, 3), (many.reshape(20, 30) % 4, slice(None), many[:30] % 3)),
        ((5000, 40), many[:9] % 2 * 4999),
    ]
    for shape, key in writes:
        data = sample(shape, dtype)
        x = put(device, data)
        data[key] = fresh = sample(data[key].shape, dtype, seed=1)
        x[key] = put(device, fresh)
        same(x, data, f"x of shape {shape}")


@case
def a_bad_index_is_reported_by_the_time_of_the_next_read(device: Device) -> None:
    x = put(device, [1.0, 2.0, 3.0])
    with raises(OutOfBounds, "take", 3):
        ext.take(x, put(device, [0, 3], ext.int32)).numpy()
    with raises(OutOfBounds, "cross_entropy"):
        ext.nn.cross_entropy(x[None], put(device, [-1], ext.int32)).item()
    same(ext.take(x, put(device, [-1], ext.int32)), [3])


@case
def rows_are_written_in_order_and_not_at_all_after_a_bad_index(device: Device) -> None:
    x, rows = put(device, np.zeros((3, 2), np.float32)), put(device, [[1.0, 2.0], [3.0, 4.0], [5.0, 6.0]])
    for bad in (3, -4):
        with raises(OutOfBounds, "indexing", 3):
            x[put(device, [1, bad, 2], ext.int32)] = rows
            device.synchronize()
    same(x, np.zeros((3, 2)))
    x[put(device, [2, 0, -1], ext.int32)] = rows
    same(x, [[3, 4], [0, 0], [5, 6]])


@case
def tensors_are_created_joined_and_cast(device: Device) -> None:
    x = ext.arange(-3, 9, 2, dtype=ext.int32, device=device)
    joined = ext.concat([ext.reshape(x, (2, 3)), ext.full((2, 1), 2.5, device=device)], axis=1)
    same(joined, [[-3, -1, 1, 2.5], [3, 5, 7, 2.5]])
    same(ext.stack([x, ext.flip(x)], axis=1)[1], [-1, 5])
    same(ext.astype(put(device, [math.nan, -1.9, 3e10]), ext.int32), [0, -1, 2**31 - 1])
    x[1:] = x[:-1]
    same(x, [-3, -3, -1, 1, 3, 5])
