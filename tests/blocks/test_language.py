"""What block kernels mean, against NumPy itself, and what they refuse."""

import math
import re

import numpy as np
import pytest
from blocks import simulated

import ext
from ext import lang as kl
from ext.errors import AssertionFailed, CompileError, DataRace, ShapeError

X = np.random.default_rng(0).integers(-4, 5, (5, 6, 7)).astype("f")
IDS = np.array([3, 0, 3, 4], "i")


def kernel(body, parameters="x: kl.In, ids: kl.In, out: kl.InOut"):
    return kl.block(f"def probe({parameters}):" + "".join(f"\n    {line}" for line in body.split("\n")))


def run(body, shape, device="ndarray", x=X, dtype="f"):
    device = simulated.device(device)
    out = ext.asarray(np.zeros(shape, dtype), device=device)
    kernel(body).launch(ext.asarray(x, device=device), ext.asarray(IDS, device=device), out)
    return out.numpy()


@pytest.fixture(params=["ndarray", "cpu", "opaque"])
def target(request):
    return request.param


@kl.func
def leaky(x, slope):
    if x > 0:
        return min(x, 3)
    return math.floor(x * slope) if x > -4 else 9


@pytest.mark.parametrize(
    "expression",
    [
        "x[1]",
        "x[..., 2]",
        "x[2, 1:-1, ::3]",
        "x[None, 0, :, None, 5:99]",
        "x[ids[:], 2]",
        "x[1, :, ids[:]]",
        "x[:, ids[:], 1]",
        "x[ids[:][:, None], 0, ids[:]]",
        "x[:].transpose(1, 2, 0).sum((0, 2), keepdims=True)",
        "x[0].T[2] + x[1][-1, 3]",
        "x[0].max() - x[1].min(0) * x[2].argmax(0)",
        "x[0, :, :1] * x[1] / 2",
        "x[0] @ x[1].T @ x[2]",
        "x[0] @ x[1, 0] + x[2, :, 0] @ x[3, :, :6]",
        "x[:] @ x[0].T",
        "x[0, :1] @ x[1].T",
        "(x[0] > 2).any(1) ^ (x[1] > -4).all(1)",
        "abs(x[0]).mean(0) + (x[0] > 0).cumsum(0)[5]",
        "x[0].astype(ext.int8) @ x[1].astype(ext.int8).T // 3",
        "x[0, :, 3:3].sum(1)",
    ],
)
def test_an_expression_is_numpys(expression, target):
    expected = np.asarray(eval(expression, {"x": X, "ids": IDS, "ext": ext}), "f")
    np.testing.assert_allclose(run(f"out[...] = {expression}", expected.shape, target), expected, rtol=1e-6)


def test_a_function_of_numbers_applies_to_each_element(target):
    expected = np.vectorize(leaky.function)(X[0], 0.5)
    np.testing.assert_array_equal(run("out[:] = leaky(x[0], 0.5)", (6, 7), target), expected)


def test_numbers_follow_the_kernel_language(target):
    body = "i = x[0].astype(ext.int32)\nout[0] = i // 0 + (i / 2).astype(ext.int32)\n"
    body += "out[1] = (x[0] * 1e9).astype(ext.int8)"
    np.testing.assert_array_equal(
        run(body, (2, 6, 7), target, dtype="i"), [np.trunc(X[0] / 2), np.clip(X[0] * 1e9, -128, 127)]
    )


def test_control_flow_carries_tiles(target):
    body = """total, swapped = 0.0, x[4]
for i in range(4):
    if x[i, 0, 0] > 3:
        continue
    total, swapped = swapped + x[i], total
while total.max() < 40:
    total = abs(total) * 2
for c in kl.tiles(7, size=2):
    if c.start == 4:
        break
    out[:, c] = x[0, :, c]
out[:] += total - swapped"""
    total, swapped = 0.0, X[4]
    for i in (i for i in range(4) if X[i, 0, 0] <= 3):
        total, swapped = swapped + X[i], total
    while total.max() < 40:
        total = abs(total) * 2
    np.testing.assert_array_equal(run(body, (6, 7), target), total - swapped + X[0] * (np.arange(7) < 4))


