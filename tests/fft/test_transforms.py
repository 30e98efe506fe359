"""The transforms against NumPy, SciPy and PyTorch. The conformance suite runs each backend's own."""

import numpy as np
import pytest
import scipy.fft
import torch

import ext
from ext import errors, fft
from ext.fft.hermitian import hermitian
from ext.testing import assert_close
from ext.testing.conformance.fft import accurate

RNG = np.random.default_rng(0)
FAMILIES = ("fft", "ifft", "rfft", "irfft", "hfft", "ihfft")
PORTABLE = fft.Executor(portable=True)


def signal(name, shape):
    real = RNG.standard_normal(shape)
    return real if name.rstrip("2n") in ("rfft", "ihfft") else real + 1j * RNG.standard_normal(shape)


CALLS = [
    *((name, {"n": n, "axis": axis}) for name in FAMILIES for n, axis in ((None, -1), (3, 1), (17, 0))),
    *((name + "2", {}) for name in FAMILIES),
    *((name + "n", options) for name in FAMILIES for options in ({}, {"s": (7, 2), "axes": (2, 0)}, {"s": (2, 6)})),
]


@pytest.mark.parametrize("norm", ["backward", "ortho", "forward"])
@pytest.mark.parametrize(("name", "options"), CALLS)
def test_a_transform_is_scipys_and_its_gradient_is_its_adjoint(name, options, norm):
    x = signal(name, (3, 4, 5))
    found, back = ext.vjp(lambda given: getattr(fft, name)(given, norm=norm, **options), ext.asarray(x))
    assert_close(found, getattr(scipy.fft, name)(x, norm=norm, **options))
    weights = signal("fft" if found.dtype.is_complex else "rfft", found.shape)
    (gradient,) = back(ext.asarray(weights))
    assert gradient.dtype == x.dtype
    assert np.vdot(gradient.numpy(), x).real == pytest.approx(np.vdot(weights, found.numpy()).real)
    other = signal(name, x.shape)
    assert np.vdot(gradient.numpy(), other).real == pytest.approx(
        np.vdot(weights, getattr(scipy.fft, name)(other, norm=norm, **options)).real
    )


@pytest.mark.parametrize(("name", "options"), CALLS[::2])
def test_the_portable_transform_takes_the_same_arguments(name, options):
    x = signal(name, (3, 4, 5))
    assert_close(
        getattr(PORTABLE, name)(ext.asarray(x, device="ndarray"), **options), getattr(scipy.fft, name)(x, **options)
    )


@pytest.mark.parametrize("name", ["fftn", "rfftn", "irfftn"])
def test_numpys_rules_for_repeated_axes_and_whole_lengths(name):
    x = signal(name, (4, 6))
    for options in ({"s": (3, 5, 4), "axes": (1, 0, 1)}, {"s": (-1, -1), "axes": (0, 1)}):
        assert_close(getattr(fft, name)(ext.asarray(x), **options), getattr(np.fft, name)(x, **options))


@pytest.mark.parametrize("n", [1 << 20, (1 << 20) - 3, 3**12])
@pytest.mark.slow
def test_the_portable_transform_keeps_its_accuracy_on_a_million_points(n):
    x = signal("fft", n).astype(np.complex64)
    accurate(PORTABLE.fft(ext.asarray(x)), scipy.fft.fft(x.astype(complex)))


@pytest.mark.parametrize(("n", "inner"), [(9000, 2), (4999, 1), (2 * 3 * 5 * 7 * 11, 3)])
def test_long_portable_real_transforms_along_an_outer_axis(n, inner):
    x = RNG.standard_normal((2, n, inner))
    spectrum = PORTABLE.rfft(ext.asarray(x, device="ndarray"), axis=1)
    accurate(spectrum, scipy.fft.rfft(x, axis=1))
    accurate(PORTABLE.irfft(spectrum, n, axis=1), x)


