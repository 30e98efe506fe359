"""Sorting and compaction."""

from __future__ import annotations

from functools import partial
from typing import Any

import ext
from ext.cli.benchmark.inputs import INTEGERS, REALS, SINGLE, WIDE, Draw
from ext.cli.benchmark.workloads.common import (
    along,
    assigned,
)
from ext.cli.benchmark.workloads.table import work


def _top_k(d: Draw) -> tuple[Any, ...]:
    x = d.rows(16, 200_000)
    return x, min(d.extent(1, 100), x.shape[1] // 2)


def _numpy_top_k(np: Any, x: Any, k: int) -> Any:
    return np.sort(np.take_along_axis(x, np.argpartition(x, -k)[:, -k:], 1))[:, ::-1]


def _odd(d: Draw) -> tuple[Any, ...]:
    """Of two middle values, PyTorch's median is the lesser."""
    x = d.tensor(WIDE)
    return x._replace(shape=tuple(n | 1 for n in x.shape)), d.axis(x)


def _classes(d: Draw) -> tuple[Any, ...]:
    """Integers with some repeats, or with many."""
    return (d.tensor(INTEGERS, 0, d.extent(100, d.size(ext.int32)), ranks=(1, 1, 2)),)


family = partial(work, "sorting")
family("sort", along(REALS), torch=lambda t, x, axis: x.sort(dim=axis, stable=True)[0])
family(
    "argsort",
    along(REALS),
    torch=lambda t, x, axis: x.argsort(dim=axis, stable=True),
    numpy=lambda np, x, axis: x.argsort(axis, stable=True),
)
family("top_k", _top_k, lambda xp, x, k: xp.top_k(x, k)[0], torch=lambda t, x, k: x.topk(k)[0], numpy=_numpy_top_k)
family(
    "searchsorted",
    lambda d: (d.like((d.extent(16, 1e6),), ext.float32, form="sorted"), d.tensor(SINGLE)._replace(form="dense")),
)
family("isin", lambda d: (x := _classes(d)[0], x._replace(shape=(d.extent(8, 1e4),), form="dense")))
family("median", _odd, torch=lambda t, x, axis: x.median(axis)[0])
family("bincount", lambda d: (d.tensor(INTEGERS, 0, d.extent(10, 1e5), ranks=[1]),))
family("unique_values", _classes, torch="unique", numpy=lambda np, x: np.sort(np.unique(x)))
family("unique_counts", _classes, torch=lambda t, x: x.unique(return_counts=True))
family("unique_inverse", _classes, torch=lambda t, x: x.unique(return_inverse=True))
family(
    "unique_all",
    _classes,
    lambda xp, x: xp.unique_all(x)[::2],
    torch=lambda t, x: x.unique(return_inverse=True, return_counts=True)[:2],
)


def _masked(d: Draw) -> tuple[Any, ...]:
    x = d.tensor(REALS)
    return x, x._replace(dtype=ext.bool, high=d.choice([0.01, 0.1, 0.5, 0.9]))


family = partial(work, "compaction")
family("nonzero", lambda d: _masked(d)[1:], torch=lambda t, x: x.nonzero(as_tuple=True))
family("x[mask]", _masked, lambda xp, x, mask: x[mask])
family("x[mask]=number", _masked, lambda xp, x, mask: assigned(xp, x, mask, 0))
