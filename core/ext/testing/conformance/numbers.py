"""Numbers behave the same on every backend, also at the edges where hardware and C differ."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

import ext
from ext import Device, dtypes
from ext import lang as kl
from ext.testing.checks import assert_close
from ext.testing.conformance.common import INTEGERS, REALS, blank, put, same, sample
from ext.testing.suite import case, case_over, needs

_WIDE = (ext.float32, ext.float64)
_NARROW = tuple(dtype for dtype in dtypes.ALL if dtype.is_narrow_float)


@kl.kernel
def _table(a: kl.In, b: kl.In, out: kl.Out, formulas: kl.Const[Any]) -> None:
    i = kl.global_id()
    for k, value in enumerate(formulas(a[i], b[i])):
        out[k, i] = value


def _tabulate(device: Device, formulas: Callable[..., Any], a: Any, b: Any, count: int, dtype: Any = None) -> Any:
    out = blank(device, (count, len(a)), dtypes.as_dtype(dtype or a.dtype))
    _table.launch(put(device, a), put(device, b), out, kl.func(formulas), threads=len(a))
    return out.numpy()


def _integer_formulas(a: Any, b: Any) -> tuple[Any, ...]:
    wrapping = (
        a + b,
        a - b,
        a * b,
        -a,
        abs(a),
        ~a,
        a & b,
        a | b,
        a ^ b,
        min(a, b),
        max(a, b),
        a < b,
        a + b < a,
    )
    return (
        *wrapping,
        a // b,
        a % b,
        a // 4,
        a % 4,
        a // 7,
        a % 7,
        a << b,
        a >> b,
        kl.popcount(a),
        kl.clz(a),
        a ** (b & 7),
    )


@case_over(INTEGERS)
def integers_wrap_floor_and_shift_as_specified(device: Device, dtype: ext.DType) -> None:
    low, high = dtypes.int_range(dtype)
    bits = dtype.bits
    edges = [
        v for v in (low, low + 1, -7, -2, -1, 0, 1, 2, 7, bits - 1, bits, 65, high // 2 + 1, high) if low <= v <= high
    ]
    pairs = [
        *itertools.product(edges, edges),
        *zip(sample(60, dtype).tolist(), sample(60, dtype, 1).tolist()),
    ]

    def wrap(value: int) -> int:
        return (value - low) % (1 << bits) + low

    def expected(a: int, b: int) -> list[int]:
        count, raw = b if 0 <= b < bits else bits, a % (1 << bits)
        wrapping = (
            a + b,
            a - b,
            a * b,
            -a,
            abs(a),
            ~a,
            a & b,
            a | b,
            a ^ b,
            min(a, b),
            max(a, b),
            a < b,
            wrap(a + b) < a,
        )
        division = (a // b if b else 0, a % b if b else 0, a // 4, a % 4, a // 7, a % 7)
        rest = (a << count, a >> count, raw.bit_count(), bits - raw.bit_length(), a ** (b & 7))
        return [wrap(value) for value in (*wrapping, *division, *rest)]

    a, b = np.array(pairs, dtype.dtype).T
    same(
        _tabulate(device, _integer_formulas, a, b, 24),
        np.array([expected(*pair) for pair in pairs], dtype.dtype).T,
    )


def _exact_formulas(a: Any, b: Any) -> tuple[Any, ...]:
    rounded = (
        kl.floor(a),
        kl.ceil(a),
        kl.trunc(a),
        kl.round(a),
        abs(a),
        kl.copysign(2.0, kl.where(b == b, b, 1.0)),
    )
    tests = (a < b, a <= b, a == b, a != b, a > b, a >= b, kl.isnan(a), kl.isinf(a), kl.isfinite(a), bool(a))
    return (min(a, b), max(a, b), a % b, a // b, kl.fmod(a, b), *rounded, *tests, -5.0 % 3.0)


@case_over(_WIDE)
def floats_compare_round_and_floor_as_numpy_does(device: Device, dtype: ext.DType) -> None:
    edges = [
        -math.inf,
        -1000.5,
        -5.0,
        -2.5,
        -0.5,
        -0.0,
        0.0,
        0.5,
        1.5,
        3.0,
        7.25,
        123456.0,
        math.inf,
        math.nan,
    ]
    a, b = np.array(list(itertools.product(edges, edges)), dtype.dtype).T
    with np.errstate(all="ignore"):
        rounded = (
            np.floor(a),
            np.ceil(a),
            np.trunc(a),
            np.rint(a),
            abs(a),
            np.copysign(2, np.where(b == b, b, 1)),
        )
        tests = (
            a < b,
            a <= b,
            a == b,
            a != b,
            a > b,
            a >= b,
            np.isnan(a),
            np.isinf(a),
            np.isfinite(a),
            a != 0,
        )
        expected = (
            np.minimum(a, b),
            np.maximum(a, b),
            a % b,
            a // b,
            np.fmod(a, b),
            *rounded,
            *tests,
            np.ones_like(a),
        )
    same(_tabulate(device, _exact_formulas, a, b, len(expected)), np.array(expected))


_FUNCTIONS = "exp exp2 expm1 log log2 log10 log1p sqrt sin cos tan asin acos atan sinh cosh tanh asinh acosh atanh"
_MATHS = tuple(getattr(kl, name) for name in _FUNCTIONS.split())


def _maths_formulas(a: Any, b: Any) -> tuple[Any, ...]:
    return (
        *(function(a) for function in _MATHS),
        kl.erf(a),
        kl.rsqrt(a),
        kl.atan2(a, b),
        kl.hypot(a, b),
        a**b,
        a / b,
    )


@case_over(_WIDE)
def maths_is_accurate_over_the_whole_range(device: Device, dtype: ext.DType) -> None:
    edges = [0.0, 1e-20, 1e-5, 0.5, 1.0, 2.0, 3.0, 44.0, 80.0, 1000.0, 1e6, 1e18, math.inf, math.nan]
    first = np.concatenate([edges, np.negative(edges), sample(200, ext.float64), 8 * sample(100, ext.float64, 1)])
    a = np.tile(first, 3).astype(dtype.dtype)
    b = np.concatenate([np.resize([2.0, -3.0, 0.0, 0.5, math.inf], 2 * first.size), sample(first.size, seed=2)]).astype(
        a.dtype
    )
    x, y = a.astype(np.float64), b.astype(np.float64)
    with np.errstate(all="ignore"):
        rest = (
            np.vectorize(math.erf)(x),
            1 / np.sqrt(x),
            np.atan2(x, y),
            np.hypot(x, y),
            np.power(x, y),
            x / y,
        )
        expected = np.array([*(getattr(np, name)(x) for name in _FUNCTIONS.split()), *rest]).astype(a.dtype)
    found = _tabulate(device, _maths_formulas, a, b, len(expected))
    for name, ours, theirs in zip(
        [*_FUNCTIONS.split(), "erf", "rsqrt", "atan2", "hypot", "pow", "div"], found, expected
    ):
        # A GPU may flush subnormals to zero.
        assert_close(
            ours,
            theirs,
            rtol=(160 if name == "pow" else 16) * np.finfo(a.dtype).eps,
            atol=np.finfo(a.dtype).tiny,
            what=name,
        )


@kl.kernel
def _convert(x: kl.In, outs: tuple[kl.Out, ...]) -> None:
    i = kl.global_id()
    for out in outs:
        out[i] = x[i]


def _converted(value: Any, target: ext.DType) -> Any:
    if target is ext.bool:
        return value != 0
    low, high = dtypes.int_range(target)
    if isinstance(value, float):
        return 0 if value != value else int(max(low, min(value, high)))
    return (value - low) % (1 << target.bits) + low


@case_over(REALS)
def casts_to_integers_wrap_from_integers_and_saturate_from_floats(device: Device, source: ext.DType) -> None:
    edges = [
        0.0,
        0.99,
        1.5,
        127.0,
        128.0,
        255.5,
        300.0,
        40000.0,
        2.0**31,
        2.0**32,
        2.0**63,
        2.0**64,
        math.inf,
        math.nan,
    ]
    with np.errstate(all="ignore"):
        data = (
            np.array(edges + [-edge for edge in edges]).astype(source.dtype) if source.is_float else sample(50, source)
        )
    targets = [dtype for dtype in (ext.bool, *INTEGERS) if dtype in device.properties.dtypes]
    for some in (targets[:5], targets[5:]):
        outs = [blank(device, data.size, target) for target in some]
        _convert.launch(put(device, data), outs, threads=data.size)
        for out in outs:
            numbers = (data.astype(np.float64) if source.is_float else data).tolist()
            same(
                out,
                np.array([_converted(value, out.dtype) for value in numbers], out.dtype.dtype),
                f"as {out.dtype}",
            )


@case_over((ext.bool, *INTEGERS))
def integers_convert_to_the_nearest_float(device: Device, source: ext.DType) -> None:
    data = sample(50, source)
    outs = [blank(device, 50, target) for target in _WIDE if target in device.properties.dtypes]
    _convert.launch(put(device, data), outs, threads=50)
    for out in outs:
        assert_close(out, data.astype(out.dtype.dtype), rtol=np.finfo(out.dtype.dtype).eps, atol=0)


@case_over(_NARROW)
def every_code_of_a_small_float_decodes_and_ties_round_to_even(device: Device, dtype: ext.DType) -> None:
    codes = np.arange(1 << dtype.bits).astype(f"u{dtype.itemsize}").view(dtype.dtype)
    with np.errstate(all="ignore"):
        exact = codes.astype(np.float32)
    normal = ~(np.abs(exact) < 1e-35) | (exact == 0)  # bfloat16's least values are float32 subnormals
    decoded = blank(device, codes.size)
    _convert.launch(put(device, codes), [decoded], threads=codes.size)
    same(decoded.numpy()[normal], exact[normal], "decoding")
    ladder = np.unique(exact[np.isfinite(exact) & normal])
    ties = ladder[:-1] / 2 + ladder[1:] / 2
    data = np.concatenate(
        [ladder, ties, np.nextafter(ties, np.float32(np.inf)), np.nextafter(ties, np.float32(-np.inf))]
    )
    encoded = blank(device, data.size + 3, dtype)
    _convert.launch(
        put(device, np.append(data, np.array([3.4e38, -3.4e38, np.nan], np.float32))),
        [encoded],
        threads=encoded.size,
    )
    beyond = ladder[-1] if dtype.bits == 8 else np.inf
    same(encoded, np.append(data.astype(dtype.dtype).astype(np.float32), [beyond, -beyond, np.nan]), "encoding")


@case
def float64_rounds_to_a_small_float_only_once(device: Device) -> None:
    needs(device, ext.float64, ext.float16)
    data = np.array([1 + 2.0**-11 + 2.0**-40, 1 + 3 * 2.0**-11 - 2.0**-40, 65519.99999999])
    out = blank(device, 3, ext.float16)
    _convert.launch(put(device, data), [out], threads=3)
    same(out, data.astype(np.float16))


def _precision_formulas(a: Any, b: Any) -> tuple[Any, ...]:
    half = kl.cast(a, ext.float16)
    return (
        a + b,
        half + kl.cast(b, ext.float16),
        half + 1,
        kl.bitcast(half, ext.uint16),
        kl.bitcast(b, ext.int32) >> 23,
    )


@case
def small_floats_compute_in_float32_unless_cast(device: Device) -> None:
    needs(device, ext.float16, ext.uint16)
    found = _tabulate(
        device, _precision_formulas, np.array([2048], np.float16), np.array([1], np.float16), 5, ext.float32
    )
    same(found[:, 0], [2049, 2048, 2048, 0x6800, 127])


@kl.kernel
def _weak(x: kl.In, out: kl.Out, scale: float) -> None:
    i = kl.global_id()
    out[0, i], out[1, i], out[2, i] = x[i] * 0.1, x[i] * scale, i / 3


@case_over(_WIDE)
def literals_and_float_arguments_take_the_precision_of_their_operands(device: Device, dtype: ext.DType) -> None:
    needs(device, ext.float64)
    data, out = sample(9, dtype), blank(device, (3, 9), ext.float64)
    _weak.launch(put(device, data), out, 0.3, threads=9)
    assert_close(out, [data * 0.1, data * 0.3, np.arange(9) / 3], rtol=1e-15, atol=0)
