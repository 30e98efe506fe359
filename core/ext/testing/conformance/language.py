"""Python's statements and expressions mean in a kernel what they mean in Python."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np

import ext
from ext import Device
from ext import lang as kl
from ext.testing.checks import assert_close
from ext.testing.conformance.common import blank, put, same, sample
from ext.testing.suite import case, case_over


def _branches(x: int, n: int) -> int:
    if x < -10:
        y = 1
    elif -10 <= x < 0 or x == 17:
        y = x * n
    elif not x % 2 and x:
        return -x
    else:
        y = 3 if x > 20 else 4
    return y + (x and n) + (x % 3 or 9)


def _collatz(x: int, n: int) -> int:
    steps, x = 0, abs(x) + 1
    while x != 1:
        x = x // 2 if x % 2 == 0 else 3 * x + 1
        steps += 1
    return steps


def _jumps(x: int, n: int) -> int:
    total = 0
    for i in range(n + 4):
        if (i + x) % 3 == 0:
            continue
        for j in range(i, -1, -2):
            if i * j > x + 40:
                return -total
            if j == x % 5:
                break
            total += j
        else:
            total += 100
        if total > 300:
            break
    return total


def _tuples(x: int, n: int) -> int:
    a, b = 0, 1
    for _ in range(x % 11):
        a, b = b, a + b
    first, *rest = divmod(x, n) + (a,)  # noqa: RUF005
    return first + sum(k * v for k, v in enumerate(rest, 1)) + (3, 1, 4, 1, 5)[x % 5] + (x in (2, 3, n))


def _ranges(x: int, n: int) -> int:
    total = k = -1
    for k in range(x, n, x % 7 - 3 or 1):
        total = total * 3 % 1009 + k
    for m in reversed(range(n, x, 3)):
        total = total * 5 % 1009 + m
    return total + k


def _closures(x: int, n: int) -> int:
    def scaled(v: int, by: int = 2) -> int:
        return v * by + n

    twice: Any = lambda f, v: f(f(v))  # noqa: E731
    return max(twice(scaled, x), scaled(x, by=-3), round(x / 4), math.floor(x / 3))


_PROGRAMS = {each.__name__.strip("_"): each for each in (_branches, _collatz, _jumps, _tuples, _ranges, _closures)}


@kl.kernel
def _apply(x: kl.In, out: kl.Out, n: int, function: kl.Const[Any]) -> None:
    i = kl.global_id()
    out[i] = function(x[i], n)


@case_over(_PROGRAMS)
def control_flow_matches_python(device: Device, name: str) -> None:
    inputs, out = range(-45, 56), blank(device, 101, ext.int32)
    _apply.launch(put(device, inputs, ext.int32), out, 5, kl.func(_PROGRAMS[name]), threads=101)
    same(out, [_PROGRAMS[name](x, 5) for x in inputs])


@kl.kernel
def _axpy(x: kl.In, y: kl.InOut, alpha: float, twice: kl.Const[bool], bias: kl.In | None = None) -> None:
    i = kl.global_id()
    for _ in kl.unroll(2 if twice else 1):
        y[i] += alpha * x[i]
    if bias is not None:
        y[i] += bias[()]


@case
def constants_options_and_keywords_select_the_code(device: Device) -> None:
    x, y = put(device, [1.0, 2.0, 3.0]), put(device, [0.0, 0.0, 10.0])
    _axpy.launch(x, y, 2.0, False, threads=3)
    _axpy.launch(x, y, alpha=1, twice=True, bias=put(device, 0.5), threads=2)
    same(y, [4.5, 8.5, 16])


@kl.kernel
def _scalars(out: kl.Out, a: bool, b: int, c: float, d: ext.uint32, e: ext.int8, f: complex) -> None:  # type: ignore[valid-type]
    for k, value in enumerate((a, b, c, d >> 16, e, f.real, f.imag)):
        out[k] = value


@case
def every_kind_of_scalar_arrives(device: Device) -> None:
    out = blank(device, 7)
    _scalars.launch(out, True, -7, 0.25, 0xFFFF0000, -128, 1.5 - 2j, threads=1)
    same(out, [1, -7, 0.25, 65535, -128, 1.5, -2])


@kl.kernel
def _positions(out: kl.InOut) -> None:
    index = tuple(kl.global_id(axis) for axis in range(out.ndim))
    out[index] += 1 + sum(i * kl.global_size(axis) for axis, i in enumerate(index))


@case_over(((1,), (1000,), (3, 1), (17, 33), (2, 3, 5), (3, 1, 4, 2, 19)))
def exactly_the_threads_asked_for_run(device: Device, *threads: int) -> None:
    out = put(device, np.zeros([n + 1 for n in threads], np.int32))
    _positions.launch(out, threads=threads)
    expected = np.zeros(out.shape, np.int32)
    expected[tuple(map(slice, threads))] = 1 + sum(i * n for i, n in zip(np.indices(threads), threads))
    same(out, expected)


@case
def a_launch_of_nothing_does_nothing(device: Device) -> None:
    out = blank(device, (2, 2), ext.int32)
    _positions.launch(out, threads=(2, 0))
    same(out, np.full((2, 2), 7))


@case
def kernels_with_one_name_stay_apart(device: Device) -> None:
    for formula, expected in (("x[i] * 2", [0, 2, 4]), ("x[i] + 100", [100, 101, 102])):
        out = blank(device, 3, ext.int32)
        text = f"def twin(x: kl.In, out: kl.Out):\n    i = kl.global_id()\n    out[i] = {formula}"
        kl.kernel(text).launch(put(device, [0, 1, 2], ext.int32), out, threads=3)
        same(out, expected)


@case
def a_captured_value_that_changes_is_seen(device: Device) -> None:
    value, table, out = 123, [1, 2], blank(device, 1, ext.int32)

    @kl.kernel
    def captures(out: kl.Out) -> None:
        out[0] = value * table[1]

    for value, table[1] in ((123, 1), (1234, 1), (1234, -1)):
        captures.launch(out, threads=1)
        same(out, [value * table[1]])


class _Span(NamedTuple):
    low: Any
    high: Any

    @kl.func
    def including(self, value: Any) -> Any:
        return _Span(min(self.low, value), max(self.high, value))


@kl.kernel
def _spread(x: kl.In, out: kl.Out) -> None:
    row, span = kl.global_id(), _Span(math.inf, -math.inf)
    for k in range(x.shape[1]):
        span = span.including(x[row, k])
    out[row] = span.high - span.low


@case
def named_tuples_carry_state_round_a_loop(device: Device) -> None:
    data, out = sample((40, 9)), blank(device, 40)
    _spread.launch(put(device, data), out, threads=40)
    same(out, np.ptp(data, axis=1))


@kl.kernel
def _sort_rows(x: kl.In, out: kl.Out, n: kl.Const[int]) -> None:
    row, held = kl.global_id(), kl.local(n, x.dtype)
    for i in range(n):
        j = i
        while j > 0 and held[j - 1] > x[row, i]:
            held[j] = held[j - 1]
            j -= 1
        held[j] = x[row, i]
    for i in range(n):
        out[row, i] = held[i]


@case_over((ext.int8, ext.float16, ext.float32))
def each_thread_has_its_own_local_array(device: Device, dtype: ext.DType) -> None:
    data, out = sample((70, 11), dtype), blank(device, (70, 11), dtype)
    _sort_rows.launch(put(device, data), out, 11, threads=70)
    same(out, np.sort(data, axis=1))


@kl.kernel
def _long_loop(out: kl.Out, n: int) -> None:
    total = kl.cast(kl.global_id(), ext.uint32)
    for k in range(n):
        total = total * 31 + kl.cast(k, ext.uint32)
    out[kl.global_id()] = total


@case
def a_long_loop_runs_to_its_end(device: Device) -> None:
    iterations = 3000 if device.backend == "ndarray" else 100_000
    out, expected = blank(device, 2, ext.uint32), [0, 1]
    _long_loop.launch(out, iterations, threads=2)
    for k in range(iterations):
        expected = [(total * 31 + k) % (1 << 32) for total in expected]
    same(out, expected)


@kl.kernel
def _complex(a: kl.In, b: kl.In, out: kl.Out) -> None:
    i = kl.global_id()
    total = 0
    for k in range(3):
        total += a[i] * b[i].conjugate() + k * 1j
    out[i] = total / b[i] + kl.exp(a[i]) * abs(b[i]) - kl.sqrt(a[i]) ** 2


@case_over((ext.complex64, ext.complex128))
def complex_numbers_work(device: Device, dtype: ext.DType) -> None:
    a, b, out = sample(50, dtype), sample(50, dtype, 1), blank(device, 50, dtype)
    _complex.launch(put(device, a), put(device, b), out, threads=50)
    assert_close(out, (3 * a * b.conj() + 3j) / b + np.exp(a) * abs(b) - a)
