"""Gathers, concatenation, recomputation and library calls in the graph, against NumPy and eager calls."""

import numpy as np
import pytest
from blocks import simulated

import ext
from ext.errors import OutOfBounds
from ext.graph import in_place, kernel_selection, padding
from ext.testing import assert_close


def centred(xp, x):
    return x - xp.mean(x, axis=-1, keepdims=True)


def rotated(xp, x, y):
    return x * y + xp.concat([-x[..., 10:], x[..., :10]], axis=-1) * y[0]


def quantised(xp, x, codes):
    return xp.take(codes, xp.argmin(xp.sum((x[:, None] - codes) ** 2, axis=2), axis=1), axis=0)


# The most kernels, the function, and each argument's shape. A pair is the range and the shape of some indices.
FORMULAS = {
    "rows, then a chain": (1, lambda xp, w, i, p: xp.tanh(w[i] + p), (50, 24), [50, (3, 7)], (7, 24)),
    "two gathers": (1, lambda xp, w, i, j: w[i] * w[j] + 1, (50, 24), [50, (70,)], [50, (70,)]),
    "rows, then a norm": (1, lambda xp, w, i, p: centred(xp, w[i] + p), (50, 600), [50, (3, 7)], (7, 600)),
    "a bag of rows": (1, lambda xp, w, i: xp.sum(w[i], axis=1), (50, 24), [50, (30, 5)]),
    "scores of pairs": (1, lambda xp, w, i, j: xp.sum(w[i] * w[j], axis=1), (50, 40), [50, (70,)], [50, (70,)]),
    "columns": (1, lambda xp, w, i: centred(xp, xp.take(w, i, axis=1)), (9, 50), [50, (30,)]),
    "along an axis": (1, lambda xp, w, i: centred(xp, xp.take_along_axis(w, i, axis=1)), (9, 50), [50, (9, 30)]),
    "a computed table": (2, lambda xp, w, i: xp.max(xp.exp(w)[i], axis=1), (50, 24), [50, (30,)]),
    "the nearest code": (1, quantised, (70, 6), (40, 6)),
    "halves that change places": (1, rotated, (3, 5, 20), (3, 5, 20)),
    "unequal parts": (2, lambda xp, x, y: xp.exp(xp.concat([x * 2, y], axis=1)) + 1, (5, 7), (5, 11)),
    "a stack": (1, lambda xp, x, y: xp.stack([x - y, x * y], axis=-1) ** 2, (5, 7), (5, 7)),
    "a slice across parts": (2, lambda xp, x, y: xp.concat([x + 1, y * 2])[2:-1] * 3, (5, 7), (4, 7)),
    "parts that are transposed": (3, lambda xp, x, y: xp.concat([x, y]).T[::-1] * 3, (5, 7), (4, 7)),
    "a sum over a stencil": (2, lambda xp, x: xp.mean(xp.abs(x[1:, :-1] - x[:-1, 1:])), (300, 257)),
    "extremes of planes": (3, lambda xp, x: xp.max(x[:, 1:, 1:] * x[:, :-1, :-1], axis=(1, 2)), (3, 200, 130)),
    "two readers of one tensor": (1, lambda xp, x: (xp.exp(x), xp.sin(x)), (5, 7)),
}


def drawn(shape, rng):
    return rng.integers(-shape[0], *shape) if isinstance(shape, list) else rng.standard_normal(shape, "f")


