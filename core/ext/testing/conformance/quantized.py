"""Quantizing on the device gives what NumPy and ml_dtypes give, and the layers read the result."""

from __future__ import annotations

from typing import Any

import numpy as np

import ext
from ext import Device
from ext.quant import dequantize, quantize
from ext.quant.schemes import NF4
from ext.testing.checks import assert_close
from ext.testing.conformance.common import meanings, put, require, same, sample
from ext.testing.suite import case, case_over

_GRIDS = {"fp8_e4m3": "e4m3", "fp8_e5m2": "e5m2", "mxfp4": "e2m1", "nvfp4": "e2m1"}


def _nearest(x: Any, grid: Any) -> Any:
    """The nearest finite entry, with ties to even."""
    order = np.argsort(np.arange(len(grid)) % 2, kind="stable")
    entries = grid[order][np.isfinite(grid[order])]
    return entries[np.abs(x[..., None].astype(float) - entries).argmin(-1)]


def rounded(w: Any, scheme: str, block: int) -> Any:
    """A matrix after quantizing and dequantizing."""
    grid = np.array(NF4, "f") if scheme == "nf4" else meanings(_GRIDS.get(scheme, scheme))
    largest = grid[np.isfinite(grid)].max()
    blocks = np.pad(w, ((0, 0), (0, -w.shape[1] % block))).reshape(len(w), -1, block)
    top = np.abs(blocks).max(-1, keepdims=True)
    with np.errstate(all="ignore"):
        scale = np.exp2(np.floor(np.log2(top)) - 2) if scheme == "mxfp4" else top / largest
        if scheme == "nvfp4":
            whole = top.max() / np.float32(6 * 448)
            scale = _nearest(top / (6 * whole), meanings("e4m3")) * whole
        codes = _nearest(np.where(scale > 0, blocks / scale, 0).clip(-largest, largest), grid)
    return (codes * scale).reshape(len(w), -1)[:, : w.shape[1]]


@case_over(
    (
        ("int8", 32),
        ("int4", 24),
        ("int2", 16),
        ("fp8_e4m3", 64),
        ("fp8_e5m2", 8),
        ("mxfp4", 32),
        ("nvfp4", 16),
        ("nf4", 64),
    )
)
def a_scheme_rounds_to_its_nearest_value(device: Device, scheme: str, block: int) -> None:
    w = sample((5, 192)) * np.array([[1], [1e-3], [30], [0], [1]], "f")
    w[4, :64] = [0] * 16 + [0.01] * 16 + [0] * 32
    q = quantize(put(device, w), scheme, block=block)
    assert_close(dequantize(q), rounded(w, scheme, block), rtol=1e-6, atol=0)
    x = sample((2, 192), seed=1)
    assert_close(ext.nn.linear(put(device, x), q), x.astype(float) @ dequantize(q).numpy().T)


@case
def offsets_span_a_block_and_a_search_loses_less(device: Device) -> None:
    w = sample((6, 64)) + np.float32(3)
    blocks = w.reshape(6, 2, 32)
    low, step = blocks.min(-1, keepdims=True), np.ptp(blocks, axis=-1, keepdims=True) / 15
    plain, searched = (dequantize(quantize(put(device, w), "uint4", search=each)) for each in (False, True))
    assert_close(plain, (np.round((blocks - low) / step) * step + low).reshape(w.shape))
    before, after = (np.square(each.numpy() - w).sum() for each in (plain, searched))
    require(after < 0.9 * before, f"a search took the squared error from {before} to {after}")


@case
def ties_go_to_even_and_overflow_saturates(device: Device) -> None:
    ties = put(device, [[0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5, 7]])
    same(dequantize(quantize(ties, "mxfp4")), [[0, 1, 1, 2, 2, 4, 4, 6]])
    same(dequantize(quantize(put(device, [[21.0, 1.5, 4.5, 7.5, -7.5, -10.5]]), "int4")), [[21, 0, 6, 6, -6, -12]])
    huge = dequantize(quantize(put(device, [[np.finfo("f").max, -3e38, 1.0]], ext.float32), "int4")).numpy()
    require(bool(np.isfinite(huge).all() and huge[0, 0] > 3.4e38), f"the greatest floats came back as {huge}")


@case_over(("int4", "mxfp4"))
def a_block_that_is_not_finite_comes_back_as_nan(device: Device, scheme: str) -> None:
    w = np.ones((1, 96), np.float32)
    w[0, [3, 40]] = np.nan, -np.inf
    assert_close(dequantize(quantize(put(device, w), scheme)), [[np.nan] * 64 + [1] * 32])


@case
def one_scale_serves_a_channel_or_the_tensor(device: Device) -> None:
    w, table = sample((2, 3, 10)), np.array([0.5, -2, 1, 0.25, -1], "f")
    assert_close(
        dequantize(quantize(put(device, w), "int8", block="tensor")),
        rounded(w.reshape(1, 60), "int8", 60).reshape(w.shape),
    )
    scale = np.abs(w).max(-1, keepdims=True) / 2
    q = quantize(put(device, w), "codebook", block="channel", codebook=put(device, table))
    assert_close(dequantize(q), _nearest(w / scale, table) * scale)
