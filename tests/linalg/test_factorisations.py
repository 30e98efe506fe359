"""`ext.linalg` by backward error: through LAPACK, and through the portable kernels, interpreted and compiled."""

import math

import numpy as np
import pytest
from support import required_device

import ext
from ext import linalg
from ext.dispatch.declare import OPS
from ext.errors import LinAlgError, ShapeError, Unsupported
from ext.linalg.primitives import Cores

rng = np.random.default_rng(0)
AVAILABLE = {status.name for status in ext.backends() if status.available}
# Only beside a vendor's backend are `vulkan` and `wgpu` sure to reach a real GPU.
GPUS = sorted(AVAILABLE & {"cuda", "rocm", "metal", "vulkan", "wgpu"}) if AVAILABLE & {"cuda", "rocm", "metal"} else []
LIBRARIES = [f"{name} library" for name in GPUS if name in ("cuda", "rocm")]

# A device, a dtype, and an order that takes two panels there.
SETTINGS = [
    *(("cpu", dtype, 11) for dtype in "fD"),
    ("interpreter", "D", 9),
    pytest.param("vulkan", "f", 35, marks=pytest.mark.slow),
    *((name, dtype, n) for name in GPUS for dtype, n in (("f", 300), ("F", 70))),
    *((name, dtype, 70) for name in LIBRARIES for dtype in "fFD"),
]
every_setting = pytest.mark.parametrize(("place", "dtype", "n"), SETTINGS, indirect=["place"])
every_route = pytest.mark.parametrize("place", ["cpu", "interpreter", *GPUS, *LIBRARIES], indirect=True)


@pytest.fixture
def place(request, monkeypatch):
    """The interpreter reports data races. It is slow, so it gets narrow panels and short chunks."""
    if request.param != "interpreter":
        device = required_device(request.param.removesuffix(" library"))
        if request.param in LIBRARIES:  # at sizes that would go to the kernels
            from ext_cupy_engine import solvers

            monkeypatch.setattr(solvers, "LEAST_ORDER", dict.fromkeys(solvers.LEAST_ORDER, 0))
            monkeypatch.setattr(solvers, "_FEW_COLUMNS", 4)
        yield device
        return
    linalg.det(ext.ones((1, 1), device="ndarray"))
    primitives = [op for id, op in OPS.items() if id.startswith("ext.linalg.primitives.")]
    monkeypatch.setattr("ext.linalg.portable.panels.panel_width", lambda a: 8)
    monkeypatch.setattr("ext.linalg.portable.panels.largest_group", lambda a: 8)
    monkeypatch.setattr("ext.linalg.portable.householder._CHUNK", 8)
    for op in primitives:
        monkeypatch.delitem(op.implementations, ("ndarray", False))
        op.refresh()
    yield ext.device("ndarray")
    for op in primitives:
        op.refresh()


def adjoint(x):
    return x.conj().mT


def normal(shape, dtype):
    return (rng.standard_normal(shape) + (1j * rng.standard_normal(shape) if dtype in "FD" else 0)).astype(dtype)


