"""Reads and writes at indices, along the middle axis of [outer, n, inner]."""

from __future__ import annotations

import math
from typing import Any

from ext import dtypes
from ext import lang as kl
from ext.dispatch import watching
from ext.dispatch.tensor import DispatchTensor
from ext.kernels.sizing import is_aligned, power_of_two, vector_width

#: Where a bad index is reported, the number that stands for the op, and whether indices may count from the end.
Check = tuple[DispatchTensor | None, int, bool]
UNCHECKED: Check = (None, 0, False)


@kl.func
def checked(index: Any, extent: Any, report: Any, subject: Any, from_end: bool) -> Any:
    """An index counted from 0. One that is outside becomes 0, and the first such is written to the report."""
    given = kl.cast(index, dtypes.int64 if max(index.dtype.bits, extent.dtype.bits) == 64 else dtypes.int32)
    position = kl.where(given < 0, given + extent, given) if from_end else given
    if not 0 <= position < extent:
        position = 0
        if kl.atomic_compare_exchange(report, 0, 0, subject) == 0:
            report[1] = kl.minimum(kl.maximum(given, -(2**31)), 2**31 - 1)
            report[2] = kl.minimum(extent, 2**31 - 1)
    return kl.cast(position, extent.dtype)


@kl.func
def _places(way: Any) -> Any:
    """A thread's positions. The launch's last axis is the inner one, or the middle one if that has length 1."""
    middle_last, width, repeats, axis = way
    own = kl.global_id(0), kl.global_id(2 if middle_last else 1), kl.global_id(1 if middle_last else 2)
    apart = kl.global_size(3 - axis if middle_last and axis else axis)
    moved = [[at + apart * repeat if k == axis else at for k, at in enumerate(own)] for repeat in range(repeats)]
    return [(o, m, i * width) for o, m, i in moved]


@kl.kernel
def _gather(
    x: kl.In,
    index: kl.In,
    out: kl.Out,
    report: kl.InOut | None,
    subject: int,
    from_end: kl.Const[bool],
    way: kl.Const[Any],
) -> None:
    places = _places(way)
    rows = [kl.load(index, at) for at in places]
    if report is not None:
        rows = [checked(row, x.shape[1], report, subject, from_end) for row in rows]
    found = [kl.load(x, (o, row, i), width=way[1]) for (o, _, i), row in zip(places, rows)]
    for at, value in zip(places, found):
        kl.store(out, at, value)


_gather._fusing(index=math.inf, out=math.inf)


@kl.kernel
def _scatter(target: kl.InOut, index: kl.In, values: kl.In, add: kl.Const[bool], way: kl.Const[Any]) -> None:
    places = _places(way)
    given = [(kl.load(index, at), kl.load(values, at, width=way[1])) for at in places]
    for (o, m, i), (row, value) in zip(places, given):
        if o < index.shape[0] and m < index.shape[1] and i < index.shape[2]:
            if add:
                kl.atomic_add(target, (o, row, i), value)
            else:
                kl.store(target, (o, row, i), value)


@kl.kernel
def _add_in_order(target: kl.InOut, index: kl.In, values: kl.In, width: kl.Const[int], single: kl.Const[bool]) -> None:
    """A thread owns a range of the target's rows, so it needs no atomics. Each vector of values has one index.

    With `single`, the inner axis has one element.
    """
    o, part, parts = kl.group_id(0), kl.group_id(1), kl.group_count(1)
    size = -(-target.shape[1] // parts)
    for m in range(index.shape[1]):
        for i in (0,) if single else range(0, index.shape[2], width):
            row = index[o, m, i]
            if single or part * size <= row < part * size + size:
                total = kl.load(target, (o, row, i), width=width) + kl.load(values, (o, m, i), width=width)
                kl.store(target, (o, row, i), total)
            elif width > 1:
                break


def _launch(index: DispatchTensor, moved: list[DispatchTensor], vectors: bool = True) -> tuple[Any, tuple[int, ...]]:
    """How threads cover an index, and how many they are. Where it is the same along a row, they move vectors."""
    properties, extents, dtype = index.device.properties, list(index.shape), moved[0].dtype
    inner, widest, width, repeats = extents[2], vector_width(properties, dtype), 1, 1
    rows = vectors and inner > 1 and not index.strides[2] and all(each.strides[2] == 1 for each in moved)
    if properties.kind == "cpu":
        width = min(4 * widest, 64, power_of_two(inner)) if rows else 1
    elif rows and all(map(is_aligned, moved)):
        width, repeats = widest, 2
    else:
        repeats = 8 if dtype.itemsize < 4 else 4
    extents[2] = -(-inner // width)
    axis = 2 if extents[2] >= 32 * repeats else max((0, 1), key=extents.__getitem__)
    extents[axis] = -(-extents[axis] // repeats)
    return (inner == 1, width, repeats, axis), (extents[0], 1, extents[1]) if inner == 1 else tuple(extents)


def gather(x: DispatchTensor, index: DispatchTensor, out: DispatchTensor, check: Check = UNCHECKED) -> None:
    """`out[o, m, i] = x[o, index[o, m, i], i]`."""
    if watching.watchers and (graph := watching.capturing()) and graph.capture_gather(x, index, out, check):
        return
    way, threads = _launch(index, [x, out])
    _gather.launch(x, index, out, *check, way, threads=threads)


def scatter(target: DispatchTensor, index: DispatchTensor, values: DispatchTensor, add: bool) -> None:
    """`target[o, index[o, m, i], i] = values[o, m, i]`, or `+=`."""
    properties, (outer, _, inner) = target.device.properties, index.shape
    if add and properties.kind == "cpu":
        rows = inner > 1 and not index.strides[2]
        width = min(2 * vector_width(properties, target.dtype), power_of_two(inner)) if rows else 1
        parts = properties.compute_units if outer < properties.compute_units and inner >= 32 and rows else 1
        _add_in_order.launch(target, index, values, width, inner == 1, groups=(outer, parts), group=1)
    else:
        way, threads = _launch(index, [target, values], vectors=not add)
        _scatter.launch(target, index, values, add, way, threads=threads)
