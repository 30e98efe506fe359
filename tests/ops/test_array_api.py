"""The Array API's corners, `ext.random`, and other libraries that compute on our tensors."""

import numpy as np
import pytest
from support import python

import ext
from ext import errors, random
from ext.testing import assert_close, check_gradients

DATA = np.random.default_rng(0).standard_normal((4, 5, 6))
COMPLEX = "exp expm1 log log1p log2 log10 sqrt sin cos tan sinh cosh tanh asin acos atan asinh acosh atanh"
CALLS = {
    "clip": lambda xp, x: xp.clip(x, -0.5, x[0]),
    "diff": lambda xp, x: xp.diff(x, axis=1, n=2, prepend=x[:, :1]),
    "repeat": lambda xp, x: xp.repeat(x, xp.asarray([2, 0, 1, 3]), axis=0),
    "tile": lambda xp, x: xp.tile(x, (2, 1)),
    "roll": lambda xp, x: xp.roll(x, (1, -2), axis=(0, 2)),
    "triangles": lambda xp, x: xp.tril(x, k=1) - 2 * xp.triu(x, k=-1),
    "std": lambda xp, x: xp.std(x, axis=(0, 2), keepdims=True),
    "logaddexp": lambda xp, x: xp.logaddexp(x, 2.0) + xp.logaddexp(-1.0, x),
    "cumulative_prod": lambda xp, x: xp.cumulative_prod(xp.where(x > 1, 0.0, x), axis=2),
    "tensordot": lambda xp, x: xp.tensordot(x, x, axes=((0, 2), (0, 2))),
    "vecdot": lambda xp, x: xp.vecdot(x, x[0], axis=-2),
    "outer": lambda xp, x: xp.linalg.outer(x[0, 0], x[1, 1]),
    "vector_norm": lambda xp, x: xp.linalg.vector_norm(x, axis=1, ord=3),
    "matrix_norm": lambda xp, x: xp.linalg.matrix_norm(x, ord="nuc") + xp.linalg.matrix_norm(x, ord=-1),
    "meshgrid": lambda xp, x: xp.stack(xp.meshgrid(x[0, 0], x[1, :, 0])),
}


@pytest.mark.parametrize("name", CALLS)
def test_a_function_matches_numpy_and_has_a_gradient(name):
    x = ext.asarray(DATA)
    assert_close(CALLS[name](ext, x), CALLS[name](np, DATA))
    check_gradients(lambda x: CALLS[name](ext, x), x, directions=1)


@pytest.mark.parametrize("name", COMPLEX.split())
def test_a_complex_function_matches_numpy_and_has_a_gradient_on_the_axes_too(name):
    data = np.append(DATA[0] + 1j * DATA[1], [0.3, 0.4j] if name != "acosh" else [1.5, 0.4j])
    z = ext.asarray(data, device="ndarray")
    assert_close(getattr(ext, name)(z), getattr(np, name)(data))
    check_gradients(getattr(ext, name), z, directions=1)


def test_nextafter_steps_over_zero_and_to_infinity():
    x, y = np.float32([0, -1e-45, 3.4028235e38, 1, np.nan]), np.float32([-1, 1, np.inf, 1, 0])
    with np.errstate(all="ignore"):
        expected = np.nextafter(x, y)
    assert_close(ext.nextafter(ext.asarray(x), ext.asarray(y)), expected, rtol=0, atol=0)


@pytest.mark.parametrize("where", ["ndarray", "meta"])
def test_lists_that_hold_tensors_are_stacked_on_their_device_and_in_their_dtype(where):
    x = ext.asarray(DATA[0, 0], device=where)
    found = ext.asarray([[0.5, x[1]], x[2:4], np.float32([1, 2])])
    assert (found.device, found.dtype, found.shape) == (x.device, ext.float64, (3, 2))
    with pytest.raises(errors.ShapeError):
        ext.asarray([x, [1.0]])


def test_a_list_of_tensors_keeps_their_values_and_gradients():
    x = ext.asarray([2.0, 3.0]).track()
    found = ext.asarray([(7, x[1]), x * x], dtype=ext.float64, device="ndarray")
    assert_close(found, np.float64([[7, 3], [4, 9]]))
    assert_close(ext.gradients(ext.sum(found))[x], [4, 7])


def test_an_export_to_a_device_that_is_missing_is_a_buffer_error():
    with pytest.raises(BufferError, match="cannot be reached"):
        ext.ones(2).__dlpack__(dl_device=(2, 99))


def test_random_numbers_have_their_distributions():
    from scipy import stats

    keys = random.split(random.key(1), 4)
    assert stats.kstest(random.normal(keys[0], 20_000, dtype=ext.float64).numpy(), "norm").pvalue > 0.01
    assert stats.chisquare(np.bincount(random.integers(keys[1], 0, 7, 20_000).numpy())).pvalue > 0.01
    assert stats.binomtest(int(ext.sum(random.bernoulli(keys[2], 0.2, 20_000))), 20_000, 0.2).pvalue > 0.01
    assert sorted(random.permutation(keys[3], 50).numpy()) == list(range(50))


@pytest.mark.slow
def test_scipy_and_scikit_learn_compute_on_our_tensors():
    python(
        """
        import numpy as np, scipy.special, scipy.stats, sklearn, ext
        from sklearn.metrics import r2_score
        from sklearn.preprocessing import MinMaxScaler

        data = np.random.default_rng(0).standard_normal((30, 4))
        x = ext.asarray(data)
        with sklearn.config_context(array_api_dispatch=True):
            for function in (scipy.special.logsumexp, scipy.stats.skew, MinMaxScaler().fit_transform):
                found = function(x)
                assert isinstance(found, ext.DispatchTensor), function
                np.testing.assert_allclose(found.numpy(), function(data), atol=1e-12)
            assert abs(r2_score(x[:, 0], x[:, 1]) - r2_score(data[:, 0], data[:, 1])) < 1e-12
        """,
        env={"SCIPY_ARRAY_API": 1},
    )
