"""An operand's structure, which is its compile key, and the rules that a structure must keep."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, Literal

import attrs

from ext.compiler import Node
from ext.dtypes import DType, uint32
from ext.tiles.packing import Field
from ext.tiles.projection import ONE, Projection
from ext.tiles.refusals import refuse


@attrs.frozen
class Placing:
    """What an index table's entries mean for `axis`. For pages, that is the position."""

    kind: Literal["coordinate", "run", "pages"]
    axis: str
    table: Spec
    covering: bool = False
    #: Whether a page's size is a power of two.
    shifts: bool = False

    @property
    def keys(self) -> tuple[str, ...]:
        """The table's axes."""
        return self.table.projection.axes

    @property
    def moved(self) -> tuple[str, ...]:
        """The axes whose coordinates the table replaces."""
        return self.keys if self.kind == "pages" else (self.axis,)


@attrs.frozen(cache_hash=True, kw_only=True)
class Spec:
    """All about an operand but its buffers and sizes."""

    projection: Projection
    element: DType
    packing: Field | None = None
    #: The values are themselves a quantized tensor.
    quantized: bool = False
    width: int = 1
    boundary: Literal["zero", "clamp"] = "zero"
    #: For each axis of the projection, a power of two that divides its stated extent; None if none was stated.
    bounds: tuple[int | None, ...] = ()
    factor: float = 1.0
    scales: tuple[Spec, ...] = ()
    offsets: tuple[Spec, ...] = ()
    placing: Placing | None = None
    codebook: Spec | None = None
    tensor_map: bool = False

    @property
    def axes(self) -> tuple[str, ...]:
        """The axes of a subscript. A table's keys stand for the axis that it picks, and before those of a run."""
        own, placing = self.projection.axes, self.placing
        if placing is None or placing.kind == "pages":
            return own
        keys = tuple(key for key in placing.keys if key not in own or key == placing.axis)
        at = own.index(placing.axis)
        return keys + own if placing.kind == "run" else own[:at] + keys + own[at + 1 :]

    @property
    def encoded(self) -> bool:
        """Whether a value differs from what the buffer holds."""
        return bool(self.packing or self.quantized or self.scales or self.offsets or self.factor != 1)

    @property
    def fusable(self) -> bool:
        """Whether its buffer is only ever loaded from or stored to, so that `ext.jit` may put work in its place."""
        return not (self.encoded or self.tensor_map)

    @property
    def plain(self) -> bool:
        """Whether it is nothing but single values under a projection."""
        bounded = any(self.bounds) or self.boundary != "zero"
        return not (self.encoded or self.placing or self.tensor_map or self.width > 1 or bounded)

    def view(self, parts: Sequence[Any], numbers: Sequence[Node]) -> Any:
        """The operand as a kernel sees it."""
        from ext.tiles.reading import OperandView

        return OperandView(self, iter(parts), iter(numbers))


def size_class(extent: int) -> int:
    """A power of two that divides an extent, from so few that kernels compile for few classes."""
    return next((size for size in (128, 64, 32, 8) if extent % size == 0), 1)


@functools.lru_cache(maxsize=4096)
def changed(spec: Spec, **changes: Any) -> Spec:
    """A checked spec. Equal ones are usually one object, which makes them quick to compare."""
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


def _is_whole_axis(spec: Spec, position: int) -> bool:
    dimension = spec.projection.dimensions[position]
    return dimension.sole_axis is not None and dimension.divisor == ONE


def _check_placing(spec: Spec, placing: Placing) -> None:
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


def _check_levels(spec: Spec, placing: Placing, axis: str) -> None:
    width = max(spec.width, spec.packing.per_word if spec.packing else 1)
    if width > 1 and axis in spec.projection.dimensions[-1].axes:
        raise refuse("placed_along_vector", axis=axis, width=width)
    for level in (*spec.scales, *spec.offsets):
        if placing.kind != "pages":
            _check_levels(level, placing, axis)
        elif _spans_unpaged(level, axis):
            raise refuse("scales_of_a_pool_unpaged", axis=axis)


def _spans_unpaged(level: Spec, axis: str) -> bool:
    if level.placing and level.placing.kind == "pages":
        return axis in level.axes and axis not in level.placing.keys
    return axis in level.axes
