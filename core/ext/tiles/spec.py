"""An operand's structure, which is its compile key, and the rules that a structure must keep."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import attrs

from ext.compiler import Node
from ext.dtypes import uint32
from ext.tiles.projection import ONE
from ext.tiles.reading import OperandView
from ext.tiles.refusals import refuse
from ext.tiles.structure import Placing as Placing
from ext.tiles.structure import Structure


class OperandSpec(Structure):
    """A structure as a kernel's argument."""

    __slots__ = ()

    def view(self, parts: Sequence[Any], numbers: Sequence[Node]) -> Any:
        """The operand as a kernel sees it."""
        return OperandView(self, iter(parts), iter(numbers))


def size_class(extent: int) -> int:
    """A power of two that divides an extent. There are few such classes, so few kernels are compiled."""
    return next((size for size in (128, 64, 32, 8) if extent % size == 0), 1)


@functools.lru_cache(maxsize=4096)
def changed(spec: OperandSpec, **changes: Any) -> OperandSpec:
    """Validate and intern a spec. Equal specs are usually one object, so they compare quickly."""
    spec = attrs.evolve(spec, **changes)
    if spec.codebook:
        if not spec.packing or spec.packing.kind != "uint":
            raise refuse("codebook_of_values_not_indices", packing=spec.packing.name if spec.packing else spec.element)
        dimensions = spec.codebook.projection.dimensions
        if not spec.codebook.plain or len(dimensions) != 1 or not _is_whole_axis(spec.codebook, 0):
            raise refuse("codebook_not_plain")
    if spec.placing:
        _check_placing(spec, spec.placing)
    if spec.tensor_map and spec.scales and not spec.scales[0].packing:
        raise refuse("tensor_map_scales")
    known = (*spec.axes, *spec.projection.axes)
    for level in (*spec.scales, *spec.offsets):
        for axis in level.axes:
            if axis not in known:
                raise refuse("axis_missing", what="a scale or an offset", axis=axis, axes=spec.axes)
    return spec


def _is_whole_axis(spec: Structure, position: int) -> bool:
    dimension = spec.projection.dimensions[position]
    return dimension.sole_axis is not None and dimension.divisor == ONE


def _check_placing(spec: Structure, placing: Placing) -> None:
    table, keys = placing.table, placing.keys
    if spec.tensor_map:
        raise refuse("paging_moved_by_runs" if placing.kind == "pages" else "index_of_a_tensor_map")
    if table.element is not uint32 or not table.plain:
        raise refuse("table_not_u32", dtype=table.packing.name if table.packing else table.element)
    if tuple(dimension.sole_axis for dimension in table.projection.dimensions) != keys:
        raise refuse("table_rank", keys=len(keys), rank=len(table.projection.dimensions))
    if placing.kind == "pages" and not (len(keys) == 2 and _is_whole_axis(table, 0) and _is_whole_axis(table, 1)):
        raise refuse("paging_keys", keys=keys)
    if placing.kind == "run" and placing.axis in keys:
        raise refuse("placed_axis_missing", axis=placing.axis, axes="it as a key; a run needs a key of its own")
    for axis in placing.moved:
        if not any(axis in dimension.axes for dimension in spec.projection.dimensions):
            raise refuse("placed_axis_missing", axis=axis, axes=spec.projection.axes)
        _check_levels(spec, placing, axis)
        if placing.kind == "pages":
            spanning = [dimension for dimension in spec.projection.dimensions if axis in dimension.axes]
            if [dimension.sole_axis for dimension in spanning] != [axis]:
                raise refuse("paging_not_direct", axis=axis)


def _check_levels(spec: Structure, placing: Placing, axis: str) -> None:
    width = max(spec.width, spec.packing.per_word if spec.packing else 1)
    if width > 1 and axis in spec.projection.dimensions[-1].axes:
        raise refuse("placed_along_vector", axis=axis, width=width)
    for level in (*spec.scales, *spec.offsets):
        if placing.kind != "pages":
            _check_levels(level, placing, axis)
        elif _spans_unpaged(level, axis):
            raise refuse("scales_of_a_pool_unpaged", axis=axis)


def _spans_unpaged(level: Structure, axis: str) -> bool:
    if level.placing and level.placing.kind == "pages":
        return axis in level.axes and axis not in level.placing.keys
    return axis in level.axes