@pytest.mark.parametrize("target", ["cpu", *simulated.gpus(), pytest.param("webgpu", marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", FORMULAS)
def test_a_formula_fuses_and_gives_numpys_result(name, target):
    kernels, formula, *shapes = FORMULAS[name]
    jitted, device = ext.jit(lambda *args: formula(ext, *args)), simulated.device(target)
    for rng in map(np.random.default_rng, range(3)):
        arrays = [drawn(shape, rng) for shape in shapes]
        found = jitted(*(ext.asarray(x.astype("i4") if x.dtype.kind == "i" else x, device=device) for x in arrays))
        found = [each.numpy() for each in found] if isinstance(found, tuple) else found.numpy()
        np.testing.assert_allclose(found, formula(np, *arrays), rtol=1e-4, atol=1e-5)
    assert target != "cpu" or len(jitted.explain().splitlines()) <= kernels, jitted.explain()


@pytest.mark.parametrize("name", ["rows, then a chain", "rows, then a norm", "a bag of rows"])
@pytest.mark.parametrize("target", ["cpu", *simulated.gpus()])
def test_a_fused_gather_reports_a_bad_index(name, target):
    _, formula, *shapes = FORMULAS[name]
    jitted, rng = ext.jit(lambda *args: formula(ext, *args)), np.random.default_rng(0)
    table, index, *rest = (ext.asarray(drawn(shape, rng), device=simulated.device(target)) for shape in shapes)
    jitted(table, index, *rest).numpy()
    index[2, 3] = -51
    with pytest.raises(OutOfBounds, match="index -51 is outside an axis of length 50"):
        jitted(table, index, *rest).numpy()


def test_a_gpu_fuses_a_plain_gather_with_the_ops_around_it():
    table, index = np.arange(50, dtype="f"), np.arange(-20, 40, dtype="i4")
    jitted = ext.jit(lambda w, i: w[i + 1] * 2)
    own = [ext.asarray(each, device=simulated.device("vulkan")) for each in (table, index)]
    assert jitted(*own).tolist() == (table[index + 1] * 2).tolist() and len(jitted.explain().splitlines()) == 1
    own[1][7] = 49
    with pytest.raises(OutOfBounds, match="index 50 is outside"):
        jitted(*own).numpy()


def peak_bytes(monkeypatch, function, *args):
    engine, seen = ext.device().engine, []
    before, allocate = engine.bytes_in_use(), engine.allocate
    with monkeypatch.context() as patch:
        patch.setattr(engine, "allocate", lambda n: (allocate(n), seen.append(engine.bytes_in_use()))[0])
        result = function(*args)
    return result, max(seen) - before


def test_large_results_overwrite_the_inputs_that_they_outlive(monkeypatch):
    def loss(w, x, labels):
        return ext.nn.cross_entropy(x @ w.T, labels)

    def twice(x):
        first = ext.cumulative_sum(x, axis=0)
        second = ext.cumulative_sum(first * 2, axis=0)
        return ext.cumulative_sum(second + second[::-1], axis=1)[:, -1] + first[:, 0]

    monkeypatch.setattr(in_place, "_MIN_BYTES", 1 << 20)
    draw = np.random.default_rng(0)
    w, x = (ext.asarray(draw.standard_normal((n, 8), np.float32)) for n in (2048, 512))
    arguments = w, x, ext.asarray(draw.integers(2048, size=512))
    found, peak = peak_bytes(monkeypatch, ext.jit(ext.grad(loss)), *arguments)
    assert_close(found, ext.grad(loss)(*arguments), atol=1e-6)
    assert peak < 1.5 * 512 * 2048 * 4
    square = ext.asarray(draw.integers(3, size=(600, 600), dtype="i4"))  # both of its inputs must survive
    assert ext.jit(twice)(square).tolist() == twice(square).tolist()


def test_a_norm_by_channels_is_the_epilogue_of_a_convolution():
    def layers(x, w, mean, scale):
        return ext.nn.conv2d(ext.nn.relu((ext.nn.conv2d(x, w) - mean[:, None, None]) * scale[:, None, None]), w)

    draw = np.random.default_rng(0)
    x, w, mean, scale = (draw.standard_normal(n, np.float32) for n in ((2, 9, 7, 16), (16, 16, 1, 1), 16, 16))
    jitted, given = ext.jit(layers), map(ext.asarray, (w, mean, scale))
    expected = np.maximum((x @ w[..., 0, 0].T - mean) * scale, 0) @ w[..., 0, 0].T
    assert_close(jitted(ext.asarray(x).transpose(0, 3, 1, 2), *given), expected.transpose(0, 3, 1, 2), atol=1e-4)
    assert "correlate, subtract, multiply" in jitted.explain()


@pytest.mark.parametrize("target", ["cpu", "hopper"])
def test_the_nearest_point_is_the_first_of_equals_or_the_first_nan(target):
    draw, device = np.random.default_rng(0), simulated.device(target)
    x, y = (draw.integers(3, size=(n, 3)).astype(np.float32) for n in (9, 700))
    jitted = ext.jit(lambda x, y: ext.argmin(ext.sum((x[:, None] - y) ** 2, axis=-1), axis=1))
    for spoilt in ([], [600, 650]):
        y[spoilt] = np.nan
        found = jitted(*(ext.asarray(each, device=device) for each in (x, y)))
        assert found.tolist() == np.argmin(((x[:, None] - y) ** 2).sum(axis=-1), axis=1).tolist()


def test_odd_rows_of_a_product_are_padded_for_every_user(monkeypatch, words=257):
    def loss(w, x, labels):
        logits = ext.tanh(x @ w.T)
        return ext.nn.cross_entropy(logits, labels) + ext.mean(logits[1:, 2:]) + ext.sum(ext.max(logits, axis=1))

    monkeypatch.setattr(padding, "_KINDS", ("cpu",))
    monkeypatch.setattr(kernel_selection, "_SMALL_MATMUL", 0)
    draw = np.random.default_rng(0)
    w, x = (ext.asarray(draw.standard_normal((n, 8), np.float32) / 4) for n in (words, 300))
    arguments, jitted = (w, x, ext.asarray(draw.integers(words, size=300))), ext.jit(ext.value_and_grad(loss, (0, 1)))
    for _ in range(2):
        for found, expected in zip(jitted(*arguments)[1], ext.grad(loss, (0, 1))(*arguments)):
            assert_close(found, expected, atol=1e-4)
    assert any(288 in x.strides for step in jitted._latest.program.steps for x in step.layouts)


def test_a_backward_pass_computes_cheap_values_again(monkeypatch):
    def loss(weights, x):
        for w in weights:
            x = x @ w
            x = ext.sin(ext.tanh(x) * ext.exp(-x * x))
        return ext.sum(x)

    rng = np.random.default_rng(0)
    x, *weights = (ext.asarray(rng.standard_normal((n, 32), "f") / 4) for n in (4096, *[32] * 8))
    found, peak = peak_bytes(monkeypatch, ext.jit(ext.grad(loss)), weights, x)
    for ours, theirs in zip(found, ext.grad(loss)(weights, x)):
        assert_close(ours, theirs, rtol=1e-3, atol=1e-3)
    assert peak <= (8 + 5) * 4096 * 32 * 4  # one tensor for each layer, where the rules keep five


def test_a_value_is_not_recomputed_from_a_tensor_that_has_been_written():
    def gradient(x, shift):
        value, pullback = ext.vjp(lambda x: ext.sum(ext.exp(x + shift)), x)
        shift += 1
        return pullback(ext.ones_like(value))[0]

    assert_close(ext.jit(gradient)(ext.zeros(1 << 15), ext.zeros(1 << 15)), ext.ones(1 << 15))


@pytest.mark.parametrize("target", ["cpu", *simulated.gpus()])
def test_library_calls_and_kernels_are_one_recording(target, monkeypatch):
    def formula(xp, x, w):
        hidden = xp.tanh(x @ w) @ w.T
        return hidden.T @ xp.cos(hidden), hidden

    rng, device, recordings = np.random.default_rng(0), simulated.device(target), []
    record = device.engine.record
    monkeypatch.setattr(device.engine, "record", lambda *args: recordings.append(args) or record(*args))
    jitted, data = ext.jit(lambda x, w: formula(ext, x, w)), rng.standard_normal((600, 1100), "f")
    rows, kept = ext.asarray(data, device=device), []
    for start in (0, 100, 100, 300, 0):  # the results stay alive, so each call's lie elsewhere
        w = rng.standard_normal((1100, 1050), "f") / 32
        kept.append((jitted(rows[start : start + 300], ext.asarray(w, device=device)), data[start : start + 300], w))
    for found, x, w in kept:
        for ours, theirs in zip(found, formula(np, x, w)):
            np.testing.assert_allclose(ours.numpy(), theirs, rtol=1e-3, atol=2e-3)
    assert target not in ("cpu", "cuda") or (len(recordings) == 1 and "call on" in jitted.explain())
