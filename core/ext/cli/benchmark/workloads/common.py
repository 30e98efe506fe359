"""The arguments and the calls that several families share."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import ext
from ext import DType
from ext.cli.benchmark.inputs import FLOATS, LAYERS, Draw, Input
from ext.cli.benchmark.workloads.table import Arguments


def one(among: Sequence[DType] = FLOATS, *span: float, **options: Any) -> Arguments:
    """One tensor."""
    return lambda d: (d.tensor(among, *span, **options),)


def two(among: Sequence[DType] = FLOATS, *span: float) -> Arguments:
    """A tensor, and one that broadcasts to it."""

    def draw(d: Draw) -> tuple[Any, ...]:
        x = d.tensor(among, *span)
        shape = d.choice([x.shape, x.shape, x.shape[-1:], (*x.shape[:-1], 1)])
        return x, x if shape == x.shape else x._replace(shape=shape, form="dense")

    return draw


def along(among: Sequence[DType] = FLOATS, *span: float) -> Arguments:
    """A tensor and an axis."""
    return lambda d: (x := d.tensor(among, *span), d.axis(x))


def over(among: Sequence[DType] = FLOATS, *span: float) -> Arguments:
    """A tensor, and one axis, all axes, or all but one."""

    def draw(d: Draw) -> tuple[Any, ...]:
        x = d.tensor(among, *span)
        axes, kept = tuple(range(len(x.shape))), d.axis(x)
        return x, d.choice([kept, kept, kept, axes, axes[:kept] + axes[kept + 1 :] or axes])

    return draw


def matrices(among: Sequence[DType] = FLOATS) -> Arguments:
    """One tensor with at least two axes."""
    return one(among, ranks=(2, 2, 3))


def same_place(x: Any) -> dict[str, Any]:
    """The keywords that make a new tensor beside `x`, in any library."""
    return {"dtype": x.dtype, "device": x.device}


def copied(xp: Any, x: Any) -> Any:
    if xp.__name__ == "torch":
        return x.clone(memory_format=xp.contiguous_format)
    return xp.asarray(x, copy=True) if xp is ext else xp.array(x, order="C")


def assigned(xp: Any, x: Any, key: Any, value: Any) -> Any:
    x = copied(xp, x)
    x[key] = value
    return x


def paged_pool(d: Draw) -> tuple[Input, Input]:
    """A pool of keys or values, and the table of its pages."""
    dtype, heads, width = d.dtype(LAYERS), d.choice([2, 4, 8]), d.choice([64, 128])
    pages = max(d.size(dtype) // (16 * heads * width), 1)
    batch = d.extent(1, min(64, pages))
    table = d.like((batch, pages // batch), ext.int32, form="distinct")
    return d.like((math.prod(table.shape), 16, heads, width), dtype, -1, 1), table


_keys: dict[ext.Device, ext.DispatchTensor] = {}


def key_for(x: Any) -> ext.DispatchTensor:
    if x.device not in _keys:
        _keys[x.device] = ext.random.key(1 << 32, device=x.device)  # no input is drawn from it
    return _keys[x.device]
