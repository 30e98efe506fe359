"""Small inputs that other runtimes got wrong, each with its right result."""

from __future__ import annotations

from typing import Any

import numpy as np

import ext
from ext import Device, fft
from ext import lang as kl
from ext.testing.checks import assert_close
from ext.testing.conformance.common import meanings, put, raises, require, same, sample
from ext.testing.conformance.fft import needs_fft
from ext.testing.suite import case, needs, needs_compiler


@case
def tanh_of_a_large_number_is_exactly_one(device: Device) -> None:
    same(ext.tanh(put(device, [44.0, 89.0, 1000.0, -1000.0])), [1, 1, 1, -1])


@kl.func
def _times(x: Any, factor: Any, dtype: Any) -> Any:
    """The product, in a dtype, of a factor and the lowest bit of x."""
    bit = kl.cast(x & 1, dtype) if dtype.is_float else kl.cast(x, dtype) & 1
    return kl.cast(bit * kl.cast(factor, dtype), ext.int64)


@kl.kernel
def _recurrence(x: kl.In, out: kl.Out, dtype: kl.Const[Any]) -> None:
    i = kl.global_id()
    held, q, r = kl.local(4, ext.int64), x[i], kl.cast(i, ext.int64)
    for _ in range(i % 8):
        held[i % 4] = r
        r, q = _times(q, x[i] + 1, dtype), r // 7
    out[i] = held[i % 4] + 1000 * _times(x[i], 3, dtype)


@kl.kernel
def _spread_bit(x: kl.In, out: kl.Out) -> None:
    """A driver can fold the two masks into `& 1`, and the shift and the subtraction into a product."""
    i = kl.global_id()
    bit = x[i] & 3 & 5
    out[i] = (bit << 35) - bit + (x[i] % 13 + 1)


@case
def one_bit_of_a_long_integer_is_used_exactly(device: Device) -> None:
    needs_compiler(device)
    needs(device, ext.int64)
    x = np.arange(256) % 11
    expected = 3000 * (x % 2)
    for i in range(len(x)):
        held, q, r = 0, x[i], i
        for _ in range(i % 8):
            held, r, q = r, (q & 1) * (x[i] + 1), r // 7
        expected[i] += held
    for dtype in (ext.int64, ext.int32, ext.float32):
        out = ext.empty(x.shape, ext.int64, device=device)
        _recurrence.launch(put(device, x, ext.int64), out, dtype, threads=len(x))
        same(out, expected)
    _spread_bit.launch(put(device, x, ext.int64), out, threads=len(x))
    same(out, x % 2 * (2**35 - 1) + x + 1)


@case
def an_accuracy_from_tracked_logits_is_untracked(device: Device) -> None:
    logits = put(device, [[0.0, 1.0], [2.0, 1.0]]).track()
    accuracy = ext.mean(ext.argmax(logits, axis=1) == put(device, [1, 1]))
    same(accuracy, 0.5)
    require(not accuracy.tracked, "the accuracy is tracked")


@case
def a_flipped_view_crosses_dlpack(device: Device) -> None:
    data = np.arange(12, dtype=np.int32).reshape(3, 4)
    same(ext.from_dlpack(data[:, ::-1], device=device)[0], [3, 2, 1, 0], "the import")
    same(np.from_dlpack(put(device, data)[:, ::-1], device="cpu", copy=True)[0], [3, 2, 1, 0], "the export")


@case
def zeros_are_quantized_exactly_with_finite_scales(device: Device) -> None:
    needs_compiler(device)
    for row in ([0.0] * 16 + [0.01] * 16, [0.0] * 32):
        q = ext.quant.quantize(put(device, [row]), "nvfp4")
        assert_close(ext.quant.dequantize(q), [row], rtol=1e-5, atol=0)
        scales = meanings("e4m3")[q.scales.numpy().view(np.uint8)]
        require(bool(np.isfinite(scales).all()), f"the scales are {scales}")


@case
def a_real_inverse_drops_only_the_imaginary_parts_that_it_must(device: Device) -> None:
    needs_fft(device)
    assert_close(fft.irfft(put(device, [4 + 100j, 0, 4 + 7j]), 4), [2, 0, 2, 0])
    assert_close(fft.irfft(put(device, [5, 0, 5j]), 5), [1, -0.17557, 2.90211, -0.90211, 2.17557], atol=1e-5)


@case
def a_real_inverse_leaves_its_spectrum_alone(device: Device) -> None:
    needs_fft(device)
    spectrum = fft.rfftn(put(device, [[0.0, 1.0], [2.0, 3.0]]))
    assert_close(fft.irfftn(spectrum), [[0, 1], [2, 3]])
    assert_close(spectrum, [[6, -2], [-4, 0]], what="the spectrum")


@case
def a_transform_of_no_points_is_refused(device: Device) -> None:
    needs_fft(device)
    with raises(ValueError):
        fft.fft(put(device, []))


@case
def c_and_fortran_order_transform_alike(device: Device) -> None:
    needs_fft(device)
    x = sample((3, 1, 2, 2), ext.complex64)
    for tensor in (put(device, x), ext.permute_dims(put(device, x.T.copy()), (3, 2, 1, 0))):
        assert_close(fft.fft2(tensor), np.fft.fft2(x))


@case
def the_points_that_a_transform_drops_get_no_gradient(device: Device) -> None:
    needs_fft(device)
    slope = ext.grad(lambda x: ext.sum(ext.real(fft.fft(x, n=2))))
    assert_close(slope(put(device, [1.0, 2.0, 3.0, 4.0])), [2, 0, 0, 0])


def _load_then_store(x: kl.InOut, places: kl.In) -> None:
    i = kl.global_id()
    at = [places[i, k] for k in range(4)]
    old = [x[i, k] for k in at]
    for k in kl.unroll(4):
        x[i, at[k]] = old[k] * 3 + k
    x[i, 4] = x[i, at[0]] + x[i, at[1]] + x[i, at[2]]


@case
def accesses_keep_their_order_where_indices_meet_at_run_time(device: Device) -> None:
    needs_compiler(device)
    places, rows = np.indices((4,) * 4, np.int32).reshape(4, -1).T, np.arange(256)
    old = np.arange(256 * 5, dtype=np.int32).reshape(256, 5)
    expected = old.copy()
    for k, at in enumerate(places.T):
        expected[rows, at] = old[rows, at] * 3 + k
    expected[:, 4] = expected[rows[:, None], places[:, :3]].sum(1)
    for unchecked in (False, True):
        kl.kernel(_load_then_store, unchecked=unchecked).launch(x := put(device, old), put(device, places), threads=256)
        same(x, expected)


@case
def a_fused_stencil_updates_each_element_once(device: Device) -> None:
    def update(x: Any, y: Any) -> Any:
        y[1:, 1:] = x[1:, 1:] * y[1:, 1:] - x[:-1, 1:] - x[1:, :-1] - x[:-1, :-1] - x[1:, 1:]
        return y

    x, y = (np.random.default_rng(seed).integers(-9, 10, (4, 68), np.int32) for seed in range(2))
    same(ext.jit(update)(put(device, x), put(device, y)), update(x, y.copy()))
