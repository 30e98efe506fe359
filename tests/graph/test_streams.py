"""Fused reductions that split their axis across blocks, and matmuls with prologues and epilogues, against NumPy."""

import os
import random

import numpy as np
import pytest
from blocks import simulated

import ext
from ext import lang as kl
from ext.backend import DeviceInfo
from ext.compiler import Properties
from ext.compiler.blocks.tile_tables import MatmulSchedule
from ext.graph import streams
from ext.kernels.matmul import multiply_into
from ext.kernels.matmul_operands import operand_of
from ext.reference.ndarray import ListingCompiler, NdarrayEngine

FOLDS = ["sum", "max", "min", "any", "all", "mean", "var", "std"]
TARGETS = ["cpu", *(simulated.gpus() or ["vulkan"])]


def jitted_and_expected(formula, device, *arrays):
    """The kernels' count, and pairs of our result and NumPy's."""
    jitted = ext.jit(lambda *args: formula(ext, *args))
    found, expected = (
        jitted(*(ext.asarray(x, device=device) for x in arrays)),
        formula(np, *(x.astype("f8") if x.dtype.kind == "f" else x for x in arrays)),
    )
    return len(jitted.explain().splitlines()), zip((x.numpy() for x in found), expected, strict=True)


def check_reductions(seed, device, most=30_000):
    """Small whole numbers keep every sum exact, and make ties."""
    rng = random.Random(seed)
    shape = [rng.choice([2, 3, 7, 16, 33, 130]) for _ in range(rng.randrange(3))]
    shape.insert(rng.randint(0, len(shape)), rng.randint(2, max(most // int(np.prod(shape)), 3)))
    axes = tuple(sorted(rng.sample(range(len(shape)), rng.randint(1, len(shape)))))
    names = rng.sample([*FOLDS, *["argmax", "argmin"] * (len(axes) == 1)], 2)
    view = rng.choice([(), (..., slice(1, None)), (slice(None, None, -1),)])
    keeps, dtype = rng.random() < 0.3, rng.choice(["f4", "f4", "i4", "i1"])
    dtype = "f4" if {"mean", "var", "std"} & set(names) or ext.int8 not in device.properties.dtypes else dtype

    def formula(xp, x, y):
        terms = x[view] * y[view] - 1
        results = [getattr(xp, name)(terms, axis=axes[0] if "arg" in name else axes) for name in names]
        return *(xp.where(each > 0, each, each * 2) if each.dtype != xp.bool else ~each for each in results), *[
            terms
        ] * keeps

    draw = np.random.default_rng(seed)
    x, y = (draw.integers(-3, 4, size).astype(dtype) for size in (shape, rng.choice([shape, shape[-1:]])))
    for ours, theirs in jitted_and_expected(formula, device, x, y)[1]:
        np.testing.assert_allclose(ours, theirs, rtol=2e-5 * (dtype == "f4"), err_msg=f"{names} {shape} {axes} {view}")


@pytest.mark.parametrize("seed", range(int(os.environ.get("EXT_RANDOM_PROGRAMS", 10))))
def test_random_reductions_give_numpys_results(seed, monkeypatch):
    monkeypatch.setattr(streams, "_FEW_STEPS", 1)
    check_reductions(seed, simulated.device(TARGETS[seed % len(TARGETS)]))


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize(
    "formula",
    [lambda xp, x: [xp.max(x, axis=(1, 3))], lambda xp, x: [xp.sum(x * x, axis=(1, 3)) - xp.min(x, axis=(1, 3))]],
    ids=["alone", "fused"],
)
def test_pooling_by_reshape_is_one_kernel(target, formula):
    x = np.random.default_rng(0).integers(-9, 10, (37, 2, 301, 3)).astype("f")
    x[5, 1, 300, 2] = np.nan
    count, ((ours, theirs),) = jitted_and_expected(formula, simulated.device(target), x)
    np.testing.assert_array_equal(ours, theirs)
    assert count == 1


@pytest.mark.parametrize("target", TARGETS[1:])
@pytest.mark.parametrize(("shape", "axes"), [((3, 2, 21, 2, 24), (1, 3)), ((70, 9, 3), 1), ((37, 3, 5, 2), (1, 3))])
def test_short_axes_are_reduced_in_tiles_of_two_other_axes(target, shape, axes):
    x = np.random.default_rng(0).integers(-9, 10, shape).astype("f")
    count, pairs = jitted_and_expected(lambda xp, x: [xp.sum(x * x, axis=axes) + 1], simulated.device(target), x)
    np.testing.assert_array_equal(*next(pairs))
    assert count == 1


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("axis", [0, 1])
def test_a_split_extreme_is_the_first_of_equals_or_the_first_nan(target, axis):
    x = np.full((4, 70_000), -np.inf, "f")
    x[1, [40_000, 60_000]], x[2, [50_001, 69_999]], x[2, 9], x[3, -1] = 5, np.nan, 7, 0
    x = x if axis else x.T.copy()
    count, pairs = jitted_and_expected(lambda xp, x: [xp.argmax(x - 1, axis=axis)], simulated.device(target), x)
    assert count == 2 and [ours.tolist() for ours, _ in pairs] == [[0, 40_000, 50_001, 69_999]]


@pytest.mark.parametrize("target", TARGETS)
def test_a_split_variance_keeps_its_precision_far_from_zero(target):
    x = np.random.default_rng(0).integers(-4, 5, 100_000).astype("f")
    found = ext.jit(lambda x: ext.var(x + 4e6))(ext.asarray(x, device=simulated.device(target)))
    np.testing.assert_allclose(found.numpy(), x.astype("f8").var(), rtol=1e-5)


def test_column_sums_share_one_pass_with_each_other_and_with_a_result():
    def formula(xp, x, g):
        return (scaled := g * x), xp.sum(scaled, axis=0), xp.sum(g, axis=0)

    x, g = np.random.default_rng(0).integers(-3, 4, (2, 3000, 70)).astype("f")
    count, pairs = jitted_and_expected(formula, ext.device("cpu"), x, g)
    assert count == 2 and all(np.array_equal(*pair) for pair in pairs)


@kl.elementwise
def gated(product, residual, rows, columns):
    shared = product * rows + columns
    return shared + residual, kl.cast(kl.maximum(shared, residual), ext.float32)


@kl.elementwise
def doubled(x):
    return x + x


@kl.elementwise
def narrowed(a, b, c):
    return kl.cast(a * b + c, ext.int8)


def check_epilogue(device, dtype, m, n, k, tiles=None):
    """Two outputs of different widths, every kind of broadcast, and a prologue. Returns the kernels' count."""

    def layer(x, w, *rest):
        out = ext.empty((m, n), dtype, device=device)
        multiply_into(out, operand_of(doubled(x)), operand_of(w), dtype, None, tiles)
        return gated(out, *rest)

    draw = np.random.default_rng(m)
    x, w, residual, rows, columns = (draw.integers(-1, 2, size) for size in ((m, k), (n, k), (m, n), (m, 1), n))
    jitted = ext.jit(layer)
    found = jitted(*(ext.asarray(each, dtype, device=device) for each in (x, w, residual, rows, columns)))
    shared = (2 * x @ w.T).astype(dtype.dtype).astype("f8") * rows + columns
    np.testing.assert_array_equal(found[0].numpy(), (shared + residual).astype(dtype.dtype))
    np.testing.assert_array_equal(found[1].numpy(), np.maximum(shared, residual))
    return len(jitted.explain().splitlines())


@pytest.mark.parametrize(
    ("target", "tiles", "kernels"),
    [
        ("cpu", None, 1),
        ("hopper", MatmulSchedule(64, 64, 32, 4, 3), 1),
        ("hopper", MatmulSchedule(32, 64, 32, 4, 3, flipped=True), 1),
        ("opaque", MatmulSchedule(32, 32, 16, 2), 1),
        *((name, None, 2) for name in simulated.gpus()),
    ],
)
def test_a_matmul_takes_its_prologue_and_an_epilogue_with_two_results(target, tiles, kernels):
    assert check_epilogue(simulated.device(target), ext.float16, 70, 72, 40, tiles) <= kernels


@pytest.mark.filterwarnings("error")
def test_a_prologue_with_wide_inputs_fits_in_shared_memory():
    def layer(x, a, b, c):
        out, w = ext.empty((8, 40), ext.int32, device=x.device), narrowed(a, b, c)
        multiply_into(
            out, operand_of(x), operand_of(w), ext.int8, None, MatmulSchedule(16, 64, 512, 4, 3, flipped=True)
        )
        return out

    draw = np.random.default_rng(0)
    x, a, b, c = (draw.integers(-3, 4, (rows, 64), "i4") for rows in (8, 40, 40, 40))
    device, jitted = simulated.device("hopper"), ext.jit(layer)
    found = jitted(ext.asarray(x, ext.int8, device=device), *(ext.asarray(each, device=device) for each in (a, b, c)))
    np.testing.assert_array_equal(found.numpy(), x @ (a * b + c).T)
    assert len(jitted.explain().splitlines()) == 1


def test_an_epilogue_follows_the_sum_of_a_split_matmul():
    assert check_epilogue(ext.device("cpu"), ext.float32, 5, 9, 1100, MatmulSchedule(8, 16, span=1)) == 2


def test_an_epilogue_writes_in_place():
    def step(xp, total, x):
        total += x @ x.T
        product = x.T @ x
        product *= 2
        return total, product

    total, x = np.ones((9, 9), "f"), np.arange(45, dtype="f").reshape(9, 5)
    count, pairs = jitted_and_expected(step, ext.device("cpu"), total, x)
    assert count == 2 and all(np.array_equal(*pair) for pair in pairs)


def test_random_numbers_take_an_epilogue():
    key, x = ext.random.key(3), ext.ones((30, 70))
    jitted = ext.jit(lambda x: ext.nn.dropout(x, 0.5, key))
    assert jitted(x).tolist() == (2.0 * ~ext.random.bernoulli(key, 0.5, x.shape).numpy()).tolist()
    assert len(jitted.explain().splitlines()) == 1


@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_a_product_that_absorbs_its_fence_keeps_every_bit(dtype):
    engine = NdarrayEngine(ListingCompiler(Properties(intrinsics=frozenset({"exact_fma"}))))
    device = ext.Device("opencl", 0, DeviceInfo("exact_fma"), engine)  # a backend whose ops are all kernels
    x = np.array([0, -0.0, 0.1, -3, 1e-44, np.inf], dtype)
    jitted = ext.jit(lambda x: -(x * 3) / 7)
    assert jitted(ext.asarray(x, device=device)).numpy().tobytes() == (-(x * 3) / 7).tobytes()
    assert len(jitted.explain().splitlines()) == 1


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("dtype", ["f4", "c8"])
def test_a_stencil_reads_each_shifted_view_up_to_its_edges(target, dtype):
    def formula(xp, x, y):
        return [y * 2 + x[1:-1, 2:] - x[1:-1, :-2] + 3 * x[2:, 1:-1] - x[:-2, 1:-1] * y[0] + x[:-2, :-2][::-1]]

    x, y = (np.random.default_rng(0).integers(-9, 10, shape).astype(dtype) for shape in ((9, 77), (7, 75)))
    count, pairs = jitted_and_expected(formula, simulated.device(target), x, y)
    np.testing.assert_array_equal(*next(pairs))
    assert count == 1
