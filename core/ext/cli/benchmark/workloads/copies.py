"""Copies, casts and new tensors."""

from __future__ import annotations

from functools import partial
from typing import Any

import ext
from ext.cli.benchmark.inputs import INTEGERS, REALS, SINGLE, WIDE, Draw
from ext.cli.benchmark.workloads.common import (
    along,
    copied,
    one,
    same_place,
)
from ext.cli.benchmark.workloads.table import work


def _permuted(d: Draw) -> tuple[Any, ...]:
    x = d.tensor(REALS, ranks=(3, 4))._replace(form="dense")
    return x, d.choice([(0, 2, 1), (2, 0, 1), (1, 0, 2)] if len(x.shape) == 3 else [(0, 2, 3, 1), (0, 2, 1, 3)])


family = partial(work, "copies")
family("asarray", one(REALS), copied)
family("asarray of a transpose", lambda d: (d.tensor(REALS, ranks=(2, 2, 3))._replace(form="transposed"),), copied)
family(
    "permute_dims",
    _permuted,
    lambda xp, x, axes: copied(xp, xp.permute_dims(x, axes)),
    torch=lambda t, x, axes: x.permute(axes).contiguous(),
)
family("reshape", lambda d: (d.tensor(ranks=(2, 3))._replace(form="sliced"), (-1,)))
family(
    "astype",
    one([ext.int32, ext.bfloat16, ext.float16]),
    lambda xp, x: xp.astype(x, xp.float32),
    torch=lambda t, x: x.float(),
)
family("flip", along(), lambda xp, x, axis: copied(xp, xp.flip(x, axis)), torch=lambda t, x, axis: x.flip(axis))
family("concat", lambda d: (x := d.tensor(), x, d.axis(x)), lambda xp, a, b, axis: xp.concat([a, b], axis))
family("stack", lambda d: (x := d.tensor(), x, d.axis(x)), lambda xp, a, b, axis: xp.stack([a, b], axis))
family("roll", lambda d: (x := d.tensor(), d.extent(1, 64), d.axis(x)))
family("tile", lambda d: (d.tensor(), d.choice([(2,), (2, 1)])))
family("repeat", lambda d: (x := d.tensor(), 2, d.axis(x)), torch="repeat_interleave")
family(
    "meshgrid",
    lambda d: [d.like((n,), ext.float32) for n in d.shape(d.size(ext.float32), [2])],
    lambda xp, *x: xp.meshgrid(*x, indexing="ij"),
    torch=lambda t, *x: [each.contiguous() for each in t.meshgrid(*x, indexing="ij")],
)
family("fft.fftshift, fft.ifftshift", one())
family("zeros_like, ones_like", one(REALS))
family("full_like", lambda d: (d.tensor(), 1.5))
for name in ("zeros", "ones"):
    family(name, one(REALS), lambda xp, x, name=name: getattr(xp, name)(x.shape, **same_place(x)), numpy=None)
family("full", one(), lambda xp, x: xp.full(x.shape, 1.5, **same_place(x)))
family("arange", one(INTEGERS, ranks=[1]), lambda xp, x: xp.arange(len(x), **same_place(x)))
family("linspace", one(WIDE, ranks=[1]), lambda xp, x: xp.linspace(0, 1, len(x), **same_place(x)))
family("eye", one(ranks=[2]), lambda xp, x: xp.eye(*x.shape, **same_place(x)))
for name in ("fftfreq", "rfftfreq"):
    family(
        f"fft.{name}", one(SINGLE, ranks=[1]), lambda xp, x, name=name: getattr(xp.fft, name)(len(x), device=x.device)
    )
