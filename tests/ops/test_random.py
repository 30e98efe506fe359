"""Random numbers at the ends of their ranges: rare events, tails and whole integer dtypes."""

import numpy as np
import pytest
from scipy import stats

import ext
from ext import errors, random


def test_a_very_rare_event_does_not_happen():
    key = random.key(0, device="cpu")
    assert not ext.any(random.bernoulli(key, 1e-12, 1 << 25))
    assert ext.all(random.bernoulli(key, 1 - 1e-12, 1 << 25))


def test_bernoulli_resolves_p_beyond_the_bits_of_a_float32(device):
    key = random.key(1, device=device)
    a, b = random.split(key, 8).numpy().T  # the two words at each position
    drawn = (a ^ b) * 2.0**-32 + a * 2.0**-64
    for step, expected in ((2.0**-50, True), (-(2.0**-50), False)):
        assert random.bernoulli(key, ext.asarray(drawn + step, device=device)).numpy().tolist() == [expected] * 8
        assert [random.bernoulli(key, p + step, 8).numpy()[k] for k, p in enumerate(drawn)] == [expected] * 8


@pytest.mark.parametrize("dtype", [ext.bfloat16, ext.float32])
def test_a_tensor_of_probabilities_draws_as_its_numbers_do(dtype):
    key, given = random.key(2, device="ndarray"), [0, 1, 0.25, 2.0**-5, -0.5, 1.5, np.inf]
    found = random.bernoulli(key, ext.asarray(given, dtype=dtype, device="ndarray"), (500, 7)).numpy()
    for k, p in enumerate(given):
        assert (found[:, k] == random.bernoulli(key, p, (500, 7)).numpy()[:, k]).all()
        assert (found[:, k] == (random.uniform(key, (500, 7)).numpy()[:, k] < p)).all()


def test_rows_that_p_adds_to_the_shape_are_independent():
    found = random.bernoulli(random.key(3, device="ndarray"), ext.full((2, 1), 0.5, device="ndarray"), 64).numpy()
    assert (found[0] != found[1]).any()


def test_a_probability_that_is_nan_is_refused():
    with pytest.raises(errors.InvalidArgument, match="bernoulli: p is NaN"):
        random.bernoulli(random.key(0, device="ndarray"), np.nan)


def test_the_tails_of_a_float32_normal_use_41_bits(device):
    key = random.key(4, device=device)
    a, b = random.split(key, 1 << 19).numpy().T
    tail = a >= 2**32 - 2**17
    a, b = a[tail], b[tail]
    radius = np.sqrt(-2 * np.log(~a * 2.0**-32 + (b % 512 + 1) * 2.0**-41))
    assert tail.sum() > 8
    expected = radius * np.cos(2 * np.pi * (b >> 9) * 2.0**-23)
    np.testing.assert_allclose(random.normal(key, 1 << 19).numpy()[tail], expected, rtol=0, atol=1e-5)


@pytest.mark.parametrize(
    ("low", "high", "dtype"),
    [
        (-128, 128, ext.int8),
        (0, 256, ext.uint8),
        (-(2**31), 2**30, ext.int32),
        (-(2**63), 8 - 2**63, ext.int64),
        (2**64 - 2**31, 2**64, ext.uint64),
    ],
)
def test_integers_are_uniform_up_to_the_ends_of_a_dtype(low, high, dtype):
    found = random.integers(random.key(5, device="ndarray"), low, high, 8000, dtype=dtype).numpy().tolist()
    assert low <= min(found) and max(found) < high
    counts = np.bincount([(value - low) * 8 // (high - low) for value in found], minlength=8)
    assert stats.chisquare(counts).pvalue > 0.001
