"""Host-side descriptions of a matmul's operands: the kernel argument, and the traits that decide the tile sizes."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

from ext import dtypes
from ext import lang as kl
from ext.backend.layout import Layout
from ext.compiler.blocks.products import THIN, THIN_DECODED, has_pairs
from ext.compiler.blocks.tile_sizes import Traits, streams_by_tma
from ext.dispatch import memory
from ext.dispatch.quantized import PackedTensor
from ext.dispatch.tensor import DispatchTensor
from ext.dtypes import DType

_WORTH_ALIGNING = 256  # uses of each element
_BYTES = {"int8": dtypes.int8, "e4m3": dtypes.float8_e4m3fn, "e5m2": dtypes.float8_e5m2}


class MatmulOperand(NamedTuple):
    """A kernel argument that is read as [..., rows, k], or if `transposed` as [..., k, rows]."""

    source: Any
    #: The dtype of its decoded values.
    dtype: DType
    traits: Traits
    transposed: bool = False
    #: The scales are applied to the accumulator if the other operand has at most this many rows.
    exact_rows: int = 0
    #: The [rows, blocks] scales of 8-bit codes, which tensor cores multiply undecoded.
    scales: DispatchTensor | None = None
    #: Whether codes can be scaled with bfloat16x2 instructions, which is faster from three rows up.
    scales_pairs: bool = False

    @property
    def depth(self) -> int:
        """The extent of k."""
        return self.traits.depth

    @property
    def block(self) -> int:
        """See `Traits`."""
        return self.traits.block


def operand_of(x: DispatchTensor, transposed: bool = False) -> MatmulOperand:
    """Describe a dense or quantized tensor. A broadcast axis shrinks to one element, so that TMA can read it."""
    if isinstance(x, PackedTensor):
        size = sum(part.size * part.dtype.itemsize for part in x.parts.values()) / max(x.size, 1)
        block, spec = x.scheme.block, x.__kernel_binding__(False).key
        by_value = spec.codebook or any(each.packing and each.scales and each.factor % 16 == 0 for each in spec.offsets)  # type: ignore[attr-defined]
        properties, depth = x.device.properties, x.shape[-1]
        # The values that a tensor core sums at once must share their scale. Through shared memory, they can be fewer.
        together = 32 if streams_by_tma(properties, depth) else 128
        long_blocks = math.gcd(depth, 0 if isinstance(block, str) else block) % together == 0
        rows = 2 if by_value else THIN_DECODED if long_blocks or x.scheme.name == "nvfp4" else THIN // 2
        traits = Traits(x.shape[-1 - transposed], size, not transposed, True)
        pairs = x.scheme.name in ("int4", "Q4_0") and not long_blocks and has_pairs(dtypes.bfloat16, properties)
        return MatmulOperand(x, dtypes.float32, traits, transposed, rows, scales_pairs=pairs)
    shape, strides = list(x.shape), list(x.strides)
    shape[:-2] = (min(n, 1) if stride == 0 else n for n, stride in zip(shape[:-2], strides))
    if transposed:
        shape[-2:], strides[-2:] = shape[:-3:-1], strides[:-3:-1]
    view = memory.view(x, tuple(shape), tuple(strides))
    return MatmulOperand(view, x.dtype, Traits(shape[-1], x.dtype.itemsize, strides[-1] == 1 and shape[-1] > 1, False))


def as_codes(x: PackedTensor) -> MatmulOperand | None:
    """The 8-bit codes with separate scales, if each scale covers at least one MMA's k."""
    spec: Any = x.__kernel_binding__(False).key
    dtype, block, (rows, depth) = _BYTES.get(spec.packing.name), x.scheme.block, x.shape
    words = x.values._layout
    if dtype is None or spec.offsets or spec.codebook or words.strides[-1] not in (0, 1):
        return None
    if isinstance(block, int) and block % 32 and block < depth:
        return None
    layout = Layout.of((rows, depth), dtype, (4 * words.strides[0], 1), 4 * words.offset)
    scales = x.scales if x.scales.ndim else memory.view(x.scales, (rows, 1), (0, 0))
    traits = Traits(depth, 1, True, False, block if isinstance(block, int) and block < depth else 0)
    return MatmulOperand(DispatchTensor(x.device, x.values._storage, layout), dtype, traits, scales=scales)


@kl.block
def _copy(x: kl.In, out: kl.Out) -> None:
    for t, m, n in kl.grid(range(x.shape[0]), kl.tiles(x.shape[1]), kl.tiles(x.shape[2])):
        out[t, m, n] = x[t, m, n]


def aligned(factor: MatmulOperand, uses: int) -> MatmulOperand:
    """The operand, or a copy with 16-byte-aligned rows if asynchronous loads would repay the copy."""
    x = factor.source
    if type(x) is not DispatchTensor or uses < _WORTH_ALIGNING or x.dtype.bits > 16 or math.prod(x.shape[:-2]) != 1:
        return factor
    (rows, depth), (down, across), unit = x.shape[-2:], x.strides[-2:], 16 // x.dtype.itemsize
    pitch = down if across == 1 else across if down == 1 else 1
    if (
        "async_copy" not in x.device.properties.intrinsics
        or min(rows, depth) < 64
        or not (pitch | x._layout.offset) % unit
    ):
        return factor
    strides = (1, rows + -rows % unit) if down == 1 else (depth + -depth % unit, 1)
    whole = memory.allocate(x.device, Layout.of((max(strides) * (depth if down == 1 else rows),), x.dtype))
    _copy.launch(
        memory.view(x, (1, rows, depth), (0, down, across)), memory.view(whole, (1, rows, depth), (0, *strides))
    )
    return factor._replace(source=memory.view(whole, (rows, depth), strides))
