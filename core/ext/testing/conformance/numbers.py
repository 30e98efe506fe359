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


@kl.func
def _two_sum(a: Any, b: Any) -> tuple[Any, Any]:
    total = a + b
    part = total - a
    return total, (a - (total - part)) + (b - part)


def _regroupable_formulas(a: Any, b: Any) -> tuple[Any, ...]:
    """Algebra would simplify each of these. Fusing changes none: a product that is added to something is exact."""
    big, c, d = 1.5 * 2.0**52, b * 4096.0 + a, a * 0.125 - b
    sums = ((a + b) - a, (a - b) + b, a - (a - b), -(a + b) + b, (a + b) + (c + d), (a + c) - (b + c))
    constants = ((a + 12582912.0) - 12582912.0, (a + big) - big, (a + 0.1) + 0.7, (0.3 - a) - 0.3, (a * 0.1) * 0.7)
    products = ((a * b) * c, a * (b * d), (a * 0.1) * b, (a * 3.0) * (b * 7.0), (a * 2.0**100) * 2.0**-100)
    distributed = ((a + b) * c, (a + 0.1) * 0.7, (a + 1.0) * b, (1.0 - a) * b, (a + 4097.0) * b, (a * 2.0 + 0.3) * 0.7)
    factored = ((a * 2.0 + b) - a * 2.0, (b + a * 4.0) + a * 2.0**-20, (b - a) * 0.5 + a, (c + a * 8.0) + b * 8.0)
    tests = (a + b == a, a + b > a, a + 1.0 > 1.0, a + b < a + d, (a + 16777216.0) - 16777216.0 == a)
    return (*sums, *constants, *products, *distributed, *factored, *tests)


def _scattered(count: int, dtype: ext.DType, seed: int) -> Any:
    """Floats of very different sizes, so that sums lose bits."""
    powers = np.random.default_rng(seed).integers(-dtype.bits, dtype.bits, count)
    return np.ldexp(sample(count, dtype, seed), powers * 3 // 4)


@case_over(_WIDE)
def floats_are_not_reassociated(device: Device, dtype: ext.DType) -> None:
    a, b = np.append(_scattered(255, dtype, 0), dtype.dtype.type(2.0**30)), _scattered(256, dtype, 1)
    with np.errstate(over="ignore"):
        expected = _regroupable_formulas(a, b)
    for k, (ours, theirs) in enumerate(zip(_tabulate(device, _regroupable_formulas, a, b, len(expected)), expected)):
        same(ours, theirs.astype(a.dtype), f"formula {k}")


@case_over(_WIDE)
def two_sum_gives_the_exact_error_of_a_sum(device: Device, dtype: ext.DType) -> None:
    a, b = _scattered(256, dtype, 0), _scattered(256, dtype, 1)
    errors = [math.fsum((x, y, -total)) for x, y, total in zip(a, b, a + b)]
    same(_tabulate(device, _two_sum.function, a, b, 2), np.array([a + b, errors], a.dtype))


def _cancelling_formulas(a: Any, b: Any) -> tuple[Any, ...]:
    return (a * b) / b, (a * a) / a, kl.sqrt(a * a), (b / a / a) * a * a, 1.0 / (1.0 / (a * a))


@case_over(_WIDE)
def a_quotient_or_root_does_not_cancel_a_product(device: Device, dtype: ext.DType) -> None:
    """Overflow reveals such a rewrite, even on a device whose division is not correctly rounded."""
    a = np.full(3, np.finfo(dtype.dtype).max ** 0.75, dtype.dtype)
    found = _tabulate(device, _cancelling_formulas, a, np.array([1, -1, 1], a.dtype) * a, 5)
    same(found[[0, 1, 2, 4]], [[np.inf] * 3] * 4)
    same(_tabulate(device, _cancelling_formulas, a, np.ones_like(a), 5)[3], [0, 0, 0])


@kl.kernel
def _long_sums(x: kl.In, out: kl.InOut, unrolled: kl.Const[int]) -> None:
    zero, tiny = kl.cast(0, x.dtype), x[1]
    kahan, lost, neumaier, errors, dot, dot_lost = zero, zero, zero, zero, zero, zero
    for i in range(x.shape[0]):
        term = x[i] - lost
        total = kahan + term
        lost, kahan = (total - kahan) - term, total
        neumaier, error = _two_sum(neumaier, x[i])
        errors += error
        term = x[i] * x[0] - dot_lost
        total = dot + term
        dot_lost, dot = (total - dot) - term, total
    out[0], out[1], out[2] = kahan, neumaier + errors, dot
    # Each of these terms is too small to count, though two or three together would.
    plain, scaled, products, held = x[0], x[0], x[0], kl.local(2, x.dtype)
    for i in range(1, unrolled):
        plain += tiny
        scaled += tiny * x[0]
        products += x[i] * x[0]
    for i in range(1, x.shape[0]):
        plain += tiny
        scaled += tiny * x[0]
        products += x[i] * x[0]
    out[3], out[4], out[5] = plain, scaled, products
    # A sum is rounded on its way through memory and branches too.
    held[1], out[6], chosen = x[0] + tiny, x[0] + tiny, x[0]
    if tiny > 0:
        chosen += tiny
    out[6], out[7], out[8] = out[6] - x[0], held[1] - x[0], chosen - x[0]


@case_over(_WIDE)
def compensated_sums_keep_what_plain_sums_lose(device: Device, dtype: ext.DType) -> None:
    tiny, out = np.finfo(dtype.dtype).eps / 4, blank(device, 9, dtype)
    _long_sums.launch(put(device, np.array([1, *[tiny] * 4096], dtype.dtype)), out, 9, threads=1)
    same(out, np.array([*[1 + 4096 * tiny] * 3, 1, 1, 1, 0, 0, 0], dtype.dtype))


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


_EXPONENTS = (-7.0, -1.0, -0.5, 0.5, 1.5, 3.0, 12.0)


def _constant_powers(x: Any, _: Any) -> Any:
    return [x**exponent for exponent in _EXPONENTS]


@case
def constant_exponents_keep_the_special_values_of_pow(device: Device) -> None:
    x = np.array([0.0, -0.0, 0.3, 7.0, -2.0, math.inf, -math.inf, math.nan], np.float32)
    for exponent, ours in zip(_EXPONENTS, _tabulate(device, _constant_powers, x, x, len(_EXPONENTS))):
        with np.errstate(all="ignore"):
            assert_close(ours, np.power(x, np.full_like(x, exponent)), rtol=1e-6, atol=0, what=f"x ** {exponent}")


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
