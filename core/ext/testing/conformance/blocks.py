"""Block kernels, against NumPy: matmuls, pipelines, reductions, and padding that must never reach a result."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

import ext
from ext import Device, DType, tiles
from ext import lang as kl
from ext.errors import ShapeError
from ext.testing.capabilities import NO_TENSOR_MAPS
from ext.testing.checks import assert_close
from ext.testing.conformance.common import blank, put, raises, same, sample
from ext.testing.suite import case, case_over, needs


def _small(shape: tuple[int, ...], dtype: DType, seed: int = 0) -> Any:
    """Small integers, whose products sum exactly."""
    return np.random.default_rng(seed).integers(-3, 4, shape).astype(dtype.dtype)


@kl.block
def _product(a: kl.In, b: kl.In, depth: kl.In, out: kl.Out) -> None:
    for m, n in kl.grid(kl.tiles(a.shape[0]), kl.tiles(b.shape[0])):
        acc = kl.zeros((m, n), out.dtype)
        for k in kl.tiles(depth[0]):
            acc += a[m, k] @ b[n, k].astype(a.dtype).T
        out[m, n] = acc


@case_over([ext.float16, ext.bfloat16, ext.float32, ext.int8])
def a_product_stops_at_a_loaded_bound(device: Device, dtype: DType) -> None:
    a, b, wide = _small((150, 336), dtype), _small((70, 336), dtype, 1), ext.int32 if dtype.is_integer else ext.float32
    expected = a[:, :301].astype(wide.dtype) @ b[:, :301].astype(wide.dtype).T
    a[:, 301:] = b[:, 301:] = 100 if dtype.is_integer else math.nan
    _product.launch(
        put(device, a), put(device, b), put(device, [301], ext.int32), out := blank(device, (150, 70), wide)
    )
    same(out, expected)


@case
def a_product_decodes_quantized_weights(device: Device) -> None:
    a, b = _small((37, 128), ext.float16), ext.quant.quantize(put(device, sample((70, 128))), "int4", block=32)
    _product.launch(put(device, a), b, put(device, [128], ext.int32), out := blank(device, (37, 70)))
    assert_close(out, a.astype("f8") @ ext.quant.dequantize(b).numpy().astype("f2").astype("f8").T, rtol=1e-5)


@case
def a_product_of_few_rows_streams_its_weights(device: Device) -> None:
    a, b = _small((3, 256), ext.float16), ext.quant.quantize(put(device, sample((70, 256))), "int4", block=128)
    _product.schedule(m=4).launch(put(device, a), b, put(device, [256], ext.int32), out := blank(device, (3, 70)))
    assert_close(out, a.astype("f8") @ ext.quant.dequantize(b).numpy().astype("f2").astype("f8").T, atol=1e-3)


@case
def a_product_streams_weights_that_the_last_kernel_wrote(device: Device) -> None:
    """A replay may start to read a product's weights early, which is wrong if they are not ready."""
    needs(device, NO_TENSOR_MAPS)

    def layer(a: ext.DispatchTensor, w: ext.DispatchTensor) -> ext.DispatchTensor:
        return ext.nn.linear(a, ext.quant.quantize(w, "int4"))

    a, replayed = _small((2, 1024), ext.float16), ext.jit(layer)
    for seed in range(4):
        w = _small((48, 1024), ext.float16, seed)
        w[:, ::32] = 7  # so that each scale is 1
        same(replayed(put(device, a), put(device, w)), (a.astype("f") @ w.astype("f").T).astype("f2"))


@case
def a_product_reads_pages_and_transposed_tensors(device: Device) -> None:
    pool, a, order = _small((9, 4, 48), ext.float16), _small((48, 40), ext.float16, 1), [5, 0, 8, 2, 7]
    keys = tiles.Operand(put(device, pool), "b, s, d").paged(tiles.Operand(put(device, [order], ext.uint32), "b, s"))

    @kl.block
    def scores(a: kl.In, keys: kl.In, out: kl.Out) -> None:
        for n in kl.grid(kl.tiles(keys.shape[1])):
            out[:, n] = a[:, :] @ keys[0, n, :].T

    scores.launch(put(device, a).mT, keys, out := blank(device, (40, 20)))
    same(out, a.T.astype("f") @ pool[order].reshape(20, 48).astype("f").T)


def _attended(q: Any, k: Any, v: Any, grad: Any) -> tuple[Any, ...]:
    """Causal attention of one head, and its gradients."""
    scale = q.shape[1] ** -0.5
    p = np.exp(q @ k.T * scale) * np.tri(len(q))
    p /= p.sum(axis=1, keepdims=True)
    dp = grad @ v.T
    ds = p * (dp - (dp * p).sum(axis=1, keepdims=True)) * scale
    return p @ v, ds @ k, ds.T @ q, p.T @ grad


