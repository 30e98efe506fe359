"""Running sums and products, on each of the ways that a device may take."""

import numpy as np
import pytest
from support import required_device

import ext
from ext.kernels import lookback

RNG = np.random.default_rng(0)
SHAPES = [((5, 3), 1), ((37, 100), 1), ((2, 20011), 1), ((700, 6), 0), ((3, 300, 40), 1)]


@pytest.mark.parametrize(("shape", "axis"), SHAPES)
def test_sums_and_products_are_numpys(device, shape, axis):
    x = RNG.integers(-1000, 1000, shape, dtype=np.int32)
    np.testing.assert_array_equal(ext.cumulative_sum(ext.asarray(x, device=device), axis=axis).numpy(), x.cumsum(axis))
    signs = np.where(x < 0, -1, 1).astype(np.float32)
    found = ext.cumulative_prod(ext.asarray(signs, device=device), axis=axis)
    np.testing.assert_array_equal(found.numpy(), signs.cumprod(axis))


def test_a_long_sum_on_cpu_keeps_its_precision():
    x = RNG.random(3_000_001, np.float32)
    np.testing.assert_allclose(ext.cumulative_sum(ext.asarray(x)).numpy(), x.cumsum(dtype=float), rtol=2e-6)


@pytest.mark.parametrize("backend", ["ndarray", pytest.param("vulkan", marks=pytest.mark.slow)])
def test_one_pass_gives_the_same_bits_when_no_group_sees_another(backend, monkeypatch):
    """With no patience, each group computes all that lies before it, as it must on a GPU that starves the others."""
    device = required_device(backend)
    assert lookback.can_look_back(device.properties)
    size = device.properties.subgroup_size
    monkeypatch.setattr(lookback, "_VECTORS", 1)
    monkeypatch.setattr(lookback, "group_threads", lambda properties: 2 * size)
    data = RNG.standard_normal((2, 4 * size * (size + 3) + 5), np.float32)
    x, results = ext.asarray(data, device=device), []
    for patience in (512, 0):
        monkeypatch.setattr(lookback, "_PATIENCE", patience)
        lookback.scan_rows(x, "add", out := ext.empty_like(x), ext.float32)
        results.append(out.numpy())
    np.testing.assert_array_equal(*results)
    np.testing.assert_allclose(results[0], data.cumsum(1, float), atol=1e-4)
