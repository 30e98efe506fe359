"""Reductions that fuse into block kernels, against NumPy; and what a trace costs in memory."""

import os
import random

import numpy as np
import pytest
from blocks import simulated

import ext
from ext import lang as kl
from ext.graph import block_source


def softmax(xp, x, axis=-1):
    e = xp.exp(x - xp.max(x, axis=axis, keepdims=True))
    return e / xp.sum(e, axis=axis, keepdims=True)


def layer_norm(xp, x, w):
    centred = x - xp.mean(x, axis=-1, keepdims=True)
    return centred / xp.sqrt(xp.mean(centred * centred, axis=-1, keepdims=True) + 1e-5) * w + w


def group_norm(xp, x, w):
    rows = xp.reshape(x, (x.shape[0], 2, -1))
    normal = (rows - xp.mean(rows, axis=2, keepdims=True)) / xp.std(rows, axis=2, keepdims=True)
    return xp.reshape(normal, x.shape) * w[:, None]


def distances(xp, x, y):
    return xp.sum((x[:, None, :] - y) ** 2, axis=2)


def cosine(xp, x, y):
    return xp.sum(x * y, axis=1) / xp.sqrt(xp.sum(x * x, axis=1) * xp.sum(y * y, axis=1))


def residual_norm(xp, x, y):
    total = x + y
    return total, total / xp.sqrt(xp.mean(total**2, axis=1, keepdims=True))


