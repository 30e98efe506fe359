"""Scatter and scatter-add along the middle axis of [outer, n, inner]."""

from __future__ import annotations

from typing import Any

from ext import dtypes
from ext import lang as kl
from ext.dispatch.tensor import DispatchTensor
from ext.kernels.gather import checked, covering, thread_places
from ext.kernels.sizing import clear, fresh, power_of_two, vector_width
from ext.lang.recording import replayed


@kl.kernel
def _scatter(target: kl.InOut, index: kl.In, values: kl.In, add: kl.Const[bool], way: kl.Const[Any]) -> None:
    places = thread_places(way)
    given = [(kl.load(index, at), kl.load(values, at, width=way[1])) for at in places]
    for (o, m, i), (row, value) in zip(places, given):
        if o < index.shape[0] and m < index.shape[1] and i < index.shape[2]:
            if add:
                kl.atomic_add(target, (o, row, i), value)
            else:
                kl.store(target, (o, row, i), value)


@kl.kernel
def _in_order(
    target: kl.InOut, index: kl.In, values: kl.In, add: kl.Const[bool], width: kl.Const[int], single: kl.Const[bool]
) -> None:
    """A thread owns a range of the target's rows, so it needs no atomics. Each vector of values has one index.

    With `single`, the inner axis has one element.
    """
    o, part, parts = kl.group_id(0), kl.group_id(1), kl.group_count(1)
    size = -(-target.shape[1] // parts)
    for m in range(index.shape[1]):
        for i in (0,) if single else range(0, index.shape[2], width):
            row = kl.cast(index[o, m, i], part.dtype)
            if single or part * size <= row < part * size + size:
                value = kl.load(values, (o, m, i), width=width)
                kl.store(target, (o, row, i), kl.load(target, (o, row, i), width=width) + value if add else value)
            elif width > 1:
                break


def scatter_in_order(target: DispatchTensor, index: DispatchTensor, values: DispatchTensor, add: bool) -> None:
    """`scatter` on a CPU, which applies the values for each element in order."""
    properties, (outer, _, inner) = target.device.properties, index.shape
    rows = inner > 1 and not index.strides[2]
    width = min(2 * vector_width(properties, target.dtype), power_of_two(inner)) if rows else 1
    parts = properties.compute_units if outer < properties.compute_units and inner >= 32 and rows else 1
    _in_order.launch(target, index, values, add, width, inner == 1, groups=(outer, parts), group=1)


def scatter(target: DispatchTensor, index: DispatchTensor, values: DispatchTensor, add: bool) -> None:
    """`target[o, index[o, m, i], i] = values[o, m, i]`, or `+=`."""
    if add and target.device.properties.kind == "cpu":
        scatter_in_order(target, index, values, add)
    else:
        way, threads = covering(index, [target, values], vectors=not add)
        _scatter.launch(target, index, values, add, way, threads=threads)


@kl.func
def _row(index: Any, extent: Any, from_end: bool) -> Any:
    row = kl.cast(index, dtypes.int64 if index.dtype.bits == 64 else extent.dtype)
    return kl.where(row < 0, row + extent, row) if from_end else row


@kl.kernel
def _claim(index: kl.In, owners: kl.InOut, report: kl.InOut, subject: int, from_end: kl.Const[bool]) -> None:
    """Record the last position that indexes each row. One extra element flags any bad index."""
    position, extent = kl.global_id(), owners.shape[0] - 1
    row = checked(index[position], extent, report, subject, from_end)
    if row == _row(index[position], extent, from_end):
        kl.atomic_max(owners, row, kl.cast(position, owners.dtype))
    else:
        kl.atomic_max(owners, extent, 1)


@kl.kernel
def _if_last(
    target: kl.InOut, index: kl.In, owners: kl.In, values: kl.In, from_end: kl.Const[bool], width: kl.Const[int]
) -> None:
    position, first, extent = kl.global_id(0), kl.global_id(1) * width, target.shape[0]
    row, found = _row(index[position], extent, from_end), kl.load(values, (position, first), width=width)
    if owners[extent] == 0 and owners[row] == position:
        kl.store(target, (row, first), found)


@replayed
def put_last_rows(
    target: DispatchTensor, index: DispatchTensor, values: DispatchTensor, report: Any, subject: int, from_end: bool
) -> None:
    """`target[index] = values` for matrices, with no host wait. A bad index is reported, and nothing is written."""
    (extent, n), properties = target.shape, target.device.properties
    clear(owners := fresh(index, (extent + 1,), dtypes.int32))
    _claim.launch(index, owners, report, subject, from_end, threads=index.size)
    width = min(vector_width(properties, target.dtype), power_of_two(n))
    _if_last.launch(target, index, owners, values, from_end, width, threads=(index.size, -(-n // width)))