@pytest.mark.parametrize("module", [fft, PORTABLE])
def test_inputs_that_others_got_wrong(module, device):
    def put(data):
        return ext.asarray(data, device=device)

    assert_close(module.irfft(put([4 + 100j, 0, 4 + 7j]), 4), [2, 0, 2, 0])
    assert_close(module.irfft(put([5, 0, 5j]), 5), [1, -0.17557, 2.90211, -0.90211, 2.17557], atol=1e-5)
    spectrum = module.rfftn(put([[0.0, 1], [2, 3]]))
    module.irfftn(spectrum)
    assert_close(spectrum, [[6, -2], [-4, 0]])
    x = signal("fft", (3, 1, 2, 2))
    for tensor in (put(x), ext.permute_dims(put(x.T.copy()), (3, 2, 1, 0))):
        assert_close(module.fft2(tensor), np.fft.fft2(x))
    assert_close(ext.grad(lambda v: ext.sum(ext.real(module.fft(v, n=2))))(put([1.0, 2, 3, 4])), [2, 0, 0, 0])


def test_dtypes_out_and_meta_follow_numpy():
    for dtype in (np.float16, np.float32, np.float64, np.int32, np.bool_, np.complex64):
        assert fft.fft(ext.asarray(np.ones(4, dtype))).dtype == np.fft.fft(np.ones(4, dtype)).dtype
    out = ext.empty(3, dtype=ext.complex64)
    assert fft.rfft([1.0, 1, 1, 1], out=out) is out and out.numpy().tolist() == [4, 0, 0]
    assert fft.irfft2(ext.empty((7, 4, 5), dtype=ext.complex64, device="meta")).shape == (7, 4, 8)
    assert_close(fft.fft(ext.zeros((2, 0)), n=3), np.zeros((2, 3)))


@pytest.mark.parametrize(
    ("call", "error"),
    [
        (lambda: fft.fft([]), ValueError),
        (lambda: fft.fft([1.0], n=0), ValueError),
        (lambda: fft.irfft([1.0]), ValueError),
        (lambda: fft.fft([1.0], norm="unitary"), ValueError),
        (lambda: fft.fft([1.0], axis=1), IndexError),
        (lambda: fft.fft(1.0), IndexError),
        (lambda: fft.fft([1.0], n=2.5), TypeError),
        (lambda: fft.rfft([1j]), TypeError),
        (lambda: fft.fftn([[1.0]], s=(1,), axes=(0, 1)), ValueError),
        (lambda: fft.fft([1.0], cache={}), TypeError),
        (lambda: fft.fftfreq(0), ValueError),
        (lambda: fft.convolve([1.0], [1.0, 2.0], "circular"), errors.ShapeError),
        (lambda: fft.stft([1.0, 2.0], 8), errors.ShapeError),
        (lambda: fft.istft(fft.stft(ext.ones(32), 8, hop=8), 8, hop=8), errors.InvalidArgument),
    ],
)
def test_bad_arguments_raise_what_numpy_would(call, error):
    with pytest.raises(error) as caught:
        call()
    assert isinstance(caught.value, ext.ExtError)


@pytest.mark.parametrize("n", [1, 6, 7])
def test_frequencies_and_shifts(n):
    x = RNG.standard_normal((n, 3))
    for name in ("fftfreq", "rfftfreq"):
        assert_close(getattr(fft, name)(n, 0.25), getattr(np.fft, name)(n, 0.25))
    for name in ("fftshift", "ifftshift"):
        for axes in (None, 0, (1,)):
            assert_close(getattr(fft, name)(ext.asarray(x), axes), getattr(np.fft, name)(x, axes))


@pytest.mark.parametrize("mode", ["full", "same", "valid"])
@pytest.mark.parametrize(("n", "m"), [(20, 4), (5, 12), (1, 1), (9, 9)])
def test_convolution_is_numpys_fused_or_not(n, m, mode, device):
    x, h = RNG.standard_normal((2, 1, n)), signal("fft", (3, m))
    expected = [[np.convolve(row[0], taps, mode) for taps in h] for row in x]
    assert_close(fft.convolve(ext.asarray(x, device=device), ext.asarray(h, device=device), mode), expected)