@pytest.mark.parametrize("device", ["cpu", "opaque"])
@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("out[:] = x[:]\nout[:] = out[:] - out[:].max(1)[:, None]", lambda x: x - x.max(1)[:, None]),
        (
            "for m in kl.grid(kl.tiles(3)):\n    out[m, :] = x[m, :] + kl.arange(x.shape[1])",
            lambda x: x + np.arange(70_000),
        ),
        (
            "t = kl.zeros(x.shape[1])\nfor i in range(3):\n    t += x[i] - x[i].min()\n    out[i] = t",
            lambda x: (x - x.min(1)[:, None]).cumsum(0),
        ),
        ("out[:] = x[:]\nold = out[0]\nout[0] = out[1]\nout[1] = old", lambda x: x[[1, 0, 2]]),
    ],
)
def test_a_long_axis_is_looped_over(body, expected, device):
    x = np.random.default_rng(0).integers(-99, 99, (3, 70_000)).astype("f")
    np.testing.assert_array_equal(run(body, x.shape, device, x), expected(x))


@pytest.mark.parametrize("device", ["cpu", "hopper", "webgpu"])
def test_a_product_takes_whole_axes_of_512(device):
    x = np.random.default_rng(0).integers(-2, 3, (512, 512)).astype("f2")
    body = "for m in kl.grid(kl.tiles(16)):\n    out[m, :] = x[m, :] @ x[:, :]"
    np.testing.assert_array_equal(run(body, (16, 512), device, x), x[:16].astype("f") @ x.astype("f"))


def test_padding_can_be_meant(target):
    body = "for m in kl.grid(kl.tiles(-2, 9)):\n"
    body += "    kl.store(out, m.index + 1, kl.load(x, (0, 0, m), 50) + kl.load(x, (0, 9, m), m.index))"
    expected = np.array([50, *X[0, 0], 50]) + np.arange(-1, 8)
    np.testing.assert_array_equal(run(body, 9, target), expected)


def test_random_numbers_are_those_of_ext_random(target):
    device = simulated.device(target)
    key, out = ext.random.key(3, device=device), ext.empty((2, 300), device=device)
    body = "for m in kl.grid(kl.tiles(300)):\n"
    body += "    out[0, m], out[1, m] = kl.uniform(key, m.index), kl.normal(key, m.index)"
    kernel(body, "key: kl.In, out: kl.Out").launch(key, out)
    np.testing.assert_allclose(
        out.numpy(), [f(key, 300).numpy() for f in (ext.random.uniform, ext.random.normal)], atol=1e-5
    )


def test_on_ndarray_the_body_is_python(capsys, monkeypatch):
    seen = []
    monkeypatch.setattr(
        "sys.breakpointhook", lambda: seen.append(np.asarray(__import__("sys")._getframe(1).f_locals["t"]))
    )
    body = "for m in kl.grid(kl.tiles(5, size=3)):\n    t = x[m, 0, 0]\n    breakpoint()\n"
    body += "    print(m, np.asarray(t).tolist())\n"
    with pytest.raises(AssertionFailed, match=r"(?s)rows from 3.*assert m.start"):
        run(body + "    assert m.start == 0, f'rows from {m.start}'\n    out[m] = t", 5)
    np.testing.assert_array_equal(np.concatenate(seen), X[:, 0, 0])
    assert capsys.readouterr().out.splitlines()[1] == f"piece(3, 5) {X[3:, 0, 0].tolist()}"


def test_compiled_code_prints_and_asserts_under_debugging(capsys, monkeypatch):
    monkeypatch.setattr(ext.debug, "level", 1)
    with pytest.raises(AssertionFailed, match="too small"):
        run("print(x[0].sum(), x[0])\nassert (x[0] > 0).all(), 'too small'\nout[0] = 1", 1, "cpu")
    assert f"{X[0].sum()} <a tile of float32[6, 7]>" in capsys.readouterr().out


def test_blocks_that_race_are_reported():
    with pytest.raises(DataRace, match=r"(?s)block 0 .*block 1 .*out\[0\] \+="):
        run("for m in kl.grid(kl.tiles(5, size=3)):\n    out[0] += x[m, 0, 0].sum()", 1)


