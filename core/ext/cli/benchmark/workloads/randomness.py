"""Random numbers. The input only gives them a shape, a dtype and a device."""

from __future__ import annotations

from functools import partial
from typing import Any

import ext
from ext.cli.benchmark.inputs import INTEGERS, LAYERS, MASKS
from ext.cli.benchmark.workloads.common import (
    key_for,
    one,
    same_place,
)
from ext.cli.benchmark.workloads.table import work


def _generator(np: Any) -> Any:
    return np.random.Generator(np.random.SFC64(0))


family = partial(work, "random", check="moments")
family(
    "random.uniform",
    one(LAYERS),
    lambda xp, x: xp.random.uniform(key_for(x), x.shape, dtype=x.dtype),
    torch="rand_like",
    numpy=lambda np, x: _generator(np).random(x.shape, x.dtype),
)
family(
    "random.normal",
    one(LAYERS),
    lambda xp, x: xp.random.normal(key_for(x), x.shape, dtype=x.dtype),
    torch="randn_like",
    numpy=lambda np, x: _generator(np).standard_normal(x.shape, x.dtype),
)
family(
    "random.bernoulli",
    one(MASKS),
    lambda xp, x: xp.random.bernoulli(key_for(x), 0.3, x.shape),
    torch=lambda t, x: t.empty_like(x).bernoulli_(0.3),
    numpy=lambda np, x: _generator(np).random(x.shape, "f") < 0.3,
)
family(
    "random.integers",
    one(INTEGERS),
    lambda xp, x: xp.random.integers(key_for(x), 0, 1000, x.shape, dtype=x.dtype),
    torch=lambda t, x: t.randint_like(x, 1000),
    numpy=lambda np, x: _generator(np).integers(0, 1000, x.shape, x.dtype),
)
family(
    "random.permutation",
    one(INTEGERS, ranks=[1]),
    lambda xp, x: xp.random.permutation(key_for(x), len(x)),
    torch=lambda t, x: t.randperm(len(x), device=x.device),
    numpy=lambda np, x: _generator(np).permutation(len(x)),
)
family(
    "random.bits",
    one([ext.int32]),
    lambda xp, x: xp.random.bits(key_for(x), x.shape),
    torch=lambda t, x: t.empty_like(x).random_(),
    numpy=None,
    check="shape",
)
family(
    "random.split",
    one([ext.int32], ranks=[1]),
    lambda xp, x: xp.random.split(key_for(x), len(x) // 2),
    torch=lambda t, x: t.empty((len(x) // 2, 2), **same_place(x)).random_(),
    numpy=None,
    check="shape",
)
