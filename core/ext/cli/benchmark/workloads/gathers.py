"""Gathers and scatters."""

from __future__ import annotations

from functools import partial
from typing import Any

import ext
from ext.cli.benchmark.inputs import REALS, Draw
from ext.cli.benchmark.workloads.common import (
    assigned,
    one,
    paged_pool,
    same_place,
)
from ext.cli.benchmark.workloads.table import work


def _taken(d: Draw) -> tuple[Any, ...]:
    x = d.tensor(REALS)
    axis = d.choice([0, d.axis(x)])
    return x, d.indices((d.extent(x.shape[axis] / 2, x.shape[axis]),), x.shape[axis]), axis


def _picked(d: Draw) -> tuple[Any, ...]:
    x = d.tensor()
    return x, d.indices(x.shape, x.shape[axis := d.axis(x)]), axis


def _added(d: Draw) -> tuple[Any, ...]:
    x, index, axis = _taken(d)
    x = x._replace(dtype=ext.float32)
    return x, index, d.like((*x.shape[:axis], *index.shape, *x.shape[axis + 1 :]), x.dtype), axis


def _numpy_index_add(np: Any, x: Any, index: Any, values: Any, axis: int) -> Any:
    np.add.at(out := x.copy(), (*[slice(None)] * axis, index), values)
    return out


def _table(d: Draw) -> tuple[Any, ...]:
    rows = d.rows(32, 8192)
    count = d.extent(rows.shape[0] / 4, rows.shape[0] * 2)
    return d.indices(rows.shape[:1], count), rows._replace(shape=(count, rows.shape[1]))


def _prompts(d: Draw) -> tuple[Any, ...]:
    """Values that fill the pool."""
    pool, table = paged_pool(d)
    return pool, table, pool._replace(shape=(table.shape[0], table.shape[1] * 16, *pool.shape[2:]))


def _paged_write(xp: Any, pool: Any, table: Any, values: Any) -> Any:
    if xp is ext:
        ext.nn.paged_write(pool, table, xp.zeros(len(table), **same_place(table)), values)
    else:
        pool[table.reshape(-1)] = values.reshape(pool.shape)
    return pool


family = partial(work, "gathers")
family("take", _taken, torch=lambda t, x, index, axis: x.index_select(axis, index))
family("take_along_axis", _picked, torch=lambda t, x, index, axis: x.gather(axis, index))
family("x[indices]", _table, lambda xp, ids, x: x[ids])
family(
    "x[indices]=rows",
    lambda d: (x := d.rows(1, 4096), d.indices(x.shape[:1], 1)._replace(form="distinct"), x),
    assigned,
)
family(
    "index_add",
    _added,
    torch=lambda t, x, index, values, axis: x.index_add(axis, index, values),
    numpy=_numpy_index_add,
)
family("nn.embedding", _table, torch="nn.functional.embedding", numpy=lambda np, ids, w: w[ids], gradient=True)
family("linalg.diagonal", one(ranks=[2]), torch="diagonal_copy", numpy=lambda np, x: x.diagonal().copy())
family("nn.paged_write", _prompts, _paged_write)