def test_a_convolution_has_gradients_and_fuses_into_one_pass_over_the_signals(monkeypatch):
    x, h = (ext.asarray(RNG.standard_normal(shape), device="ndarray") for shape in ((3, 24), 5))
    ext.testing.check_gradients(lambda a, b: fft.convolve(a, b, "circular"), x, h)
    launched, launch = [], x.device.engine.launch
    monkeypatch.setattr(
        x.device.engine, "launch", lambda record: launched.append(record.program.name) or launch(record)
    )
    fft.convolve(x, h, "circular")
    assert launched == ["run_pass", "run_pass"]  # the filter's spectrum, and all the rest


@pytest.mark.parametrize(
    ("name", "n_fft", "hop", "taper", "center"),
    [("rfft", 16, 4, 16, True), ("fft", 15, 5, 11, True), ("rfft", 8, 3, 8, False)],
)
def test_short_time_transforms_are_pytorchs(name, n_fft, hop, taper, center):
    x, window = signal(name, (2, 50)), np.hamming(taper)
    options = {"n_fft": n_fft, "hop_length": hop, "win_length": taper, "window": torch.tensor(window), "center": center}
    expected = torch.stft(torch.tensor(x), **options, return_complex=True)
    assert_close(fft.stft(ext.asarray(x), n_fft, hop, window, center), expected)
    noisy = expected + 0.1
    back = torch.istft(noisy, **options, length=45, return_complex=name == "fft")
    assert_close(fft.istft(ext.asarray(noisy.numpy()), n_fft, hop, window, center, 45), back)
    ext.testing.check_gradients(lambda v: fft.istft(fft.stft(v, n_fft, hop) ** 2, n_fft, hop), ext.asarray(x))


def test_scipy_runs_its_transforms_on_a_device_and_keeps_its_own_dct(monkeypatch):
    x, calls = RNG.standard_normal((4, 6)), []
    monkeypatch.setattr(np.fft, "rfftn", lambda *args, real=np.fft.rfftn: calls.append(args) or real(*args))
    expected = scipy.fft.rfft2(x), scipy.fft.ifft(x, 5, 0), scipy.fft.dct(x)
    for name in ("ndarray", "cpu"):
        with scipy.fft.set_backend(fft.scipy_backend(name)):
            found = scipy.fft.rfft2(x, workers=2), scipy.fft.ifft(x, 5, 0), scipy.fft.dct(x)
        for mine, theirs in zip(found, expected):
            np.testing.assert_allclose(mine, theirs)
    assert len(calls) == 1


@pytest.mark.parametrize(
    ("shape", "dtype"),
    [
        *((shape, "f") for shape in ((37, 720), (21, 1125), (1, 30_000), (4001, 5))),
        *(
            pytest.param(*each, marks=pytest.mark.slow)
            for each in (((9, 16384), "f"), ((2, 90, 100), "f"), ((6, 45, 70), "d"), ((2, 9000), "d"), ((9000, 2), "d"))
        ),
    ],
)
@pytest.mark.slow
def test_the_cpus_own_transform_is_scipys(shape, dtype):
    cache, axis, n, x = fft.PlanCache(), 1, shape[1], RNG.standard_normal(shape, dtype)
    z = x + 1j * x[::-1, ::-1]
    half = np.take(z, range(n // 2 + 1), axis)
    for name, given in (("fft", z), ("ifft", z), ("rfft", x), ("irfft", half)):
        found = getattr(fft, name)(ext.asarray(given), n, axis, "ortho", cache=cache)
        accurate(found, getattr(scipy.fft, name)(given.astype(np.result_type(given, float)), n, axis, "ortho"))
    assert cache.stats().entries == 3


def test_a_nan_stays_in_its_own_signal():
    x = RNG.standard_normal((37, 720), np.float32)
    x[5, 7] = np.nan
    assert np.isnan(fft.rfft(ext.asarray(x)).numpy()).any(1).nonzero()[0].tolist() == [5]


@pytest.mark.parametrize("n", [8, 7])
def test_a_library_gets_half_spectra_that_are_hermitian(n):
    z = signal("fft", (2, 6, 5, n // 2 + 1))
    real = np.fft.irfftn(z, (6, 5, n), (1, 2, 3))
    assert_close(hermitian(ext.asarray(z), (6, 5, n), 0.5), np.fft.rfftn(real, axes=(1, 2, 3)) / 2)
