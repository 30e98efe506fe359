"""Reductions over any axes, in one pass over the input. A long axis is split, and a second pass merges the splits.

These are thread kernels: each lane keeps its own state until the loop ends.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from ext import dtypes
from ext import lang as kl
from ext.backend.layout import row_major
from ext.dispatch import watching
from ext.dispatch.tensor import DispatchTensor
from ext.dtypes import DType
from ext.kernels import reducers
from ext.kernels.sizing import fresh, group_threads, is_aligned, power_of_two, running_dtype, vector_width, viewed
from ext.lang.frontend.functions import Builtin
from ext.lang.threads.all_reduce import all_reduce

_MAX_STEPS = 256  # terms in one accumulator: rounding error grows with their number
_THREADS_PER_UNIT = 8192  # threads that keep a GPU busy for several waves


class _Walk(NamedTuple):
    """How threads traverse the reduced axis. It is the last axis if `along`, and otherwise the one before."""

    along: bool
    #: The lanes of a vector, which lies along the last axis.
    width: int
    #: The loads that a thread has in flight.
    loads: int
    #: The threads that share one part.
    threads: int


_lowest = Builtin(lambda dtype: dtypes.int_range(dtype)[0])


@kl.func
def _put(index: Any, axis: int, position: Any) -> Any:
    return (*index[:axis], position, *index[axis + 1 :])


@kl.kernel
def _fold(
    x: kl.In,
    more: tuple[kl.In, ...],
    shift: kl.In | None,
    out: kl.Out,
    others: tuple[kl.Out, ...],
    iterations: int,
    divisor: float,
    fold: kl.Const[str],
    types: kl.Const[Any],
    ends: kl.Const[Any],
    walk: kl.Const[Any],
) -> None:
    """Reads elements or states from `x` and `more`, and writes states or results to `out` and `others`.

    The grid has the axes of `x`, and each split runs `iterations` iterations. `ends` says whether this is the first
    pass and the last. It also holds the identity element, and a position greater than all others.
    """
    (along, width, loads, threads), (first, last, neutral, nowhere) = walk, ends
    axis, lanes = x.ndim - (1 if along else 2), width if along else 1
    index = [kl.global_id(each) for each in range(x.ndim)]
    index = index if along else _put(index, x.ndim - 1, index[-1] * width)
    part, own = (kl.group_id(axis), kl.local_id(axis)) if threads > 1 else (index[axis], 0)
    span = iterations * (loads * threads * lanes)
    start, length = part * span + own * lanes, x.shape[axis]
    stop = part * span + min(span, length - part * span)

    # Small integers cannot overflow 32 bits within one thread.
    narrow = first and fold in ("add", "count") and not x.dtype.is_float and (x.dtype.bits < 32 or fold == "count")
    held: Any = (dtypes.int32,) if narrow else types
    blank = (neutral, nowhere if fold in reducers.POSITIONS else _lowest(types[0]) if fold == "extremes" else 0, 0)
    state = tuple([kl.vector(kl.cast(each, dtype), width=width) for each, dtype in zip(blank, held)])
    if first and fold in reducers.POSITIONS:
        state = state[0], kl.vector(kl.cast(start, held[1]), width=width)
    offsets = kl.vector(*range(lanes))
    origin = 0 if shift is None else kl.load(shift, _put(index, axis, 0), width=1 if along else width)
    seen = kl.cast(0, held[0])
    for k in range(start, stop, loads * threads * lanes):
        places = [k + load * threads * lanes for load in range(loads)]
        given = [
            [kl.load(each, _put(index, axis, at), default, width=width) for each, default in zip((x, *more), blank)]
            for at in places
        ]
        for at, loaded in zip(places, given):
            if first:
                value = kl.cast(loaded[0] != 0 if fold in reducers.TRUTHS else loaded[0], held[0])
                value, seen = value if shift is None else value - origin, seen + 1
                position = kl.cast(at, held[-1]) if fold in reducers.POSITIONS else 0
                if fold in reducers.PRODUCTS:
                    state = state[0] + value * loaded[1], state[1] + loaded[1]
                else:
                    state = reducers.step(fold, state, value, position, at + offsets < length, seen)
            else:
                state = reducers.join(fold, state, loaded)
    if first and fold in reducers.POSITIONS:
        state = state[0], state[1] + kl.cast(offsets, held[1])
    state = reducers.of_lanes(fold, state, nowhere) if along else state
    state = tuple([kl.cast(each, dtype) for each, dtype in zip(state, types)])
    if threads > 1:
        apart = 1 if along else kl.group_size(x.ndim - 1)
        (state,) = all_reduce([state], lambda a, b: reducers.join(fold, a, b), threads, apart)
    if own == 0:
        for target, each in zip((out, *others), reducers.results(fold, state, divisor) if last else state):
            kl.store(target, _put(index, axis, part), each)


class _Axis(NamedTuple):
    extent: int
    stride: int
    reduced: bool
    #: The stride in the dense result; 0 for a reduced axis.
    result_stride: int


def _axes(x: DispatchTensor, reduced: Sequence[int]) -> list[_Axis]:
    """The axes in their order in memory, merged wherever the input and the result allow it."""
    results = iter(row_major(tuple(n for k, n in enumerate(x.shape) if k not in reduced)))
    given = [
        _Axis(*own, k in reduced, 0 if k in reduced else next(results)) for k, own in enumerate(zip(x.shape, x.strides))
    ]
    found: list[_Axis] = []
    for axis in sorted((each for each in given if each.extent > 1), key=lambda each: -(abs(each.stride) or math.inf)):
        if found and found[-1][1:] == (axis.stride * axis.extent, axis.reduced, axis.result_stride * axis.extent):
            axis = axis._replace(extent=axis.extent * found.pop().extent)
        found.append(axis)
    return found if any(axis.reduced for axis in found) else [_Axis(1, 0, True, 0), *found]


def _on_cpu(x: DispatchTensor, along: bool, types: Sequence[DType]) -> tuple[_Walk, int]:
    """The traversal, and the iterations per split. Several accumulators hide the latency of an addition."""
    lanes = vector_width(x.device.properties, types[0])
    registers = 1 if abs(x.strides[-1]) > 1 or (along and x.shape[-1] < 16 * lanes) else 4 if len(types) < 3 else 2
    width = min(lanes * registers, 64, max(power_of_two(x.shape[-1]), 4))
    # A column reduction reads one stream per row of its split, and a CPU prefetches only a few streams.
    return _Walk(along, width, 1, 1), _MAX_STEPS if along or x.shape[-1] <= 4 * width or x.shape[-2] <= 32 else 16


def _on_gpu(x: DispatchTensor, along: bool, types: Sequence[DType]) -> tuple[_Walk, int]:
    """The traversal, and the iterations per split. Few outputs get more threads each, and then more splits."""
    properties, length = x.device.properties, x.shape[-1 if along else -2]
    most, wanted = group_threads(properties), properties.compute_units * _THREADS_PER_UNIT
    width = vector_width(properties, x.dtype) if is_aligned(x) else 1
    if not along:  # the states of a group must fit in shared memory
        width = min(width, power_of_two(48 // sum(dtype.itemsize for dtype in types) + 1) // 2)
    loads, results = 4 if width > 1 else min(max(32 // x.dtype.itemsize, 4), 16), x.size // length
    if along:  # the fewest threads that cover a row in two iterations, or fill the device
        enough = -(-length // (2 * width * loads))
        threads = next((n for n in (2, 8, 32, 128) if n >= enough or (n >= 32 and results * n >= wanted // 4)), most)
    else:
        results, columns = -(-results // width), power_of_two(-(-x.shape[-1] // width))
        threads = (
            1 if length <= 16 or results >= wanted // 8 else most // min(columns, 32 if results * 128 >= wanted else 8)
        )
        while (
            threads > 8 and 8 * threads > length and results * threads >= wanted // 2
        ):  # merging their states costs more
            threads //= 2
    iterations = -(-length // (min(threads, most) * loads * (width if along else 1)))
    # A second launch costs about as much as eight iterations.
    if iterations > _MAX_STEPS // loads or (iterations > 8 and results * threads < wanted // 8):
        iterations = min(max(power_of_two(4 * x.size // (width * loads * wanted)), 1), _MAX_STEPS // loads)
    return _Walk(along, width, loads, min(threads, most)), iterations


def fold(
    x: DispatchTensor,
    name: str,
    reduced: Sequence[int],
    results: Sequence[DType],
    divisor: float = 1.0,
    other: DispatchTensor | None = None,
) -> list[DispatchTensor]:
    """Reduce some axes of a tensor that is not empty. `argmax` and `argmin` take a single axis.

    Each result has the shape of the other axes, and one of these dtypes. `other` has the shape and strides of `x`.
    """
    kept = tuple(n for k, n in enumerate(x.shape) if k not in reduced)
    outputs, graph = [fresh(x, kept, dtype) for dtype in results], watching.watchers and watching.capturing()
    fusable = name in reducers.FUSABLE and other is None and not (x.dtype.is_complex or results[0].is_complex)
    by = divisor if name in ("mean", "var", "std") else None
    if not (graph and fusable and graph.capture_fold(outputs[0], x, name, reduced, by)):
        fold_into(outputs, x, name, reduced, divisor, other)
    return outputs


def fold_into(
    outputs: list[DispatchTensor],
    x: DispatchTensor,
    name: str,
    reduced: Sequence[int],
    divisor: float,
    other: DispatchTensor | None = None,
) -> None:
    """`fold`, into contiguous tensors."""
    results, count = [each.dtype for each in outputs], outputs[0].size
    position = dtypes.int32 if x.size // count < (1 << 31) - (1 << 24) else dtypes.int64
    own = name in reducers.POSITIONS or (x.dtype.is_float and results[0].is_float and x.dtype.bits > results[0].bits)
    types = reducers.state_dtypes(name, running_dtype(x.dtype if own else results[0]), position)
    neutral, inputs, first = reducers.neutral(name, x.dtype), [x] if other is None else [x, other], True
    on_cpu = x.device.properties.kind == "cpu"
    while True:
        axes = _axes(inputs[0], reduced)
        main = max((axis for axis in axes if axis.reduced), key=lambda axis: axis.extent)
        rest = [axis for axis in axes if axis is not main] or [_Axis(1, 1, False, 1)]
        along = axes[-1] is main and (main.extent >= (8 if on_cpu else 5) or len(axes) == 1)
        order = (
            [*sorted(rest, key=lambda axis: axis.extent * (not on_cpu)), main]
            if along
            else [*rest[:-1], main, rest[-1]]
        )
        shape, at = tuple(axis.extent for axis in order), len(order) - (1 if along else 2)
        sources = [viewed(each, shape, tuple(axis.stride for axis in order)) for each in inputs]
        walk, iterations = (_on_cpu if on_cpu else _on_gpu)(sources[0], along, types)
        span = iterations * walk.loads * walk.threads * (walk.width if along else 1)
        parts = (*shape[:at], -(-main.extent // span), *shape[at + 1 :])

        # The partial states form a matrix, with everything that is left to reduce on one axis.
        left = math.prod(n for n, axis in zip(parts, order) if axis.reduced)
        matrix, reduced = ((count, left), (1,)) if along else ((left, count), (0,))
        inputs = outputs if left == 1 else [fresh(x, matrix, dtype) for dtype in types]
        within = iter(row_major(tuple(n for n, axis in zip(parts, order) if axis.reduced)))
        apart = (left, 1) if along else (1, count)
        strides = tuple(next(within) * apart[1] if axis.reduced else axis.result_stride * apart[0] for axis in order)
        targets = [viewed(each, parts, strides) for each in inputs]

        # Subtracting the first element keeps the precision when the mean is far larger than the spread.
        shifts = tuple(0 if axis.reduced else axis.stride for axis in order)
        shift = viewed(x, shape, shifts) if first and name in (*reducers.MOMENTS, "covariance") else None
        ends = (first, left == 1, neutral, dtypes.int_range(position)[1])
        arguments = (
            sources[0],
            sources[1:],
            shift,
            targets[0],
            targets[1:],
            iterations,
            divisor,
            name,
            types,
            ends,
            tuple(walk),
        )
        _fold.launch(*arguments, **_grid(parts, walk, x))
        if left == 1:
            return
        first = False


def _grid(parts: tuple[int, ...], walk: _Walk, x: DispatchTensor) -> dict[str, Any]:
    *outer, rows, columns = parts if walk.along else (*parts[:-1], -(-parts[-1] // walk.width))
    if x.device.properties.kind == "cpu":
        return {"groups": (*outer, rows, columns), "group": 1}
    if walk.threads == 1:
        return {"threads": (*outer, rows, columns)}
    beside = group_threads(x.device.properties) // walk.threads
    if walk.along:
        return {"groups": (*outer, -(-rows // beside), columns), "group": (*[1] * len(outer), beside, walk.threads)}
    beside = min(beside, max(power_of_two(columns), -(-32 // walk.threads)))
    return {"groups": (*outer, rows, -(-columns // beside)), "group": (*[1] * len(outer), walk.threads, beside)}