GRID = "for m, n in kl.grid(kl.tiles(5), kl.tiles(6)):\n    "


@pytest.mark.parametrize(
    ("body", "error", "message"),
    [
        (GRID + "out[m, n] = x[m, n, 0].T", CompileError, "a piece only matches itself"),
        (GRID + "out[m, n] = x[n, m, 0].T", ShapeError, "the piece n runs from 0 to 6, and axis 0 of x has 5"),
        ("out[:] = x[0]", ShapeError, r"\[6, 7\] and \[5, 6\]"),
        ("out[:] = x[0] @ x[0]", ShapeError, "cannot be multiplied"),
        ("out[0, 0] = (kl.zeros((2, 513)) @ kl.zeros((513, 2))).sum()", CompileError, "up to 512"),
        (GRID + "if x[m, n, 0] > 0: pass", CompileError, "kl.where"),
        (GRID + "t = max(x[m, n, 0], 0)", CompileError, "max cannot be called"),
        (GRID + "t = x[m, n, 0]; t[0] = 1", CompileError, "cannot assign"),
        (GRID + "x[m, n, 0] = 1", CompileError, "cannot be written"),
        (GRID + "t = x[x[m, 0, 0] > 0]", CompileError, "must be an integer"),
        (GRID + "t = x[0, 0, 0, 0]", CompileError, "has 3 axes"),
        (GRID + "t = x[m].sum(3)", CompileError, "outside a tile of 3"),
        (GRID + "t = kl.zeros(ids[0])", CompileError, "known at launch"),
        (GRID + "kl.barrier()", CompileError, "no meaning in a block kernel"),
        (GRID + "t = kl.local(4, ext.int32)", CompileError, "thread kernels"),
        ("t = 0\n" + GRID + "t += 1", CompileError, "share no variables"),
        ("t = 0.0\nfor k in kl.tiles(5):\n    t = x[k, 0, 0]\nout[0, 0] = t.sum()", CompileError, "cannot outlast"),
        (GRID + "out[m, n] = 1\nout[0, 0] = 2", CompileError, "outside the kl.grid"),
        (GRID + "pass\nfor i in kl.grid(range(2)): pass", CompileError, "one kl.grid"),
        ("for i in kl.tiles(5, size=0): pass", CompileError, "from 1 to"),
        ("t = kl.reduce(lambda a, b: a[0], (x[0],), 0)", CompileError, "must return a tuple of 1"),
    ],
)
@pytest.mark.parametrize("device", ["ndarray", "cpu"])
def test_a_mistake_is_refused_with_its_line(body, error, message, device):
    with pytest.raises(error, match=f"(?s){message}.*{re.escape(body.splitlines()[-1].strip())}"):
        run(body, (5, 6), device)


def test_a_read_before_the_grid_of_what_it_writes_is_refused():
    with pytest.raises(CompileError, match=r"(?s)before the kl.grid.*t = out"):
        run(f"t = out[0, 0]\n{GRID}out[m, n] = t", (5, 6))


def test_tiles_belong_to_block_kernels():
    with pytest.raises(CompileError, match=r"@kl\.block"):
        kl.kernel("def f(out: kl.Out):\n    out[0] = kl.zeros(4)").launch(ext.zeros(1), threads=1)


def test_the_interpreter_counts_no_steps_across_calls(monkeypatch):
    from ext.lang.frontend import expressions

    @kl.func
    def larger(a, b):
        return (kl.maximum(a[0], b[0]),)

    @kl.block
    def maxima(x: kl.In, out: kl.Out):
        for m in kl.grid(range(x.shape[0])):
            out[m] = kl.reduce(larger, (x[m, :],), 0)[0]

    monkeypatch.setattr(expressions, "MAX_STEPS", 1000)
    x = np.random.default_rng(0).standard_normal((100, 8), "f")
    maxima.launch(ext.asarray(x, device="ndarray"), out := ext.empty(100, device="ndarray"))
    np.testing.assert_array_equal(out.numpy(), x.max(1))