FORMULAS = {
    "softmax": (1, softmax, (3, 11, 700)),
    "softmax down short columns": (1, lambda xp, x: softmax(xp, x, 1), (5, 10, 600)),
    "softmax down long columns": (6, lambda xp, x: softmax(xp, x, 0), (300, 200)),
    "layer norm": (1, layer_norm, (37, 520), (520,)),
    "group norm": (1, group_norm, (5, 6, 40), (6,)),
    "cosine": (1, cosine, (50, 400), (50, 400)),
    "a residual that is kept": (1, residual_norm, (40, 96), (40, 96)),
    "distances": (1, distances, (70, 9), (90, 9)),
    "nearest neighbour": (1, lambda xp, x, y: xp.argmin(distances(xp, x, y), axis=1), (70, 9), (700, 9)),
    "kernel density": (1, lambda xp, x, y: xp.mean(xp.exp(-distances(xp, x, y)), axis=1), (70, 3), (300, 3)),
    "soft assignment": (1, lambda xp, x, y: softmax(xp, -distances(xp, x, y)), (300, 5), (12, 5)),
    "a small total": (1, lambda xp, x, s: x / xp.sum(xp.abs(x) * s), (7, 30), ()),
    "activations that branch": (1, lambda xp, x: softmax(xp, xp.sign(x) * xp.log1p(xp.abs(x)) // 0.25), (9, 70)),
    "a position in a transposition": (3, lambda xp, x: xp.argmax(x.T - xp.max(x)), (4, 6)),
    "a position among sums": (3, lambda xp, x: xp.argmax(xp.sum(x, axis=-1).T), (5, 7, 3)),
    "a mean of rows": (2, lambda xp, x: xp.mean(xp.log(xp.sum(softmax(xp, x) ** 2, axis=1))), (90, 300)),
}


def flat(result):
    return result if isinstance(result, tuple) else (result,)


@pytest.mark.parametrize("target", ["cpu", *simulated.gpus(), pytest.param("webgpu", marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", FORMULAS)
def test_a_formula_fuses_and_gives_numpys_result(name, target):
    kernels, formula, *shapes = FORMULAS[name]
    jitted, device = ext.jit(lambda *args: formula(ext, *args)), simulated.device(target)
    for seed in range(2):
        arrays = [np.random.default_rng([seed, k]).standard_normal(shape, "f") for k, shape in enumerate(shapes)]
        found = jitted(*(ext.asarray(each, device=device) for each in arrays))
        for ours, theirs in zip(flat(found), flat(formula(np, *(each.astype("f8") for each in arrays))), strict=True):
            np.testing.assert_allclose(ours.numpy(), theirs, rtol=1e-4, atol=1e-5)
    assert target != "cpu" or len(jitted.explain().splitlines()) <= kernels, jitted.explain()


def test_explain_says_why_a_kernel_ends():
    jitted = ext.jit(lambda x: softmax(ext, x, 0))
    assert "(ends here: its reduced axis is not contiguous)" in jitted.explain(ext.ones((300, 200)))


def test_a_fused_kernel_over_a_limit_gives_a_warning_and_the_same_result(monkeypatch):
    def refuse(self):
        raise ext.errors.ResourceLimit("too much shared memory")

    monkeypatch.setattr(block_source.Writer, "launch", refuse)
    x = np.random.default_rng(0).standard_normal((30, 200), "f")
    with pytest.warns(UserWarning, match="only elementwise chains .*: too much shared memory"):
        found = ext.jit(lambda x: softmax(ext, x))(ext.asarray(x))
    np.testing.assert_allclose(found.numpy(), softmax(np, x), rtol=1e-5)


@pytest.mark.parametrize("target", simulated.gpus() or ["cpu"])
def test_a_batch_norm_stores_neither_the_centred_tensor_nor_its_square(target):
    def batch_norm(xp, x):
        centred = x - xp.mean(x, axis=0)
        return centred / xp.sqrt(xp.mean(centred * centred, axis=0) + 1e-5)

    x, jitted = np.random.default_rng(0).standard_normal((300, 64), "f") + 5, ext.jit(lambda x: batch_norm(ext, x))
    found = jitted(ext.asarray(x, device=simulated.device(target)))
    np.testing.assert_allclose(found.numpy(), batch_norm(np, x.astype("f8")), atol=1e-4)
    assert sum(slot.nbytes == x.nbytes for step in jitted._latest.program.steps for slot in step.writes) == 1


def test_a_value_is_stored_if_its_input_changes_before_its_last_reader():
    def formula(xp, x):
        shifted = x - 1
        total = xp.sum(shifted, axis=0)
        x[...] = total
        return shifted * x

    x = np.random.default_rng(0).integers(9, size=(300, 64), dtype="i4")
    found = ext.jit(lambda x: formula(ext, x))(ext.asarray(x))
    np.testing.assert_array_equal(found.numpy(), formula(np, x))


def test_narrow_floats_round_after_each_op_and_nan_spreads():
    x = np.random.default_rng(0).standard_normal((9, 100)).astype("f2")
    x[3, 7], x[4, 1] = np.nan, np.inf

    def formula(x):
        shifted = x + 512 - ext.max(x, axis=1, keepdims=True) - 512
        return shifted, ext.argmax(shifted, axis=1), ext.all(shifted < 0.1, axis=1)

    for ours, theirs in zip(ext.jit(formula)(ext.asarray(x)), formula(ext.asarray(x))):
        np.testing.assert_array_equal(ours.numpy(), theirs.numpy(), strict=True)


def random_program(xp, seed, *tensors):
    """Reductions, broadcasts and views on small integers, whose results are exact."""
    rng, pool = random.Random(seed), list(tensors)
    for _ in range(9):
        a, b = rng.choice(pool[-2:]), rng.choice(pool)
        axes = tuple(rng.sample(range(3), rng.choice([1, 1, 1, 2])))
        match rng.randrange(8):
            case 0 | 1:
                pool.append(b - rng.choice([xp.sum, xp.max, xp.min])(a % 7, axis=axes, keepdims=True))
            case 2:
                pool.append(rng.choice([xp.argmax, xp.argmin])(a, axis=axes[0], keepdims=True) + b)
            case 3:
                pool.append(xp.sum(a % 5 * (b % 3), axis=axes, keepdims=True))
            case 4:
                pool.append(xp.where(rng.choice([xp.any, xp.all])(a > 2, axis=axes, keepdims=True), a, b))
            case 5:
                pool.append(xp.permute_dims(a, (0, 2, 1)) + rng.choice([b, b[:, ::-1], b[:1]]))
            case 6:
                rows = xp.reshape(a + tensors[0], rng.choice([(-1, 12), (8, -1), (-1, 4)]))
                pool.append(xp.reshape(rows - xp.max(rows, axis=1, keepdims=True), tensors[0].shape))
            case 7:
                full = a + tensors[0]
                pool.append(xp.sum(abs(full[:, :, None, :] - tensors[1][:, None]), axis=3))
    return rng.choice(pool), pool[-1]


@pytest.mark.parametrize("seed", range(int(os.environ.get("EXT_RANDOM_PROGRAMS", 12))))
@pytest.mark.slow
def test_a_random_program_gives_numpys_result(seed):
    data = np.random.default_rng(seed).integers(-9, 9, (2, 4, 6, 6))
    found = ext.jit(lambda *tensors: random_program(ext, seed, *tensors))(*map(ext.asarray, data))
    for ours, theirs in zip(found, random_program(np, seed, *data)):
        np.testing.assert_array_equal(ours.numpy(), theirs, strict=True)


def test_a_broadcast_is_not_stored_even_by_the_first_call(monkeypatch):
    x, sizes = ext.ones((500, 16)), []
    allocate = x.device.engine.allocate
    monkeypatch.setattr(x.device.engine, "allocate", lambda nbytes: sizes.append(nbytes) or allocate(nbytes))
    assert ext.jit(lambda x: ext.argmin(distances(ext, x, x), axis=1))(x).numpy().tolist() == [0] * 500
    assert 500 * 8 in sizes and sum(sizes) < 500 * 500


def test_a_matmul_after_a_library_call_reaches_the_first_result():
    def formula(xp, x):
        return xp.maximum((product := xp.real(xp.fft.fft(x)) @ x.mT) @ x, 0), product

    x = np.random.default_rng(0).standard_normal((8, 16), "f")
    for ours, theirs in zip(ext.jit(lambda x: formula(ext, x))(ext.asarray(x)), formula(np, x)):
        np.testing.assert_allclose(ours.numpy(), theirs, rtol=1e-3, atol=1e-3)


def test_temporaries_of_different_sizes_share_memory():
    @ext.jit
    def grown(row):
        rows = row
        for _ in range(60):
            rows = ext.concat([rows, row])
        return ext.sum(rows)

    row = ext.ones((1, 1024))
    before = row.device.engine.bytes_in_use()
    assert [grown(row).item() for _ in range(2)] == [61 * 1024] * 2
    assert row.device.engine.bytes_in_use() - before <= 4 * 64 * 4096


def test_small_updates_share_a_launch():
    @ext.jit
    def step(weights, gradients):
        for w, g in zip(weights, gradients):
            w -= 0.5 * g
        weights[1][...] = weights[0][:2] * 2

    device = simulated.device((*simulated.gpus(), "vulkan")[0])
    weights, gradients = ([ext.full(n, value, device=device) for n in (5, 2, 700, 1)] for value in (4.0, 1.0))
    for _ in range(2):
        step(weights, gradients)
    assert [set(w.numpy().tolist()) for w in weights] == [{3}, {6}, {3}, {3}]
    assert len(step.explain().splitlines()) == 2


def test_a_write_is_made_before_an_exception_or_a_view_of_the_memory_sees_it():
    x = ext.zeros(3)
    alias = np.from_dlpack(x)

    def fails(x):
        x += 1
        raise KeyError

    with pytest.raises(KeyError):
        ext.jit(fails)(x)
    assert alias.tolist() == [1] * 3

    def peeks(x):
        x += 1
        return x * float(alias[0])

    jitted = ext.jit(peeks)
    assert [jitted(x).numpy()[0] for _ in range(2)] == [4, 9]


@pytest.mark.filterwarnings("ignore:jit")
@pytest.mark.parametrize("owner", ["numpy", "torch", "local"])
def test_lent_memory_is_read_before_its_owner_changes_it(owner):
    outside = pytest.importorskip("torch").ones(3) if owner == "torch" else np.ones(3, "f")

    def change(array):
        array += 10

    def doubled(x):
        array = np.ones(3, "f") if owner == "local" else outside
        result = (ext.from_dlpack(array) if owner == "local" else x) * 2
        change(array)
        return result

    assert ext.jit(doubled)(ext.from_dlpack(outside)).numpy().tolist() == [2] * 3


def test_a_long_sum_over_an_outer_product_is_accurate():
    x = ext.full((4, 1 << 18), 0.1)
    found = ext.jit(lambda x: ext.sum(x[:, None] * x, axis=-1))(x)
    np.testing.assert_allclose(found.numpy(), float(np.float32(0.1) ** 2) * (1 << 18), rtol=1e-5)


def test_a_tuners_trials_do_not_undo_a_write_that_waits(tmp_path, monkeypatch):
    monkeypatch.setenv("EXT_CACHE_DIR", str(tmp_path))

    @kl.autotune({"way": 1}, {"way": 2})
    def add(out, x, *, way):
        out += 1
        out += x

    def step(out, x):
        out *= 10
        add(out, x * 2)

    ext.jit(step)(out := ext.ones(4), ext.ones(4))
    assert out.numpy().tolist() == [13] * 4


def test_the_result_of_one_trace_is_an_ordinary_tensor_in_another():
    x = ext.ones((4, 6))
    empty, tripled = ext.jit(lambda x: (ext.empty((4, 6)), x * 3, ext.fft.rfft(x)))(x)[:2]

    def use(x):
        empty[...] = x + tripled
        assert tripled._storage.flush is None  # or another thread that read it would run this trace's steps
        return ext.real(ext.fft.rfft(empty))

    assert ext.jit(use)(x).numpy()[:, 0].tolist() == [24] * 4


def test_an_elementwise_function_keeps_what_it_captured_when_it_was_called():
    scale = 2.0

    @kl.elementwise
    def scaled(x):
        return x * scale

    def twice(x):
        nonlocal scale
        first = scaled(x)
        scale = 3.0
        return first, scaled(x[:1])

    assert [each.numpy()[0] for each in ext.jit(twice)(ext.ones(2))] == [2, 3]
