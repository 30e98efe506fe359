"""The layers of `ext.nn` against their formulas in NumPy."""

from __future__ import annotations

from typing import Any

import numpy as np

import ext
from ext import Device, DType, nn
from ext.quant import dequantize, quantize
from ext.testing.checks import assert_close
from ext.testing.conformance.common import put, same, sample
from ext.testing.suite import case, case_over


@case_over(((ext.float32, 1), (ext.float32, 37), (ext.float16, 37)))
def linear_takes_plain_and_quantized_weights(device: Device, dtype: DType, rows: int) -> None:
    x, w, bias = (sample(shape, dtype, seed) for seed, shape in enumerate(((rows, 96), (130, 96), (130,))))
    q = quantize(put(device, w), "int4")
    for weights, dense in ((put(device, w), w), (q, dequantize(q, dtype=ext.float32).numpy())):
        expected = x.astype(float) @ dense.astype(float).T + bias.astype(float)
        assert_close(nn.linear(put(device, x), weights, put(device, bias)), expected)


@case
def quantized_weights_pass_a_gradient_to_x(device: Device) -> None:
    q, x = quantize(put(device, sample((10, 64))), "nvfp4"), put(device, sample((3, 64), seed=1))
    _, back = ext.vjp(lambda given: nn.linear(given, q), x)
    grad = sample((3, 10), seed=2)
    assert_close(back(put(device, grad))[0], grad @ dequantize(q).numpy())


@case
def a_convolution_reads_its_padding_as_zeros(device: Device) -> None:
    x, w = sample((2, 8, 7, 6)), sample((5, 8, 3, 3), seed=1)
    patches = np.lib.stride_tricks.sliding_window_view(np.pad(x, ((0, 0), (0, 0), (1, 1), (1, 1))), (3, 3), (2, 3))
    found = nn.conv2d(put(device, x), put(device, w), stride=2, padding=1)
    assert_close(found, np.einsum("bcyxij,fcij->bfyx", patches[:, :, ::2, ::2], w), atol=1e-4)


@case
def an_expert_out_of_range_gives_zeros(device: Device) -> None:
    x, q = sample((5, 64)), quantize(put(device, sample((3, 10, 64), seed=1)), "int4")
    x[1] = np.nan
    found = nn.routed_linear(put(device, x), q, put(device, [2, 3, 0, -1, 2], ext.int32))
    expected = np.einsum("tk,tnk->tn", x, dequantize(q).numpy()[[2, 0, 0, 0, 2]])
    expected[[1, 3]] = 0
    assert_close(found, expected)


