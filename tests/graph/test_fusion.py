"""What fuses into how many kernels, and random programs against their eager results."""

import os
import random

import numpy as np
import pytest

import ext
from ext import lang as kl
from ext.testing import assert_close


def normal(*shape, dtype=ext.float32, seed=0):
    return ext.asarray(np.random.default_rng(seed).standard_normal(shape), dtype=dtype)


@kl.elementwise
def leaky(x, slope):
    if x < 0:
        return x * slope
    return x


def momentum(w, v, g):
    v *= 0.9
    v += g
    w -= 0.1 * v
    return w


def unused(x):
    ext.nn.softmax(x @ x.mT)
    return -x


FUSIONS = {
    "a chain": (1, lambda x, y, b: ext.tanh(leaky(x * y + b, 0.1)) / (1 + ext.exp(-x))),
    "several results": (1, lambda x, y, b: ((z := x + y), z * b)),
    "through views": (1, lambda x, y, b: ext.reshape((x + b).mT, (2, 12, 16))[:, 2:, ::-1] * 2),
    "neighbours": (1, lambda x, y, b: (z := ext.exp(x))[1:] - z[:-1]),
    "a cast": (1, lambda x, y, b: ext.astype(ext.astype(x * 100, ext.int8) // 3, ext.float16) / 7 + y),
    "a reduction": (1, lambda x, y, b: ext.sqrt(ext.mean((x - y) ** 2 + b * b, axis=1))),
    "down columns": (1, lambda x, y, b: ext.max(-abs(x) - 1, axis=0) + b),
    "a product": (1, lambda x, y, b: ext.maximum((x * 2) @ y.mT + b[:16], 0)),
    "in place": (1, lambda x, y, b: momentum(x, y, b)),
    "dead work": (1, lambda x, y, b: unused(x)),
    "complex": (1, lambda x, y, b: abs(ext.exp(x * 1j) + y)),
    "a value that two ops need": (1, lambda x, y, b: (z := x * y + b) == ext.max(z, axis=1, keepdims=True)),
}


@pytest.mark.parametrize("name", FUSIONS)
def test_it_fuses_and_gives_the_eager_result(name):
    kernels, function = FUSIONS[name]
    jitted = ext.jit(function)
    for seed in range(2):
        ours, theirs = ([normal(16, 24, seed=seed), normal(16, 24, seed=9), normal(24)] for _ in range(2))
        for found, expected in zip(_flat(jitted(*ours), *ours), _flat(function(*theirs), *theirs)):
            assert found.dtype is expected.dtype
            assert_close(found, expected, atol=1e-5)
    assert [line.split()[0] for line in jitted.explain().splitlines()] == ["kernel"] * kernels


def _flat(result, *arguments):
    return (*(result if isinstance(result, tuple) else [result]), *arguments)


def test_small_floats_round_between_fused_ops_as_they_do_eagerly():
    f, x = ext.jit(lambda x: (x + 1024) - 1024), normal(100, dtype=ext.float16)
    assert [f(x).numpy().tolist() for _ in range(2)] == [((x.numpy() + 1024) - 1024).tolist()] * 2


def test_temporaries_share_memory():
    @ext.jit
    def chain(x):
        for _ in range(20):
            x = ext.nn.softmax(x)
        return x

    x = normal(64, 1024)
    before = x.device.engine.bytes_in_use()
    chain(x)
    assert x.device.engine.bytes_in_use() - before <= 2 * 64 * 1024 * 4


def random_program(seed):
    """Views, reductions, products and writes in place on small integers, whose results are exact."""

    def program(*tensors):
        rng, pool = random.Random(seed), list(tensors)
        for _ in range(14):
            a, b = rng.choice(pool[-3:]), rng.choice(pool)
            view = rng.choice(
                [
                    lambda x: x,
                    lambda x: x.mT,
                    lambda x: x[::-1],
                    lambda x: ext.reshape(ext.reshape(x, (4, 9)) + 1, (6, 6)),
                ]
            )
            match rng.randrange(9):
                case 0 | 1:
                    pool.append(view(a) + b)
                case 2:
                    pool.append(ext.where(a > b[rng.randrange(6)], view(b), 3) * -1)
                case 3:
                    pool.append(b - ext.sum(view(a) % 5, axis=rng.randrange(2), keepdims=True))
                case 4:
                    pool.append((a % 3) @ view(b % 4) + a)
                case 5:
                    b += view(a)
                case 6:
                    b[rng.randrange(6)] = a[:, rng.randrange(6)] * 2
                case 7:
                    b[1:] = a[:-1]
                case 8:
                    pool.append(view(a))
        return (*rng.sample(pool, 2), pool[-1])

    return program


@pytest.mark.parametrize("seed", range(int(os.environ.get("EXT_RANDOM_PROGRAMS", 25))))
def test_a_random_program_gives_the_eager_result(seed):
    program = random_program(seed)
    jitted = ext.jit(program)
    for turn in range(2):
        data = np.random.default_rng(turn).integers(-9, 9, (3, 6, 6), np.int32)
        ours, theirs = ([ext.asarray(each, device="ndarray") for each in data] for _ in range(2))
        for found, expected in zip(_flat(jitted(*ours), *ours), _flat(program(*theirs), *theirs)):
            np.testing.assert_array_equal(found.numpy(), expected.numpy())
