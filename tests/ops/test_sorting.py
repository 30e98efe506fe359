"""Sorts, `top_k`, and the ops that count and compact, at sizes that reach each kernel."""

import numpy as np
import pytest
import torch
from support import required_device

import ext
from ext import errors
from ext.kernels import radix
from ext.ops import sets

RNG = np.random.default_rng(0)


def awkward(shape, dtype):
    """Many ties, and for floats both zeros, both NaNs and the infinities."""
    if np.dtype(dtype).kind != "f":
        return RNG.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype) >> RNG.integers(0, 60, shape, dtype)
    x = RNG.standard_normal(shape).astype(dtype)
    special = RNG.choice(np.array([0.0, -0.0, np.nan, -np.nan, np.inf, -np.inf, 1, np.nextafter(1, 2)], dtype), shape)
    return np.where(RNG.random(shape) < 0.2, special, x)


def check_sorts(x, device, descending=False):
    order = (
        np.argsort(x, stable=True)
        if not descending
        else (x.shape[1] - 1 - np.argsort(x[:, ::-1], stable=True))[:, ::-1]
    )
    given = ext.asarray(x, device=device)
    np.testing.assert_array_equal(ext.argsort(given, descending=descending).numpy(), order)
    assert ext.sort(given, descending=descending).numpy().tobytes() == np.take_along_axis(x, order, 1).tobytes()


@pytest.mark.parametrize(("dtype", "descending"), [("f", False), ("d", True), ("q", False), ("b", True)])
def test_sorts_on_cpu_are_stable_and_keep_every_bit(dtype, descending):
    for shape in ((7, 20), (3, 700), (1, 140_001)):
        check_sorts(awkward(shape, dtype), "cpu", descending)


@pytest.mark.parametrize("backend", ["ndarray", pytest.param("vulkan", marks=pytest.mark.slow)])
@pytest.mark.parametrize(("shape", "dtype"), [((5, 30), "f"), ((9, 100), "e"), ((1, 1500), "i"), ((2, 9000), "e")])
def test_sorts_on_a_gpu_are_stable_and_keep_every_bit(backend, shape, dtype):
    check_sorts(awkward(shape, dtype), required_device(backend), descending=shape[0] % 2 == 0)


@pytest.mark.parametrize("n", [20, 3000, 100_000])
def test_the_radix_sort_orders_words_that_share_their_leading_bits(n):
    """Only some processors use it for `sort`. Ties in the leading bits defeat its insertion."""
    spread = RNG.integers(0, 1 << 64, (2, n), np.uint64)
    for words in (spread, spread >> 50 | spread << 63, spread & 0):
        radix.sort_words(given := ext.asarray(words), 0)
        np.testing.assert_array_equal(given.numpy(), np.sort(words))


@pytest.mark.parametrize(("n", "k"), [(10, 0), (10, 1), (10, 10), (5003, 7)])
def test_top_k_gives_ties_to_the_first(n, k):
    x = RNG.integers(0, 200, (n, 3)).astype(np.float32)
    values, indices = ext.top_k(ext.asarray(x), k, axis=0)
    np.testing.assert_array_equal(indices.numpy(), np.argsort(-x, 0, stable=True)[:k])
    np.testing.assert_array_equal(values.numpy(), torch.from_numpy(x).topk(k, 0).values)
    slope = ext.grad(lambda v: ext.sum(ext.top_k(v, k, axis=0)[0]))(ext.asarray(x))
    assert np.take_along_axis(slope.numpy(), indices.numpy(), 0).all() and slope.numpy().sum() == 3 * k
    with pytest.raises(errors.ShapeError, match=f"top_k: k={n + 1}"):
        ext.top_k(ext.asarray(x), n + 1, axis=0)


@pytest.mark.parametrize(
    ("dtype", "low", "high"), [("b", -128, 128), ("q", -(1 << 62), 5000 - (1 << 62)), ("Q", (1 << 64) - 9, 1 << 64)]
)
def test_distinct_integers_come_from_a_table(device, dtype, low, high, monkeypatch):
    monkeypatch.setattr(sets, "_WORTH_A_WAIT", 1)
    monkeypatch.setattr(sets, "argsort", None)
    x = RNG.integers(low, high, (3, 2000), dtype)
    for name in ("unique_all", "unique_counts"):
        for found, expected in zip(getattr(ext, name)(ext.asarray(x, device=device)), getattr(np, name)(x)):
            np.testing.assert_array_equal(found.numpy(), expected, strict=True)


@pytest.mark.parametrize("length", [10, 5000])
def test_bincount_is_numpys(device, length):
    x = RNG.integers(0, length, 70_001, np.int32)
    np.testing.assert_array_equal(ext.bincount(ext.asarray(x, device=device)).numpy(), np.bincount(x))


@pytest.mark.parametrize("share", [0, 0.02, 0.6, 1])
def test_masks_select_in_order(device, share):
    x, mask = RNG.standard_normal((70, 301), np.float32), RNG.random((70, 301)) < share
    given, chosen = ext.asarray(x, device=device), ext.asarray(mask, device=device)
    np.testing.assert_array_equal(given.T[chosen.T].numpy(), x.T[mask.T])
    np.testing.assert_array_equal([each.numpy() for each in ext.nonzero(chosen)], mask.nonzero())
    given[chosen] = 3
    np.testing.assert_array_equal(given.numpy(), np.where(mask, 3, x))
