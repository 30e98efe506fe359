"""An operand's compile-time description: everything except its buffers and sizes."""

from __future__ import annotations

from typing import Literal

import attrs

from ext.dtypes import DType
from ext.tiles.packing import Field
from ext.tiles.projection import Projection


@attrs.frozen
class Placing:
    """What an index table's entries mean for `axis`. For pages, that is the position."""

    kind: Literal["coordinate", "run", "pages"]
    axis: str
    table: Structure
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
class Structure:
    """How an operand's values lie in its buffers."""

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
    scales: tuple[Structure, ...] = ()
    offsets: tuple[Structure, ...] = ()
    placing: Placing | None = None
    codebook: Structure | None = None
    tensor_map: bool = False

    @property
    def axes(self) -> tuple[str, ...]:
        """The axes of a subscript. A table's keys replace the axis that it indexes, or precede a ragged axis."""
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
    def is_e4m3(self) -> bool:
        """Whether every value is a packed e4m3, just as it is stored."""
        changed = self.quantized or self.scales or self.offsets or self.codebook or self.factor != 1
        return bool(self.packing and self.packing.name == "e4m3" and not changed)

    @property
    def plain(self) -> bool:
        """Whether it is nothing but single values under a projection."""
        bounded = any(self.bounds) or self.boundary != "zero"
        return not (self.encoded or self.placing or self.tensor_map or self.width > 1 or bounded)