def awkward(m, n, dtype, hermitian=False):
    """A batch: ill-conditioned, rank-deficient, with equal singular values, of ones, of zeros, huge and tiny."""
    x, k, limits = normal((m, n), dtype), min(m, n), np.finfo(dtype)
    u, _, vh = np.linalg.svd(x, full_matrices=False)
    x, vh = (x + adjoint(x), adjoint(u)) if hermitian else (x, vh)
    spectra = (np.geomspace(1, limits.eps, k), np.arange(k) < k // 3, np.ones(k))
    others = (np.ones((m, n)), 0 * x, x * (limits.max / 1e6), x * (limits.tiny * 1e10))
    return np.array([*((u * each) @ vh for each in spectra), *others], dtype)


def wide(*tensors):
    return [each.numpy().astype(complex) for each in tensors]


def small(error, size, dtype):
    """Whether each matrix's error is a few roundings of its size. At order 300, LAPACK's own QR makes 750."""
    roundings = max(200, 5 * max(np.shape(error)[-2:], default=0))
    error, size = (abs(np.atleast_2d(each)).max(axis=(-2, -1)) for each in (error, size))
    return np.all(error <= np.finfo(dtype).eps * roundings * size)


def orthonormal(q, dtype):
    return small(adjoint(q) @ q - np.eye(q.shape[-1]), 1, dtype)


@every_setting
def test_cholesky_reads_one_triangle(place, dtype, n):
    x = awkward(n, n, dtype)[:2]
    a = (x @ adjoint(x) + np.finfo(dtype).eps * 50 * np.eye(n)).astype(dtype)
    given = ext.asarray(np.where(np.tri(n), a, np.nan), device=place)
    lower, upper = wide(linalg.cholesky(given), linalg.cholesky(ext.conj(given).mT, upper=True))
    assert small(lower @ adjoint(lower) - a, a, dtype) and not np.triu(lower, 1).any()
    np.testing.assert_array_equal(upper, adjoint(lower))


@every_setting
@pytest.mark.parametrize("one_panel", [False, True])
def test_a_solution_has_a_small_residual(place, dtype, n, one_panel):
    n = min(n - 2, 31) if one_panel else n
    exchange = np.eye(n)[::-1] + 1e-20 * normal((n, n), dtype)  # it needs pivoting
    a, b = np.array([*awkward(n, n, dtype)[[0, 2]], exchange], dtype), normal((n, 9), dtype)
    given, side = ext.asarray(a, device=place), ext.asarray(b, device=place)
    x, sign, logarithm, det = wide(linalg.solve(given, side), *linalg.slogdet(given), linalg.det(given))
    assert small(a @ x - b, x * abs(a).max(axis=(1, 2), keepdims=True), dtype)
    if one_panel:  # the threads share one column by rows
        assert small(wide(linalg.solve(given[1:], side[:, :1]))[0] - x[1:, :, :1], x[1:], dtype)
    for found in (det, sign * np.exp(logarithm)):
        assert small(found[1:] - np.linalg.det(a[1:].astype(complex)), n / 10, dtype)


@every_setting
def test_qr_of_awkward_matrices(place, dtype, n):
    for shape, mode in (((n + 2, n), "complete"), ((n, n + 3), "reduced"), ((3 * n, 3), "reduced")):
        a = awkward(*shape, dtype)
        q, r = wide(*linalg.qr(ext.asarray(a, device=place), mode=mode))
        assert (q.shape, r.shape) == tuple(each.shape for each in np.linalg.qr(a, mode))
        assert small(q @ r - a, a, dtype) and orthonormal(q, dtype) and not np.tril(r, -1).any()


@every_setting
def test_eigh_of_awkward_matrices(place, dtype, n):
    for order in (3, n):
        a = awkward(order, order, dtype, hermitian=True)
        w, v = wide(*linalg.eigh(ext.asarray(np.where(np.tri(order), a, np.nan), device=place)))
        assert small(a @ v - v * w[:, None], w[:, None], dtype) and orthonormal(v, dtype)
        assert np.all(np.diff(w.real) >= 0)


@pytest.mark.parametrize("place", ["interpreter"], indirect=True)
def test_jacobi_ignores_the_skew_part_that_rounding_leaves(place):
    noise = np.triu(normal((9, 9), "D"), 1) * 1e-10
    (w,) = wide(*Cores.eigh(ext.asarray(1 + noise - adjoint(noise), device=place), False))
    assert small(w - 9 * np.eye(9)[-1], 9, "D")


@every_setting
def test_svd_of_awkward_matrices(place, dtype, n):
    for shape, full in (((3, 5), True), ((min(n - 2, 31),) * 2, True), ((n + 2, n), False)):
        a, k = awkward(*shape, dtype), min(shape)
        u, s, vh = wide(*linalg.svd(ext.asarray(a, device=place), full_matrices=full))
        assert (u.shape, s.shape, vh.shape) == tuple(each.shape for each in np.linalg.svd(a, full))
        assert small(u[..., :k] * s[:, None] @ vh[:, :k] - a, s[:, None], dtype)
        assert orthonormal(u, dtype) and orthonormal(adjoint(vh), dtype) and np.all(np.diff(s.real) <= 0)


@pytest.mark.parametrize("dtype", "fD")
@pytest.mark.parametrize("device", ["cpu", *(name for name in GPUS if name == "cuda")])
def test_eig_is_complex(device, dtype):
    a = awkward(6, 6, dtype)
    found = linalg.eig(ext.asarray(a, device=device))
    w, v = wide(*found)
    assert all(each.dtype.is_complex for each in found) and small(a @ v - v * w[:, None], a, dtype)
    assert small(np.linalg.norm(v, axis=1) - 1, 1, dtype)


def test_eig_is_refused_where_no_library_has_it():
    with pytest.raises(Unsupported, match=r"vulkan has no solver .* \.to\('cpu'\)"):
        linalg.eig(ext.ones((2, 2), device=required_device("vulkan")))


@every_route
@pytest.mark.parametrize("bad", [math.nan, math.inf])
def test_a_matrix_that_is_not_finite_spoils_only_itself(place, bad):
    a = np.array([[[2, 1, 0], [1, 3, 1], [0, 1, 4]]] * 2, "f")
    a[1, 1, 0] = bad
    given = ext.asarray(a, device=place)
    for found in (*linalg.eigh(given), *linalg.svd(given), linalg.svdvals(given), linalg.pinv(given)):
        assert ext.isfinite(found[0]).all() and ext.isnan(found[1]).all()
    for found in (linalg.qr(given).R, linalg.det(given)):
        assert ext.isfinite(found[0]).all() and not ext.isfinite(found[1]).all()
    assert linalg.matrix_rank(given).tolist() == [3, -1]
    with pytest.raises(LinAlgError, match=r"^cholesky: matrix \[1\] of the batch is not positive definite"):
        linalg.cholesky(given)


@every_route
def test_a_singular_matrix_is_refused_under_jit_too(place):
    good, bad = (ext.asarray([[[2.0, 1], [1, 1]], each], device=place) for each in ([[1, 0], [0, 1]], [[1, 2], [2, 4]]))
    assert linalg.det(bad).tolist() == [1, 0] and ext.stack(linalg.slogdet(bad))[:, 1].tolist() == [0, -math.inf]
    for name in ("inv", "cholesky"):
        function = ext.jit(lambda x, name=name: getattr(linalg, name)(x * 1) + 1)
        for scale in (1, 4, 9):
            assert small(function(good * scale).numpy() - 1 - getattr(np.linalg, name)(good.numpy() * scale), 1, "f")
        with pytest.raises(np.linalg.LinAlgError, match=r"matrix \[1\] of the batch is (singular|not positive)"):
            function(bad)


@every_route
def test_a_determinant_survives_overflow_on_the_way(place):
    a = ext.asarray(np.diag([1e30, 1e30, -1e-30, 1e-30, 3]).astype("f"), device=place)
    assert ext.allclose(linalg.det(a), -3) and ext.allclose(linalg.slogdet(a * 1e5)[1], math.log(3e25))


@pytest.mark.parametrize("place", ["interpreter", *GPUS, *LIBRARIES], indirect=True)
def test_gradients_work_through_the_kernels(place):
    def loss(library, x):
        a = x @ x.mT
        parts = library.cholesky(a), abs(library.qr(x).R), library.eigvalsh(a), library.svdvals(x), library.det(x)
        return sum((each**3).sum() for each in parts)

    x, step = normal((3, 3), "d"), normal((3, 3), "d") * 1e-6
    found = ext.grad(lambda v: loss(linalg, v))(ext.asarray(x, ext.float32, device=place)).numpy()
    assert np.vdot(found, step) == pytest.approx((loss(np.linalg, x + step) - loss(np.linalg, x - step)) / 2, 1e-3)


@pytest.mark.parametrize("shape", [(0, 0), (0, 3, 3), (2, 0, 3), (3, 0), (2, 3, 3)])
@pytest.mark.parametrize("device", ["ndarray", "meta"])
def test_empty_input_and_meta_give_numpys_shapes(device, shape):
    a = normal(shape, "f") + 9 * np.eye(*shape[-2:], dtype="f")
    names = "qr svd svdvals pinv" + " cholesky det slogdet inv eigh eigvalsh eig eigvals" * (shape[-2] == shape[-1])
    for name in names.split():
        function, expected = getattr(linalg, name), getattr(np.linalg, name)(a)
        found = function(ext.asarray(a, device=device).track())
        for mine, theirs in zip(*(each if isinstance(each, tuple) else [each] for each in (found, expected))):
            assert mine.shape == theirs.shape and mine.tracked, name
            if device != "meta" and not a.size:
                np.testing.assert_array_equal(mine.numpy(), theirs)


def test_the_right_hand_side_broadcasts():
    for left, right in (((3, 3), (2, 4, 3, 2)), ((2, 1, 3, 3), (4, 3, 1)), ((2, 3, 3), (3,)), ((3, 3), (3, 0))):
        a, b = normal(left, "d"), normal(right, "F")
        np.testing.assert_allclose(
            linalg.solve(ext.asarray(a), ext.asarray(b)).numpy(), np.linalg.solve(a, b), strict=True
        )
    with pytest.raises(ShapeError, match=r"^solve: .* do not fit"):
        linalg.solve(ext.ones((2, 3, 3)), ext.ones((2, 3)))


def test_gradients_at_equal_values_are_right_or_nan():
    eye, corner = ext.eye(3, device="ndarray"), ext.asarray([[1.0, 0, 0], [0, 1, 0], [0, 0, 2]], device="ndarray")

    def squared(x):
        w, v = linalg.eigh(x)
        return ((v * w**2) @ v.mT)[0, 1]

    assert ext.isnan(ext.grad(squared)(eye)).any()  # it is 1 at two places, which the vectors cannot tell
    assert ext.allclose(ext.grad(lambda x: linalg.eigvalsh(x).sum())(eye), eye)
    assert ext.allclose(ext.grad(lambda x: abs(linalg.eigh(x)[1][2, 2]))(corner), 0)
    assert ext.allclose(ext.grad(lambda x: linalg.pinv(x).sum())(eye), -1)
    assert ext.allclose(ext.grad(linalg.det)(corner * [0, 1, 1]), [[2, 0, 0], [0, 0, 0], [0, 0, 0]])


def test_a_loss_that_depends_on_a_free_choice_gets_nan():
    z = ext.asarray(normal((4, 2), "D"), device="ndarray")
    for loss in (lambda x: linalg.svd(x, full_matrices=False).U[1], lambda x: linalg.qr(x, mode="complete").Q[:, 2]):
        assert ext.isnan(ext.grad(lambda x, loss=loss: ext.real(loss(x).sum()))(z)).all()


def test_threads_share_a_batch_on_the_cpu(monkeypatch):
    monkeypatch.setattr("ext_backend_cpu.lapack._WORTH_A_THREAD", 1)
    a, b = rng.standard_normal((3, 5, 4, 4)), rng.standard_normal((5, 4, 2))
    x, sides = (ext.asarray(each, device="cpu") for each in (a, b))
    np.testing.assert_allclose(linalg.solve(x, sides).numpy(), np.linalg.solve(a, b), strict=True)
    for found, expected in zip([*linalg.qr(x), *linalg.slogdet(x)], [*np.linalg.qr(a), *np.linalg.slogdet(a)]):
        np.testing.assert_allclose(found.numpy(), expected, strict=True)
    x[2, 3] = 0
    with pytest.raises(LinAlgError, match=r"matrix \[2, 3\]"):
        linalg.inv(x)