def attended(q: Any, keys: Any, values: Any, lengths: Any, scale: float, window: int) -> Any:
    """Attention of q [b, t, h, d] over dense sequences [b, s, kv_h, d]."""
    out, (_, count, heads, _) = np.zeros(q.shape), q.shape
    for b, t, h in np.ndindex(q.shape[:3]):
        end = max(lengths[b] - (count - 1 - t), 0)
        k, v = (
            each[b, max(end - window, 0) : end, h * keys.shape[2] // heads].astype(float) for each in (keys, values)
        )
        scores = k @ q[b, t, h].astype(float) * scale
        weights = np.exp(scores - scores.max(initial=-np.inf))
        out[b, t, h] = weights @ v / (weights.sum() or 1)
    return out


@case_over(((ext.float32, 3, 20, 5, None), (ext.float16, 1, 64, 16, None), (ext.float32, 2, 32, 8, "int8")))
def paged_attention_sees_only_what_was_written(
    device: Device, dtype: DType, queries: int, d: int, page: int, scheme: str | None
) -> None:
    lengths = np.array([600 if queries == 1 else 41, 0, 2, 17], np.int32)
    longest, pages = int(lengths.max()), -(-int(lengths.max()) // page)
    table = put(device, np.random.default_rng(0).permutation(4 * pages).reshape(4, pages), ext.int32)
    positions = np.where(np.arange(longest) < lengths[:, None], np.arange(longest), -1).astype(np.int32)
    dense, pools = [], []
    for seed in (1, 2):
        rows = put(device, sample((4, longest, 2, d), dtype, seed))
        pool = put(device, np.full((4 * pages, page, 2, d), np.nan, dtype.dtype))
        pools.append(quantize(pool, scheme) if scheme else pool)
        dense.append((dequantize(quantize(rows, scheme)) if scheme else rows).numpy())
        nn.paged_write(pools[-1], table, put(device, positions), rows)
    q = sample((4, queries, 6, d), dtype)
    for scale, window in ((None, None), (0.5, 7)):
        found = nn.paged_attention(
            put(device, q), pools[0], pools[1], table, put(device, lengths), scale=scale, window=window
        )
        assert_close(found, attended(q, dense[0], dense[1], lengths, scale or d**-0.5, window or longest))


@case_over((None, "int8"))
def the_last_row_written_to_a_slot_wins_whole(device: Device, scheme: str | None) -> None:
    table = np.array([[2, 0, 9], [0, 3, 3]], np.int32)  # a shared page, a missing one and a repeated one
    positions = np.random.default_rng(0).integers(-1, 14, (2, 150)).astype(np.int32)
    rows, pool = put(device, sample((2, 150, 2, 96))), put(device, np.zeros((4, 4, 2, 96), np.float32))
    stored, expected = (dequantize(quantize(rows, scheme)) if scheme else rows).numpy(), pool.numpy().copy()
    for (b, t), position in np.ndenumerate(positions):
        if 0 <= position < 12 and table[b, position // 4] < 4:
            expected[table[b, position // 4], position % 4] = stored[b, t]
    pool = quantize(pool, scheme) if scheme else pool
    nn.paged_write(pool, put(device, table), put(device, positions), rows)
    same(dequantize(pool) if scheme else pool, expected)


@case
def nan_in_unused_slots_never_reaches_the_result(device: Device) -> None:
    pool = np.full((2, 4, 1, 1), np.nan, np.float32)
    pool[1, 0] = 2
    q, both = put(device, np.ones((6, 1, 1), "f")), put(device, pool)
    table = put(device, [[0], [1], [1], [-1], [2], [-1]], ext.int32)
    found = nn.paged_attention(q, both, both, table, put(device, [0, 1, 5, 1, 1, 0], ext.int32))
    same(found[:, 0, 0], [0, 2, np.nan, np.nan, np.nan, 0])


@case_over(((ext.float32, 300), (ext.float16, 64)))
def norms_follow_their_formulas(device: Device, dtype: DType, n: int) -> None:
    x, weight, bias = sample((2, 3, n), dtype) + dtype.dtype.type(5), sample(n, dtype, 1), sample(n, dtype, 2)
    wide, given = x.astype(float), [put(device, each) for each in (x, weight, bias)]
    assert_close(
        nn.rms_norm(given[0], given[1], eps=0.5), wide / np.sqrt((wide**2).mean(-1, keepdims=True) + 0.5) * weight
    )
    centred = (wide - wide.mean(-1, keepdims=True)) / np.sqrt(wide.var(-1, keepdims=True) + 1e-5)
    assert_close(nn.layer_norm(*given), centred * weight + bias)


@case_over((False, True))
def rope_turns_pairs_in_both_conventions(device: Device, interleaved: bool) -> None:
    x, positions = sample((2, 3, 2, 10)), np.array([0, 7, 100], np.int32)
    for pairs, frequencies in ((5, 500.0 ** (-np.arange(5) / 5)), (2, np.array([0.5, 0.125]))):
        first, second = (
            (np.s_[: 2 * pairs : 2], np.s_[1 : 2 * pairs : 2])
            if interleaved
            else (np.s_[:pairs], np.s_[pairs : 2 * pairs])
        )
        turned = (x[..., first] + 1j * x[..., second]) * np.exp(1j * positions[:, None, None] * frequencies)
        expected = x.astype(float)
        expected[..., first], expected[..., second] = turned.real, turned.imag
        own = None if pairs == 5 else put(device, frequencies, ext.float32)
        found = nn.rope(put(device, x), put(device, positions), base=500, interleaved=interleaved, frequencies=own)
        assert_close(found, expected, rtol=2e-5)


@case
def an_embedding_reads_quantized_rows(device: Device) -> None:
    q, ids = quantize(put(device, sample((7, 40))), "nf4"), np.array([[6, 0], [3, 6]], np.int32)
    same(nn.embedding(put(device, ids), q), dequantize(q).numpy()[ids])
