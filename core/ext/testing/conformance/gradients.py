"""Gradients match finite differences."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

import ext
from ext import Device
from ext import lang as kl
from ext.testing.checks import assert_close, check_gradients
from ext.testing.conformance.common import put, same, sample
from ext.testing.suite import case, case_over, needs_compiler, needs_own_ops


@kl.elementwise
def _leaky(x: Any, slope: Any) -> Any:
    if x < 0:
        return slope * kl.expm1(x)
    return kl.sqrt(x + 1) - 1


def _writes(a: Any, b: Any) -> Any:
    out = a * 1
    column = out[:, 1]
    out[0] = out[1] * b[0]
    out[1:, ::2] += b[:2, 2:]
    out[[2, 1, 2], [0, 1, 0]] = column * b[:, 3]
    return out, column


_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "arithmetic": lambda a, b: (a + b[0]) * (a - b) / (2 + b * b) - a,
    "maths": lambda a, b: ext.tanh(a) * ext.exp(b) + ext.log(1 + a * a) ** b,
    "choices": lambda a, b: ext.where(a > 0, ext.maximum(a, b), abs(b)),
    "elementwise": lambda a, b: _leaky(a, b[:, :1]),
    "reductions": lambda a, b: ext.sum(a, axis=0) * ext.mean(b) + ext.max(a, axis=1, keepdims=True),
    "matmul": lambda a, b: (ext.stack([a, b]) @ b.mT, a[0] @ b[1], a @ b[0]),
    "views": lambda a, b: ext.concat([ext.reshape(a.mT, (2, -1))[:, ::-2], ext.broadcast_to(b[1, None, :3], (2, 3))]),
    "indexing": lambda a, b: a[[2, 0, 2]] * b[:, [1]],
    "writes": _writes,
    "softmax": lambda a, b: (ext.nn.softmax(a, axis=0), ext.nn.log_softmax(b)),
    "cross_entropy": lambda a, b: ext.nn.cross_entropy(a * b, put(a.device, [3, 0, 3], ext.int32)),
    "second_order": lambda a, b: ext.grad(lambda x: ext.sum(ext.nn.softmax(x @ b.mT) ** 2 * ext.sin(x[:, :3])))(a),
}


@case_over(_FUNCTIONS)
def gradients_match_finite_differences(device: Device, name: str) -> None:
    if name == "elementwise":
        needs_own_ops(device)
    check_gradients(
        _FUNCTIONS[name],
        put(device, sample((3, 4), seed=3)),
        put(device, sample((3, 4), seed=4)),
        directions=2,
    )


@case_over((ext.complex64,))
def complex_gradients_match_finite_differences(device: Device, dtype: ext.DType) -> None:
    a, b = put(device, sample((3, 3), dtype)), put(device, sample((3, 3), seed=1))
    check_gradients(lambda z, x: (abs(z * x), ext.conj(z) @ ext.exp(z) / z[[1, 1, 0]]), a, b, directions=2)


@kl.elementwise
def _reciprocal_of_sum(x: Any, n: Any) -> Any:
    t = 1
    for _ in range(n):
        t += x
    return 1 / t


@case
def a_gradient_is_derived_through_a_run_time_loop(device: Device) -> None:
    needs_compiler(device)
    assert_close(ext.grad(lambda x: _reciprocal_of_sum(x, 3))(put(device, 1.0)), -3 / 16)


@kl.kernel
def _chain(x: kl.In, others: kl.In, stiffness: kl.In, out: kl.InOut) -> None:
    i = kl.global_id()
    position = x[i, :3]
    for k in range(others.shape[1]):
        if others[i, k] != i:
            position += stiffness[0] * kl.sin(x[others[i, k], :3] - position)
    kl.atomic_add(out, i % 2, position)


@case
def a_launch_has_a_derived_gradient(device: Device) -> None:
    needs_compiler(device)

    def launched(x: Any, stiffness: Any) -> Any:
        others, out = put(device, np.arange(15).reshape(5, 3) % 5, ext.int32), ext.zeros_like(x)
        _chain.launch(x, others, stiffness, out, threads=5)
        return out

    check_gradients(launched, put(device, sample((5, 3), seed=3)), put(device, [0.2]), directions=1)


@kl.kernel
def _products(x: kl.InOut) -> None:
    i = kl.global_id()
    for t in range(x.shape[1] - 1):
        x[i, t] = x[i, t + 1] * x[i, t]


@case
def an_update_in_place_has_the_gradient_of_the_old_values(device: Device) -> None:
    needs_compiler(device)

    def launched(x: Any) -> Any:
        _products.launch(out := ext.asarray(x, copy=True), threads=2)
        return out

    old, grad = sample((2, 6), seed=3), sample((2, 6), seed=4)
    expected = (
        grad * np.pad(old[:, 1:], ((0, 0), (0, 1)), constant_values=1) + np.pad(grad * old, ((0, 0), (1, 0)))[:, :-1]
    )
    assert_close(ext.vjp(launched, put(device, old))[1](put(device, grad))[0], expected)


@case_over((ext.float16, ext.float32))
def gradients_add_up_over_every_use(device: Device, dtype: ext.DType) -> None:
    x = put(device, sample(5, dtype)).track()
    found = ext.gradients(ext.sum(ext.asarray(x, copy=True)) + ext.sum(2 * x))[x]
    same(found, np.full(5, 3))
    same(found.dtype is dtype, True, "whether the gradient has its leaf's dtype")


@case_over((ext.bfloat16, ext.float16))
def narrow_gradients_add_up_in_float32(device: Device, dtype: ext.DType) -> None:
    weights = [256 if dtype is ext.bfloat16 else 2048, *[1] * 8]  # in `dtype`, adding 1 to the first changes nothing
    uses: list[Callable[[Any], Any]] = [lambda x: x, lambda x: x[0], lambda x: x[[0]]]
    for use in uses:
        x = put(device, [1.0], dtype).track()
        loss: Any = sum(ext.sum(use(x) * weight) for weight in weights[::-1])
        same(ext.gradients(loss)[x], [sum(weights)])


@case
def only_the_rows_that_a_write_keeps_get_a_gradient(device: Device) -> None:
    index, weights = put(device, np.arange(600) % 3, ext.int32), sample((4, 257))

    def loss(x: Any, rows: Any) -> Any:
        out = x * 1
        out[index] = rows
        return ext.sum(out * put(device, weights))

    of_x, of_rows = ext.grad(loss, (0, 1))(put(device, sample((4, 257))), put(device, sample((600, 257))))
    same(of_x, weights * [[0], [0], [0], [1]])
    same(of_rows, np.concatenate([np.zeros((597, 257)), weights[:3]]))
