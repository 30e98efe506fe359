"""`grad(jit(f))`, against the same gradient without `jit`."""

import numpy as np
import pytest
from graph.test_jit import counted, tensor

import ext
from ext import errors, nn
from ext.testing import assert_close


def normal(seed, *shape):
    return ext.asarray(np.random.default_rng(seed).standard_normal(shape, np.float32))


def layer(x, w, ids):
    h = ext.tanh(x[ids] @ w["up"]) * ext.asarray([1.0, 2, 3, 4, 5])
    return h / ext.sqrt(ext.mean(h * h, axis=-1, keepdims=True) + w["eps"])


def test_both_passes_are_replayed():
    jitted, runs = counted(layer)
    for seed in range(3):
        x, w = normal(seed, 9, 5), {"up": normal(seed + 9, 5, 5), "eps": 0.5}
        ids = ext.asarray([seed, 2, 2, 4])

        def loss(f):
            return lambda x, w: ext.sum(ext.sin(f(f(x[1:] * 2, w, ids), w, ids % 4)))  # noqa: B023

        found, expected = (ext.grad(loss(f), (0, 1))(x, w) for f in (jitted, layer))
        assert_close(found[0], expected[0], atol=1e-5)
        assert_close(found[1]["up"], expected[1]["up"], atol=1e-5)
    assert len(runs) == 2 and "backward:\nkernel" in jitted.explain()


def test_a_captured_leaf_gets_its_gradient():
    w = tensor(1, 2).track()
    jitted, runs = counted(lambda x: ext.sum(x * w * w))
    assert [ext.gradients(jitted(tensor(n, 1)))[w].tolist() for n in (1, 2, 3)] == [[2, 4], [4, 4], [6, 4]]
    assert len(runs) == 1


def test_arguments_that_are_views_of_one_tensor_add_their_gradients():
    jitted, runs = counted(lambda a, b: a * ext.exp(b))
    for n in (1, 2, 3):
        found = ext.grad(lambda x: ext.sum(jitted(x[:2], x[1:])))(tensor(n, 0, 0))
        assert found.tolist() == [1, n + 1, 0]
    assert len(runs) == 1


def test_a_result_with_no_gradient_adds_no_nan():
    jitted, runs = counted(lambda x: (ext.sum(x * 3), ext.sqrt(x)))
    for _ in range(5):
        assert ext.grad(jitted, has_aux=True)(tensor(0, 4))[0].tolist() == [3, 3]
    assert len(runs) == 3
    assert ext.grad(lambda x: jitted(x)[0] + ext.sum(jitted(x)[1]))(tensor(1, 4)).tolist() == [3.5, 3.25]


def test_higher_derivatives_and_transforms_of_the_gradient():
    cube = ext.jit(lambda x: ext.sum(x * x * x))
    assert [ext.grad(lambda x: ext.sum(ext.grad(cube)(x)))(tensor(n)).item() for n in (1, 2, 3)] == [6, 12, 18]
    _, pullback = ext.vjp(cube, tensor(2))
    assert ext.vmap(pullback)(tensor(1, 2))[0].tolist() == [[12], [24]]
    assert [pullback(ext.asarray(n, dtype=ext.float32))[0].item() for n in (1, 2)] == [12, 24]


def test_a_write_before_the_backward_pass_gives_the_eager_gradient_or_an_error():
    grow, scale = ext.jit(lambda x: ext.exp(x)), ext.jit(lambda x, by: x * by)

    def loss(x):
        y = grow(h := x * 1)
        y *= 2
        h += 1
        return ext.sum(y + h)

    assert [ext.grad(loss)(tensor(0)).item() for _ in range(3)] == [3] * 3
    for _ in range(2):
        y = scale(tensor(2).track(), by := tensor(3))
        by[...] = 4
        with pytest.raises(errors.Overwritten):
            ext.gradients(y)


def test_a_function_that_writes_runs_as_usual():
    count = tensor(0)

    @ext.jit
    def tally(x):
        count[...] += 1
        return x * x

    @ext.jit
    def double(x):
        x *= 2

    def loss(x):
        double(h := x * 1)
        return ext.sum(tally(h))

    assert [ext.grad(loss)(tensor(n)).item() for n in (1, 2, 3)] == [8, 16, 24] and count.item() == 3


def test_a_gradient_inside_reaches_the_leaves_behind_an_argument():
    w = tensor(3).track()
    slope = ext.jit(lambda y: ext.gradients(ext.sum(y * 2))[w])
    assert [slope(w * n).item() for n in (1, 2, 3)] == [2, 4, 6]


def test_a_tensor_that_the_function_keeps_has_its_values():
    kept = []

    def keeping(x):
        kept.append(h := x * 2)
        return ext.sum(h * h)

    assert ext.grad(ext.jit(keeping))(tensor(3)).item() == 24 and kept[0].item() == 6


def test_a_library_call_inside_is_differentiated():
    def spectrum(x):
        return ext.sum(ext.abs(ext.fft.rfft(nn.silu(x))) ** 2)

    jitted, runs = counted(spectrum)
    for seed in range(3):
        x = normal(seed, 8).to("ndarray")
        assert_close(ext.grad(jitted)(x), ext.grad(spectrum)(x), atol=1e-5)
    assert len(runs) == 1