@case_over([ext.float16])
def attention_has_its_gradients(device: Device, dtype: DType) -> None:
    arrays = [sample((1, 150, 1, 32), dtype, seed) for seed in range(4)]
    *inputs, grad = (put(device, each) for each in arrays)
    out, pull_back = ext.vjp(lambda q, k, v: ext.nn.attention(q, k, v, causal=True), *inputs)
    for found, expected in zip((out, *pull_back(grad)), _attended(*(each[0, :, 0].astype("f8") for each in arrays))):
        assert_close(found[0, :, 0], expected, rtol=5e-3, atol=3e-3)


@kl.block
def _statistics(x: kl.In, sums: kl.Out, best: kl.Out, columns: kl.InOut) -> None:
    for m in kl.grid(kl.tiles(x.shape[0])):
        rows = x[m, :]
        sums[m, :] = (rows - rows.max(axis=1)[:, None]).cumsum(axis=1)
        best[m] = rows.argmin(axis=1)
        kl.atomic_add(columns, kl.arange(x.shape[1]), rows.sum(axis=0))


@case_over([(37, 80), (2, 70_001)])
def a_whole_axis_has_any_length(device: Device, *shape: int) -> None:
    x = _small(shape, ext.int32)
    outputs = [blank(device, each, ext.int32) for each in (shape, shape[:1], shape[1:])]
    _statistics.launch(put(device, x), *outputs)
    for found, expected in zip(outputs, ((x - x.max(1)[:, None]).cumsum(1), x.argmin(1), x.sum(0) + 7)):
        same(found, expected)


@kl.block
def _divide_rows(x: kl.In, divisors: kl.In, out: kl.Out) -> None:
    for m in kl.grid(range(x.shape[0])):
        out[m, :] = x[m, :] / divisors[m]


@case
def a_row_is_divided_by_one_value(device: Device) -> None:
    """A target with "exact_fma" shares a reciprocal here, and must still round each quotient correctly."""
    x, divisors = sample((9, 2000)), np.array([3, 0.1, 2 - 2**-23, 1e-9, 7e11, 1e20, -3, 0, math.inf], np.float32)
    x[:, 1:1000:200] = 0, -0.0, 1e-30, math.inf, math.nan
    _divide_rows.launch(put(device, x), put(device, divisors), out := blank(device, x.shape))
    with np.errstate(all="ignore"):
        expected = x / divisors[:, None]
    rtol, atol = (0, 0) if "exact_fma" in device.properties.intrinsics else (3e-7, 2**-126)
    assert_close(out, expected, rtol=rtol, atol=atol)


@kl.func
def _compose(first: Any, second: Any) -> Any:
    return first[0] * second[0], first[1] * second[0] + second[1]


@case
def folds_keep_their_order_and_sorts_put_nan_last(device: Device) -> None:
    @kl.block
    def folded(a: kl.In, b: kl.In, states: kl.Out, last: kl.Out, ordered: kl.Out) -> None:
        for m in kl.grid(kl.tiles(a.shape[0], size=4)):
            states[m, :] = kl.scan(_compose, (a[m, :], b[m, :]), 1)[1]
            last[m] = kl.reduce(_compose, (a[m, :], b[m, :]), 1)[1]
            ordered[m, :] = kl.sort(kl.where(b[m, :] == 0, math.nan, b[m, :]))

    a, b = np.where(sample((6, 50)) > 0, 1, -1).astype("f"), _small((6, 50), ext.float32)
    outputs = [blank(device, shape) for shape in (a.shape, 6, a.shape)]
    folded.launch(put(device, a), put(device, b), *outputs)
    states = a.cumprod(1) * (b * a.cumprod(1)).cumsum(1)
    for found, expected in zip(outputs, (states, states[:, -1], np.sort(np.where(b == 0, np.nan, b)))):
        same(found, expected)


@case
def a_grid_may_have_loaded_bounds_and_gather(device: Device) -> None:
    @kl.block
    def lookup(table: kl.In, ids: kl.In, count: kl.In, key: kl.In, out: kl.InOut) -> None:
        for m, n in kl.grid(kl.tiles(count[0], size=8), kl.tiles(table.shape[1], size=16)):
            out[m, n] += kl.load(table, (ids[m], n), -1) * (kl.uniform(key, m.index[:, None] * 19 + n.index) < 0.5)

    table, ids, key = sample((10, 19)), np.arange(50, dtype="i") % 12, ext.random.key(1, device=device)
    lookup.launch(
        put(device, table), put(device, ids), put(device, [43], ext.int32), key, out := blank(device, (50, 19))
    )
    rows = np.concatenate([table, np.full((2, 19), -1, "f")])[ids] * (ext.random.uniform(key, (50, 19)).numpy() < 0.5)
    same(out, 7 + rows * (np.arange(50) < 43)[:, None])


@case
def a_piece_that_cannot_fit_is_refused(device: Device) -> None:
    a, out = put(device, _small((20, 32), ext.float32)), blank(device, (20, 20))
    with raises(ShapeError, "the piece n", "axis 1 of out", "out[m, n] = acc"):
        _product.launch(a, a.mT, put(device, [20], ext.int32), out)
    same(out, np.full((20, 20), 7))
