"""Gather along the middle axis of [outer, n, inner]."""

from __future__ import annotations

from typing import Any

from ext import dtypes
from ext import lang as kl
from ext.dispatch import watching
from ext.dispatch.tensor import DispatchTensor
from ext.kernels.sizing import is_aligned, power_of_two, vector_width, viewed

#: The buffer for reporting a bad index, the op's number, and whether negative indices are allowed.
Check = tuple[DispatchTensor | None, int, bool]
UNCHECKED: Check = (None, 0, False)
_CPU_PIECE = 4096  # elements that one thread copies


@kl.func
def checked(index: Any, extent: Any, report: Any, subject: Any, from_end: bool) -> Any:
    """Normalise an index. An out-of-range one becomes 0, and the first of those is reported."""
    given = kl.cast(index, dtypes.int64 if max(index.dtype.bits, extent.dtype.bits) == 64 else dtypes.int32)
    position = kl.where(given < 0, given + extent, given) if from_end else given
    if not 0 <= position < extent:
        position = 0
        if kl.atomic_compare_exchange(report, 0, 0, subject) == 0:
            report[1] = kl.minimum(kl.maximum(given, -(2**31)), 2**31 - 1)
            report[2] = kl.minimum(extent, 2**31 - 1)
    return kl.cast(position, extent.dtype)


@kl.func
def thread_places(way: Any) -> Any:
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
    places = thread_places(way)
    rows = [kl.load(index, at) for at in places]
    if report is not None:
        rows = [checked(row, x.shape[1], report, subject, from_end) for row in rows]
    found = [kl.load(x, (o, row, i), width=way[1]) for (o, _, i), row in zip(places, rows)]
    for at, value in zip(places, found):
        kl.store(out, at, value)


@kl.func
def _are_inside(index: Any, o: Any, first: Any, stop: Any, extent: Any) -> Any:
    """Whether a range of indices, and perhaps a few after it, all lie in [0, extent)."""
    word = dtypes.uint64 if max(index.dtype.bits, extent.dtype.bits) == 64 else dtypes.uint32
    top = kl.vector(kl.cast(0, word), width=8)
    for m in range(first, stop, 8):
        top = kl.maximum(top, kl.cast(kl.load(index, (o, m), width=8), word))
    return max(top) < kl.cast(extent, word)


@kl.kernel
def _gather_in_order(
    x: kl.In,
    index: kl.In,
    out: kl.Out,
    report: kl.InOut | None,
    subject: int,
    from_end: kl.Const[bool],
    span: int,
    width: kl.Const[int],
    whole: kl.Const[bool],
) -> None:
    """A CPU thread handles `span` indices, and copies a chunk of each one's row. With `whole`, a row is one vector."""
    o, first, start = kl.group_id(0), kl.group_id(1) * span, kl.group_id(2) * _CPU_PIECE
    stop = first + min(span, index.shape[1] - first)

    def copy(m: Any, row: Any) -> None:
        if x.ndim == 2:
            out[o, m] = x[o, row]
        else:
            for i in (0,) if whole else range(start, start + min(_CPU_PIECE, out.shape[2] - start), width):
                kl.store(out, (o, m, i), kl.load(x, (o, row, i), width=width))

    if report is not None and not _are_inside(index, o, first, stop, x.shape[1]):
        for m in range(first, stop):
            copy(m, checked(index[o, m], x.shape[1], report, subject, from_end))
    else:
        for m in range(first, stop):
            copy(m, kl.cast(index[o, m], first.dtype))


def covering(index: DispatchTensor, moved: list[DispatchTensor], vectors: bool = True) -> tuple[Any, tuple[int, ...]]:
    """The thread mapping and the grid for an index tensor. An index that is constant along a row allows vectors."""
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


def _matrix(x: DispatchTensor) -> DispatchTensor:
    return viewed(x, x.shape[:2], x.strides[:2])


def gather(x: DispatchTensor, index: DispatchTensor, out: DispatchTensor, check: Check = UNCHECKED) -> None:
    """`out[o, m, i] = x[o, index[o, m, i], i]`."""
    if watching.watchers and (graph := watching.capturing()) and graph.capture_gather(x, index, out, check):
        return
    properties, (outer, count, inner) = x.device.properties, index.shape
    if properties.kind == "cpu" and (inner == 1 or (not index.strides[2] and x.strides[2] == out.strides[2] == 1)):
        width, span = min(properties.vector_bytes // x.dtype.itemsize, power_of_two(inner)), -(-_CPU_PIECE // inner)
        x, out = (_matrix(each) if inner == 1 else each for each in (x, out))
        groups = outer, -(-count // span), -(-inner // _CPU_PIECE)
        _gather_in_order.launch(x, _matrix(index), out, *check, span, width, inner <= width, groups=groups, group=1)
    else:
        way, threads = covering(index, [x, out])
        _gather.launch(x, index, out, *check, way, threads=threads)
