"""A length that keeps changing: the function's Python stops running, and the results stay those of eager calls."""

import math

import numpy as np
import pytest
from graph.test_jit import counted
from support import required_device

import ext
from ext import errors, nn
from ext import lang as kl
from ext.testing import assert_close

LENGTHS = (5, 7, 9, 12, 3, 2, 21, 12, 6, 12, 4)


def rows(n, device="ndarray"):
    return ext.asarray(np.random.default_rng(n).standard_normal((n, 4), np.float32), device=device)


def heads(x):
    t, d = x.shape
    q = x.reshape(1, t, 2, d // 2)
    return nn.attention(q, q, q, causal=True).reshape(t, d) * ext.arange(t, device=x.device)[:, None]


def descended(x):
    w = {"w": ext.ones((4, 3), device=x.device)}
    loss, grads = ext.value_and_grad(lambda w: ext.sum(ext.tanh(x @ w["w"])) / x.shape[0])(w)
    return ext.tree_map(lambda w, g: w - g * loss, w, grads)["w"]


def edited(x):
    y = ext.zeros((x.shape[0] + 1, 4), device=x.device)
    y[1:] = x
    y += 1
    return y[x.shape[0] // 2 :].T


@kl.kernel
def add_position(x: kl.InOut):
    x[kl.global_id(), 0] += kl.global_id()


def launched(x):
    add_position.launch(y := x.copy(), threads=x.shape[0])
    return y


GENERAL = {
    "a norm": lambda x: x / ext.sqrt(ext.mean(x * x, axis=-1, keepdims=True) + x.shape[-1]),
    "a length as a number": lambda x: ext.sum(x, axis=0) / x.shape[0] + x.size**0.5,
    "slices": lambda x: ext.concat([x[:8], x[-1:], x[::2]]),
    "heads": heads,
    "a gradient": descended,
    "writes to its own tensors": edited,
    "a kernel": launched,
    "an inner jit": lambda x, inner=ext.jit(ext.exp): inner(x.astype(ext.float32, copy=False)),  # noqa: B008
}
PARTICULAR = {
    "a branch": lambda x: x + 1 if x.shape[0] > 8 else x - 1,
    "parity": lambda x: x * (2 if x.shape[0] % 2 else 3),
    "a loop": lambda x: sum(x[n] * n for n in range(x.shape[0])),
    "iteration": lambda x: sum(x),
    "len": lambda x: x / len(x),
    "host maths": lambda x: x * math.log(x.shape[0]) + ext.asarray(np.arange(x.shape[0]), device=x.device)[:, None],
    "a minimum": lambda x: x * min(x.shape[0], 10),
    "an exact type": lambda x: x * (lambda n: n if type(n) is int else 0)(x.shape[0]),
    "an exact type, at once": lambda x: x * (type(x.shape[0]) is int),
    "a derived length": lambda x: x * (x[:8].shape[0] == 8),
    "a result that is its argument": lambda x: ext.broadcast_to(x[:3], (3, 4)) if x.shape[0] > 2 else x,
    "strides": lambda x: x * x.T.copy().strides[0],
    "a transform": lambda x: ext.vmap(lambda row: row * x.shape[0])(x),
}


@pytest.mark.parametrize("name", [*GENERAL, *PARTICULAR])
def test_results_are_those_of_eager_calls(name):
    jitted, runs = counted(function := (GENERAL | PARTICULAR)[name])
    for x in map(rows, LENGTHS):
        assert_close(jitted(x), function(x), atol=1e-5)
    assert name in PARTICULAR or len(runs) == 3


def test_a_length_that_recurs_or_is_large_is_fused_without_the_python():
    jitted, runs = counted(lambda x: (ext.sum(ext.exp(x) * 2, axis=1), x.shape[0] * 2))
    for n in (*LENGTHS, 70_000):
        total, twice = jitted(x := rows(n, "cpu"))
        assert_close(total, 2 * np.exp(x.numpy()).sum(axis=1))
        assert (type(twice), twice) == (int, 2 * n)
    assert len(jitted.explain(rows(11, "cpu")).splitlines()) == 1 and len(runs) == 3


def test_state_is_still_guarded_and_writes_happen_once():
    total, options = ext.zeros(4, device="ndarray"), {"by": 1}

    def add(x):
        total[...] += ext.sum(x, axis=0) * (options["by"] if x.shape[0] % 30 < 20 else 0)

    (jitted, runs), expected = counted(add), np.zeros(4, np.float32)
    for by in (1, 3):
        options["by"] = by
        for x in (rows(n + 30 * (by - 1)) for n in LENGTHS):
            jitted(x)
            expected += x.numpy().sum(axis=0) * by * (len(x) % 30 < 20)
    assert_close(total, expected, atol=1e-4)
    assert len(runs) < len(LENGTHS)


def test_lengths_that_do_not_fit_raise_as_they_do_eagerly():
    add = ext.jit(lambda x, y: x + y)
    for n in LENGTHS:
        add(rows(n), rows(n))
    with pytest.raises(errors.ShapeError):
        add(rows(5), rows(6))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["vulkan", "wgpu", "opencl"])
def test_both_passes_follow_the_length_on_other_devices(name):
    jitted, runs = counted(lambda x: ext.sum(x * x) / x.shape[0])
    for n in (5, 7, 9, 11, 11, 11):
        x = rows(n, required_device(name))
        assert_close(ext.grad(jitted)(x), 2 * x.numpy() / n)
    assert len(runs) == 3 and "backward:" in jitted.explain()


def test_a_gradient_outside_follows_the_length():
    jitted, runs = counted(lambda x: ext.sum(x * x) / x.shape[0])
    for x in map(rows, LENGTHS):
        assert_close(ext.grad(jitted)(x), 2 * x.numpy() / len(x))
    assert len(runs) == 3
