"""Shows a quantized matrix as whole numbers with scales, for a CPU's dot-product instructions."""

from __future__ import annotations

from collections.abc import Sequence

from ext import dtypes
from ext.backend.layout import Layout
from ext.dispatch import memory
from ext.dispatch.quantized import PackedTensor
from ext.dispatch.tensor import DispatchTensor
from ext.kernels.byte_codes import LANE, Coding, Integers, Plane, ScaleFactor
from ext.kernels.byte_products import LONGEST
from ext.quant.schemes import Scheme, StoredPart, levels_of
from ext.tiles.packing import FIELDS

_PACKINGS = ("int8", "uint8", "int4", "uint4", "int2", "uint2")


def as_integers(q: PackedTensor) -> Integers | None:
    """None if its codes are no integers, if its blocks are odd, or if its device has no such instructions."""
    if "dot4.uint7" not in q.device.properties.intrinsics or not isinstance(q.scheme, Scheme):
        return None
    values, depth = levels_of(q.scheme), q.shape[1]
    blocks = [each.span for each in values.tree() if isinstance(each.span, int) and each.part not in ("values", "high")]
    if (
        values.element not in _PACKINGS
        or any(each.codebook or each.order for each in values.tree())
        or any(block < 2 * LANE or block.bit_count() > 1 for block in blocks)
        or any(part.ndim and part.shape[1] > 1 and part.strides[1] != 1 for part in q.parts.values())
        or depth % 32
        or not (q.size and depth <= LONGEST)
    ):
        return None
    planes, words, bias = [], [], 0
    for level in (values, *(each for each in values.offsets if each.span == 1)):
        field = FIELDS[str(level.element)]
        flip = (1 << field.bits) - 1 if level.factor < 0 else (field.kind == "int") << field.bits - 1
        planes.append(Plane(field.bits, flip))
        words.append(fields_of(q.parts[level.part], dtypes.integer(min(LANE * field.bits, 32), signed=False)))
        bias += flip * int(abs(level.factor))
    offsets = [level for each in values.offsets if each.span != 1 for level in each.tree()]
    coding = Coding(tuple(planes), bias, _levels(values.scales), _levels(offsets))
    return Integers(tuple(words), _elements(q, values.scales), _elements(q, offsets) or None, coding)


def fields_of(words: DispatchTensor, dtype: dtypes.DType) -> DispatchTensor:
    """A matrix of words with contiguous rows, as one of narrower integers."""
    layout, each = words._layout, 4 // dtype.itemsize
    shape, strides = (words.shape[0], words.shape[1] * each), (layout.strides[0] * each, 1)
    return DispatchTensor(words.device, words._storage, Layout.of(shape, dtype, strides, layout.offset * each))


def _levels(levels: Sequence[StoredPart]) -> tuple[ScaleFactor, ...]:
    spans = (each.span // LANE if isinstance(each.span, int) else 0 for each in levels)
    return tuple(ScaleFactor(span, each.element == "uint4", each.factor) for span, each in zip(spans, levels))


def _elements(q: PackedTensor, levels: Sequence[StoredPart]) -> tuple[DispatchTensor, ...]:
    def matrix(level: StoredPart) -> DispatchTensor:
        part = q.parts[level.part]
        if isinstance(level.element, str):
            return fields_of(part, dtypes.int8 if level.element == "int8" else dtypes.uint8)
        return part if part.ndim else memory.view(part, (q.shape[0], 1), (0, 0))

    return tuple(map(matrix, levels))
