"""Reductions, copies and gathers, at sizes and strides that reach each way through their kernels."""

import tracemalloc

import numpy as np
import pytest

import ext
from ext import errors
from ext.testing import assert_close

RNG = np.random.default_rng(0)


@pytest.mark.parametrize(("shape", "axis"), [((3, 20011), 1), ((5000, 12), 0), ((6, 5, 700), (0, 2))])
def test_one_pass_folds_are_numpys(device, shape, axis):
    x = (RNG.standard_normal(shape) + 1e4).astype(np.float32)  # a sum of squares would lose the spread
    given = ext.asarray(x, device=device)
    assert_close(ext.var(given, axis=axis), x.var(axis, float), rtol=1e-4)
    assert_close(ext.linalg.vector_norm(given * 1e30, axis=axis), np.sqrt((x * x).sum(axis, float)) * 1e30, rtol=1e-4)
    if isinstance(axis, int):
        assert_close(ext.vecdot(given, given, axis=axis), (x * x).sum(axis, float), rtol=1e-4)
        ties = np.round(x)
        np.put_along_axis(ties[:1] if axis else ties[:, :1], np.array([[4000]]), np.nan, axis)
        np.testing.assert_array_equal(
            ext.argmax(ext.asarray(ties, device=device), axis=axis).numpy(), ties.argmax(axis)
        )


@pytest.mark.parametrize(("shape", "dtype"), [((2, 133, 150), "f"), ((1, 72, 256), "e"), ((3, 17, 400), "q")])
def test_transposed_inputs_meet_plain_ones(device, shape, dtype):
    a, b = (RNG.integers(0, 40, each).astype(dtype) for each in (shape, (shape[2], shape[1])))
    x, y = (ext.asarray(each, device=device) for each in (a, b))
    np.testing.assert_array_equal((x.mT - y).numpy(), a.mT - b)
    np.testing.assert_array_equal(ext.where(x.mT > 9, y[:, :1], x.mT).numpy(), np.where(a.mT > 9, b[:, :1], a.mT))


def test_triangles_and_rolls_are_numpys(device):
    x = RNG.standard_normal((2, 9, 20)).astype(np.float32)
    given = ext.asarray(x, device=device)
    for k in (-100, -2, 0, 3, 1 << 40):
        np.testing.assert_array_equal(ext.triu(given, k).numpy(), np.triu(x, min(k, 99)))
        np.testing.assert_array_equal(ext.tril(given.mT, k).numpy(), np.tril(x.mT, min(k, 99)))
    np.testing.assert_array_equal(ext.roll(given, (1, -23, 4), (1, 2, 1)).numpy(), np.roll(x, (1, -23, 4), (1, 2, 1)))


@pytest.mark.parametrize(("dtype", "axis"), [("f", 0), ("e", 1), ("q", 1), ("F", 0)])
def test_index_add_counts_every_repeat(device, dtype, axis):
    x, index = RNG.integers(0, 9, (40, 40)).astype(dtype), RNG.integers(-40, 40, 90)
    values = RNG.integers(0, 9, (90, 40) if axis == 0 else (40, 90)).astype(dtype)
    found = ext.index_add(*(ext.asarray(each, device=device) for each in (x, index, values)), axis=axis)
    np.add.at(x, (*[slice(None)] * axis, index), values)
    np.testing.assert_array_equal(found.numpy(), x, strict=True)


def test_index_add_has_gradients_and_checks_its_arguments():
    x, index, values = ext.zeros((3, 2)), ext.asarray([2, 0, 2]), ext.ones(2)
    weights = ext.reshape(ext.arange(6.0), (3, 2))
    slopes = ext.grad(lambda a, b: ext.sum(ext.index_add(a, index, b) * weights), (0, 1))(x, values)
    assert [each.tolist() for each in slopes] == [weights.tolist(), [8, 11]]
    with pytest.raises(errors.OutOfBounds, match="index_add: index 3"):
        ext.index_add(x, index + 1, values)
    with pytest.raises(errors.ShapeError, match="do not fit"):
        ext.index_add(x, index, ext.ones((4, 3, 2)))


def test_the_last_of_repeated_rows_wins_and_a_bad_index_writes_nothing(device):
    x, index, values = np.zeros((20, 6), np.float32), RNG.integers(-20, 20, 50), RNG.random((50, 6), np.float32)
    given, at, rows = (ext.asarray(each, device=device) for each in (x, index, values))
    x[index], given[at] = values, rows
    with pytest.raises(errors.OutOfBounds):
        given[at + 20] = rows + 1
    np.testing.assert_array_equal(given.numpy(), x)


def test_a_repeated_call_sees_new_data_numbers_and_aliases():
    """From its third call on, an op repeats its recorded launches."""
    for turn in range(6):
        a, b = (RNG.standard_normal((4, 9), np.float32) for _ in range(2))
        x, y = ext.asarray(a), ext.asarray(b)
        assert_close(ext.std(x, axis=1), a.std(1))
        assert_close(x - (x if turn == 5 else y), a - (a if turn == 5 else b))
        assert np.signbit(ext.copysign(x, -0.0 if turn == 5 else 0.0).numpy()).all() == (turn == 5)
        index = ext.asarray([turn])
        if turn < 4:
            assert_close(x[index], a[[turn]])
        else:
            with pytest.raises(errors.OutOfBounds):
                x[index]


OPS = {
    "sort": ext.sort,
    "argsort": ext.argsort,
    "top_k": lambda x: ext.top_k(x, 10)[0],
    "cumulative_sum": ext.cumulative_sum,
    "var": ext.var,
    "softmax": ext.nn.softmax,
    "nonzero": lambda x: ext.nonzero(x)[0],
    "rfft": ext.fft.rfft,
}


@pytest.mark.parametrize("name", OPS)
def test_scratch_memory_is_at_most_twice_the_input(name):
    x = ext.random.normal(ext.random.key(0), 1 << 21)
    OPS[name](x)
    x.device.engine.trim()
    tracemalloc.start()
    try:
        found = OPS[name](x)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    result, threads = found.size * found.dtype.itemsize, x.device.properties.compute_units
    assert result <= peak <= result + 2 * 4 * x.size + (threads + 1 << 20)  # each thread has a buffer of its own
