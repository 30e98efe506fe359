"""Schemes with offsets, GGUF's schemes, and the search for scales."""

import gguf
import numpy as np
import pytest

import ext
from ext.quant import dequantize, quantize

W = np.random.default_rng(0).standard_t(6, (64, 96)).astype("f")


def restored(w, scheme, **options):
    return dequantize(quantize(ext.asarray(w), scheme, **options)).numpy()


def errors(found, block=32):
    return np.square(found - W).reshape(-1, block).sum(1)


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize("scheme", ["Q4_0", slow("Q4_1"), slow("Q8_0")])
def test_ggufs_schemes_round_as_its_package_does(scheme):
    """Ours rounds under the float16 scale that it stores, and the package under the exact one."""
    kind = gguf.GGMLQuantizationType[scheme]
    theirs, ours = gguf.quants.dequantize(gguf.quants.quantize(W, kind), kind), restored(W, scheme)
    assert np.mean(ours == theirs) > 0.98 and (errors(ours) <= errors(theirs) * 1.0001).all()
    assert np.isfinite(restored(W * 1e30, scheme)).all()


@pytest.mark.parametrize(
    ("scheme", "block", "share"),
    [
        ("uint4", 32, 0.85),
        slow("Q4_0", 32, 0.93),
        slow("IQ4_NL", 32, 0.9),
        slow("nvfp4", 16, 0.8),
        slow("mxfp4", 32, 0.98),
    ],
)
def test_a_search_makes_no_block_worse_and_most_better(scheme, block, share):
    plain, searched = (errors(restored(W, scheme, search=each), block) for each in (False, True))
    assert (searched <= plain * 1.002).all() and searched.sum() < share * plain.sum()


def test_a_search_comes_near_the_best_of_all_scales():
    blocks, scales = W.reshape(-1, 1, 32), np.linspace(-0.25, 0.25, 1000)[:, None]
    tried = scales * np.abs(blocks).max(-1, keepdims=True)
    best = np.square(np.round(blocks / tried).clip(-8, 7) * tried - blocks).sum(-1).min(-1)
    assert errors(restored(W, "int4", search=True)).sum() < 1.01 * best.sum()


@pytest.mark.parametrize("scheme", ["uint4", "int4", slow("nvfp4")])
def test_a_search_keeps_what_is_exact_or_not_finite(scheme):
    w = np.zeros((64, 96), "f")
    w[0, :32], w[1, 5], w[2, 40], w[3, 64:] = -2.625, 2.625, 1e-42, np.float32(1e-30) * W[0, :32]
    assert (np.abs(restored(w, scheme, search=True) - w) <= 1e-6 * np.abs(w).max(1, keepdims=True) + 1e-29).all()
    if scheme != "nvfp4":
        w[0, 0], w[1, 0], w[2, :2] = np.nan, -np.inf, (1.5e38, -1.5e38)
        found = restored(w, scheme, search=True)
        assert np.isnan(found[:2, :32]).all() and np.isfinite(found[:, 32:]).all()
        np.testing.assert_allclose(found[2, :2], w[2, :2], rtol=1e-6)


def test_a_pool_with_offsets_takes_new_rows():
    pool, rows = quantize(ext.zeros((2, 32, 1, 96)), "uint4"), ext.asarray(W[None, :, None])
    ext.nn.paged_write(pool, ext.asarray([[0, 1]]), ext.asarray([0]), rows)
    np.testing.assert_array_equal(dequantize(pool).numpy().reshape(W.shape), restored(W, "uint4"))
