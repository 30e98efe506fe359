"""Reductions, scans and sorts, as loops."""

from __future__ import annotations

from collections.abc import Sequence

from ext.compiler.blocks.cpu.arrays import LocalArray, lane_positions, lanewise, moved
from ext.compiler.blocks.cpu.values import Reader, Values
from ext.compiler.blocks.ir import Fold, shape_of
from ext.compiler.build import assign, break_if, const, counting, get, loop, pick, splat, var, where
from ext.compiler.ir import Node


def _combined(fold: Fold, left: Sequence[Node], right: Sequence[Node], scalars: Sequence[Node]) -> list[Node]:
    known = dict(zip(fold.parameters, (*left, *right, *scalars)))
    for node in fold.body:
        known[node] = lanewise(node, [known.get(arg, arg) for arg in node.args])
    return [splat(known.get(result, result), left[0].width) for result in fold.results]


def _width(values: Values, node: Node, axis: int) -> int:
    own, loops, dim = node.attr, values.loops, shape_of(node.args[0])[axis]
    if axis != own.axis:
        return loops.width(dim)
    if node.op == "scan" or not own.identity:
        return 1
    return loops.streaming_width(dim) if len(own.results) == 1 else loops.width(dim)


def fold(values: Values, node: Node) -> list[LocalArray] | list[Node]:
    """A reduction's or a scan's results: arrays, or scalars if they have no axes."""
    own: Fold = node.attr
    (tiles, scalars), loops, lowering = own.split(node.args), values.loops, values.lowering
    scalars, shape, axis = [lowering.scalar(each) for each in scalars], shape_of(tiles[0]), values.axis_of(tiles[0])
    across, scans, width = axis == own.axis, node.op == "scan", _width(values, node, axis)
    kept = [k for k in range(len(shape)) if scans or k != own.axis]
    result_axis = kept.index(axis) if axis in kept else len(kept) - 1
    arrays = [loops.array(tile.dtype, shape_of(node), result_axis)[0] for tile in tiles if kept]
    extent, starts = lowering.spans[shape[own.axis]].extent, own.identity or [0] * len(tiles)
    # Only the last vector can have padding. If each vector is added one iteration late, its mask leaves the loop.
    lags = across and width > 1 and (extent.op != "const" or extent.attr % width != 0)
    with loops.over(shape, axis, width, skipped=own.axis) as at:
        totals = [var(const(start, tile.dtype, width)) for tile, start in zip(tiles, starts)]
        latest = [var(get(total)) for total in totals if lags]
        with loops.along(shape[own.axis], width if across else 1) as position:
            reader, here = Reader(values, width), moved(at, own.axis, position)
            given = [splat(reader(tile, here, axis), width) for tile in tiles]
            joined = _combined(own.ordered or own, list(map(get, totals)), list(map(get, latest)) or given, scalars)
            if scans or not own.identity:
                joined = [where(position.eq(0), *pair) for pair in zip(given, joined)]
            for variable, value in (*zip(totals, joined), *zip(latest, given)):
                assign(variable, value)
            for array, value in zip(arrays if scans else (), joined):
                array.store(here, value, width)
        results = [get(total) for total in totals]
        if lags:
            real = lane_positions((extent - 1) & -width, width) < extent
            last = [where(real, get(each), start) for each, start in zip(latest, starts)]
            results = _combined(own.ordered or own, results, last, scalars)
        while across and (half := results[0].width // 2):
            sides = ([pick(each, range(first, first + half)) for each in results] for first in (0, half))
            results = _combined(own, next(sides), next(sides), scalars)
        for array, value in zip(() if scans else arrays, results):
            array.store([at[k] for k in kept], value, value.width)
    return arrays or results


def sort(values: Values, node: Node) -> LocalArray:
    """Shell's sort, on each line of a copy."""
    shape, axis, lowering = shape_of(node), node.attr, values.lowering
    array, length = values.loops.array(node.dtype, shape, axis)[0], lowering.spans[shape[axis]].extent
    values.fill(array, node.args[0])
    with values.loops.over(shape, None, 1, skipped=axis) as at:
        gaps = var(length)
        with loop():
            break_if((before := get(gaps)) <= 1)
            assign(gaps, gap := where(before < 5, 1, before * 5 // 11))
            with counting(length, start=gap) as position:
                value, hole = array.load(moved(at, axis, position)), var(position)
                with loop():
                    break_if((free := get(hole)) < gap)
                    break_if((earlier := array.load(moved(at, axis, free - gap))) <= value)
                    array.store(moved(at, axis, free), earlier)
                    assign(hole, free - gap)
                array.store(moved(at, axis, get(hole)), value)
    return array
